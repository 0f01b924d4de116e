//! Frames without a header, which the two ends of a TCP link send each other on its ordered stream.
//!
//! An acknowledgement has the position that its sender has received in each stream, from the first on. An empty note says
//! that the link is closed, and not to be resumed.

use super::STREAMS;
use crate::{
    memory::Region,
    transport::{Flow, Inbox, Ticket},
};

pub const CLOSE: &[u8] = &[];

/// Takes the notes out of what a stream delivers.
pub struct Notes<'a> {
    pub inbox: &'a mut dyn Inbox,
    /// Those of the last acknowledgement, and how many it had.
    pub positions: [u64; STREAMS],
    pub streams: usize,
    pub is_closed: bool,
    /// Something else than notes has come.
    pub has_frames: bool,
}

impl<'a> Notes<'a> {
    pub fn new(inbox: &'a mut dyn Inbox) -> Self {
        Self { inbox, positions: [0; STREAMS], streams: 0, is_closed: false, has_frames: false }
    }
}

impl Inbox for Notes<'_> {
    fn frame(&mut self, header: &[u8], payload: &[u8]) -> Flow {
        let (words, rest) = payload.as_chunks();
        // The protocol rejects a note that is malformed, as it does any frame.
        if !header.is_empty() || !rest.is_empty() || words.len() > STREAMS {
            self.has_frames = true;
            return self.inbox.frame(header, payload);
        }
        self.is_closed |= payload == CLOSE;
        self.streams = self.streams.max(words.len());
        self.positions.iter_mut().zip(words).for_each(|(position, &word)| *position = u64::from_le_bytes(word));
        Flow::Continue
    }

    fn destination(&mut self, header: &[u8], len: usize) -> Option<Region> {
        if header.is_empty() { None } else { self.inbox.destination(header, len) }
    }

    fn landed(&mut self, header: &[u8], payload: Region) {
        self.has_frames = true;
        self.inbox.landed(header, payload);
    }

    fn completed(&mut self, ticket: Ticket) {
        self.inbox.completed(ticket);
    }

    fn reconnected(&mut self) {
        self.inbox.reconnected();
    }
}
