//! Frames out of a byte stream that may be cut anywhere.

use std::io::{self, IoSliceMut, Read};

use super::{CAPABILITIES, PREFIX};
use crate::{
    memory::Region,
    transport::{Flow, Inbox, SHORTEST_VECTOR, corrupt, hung_up},
    wire::MAX_HEADER,
};

/// How far one read goes past the frame at hand: many small frames, yet little of a fragment that could land in place.
const READ_AHEAD: usize = 8 << 10;
/// After a fragment, usually another follows: read just enough to see its header.
const READ_AHEAD_IN_BULK: usize = PREFIX + MAX_HEADER;
/// A scattered payload is staged this much at a time, which stays in the cache.
const UNPACKED_AT_ONCE: usize = 64 << 10;
/// A window combines whole elements, and none is longer.
const WHOLE_ELEMENTS: usize = 8;
const VECTORS_PER_READ: usize = 256;
/// The most that one poll reads.
const BUDGET: usize = CAPABILITIES.fragment_size;

#[derive(Default)]
pub struct Reader {
    /// `staging[start..end]` is read and not yet delivered.
    staging: Vec<u8>,
    start: usize,
    end: usize,
    bulk: Option<Bulk>,
    /// The inbox has asked for a pause in this poll of the link.
    pub is_paused: bool,
    /// The bytes of the stream that have been read, over all its connections.
    pub received: u64,
    /// The position with which the peer begins a connection, and how many bytes of that are yet to come.
    position: [u8; 8],
    position_missing: usize,
}

/// A payload on its way straight into place.
struct Bulk {
    header: Vec<u8>,
    destination: Region,
    filled: usize,
    /// The kernel writes to it. If not, its bytes are staged and unpacked.
    is_direct: bool,
}

impl Reader {
    /// What is read next comes from a new connection. Returns where that is to go on.
    pub fn restart(&mut self) -> u64 {
        self.position_missing = self.position.len();
        self.received
    }

    pub fn peer_position(&self) -> Option<u64> {
        (self.position_missing == 0).then_some(u64::from_le_bytes(self.position))
    }

    pub fn is_within_frame(&self) -> bool {
        self.start < self.end || self.bulk.is_some()
    }

    pub fn poll(&mut self, stream: &mut impl Read, inbox: &mut dyn Inbox) -> io::Result<usize> {
        let mut moved = 0;
        while moved < BUDGET {
            let (read, drained) = match self.read(stream) {
                Ok((0, _)) => return Err(hung_up()),
                Ok(outcome) => outcome,
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => break,
                Err(error) => return Err(error),
            };
            moved += read;
            self.deliver(inbox)?;
            if drained || self.is_paused {
                break;
            }
        }
        Ok(moved)
    }

    /// Frees the memory that a past long frame took.
    pub fn shrink(&mut self) {
        self.staging.truncate(self.end.max(READ_AHEAD));
        self.staging.shrink_to_fit();
    }

    /// Reads once. Also says whether that emptied the stream.
    fn read(&mut self, stream: &mut impl Read) -> io::Result<(usize, bool)> {
        if self.position_missing == 0 {
            return self.read_frames(stream).inspect(|&(read, _)| self.received += read as u64);
        }
        let filled = self.position.len() - self.position_missing;
        let read = stream.read(&mut self.position[filled..])?;
        self.position_missing -= read;
        Ok((read, self.position_missing > 0))
    }

    fn read_frames(&mut self, stream: &mut impl Read) -> io::Result<(usize, bool)> {
        if self.start > 0 {
            self.staging.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let limit = match (&self.bulk, self.lengths()) {
            (Some(bulk), _) if bulk.is_direct => READ_AHEAD_IN_BULK,
            (Some(bulk), _) => (bulk.destination.len() - bulk.filled).min(UNPACKED_AT_ONCE) + READ_AHEAD_IN_BULK,
            // A frame that is still too long to stage has yet to show its header.
            (None, Some((header, payload))) => PREFIX + header + payload.min(CAPABILITIES.inline_size) + READ_AHEAD,
            (None, None) => READ_AHEAD,
        };
        if self.staging.len() < limit {
            self.staging.resize(limit, 0);
        }
        let ahead = &mut self.staging[self.end..limit];
        let Some(bulk) = self.bulk.as_mut().filter(|bulk| bulk.is_direct) else {
            let read = stream.read(ahead)?;
            self.end += read;
            return Ok((read, self.end < limit));
        };
        let runs = bulk.destination.runs(bulk.filled, VECTORS_PER_READ);
        let (missing, ahead_len) = (runs.iter().map(|run| run.len()).sum::<usize>(), ahead.len());
        let reaches_end = bulk.filled + missing == bulk.destination.len();
        // SAFETY: the runs are disjoint parts of the destination, which is no window's and is borrowed exclusively.
        let runs = runs.into_iter().map(|mut run| IoSliceMut::new(unsafe { run.as_mut() }));
        let read =
            stream.read_vectored(&mut Vec::from_iter(runs.chain(reaches_end.then(|| IoSliceMut::new(ahead)))))?;
        bulk.filled += read.min(missing);
        self.end += read.saturating_sub(missing);
        Ok((read, read < missing + if reaches_end { ahead_len } else { 0 }))
    }

    /// The lengths of the next frame's header and payload, once its prefix is here.
    fn lengths(&self) -> Option<(usize, usize)> {
        let &[a, b, c, d, header] = self.staging[self.start..self.end].first_chunk()?;
        Some((header.into(), u32::from_le_bytes([a, b, c, d]) as usize))
    }

    /// Moves what is staged of a payload into place. Says whether the payload is whole, or there is none.
    fn land(&mut self, inbox: &mut dyn Inbox) -> bool {
        let Some(bulk) = &mut self.bulk else { return true };
        let (staged, missing) = (self.end - self.start, bulk.destination.len() - bulk.filled);
        let len =
            if staged >= missing || bulk.is_direct { staged.min(missing) } else { staged - staged % WHOLE_ELEMENTS };
        bulk.destination.unpack(bulk.filled, &self.staging[self.start..][..len]);
        (bulk.filled, self.start) = (bulk.filled + len, self.start + len);
        self.bulk.take_if(|_| len == missing).map(|bulk| inbox.landed(&bulk.header, bulk.destination)).is_some()
    }

    fn deliver(&mut self, inbox: &mut dyn Inbox) -> io::Result<()> {
        while self.land(inbox)
            && let Some((header_len, payload_len)) = self.lengths()
        {
            let Some((header, rest)) = self.staging[self.start + PREFIX..self.end].split_at_checked(header_len) else {
                break;
            };
            if let Some(payload) = rest.get(..payload_len) {
                // What is staged makes no descriptor ready, so it is all delivered now, whatever the inbox says.
                self.is_paused |= inbox.frame(header, payload) == Flow::Pause;
                self.start += PREFIX + header_len + payload_len;
            } else if let Some(destination) = inbox.destination(header, payload_len) {
                let is_direct = destination.run_len() >= SHORTEST_VECTOR;
                self.bulk = Some(Bulk { header: header.to_vec(), destination, filled: 0, is_direct });
                self.start += PREFIX + header_len;
            } else if payload_len > CAPABILITIES.inline_size {
                return Err(corrupt("it sent a long frame that belongs nowhere"));
            } else {
                break;
            }
        }
        Ok(())
    }
}
