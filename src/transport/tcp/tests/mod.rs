//! What the tests of framing and of resuming share.

mod framing;
mod resuming;

use crate::{
    memory::Region,
    transport::{Flow, Inbox, Ticket},
};

/// A header and a payload.
type Frame = (Vec<u8>, Vec<u8>);

/// The first byte of a header whose payload has a destination.
const PLACED: u8 = 1;
const UNPLACED: u8 = 0;
/// No test on a mock stream needs more polls or flushes.
const STEPS: usize = 100_000;

fn frame(kind: u8, header: usize, payload: usize) -> Frame {
    let mut random = fastrand::Rng::with_seed((header + payload) as u64);
    let mut frame = (vec![0; header], vec![0; payload]);
    random.fill(&mut frame.0);
    random.fill(&mut frame.1);
    frame.0[0] = kind;
    frame
}

#[derive(Default)]
struct Log {
    frames: Vec<Frame>,
    landed: usize,
    tickets: Vec<u64>,
    reconnections: usize,
}

impl Inbox for Log {
    fn frame(&mut self, header: &[u8], payload: &[u8]) -> Flow {
        self.frames.push((header.into(), payload.into()));
        // The reader must deliver what it has staged regardless.
        Flow::Pause
    }

    fn destination(&mut self, header: &[u8], len: usize) -> Option<Region> {
        (header[0] == PLACED).then(|| Region::from_vec(vec![0u8; len]))
    }

    fn landed(&mut self, header: &[u8], payload: Region) {
        self.frames.push((header.into(), payload.to_vec()));
        self.landed += 1;
    }

    fn completed(&mut self, ticket: Ticket) {
        self.tickets.push(ticket.0);
    }

    fn reconnected(&mut self) {
        self.reconnections += 1;
    }
}
