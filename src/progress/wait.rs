//! How a task waits for an operation: it spins, then yields to its runtime, then parks.

use std::{
    pin::pin,
    sync::atomic::Ordering,
    task::{Context, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use super::{Core, Engine, Locked};
use crate::protocol::{Completion, Content, OpId, Waiter};

/// How long a waiting task keeps its core.
#[derive(Clone, Copy, Default)]
pub struct Pace {
    /// How often a fresh wait polls the links in memory before it so much as reads the clock.
    sprint: usize,
    /// How long one poll may spin.
    spin: Duration,
    /// How long a task goes on polling before it parks.
    patience: Duration,
    /// The most that recent bulk data adds to that.
    extension: Duration,
    /// How often the background thread looks whether a task still drives. Work left behind waits for at most two naps.
    pub(super) nap: Duration,
    pub(super) shares_core: bool,
}

impl Pace {
    /// The patience outlasts a parked peer's waking. With less, two ranks keep each other parking by turns.
    pub(super) const OWN_CORE: Self = Self {
        sprint: 2000,
        spin: Duration::from_micros(5),
        patience: Duration::from_micros(100),
        extension: Duration::from_millis(2),
        // Each costs a busy core about half a percent.
        nap: Duration::from_millis(1),
        shares_core: false,
    };
    /// The time passes mostly in other ranks, to which the core is offered after every idle turn. The spin outlasts a few
    /// turns of each, and the patience a long one of each of a dozen. The end of a nap upsets the order of their turns.
    pub(super) const OVERSUBSCRIBED: Self = Self {
        sprint: 0,
        spin: Duration::from_micros(50),
        patience: Duration::from_millis(2),
        nap: Duration::from_millis(4),
        shares_core: true,
        ..Self::OWN_CORE
    };

    /// How long the background thread waits, awake, for more to serve.
    pub(super) fn lingering(self) -> Duration {
        if self.shares_core { Duration::ZERO } else { self.patience }
    }

    /// One that never looks at the time.
    #[cfg(test)]
    pub fn simulated(sprint: usize) -> Self {
        Self { sprint, nap: Self::OWN_CORE.nap, ..Self::default() }
    }
}

/// After moving bulk data, a task expects its peer to take as long to answer as reading that data takes.
const BYTES_READ_PER_NS: usize = 4;
/// Less than this is not worth a look at the clock.
const BULK: usize = 16 << 10;
/// After this much effort, some 100 µs, a task lets its runtime see to timers and sockets.
const EFFORT_PER_YIELD: usize = 1 << 20;
/// Higher, so that a task which does wait now and then yields there, where the runtime is sure to see to its timers.
const EFFORT_WITHOUT_WAITING: usize = 3 * EFFORT_PER_YIELD;
const EFFORT_PER_POLL: usize = 1 << 10;
/// About a microsecond, for which a call keeps its caller: a few times what a message takes between distant cores.
const POLLS_PER_DASH: usize = 300;

/// One task's wait for an operation.
pub struct Wait {
    pub op: OpId,
    /// A second operation, which must succeed too.
    companion: Option<OpId>,
    deadline: Option<Instant>,
    state: Stance,
}

#[derive(Clone, Copy)]
enum Stance {
    Fresh,
    Spinning { since: Instant, epoch: u64 },
    Parked,
}

impl Wait {
    #[inline]
    pub fn new(op: OpId, companion: Option<OpId>, deadline: Option<Instant>) -> Self {
        Self { op, companion, deadline, state: Stance::Fresh }
    }
}

impl Engine {
    /// Drives the executor until the operation completes, for a bounded time, and fills in `done`. False means that its
    /// deadline has passed: then [`abandon`](Self::abandon) it.
    ///
    /// Returning the completion instead would copy it through every caller, each stalling on the stores before.
    #[inline(always)]
    pub fn poll(&self, wait: &mut Wait, done: &mut Completion, cx: &mut Context) -> Poll<bool> {
        if matches!((wait.state, wait.companion), (Stance::Fresh, None)) && self.sprint(wait.op, done) {
            return Poll::Ready(true);
        }
        self.poll_patiently(wait, cx).map(|completion| completion.map(|completion| *done = completion).is_some())
    }

    #[inline]
    fn may_sprint(&self) -> bool {
        self.pace.sprint > 0
            && self.effort.load(Ordering::Relaxed) < EFFORT_PER_YIELD
            && !self.chores_due.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn polls_for_a_dash(&self) -> usize {
        if self.may_sprint() { self.pace.sprint.min(POLLS_PER_DASH) } else { 0 }
    }

    /// The short way to a small message that is about to arrive. It gives up as soon as there is anything else to do.
    fn sprint(&self, op: OpId, done: &mut Completion) -> bool {
        if !self.may_sprint() {
            return false;
        }
        let mut core = self.lock();
        if core.protocol.operations.succeeded(op).is_none() {
            if !core.is_quiet() {
                return false;
            }
            self.driven.store(true, Ordering::Relaxed);
            let Core { ports, protocol, .. } = &mut *core;
            while ports.watch(protocol, self.pace.sprint, || self.contenders.load(Ordering::Relaxed) > 0) > 0
                && protocol.operations.runnable.front() == Some(&op)
                && protocol.resume_rounds(op, ports)
            {
                protocol.operations.runnable.pop_front();
                if protocol.operations.succeeded(op).is_some() || protocol.has_errands() {
                    break;
                }
            }
            core.push_out();
        }
        let is_taken = core.protocol.operations.take_into(op, done);
        if is_taken {
            self.exert(done.len);
            core.note_bulk(self.pace.extension);
        }
        is_taken
    }

    fn poll_patiently(&self, wait: &mut Wait, cx: &mut Context) -> Poll<Option<Completion>> {
        // Declared first to be dropped last: dropping a waker can drop a task, and with it an operation.
        let _old_wakers;
        let mut core = self.lock();
        let (was_parked, mut since) = match wait.state {
            Stance::Fresh => (false, None),
            Stance::Spinning { since, .. } => (false, Some(since)),
            Stance::Parked => (true, None),
        };
        _old_wakers = core.withdraw(wait);

        if core.is_finished(wait) {
            if self.exert(0) >= EFFORT_WITHOUT_WAITING {
                drop(core);
                return self.step_aside(cx);
            }
            return Poll::Ready(Some(self.finish(core, wait)));
        }
        if was_parked && (core.armed || core.spinners > 0) {
            // Polled along with something else, while another drives.
            return core.leave(wait, Stance::Parked, cx);
        }

        let (woken, moved) = (core.protocol.operations.woken, core.protocol.operations.moved);
        let mut entered = None;
        let stance = loop {
            let mut happened = true;
            self.disarm(&mut core);
            if self.effort.load(Ordering::Relaxed) < EFFORT_PER_YIELD {
                self.driven.store(true, Ordering::Relaxed);
                let with_chores =
                    self.chores_due.load(Ordering::Relaxed) && self.chores_due.swap(false, Ordering::Relaxed);
                (core, happened) = self.turn(core, with_chores);
                // Another task may have parked while this one was copying.
                self.disarm(&mut core);
            }
            core.note_bulk(self.pace.extension);
            if core.is_finished(wait) {
                self.exert(core.protocol.operations.moved.wrapping_sub(moved));
                return Poll::Ready(Some(self.finish(core, wait)));
            }

            let now = Instant::now();
            let since = *since.get_or_insert(now);
            let out_of_patience = !happened && now >= since.max(core.busy_until) + self.pace.patience;
            let crowded_out = core.spinners > 0 && now >= since.max(core.busy_until) + self.pace.patience;
            if crowded_out || out_of_patience && self.arm(&mut core) {
                break Stance::Parked;
            }
            let others_want_a_turn = core.spinners > 0
                || core.protocol.operations.woken != woken
                || self.contenders.load(Ordering::Relaxed) > 0
                || self.effort.load(Ordering::Relaxed) >= EFFORT_PER_YIELD;
            if others_want_a_turn || now >= *entered.get_or_insert(now) + self.pace.spin {
                break Stance::Spinning { since, epoch: core.epoch };
            }
            drop(core);
            match (happened, self.pace.shares_core) {
                (true, _) => {}
                (false, true) => thread::yield_now(),
                (false, false) => std::hint::spin_loop(),
            }
            core = self.lock();
        };

        let moved = core.protocol.operations.moved.wrapping_sub(moved);
        let poll = core.leave(wait, stance, cx);
        if core.armed && wait.deadline.is_some() {
            // The alarm was set before this deadline was known.
            self.set_alarm(&core);
        }
        drop(core);
        if poll.is_pending() && matches!(stance, Stance::Spinning { .. }) {
            self.come_back(moved, cx);
        }
        poll
    }

    /// Has the task polled again soon.
    fn come_back(&self, moved: usize, cx: &mut Context) {
        if self.effort.load(Ordering::Relaxed) + moved < EFFORT_PER_YIELD {
            self.effort.store(self.effort.load(Ordering::Relaxed) + moved, Ordering::Relaxed);
            return cx.waker().wake_by_ref();
        }
        self.effort.store(0, Ordering::Relaxed);
        // On tokio this wakes the task only after timers and sockets were served; elsewhere, at once. Under a foreign
        // `block_on` inside tokio it never does, and the background thread takes over.
        let _ = pin!(tokio::task::yield_now()).poll(cx);
    }

    #[inline]
    fn exert(&self, bytes: usize) -> usize {
        let effort = self.effort.load(Ordering::Relaxed) + EFFORT_PER_POLL + bytes.min(EFFORT_PER_YIELD);
        self.effort.store(effort, Ordering::Relaxed);
        effort
    }

    /// For an operation that has ended within its call: now and then, a task that never has to wait yields anyway.
    #[inline]
    pub fn is_time_to_yield(&self, bytes: usize) -> bool {
        self.exert(bytes) >= EFFORT_WITHOUT_WAITING
    }

    pub fn step_aside<T>(&self, cx: &mut Context) -> Poll<T> {
        self.effort.store(0, Ordering::Relaxed);
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// The completion of a finished wait: the operation's, unless its companion has failed.
    #[inline]
    fn finish(&self, mut core: Locked, wait: &mut Wait) -> Completion {
        let protocol = &mut core.protocol;
        let Some(companion) = wait.companion else { return protocol.operations.take(wait.op).unwrap_or_default() };
        let companion_failed = protocol.operations.succeeded(companion) == Some(false);
        let (telling, other) = if companion_failed { (companion, wait.op) } else { (wait.op, companion) };
        let completion = protocol.operations.take(telling).unwrap_or_default();
        protocol.give_up(other);
        core.push_out();
        self.disarm(&mut core);
        completion
    }

    /// Gives a wait up, and returns the memory of its operation if that is free.
    pub fn abandon(&self, wait: &mut Wait) -> Content {
        let (_old_wakers, _companion, content);
        let mut core = self.lock();
        _old_wakers = core.withdraw(wait);
        _companion = wait.companion.map(|companion| core.protocol.abandon(companion));
        content = core.protocol.abandon(wait.op);
        // Nobody may be driving now, but the executor is armed only if there was nothing to do.
        if core.push_out()
            || core.protocol.has_copies()
            || core.protocol.due() > 0
            || !core.protocol.operations.runnable.is_empty()
        {
            self.disarm(&mut core);
        }
        content
    }

    /// Whether the operation is unfinished, and whether its companion is.
    pub fn unfinished(&self, wait: &Wait) -> [bool; 2] {
        let core = self.lock();
        [Some(wait.op), wait.companion].map(|op| op.is_some_and(|op| core.protocol.operations.succeeded(op).is_none()))
    }
}

impl Core {
    /// Whether a task drives, alone, and has nothing to do but watch the links.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        let protocol = &self.protocol;
        let has_work = protocol.has_errands() || protocol.has_copies() || !protocol.operations.runnable.is_empty();
        !self.armed && self.spinners == 0 && !has_work
    }

    /// Takes back all that [`Self::leave`] left.
    #[inline]
    fn withdraw(&mut self, wait: &mut Wait) -> [Option<Waker>; 2] {
        match std::mem::replace(&mut wait.state, Stance::Fresh) {
            Stance::Fresh => return [None, None],
            Stance::Spinning { epoch, .. } => self.spinners -= usize::from(epoch == self.epoch),
            Stance::Parked => {}
        }
        if let Some(deadline) = wait.deadline {
            self.deadlines.remove(&(deadline, wait.op));
        }
        [Some(wait.op), wait.companion].map(|op| self.protocol.operations.set_waiter(op?, Waiter::Owner))
    }

    /// Ends a poll that found the operation unfinished.
    fn leave(&mut self, wait: &mut Wait, stance: Stance, cx: &Context) -> Poll<Option<Completion>> {
        if let Some(deadline) = wait.deadline {
            if deadline <= Instant::now() {
                return Poll::Ready(None);
            }
            self.deadlines.insert((deadline, wait.op));
        }
        for op in [Some(wait.op), wait.companion].into_iter().flatten() {
            self.protocol.operations.set_waiter(op, Waiter::Task(cx.waker().clone()));
        }
        self.spinners += usize::from(matches!(stance, Stance::Spinning { .. }));
        wait.state = stance;
        Poll::Pending
    }

    /// Both operations are complete, or one has failed.
    #[inline]
    fn is_finished(&self, wait: &Wait) -> bool {
        let succeeded = |op| self.protocol.operations.succeeded(op);
        matches!(
            (succeeded(wait.op), wait.companion.map_or(Some(true), succeeded)),
            (Some(_), Some(_)) | (Some(false), _) | (_, Some(false))
        )
    }

    #[inline]
    fn note_bulk(&mut self, extension: Duration) {
        let bytes = self.protocol.operations.moved.wrapping_sub(self.bytes_seen);
        if bytes >= BULK {
            self.bytes_seen = self.protocol.operations.moved;
            let now = Instant::now();
            let reading = Duration::from_nanos((bytes / BYTES_READ_PER_NS) as u64);
            self.busy_until = (self.busy_until.max(now) + reading).min(now + extension);
        }
    }
}
