//! What a TCP link shares with whoever opens its connections.
//!
//! The link says which of its streams want a connection, and takes up those that are offered. Either rank may dial at
//! any time. Each keeps the connection with the highest [`Attempt`], so the two settle on the same one.

use std::{
    mem,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{BULK, ORDERED, Pipe, STREAMS};
use crate::sync::lock;

/// Orders the connections of one stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attempt {
    /// Higher than any that its dialler knew of.
    pub number: u64,
    /// Settles dials that cross.
    pub is_by_lower_rank: bool,
}

/// How much a stream wants a new connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Demand {
    #[default]
    None,
    /// The link can do without, for now.
    Optional,
    /// Frames wait for it.
    Needed,
    /// They have waited too long, whatever connections came and went.
    Overdue,
}

/// What the link says of one stream.
#[derive(Clone, Copy)]
pub(super) struct Status {
    pub demand: Demand,
    pub is_connected: bool,
    pub early_losses: u32,
}

/// A connection whose far end has proved who it is, and has agreed which stream it carries.
pub struct NewConnection {
    pub pipe: Box<dyn Pipe>,
    /// Both ends see the same port for the dialler, which few proxies keep. So a FIN is likely to be the peer's own.
    pub is_direct: bool,
}

/// What has happened since the link last asked.
pub(super) struct News {
    pub connections: [Option<NewConnection>; STREAMS],
    pub has_ticked: bool,
}

#[derive(Default)]
struct Slot {
    demand: Demand,
    early_losses: u32,
    /// Somebody has been asked to dial, and has not stopped.
    is_dialled: bool,
    /// The highest attempt that has been offered, and the highest number that has been used.
    current: Attempt,
    last_number: u64,
    offered: Option<NewConnection>,
}

#[derive(Default)]
struct State {
    slots: [Slot; STREAMS],
    has_ticked: bool,
    is_down: bool,
    was_hung_up_on: bool,
    is_closed: bool,
    bulk_permit: Option<OwnedSemaphorePermit>,
}

pub struct Session {
    state: Mutex<State>,
    /// Spares the link the lock. Relaxed: whoever sets it then has the executor flush the link, under that one's lock.
    has_news: AtomicBool,
    /// Has a permit for each link of this rank that may have bulk connections at one time.
    bulk_links: Arc<Semaphore>,
    start_dialling: Box<dyn Fn(usize) + Send + Sync>,
}

impl Session {
    /// `start_dialling` is given a stream. Its callee goes on until [`Self::keep_dialling`] says no.
    pub fn new(bulk_links: Arc<Semaphore>, start_dialling: impl Fn(usize) + Send + Sync + 'static) -> Arc<Self> {
        let (state, has_news) = Default::default();
        Arc::new(Self { state, has_news, bulk_links, start_dialling: Box::new(start_dialling) })
    }

    // For whoever opens connections.

    pub fn demand(&self, stream: usize) -> Demand {
        lock(&self.state).slots[stream].demand
    }

    /// How many connections in a row have been of no use.
    pub fn early_losses(&self, stream: usize) -> u32 {
        lock(&self.state).slots[stream].early_losses
    }

    pub fn keep_dialling(&self, stream: usize) -> bool {
        let slot = &mut lock(&self.state).slots[stream];
        slot.is_dialled = slot.demand != Demand::None;
        slot.is_dialled
    }

    pub fn next_number(&self, stream: usize) -> u64 {
        let slot = &mut lock(&self.state).slots[stream];
        slot.last_number = slot.last_number.saturating_add(1);
        slot.last_number
    }

    /// Whether there are descriptors to spare for a connection of `stream`.
    pub fn has_room_for(&self, stream: usize) -> bool {
        !BULK.contains(&stream) || self.reserve(&mut lock(&self.state))
    }

    /// The executor is to flush the link next. A connection that has been overtaken is closed.
    pub fn offer(&self, stream: usize, attempt: Attempt, connection: NewConnection) {
        let mut state = lock(&self.state);
        let mut unwanted = Some(connection);
        if !state.is_closed && attempt > state.slots[stream].current {
            state.was_hung_up_on = false;
            state.is_down &= stream != ORDERED;
            let slot = &mut state.slots[stream];
            (slot.current, slot.last_number) = (attempt, slot.last_number.max(attempt.number));
            slot.demand = Demand::None;
            mem::swap(&mut slot.offered, &mut unwanted);
            self.has_news.store(true, Ordering::Relaxed);
        }
        drop(state);
        unwanted.into_iter().for_each(|mut connection| connection.pipe.abort());
    }

    /// The executor is to flush the link next.
    pub fn tick(&self) {
        lock(&self.state).has_ticked = true;
        self.has_news.store(true, Ordering::Relaxed);
    }

    /// Whether the ordered stream has no connection, and so has delivered all that it had been brought.
    pub fn is_down(&self) -> bool {
        lock(&self.state).is_down
    }

    /// Whether the peer's kernel has ended a connection in good order, as it does for a process that dies.
    pub fn was_hung_up_on(&self) -> bool {
        lock(&self.state).was_hung_up_on
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }

    // For the link.

    pub(super) fn has_news(&self) -> bool {
        self.has_news.load(Ordering::Relaxed)
    }

    pub(super) fn take_news(&self) -> News {
        let mut state = lock(&self.state);
        self.has_news.store(false, Ordering::Relaxed);
        let connections = state.slots.each_mut().map(|slot| slot.offered.take());
        News { connections, has_ticked: mem::take(&mut state.has_ticked) }
    }

    pub(super) fn hung_up(&self) {
        lock(&self.state).was_hung_up_on = true;
    }

    pub(super) fn publish(&self, streams: [Status; STREAMS]) {
        let mut state = lock(&self.state);
        let is_in_use = |stream: usize| {
            streams[stream].demand != Demand::None
                || streams[stream].is_connected
                || state.slots[stream].offered.is_some()
        };
        let uses_bulk = BULK.into_iter().any(is_in_use);
        let has_permit = uses_bulk && self.reserve(&mut state);
        state.bulk_permit.take_if(|_| !uses_bulk);
        state.is_down = !streams[ORDERED].is_connected && state.slots[ORDERED].offered.is_none();
        for (stream, (slot, Status { demand, early_losses, .. })) in state.slots.iter_mut().zip(streams).enumerate() {
            slot.early_losses = early_losses;
            let is_barred = demand == Demand::Optional && BULK.contains(&stream) && !has_permit;
            slot.demand = if is_barred || slot.offered.is_some() { Demand::None } else { demand };
            if slot.demand != Demand::None && !mem::replace(&mut slot.is_dialled, true) {
                (self.start_dialling)(stream);
            }
        }
    }

    pub(super) fn close(&self) {
        let _outlives_the_lock = mem::replace(&mut *lock(&self.state), State { is_closed: true, ..State::default() });
    }

    fn reserve(&self, state: &mut State) -> bool {
        if state.bulk_permit.is_none() && !state.is_closed {
            state.bulk_permit = self.bulk_links.clone().try_acquire_owned().ok();
        }
        state.bulk_permit.is_some()
    }
}
