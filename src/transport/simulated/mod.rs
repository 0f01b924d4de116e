//! A link for the simulator. It does, at random, everything that [`Link`] allows, and panics if it is misused.

mod memory;

use std::{
    collections::VecDeque,
    io,
    os::fd::BorrowedFd,
    sync::{Arc, Mutex},
};

use fastrand::Rng;
use slab::Slab;

use self::memory::{Copier, Words};
use super::{
    Berth, Capabilities, Flow, Inbox, Link, MIN_MSG_SIZE, PeerMemory, Polling, Sleep, Submitted, Ticket, corrupt,
    hung_up,
};
use crate::{
    memory::{Region, Span},
    sync::lock,
};

/// Begins the header of a fragment for a berth, whose number follows.
const TO_BERTH: u8 = 0xff;

/// The two directions of one link. End `i` writes to `lanes[i]`.
pub struct Cable {
    random: Rng,
    capabilities: Capabilities,
    /// How many frames a lane holds.
    depth: usize,
    /// One frame in this many has a byte of its header changed.
    corrupts: Option<usize>,
    lanes: [Lane; 2],
    /// Nothing crosses meanwhile, not even the end of a lane.
    pub is_severed: bool,
    /// Changes with every frame delivered, so that two runs can be compared.
    pub trace: u64,
}

#[derive(Default)]
struct Lane {
    /// Taken, and not yet wholly written. A submitted payload is read only when it is.
    unwritten: VecDeque<Unwritten>,
    uncompleted: Vec<(Ticket, Span)>,
    written: VecDeque<(Vec<u8>, Vec<u8>)>,
    was_busy: bool,
    closed: bool,
}

struct Unwritten {
    header: Vec<u8>,
    payload: Span,
    ticket: Option<Ticket>,
    ordered: bool,
    bytes_left: usize,
}

impl Cable {
    pub fn new(mut random: Rng) -> Self {
        let mut pick = |sizes: &[usize]| sizes[random.usize(..sizes.len())];
        let frames = Capabilities::new(
            pick(&[MIN_MSG_SIZE, MIN_MSG_SIZE + 1, 1000, 4096, 1 << 31]),
            pick(&[0, 50, 4096, 1 << 20]),
            pick(&[500, 1 << 16]),
        );
        let (copies_memory, framing) = (pick(&[0, 1]) == 1, pick(&[0, 13]));
        let berths = frames.inline_size > 0 && pick(&[0, 1]) == 1;
        let shortest_by_reference = (!copies_memory && pick(&[0, 1]) == 1).then(|| pick(&[1, 5000]));
        let capabilities = Capabilities { copies_memory, framing, berths, shortest_by_reference, ..frames };
        let depth = pick(&[1, 4, 1000]);
        Self { random, capabilities, depth, corrupts: None, lanes: Default::default(), is_severed: false, trace: 0 }
    }

    /// Whether the descriptor of `end` would be ready.
    pub fn is_ready(&self, end: usize) -> bool {
        let (ours, theirs) = (&self.lanes[end], &self.lanes[1 - end]);
        let can_write = (ours.was_busy || !ours.unwritten.is_empty()) && ours.written.len() < self.depth;
        let can_read = !self.is_severed && (theirs.closed || !theirs.written.is_empty());
        !ours.closed && (can_read || can_write || !ours.uncompleted.is_empty())
    }

    /// What `end` has not wholly written is lost.
    pub fn close(&mut self, end: usize) {
        let lane = &mut self.lanes[end];
        lane.closed = true;
        lane.unwritten.clear();
        lane.uncompleted.clear();
    }

    pub fn ends(cable: &Arc<Mutex<Self>>) -> [Box<dyn Link>; 2] {
        let words = Arc::new(Words::default());
        [0, 1].map(|end| {
            let Self { random, capabilities, .. } = &mut *lock(cable);
            let memory = capabilities.copies_memory.then(|| Copier::new(cable.clone(), end, words.clone(), random));
            Box::new(End {
                cable: cable.clone(),
                end,
                memory: memory.map(Arc::new),
                landing: None,
                berths: Slab::new(),
            }) as Box<dyn Link>
        })
    }

    fn take(&mut self, end: usize, header: &[u8], payload: Span, ticket: Option<Ticket>, ordered: bool) -> Submitted {
        let len = if header[0] == TO_BERTH { 0 } else { self.capabilities.framing + header.len() } + payload.len();
        assert!(len <= self.capabilities.max_msg_size, "a frame of {len} bytes is over max_msg_size");
        let lane = &mut self.lanes[end];
        if lane.written.len() + lane.unwritten.len() >= self.depth || self.random.u8(..8) == 0 {
            lane.was_busy = true;
            return Submitted::Busy;
        }
        if self.random.bool() && !(ordered && lane.unwritten.iter().any(|frame| frame.ordered)) {
            lane.written.push_back((header.to_vec(), payload.view().to_vec()));
            return Submitted::Done;
        }
        lane.unwritten.push_back(Unwritten { header: header.to_vec(), payload, ticket, ordered, bytes_left: len });
        Submitted::Later
    }

    /// Writes a part of one frame: the oldest, or any that may overtake it.
    fn write(&mut self, end: usize) -> usize {
        let lane = &mut self.lanes[end];
        if lane.unwritten.is_empty() {
            return 0;
        }
        let index = Some(self.random.usize(..lane.unwritten.len())).filter(|&index| !lane.unwritten[index].ordered);
        let frame = &mut lane.unwritten[index.unwrap_or(0)];
        let bytes = if self.random.bool() { frame.bytes_left } else { self.random.usize(1..=frame.bytes_left) };
        frame.bytes_left -= bytes;
        if frame.bytes_left == 0 {
            let Unwritten { header, payload, ticket, .. } = lane.unwritten.remove(index.unwrap_or(0)).unwrap();
            lane.written.push_back((header, payload.view().to_vec()));
            lane.uncompleted.extend(ticket.map(|ticket| (ticket, payload)));
        }
        bytes
    }
}

struct End {
    cable: Arc<Mutex<Cable>>,
    end: usize,
    memory: Option<Arc<Copier>>,
    /// A fragment that has its destination, and lands in the next poll.
    landing: Option<(Vec<u8>, Vec<u8>, Region)>,
    berths: Slab<(Vec<u8>, Region)>,
}

impl Link for End {
    fn capabilities(&self) -> Capabilities {
        lock(&self.cable).capabilities
    }

    fn peer_memory(&self) -> Option<Arc<dyn PeerMemory>> {
        Some(self.memory.clone()?)
    }

    fn inject(&mut self, header: &[u8], payload: &[u8], ticket: Option<Ticket>) -> Submitted {
        assert!(payload.len() <= self.capabilities().inline_size, "an injected payload is over inline_size");
        lock(&self.cable).take(self.end, header, Span::copy_of(payload), ticket, true)
    }

    fn submit(&mut self, header: &[u8], payload: Span, ticket: Ticket) -> Submitted {
        let Capabilities { berths, inline_size, .. } = self.capabilities();
        assert!(!berths || payload.len() <= inline_size, "a fragment without a berth is over inline_size");
        lock(&self.cable).take(self.end, header, payload, Some(ticket), false)
    }

    fn open_berth(&mut self, header: &[u8], destination: Region) -> Result<Berth, Region> {
        assert!(
            self.capabilities().berths
                && destination.is_contiguous()
                && destination.len() <= self.capabilities().max_msg_size
        );
        if self.berths.len() >= lock(&self.cable).depth {
            return Err(destination);
        }
        Ok(self.berths.insert((header.into(), destination)) as Berth)
    }

    fn submit_to(&mut self, berth: Berth, payload: Span, ticket: Ticket) -> Submitted {
        let header = [&[TO_BERTH][..], &berth.to_le_bytes()].concat();
        lock(&self.cable).take(self.end, &header, payload, Some(ticket), false)
    }

    fn flush(&mut self, inbox: &mut dyn Inbox) -> usize {
        let mut cable = lock(&self.cable);
        let mut moved = (0..cable.random.u8(..4)).map(|_| cable.write(self.end)).sum();
        let Cable { random, lanes, .. } = &mut *cable;
        let uncompleted = &mut lanes[self.end].uncompleted;
        while !uncompleted.is_empty() && random.u8(..3) > 0 {
            let (ticket, _) = uncompleted.swap_remove(random.usize(..uncompleted.len()));
            inbox.completed(ticket);
            moved += 1;
        }
        moved
    }

    fn is_flushed(&self) -> bool {
        let lane = &lock(&self.cable).lanes[self.end];
        lane.unwritten.is_empty() && lane.uncompleted.is_empty()
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> io::Result<usize> {
        if let Some((header, payload, mut destination)) = self.landing.take() {
            destination.unpack(0, &payload);
            inbox.landed(&header, destination);
            return Ok(1);
        }
        let Cable { random, lanes, trace, corrupts, is_severed, .. } = &mut *lock(&self.cable);
        // The scheduler tries again in every turn.
        lanes[self.end].was_busy = false;
        if *is_severed {
            return Ok(0);
        }
        let lane = &mut lanes[1 - self.end];
        if lane.closed && lane.written.is_empty() {
            return Err(hung_up());
        }
        let mut moved = 0;
        while random.u8(..6) > 0
            && let Some((mut header, payload)) = lane.written.pop_front()
        {
            moved += 1;
            *trace = trace.rotate_left(5) ^ random.u64(..) ^ u64::from(header[0]);
            if let [TO_BERTH, berth @ ..] = &header[..] {
                let berth = self.berths.try_remove(Berth::from_le_bytes(berth.try_into().unwrap()) as usize);
                let (header, destination) = (berth.filter(|(_, destination)| destination.len() == payload.len()))
                    .ok_or_else(|| corrupt("it missed its berth"))?;
                self.landing = Some((header, payload, destination));
                break;
            }
            if corrupts.is_some_and(|period| random.usize(..period) == 0) {
                let index = random.usize(..header.len());
                header[index] = if random.bool() { random.u8(..16) } else { random.u8(..) };
            }
            if let Some(destination) = random.bool().then(|| inbox.destination(&header, payload.len())).flatten() {
                self.landing = Some((header, payload, destination));
                break;
            }
            if inbox.frame(&header, &payload) == Flow::Pause && random.bool() {
                break;
            }
        }
        Ok(moved)
    }

    fn polling(&self) -> Polling {
        Polling::Memory
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self) -> Sleep {
        if self.landing.is_some() || lock(&self.cable).is_ready(self.end) { Sleep::Never } else { Sleep::UntilReadable }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        lock(&self.cable).close(self.end);
    }
}

impl Cable {
    /// Keeps ranks out of each other's memory, which a corrupted address must never reach.
    pub fn corrupt(&mut self, one_in: usize) {
        (self.corrupts, self.capabilities.copies_memory) = (Some(one_in), false);
    }
}

#[test]
#[should_panic(expected = "over max_msg_size")]
fn a_frame_over_the_limit_fails_the_simulation() {
    let mut cable = Cable::new(Rng::with_seed(0));
    cable.capabilities.max_msg_size = MIN_MSG_SIZE;
    cable.take(0, &[0], Span::copy_of(&[0; MIN_MSG_SIZE]), None, false);
}
