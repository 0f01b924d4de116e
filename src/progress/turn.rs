//! One bounded round of all that there is to do, the same for a task and for the background thread.

use std::{
    task::{Context, Poll, Waker},
    time::Instant,
};

use futures::future::BoxFuture;

use super::{ConnectorCommand, Core, Engine, Locked, ports::dismiss};
use crate::protocol::{Completion, Links, OpId, Unreachable};

/// A collective or an background task. It needs no waker: the protocol makes it runnable when the step that it awaits has completed.
#[derive(Default)]
pub struct Task {
    /// Absent while some thread polls it.
    future: Option<BoxFuture<'static, Completion>>,
    /// It became runnable during that poll.
    again: bool,
}

impl Engine {
    /// Says whether anything happened. If not, the lock was held throughout.
    pub(super) fn turn<'a>(&'a self, mut core: Locked<'a>, with_chores: bool) -> (Locked<'a>, bool) {
        let Core { ports, protocol, .. } = &mut *core;
        let mut happened = ports.poll(protocol, with_chores) > 0;
        if with_chores {
            core.wake_overdue();
        }
        happened |= core.push_out();
        if let Some(op) = core.protocol.operations.runnable.pop_front() {
            core = self.resume(core, op);
            happened = true;
        }
        if core.protocol.has_copies() {
            if let Some(mut copy) = core.protocol.next_copy() {
                drop(core);
                copy.run();
                core = self.lock();
                core.protocol.finish_copy(copy);
            }
            core.push_out();
            happened = true;
        }
        (core, happened)
    }

    fn resume<'a>(&'a self, mut core: Locked<'a>, op: OpId) -> Locked<'a> {
        let Core { ports, protocol, .. } = &mut *core;
        if protocol.resume_rounds(op, ports) {
            core.push_out();
            return core;
        }
        let task = core.tasks.get_mut(&op).expect("a collective awaits one step at a time");
        let Some(future) = task.future.take() else {
            task.again = true;
            return core;
        };
        drop(core);
        self.run_task(op, future)
    }

    /// Polls a collective, outside the lock.
    pub(super) fn run_task(&self, op: OpId, mut future: BoxFuture<'static, Completion>) -> Locked<'_> {
        let Poll::Ready(completion) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) else {
            return self.shelve(op, future);
        };
        drop(future);
        let mut core = self.lock();
        core.tasks.remove(&op);
        core.protocol.end_call(op, completion.error, completion.content);
        core.push_out();
        core
    }

    /// Keeps a collective until it is runnable.
    pub(super) fn shelve(&self, op: OpId, future: BoxFuture<'static, Completion>) -> Locked<'_> {
        let mut core = self.lock();
        if core.tasks.insert(op, Task { future: Some(future), again: false }).is_some_and(|task| task.again) {
            core.protocol.operations.runnable.push_back(op);
        }
        core
    }
}

impl Core {
    /// Does what the protocol asks of links. Says whether anything happened.
    #[inline]
    pub(super) fn push_out(&mut self) -> bool {
        self.protocol.has_errands() && self.run_errands()
    }

    #[inline(never)]
    fn run_errands(&mut self) -> bool {
        let mut happened = false;
        loop {
            happened |= self.protocol.tend();
            for _ in 0..self.protocol.due() {
                if let Some(rank) = self.protocol.next_due()
                    && let Some(link) = self.ports.link(rank)
                {
                    happened |= self.protocol.transmit(rank, link) > 0;
                }
            }
            if self.protocol.is_closed() {
                self.ports.close_hub();
            }
            let Some((to_dial, to_close)) = self.protocol.take_link_changes() else { return happened };
            for rank in to_dial {
                if self.dials.as_ref().is_none_or(|dials| dials.send(ConnectorCommand::Dial(rank)).is_err()) {
                    self.protocol.dial_failed(rank, Unreachable::Local(self.protocol.closed()));
                }
            }
            for rank in to_close {
                if let Some(link) = self.ports.link(rank) {
                    dismiss(&mut self.protocol, rank, link);
                }
                self.ports.close(rank);
                self.protocol.link_closed(rank);
            }
            for rank in self.protocol.take_probes() {
                let _ = self.dials.as_ref().map(|dials| dials.send(ConnectorCommand::Probe(rank)));
            }
            happened = true;
        }
    }

    fn wake_overdue(&mut self) {
        while let Some(&(deadline, op)) = self.deadlines.first()
            && deadline <= Instant::now()
        {
            self.deadlines.pop_first();
            self.protocol.operations.wake(op);
        }
    }
}
