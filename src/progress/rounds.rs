//! Runs a small collective, round by round, with the lock held from one message to the next.
//!
//! Making an operation of it, posting each receive and matching each message cost several times what the messages do.
//! So where all links are in memory, the call first watches the one link that each round waits on, for the very header
//! that it has just sent itself. If the other ranks are there already, it completes inline, with no operation at all.
//! After a microsecond or so, or at any other frame, it goes on with ordinary receives.

use std::{
    mem,
    sync::{Arc, atomic::Ordering},
    task::Poll,
};

use super::{Engine, Locked, Task, io};
use crate::{
    Error, Rank, Result,
    memory::{Region, Span},
    protocol::{Content, Expects, Group, OpId, Pattern, Protocol, Receive, RingCount, Round, Rounds, SHORT_COPY, Sink},
    wire::{CallId, Envelope, Frame, Header, Signature},
};

/// The other rank may be a copy behind, so a link is watched as long again for each so many bytes.
const COPIED_PER_WATCH: usize = 32 << 10;

pub enum Begun {
    UnderWay(OpId),
    /// With the bytes that it has received, and its buffer.
    Ended(Result<usize>, Region),
}

/// A collective call that runs as rounds.
pub struct Schedule<R: ?Sized = dyn Rounds> {
    call: CallId,
    signature: Signature,
    /// Of each of its messages. Encoded where the verb is known at compile time, which takes a fraction as long.
    header: Header,
    /// `None` for the whole job, which spares a count of references.
    group: Option<Arc<Group>>,
    buffer: Region,
    steps: Steps,
    rounds: R,
}

#[derive(Default)]
struct Steps {
    /// The rank of the job that this round waits for, and the receive for that once there is one.
    awaited: Option<Rank>,
    receive: Option<OpId>,
    sends: Vec<OpId>,
    /// Bytes that came without a receive, and have yet to be counted.
    taken: usize,
    /// The steps that the protocol has not counted: those without an operation, or without a receive.
    count: RingCount,
    /// A reduction's operand, to be put back if the call fails.
    operand: Option<Vec<u8>>,
    error: Option<Error>,
}

impl<R: Rounds + 'static> Schedule<R> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(call: CallId, signature: Signature, group: &Arc<Group>, buffer: Region, rounds: R) -> Self {
        let group = (!group.is_whole_job()).then(|| group.clone());
        let header = Frame::eager_header(&Envelope::of_call(call, signature));
        Self { call, signature, header, group, buffer, steps: Steps::default(), rounds }
    }

    /// Begins the collective. Its completion hands the buffer back.
    #[inline]
    pub fn begin(mut self, engine: &Engine) -> Begun {
        let mut core = engine.lock();
        let (groups, membership) = (&core.protocol.groups, &core.protocol.membership);
        let is_undisturbed = !groups.calls.has_calls() && !core.protocol.call_offs.concerns(self.call);
        let is_running = membership.is_whole() && groups.error(self.call.scope.group()).is_none();
        let may_watch = is_running && is_undisturbed && core.ports.are_all_in_memory();
        let mut polls = if may_watch && core.is_quiet() { engine.pace().busy_polls(engine) } else { 0 };
        // No other thread may see a call that is half done and has no operation, so this keeps the lock throughout.
        let is_short = polls > 0 && self.buffer.len() <= SHORT_COPY;
        if is_short && self.run(&mut core, None, mem::take(&mut polls)) && self.steps.error.is_none() {
            #[cfg(test)]
            cov_mark::hit!(inline_completion);
            engine.is_driven.store(true, Ordering::Relaxed);
            core.protocol.groups.calls.note_end(self.call);
            core.leave_to_task(io::Flush::Now);
            return Begun::Ended(Ok(self.steps.taken), self.buffer);
        }
        let polls = polls * (1 + self.buffer.len() / COPIED_PER_WATCH);
        <Schedule>::begin_operation(Box::new(self), &mut core, polls)
    }
}

impl Schedule {
    fn begin_operation(mut self: Box<Self>, core: &mut Locked, polls: usize) -> Begun {
        let count = mem::take(&mut self.steps.count);
        let (op, may_run) =
            match core.protocol.collectives().begin(self.call, self.signature, self.group.as_ref(), count) {
                Ok(begun) => begun,
                Err(error) => return Begun::Ended(Err(error), self.buffer),
            };
        self.steps.sends.iter().for_each(|&send| core.protocol.ops.set_parent(send, op));
        *core.tasks.slot(op) = Task::Running;
        if may_run {
            self.resume(core, op, polls)
        } else {
            core.store_task(op, Task::Rounds(self))
        }
        core.leave_to_task(io::Flush::Now);
        Begun::UnderWay(op)
    }

    /// Takes it as far as it can go.
    pub(super) fn resume(mut self: Box<Self>, core: &mut Locked, op: OpId, polls: usize) {
        let has_ended = self.run(core, Some(op), polls);
        let (tally, taken) = (core.protocol.ops.tally(op), mem::take(&mut self.steps.taken));
        tally.size(taken);
        tally.advance(taken);
        if !has_ended {
            return core.store_task(op, Task::Rounds(self));
        }
        if self.steps.operand.is_some() && self.steps.error.is_none() {
            let Poll::Ready(committed) = core.protocol.collectives().commit(op) else {
                return core.store_task(op, Task::Rounds(self));
            };
            self.steps.error = committed.err();
        }
        if let Some(operand) = self.steps.operand.take().filter(|_| self.steps.error.is_some()) {
            outside_if(operand.len() > SHORT_COPY, core, || self.buffer.copy_from_slice(&operand));
        }
        self.steps.sends.drain(..).for_each(|send| core.protocol.give_up(send));
        core.protocol.collectives().end(op, self.steps.error.take(), Content::Target(mem::take(&mut self.buffer)));
    }
}

impl<R: Rounds + ?Sized> Schedule<R> {
    /// Returns true once the collective has ended, and false if it waits for a step, or needs an `op` to go on.
    /// It watches a link `polls` times before it posts a receive.
    #[inline(always)]
    fn run(&mut self, core: &mut Locked, op: Option<OpId>, polls: usize) -> bool {
        let Self { call, ref signature, ref header, ref group, ref mut buffer, ref mut steps, ref mut rounds } = *self;
        let in_job = |rank: Rank| group.as_ref().map_or(rank, |group| group.members[rank]);
        let is_long = buffer.len() > SHORT_COPY;
        let [previous, next] = group.as_ref().map_or(core.engine.neighbours, |group| group.neighbours());
        // Between two ranks there is one round, so a call that takes its message inline has ended.
        let keeps_operand = signature.collective.overwrites_operand() && (op.is_some() || previous != next);
        loop {
            if let Some(from) = steps.awaited {
                if keeps_operand && steps.operand.is_none() {
                    // Only now, since the message is on its way meanwhile.
                    steps.operand = Some(outside_if(is_long, core, || buffer.to_vec()));
                }
                let pattern = Pattern::of_call(call, from);
                let mut absorb = |message: &[u8]| {
                    steps.error = rounds.absorb(buffer, message).err().map(|fault| fault.into_error(from, *signature));
                };
                if polls > 0
                    && steps.sends.is_empty()
                    && core.protocol.matching.mailbox.first_message(&pattern).is_none()
                    && let Some(len) = io::take_next(core, from, header, polls, is_long, &mut absorb)
                {
                    steps.taken += len;
                    match op {
                        Some(op) => core.protocol.groups.calls.count_receive(op, Some(from)),
                        None => steps.count.asked += u64::from(from == previous),
                    }
                } else if op.is_none() {
                    return false;
                } else {
                    let receive = Receive { pattern, expects: Expects::Call(*signature), sink: Sink::Data };
                    let receive = *steps.receive.get_or_insert_with(|| core.protocol.receive(receive, op));
                    let Some(done) = core.protocol.ops.take_step(receive) else { return false };
                    match (done.error, &done.content) {
                        (None, Content::Data(message)) => outside_if(is_long, core, || absorb(message)),
                        (error, _) => steps.error = error,
                    }
                    core.protocol.ops.discard(done.content);
                }
                (steps.awaited, steps.receive) = (None, None);
            }
            if steps.error.is_some() {
                return true;
            }
            let Some(Round { send, from }) = outside_if(is_long, core, || rounds.next(buffer)) else { break };
            if let Some((to, bytes)) = send.map(|(to, bytes)| (in_job(to), bytes)) {
                let Protocol { groups, membership, .. } = &core.protocol;
                let obstacle =
                    groups.calls.obstacle(op).or_else(|| groups.obstacle(membership, to, call.scope.group(), true));
                let (is_allowed, envelope) = (obstacle.is_none(), Envelope::of_call(call, *signature));
                steps.count.sent += u64::from(op.is_none() && to == next);
                let sent =
                    is_allowed.then(|| io::send_now(core, to, (&envelope, header), (bytes, true), op, op.is_some()));
                match sent.flatten() {
                    Some(send) => steps.sends.extend(send),
                    None => {
                        let data = outside_if(is_long, core, || Span::copy_of(bytes));
                        steps.sends.push(core.protocol.send(to, envelope, data, op));
                    }
                }
            }
            steps.awaited = from.map(in_job);
        }
        while let Some(&send) = steps.sends.last().filter(|_| steps.error.is_none()) {
            let Some(done) = op.and_then(|_| core.protocol.ops.take_step(send)) else { return false };
            steps.sends.pop();
            steps.error = done.error;
        }
        true
    }
}

fn outside_if<T>(is_long: bool, core: &mut Locked, work: impl FnOnce() -> T) -> T {
    if is_long {
        core.release();
    }
    let result = work();
    core.acquire();
    result
}
