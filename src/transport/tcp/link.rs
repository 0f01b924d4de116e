//! A TCP link: which stream a frame takes, what is acknowledged when, and which streams want a connection.

use std::{array, io, mem, ops::Range, os::fd::BorrowedFd, sync::Arc};

use super::{
    BULK, CAPABILITIES, FRAGMENT_SIZE, IDLE, ORDERED, STREAMS,
    notes::{CLOSE, Notes},
    session::{Demand, News, Session, Status},
    stream::{Ending, Stream},
    writer::MOST_UNACKNOWLEDGED,
};
use crate::{
    memory::{Region, Span},
    transport::{
        Bottleneck, Capabilities, Flow, Inbox, Link, Polling, SHORTEST_VECTOR, Sleep, Submitted, Ticket, Transfer,
        Watcher,
    },
};

/// A shorter fragment is a small message that had no credit, or the end of a long one.
const SHORTEST_BULK: usize = 16 << 10;
/// A message of this length is spread over all bulk streams. So are shorter ones, after this much without a pause.
const SHORTEST_SPREAD: usize = 4 << 20;
const SHORTEST_SPREAD_RUN: usize = 16 << 20;
/// So is everything on a link that needs this window. A round trip's bytes then outgrow one socket's default buffer.
const SHORTEST_SPREAD_WINDOW: usize = 8 << 20;
/// A zero-copy send saves a copy, and costs a round trip: within a host, and across a network.
const SHORTEST_ZERO_COPY: [usize; 2] = [1 << 20, 4 << 20];
/// Fewer fragments take fewer system calls. Small messages have their own connection, and wait for no cable.
const FRAGMENT_SIZE_WITHIN_HOST: usize = 2 << 20;
/// An acknowledgement goes with a later frame or at a tick, but by itself after this much.
const ACKNOWLEDGED_AFTER: u64 = MOST_UNACKNOWLEDGED as u64 / 4;
/// Bulk connections are asked for until this many ticks after a fragment, and closed after this many without any.
const BULK_WANTED_TICKS: u32 = 2;
const BULK_IDLE_TICKS: u32 = 40;

/// What is known of a link when it opens.
#[derive(Clone, Copy)]
pub struct Route {
    /// The peer is on another host.
    pub is_remote: bool,
    pub is_lower_rank: bool,
    /// This rank is among those that are to notice the peer's crash, and cannot ask its own kernel.
    pub keeps_idle_connection: bool,
    pub has_zero_copy: bool,
    /// A connection that brings no acknowledgement for this many ticks is replaced. After this many, the link is lost.
    pub quiet_ticks: u32,
    pub longest_break_ticks: u32,
}

pub struct TcpLink {
    route: Route,
    session: Arc<Session>,
    /// `None` until the executor has taken the link. Only then does it take up a connection.
    watcher: Option<Box<dyn Watcher>>,
    /// Up to the last that has ever had a connection.
    streams: Vec<Stream>,
    /// The bytes that have come since the last acknowledgement, and whether any of those were not notes.
    unacknowledged: u64,
    owes_acknowledgement: bool,
    /// That one fell within a frame, so even a few more bytes may end a fragment.
    has_acknowledged_part: bool,
    /// The stream that took the last fragment, and the bulk stream that was read last.
    last_written: usize,
    last_read: usize,
    /// The bytes of fragments since the bulk streams last had none on their way.
    bulk_run: usize,
    /// For how long each bulk stream is yet worth a connection.
    wanted_ticks: [u32; STREAMS],
    is_signalled: bool,
    is_retracted: bool,
    is_cut: bool,
}

impl TcpLink {
    /// Its first connection comes through `session`, like any other.
    pub fn new(session: Arc<Session>, route: Route) -> Self {
        Self {
            route,
            session,
            watcher: None,
            streams: vec![Stream::default()],
            unacknowledged: 0,
            owes_acknowledgement: false,
            has_acknowledged_part: false,
            last_written: ORDERED,
            last_read: BULK.start,
            bulk_run: 0,
            wanted_ticks: [0; STREAMS],
            is_signalled: false,
            is_retracted: false,
            is_cut: false,
        }
    }

    // Sending.

    /// A frame is about to go, which may be the `Done` that ends a transfer. Its sender needs its fragments back by then.
    fn acknowledge_fragments(&mut self) {
        if self.unacknowledged >= SHORTEST_VECTOR as u64 || self.has_acknowledged_part {
            self.acknowledge();
        }
    }

    fn acknowledge(&mut self) {
        if mem::take(&mut self.unacknowledged) > 0 {
            let mut positions = [[0; 8]; STREAMS];
            positions.iter_mut().zip(&self.streams).for_each(|(word, it)| *word = it.received().to_le_bytes());
            let count = self.streams.len();
            self.streams[ORDERED].writer.note(positions[..count].as_flattened());
            self.owes_acknowledgement = false;
            self.has_acknowledged_part = self.streams.iter().any(Stream::is_within_frame);
        }
    }

    /// Within a host, each direction has a bulk stream to itself. On one socket, the two ranks' kernels would wait for
    /// each other's lock.
    fn own_stream(&self) -> Option<usize> {
        (!self.route.is_remote).then_some(BULK.start + usize::from(!self.route.is_lower_rank))
    }

    /// The streams that a fragment of `len` bytes may take.
    ///
    /// Flows that share a link finish together, and so late. That costs a pipeline of short messages a tenth of its
    /// speed, and a long run of bytes next to nothing.
    fn bulk_streams(&mut self, len: usize, transfer: Transfer) -> Range<usize> {
        if len < SHORTEST_BULK {
            return BULK.start..BULK.start;
        }
        if !self.streams.iter().skip(BULK.start).any(|stream| stream.writer.awaits_acknowledgement()) {
            self.bulk_run = 0;
        }
        let is_long = transfer.len >= SHORTEST_SPREAD
            || self.bulk_run >= SHORTEST_SPREAD_RUN
            || transfer.window >= SHORTEST_SPREAD_WINDOW;
        let streams = match self.own_stream() {
            Some(own) => own..own + 1,
            None if is_long => BULK,
            None => BULK.start..BULK.start + 1,
        };
        let was_wanted = self.wanted_ticks[streams.end - 1] > 0;
        self.wanted_ticks[streams.clone()].fill(BULK_WANTED_TICKS);
        if !was_wanted {
            self.publish();
        }
        streams
    }

    // Receiving.

    /// Returns the bytes that came. Setting up a connection is no sign of life, as data may yet fail to get through.
    fn receive(&mut self, id: usize, inbox: &mut dyn Inbox) -> io::Result<usize> {
        let Some(stream) = self.streams.get_mut(id) else { return Ok(0) };
        let (before, had_resumed) = (stream.received(), stream.has_resumed());
        let mut notes = Notes::new(inbox);
        let ending = if id == ORDERED { stream.poll(&mut notes) } else { stream.poll(notes.inbox) }?;
        let (moved, has_just_resumed) = (stream.received() - before, stream.has_resumed() && !had_resumed);
        self.unacknowledged += moved;
        self.owes_acknowledgement |= moved > 0 && (id != ORDERED || notes.has_frames || stream.is_within_frame());
        for (stream, &position) in self.streams.iter_mut().zip(&notes.positions[..notes.streams]) {
            stream.writer.acknowledge(position, notes.inbox)?;
        }
        if notes.is_closed {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the link without a goodbye"));
        }
        if ending == Some(Ending::HungUp) {
            self.session.hung_up();
        }
        if ending.is_some() {
            self.disconnect(id);
        }
        if ending.is_some() || has_just_resumed {
            self.publish();
        }
        Ok(moved as usize)
    }

    // Connections.

    /// With a reset, since an orderly end is the sign of a crash.
    fn disconnect(&mut self, id: usize) {
        let (stream, Some(watcher)) = (&mut self.streams[id], &self.watcher) else { return };
        stream.was_interrupted |= stream.has_resumed() && (id == ORDERED || stream.is_in_use());
        stream.disconnect(&**watcher).into_iter().for_each(|mut pipe| pipe.abort());
    }

    #[cold]
    fn take_news(&mut self, inbox: &mut dyn Inbox) {
        let News { connections, has_ticked } = self.session.take_news();
        if has_ticked {
            self.tick();
        }
        for (id, mut connection) in connections.into_iter().enumerate().filter_map(|(id, it)| Some((id, it?))) {
            self.streams.resize_with(self.streams.len().max(id + 1), Stream::default);
            self.disconnect(id);
            let Some(watcher) = self.watcher.as_ref().filter(|_| !self.is_cut) else {
                connection.pipe.abort();
                continue;
            };
            self.streams[id].connect(connection, &**watcher);
            // TLS may have read the peer's position already, and then no descriptor tells of it. Nothing else can have
            // come, as the peer has yet to hear this end's.
            if self.receive(id, inbox).is_err() {
                self.disconnect(id);
            }
        }
        self.publish();
    }

    fn tick(&mut self) {
        // Not for notes alone, or two idle links would keep each other busy.
        if self.owes_acknowledgement {
            self.acknowledge();
        }
        self.wanted_ticks = self.wanted_ticks.map(|ticks| ticks.saturating_sub(1));
        self.streams.iter_mut().enumerate().for_each(|(id, stream)| stream.tick(id == ORDERED));
        for id in BULK.start..self.streams.len() {
            if self.streams[id].idle_ticks >= BULK_IDLE_TICKS && self.wanted_ticks[id] == 0 {
                self.disconnect(id);
            }
        }
    }

    fn publish(&self) {
        self.session.publish(array::from_fn(|id| Status {
            demand: self.demand(id),
            is_connected: self.streams.get(id).is_some_and(Stream::is_connected),
            early_losses: self.streams.get(id).map_or(0, |stream| stream.early_losses),
        }));
    }

    /// A connection that has gone quiet stays until the next is there, since its peer may only be slow.
    fn demand(&self, id: usize) -> Demand {
        let stream = self.streams.get(id);
        if stream.is_some_and(|stream| stream.stalled_ticks > self.route.longest_break_ticks) {
            return Demand::Overdue;
        } else if stream.is_some_and(|stream| stream.is_connected() && stream.quiet_ticks < self.route.quiet_ticks) {
            return Demand::None;
        }
        let is_useful = match id {
            ORDERED => true,
            IDLE => self.route.keeps_idle_connection && self.streams[ORDERED].has_resumed(),
            _ => self.wanted_ticks[id] > 0,
        };
        match stream.is_some_and(|stream| stream.writer.awaits_acknowledgement()) {
            true => Demand::Needed,
            false if is_useful => Demand::Optional,
            false => Demand::None,
        }
    }
}

/// Each bulk stream once, beginning with the one after `last`.
fn bulk_after(last: usize) -> impl Iterator<Item = usize> {
    let first = (last + 1).max(BULK.start);
    (first..BULK.end).chain(BULK.start..first)
}

impl Link for TcpLink {
    fn capabilities(&self) -> Capabilities {
        let Route { is_remote, has_zero_copy, .. } = self.route;
        Capabilities {
            bottleneck: if is_remote { Bottleneck::Unknown } else { Bottleneck::Processor },
            fragment_size: if is_remote { FRAGMENT_SIZE } else { FRAGMENT_SIZE_WITHIN_HOST },
            shortest_zero_copy: has_zero_copy.then_some(SHORTEST_ZERO_COPY[usize::from(is_remote)]),
            ..CAPABILITIES
        }
    }

    fn attach(&mut self, watcher: Box<dyn Watcher>) {
        self.watcher = Some(watcher);
    }

    fn inject(&mut self, header: &[u8], payload: &[u8], ticket: Option<Ticket>) -> Submitted {
        if !self.streams[ORDERED].writer.takes_frames() {
            return Submitted::Busy;
        }
        self.acknowledge_fragments();
        self.streams[ORDERED].inject(header, payload, ticket)
    }

    fn follow_fragment(&mut self, header: &[u8]) -> Submitted {
        match self.last_written {
            ORDERED => self.inject(header, &[], None),
            id => self.streams[id].inject(header, &[], None),
        }
    }

    fn submit(&mut self, header: &[u8], payload: Span, ticket: Ticket) -> Submitted {
        self.submit_part(header, payload, ticket, Transfer::default())
    }

    fn submit_part(&mut self, header: &[u8], payload: Span, ticket: Ticket, transfer: Transfer) -> Submitted {
        let allowed = self.bulk_streams(payload.len(), transfer);
        let is_open = |id: &usize| allowed.contains(id) && self.streams.get(*id).is_some_and(Stream::is_ready);
        let mut open = bulk_after(self.last_written).filter(is_open).peekable();
        let fallback = open.peek().is_none().then_some(ORDERED);
        let Some(id) = open.chain(fallback).find(|&id| self.streams[id].writer.takes_fragments()) else {
            return Submitted::Busy;
        };
        if id == ORDERED {
            self.acknowledge_fragments();
        }
        (self.last_written, self.bulk_run) = (id, self.bulk_run.saturating_add(payload.len()));
        self.streams[id].writer.submit(header, payload, ticket, transfer.is_zero_copy);
        Submitted::Later
    }

    fn set_cut(&mut self, is_cut: bool) {
        self.is_cut = is_cut;
        if is_cut {
            (0..self.streams.len()).for_each(|id| self.disconnect(id));
            self.publish();
        }
    }

    fn retract(&mut self) {
        self.is_retracted = true;
        self.streams.iter_mut().for_each(Stream::abort_on_close);
    }

    fn flush(&mut self, inbox: &mut dyn Inbox) -> usize {
        if self.session.has_news() && self.watcher.is_some() {
            self.take_news(inbox);
        }
        self.streams.iter_mut().map(|stream| stream.flush(inbox)).sum()
    }

    fn is_flushed(&self) -> bool {
        !self.session.has_news() && self.streams.iter().all(Stream::is_flushed)
    }

    fn is_in_burst(&self) -> bool {
        self.streams[ORDERED].is_in_burst()
            && !self.session.has_news()
            && self.streams[1..].iter().all(Stream::is_flushed)
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> io::Result<usize> {
        let mut moved = self.receive(ORDERED, inbox)?;
        let is_signalled = mem::take(&mut self.is_signalled);
        if is_signalled && moved == 0 {
            self.receive(IDLE, inbox)?;
        }
        if self.streams.len() > BULK.start {
            let enough = moved + FRAGMENT_SIZE;
            for id in bulk_after(self.last_read) {
                if !is_signalled && !self.streams.get_mut(id).is_some_and(Stream::is_worth_polling) {
                    continue;
                }
                (moved, self.last_read) = (moved + self.receive(id, inbox)?, id);
                if moved >= enough {
                    break;
                }
            }
        }
        if self.unacknowledged >= ACKNOWLEDGED_AFTER {
            self.acknowledge();
        }
        Ok(moved)
    }

    fn polling(&self) -> Polling {
        Polling::Descriptor
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn signalled(&mut self) {
        self.is_signalled = true;
    }

    fn arm(&mut self) -> Sleep {
        if let Some(watcher) = &self.watcher {
            self.streams.iter_mut().for_each(|stream| stream.arm(&**watcher));
        }
        Sleep::UntilReadable
    }
}

/// If the note does not get through, the peer dials again and is told.
impl Drop for TcpLink {
    fn drop(&mut self) {
        self.session.close();
        if !self.is_retracted {
            self.streams[ORDERED].writer.note(CLOSE);
            while self.streams[ORDERED].flush(&mut Nobody) > 0 {}
        }
        if let Some(watcher) = &self.watcher {
            self.streams.iter_mut().for_each(|stream| drop(stream.disconnect(&**watcher)));
        }
    }
}

/// The inbox of a link that is being dropped.
struct Nobody;

impl Inbox for Nobody {
    fn frame(&mut self, _: &[u8], _: &[u8]) -> Flow {
        Flow::Pause
    }

    fn destination(&mut self, _: &[u8], _: usize) -> Option<Region> {
        None
    }

    fn landed(&mut self, _: &[u8], _: Region) {}

    fn completed(&mut self, _: Ticket) {}
}
