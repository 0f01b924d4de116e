//! Where this process stands in its cluster's history: its epoch, the step under way, and who may have a link to it.

mod call;
mod guests;
mod next;
mod step;

use std::{mem, sync::Arc};

use rustc_hash::FxHashMap;

pub use self::{
    call::Advanced,
    next::{Change, has_majority},
    step::Round,
};
use self::{call::Call, guests::Guests, step::Step};
use super::{
    membership::{Group, Membership},
    ops::{Event, OpId, Ops},
};
use crate::{
    Error, Rank,
    wire::{
        CallId, Departure, Frame, ScopeId,
        cluster::{Absence, MemberRecord, Position, Proposal, Status, StepId, Vote},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It has never been a member.
    Seeking,
    Member,
    /// It is in the latest epoch under another rank, which it takes once its old links have closed.
    Relinking,
    /// The latest epoch that it knows of does not have it.
    Outside,
}

pub struct Epochs {
    pub own: Arc<MemberRecord>,
    pub standing: Standing,
    /// The latest that is known. `None` while it is seeking.
    pub position: Option<Position>,
    /// The last that this process was a member in.
    entered: Option<(Arc<Group>, u64)>,
    pub step: Step,
    pub call: Call,
    /// The program has called `leave`.
    pub leaves: bool,
    pub guests: Guests,
    /// Each process that has been invited, until it is forgotten.
    pub directory: FxHashMap<Rank, Arc<MemberRecord>>,
    /// The rounds of this step and the next, and the latest of the other two frames. Any may come before their step.
    heard: Vec<Round>,
    due: StepId,
    failed: Option<(u64, Rank)>,
    /// The program's calls of `changed`.
    watches: Vec<OpId>,
}

impl Epochs {
    pub fn new(own: Arc<MemberRecord>) -> Self {
        let (position, entered, step, call, leaves, guests, directory, heard, due, failed, watches) =
            Default::default();
        Self {
            own,
            standing: Standing::Seeking,
            position,
            entered,
            step,
            call,
            leaves,
            guests,
            directory,
            heard,
            due,
            failed,
            watches,
        }
    }

    /// The step that this process takes part in.
    pub fn current(&self) -> Option<&Position> {
        self.position.as_ref().filter(|_| self.standing == Standing::Member)
    }

    pub fn has_been_member(&self) -> bool {
        self.entered.is_some()
    }

    /// The group of its latest epoch, and how many steps have committed there.
    pub fn last_entered(&self) -> (Arc<Group>, u64) {
        self.entered.clone().expect("a cluster has a handle only once it has been joined")
    }

    /// The `advance` of its step as a call, and whether this member has made it.
    pub fn voted_call(&self) -> Option<(CallId, bool)> {
        let at = self.current()?;
        let call = CallId { scope: ScopeId::default().within(at.epoch.group), order: CallId::ADVANCE | at.step };
        Some((call, self.step.vote.is_some()))
    }

    fn record_of(&self, rank: Rank) -> Option<&Arc<MemberRecord>> {
        self.directory.get(&rank).or(Some(&self.own).filter(|own| own.rank == rank))
    }

    pub fn name_of(&self, rank: Rank) -> Option<&str> {
        self.record_of(rank).map(|record| &*record.name)
    }

    /// Zero for one that has been forgotten.
    pub fn incarnation_of(&self, rank: Rank) -> u64 {
        self.record_of(rank).map_or(0, |record| record.incarnation)
    }

    // The step under way.

    /// `vote` has no proposal yet.
    pub fn vote(&mut self, ops: &mut Ops, membership: &Membership, vote: Vote) {
        let Some(at) = self.current().filter(|_| self.step.vote.is_none()) else { return };
        let (id, leader) = (at.id(), at.epoch.members[0].rank);
        let proposal = self.guests.supported(self.own.rank, leader).cloned();
        self.step.vote = Some(Vote { proposal: proposal.as_ref().map_or(0, |proposal| proposal.id), ..vote });
        self.step.proposal = proposal;
        self.step.needs_agent |= self.leaves;
        // Its first round tells the next member that an `advance` is due.
        self.step.is_due |= !self.step.needs_agent;
        self.note_due(ops, membership, id);
        if !vote.ok {
            self.note_failure(ops, id.epoch, self.own.rank);
        }
        self.advance(ops, membership);
    }

    pub fn handle_frame(&mut self, ops: &mut Ops, membership: &Membership, frame: Frame) {
        match frame {
            Frame::Advance { step, round, vote } if self.position.as_ref().is_none_or(|at| step >= at.id()) => {
                self.heard.push(Round { step, round, vote });
                self.note_due(ops, membership, step);
                self.advance(ops, membership);
            }
            Frame::AdvanceDue { step } => self.note_due(ops, membership, step),
            Frame::StepFailed { epoch, by } => self.note_failure(ops, epoch, by),
            _ => {}
        }
    }

    fn advance(&mut self, ops: &mut Ops, membership: &Membership) {
        // A member that leaves takes no part in the first attempt, which could not say so.
        if let (Some(at), Standing::Member, false) =
            (&self.position, self.standing, self.leaves && self.call.pending().is_none())
            && let Some(next) = self.step.advance(ops, at, membership.group(), &mut self.heard)
        {
            ops.raise(Event::StepDecided(next));
        }
    }

    /// Someone has called `advance` in that step, or an arrival is ready.
    pub fn note_due(&mut self, ops: &mut Ops, membership: &Membership, step: StepId) {
        self.due = self.due.max(step);
        if self.current().is_some_and(|at| at.id() == self.due) {
            self.wake_watches(ops);
            if !mem::replace(&mut self.step.is_due, true) && membership.group().members.len() > 1 {
                ops.raise(Event::Send(membership.group().neighbours()[1], Frame::AdvanceDue { step: self.due }));
            }
        }
    }

    fn note_failure(&mut self, ops: &mut Ops, epoch: u64, by: Rank) {
        if self.failed.is_none_or(|(known, _)| known < epoch) {
            self.failed = Some((epoch, by));
        }
        if let Some(frame @ Frame::StepFailed { by, .. }) = self.notice()
            && !mem::replace(&mut self.step.has_failed, true)
        {
            // In this order, so that on each link it precedes the notices that it leads to.
            ops.raise(Event::Broadcast(frame));
            ops.raise(Event::StepFailed(by));
        }
    }

    /// What a new link is to be told.
    pub fn notice(&self) -> Option<Frame> {
        let (epoch, by) = self.failed?;
        (self.current()?.epoch.number == epoch).then_some(Frame::StepFailed { epoch, by })
    }

    /// Moves on to `position`, and forgets all about the steps before.
    pub fn move_to(&mut self, position: Position, standing: Standing) {
        // An eviction that came too late for one step holds for the next, unless this member's own word no longer counts.
        let stays = [self.standing, standing] == [Standing::Member; 2];
        let mut evicted = mem::take(&mut self.step).evicted;
        evicted.retain(|&rank| stays && position.epoch.members.iter().any(|member| member.rank == rank));
        self.step.evicted = evicted;
        self.heard.retain(|round| round.step >= position.id());
        (self.position, self.standing) = (Some(position), standing);
    }

    /// This member is in its step now. It handles what has come for that before.
    pub fn begin_step(&mut self, ops: &mut Ops, membership: &Membership, committed: bool) {
        let Some(at) = self.current() else { return };
        let (id, has_arrivals) = (at.id(), self.ready_proposal().is_some());
        self.entered = Some((membership.group().clone(), id.step));
        self.call.complete(ops, committed, membership.group(), id.step);
        self.note_due(ops, membership, if has_arrivals { id } else { self.due });
        self.failed.into_iter().for_each(|(epoch, by)| self.note_failure(ops, epoch, by));
    }

    /// This member's own proposal, once it can be adopted.
    pub fn ready_proposal(&self) -> Option<&Arc<Proposal>> {
        self.guests.supported(self.own.rank, self.own.rank)
    }

    // What an agent asks.

    /// Why a member can send no more, if it cannot. One that is shutting down may yet accept something.
    fn absence(membership: &Membership, rank: Rank) -> Option<Departure> {
        membership.members.is_gone(rank).then(|| membership.members.how_departed(rank).unwrap_or(Departure::CutOff))
    }

    pub fn absent(&self, membership: &Membership) -> Vec<Absence> {
        let absence = |rank| Some(Absence { rank, how: Self::absence(membership, rank)? });
        membership.group().others().filter_map(absence).collect()
    }

    pub fn has_majority(&self, membership: &Membership) -> bool {
        let is_clear = |at| next::has_clear_majority(at, |rank| Self::absence(membership, rank));
        !membership.is_put_out() && self.current().is_some_and(is_clear)
    }

    /// The first member that is still there.
    pub fn leader(&self, membership: &Membership) -> Option<&Arc<MemberRecord>> {
        self.current()?.epoch.members.iter().find(|member| !membership.members.is_gone(member.rank))
    }

    pub fn is_leader(&self, membership: &Membership) -> bool {
        self.leader(membership) == Some(&self.own)
    }

    pub fn status(&self, membership: &Membership) -> Status {
        let Step { vote, promised, accepted, evicted, .. } = &self.step;
        Status {
            vote: *vote,
            leaves: self.leaves && self.call.pending().is_none(),
            promised: *promised,
            accepted: accepted.clone(),
            absent: self.absent(membership),
            evicted: evicted.clone(),
            is_put_out: membership.is_put_out(),
            has_majority: self.has_majority(membership),
        }
    }

    /// Whether the first attempt cannot be counted on to end this step.
    pub fn needs_agent(&self, membership: &Membership) -> bool {
        let has_lost_any = || membership.group().others().any(|rank| membership.members.is_gone(rank));
        self.step.needs_agent || membership.is_put_out() || membership.members.gone() > 0 && has_lost_any()
    }

    // `changed`.

    /// An operation that completes when an `advance` is due, unless one is.
    pub fn watch(&mut self, ops: &mut Ops, membership: &Membership) -> Option<OpId> {
        (!self.is_due(membership)).then(|| ops.watch(&mut self.watches))
    }

    pub fn is_due(&self, membership: &Membership) -> bool {
        self.current().is_none() || self.step.is_due || self.call.is_open() || self.needs_agent(membership)
    }

    pub fn wake_watches(&mut self, ops: &mut Ops) {
        ops.end_watches(mem::take(&mut self.watches));
    }

    /// Ends the program's calls.
    pub fn close(&mut self, ops: &mut Ops, error: &Error) {
        self.call.close(ops, error);
        ops.end_watches_with(mem::take(&mut self.watches), Some(error.clone()));
    }
}
