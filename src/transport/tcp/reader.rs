//! Frames out of a byte stream that may be cut anywhere.

use std::io::{self, IoSliceMut, Read};

use super::{CAPABILITIES, PREFIX};
use crate::{
    memory::Region,
    transport::{Inbox, corrupt, hung_up},
    wire::MAX_HEADER,
};

/// How far one read goes past the frame at hand: many small frames, yet little of a fragment that could land in place.
const READ_AHEAD: usize = 8 << 10;
/// After a fragment, usually another follows: read just enough to see its header.
const READ_AHEAD_IN_BULK: usize = PREFIX + MAX_HEADER;
/// The most that one poll reads.
const BUDGET: usize = CAPABILITIES.fragment_size;

#[derive(Default)]
pub struct Reader {
    /// `staging[start..end]` is read and not yet delivered.
    staging: Vec<u8>,
    start: usize,
    end: usize,
    bulk: Option<Bulk>,
}

/// A payload on its way straight into place.
struct Bulk {
    header: Vec<u8>,
    destination: Region,
    filled: usize,
}

impl Reader {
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
            if drained {
                break;
            }
        }
        Ok(moved)
    }

    /// Reads once. Also says whether that emptied the stream.
    fn read(&mut self, stream: &mut impl Read) -> io::Result<(usize, bool)> {
        if self.start > 0 {
            self.staging.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let limit = match (&self.bulk, self.lengths()) {
            (Some(_), _) => READ_AHEAD_IN_BULK,
            // A frame that is still too long to stage has yet to show its header.
            (None, Some((header, payload))) => PREFIX + header + payload.min(CAPABILITIES.inline_size) + READ_AHEAD,
            (None, None) => READ_AHEAD,
        };
        if self.staging.len() < limit {
            self.staging.resize(limit, 0);
        }
        let ahead = &mut self.staging[self.end..limit];
        let Some(bulk) = &mut self.bulk else {
            let read = stream.read(ahead)?;
            self.end += read;
            return Ok((read, self.end < limit));
        };
        let rest = &mut bulk.destination[bulk.filled..];
        let missing = rest.len();
        let read = stream.read_vectored(&mut [IoSliceMut::new(rest), IoSliceMut::new(ahead)])?;
        bulk.filled += read.min(missing);
        self.end += read.saturating_sub(missing);
        Ok((read, self.end < limit))
    }

    /// The lengths of the next frame's header and payload, once its prefix is here.
    fn lengths(&self) -> Option<(usize, usize)> {
        let &[a, b, c, d, header] = self.staging[self.start..self.end].first_chunk()?;
        Some((header.into(), u32::from_le_bytes([a, b, c, d]) as usize))
    }

    fn deliver(&mut self, inbox: &mut dyn Inbox) -> io::Result<()> {
        if let Some(bulk) = self.bulk.take_if(|bulk| bulk.filled == bulk.destination.len()) {
            inbox.landed(&bulk.header, bulk.destination);
        }
        while let Some((header_len, payload_len)) = self.lengths() {
            let Some((header, rest)) = self.staging[self.start + PREFIX..self.end].split_at_checked(header_len) else {
                break;
            };
            if let Some(payload) = rest.get(..payload_len) {
                // What is staged makes no descriptor ready, so it is all delivered now, whatever the inbox says.
                inbox.frame(header, payload);
                self.start += PREFIX + header_len + payload_len;
            } else if let Some(mut destination) = inbox.destination(header, payload_len) {
                destination[..rest.len()].copy_from_slice(rest);
                self.bulk = Some(Bulk { header: header.to_vec(), destination, filled: rest.len() });
                self.start = self.end;
            } else if payload_len > CAPABILITIES.inline_size {
                return Err(corrupt("it sent a long frame that belongs nowhere"));
            } else {
                break;
            }
        }
        Ok(())
    }
}
