//! The thread that drives the executor when no task does.
//!
//! While tasks drive, the executor is disarmed: peers ring no doorbell, and this thread only naps. After a nap in which
//! no task took a turn, it takes over. Once nothing is left to do it arms the links, and sleeps until one is ready.

use std::{
    sync::{Arc, atomic::Ordering},
    thread,
    time::{Duration, Instant},
};

use super::{Core, Engine, EngineConfig, Pace};
use crate::{Error, Result};

/// A thread that keeps the core for longer than this is computing.
const SHORTEST_RIVAL: Duration = Duration::from_millis(1);
/// A thread that computes is offered the core again after this many times as long as it has kept it.
const TURNS_PER_RIVAL: u32 = 8;
/// Any longer, and the whole process was probably stopped.
const LONGEST_RIVAL: Duration = Duration::from_millis(20);

impl Engine {
    /// An executor with a background thread, which ends once the rank has left its job.
    pub fn start(config: EngineConfig) -> Result<Arc<Self>> {
        let start = || {
            let pace = if config.oversubscribed { Pace::OVERSUBSCRIBED } else { Pace::OWN_CORE };
            let engine = Arc::new(Self::new(config, pace, Instant::now)?);
            let background = engine.clone();
            thread::Builder::new().name("allhands".into()).spawn(move || background.run())?;
            Ok(engine)
        };
        start().map_err(|error| Error::io("start the executor", &error))
    }

    fn run(&self) {
        let mut rival_until = Instant::now();
        loop {
            self.alarm.wait();
            if self.driven.swap(false, Ordering::Relaxed) {
                // Taking the lock could stall the task that holds it, on the very core that it was just denied.
                self.chores_due.store(true, Ordering::Relaxed);
                continue;
            }
            self.work_politely(&mut rival_until);
            let mut core = self.lock();
            if core.protocol.is_closed() {
                core.dials = None;
                return self.alarm.ring_after(None);
            }
        }
    }

    /// Offers the core after each turn, or a task that wakes on it would wait for the kernel's next tick. That would starve
    /// the executor beside a thread that computes, so after such a rival has taken the offer there is none for a while.
    fn work_politely(&self, rival_until: &mut Instant) {
        let mut now = Instant::now();
        while self.work(now >= *rival_until) {
            now = Instant::now();
            if now >= *rival_until {
                thread::yield_now();
                let away = now.elapsed();
                if away > SHORTEST_RIVAL && !self.driven.load(Ordering::Relaxed) {
                    *rival_until = now + away.min(LONGEST_RIVAL) * TURNS_PER_RIVAL;
                }
            }
            if self.driven.load(Ordering::Relaxed) {
                return;
            }
        }
    }

    /// Takes one turn in the background. Returns false once the executor is armed, or a task has taken over.
    fn work(&self, may_linger: bool) -> bool {
        let (mut core, happened) = self.turn(self.lock(), true);
        if self.driven.load(Ordering::Relaxed) {
            return false;
        }
        // One request is seldom the last, and waking for each takes several times as long as serving it.
        if std::mem::take(&mut core.protocol.has_served) {
            core.serving_until = Some(Instant::now() + self.pace.lingering());
        }
        core.serving_until.take_if(|until| *until <= Instant::now());
        happened || may_linger && core.serving_until.is_some() || !self.arm(&mut core)
    }

    /// Hands the executor to the background thread, unless a link has work. It must follow a turn in which nothing
    /// happened, under the same hold of the lock.
    pub(super) fn arm(&self, core: &mut Core) -> bool {
        if !core.ports.arm() {
            return false;
        }
        self.driven.store(false, Ordering::Relaxed);
        (core.spinners, core.epoch) = (0, core.epoch + 1);
        if !std::mem::replace(&mut core.armed, true) {
            self.alarm.watch(core.ports.descriptor(), true);
        }
        self.set_alarm(core);
        true
    }

    pub(super) fn set_alarm(&self, core: &Core) {
        let delay = core.deadlines.first().map(|(deadline, _)| deadline.saturating_duration_since(Instant::now()));
        let delay = delay.into_iter().chain(core.ports.nap()).min();
        // A closed executor has no link left to wake its thread, which must end.
        self.alarm.ring_after(if core.protocol.is_closed() { Some(Duration::ZERO) } else { delay });
    }

    /// A task is driving, or is about to.
    #[inline]
    pub(super) fn disarm(&self, core: &mut Core) {
        if core.armed {
            self.take_over(core);
        }
    }

    #[cold]
    fn take_over(&self, core: &mut Core) {
        if core.dials.is_some() {
            core.armed = false;
            core.ports.disarm();
            self.alarm.watch(core.ports.descriptor(), false);
            self.alarm.ring_every(self.pace.nap);
        }
    }

    /// Lets time pass, and returns the warnings that are due.
    ///
    /// It reads and writes the links itself: every thread that drives may be inside a slow operator.
    pub fn keep_watch(&self) -> Vec<String> {
        let mut core = self.lock();
        if core.protocol.is_closed() {
            return std::mem::take(&mut core.protocol.warnings);
        }
        let Core { ports, protocol, .. } = &mut *core;
        ports.poll_all(protocol);
        protocol.tick(ports.take_heard());
        core.push_out();
        let protocol = &core.protocol;
        let has_work = protocol.has_errands() || protocol.has_copies() || !protocol.operations.runnable.is_empty();
        // The poll may have used up a doorbell, and the heartbeats may have left a shared queue with something to do.
        if core.armed && (has_work || !core.ports.arm()) {
            self.alarm.ring_after(Some(Duration::ZERO));
        }
        std::mem::take(&mut core.protocol.warnings)
    }

    /// Makes a change that no task is going to follow up.
    pub fn intervene<R>(&self, change: impl FnOnce(&mut Core) -> R) -> R {
        let mut core = self.lock();
        let result = change(&mut core);
        core.push_out();
        if core.armed {
            self.alarm.ring_after(Some(Duration::ZERO));
        }
        result
    }
}

#[cfg(test)]
impl Engine {
    /// Drops the collectives of a rank that will never move again. They hold its executor.
    pub fn drop_tasks(&self) {
        let _outlive_the_lock = std::mem::take(&mut self.lock().tasks);
    }

    /// As the background thread after a quiet nap: one turn. Returns false once armed.
    pub fn work_after_nap(&self) -> bool {
        self.driven.store(false, Ordering::Relaxed);
        self.work(true)
    }

    /// Whether the background thread would wake even if no link were ready.
    pub fn has_alarm(&self) -> bool {
        !self.lock().armed || self.alarm.is_due.load(Ordering::Relaxed)
    }
}
