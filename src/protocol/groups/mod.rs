//! The groups in use, the collectives under way in them, and the end of a group once a call has failed anywhere.

mod call_off;
mod calls;
mod records;
mod rounds;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use rustc_hash::FxHashMap;

use self::calls::Calls;
pub use self::{
    call_off::{CallOffs, Context},
    calls::{RingCount, Stage},
    rounds::{Fault, Round, Rounds},
};
use super::{
    matching::Label,
    membership::{Floor, Group, Membership, Phase, WHOLE_JOB, errors},
    ops::{Event, OpId, Ops},
};
use crate::{
    Error, ErrorKind, Rank, Result,
    wire::{Cause, Departure, Frame, GroupId, Refusal, Role, ScopeEnd},
};

/// A call in a group that was dropped before that many others fails only once no `split` or `shrink` is under way here.
const FORGOTTEN_GROUPS_KEPT: usize = 4096;

struct Revocation {
    by: Rank,
    /// This rank has called `shrink` too.
    is_final: bool,
}

pub struct Groups {
    rank: Rank,
    /// Those in use that are not the whole job.
    known: FxHashMap<GroupId, Arc<Group>>,
    /// The latest that are not any more. They are told from those that a `split` under way is about to make.
    forgotten: VecDeque<GroupId>,
    /// By this rank in a job. In a cluster, the most by any member of the epoch that this rank knows of.
    ids_used: u64,
    /// In a cluster: its epoch's id, this member's place there, and the error for all groups before.
    floor: Floor,
    place: usize,
    ended: Error,
    pub calls: Calls,
    /// Groups that this rank is not in are here too, so that it passes each notice on once.
    broken: BTreeMap<GroupId, (Cause, Error)>,
    revoked: BTreeMap<GroupId, Revocation>,
    dissolved: BTreeMap<GroupId, (Cause, Error)>,
}

impl Groups {
    pub fn new(whole_job: Arc<Group>) -> Self {
        let (known, forgotten, ids_used, floor, place, broken, revoked, dissolved) = Default::default();
        let (rank, calls, ended) = (whole_job.own(), Calls::new(whole_job), errors::epoch_ended());
        Self { rank, known, forgotten, ids_used, floor, place, ended, calls, broken, revoked, dissolved }
    }

    pub fn rename(&mut self, rank: Rank) {
        self.rank = rank;
        self.calls.set_whole_job(Arc::new(Group::of_process(rank)));
    }

    /// The groups below `floor` end with `error`, and take no more room. Returns those of the old epoch that are not.
    pub fn begin_epoch(&mut self, ops: &mut Ops, floor: Floor, root: &Arc<Group>, error: Error) -> Vec<GroupId> {
        (self.floor, self.place, self.ids_used, self.ended) = (floor, root.rank, 0, error);
        self.broken.retain(|&group, _| !floor.has_ended(group));
        self.revoked.retain(|&group, _| !floor.has_ended(group));
        self.dissolved.retain(|&group, _| !floor.has_ended(group));
        self.forgotten.clear();
        let above = self.known.drain().map(|(id, _)| id).filter(|&id| !floor.has_ended(id)).collect();
        if !root.is_whole_job() {
            self.remember(ops, root.clone());
        }
        above
    }

    #[inline]
    pub fn has_ended(&self, group: GroupId) -> bool {
        self.floor.has_ended(group)
    }

    pub fn ids_used(&self) -> u64 {
        self.ids_used
    }

    /// An id that no other group or window of the job has had.
    pub fn fresh_id(&mut self) -> Result<GroupId> {
        let rank = self.rank;
        let message = || format!("rank {rank} has made as many communicators and windows as a job can");
        if self.ids_used >= u32::MAX.into() {
            return Err(Error::new(ErrorKind::TooLarge, message()));
        }
        self.ids_used += 1;
        let of_job = || (rank as u64) << u32::BITS | self.ids_used;
        Ok(self.floor.0.map_or_else(of_job, |floor| Floor::id(floor, self.ids_used, self.place)))
    }

    /// This rank is a member of `group` from now on, until it [forgets](Self::forget) it.
    pub fn remember(&mut self, ops: &mut Ops, group: Arc<Group>) {
        let is_unformed = |id| matches!(self.broken.get(id), Some((Cause::Unformed { .. }, _)));
        let (id, disowned) = (group.id, group.founders.iter().find(|id| is_unformed(id)).map(|id| self.broken[id].0));
        if self.has_ended(id) {
            return;
        }
        // A group that forms after its step has failed is no more use than the others.
        let failure = group.world.epoch.as_ref().and_then(|epoch| self.dissolved.get(&epoch.group));
        let disowned = disowned.or(failure.map(|&(cause, _)| cause));
        self.ids_used = self.ids_used.max(self.floor.count(id));
        self.known.insert(id, group);
        disowned.into_iter().for_each(|cause| self.dissolve(ops, id, cause));
    }

    pub fn forget(&mut self, id: GroupId) {
        self.known.remove(&id);
        self.forgotten.truncate(FORGOTTEN_GROUPS_KEPT - 1);
        self.forgotten.push_front(id);
    }

    pub fn find(&self, id: GroupId) -> Option<&Arc<Group>> {
        if id == WHOLE_JOB { Some(self.calls.whole_job()) } else { self.known.get(&id) }
    }

    pub fn known(&self) -> &FxHashMap<GroupId, Arc<Group>> {
        &self.known
    }

    /// Completes a collective whose content is in place. Says whether another use of its id waits.
    pub fn end_call(&mut self, ops: &mut Ops, op: OpId, error: Option<Error>) -> bool {
        let (stopped, has_successor) = self.calls.end(op);
        let error = stopped.or_else(|| {
            let (error, group) = (error?, self.calls.at(op).id.scope.group());
            let first = self.abort_for_error(ops, group, &error);
            // A rank that leaves because collectives have ended is not their cause.
            Some(if error.kind() == ErrorKind::PeerLeft { first } else { error })
        });
        if error.is_some() {
            self.disown_subgroup(ops, op);
        }
        ops.complete(op, error);
        has_successor
    }

    /// A `split` gives this rank nothing, though it may have succeeded on others. They would wait for this one for ever
    /// in their subgroup. It may not know that group's id, so it names the one that it brought itself.
    fn disown_subgroup(&mut self, ops: &mut Ops, op: OpId) {
        if let Some(id) = self.calls.at(op).fresh_id.take() {
            self.abort_for_cause(ops, id, Cause::Unformed { rank: self.rank });
        }
    }

    /// Ends a group's collectives, messages and agreements.
    pub fn dissolve(&mut self, ops: &mut Ops, group: GroupId, cause: Cause) {
        if let (Cause::Unformed { rank } | Cause::StepFailed { rank }, None) = (cause, self.dissolution(group)) {
            let was_sound = self.error(group).is_none();
            self.dissolved.insert(group, (cause, self.error_of(cause)));
            // From now on the group counts as aborted, so no later cause would end the calls that are under way.
            was_sound.then(|| ops.raise(Event::GroupAborted(group, self.error_of(cause))));
            self.revoke(ops, group, rank);
            ops.raise(Event::GroupDissolved(group, self.error_of(cause)));
        }
    }

    /// Ends a group's collectives everywhere, because one has failed here. Returns the error of the first cause.
    #[cold]
    pub fn abort_for_error(&mut self, ops: &mut Ops, group: GroupId, error: &Error) -> Error {
        let cause = match (error.kind(), error.ranks()) {
            (ErrorKind::PeerFailed, &[rank]) => Cause::Departed { rank, how: Departure::Failed },
            (ErrorKind::PeerLeft, &[rank]) => Cause::Departed { rank, how: Departure::Left },
            (ErrorKind::TooLarge, _) => Cause::TooLarge { rank: self.rank },
            _ => Cause::Local { rank: self.rank },
        };
        // This rank's own account of a failure says more than the notice does.
        let error = if error.kind() == ErrorKind::PeerFailed { error.clone() } else { self.error_of(cause) };
        self.abort(ops, group, cause, error)
    }

    /// Ends a group's collectives, and returns the error of the first cause.
    #[cold]
    pub fn abort_for_cause(&mut self, ops: &mut Ops, group: GroupId, cause: Cause) -> Error {
        self.abort(ops, group, cause, self.error_of(cause))
    }

    fn abort(&mut self, ops: &mut Ops, group: GroupId, cause: Cause, error: Error) -> Error {
        self.error(group).unwrap_or_else(|| {
            self.broken.insert(group, (cause, error.clone()));
            // In this order, so that on each link `Broken` precedes every `Refuse` that it leads to.
            ops.raise(Event::Broadcast(Frame::Broken { group, cause }));
            ops.raise(Event::GroupAborted(group, error.clone()));
            if let Cause::Unformed { .. } = cause {
                let founded = self.known.values().filter(|known| known.founders.contains(&group)).map(|known| known.id);
                Vec::from_iter(founded).into_iter().for_each(|id| self.dissolve(ops, id, cause));
            }
            error
        })
    }

    /// Ends a group's messages too, since rank `by` has called `shrink`.
    pub fn revoke(&mut self, ops: &mut Ops, group: GroupId, by: Rank) {
        if !self.revoked.contains_key(&group) && !self.has_ended(group) {
            self.abort_for_cause(ops, group, Cause::Revoked { rank: by });
            self.revoked.insert(group, Revocation { by, is_final: false });
            ops.raise(Event::Broadcast(Frame::Revoke { group, by }));
            ops.raise(Event::GroupRevoked(group, self.revocation(group).expect("it has just been revoked")));
        }
    }

    /// Before a group is revoked: a member's failure says more than that does.
    pub fn blame_failure(&mut self, ops: &mut Ops, membership: &Membership, group: &Group) {
        let mut seen = 0;
        let mut failures = std::iter::from_fn(|| membership.departures.next_failure(&mut seen));
        if let Some(rank) = failures.find(|&rank| group.place_of(rank).is_some()) {
            self.abort_for_cause(ops, group.id, Cause::Departed { rank, how: Departure::Failed });
        }
    }

    /// For this rank's own `shrink`.
    pub fn revoke_for_good(&mut self, ops: &mut Ops, membership: &Membership, group: &Group) {
        self.blame_failure(ops, membership, group);
        self.revoke(ops, group.id, self.rank);
        self.revoked.entry(group.id).and_modify(|revocation| revocation.is_final = true);
    }

    /// Why the group's collectives have ended, if they have.
    #[inline]
    pub fn error(&self, group: GroupId) -> Option<Error> {
        if self.is_sound(group) { None } else { self.first_error(group) }
    }

    #[inline]
    fn is_sound(&self, group: GroupId) -> bool {
        self.broken.is_empty() && !self.has_ended(group)
    }

    #[cold]
    fn first_error(&self, group: GroupId) -> Option<Error> {
        self.broken.get(&group).map(|(_, error)| error.clone()).or_else(|| self.dissolution(group))
    }

    pub fn revocation(&self, group: GroupId) -> Option<Error> {
        self.dissolution(group).or_else(|| Some(self.error_of(Cause::Revoked { rank: self.revoked.get(&group)?.by })))
    }

    /// The error if not even an agreement can end in this group: a member never got it, or its step or epoch is over.
    pub fn dissolution(&self, group: GroupId) -> Option<Error> {
        self.has_ended(group).then_some(&self.ended).or(self.dissolved.get(&group).map(|(_, error)| error)).cloned()
    }

    /// What a new link is to be told.
    pub fn notices(&self) -> impl Iterator<Item = Frame> {
        let broken = self.broken.iter().map(|(&group, &(cause, _))| Frame::Broken { group, cause });
        broken.chain(self.revoked.iter().map(|(&group, &Revocation { by, .. })| Frame::Revoke { group, by }))
    }

    /// Why no new message can pass between this rank and `other`, if so. Collectives go on while a rank is leaving.
    #[inline]
    pub fn obstacle(&self, membership: &Membership, other: Rank, group: GroupId, is_collective: bool) -> Option<Error> {
        if membership.is_whole() && self.is_sound(group) {
            None
        } else {
            self.trouble(membership, other, group, is_collective)
        }
    }

    #[inline(never)]
    fn trouble(&self, membership: &Membership, other: Rank, group: GroupId, is_collective: bool) -> Option<Error> {
        let here = if is_collective { self.error(group) } else { membership.check_running().err() };
        here.or_else(|| self.has_ended(group).then(|| self.ended.clone()))
            .or_else(|| membership.departure_error(other))
            .or_else(|| (!is_collective && membership.members.is_gone(other)).then(|| errors::left(self.rank, other)))
            .or_else(|| self.revocation(group))
    }

    /// Why no other member of `group` can send this rank a message, if so.
    pub fn obstacle_to_anyone(&self, membership: &Membership, group: GroupId) -> Option<Error> {
        let members = self.known.get(&group).map(Arc::as_ref);
        self.obstacle(membership, self.rank, group, false).or_else(|| membership.everyone_gone(members))
    }

    /// Why no receive will ever take this message, if that is so. A step may yet be [refused](CallOffs::refusal).
    pub fn refusal(&self, phase: Phase, label: &Label, is_delivered: bool) -> Option<Refusal> {
        let group = label.envelope.scope.group();
        if self.has_ended(group) {
            return Some(Refusal::Ended);
        } else if label.envelope.call().is_some() {
            return self.broken.contains_key(&group).then_some(Refusal::Broken { group });
        }
        // One whose send has resolved stays until this rank shrinks.
        if self.revoked.get(&group).is_some_and(|revocation| revocation.is_final || !is_delivered) {
            return Some(Refusal::Revoked { group });
        }
        // The receive for a reply was there first, so it has been dropped.
        (phase != Phase::Running || label.envelope.role != Role::Message).then_some(Refusal::Leaving)
    }

    pub fn error_of_scope(&self, why: ScopeEnd) -> Error {
        let (rank, what) = match why {
            ScopeEnd::Departed { rank, how } => return self.error_of(Cause::Departed { rank, how }),
            ScopeEnd::Dropped { rank } => {
                (rank, "dropped one when it was too late to call it off, and so is out of step; go on in a new scope")
            }
            ScopeEnd::NoHandle { rank } => (rank, "has dropped the communicator"),
            ScopeEnd::Unlinked { rank } => (rank, "could not open a link to call one off; go on in a new scope"),
        };
        Error::blaming(
            ErrorKind::Revoked,
            [rank],
            format!("the collectives of this scope have ended: rank {rank} {what}"),
        )
    }

    fn error_of(&self, cause: Cause) -> Error {
        let (kind, ranks, message) = match cause {
            Cause::Departed { rank, how: Departure::Left } if rank == self.rank => return errors::closed(rank),
            Cause::Departed { rank, .. } if rank == self.rank => return errors::put_out(rank, None),
            Cause::Departed { rank, how } => return errors::reported(self.rank, rank, how),
            Cause::Mismatch { order, first, second } => {
                let [first, second] = if first.rank < second.rank { [first, second] } else { [second, first] };
                let message = format!(
                    "ranks disagree on collective number {order} of a scope: rank {} called {}, and rank {} called {}; \
                     every rank must make the same calls in the same order",
                    first.rank, first.signature, second.rank, second.signature
                );
                (ErrorKind::Mismatch, vec![first.rank, second.rank], message)
            }
            Cause::TooLarge { rank } => {
                let why = "met a part too large for its receiver's memory";
                (ErrorKind::TooLarge, vec![rank], format!("collectives have ended: rank {rank} {why}"))
            }
            Cause::Revoked { rank } => {
                let what = format!("rank {rank} has called `shrink` on this communicator");
                (ErrorKind::Revoked, vec![rank], what + "; call that, and use its result")
            }
            Cause::Unformed { rank } => {
                let why = format!("the `split` that made it failed on rank {rank}");
                (ErrorKind::Revoked, vec![rank], format!("this communicator never formed: {why}"))
            }
            Cause::StepFailed { rank } => {
                let what = format!("rank {rank} has voted against this step");
                (ErrorKind::Revoked, vec![rank], what + "; call `advance`, and go on in the epoch that it gives")
            }
            Cause::Local { rank } => {
                let why = format!("because one failed on rank {rank}; its error there says why");
                (ErrorKind::Revoked, vec![rank], format!("collectives have ended, {why}"))
            }
        };
        Error::blaming(kind, Vec::from_iter(ranks.into_iter().filter(|&rank| rank != self.rank)), message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Hosts, World};

    #[test]
    fn a_subgroup_that_another_founder_disowns_has_its_calls_ended() {
        let job = Group::whole_job(0, World::of_job(Hosts { of_rank: vec![0; 3], ..Hosts::default() }));
        let (own_id, other_id) = (1, 2 << u32::BITS | 1);
        let subgroup = Arc::new(job.split(vec![own_id, other_id], vec![0, 2], 0));
        let (mut groups, ops) = (Groups::new(Arc::new(job)), &mut Ops::default());
        groups.remember(ops, subgroup);
        groups.abort_for_cause(ops, other_id, Cause::Unformed { rank: 2 });
        let mut events = std::iter::from_fn(|| ops.next_event());
        assert!(events.any(|event| matches!(event, Event::GroupAborted(group, _) if group == own_id)));
    }
}
