//! The collectives under way, and the end of a group's collectives once one has failed anywhere.

use std::collections::{BTreeMap, VecDeque};

use super::{Content, Expects, OpId, Protocol, leaving::Phase, lists::Lists, operations::State};
use crate::{
    Error, ErrorKind,
    wire::{CallId, Cause, Departure, Frame, GroupId, Signature},
};

/// A rank that has finished more calls than this since the one asked about is reported as not having made it.
const ENDED_CALLS_KEPT: usize = 256;

#[derive(Default)]
pub struct Calls {
    /// Only the first call of each queue runs. There are more when a scope's key is used again.
    live: Lists<CallId, OpId>,
    pub ended: VecDeque<CallId>,
    /// Groups that this rank is not in are here too, so that it passes each notice on once.
    broken: BTreeMap<GroupId, (Cause, Error)>,
    /// Those of them whose operations under way have yet to hear of it.
    news: Vec<GroupId>,
}

impl Calls {
    #[inline]
    pub fn is_live(&self, call: CallId) -> bool {
        self.live.front(&call).is_some()
    }

    pub fn live(&self) -> impl Iterator<Item = (&CallId, OpId)> {
        self.live.iter()
    }

    #[inline]
    pub fn note_end(&mut self, call: CallId) {
        if self.ended.len() == ENDED_CALLS_KEPT {
            self.ended.pop_front();
        }
        self.ended.push_back(call);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    #[inline]
    pub fn any_broken(&self) -> bool {
        !self.broken.is_empty()
    }

    pub fn notices(&self) -> impl Iterator<Item = Frame> {
        self.broken.iter().map(|(&group, &(cause, _))| Frame::Broken { group, cause })
    }

    #[inline]
    pub fn error(&self, group: GroupId) -> Option<&Error> {
        self.broken.get(&group).map(|(_, error)| error)
    }
}

impl Protocol {
    /// Begins a collective, and says whether it may run now. If not, it becomes runnable in its turn.
    #[inline(always)]
    pub fn begin_call(&mut self, call: CallId) -> Result<(OpId, bool), Error> {
        if self.phase != Phase::Running {
            return Err(self.closed());
        }
        if let Some(error) = self.calls.error(call.scope.group()) {
            return Err(error.clone());
        }

        let op = self.operations.begin(State::Running, None, 0, usize::MAX);
        self.operations[op].group = call.scope.group();
        let is_first = !self.calls.is_live(call);
        self.operations[op].state = State::Calling(self.calls.live.insert(call, self.mailbox.tick(), op));
        Ok((op, is_first))
    }

    /// Records what a collective is, if it has no schedule to say so.
    pub fn name_call(&mut self, op: OpId, signature: Signature) {
        self.operations[op].wanted.expects = Expects::Call(signature);
    }

    /// Begins a future that is no collective. This rank does not leave before [`Self::end_call`] has ended it.
    pub fn begin_aide(&mut self) -> Result<OpId, Error> {
        if self.phase != Phase::Running {
            return Err(self.closed());
        }
        self.aides += 1;
        Ok(self.operations.begin(State::Aiding, None, 0, 0))
    }

    pub fn end_call(&mut self, op: OpId, error: Option<Error>, content: Content) {
        if let State::Aiding = self.operations[op].state {
            self.aides -= 1;
            return self.end(op, error, content);
        }
        self.operations[op].content = content;
        self.end_call_in_place(op, error);
    }

    #[inline(always)]
    pub(super) fn end_call_in_place(&mut self, op: OpId, mut error: Option<Error>) {
        if let State::Calling(place) = self.operations[op].state {
            let (call, has_successor) = self.calls.live.remove(place);
            if has_successor {
                self.operations.runnable.extend(self.calls.live.front(&call).map(|(_, next)| next));
            }
            self.calls.note_end(call);
        }
        if let Some(error) = &mut error {
            let first = self.break_for(self.operations[op].group, error);
            // A rank that leaves because collectives have ended is not their cause.
            if error.kind() == ErrorKind::PeerLeft {
                *error = first;
            }
        }
        self.complete(op, error, State::Done);
        if self.phase != Phase::Running {
            // Messages of a later use of the scope's key looked wanted until now.
            self.turn_away_unwanted();
        }
    }

    /// Ends a group's collectives everywhere, because one has failed here. Returns the error of the first cause.
    #[cold]
    pub fn break_for(&mut self, group: GroupId, error: &Error) -> Error {
        let cause = match (error.kind(), error.ranks()) {
            (ErrorKind::PeerFailed, &[rank]) => Cause::Departed { rank, how: Departure::Failed },
            (ErrorKind::PeerLeft, &[rank]) => Cause::Departed { rank, how: Departure::Left },
            (ErrorKind::TooLarge, _) => Cause::TooLarge { rank: self.rank },
            _ => Cause::Local { rank: self.rank },
        };
        self.break_by(group, cause)
    }

    /// Ends a group's collectives, and returns the error of the first cause.
    #[cold]
    pub(super) fn break_by(&mut self, group: GroupId, cause: Cause) -> Error {
        if let Some(error) = self.calls.error(group) {
            return error.clone();
        }
        // At once, so that on each link the cause comes before any refusal that it leads to.
        self.peers.tell_all(Frame::Broken { group, cause });
        let error = self.error_of(cause);
        self.calls.broken.insert(group, (cause, error.clone()));
        self.calls.news.push(group);
        error
    }

    #[cold]
    pub(super) fn announce_break(&mut self) {
        while let Some(group) = self.calls.news.pop() {
            let error = self.calls.broken[&group].1.clone();
            self.fail_receives(&error, |pattern| pattern.collective_group() == Some(group));
            for rank in self.peers.iter().map(|(rank, _)| rank).collect::<Vec<_>>() {
                self.fail_queued(rank, &error, |envelope| envelope.collective_group() == Some(group));
            }
        }
        self.turn_away_unwanted();
    }

    fn error_of(&self, cause: Cause) -> Error {
        let others = |ranks: &[_]| Vec::from_iter(ranks.iter().copied().filter(|&rank| rank != self.rank));
        match cause {
            Cause::Departed { rank, how: Departure::Left } if rank == self.rank => self.closed(),
            Cause::Departed { rank, how } => self.reported(rank, how),
            Cause::Mismatch { order, first, second } => {
                let [first, second] = if first.rank < second.rank { [first, second] } else { [second, first] };
                let message = format!(
                    "ranks disagree on collective number {order} of a scope: rank {} called {}, and rank {} called {}; \
                     every rank must make the same calls in the same order",
                    first.rank, first.signature, second.rank, second.signature
                );
                Error::blaming(ErrorKind::Mismatch, others(&[first.rank, second.rank]), message)
            }
            Cause::TooLarge { rank } => {
                let message =
                    format!("collectives have ended: rank {rank} met a part too large for its receiver's memory");
                Error::blaming(ErrorKind::TooLarge, others(&[rank]), message)
            }
            Cause::Revoked { rank } => self.revoked_by(rank),
            Cause::Local { rank } => {
                let message =
                    format!("collectives have ended, because one failed on rank {rank}; its error there says why");
                Error::blaming(ErrorKind::Revoked, others(&[rank]), message)
            }
        }
    }
}
