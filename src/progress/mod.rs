//! The executor: it moves frames between the protocol and the links, and decides who does that when.
//!
//! Waking a thread costs a hundred times what a message does, so the task that awaits an operation drives the executor
//! itself ([`wait`]). A [`background`] thread does whatever no task is doing. One lock guards everything; bulk copies,
//! collectives and the user's wakers and destructors run outside it.

mod alarm;
mod background;
mod link_events;
#[cfg(feature = "metrics")]
mod meters;
mod ports;
mod spokes;
mod start;
mod task;
mod turn;
mod wait;

use std::{
    collections::BTreeSet,
    io,
    ops::{Deref, DerefMut},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Instant,
};

use rustc_hash::FxHashMap;
use tokio::sync::mpsc::UnboundedSender;

use self::{alarm::Alarm, ports::Ports, turn::Task};
pub use self::{
    link_events::{ConnectorCommand, EngineConfig, Hosts, LinkEvents, NewLink},
    start::Begun,
    wait::{Pace, Wait},
};
use crate::{
    Rank,
    memory::Arena,
    protocol::{OpId, Protocol},
    sync,
};

pub struct Engine {
    pub rank: Rank,
    pub size: usize,
    pub arena: Arc<Arena>,
    pub hosts: Hosts,
    pace: Pace,
    has_met_trouble: Arc<AtomicBool>,
    core: Mutex<Core>,
    alarm: Alarm,

    // Hints, all relaxed: a stale one delays work by a nap at most.
    /// Threads that wait for the lock, which a spinning task would otherwise take again and again.
    contenders: AtomicUsize,
    /// A task has taken a turn since the background thread's last nap. Never set while armed.
    driven: AtomicBool,
    /// The next task to take a turn is to do what the background thread would have.
    chores_due: AtomicBool,
    /// Roughly the bytes handled since a task last let its runtime do something else.
    effort: AtomicUsize,
}

pub struct Core {
    pub protocol: Protocol,
    ports: Ports,
    tasks: FxHashMap<OpId, Task>,
    deadlines: BTreeSet<(Instant, OpId)>,
    dials: Option<UnboundedSender<ConnectorCommand>>,
    /// Peers ring the doorbell, and the background thread waits for it. Otherwise that thread naps.
    armed: bool,
    /// Waiting tasks that have woken themselves to drive again. Counted afresh in each epoch, as some never return.
    spinners: usize,
    epoch: u64,
    /// Until when recent bulk data makes more of it likely, and the count of bytes that this reflects.
    busy_until: Instant,
    bytes_seen: usize,
    /// Until when the background thread stays awake for another request to a window.
    serving_until: Option<Instant>,
}

impl Engine {
    /// An executor without a background thread.
    pub fn new(config: EngineConfig, pace: Pace, clock: fn() -> Instant) -> io::Result<Self> {
        let EngineConfig { rank, size, arena, eager_limit, hosts, timing, shared_queue, dials, .. } = config;
        let ports = Ports::new(size, shared_queue)?;
        let alarm = Alarm::new(ports.descriptor())?;
        let protocol = Protocol::new(rank, size, arena.clone(), eager_limit, !pace.shares_core, timing, clock);
        let core = Core {
            protocol,
            ports,
            tasks: FxHashMap::default(),
            deadlines: BTreeSet::new(),
            dials: Some(dials),
            armed: true,
            spinners: 0,
            epoch: 0,
            busy_until: Instant::now(),
            bytes_seen: 0,
            serving_until: None,
        };
        let (contenders, driven, chores_due, effort) = Default::default();
        Ok(Self {
            rank,
            size,
            arena,
            hosts,
            pace,
            has_met_trouble: core.protocol.has_met_trouble.clone(),
            core: Mutex::new(core),
            alarm,
            contenders,
            driven,
            chores_due,
            effort,
        })
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        Locked(Some(self.core.try_lock().unwrap_or_else(|_| self.contend())))
    }

    /// False as long as no rank has departed, and this one has not begun to leave.
    #[inline]
    pub fn is_troubled(&self) -> bool {
        self.has_met_trouble.load(Ordering::Relaxed)
    }

    #[cold]
    fn contend(&self) -> MutexGuard<'_, Core> {
        self.contenders.fetch_add(1, Ordering::Relaxed);
        let core = sync::lock(&self.core);
        self.contenders.fetch_sub(1, Ordering::Relaxed);
        core
    }
}

/// The executor's state. Letting go of it wakes the tasks that became ready meanwhile.
pub struct Locked<'a>(Option<MutexGuard<'a, Core>>);

impl Deref for Locked<'_> {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        self.0.as_ref().expect("held until dropped")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Core {
        self.0.as_mut().expect("held until dropped")
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.protocol.operations.has_deferred() {
            self.run_deferred();
        }
    }
}

impl Locked<'_> {
    #[inline(never)]
    fn run_deferred(&mut self) {
        let deferred = self.protocol.operations.take_deferred();
        self.0 = None;
        deferred.run();
    }
}
