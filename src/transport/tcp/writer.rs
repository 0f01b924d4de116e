//! Frames into a byte stream that may take any part of a write.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    time::{Duration, Instant},
};

use super::{CAPABILITIES, PREFIX};
use crate::{
    memory::Span,
    transport::{Inbox, SHORTEST_VECTOR, Submitted, Ticket},
};

/// No fragment is taken while this much is unwritten, so that a small frame never waits behind more.
const FRAGMENT_BACKLOG: usize = CAPABILITIES.fragment_size / 2;
/// Small frames still get in behind the longest backlog of fragments.
const BACKLOG: usize = FRAGMENT_BACKLOG + 2 * CAPABILITIES.fragment_size;
/// Copying up to this much costs less than a system call of its own.
const CHEAP_COPY: usize = 4 << 10;
/// Copied bytes gather in chunks of about this size, each freed once written.
const CHUNK: usize = 64 << 10;
/// Frames that follow a write this closely, with no poll between, are a burst: they go together at the next flush.
const BURST: Duration = Duration::from_micros(20);
/// A shorter run costs less to copy than the system calls that pass its pages on.
const SHORTEST_ZERO_COPY_RUN: usize = 64 << 10;
const VECTORS_PER_WRITE: usize = 64;

pub trait Sink {
    /// What is not written is offered again first, so a sink may begin on more than it reports.
    fn write(&mut self, slices: &[IoSlice]) -> io::Result<usize>;

    /// Likewise, where more follows at once.
    fn write_before_more(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        self.write(slices)
    }

    /// Likewise, for bytes that the kernel may read at any later time.
    fn write_zero_copy(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write(&[IoSlice::new(bytes)])
    }
}

enum Chunk {
    Copied(Vec<u8>),
    Shared(Span),
    ZeroCopy(Span),
}

impl Chunk {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Copied(bytes) => bytes,
            Self::Shared(span) | Self::ZeroCopy(span) => span,
        }
    }
}

#[derive(Default)]
pub struct Writer {
    chunks: VecDeque<Chunk>,
    /// How much of the first chunk is written: the one cursor that every partial write resumes from.
    cursor: usize,
    /// Bytes ever queued, and ever written from the queue.
    queued: u64,
    written: u64,
    /// Each ticket, with the value of `written` that completes it.
    tickets: VecDeque<(u64, Ticket)>,
    spare: Vec<u8>,
    burst_began: Option<Instant>,
    /// The stream is dead. The reader finds that out for itself, after the last byte that the peer sent.
    failed: bool,
}

fn prefix(header: &[u8], payload: usize) -> [u8; PREFIX] {
    let [a, b, c, d] = (payload as u32).to_le_bytes();
    [a, b, c, d, header.len() as u8]
}

impl Writer {
    pub fn inject(&mut self, sink: &mut impl Sink, header: &[u8], payload: &[u8], ticket: Option<Ticket>) -> Submitted {
        if self.backlog() > BACKLOG {
            return Submitted::Busy;
        }
        let parts = [&prefix(header, payload.len()), header, payload];
        let mut skip = 0;
        if self.chunks.is_empty() && (payload.len() > CHEAP_COPY || !self.in_burst()) {
            skip = self.write(|| sink.write(&parts.map(IoSlice::new)));
            self.burst_began = Some(Instant::now());
            if skip == PREFIX + header.len() + payload.len() {
                return Submitted::Done;
            }
        }
        for part in parts {
            let (written, rest) = part.split_at(skip.min(part.len()));
            skip -= written.len();
            self.copy(rest);
        }
        self.tickets.extend(ticket.map(|ticket| (self.queued, ticket)));
        Submitted::Later
    }

    pub fn submit(&mut self, header: &[u8], payload: Span, ticket: Ticket, zero_copy: bool) -> Submitted {
        if self.backlog() > FRAGMENT_BACKLOG {
            return Submitted::Busy;
        }
        self.copy(&prefix(header, payload.len()));
        self.copy(header);
        if payload.run_len() < SHORTEST_VECTOR {
            self.share(payload.packed(), false);
        } else {
            let mut at = 0;
            for run in payload.view().runs(0, usize::MAX) {
                self.share(payload.slice(at..at + run.len()), zero_copy);
                at += run.len();
            }
        }
        self.tickets.push_back((self.queued, ticket));
        Submitted::Later
    }

    pub fn flush(&mut self, sink: &mut impl Sink, inbox: &mut dyn Inbox) -> usize {
        if self.chunks.is_empty() {
            return 0;
        }
        let mut written = self.write_front(sink);
        // The header of a frame goes before its payload, in a call of its own.
        if self.cursor == 0 && matches!(self.chunks.front(), Some(Chunk::ZeroCopy(_))) {
            written += self.write_front(sink);
        }
        while let Some((_, ticket)) = self.tickets.pop_front_if(|(end, _)| *end <= self.written) {
            inbox.completed(ticket);
        }
        self.end_burst();
        written
    }

    pub fn is_flushed(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn end_burst(&mut self) {
        self.burst_began = None;
    }

    fn in_burst(&self) -> bool {
        self.burst_began.is_some_and(|began| began.elapsed() < BURST)
    }

    fn backlog(&self) -> usize {
        (self.queued - self.written) as usize
    }

    /// Writes the first chunk if it is zero-copy, or else the chunks before the next such.
    fn write_front(&mut self, sink: &mut impl Sink) -> usize {
        let chunks = std::mem::take(&mut self.chunks);
        let first_zero_copy =
            chunks.iter().take(VECTORS_PER_WRITE).position(|chunk| matches!(chunk, Chunk::ZeroCopy(_)));
        let mut slices = [IoSlice::new(&[]); VECTORS_PER_WRITE];
        for (index, (slice, chunk)) in slices.iter_mut().zip(&chunks).enumerate() {
            *slice = IoSlice::new(&chunk.bytes()[if index == 0 { self.cursor } else { 0 }..]);
        }
        let written = self.write(|| match first_zero_copy {
            Some(0) => sink.write_zero_copy(&slices[0]),
            Some(count) => sink.write_before_more(&slices[..count]),
            None => sink.write(&slices[..chunks.len().min(VECTORS_PER_WRITE)]),
        });
        self.chunks = chunks;
        self.advance(written);
        written
    }

    fn write(&mut self, write: impl FnOnce() -> io::Result<usize>) -> usize {
        if self.failed {
            return 0;
        }
        write().unwrap_or_else(|error| {
            // Short of buffers, the kernel leaves the connection as it was.
            self.failed =
                !matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR | libc::ENOBUFS | libc::ENOMEM));
            0
        })
    }

    fn share(&mut self, run: Span, zero_copy: bool) {
        if run.len() < SHORTEST_VECTOR {
            return self.copy(&run);
        }
        self.queued += run.len() as u64;
        let is_zero_copy = zero_copy && run.len() >= SHORTEST_ZERO_COPY_RUN;
        self.chunks.push_back(if is_zero_copy { Chunk::ZeroCopy(run) } else { Chunk::Shared(run) });
    }

    fn copy(&mut self, bytes: &[u8]) {
        self.queued += bytes.len() as u64;
        match self.chunks.back_mut() {
            _ if bytes.is_empty() => {}
            Some(Chunk::Copied(last)) if last.len() < CHUNK => last.extend_from_slice(bytes),
            _ => {
                self.spare.extend_from_slice(bytes);
                self.chunks.push_back(Chunk::Copied(std::mem::take(&mut self.spare)));
            }
        }
    }

    fn advance(&mut self, written: usize) {
        self.written += written as u64;
        self.cursor += written;
        while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.bytes().len() <= self.cursor) {
            self.cursor -= chunk.bytes().len();
            if let Chunk::Copied(mut bytes) = chunk {
                bytes.clear();
                self.spare = bytes;
            }
        }
    }
}
