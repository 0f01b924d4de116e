//! Collectives of small messages, which the protocol runs itself.
//!
//! A collective that is an `async fn` leaves the executor's lock and takes it again at every step, which costs more
//! than a small message does. One that is a series of [`Rounds`] reads each message where it arrives, and goes straight
//! on to the next.

use std::{io, sync::Arc};

use super::{Content, Expects, Group, OpId, Pattern, Protocol, Receive, Sent, Sink};
use crate::{
    Error, Rank, Result,
    memory::{Region, Span},
    transport::{Inbox, Link},
    wire::{CallId, Envelope, Signature},
};

/// An algorithm that works within one buffer, and in each round sends a message and then receives one.
///
/// The protocol runs only one whose methods are quick, and run none of the user's code.
pub trait Rounds: Send {
    /// Begins the next round, or returns `None` now and from then on.
    fn next<'a>(&'a mut self, buffer: &'a mut [u8]) -> Option<Round<'a>>;

    /// Takes in the round's message.
    fn absorb(&mut self, buffer: &mut [u8], message: &[u8]) -> Result<(), Fault>;
}

pub enum Fault {
    /// The algorithm cannot have sent this message.
    Garbled,
    Operator(Error),
}

impl Fault {
    #[inline]
    pub fn unless_len(message: &[u8], len: usize) -> Result<(), Self> {
        if message.len() == len { Ok(()) } else { Err(Self::Garbled) }
    }

    #[cold]
    pub fn into_error(self, from: Rank, signature: Signature) -> Error {
        match self {
            Self::Garbled => Error::garbled(from, signature),
            Self::Operator(error) => error,
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Operator(error)
    }
}

pub struct Round<'a> {
    pub send: Option<(Rank, &'a [u8])>,
    pub from: Option<Rank>,
}

/// The executor's open links.
pub trait Links {
    fn link(&mut self, rank: Rank) -> Option<&mut dyn Link>;

    /// Polls a link until it delivers something, at most so many times. Does nothing if that would keep a socket waiting.
    fn watch_one(&mut self, rank: Rank, inbox: &mut dyn Inbox, polls: usize) -> io::Result<()>;
}

/// A collective call that runs as rounds, and its steps under way.
pub struct Schedule<R: ?Sized = dyn Rounds> {
    pub(super) call: CallId,
    pub(super) signature: Signature,
    /// `None` for the whole job, which spares a count of references.
    pub(super) group: Option<Arc<Group>>,
    pub buffer: Region,
    pub steps: Steps,
    pub(super) rounds: R,
}

#[derive(Default)]
pub struct Steps {
    /// The rank of the job that a [dash](super::dash) has given up waiting for, and the bytes that it received before.
    pub(super) unposted: Option<Rank>,
    pub dashed: usize,
    receive: Option<OpId>,
    pub(super) sends: Vec<OpId>,
    pub(super) error: Option<Error>,
}

impl<R> Schedule<R> {
    #[inline(always)]
    pub fn new(call: CallId, signature: Signature, group: &Arc<Group>, buffer: Region, rounds: R) -> Self {
        let group = (!group.is_whole_job()).then(|| group.clone());
        Self { call, signature, group, buffer, steps: Steps::default(), rounds }
    }
}

impl Schedule {
    #[inline]
    fn absorb(&mut self, from: Rank, message: &[u8]) {
        self.steps.receive = None;
        if let Err(fault) = self.rounds.absorb(&mut self.buffer, message) {
            self.steps.error = Some(fault.into_error(from, self.signature));
        }
    }
}

impl Protocol {
    /// Begins a collective, whose completion hands the buffer back. So does an error here.
    #[inline]
    pub fn begin_rounds(
        &mut self,
        mut schedule: Box<Schedule>,
        links: &mut impl Links,
    ) -> Result<OpId, (Error, Region)> {
        let (op, is_first) = match self.begin_call(schedule.call) {
            Ok(begun) => begun,
            Err(error) => {
                self.abandon_sends(&mut schedule);
                return Err((error, std::mem::take(&mut schedule.buffer)));
            }
        };
        let tally = &mut self.operations[op].tally;
        tally.size(schedule.steps.dashed);
        tally.advance(schedule.steps.dashed);
        schedule.steps.sends.iter().for_each(|&send| self.operations[send].parent = Some(op));
        if is_first {
            self.run(op, schedule, links);
        } else {
            self.operations[op].schedule = Some(schedule);
        }
        Ok(op)
    }

    /// Takes a runnable collective as far as it can go. Returns false if it does not run as rounds.
    #[inline]
    pub fn resume_rounds(&mut self, op: OpId, links: &mut impl Links) -> bool {
        self.operations[op].schedule.take().map(|schedule| self.run(op, schedule, links)).is_some()
    }

    /// The message that a round waits for has come, and need not be kept.
    #[inline]
    pub(super) fn end_round(&mut self, op: OpId, message: &[u8]) {
        let entry = &mut self.operations[op];
        entry.tally.advance(message.len());
        let mut schedule = entry.schedule.take().expect("its receive is a step of rounds");
        let from = self.operations.remove(schedule.steps.receive.expect("it waits for this message")).source;
        schedule.absorb(from, message);
        self.operations[op].schedule = Some(schedule);
        self.operations.runnable.push_back(op);
    }

    fn run(&mut self, op: OpId, mut schedule: Box<Schedule>, links: &mut impl Links) {
        if !self.take_steps(op, &mut schedule, links) {
            self.operations[op].schedule = Some(schedule);
            return;
        }
        self.abandon_sends(&mut schedule);
        self.operations[op].content = Content::Target(std::mem::take(&mut schedule.buffer));
        self.end_call_in_place(op, schedule.steps.error.take());
    }

    #[inline]
    fn abandon_sends(&mut self, schedule: &mut Schedule) {
        for send in schedule.steps.sends.drain(..) {
            let content = self.abandon(send);
            self.operations.discard(content);
        }
    }

    /// Returns true once the collective has ended, and false if it waits for a step.
    #[inline]
    fn take_steps(&mut self, op: OpId, schedule: &mut Schedule, links: &mut impl Links) -> bool {
        loop {
            if let Some(from) = schedule.steps.unposted.take() {
                let (pattern, expects) = (Pattern::of_call(schedule.call, from), Expects::Call(schedule.signature));
                schedule.steps.receive = Some(self.receive(Receive { pattern, expects, sink: Sink::Data }, Some(op)));
            }
            if let Some(receive) = schedule.steps.receive {
                let Some(done) = self.operations.take_step(receive) else { return false };
                match (done.error, &done.content) {
                    (None, Content::Data(message)) => schedule.absorb(done.source, message),
                    (error, _) => (schedule.steps.receive, schedule.steps.error) = (None, error),
                }
                self.operations.discard(done.content);
            }
            if schedule.steps.error.is_some() {
                return true;
            }
            let Some(Round { send, from }) = schedule.rounds.next(&mut schedule.buffer) else { break };
            let in_job = |rank: Rank| schedule.group.as_ref().map_or(rank, |group| group.members[rank]);
            if let Some((to, bytes)) = send {
                let to = in_job(to);
                let envelope = Envelope::of_call(schedule.call, schedule.signature);
                match links.link(to).and_then(|link| self.send_now(link, to, &envelope, bytes, Some(op))) {
                    Some(Sent::Already) => {}
                    Some(Sent::Underway(send)) => schedule.steps.sends.push(send),
                    None => schedule.steps.sends.push(self.send(to, envelope, Span::copy_of(bytes), Some(op))),
                }
            }
            schedule.steps.unposted = from.map(in_job);
        }
        while schedule.steps.error.is_none()
            && let Some(&send) = schedule.steps.sends.last()
        {
            let Some(done) = self.operations.take_step(send) else { return false };
            schedule.steps.sends.pop();
            schedule.steps.error = done.error;
        }
        true
    }
}
