//! Runs a small collective, round by round, with the lock held from one message to the next.
//!
//! Making an operation of it, posting each receive and matching each message cost several times what the messages do.
//! So where all links are in memory, the call first watches the one link that each round waits on, for the very header
//! that it has just sent itself. If the other ranks are there already, it completes inline, with no operation at all.
//! After a microsecond, or at any other frame, it goes on with ordinary receives.

use std::{
    mem,
    sync::{Arc, atomic::Ordering},
};

use super::{Engine, Locked, Task, io};
use crate::{
    Error, Rank, Result,
    memory::{Region, Span},
    protocol::{Content, Expects, Group, OpId, Pattern, Receive, Round, Rounds, SHORT_COPY, Sent, Sink},
    wire::{CallId, Envelope, Signature},
};

pub enum Begun {
    UnderWay(OpId),
    /// With the bytes that it has received, and its buffer.
    Ended(Result<usize>, Region),
}

/// A collective call that runs as rounds.
pub struct Schedule<R: ?Sized = dyn Rounds> {
    call: CallId,
    signature: Signature,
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
    error: Option<Error>,
}

impl<R: Rounds + 'static> Schedule<R> {
    #[inline]
    pub fn new(call: CallId, signature: Signature, group: &Arc<Group>, buffer: Region, rounds: R) -> Self {
        let group = (!group.is_whole_job()).then(|| group.clone());
        Self { call, signature, group, buffer, steps: Steps::default(), rounds }
    }

    /// Begins the collective. Its completion hands the buffer back.
    #[inline]
    pub fn begin(mut self, engine: &Engine) -> Begun {
        let mut core = engine.lock();
        let (groups, membership) = (&core.protocol.groups, &core.protocol.membership);
        let may_watch = groups.is_untroubled(membership) && !groups.has_calls() && core.ports.are_all_in_memory();
        let mut polls = if may_watch && core.is_quiet() { engine.pace.polls_per_round(engine) } else { 0 };
        // No other thread may see a call that is half done and has no operation, so this keeps the lock throughout.
        if polls > 0 && self.buffer.len() <= SHORT_COPY {
            if self.run(&mut core, None, mem::take(&mut polls)) && self.steps.error.is_none() {
                engine.is_driven.store(true, Ordering::Relaxed);
                core.protocol.groups.note_end(self.call);
                core.leave_to_task();
                return Begun::Ended(Ok(self.steps.taken), self.buffer);
            }
        }
        <Schedule>::begin_operation(Box::new(self), &mut core, polls)
    }
}

impl Schedule {
    fn begin_operation(self: Box<Self>, core: &mut Locked, polls: usize) -> Begun {
        let (op, is_first) = match core.protocol.begin_call(self.call, self.signature) {
            Ok(begun) => begun,
            Err(error) => return Begun::Ended(Err(error), self.buffer),
        };
        self.steps.sends.iter().for_each(|&send| core.protocol.ops.set_parent(send, op));
        *core.tasks.slot(op) = Task::Running;
        if is_first {
            self.resume(core, op, polls)
        } else {
            core.shelve(op, Task::Rounds(self))
        }
        core.leave_to_task();
        Begun::UnderWay(op)
    }

    /// Takes it as far as it can go.
    pub(super) fn resume(mut self: Box<Self>, core: &mut Locked, op: OpId, polls: usize) {
        let has_ended = self.run(core, Some(op), polls);
        let (tally, taken) = (core.protocol.ops.tally(op), mem::take(&mut self.steps.taken));
        tally.size(taken);
        tally.advance(taken);
        if !has_ended {
            return core.shelve(op, Task::Rounds(self));
        }
        self.steps.sends.drain(..).for_each(|send| core.protocol.give_up(send));
        core.protocol.end_call(op, self.steps.error.take(), Content::Target(mem::take(&mut self.buffer)));
    }
}

impl<R: Rounds + ?Sized> Schedule<R> {
    /// Returns true once the collective has ended, and false if it waits for a step, or needs an `op` to go on.
    /// It watches a link `polls` times before it posts a receive.
    #[inline]
    fn run(&mut self, core: &mut Locked, op: Option<OpId>, polls: usize) -> bool {
        let Self { call, signature, ref group, ref mut buffer, ref mut steps, ref mut rounds } = *self;
        let in_job = |rank: Rank| group.as_ref().map_or(rank, |group| group.members[rank]);
        let (envelope, is_long) = (Envelope::of_call(call, signature), buffer.len() > SHORT_COPY);
        loop {
            if let Some(from) = steps.awaited {
                let pattern = Pattern::of_call(call, from);
                let mut absorb = |message: &[u8]| {
                    steps.error = rounds.absorb(buffer, message).err().map(|fault| fault.into_error(from, signature));
                };
                if polls > 0
                    && steps.sends.is_empty()
                    && core.protocol.matching.find(&pattern).is_none()
                    && let Some(len) = io::take_next(core, from, &envelope, polls, is_long, &mut absorb)
                {
                    steps.taken += len;
                } else {
                    let receive = Receive { pattern, expects: Expects::Call(signature), sink: Sink::Data };
                    steps.receive = steps.receive.or_else(|| Some(core.protocol.receive(receive, Some(op?))));
                    let Some(done) = steps.receive.and_then(|step| core.protocol.ops.take_step(step)) else {
                        return false;
                    };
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
                match io::send_now(core, to, &envelope, bytes, op, op.is_some()) {
                    Some(Sent::Already) => {}
                    Some(Sent::Underway(send)) => steps.sends.push(send),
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

#[inline]
fn outside_if<T>(is_long: bool, core: &mut Locked, work: impl FnOnce() -> T) -> T {
    if is_long {
        core.release();
    }
    let result = work();
    core.acquire();
    result
}
