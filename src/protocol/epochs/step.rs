//! One member's part in deciding how a step ends.
//!
//! While all members are there, they combine their votes over links in log₂ P rounds, and confirm in as many that all
//! hold the result. That is the first attempt of a Paxos instance, with all members as its quorum. Any later attempt is
//! an [agent's](crate::cluster), and here this member only promises and accepts.

use std::{mem, sync::Arc};

use super::Change;
use crate::{
    Rank,
    protocol::{
        membership::Group,
        ops::{Event, Ops},
    },
    wire::{
        Frame,
        cluster::{Accepted, Attempt, Position, Proposal, StepId, Vote},
    },
};

/// An `Advance` frame that has come.
#[derive(Clone, Copy)]
pub struct Round {
    pub step: StepId,
    pub round: u8,
    pub vote: Vote,
}

#[derive(Default)]
pub struct Step {
    /// This member's own, and that of all whom it has heard from.
    pub vote: Option<Vote>,
    merged: Option<Vote>,
    round: u8,
    has_sent: bool,
    /// The proposal that it held when it voted.
    pub proposal: Option<Arc<Proposal>>,
    pub promised: Attempt,
    pub accepted: Option<Accepted>,
    /// Some member has asked for an agent's attempt.
    pub needs_agent: bool,
    /// The next member round the ring has been told that an `advance` is due.
    pub is_due: bool,
    pub has_failed: bool,
    pub evicted: Vec<Rank>,
}

impl Step {
    /// Takes the first attempt as far as it can go. Returns the next step once it is decided.
    pub fn advance(&mut self, ops: &mut Ops, at: &Position, group: &Group, heard: &mut Vec<Round>) -> Option<Position> {
        let (id, size, mut vote) = (at.id(), group.members.len(), self.merged.or(self.vote)?);
        let rounds = size.next_power_of_two().ilog2() as u8;
        if self.promised != Attempt::default() {
            return None;
        }
        loop {
            if self.round == rounds && self.accepted.is_none() {
                self.accepted = Some(Accepted { attempt: Attempt::default(), next: self.outcome(at, vote) });
            }
            if self.round == 2 * rounds {
                return self.accepted.as_ref().map(|accepted| accepted.next.clone());
            }
            if !mem::replace(&mut self.has_sent, true) {
                let to = group.members[(group.rank + (1 << (self.round % rounds))) % size];
                ops.raise(Event::Send(to, Frame::Advance { step: id, round: self.round, vote }));
            }
            let awaited = heard.iter().position(|it| (it.step, it.round) == (id, self.round))?;
            vote = vote.merge(heard.swap_remove(awaited).vote);
            (self.merged, self.round, self.has_sent) = (Some(vote), self.round + 1, false);
        }
    }

    fn outcome(&self, at: &Position, vote: Vote) -> Position {
        let proposal = self.proposal.as_ref().filter(|proposal| proposal.id == vote.proposal);
        if vote.ok && !vote.renews && proposal.is_none() {
            return Position { epoch: at.epoch.clone(), step: at.step + 1 };
        }
        let arrivals = proposal.map_or(&[][..], |proposal| &proposal.arrivals);
        Change { vote, stayers: at.epoch.members.clone(), leavers: Vec::new(), arrivals }.after(at)
    }

    pub fn promise(&mut self, attempt: Attempt) {
        (self.promised, self.needs_agent) = (self.promised.max(attempt), true);
    }

    pub fn accept(&mut self, accepted: Accepted) {
        self.promise(accepted.attempt);
        if accepted.attempt == self.promised {
            self.accepted = Some(accepted);
        }
    }
}
