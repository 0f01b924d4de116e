//! The executor: it does the I/O between the protocol and the links, and decides who does that when.
//!
//! Waking a thread costs a hundred times what a message does, so the task that awaits an operation drives the executor
//! itself ([`wait`]). A [`background`] thread does whatever no task is doing. One lock guards the protocol. Socket
//! calls, long copies, collectives and the user's code run outside it ([`io`]).

mod alarm;
mod background;
mod core;
pub mod faults;
mod io;
mod link_events;
#[cfg(feature = "metrics")]
mod meters;
mod pace;
mod port;
mod ports;
mod rounds;
mod wait;

use std::{
    future::poll_fn,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    task::Poll,
    time::Instant,
};

#[cfg(test)]
pub use self::background::simulated;
use self::{
    alarm::Alarm,
    core::{Core, Locked, Task, TaskFuture},
    io::Flush,
    pace::Effort,
    ports::Ports,
};
pub use self::{
    background::{start, start_local},
    link_events::{ConnectorCommand, EngineConfig, LinkEvents, NewLink},
    pace::Pace,
    rounds::{Begun, Schedule},
    wait::{Wait, step_aside},
};
pub use crate::protocol::Hosts;
use crate::{
    Rank, Result,
    memory::{Arena, ElementType, Span},
    protocol::{
        Completion, Content, Group, Local, OpId, Pattern, Protocol, Receive, RequestId, RingCount, Sent, World,
    },
    sys::host,
    wire::{Answer, CallId, Envelope, Frame, Signature},
};

/// Each operation that begins here is given to its link, as far as that has room, before its call returns. A link may keep
/// the small frames of a burst until the next turn.
pub struct Engine {
    pub size: usize,
    pub arena: Arc<Arena>,
    pub effort: Effort,
    /// The ranks before and after this one, round the whole job.
    neighbours: [Rank; 2],
    /// With a core of its own, and without.
    paces: [Pace; 2],
    core: Mutex<Core>,
    alarm: Arc<Alarm>,

    // Hints, all relaxed: a stale one delays work by a nap at most.
    is_oversubscribed: AtomicBool,
    /// Threads that wait for the lock, which a spinning task would otherwise take again and again.
    contenders: AtomicUsize,
    /// A task has taken a turn since the background thread's last nap. Never set while armed.
    is_driven: AtomicBool,
    /// The next task to take a turn is to make it a thorough one, as the background thread would have.
    is_thorough_turn_due: AtomicBool,
}

impl Engine {
    /// An executor without a background thread.
    pub fn new(config: EngineConfig, paces: [Pace; 2], clock: fn() -> Instant) -> std::io::Result<Self> {
        let EngineConfig { rank, size, arena, eager_limit, oversubscribed, hosts, member, timing, shared_queue, dials } =
            config;
        let eager_limit = Some(eager_limit.unwrap_or(usize::MAX)).filter(|&limit| limit > 0);
        let (has_own_core, allows_huge_pages) = (!oversubscribed, host::allows_huge_pages());
        let local = Local { rank, arena: arena.clone(), clock, eager_limit, has_own_core, allows_huge_pages };
        let whole_job =
            if member.is_some() { Group::of_process(rank) } else { Group::whole_job(rank, World::of_job(hosts)) };
        let protocol = Protocol::new(local, size, whole_job, member, timing);
        Ok(Self {
            size,
            arena,
            effort: Effort::new(paces[0].slice),
            neighbours: protocol.groups.calls.whole_job().neighbours(),
            paces,
            is_oversubscribed: oversubscribed.into(),
            core: Mutex::new(Core::new(protocol, Ports::new(size, shared_queue), dials)),
            alarm: Arc::new(Alarm::new()?),
            contenders: 0.into(),
            is_driven: false.into(),
            is_thorough_turn_due: false.into(),
        })
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        Locked::new(self)
    }

    #[inline]
    fn pace(&self) -> &Pace {
        &self.paces[usize::from(self.is_oversubscribed.load(Ordering::Relaxed))]
    }

    /// Makes a change that a task is about to wait for.
    pub fn begin<R>(&self, change: impl FnOnce(&mut Protocol) -> R) -> R {
        self.begin_with(Flush::Now, change)
    }

    /// Likewise, for one of many small messages. A link may gather those that follow each other closely into one write.
    pub fn begin_in_burst<R>(&self, change: impl FnOnce(&mut Protocol) -> R) -> R {
        self.begin_with(Flush::AfterBurst, change)
    }

    fn begin_with<R>(&self, flush: Flush, change: impl FnOnce(&mut Protocol) -> R) -> R {
        let mut core = self.lock();
        let result = change(&mut core.protocol);
        core.leave_to_task(flush);
        result
    }

    /// No task waits for an answer to go, so it is gathered only if one is about to drive for another reason.
    pub fn answer(&self, request: RequestId, verdict: Answer, element: ElementType, data: Span) {
        let mut core = self.lock();
        core.protocol.requests().answer(request, verdict, element, data);
        let more = core.protocol.matching.mailbox.first_message(&Pattern::new(request.scope, None, None));
        let flush = if more.is_some() || core.waiters.spinners > 0 { Flush::AfterBurst } else { Flush::Now };
        core.leave_to_task(flush);
    }

    /// Makes a change that no task is going to follow up.
    pub fn intervene<R>(&self, change: impl FnOnce(&mut Protocol) -> R) -> R {
        let mut core = self.lock();
        let result = change(&mut core.protocol);
        core.push_out();
        core.wake_background();
        result
    }

    /// Sends a small message by copying it to its link. With `None` nothing has happened: use [`Self::send`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn send_now(&self, to: Rank, envelope: &Envelope, bytes: &[u8], parent: Option<OpId>) -> Option<Sent> {
        let (header, mut core) = (Frame::eager_header(envelope), self.lock());
        if core.protocol.obstacle_to_sending(to, envelope, parent).is_some() {
            return None;
        }
        let sent = io::send_now(&mut core, to, (envelope, &header), (bytes, false), parent, true)?;
        // Nothing is pushed out, so that the link can gather a burst of these into one write.
        if sent.is_some() {
            core.disarm();
        }
        Some(sent)
    }

    pub fn send(&self, to: Rank, envelope: Envelope, data: Span, parent: Option<OpId>) -> OpId {
        let mut core = self.lock();
        if core.protocol.channels.lacks_credit(to, &envelope, data.len()) {
            // A task that only sends would never read the credit that has come back, and would offer every message.
            io::poll(&mut core, false);
        }
        let op = core.protocol.send(to, envelope, data, parent);
        core.leave_to_task(Flush::Now);
        op
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn receive(&self, receive: Receive, parent: Option<OpId>) -> OpId {
        let mut core = self.lock();
        let op = core.protocol.receive(receive, parent);
        core.leave_to_task(Flush::Now);
        op
    }

    /// Begins a collective, which `algorithm` makes from its operation.
    pub fn call(
        &self,
        call: CallId,
        signature: Signature,
        group: &Arc<Group>,
        algorithm: &mut dyn FnMut(OpId) -> TaskFuture,
    ) -> Result<OpId> {
        let (mut core, group) = (self.lock(), Some(group).filter(|group| !group.is_whole_job()));
        let (op, may_run) = core.protocol.collectives().begin(call, signature, group, RingCount::default())?;
        core.start_task(op, may_run, || Task::Future(algorithm(op)));
        Ok(op)
    }

    /// Runs `work` up to its first wait, and the rest whenever the executor is driven. It is for a handle that may
    /// never be polled, or is gone.
    pub fn spawn<F: Future<Output = Result<Content>> + Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(BackgroundTask) -> F,
    ) -> Result<OpId> {
        let mut core = self.lock();
        let Protocol { ops, membership, groups, .. } = &mut core.protocol;
        membership.check_running()?;
        let op = groups.calls.begin_task(ops);
        core.start_task(op, true, || {
            let work = work(BackgroundTask { engine: self.clone(), op });
            let failed = |error| Completion::failed(error, Content::Nothing);
            Task::Future(Box::pin(async move { work.await.map_or_else(failed, Completion::of) }))
        });
        Ok(op)
    }

    /// Polls a step of a collective or background task. If it is pending, that becomes runnable when it is not.
    pub fn poll_step(&self, step: OpId) -> Poll<Completion> {
        self.lock().protocol.ops.take_step(step).map_or(Poll::Pending, Poll::Ready)
    }

    /// Begins to gather every rank's report. The connector does that, over connections of its own.
    pub fn survey(&self) -> Result<OpId> {
        let mut core = self.lock();
        let protocol = &mut core.protocol;
        if protocol.is_closed() {
            protocol.membership.check_running()?;
        }
        let op = protocol.diagnostics.begin_survey(&mut protocol.ops);
        // The connector runs until this rank has left, which ends the operation too.
        core.tell_connector(ConnectorCommand::Survey(op));
        Ok(op)
    }
}

/// What a [spawned](Engine::spawn) future receives with. Unlike an `Operation`, it does not keep its rank in the job.
pub struct BackgroundTask {
    pub engine: Arc<Engine>,
    op: OpId,
}

impl BackgroundTask {
    /// To be awaited to its end. It fails when this rank begins to leave.
    pub async fn receive(&self, receive: Receive) -> Completion {
        self.finish(self.post(receive)).await
    }

    /// The same in two steps. A receive that is not finished is to be given up.
    pub fn post(&self, receive: Receive) -> OpId {
        self.engine.receive(receive, Some(self.op))
    }

    pub async fn finish(&self, step: OpId) -> Completion {
        poll_fn(|_| self.engine.poll_step(step)).await
    }
}
