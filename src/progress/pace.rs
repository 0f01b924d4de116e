//! How long a waiting task keeps its core, and how often one that never waits lets its runtime do something else.

use std::{
    pin::pin,
    sync::atomic::{AtomicUsize, Ordering},
    task::{Context, Poll},
    time::Duration,
};

use super::Engine;

/// After this much effort, some 100 µs, a task lets its runtime see to timers and sockets.
const EFFORT_PER_YIELD: usize = 1 << 20;
/// Higher, so that a task which does wait now and then yields there, where the runtime is sure to see to its timers.
const EFFORT_WITHOUT_WAITING: usize = 3 * EFFORT_PER_YIELD;
const EFFORT_PER_POLL: usize = 1 << 10;

#[derive(Clone, Copy, Default)]
pub struct Pace {
    /// How often a fresh wait polls the links in memory before it reads the clock, and a small collective
    /// looks for each message within its call. The second takes about a microsecond: a few messages between far cores.
    busy_polls: usize,
    /// How long one poll may spin.
    pub(super) spin: Duration,
    /// How long a task goes on polling before it parks.
    pub(super) patience: Duration,
    /// The most that recent bulk data adds to that.
    pub(super) extension: Duration,
    /// How often the background thread looks whether a task still drives. Work left behind waits for at most two naps.
    pub(super) nap: Duration,
    pub(super) shares_core: bool,
}

impl Pace {
    /// The patience outlasts a parked peer's waking. With less, two ranks keep each other parking by turns.
    pub(super) const OWN_CORE: Self = Self {
        busy_polls: 2000,
        spin: Duration::from_micros(5),
        patience: Duration::from_micros(100),
        extension: Duration::from_millis(2),
        // Each costs a busy core about half a percent.
        nap: Duration::from_millis(1),
        shares_core: false,
    };
    /// The time passes mostly in other ranks, which are offered the core after every idle turn. The spin outlasts a few
    /// turns of each, and the patience a long one of each of a dozen. The end of a nap upsets the order of their turns.
    pub(super) const OVERSUBSCRIBED: Self = Self {
        busy_polls: 0,
        spin: Duration::from_micros(50),
        patience: Duration::from_millis(2),
        nap: Duration::from_millis(4),
        shares_core: true,
        ..Self::OWN_CORE
    };

    /// One that never looks at the time.
    #[cfg(test)]
    pub fn simulated(busy_polls: usize) -> Self {
        Self { busy_polls, nap: Self::OWN_CORE.nap, ..Self::default() }
    }

    /// None while a task owes its runtime a yield, or the executor a thorough turn.
    pub(super) fn busy_polls(&self, engine: &Engine) -> usize {
        let is_behind = engine.effort.is_spent() || engine.is_thorough_turn_due.load(Ordering::Relaxed);
        if is_behind { 0 } else { self.busy_polls }
    }
}

/// Roughly the bytes handled since a task last let its runtime do something else. Only a hint, so it is relaxed.
#[derive(Default)]
pub struct Effort(AtomicUsize);

impl Effort {
    pub(super) fn is_spent(&self) -> bool {
        self.0.load(Ordering::Relaxed) >= EFFORT_PER_YIELD
    }

    /// Counts an operation that has ended. Says whether a task that never has to wait is to [yield](Self::step_aside).
    pub fn add(&self, bytes: usize) -> bool {
        let effort = self.0.load(Ordering::Relaxed) + EFFORT_PER_POLL + bytes.min(EFFORT_PER_YIELD);
        self.0.store(effort, Ordering::Relaxed);
        effort >= EFFORT_WITHOUT_WAITING
    }

    pub fn step_aside<T>(&self, cx: &mut Context) -> Poll<T> {
        self.0.store(0, Ordering::Relaxed);
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Has a task that has `moved` so many bytes polled again soon.
    pub(super) fn come_back(&self, moved: usize, cx: &mut Context) {
        let effort = self.0.load(Ordering::Relaxed) + moved;
        self.0.store(if effort < EFFORT_PER_YIELD { effort } else { 0 }, Ordering::Relaxed);
        if effort < EFFORT_PER_YIELD {
            return cx.waker().wake_by_ref();
        }
        // On tokio this wakes the task only after timers and sockets were served; elsewhere, at once. Under a foreign
        // `block_on` inside tokio it never does, and the background thread takes over.
        let _ = pin!(tokio::task::yield_now()).poll(cx);
    }
}
