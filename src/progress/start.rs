//! Beginning operations. Each is on its link, as far as that has room, before its call returns.

use std::{
    sync::{Arc, atomic::Ordering},
    task::Poll,
};

use futures::future::BoxFuture;

use super::{ConnectorCommand, Core, Engine, Locked, Task};
use crate::{
    Rank, Result,
    memory::{Region, Span},
    protocol::{Completion, Links, OpId, Protocol, Receive, Rounds, Schedule, Sent},
    wire::{CallId, Envelope, Signature},
};

pub enum Begun {
    UnderWay(OpId),
    /// With the bytes that it has received, and its buffer.
    Ended(Result<usize>, Region),
}

impl Engine {
    /// Makes a change that a task is about to wait for.
    #[inline(always)]
    pub fn begin<R>(&self, change: impl FnOnce(&mut Protocol) -> R) -> R {
        let mut core = self.lock();
        let result = change(&mut core.protocol);
        core.push_out();
        self.disarm(&mut core);
        result
    }

    /// Sends a small message by copying it to its link. With `None` nothing has happened: use [`Self::send`].
    #[inline(always)]
    pub fn send_now(&self, to: Rank, envelope: &Envelope, bytes: &[u8], parent: Option<OpId>) -> Option<Sent> {
        let mut core = self.lock();
        let Core { ports, protocol, .. } = &mut *core;
        let sent = protocol.send_now(ports.link(to)?, to, envelope, bytes, parent)?;
        // Nothing is pushed out, so that the link can gather a burst of these into one write.
        if matches!(sent, Sent::Underway(_)) {
            self.disarm(&mut core);
        }
        Some(sent)
    }

    pub fn send(&self, to: Rank, envelope: Envelope, data: Span, parent: Option<OpId>) -> OpId {
        let mut core = self.lock();
        let Core { ports, protocol, .. } = &mut *core;
        if protocol.lacks_credit(to, data.len()) {
            // A task that only sends would never read the credit that has come back, and would offer every message.
            ports.poll(protocol, false);
        }
        let op = protocol.send(to, envelope, data, parent);
        core.push_out();
        self.disarm(&mut core);
        op
    }

    #[inline(always)]
    pub fn receive(&self, receive: Receive, parent: Option<OpId>) -> OpId {
        self.begin(|protocol| protocol.receive(receive, parent))
    }

    /// Begins a collective, which `algorithm` makes from its operation.
    pub fn call(
        self: &Arc<Self>,
        call: CallId,
        signature: Signature,
        algorithm: impl FnOnce(OpId) -> BoxFuture<'static, Completion>,
    ) -> Result<OpId> {
        let mut core = self.lock();
        let (op, is_first) = core.protocol.begin_call(call)?;
        core.protocol.name_call(op, signature);
        core.tasks.insert(op, Task::default());
        drop(core);
        let mut core = if is_first { self.run_task(op, algorithm(op)) } else { self.shelve(op, algorithm(op)) };
        self.disarm(&mut core);
        Ok(op)
    }

    /// Begins a collective that the protocol runs itself.
    #[inline]
    pub fn call_in_rounds<R: Rounds + 'static>(&self, mut schedule: Schedule<R>) -> Begun {
        let polls = self.polls_for_a_dash();
        let mut core = self.lock();
        if polls > 0 && core.is_quiet() {
            let Core { ports, protocol, .. } = &mut *core;
            if protocol.dash(&mut schedule, ports, polls) {
                self.driven.store(true, Ordering::Relaxed);
                core.push_out();
                return Begun::Ended(Ok(schedule.steps.dashed), schedule.buffer);
            }
        }
        self.begin_rounds(core, Box::new(schedule))
    }

    fn begin_rounds(&self, mut core: Locked, schedule: Box<Schedule>) -> Begun {
        let Core { ports, protocol, .. } = &mut *core;
        let begun = protocol.begin_rounds(schedule, ports);
        core.push_out();
        self.disarm(&mut core);
        begun.map_or_else(|(error, buffer)| Begun::Ended(Err(error), buffer), Begun::UnderWay)
    }

    /// Begins to gather every rank's report. The connector does that, over connections of its own.
    pub fn survey(&self) -> Result<OpId> {
        let mut core = self.lock();
        let op = core.protocol.begin_survey()?;
        // The connector runs until this rank has left, which ends the operation too.
        let _ = core.dials.as_ref().map(|dials| dials.send(ConnectorCommand::Survey(op)));
        Ok(op)
    }

    /// Polls a step of a collective. If it is pending, the collective becomes runnable when it is not.
    pub fn poll_step(&self, step: OpId) -> Poll<Completion> {
        self.lock().protocol.operations.take_step(step).map_or(Poll::Pending, Poll::Ready)
    }
}
