//! Frames into a byte stream that may take any part of a write, and lose any part of what it has taken.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    iter,
    time::{Duration, Instant},
};

use super::{FRAGMENT_SIZE, PREFIX, replay::ReplayBuffer};
use crate::{
    memory::Span,
    transport::{Inbox, SHORTEST_VECTOR, Submitted, Ticket, corrupt},
};

/// No fragment is taken while this much is unwritten, so that a small frame never waits behind more.
const FRAGMENT_BACKLOG: usize = FRAGMENT_SIZE / 2;
/// Small frames still get in behind the longest backlog of fragments.
const BACKLOG: usize = FRAGMENT_BACKLOG + 2 * FRAGMENT_SIZE;
/// No frame is taken while this much is unacknowledged: more than the kernel's buffers at both ends hold by default.
pub const MOST_UNACKNOWLEDGED: usize = 16 << 20;
/// Likewise for fragments, so that there is room for small frames.
const MOST_UNACKNOWLEDGED_FRAGMENTS: usize = MOST_UNACKNOWLEDGED - 2 * FRAGMENT_SIZE;
/// Copying up to this much costs less than a system call of its own.
const CHEAP_COPY: usize = 4 << 10;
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

    /// Frames that follow a write this closely, with no poll between, are a burst: they go together at the next flush.
    fn longest_burst(&self) -> Duration {
        Duration::from_micros(20)
    }
}

/// Short of buffers, the kernel leaves the connection as it was.
pub fn is_passing(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR | libc::ENOBUFS | libc::ENOMEM))
}

/// Every number here is a position: a count of bytes from the start of the stream, over all its connections.
#[derive(Default)]
pub struct Writer {
    buffer: ReplayBuffer,
    /// The one cursor that every partial write resumes from.
    written: u64,
    /// What the peer has. It is past `written` while a sink has begun on more than it has reported.
    acknowledged: u64,
    /// Where the last frame ends. Only notes follow it.
    frames_end: u64,
    /// The tickets that are complete once `written` gets there, and those that wait for `acknowledged` too.
    injected: VecDeque<(u64, Ticket)>,
    submitted: VecDeque<(u64, Ticket)>,
    burst_began: Option<Instant>,
    /// The connection is dead. The reader finds that out for itself, after the last byte that the peer sent.
    pub has_failed: bool,
}

fn prefix(header: &[u8], payload: usize) -> [u8; PREFIX] {
    let [a, b, c, d] = (payload as u32).to_le_bytes();
    [a, b, c, d, header.len() as u8]
}

impl Writer {
    pub fn takes_frames(&self) -> bool {
        self.backlog() <= BACKLOG && self.buffer.len() <= MOST_UNACKNOWLEDGED
    }

    pub fn takes_fragments(&self) -> bool {
        self.backlog() <= FRAGMENT_BACKLOG && self.buffer.len() <= MOST_UNACKNOWLEDGED_FRAGMENTS
    }

    /// Queues a frame without a header, which is for the link at the other end.
    pub fn note(&mut self, payload: &[u8]) {
        self.buffer.copy(&prefix(&[], payload.len()));
        self.buffer.copy(payload);
    }

    /// Without a `sink` the frame is only queued.
    pub fn inject(
        &mut self,
        sink: Option<&mut dyn Sink>,
        header: &[u8],
        payload: &[u8],
        ticket: Option<Ticket>,
    ) -> Submitted {
        let is_long = payload.len() > CHEAP_COPY;
        let sink = sink.filter(|sink| self.written >= self.frames_end && (is_long || !self.in_burst(&**sink)));
        self.buffer.copy(&prefix(header, payload.len()));
        self.buffer.copy(header);
        // A long payload is copied for replay only after the write, while the peer is at work on it.
        let (before, after) = if is_long { (&[][..], payload) } else { (payload, &[][..]) };
        self.buffer.copy(before);
        if let Some(sink) = sink {
            self.write_front(sink, after);
            self.burst_began = Some(Instant::now());
        }
        self.buffer.copy(after);
        self.frames_end = self.buffer.end();
        if self.is_flushed() {
            return Submitted::Done;
        }
        self.injected.extend(ticket.map(|ticket| (self.frames_end, ticket)));
        Submitted::Later
    }

    /// A payload of [`SHORTEST_VECTOR`] or more is not copied, and so its ticket waits until the peer has it.
    pub fn submit(&mut self, header: &[u8], payload: Span, ticket: Ticket, zero_copy: bool) {
        self.buffer.copy(&prefix(header, payload.len()));
        self.buffer.copy(header);
        if payload.len() < SHORTEST_VECTOR {
            self.buffer.copy(&payload.view().packed());
        } else if payload.run_len() < SHORTEST_VECTOR {
            self.buffer.pack(&payload.view());
        } else {
            let mut at = 0;
            for run in payload.view().runs(0, usize::MAX) {
                self.hold(payload.slice(at..at + run.len()), zero_copy);
                at += run.len();
            }
        }
        self.frames_end = self.buffer.end();
        let tickets = if payload.len() < SHORTEST_VECTOR { &mut self.injected } else { &mut self.submitted };
        tickets.push_back((self.frames_end, ticket));
    }

    pub fn flush(&mut self, sink: &mut dyn Sink, inbox: &mut dyn Inbox) -> usize {
        if self.is_flushed() {
            return 0;
        }
        let mut written = self.write_front(sink, &[]);
        // The header of a frame goes before its payload, in a call of its own.
        if self.buffer.begins_zero_copy(self.written) {
            written += self.write_front(sink, &[]);
        }
        self.complete(inbox);
        self.end_burst();
        written
    }

    /// The peer has all bytes before `position`. An older word than the last changes nothing.
    pub fn acknowledge(&mut self, position: u64, inbox: &mut dyn Inbox) -> io::Result<()> {
        if position > self.buffer.end() {
            return Err(corrupt("it acknowledged bytes that were not sent"));
        }
        self.acknowledged = self.acknowledged.max(position);
        self.complete(inbox);
        Ok(())
    }

    /// A new connection is to carry the stream on from `position`.
    pub fn resume(&mut self, position: u64, inbox: &mut dyn Inbox) -> io::Result<()> {
        if !(self.acknowledged..=self.buffer.end()).contains(&position) {
            return Err(corrupt("it asked to resume from bytes that it has had, or that were not sent"));
        }
        self.written = position;
        self.acknowledge(position, inbox)
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Whether the peer has yet to say that it has some frame.
    pub fn awaits_acknowledgement(&self) -> bool {
        self.acknowledged.min(self.written) < self.frames_end
    }

    pub fn is_flushed(&self) -> bool {
        self.written == self.buffer.end()
    }

    /// Whether a burst has begun, and is still short enough to wait for more: a few times what makes it one.
    pub fn has_short_burst(&self, sink: &dyn Sink) -> bool {
        let is_young = |began: Instant| began.elapsed() < sink.longest_burst().saturating_mul(4);
        self.backlog() <= 4 * CHEAP_COPY && self.burst_began.is_some_and(is_young)
    }

    pub fn end_burst(&mut self) {
        self.burst_began = None;
    }

    /// Frees the memory that a past burst took.
    pub fn shrink(&mut self) {
        self.buffer.shrink();
    }

    fn in_burst(&self, sink: &dyn Sink) -> bool {
        self.burst_began.is_some_and(|began| began.elapsed() < sink.longest_burst())
    }

    pub fn backlog(&self) -> usize {
        (self.buffer.end() - self.written) as usize
    }

    fn hold(&mut self, run: Span, zero_copy: bool) {
        if run.len() < SHORTEST_VECTOR {
            return self.buffer.copy(&run);
        }
        let is_zero_copy = zero_copy && run.len() >= SHORTEST_ZERO_COPY_RUN;
        self.buffer.hold(run, is_zero_copy);
    }

    /// Writes the next piece if it is zero-copy, or else those before the next such. `more` is about to be queued.
    fn write_front(&mut self, sink: &mut dyn Sink, more: &[u8]) -> usize {
        if self.has_failed {
            return 0;
        }
        let outcome = match self.buffer.last_piece(self.written) {
            Some(piece) if more.is_empty() => sink.write(&[IoSlice::new(piece)]),
            _ => self.write_pieces(sink, more),
        };
        self.has_failed = outcome.as_ref().is_err_and(|error| !is_passing(error));
        let written = outcome.unwrap_or(0);
        self.written += written as u64;
        written
    }

    fn write_pieces(&self, sink: &mut dyn Sink, more: &[u8]) -> io::Result<usize> {
        let more = iter::once((more, false)).filter(|(bytes, _)| !bytes.is_empty());
        let mut pieces = self.buffer.pieces(self.written).chain(more).peekable();
        let (mut slices, mut count) = ([IoSlice::new(&[]); VECTORS_PER_WRITE], 0);
        while count < VECTORS_PER_WRITE
            && let Some((bytes, _)) = pieces.next_if(|&(_, is_zero_copy)| !is_zero_copy)
        {
            slices[count] = IoSlice::new(bytes);
            count += 1;
        }
        match pieces.peek() {
            Some(&(bytes, true)) if count == 0 => sink.write_zero_copy(bytes),
            Some((_, true)) => sink.write_before_more(&slices[..count]),
            _ => sink.write(&slices[..count]),
        }
    }

    fn complete(&mut self, inbox: &mut dyn Inbox) {
        let released = self.acknowledged.min(self.written);
        // First, since a ticket says that nothing holds its payload any more.
        self.buffer.release(released);
        for (tickets, reached) in [(&mut self.injected, self.written), (&mut self.submitted, released)] {
            while let Some((_, ticket)) = tickets.pop_front_if(|(end, _)| *end <= reached) {
                inbox.completed(ticket);
            }
        }
    }
}
