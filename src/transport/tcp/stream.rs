//! A stream of frames each way, which outlives the connections that carry it.
//!
//! A connection begins with eight bytes from each end: how much of the stream that end has received. Each then writes on
//! from there. Half a frame is no problem, since the reader keeps its place.

use std::io::{self, IoSlice};

use super::{
    Pipe,
    reader::Reader,
    session::NewConnection,
    writer::{Sink, Writer, is_passing},
};
use crate::transport::{Inbox, Submitted, Ticket, Watcher};

/// A direction that carries no more bytes than this between two ticks gives back its buffers.
const QUIET_TICK: u64 = 4 << 10;

/// A bulk stream that has brought nothing in so many polls is read at only one in as many: every few µs.
const EMPTY_POLLS: u32 = 16;

struct Connection {
    pipe: Box<dyn Pipe>,
    is_direct: bool,
    /// This end's position, and how much of that is written.
    position: [u8; 8],
    position_sent: usize,
    /// The peer's position has come.
    has_resumed: bool,
    /// The executor waits for it to be writable too.
    awaits_room: bool,
}

impl Connection {
    fn is_ready(&self) -> bool {
        self.has_resumed && self.position_sent == self.position.len()
    }
}

/// How a connection came to its end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// With FIN, and with no sign of a proxy.
    HungUp,
    Broken,
}

#[derive(Default)]
pub struct Stream {
    reader: Reader,
    pub writer: Writer,
    connection: Option<Connection>,
    /// It has lost a connection that was in use, so the next counts as a reconnection.
    pub was_interrupted: bool,
    /// What had been acknowledged and received by the last tick.
    marks: [u64; 2],
    /// For how many ticks it has waited for the peer in vain: on this connection, and on any.
    pub quiet_ticks: u32,
    pub stalled_ticks: u32,
    pub idle_ticks: u32,
    /// How many connections in a row have ended before they carried a byte or lasted to a tick.
    pub early_losses: u32,
    /// How often it has been considered for a poll since it last brought anything.
    empty_polls: u32,
}

impl Stream {
    pub fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    pub fn is_ready(&self) -> bool {
        self.connection.as_ref().is_some_and(Connection::is_ready) && !self.writer.has_failed
    }

    pub fn received(&self) -> u64 {
        self.reader.received
    }

    pub fn is_within_frame(&self) -> bool {
        self.reader.is_within_frame()
    }

    /// Whether a frame is on its way, in either direction, as far as this end knows.
    pub fn is_in_use(&self) -> bool {
        self.writer.awaits_acknowledgement() || self.is_within_frame()
    }

    pub fn is_flushed(&self) -> bool {
        // A connection that resumes may turn out to have bytes to write again.
        self.writer.is_flushed() && self.connection.as_ref().is_none_or(Connection::is_ready)
    }

    /// The stream has no connection. If the executor cannot watch this one, it still has none.
    pub fn connect(&mut self, NewConnection { mut pipe, is_direct }: NewConnection, watcher: &dyn Watcher) {
        if pipe.descriptor().is_some_and(|descriptor| watcher.add(descriptor).is_err()) {
            self.early_losses = self.early_losses.saturating_add(1);
            return pipe.abort();
        }
        let (position, position_sent) = (self.reader.restart().to_le_bytes(), 0);
        self.connection =
            Some(Connection { pipe, is_direct, position, position_sent, has_resumed: false, awaits_room: false });
        (self.writer.has_failed, self.quiet_ticks, self.idle_ticks) = (false, 0, 0);
    }

    /// Takes its connection away. Dropping that closes it in good order.
    pub fn disconnect(&mut self, watcher: &dyn Watcher) -> Option<Box<dyn Pipe>> {
        let pipe = self.connection.take()?.pipe;
        self.early_losses = self.early_losses.saturating_add(1);
        // A child that is being started may hold the socket open for a while yet.
        pipe.descriptor().into_iter().for_each(|descriptor| watcher.remove(descriptor));
        Some(pipe)
    }

    pub fn has_resumed(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| connection.has_resumed)
    }

    pub fn inject(&mut self, header: &[u8], payload: &[u8], ticket: Option<Ticket>) -> Submitted {
        let ready = self.connection.as_mut().filter(|connection| connection.is_ready());
        self.writer.inject(ready.map(|connection| &mut *connection.pipe as &mut dyn Sink), header, payload, ticket)
    }

    pub fn is_in_burst(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| self.writer.has_short_burst(&*connection.pipe))
    }

    pub fn flush(&mut self, inbox: &mut dyn Inbox) -> usize {
        let Some(connection) = self.connection.as_mut().filter(|_| !self.writer.has_failed) else { return 0 };
        let sent_before = connection.position_sent;
        if sent_before < connection.position.len() {
            match connection.pipe.write(&[IoSlice::new(&connection.position[connection.position_sent..])]) {
                Ok(written) => connection.position_sent += written,
                Err(error) => self.writer.has_failed = !is_passing(&error),
            }
        }
        let written = if connection.is_ready() { self.writer.flush(&mut *connection.pipe, inbox) } else { 0 };
        written + connection.position_sent - sent_before
    }

    /// Whether to read it without being told that it is ready. Each read adds to the time of a small message.
    pub fn is_worth_polling(&mut self) -> bool {
        self.empty_polls = self.empty_polls.wrapping_add(1);
        self.empty_polls < EMPTY_POLLS || self.empty_polls.is_multiple_of(EMPTY_POLLS)
    }

    /// Delivers what has arrived, and says if the connection has ended. It fails only if the peer breaks the protocol.
    pub fn poll(&mut self, inbox: &mut dyn Inbox) -> io::Result<Option<Ending>> {
        let Some(connection) = &mut self.connection else { return Ok(None) };
        self.writer.end_burst();
        self.reader.is_paused = false;
        let before = [self.writer.acknowledged(), self.reader.received];
        let outcome = connection.pipe.deliver(&mut self.reader, inbox);
        if !connection.has_resumed
            && let Some(position) = self.reader.peer_position()
        {
            self.writer.resume(position, inbox)?;
            connection.has_resumed = true;
            std::mem::take(&mut self.was_interrupted).then(|| inbox.reconnected());
        }
        if [self.writer.acknowledged(), self.reader.received] != before {
            (self.early_losses, self.empty_polls) = (0, 0);
        }
        let is_orderly = || connection.is_direct && connection.has_resumed && connection.pipe.is_half_closed();
        match outcome {
            Ok(_) => Ok(None),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(error),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && is_orderly() => Ok(Some(Ending::HungUp)),
            Err(_) => Ok(Some(Ending::Broken)),
        }
    }

    /// If acknowledgements come on this stream, they may be stuck behind other bytes, which then count for them.
    pub fn tick(&mut self, carries_acknowledgements: bool) {
        let marks = [self.writer.acknowledged(), self.reader.received];
        let before = std::mem::replace(&mut self.marks, marks);
        let has_moved = marks[0] != before[0] || carries_acknowledgements && marks[1] != before[1];
        let count = |ticks: u32, goes_on| if goes_on { ticks.saturating_add(1) } else { 0 };
        let is_stalled = self.writer.awaits_acknowledgement() && !has_moved;
        self.stalled_ticks = count(self.stalled_ticks, is_stalled);
        self.quiet_ticks = count(self.quiet_ticks, is_stalled || self.is_connected() && !self.has_resumed());
        self.idle_ticks = count(self.idle_ticks, marks == before && !self.is_in_use());
        if self.has_resumed() {
            self.early_losses = 0;
        }
        // The ordered stream may have needed a kernel pipe only until a bulk connection opened.
        self.connection.iter_mut().for_each(|connection| connection.pipe.rest());
        // Not only when it is idle, which heartbeats seldom let it be.
        if marks[0] - before[0] <= QUIET_TICK {
            self.writer.shrink();
        }
        if marks[1] - before[1] <= QUIET_TICK {
            self.reader.shrink();
        }
    }

    /// Prepares to sleep until the connection is readable or, if there is something to write, writable.
    pub fn arm(&mut self, watcher: &dyn Watcher) {
        let Some(connection) = &mut self.connection else { return };
        connection.pipe.rest();
        let has_bytes =
            connection.position_sent < connection.position.len() || connection.has_resumed && !self.writer.is_flushed();
        let awaits_room = has_bytes && !self.writer.has_failed;
        if std::mem::replace(&mut connection.awaits_room, awaits_room) != awaits_room {
            connection.pipe.await_room(watcher, awaits_room);
        }
    }

    pub fn abort_on_close(&mut self) {
        self.connection.iter_mut().for_each(|connection| connection.pipe.abort());
    }
}
