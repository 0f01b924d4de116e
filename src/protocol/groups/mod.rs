//! The groups in use, the collectives under way in them, and the end of a group once a call has failed anywhere.

mod rounds;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use rustc_hash::FxHashMap;

pub use self::rounds::{Fault, Round, Rounds};
use super::{
    lists::{Lists, Place},
    matching::Label,
    membership::{Group, Membership, Phase, errors},
    ops::{Event, Kind, OpId, Ops, PerOp},
};
use crate::{
    Error, ErrorKind, Rank, Result,
    wire::{CallId, Cause, Departure, Frame, GroupId, Refusal, Role, Signature},
};

/// A rank that has finished more calls than this since the one asked about is reported as not having made it.
const ENDED_CALLS_KEPT: usize = 256;

struct Revocation {
    by: Rank,
    /// This rank has called `shrink` too.
    is_final: bool,
}

#[derive(Default)]
pub struct Groups {
    rank: Rank,
    /// Those in use that are not the whole job.
    known: FxHashMap<GroupId, Arc<Group>>,
    ids_used: u32,
    /// Only the first call of each queue runs. There are more when a scope's key is used again.
    live: Lists<CallId, OpId>,
    calls: PerOp<Option<(Place, Signature)>>,
    ended: VecDeque<CallId>,
    /// How many background tasks have yet to end.
    tasks: usize,
    /// Groups that this rank is not in are here too, so that it passes each notice on once.
    broken: BTreeMap<GroupId, (Cause, Error)>,
    revoked: BTreeMap<GroupId, Revocation>,
}

impl Groups {
    pub fn new(rank: Rank) -> Self {
        Self { rank, ..Self::default() }
    }

    /// An id that no other group or window of the job has had.
    pub fn fresh_id(&mut self) -> Result<GroupId> {
        let rank = self.rank;
        let message = || format!("rank {rank} has made as many communicators and windows as a job can");
        self.ids_used = self.ids_used.checked_add(1).ok_or_else(|| Error::new(ErrorKind::TooLarge, message()))?;
        Ok((rank as u64) << u32::BITS | u64::from(self.ids_used))
    }

    /// Lets receives from any member of `group` know when all are gone.
    pub fn remember(&mut self, group: Arc<Group>) {
        self.known.insert(group.id, group);
    }

    pub fn forget(&mut self, id: GroupId) {
        self.known.remove(&id);
    }

    pub fn known(&self) -> &FxHashMap<GroupId, Arc<Group>> {
        &self.known
    }

    /// Begins a collective, and says whether it may run now. If not, it becomes runnable in its turn.
    pub fn begin_call(&mut self, ops: &mut Ops, call: CallId, signature: Signature) -> Result<(OpId, bool)> {
        self.error(call.scope.group()).map_or(Ok(()), Err)?;
        let op = ops.begin(Kind::Collective(call.scope.group()), None, 0, usize::MAX);
        let is_first = !self.is_live(call);
        *self.calls.slot(op) = Some((self.live.insert(call, ops.serial(op), op), signature));
        Ok((op, is_first))
    }

    /// Begins a future that is no collective. This rank does not leave before [`Self::end_call`] has ended it.
    pub fn begin_task(&mut self, ops: &mut Ops) -> OpId {
        self.tasks += 1;
        ops.begin(Kind::Plain, None, 0, 0)
    }

    /// Completes a collective or a task, whose content is in place.
    pub fn end_call(&mut self, ops: &mut Ops, op: OpId, error: Option<Error>) {
        let Some((place, _)) = self.calls.slot(op).take() else {
            self.tasks -= 1;
            return ops.complete(op, error);
        };
        let (call, has_successor) = self.live.remove(place);
        if has_successor {
            ops.runnable.extend(self.live.front(&call).map(|(_, next)| next));
        }
        self.note_end(call);
        let error = error.map(|error| {
            let first = self.abort_for_error(ops, call.scope.group(), &error);
            // A rank that leaves because collectives have ended is not their cause.
            if error.kind() == ErrorKind::PeerLeft { first } else { error }
        });
        ops.complete(op, error);
    }

    #[inline]
    pub fn note_end(&mut self, call: CallId) {
        if self.ended.len() == ENDED_CALLS_KEPT {
            self.ended.pop_front();
        }
        self.ended.push_back(call);
    }

    pub fn is_live(&self, call: CallId) -> bool {
        self.live.front(&call).is_some()
    }

    pub fn live(&self) -> impl Iterator<Item = (CallId, OpId, Signature)> {
        self.live.iter().filter_map(|(&call, op)| Some((call, op, self.calls[op]?.1)))
    }

    pub fn ended(&self) -> &VecDeque<CallId> {
        &self.ended
    }

    pub fn has_calls(&self) -> bool {
        !self.live.is_empty()
    }

    pub fn has_tasks(&self) -> bool {
        self.tasks > 0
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
        self.abort_for_cause(ops, group, cause)
    }

    /// Ends a group's collectives, and returns the error of the first cause.
    #[cold]
    pub fn abort_for_cause(&mut self, ops: &mut Ops, group: GroupId, cause: Cause) -> Error {
        self.error(group).unwrap_or_else(|| {
            let error = self.error_of(cause);
            self.broken.insert(group, (cause, error.clone()));
            // In this order, so that on each link `Broken` precedes every `Refuse` that it leads to.
            ops.raise(Event::Broadcast(Frame::Broken { group, cause }));
            ops.raise(Event::GroupAborted(group, error.clone()));
            error
        })
    }

    /// Ends a group's messages too, since rank `by` has called `shrink`.
    pub fn revoke(&mut self, ops: &mut Ops, group: GroupId, by: Rank) {
        if !self.revoked.contains_key(&group) {
            self.abort_for_cause(ops, group, Cause::Revoked { rank: by });
            self.revoked.insert(group, Revocation { by, is_final: false });
            ops.raise(Event::Broadcast(Frame::Revoke { group, by }));
            ops.raise(Event::GroupRevoked(group, self.error_of(Cause::Revoked { rank: by })));
        }
    }

    /// For this rank's own `shrink`.
    pub fn revoke_for_good(&mut self, ops: &mut Ops, membership: &Membership, group: &Group) {
        let mut seen = 0;
        // A member's failure says more than the revoking does.
        let mut failures = std::iter::from_fn(|| membership.next_failure(&mut seen));
        if let Some(rank) = failures.find(|&rank| group.place_of(rank).is_some()) {
            self.abort_for_cause(ops, group.id, Cause::Departed { rank, how: Departure::Failed });
        }
        self.revoke(ops, group.id, self.rank);
        self.revoked.entry(group.id).and_modify(|revocation| revocation.is_final = true);
    }

    /// Why the group's collectives have ended, if they have.
    pub fn error(&self, group: GroupId) -> Option<Error> {
        self.broken.get(&group).map(|(_, error)| error.clone())
    }

    pub fn revocation(&self, group: GroupId) -> Option<Error> {
        self.revoked.get(&group).map(|revocation| self.error_of(Cause::Revoked { rank: revocation.by }))
    }

    /// What a new link is to be told.
    pub fn notices(&self) -> impl Iterator<Item = Frame> {
        let broken = self.broken.iter().map(|(&group, &(cause, _))| Frame::Broken { group, cause });
        broken.chain(self.revoked.iter().map(|(&group, &Revocation { by, .. })| Frame::Revoke { group, by }))
    }

    /// Whether no rank has begun to leave or failed, and no collective has.
    pub fn is_all_running(&self, membership: &Membership) -> bool {
        membership.is_whole() && self.broken.is_empty()
    }

    /// Why no new message can pass between this rank and `other`, if so. Collectives go on while a rank is leaving.
    #[inline]
    pub fn obstacle(&self, membership: &Membership, other: Rank, group: GroupId, is_collective: bool) -> Option<Error> {
        if self.is_all_running(membership) { None } else { self.trouble(membership, other, group, is_collective) }
    }

    #[inline(never)]
    fn trouble(&self, membership: &Membership, other: Rank, group: GroupId, is_collective: bool) -> Option<Error> {
        let here = if is_collective { self.error(group) } else { membership.check_running().err() };
        here.or_else(|| membership.departure_error(other))
            .or_else(|| (!is_collective && membership.is_gone(other)).then(|| errors::left(self.rank, other)))
            .or_else(|| self.revocation(group))
    }

    /// Why no other member of `group` can send this rank a message, if so.
    pub fn obstacle_to_anyone(&self, membership: &Membership, group: GroupId) -> Option<Error> {
        let members = self.known.get(&group).map(Arc::as_ref);
        self.obstacle(membership, self.rank, group, false).or_else(|| membership.everyone_gone(members))
    }

    /// Why no receive will ever take this message, if that is so.
    pub fn refusal(&mut self, ops: &mut Ops, phase: Phase, label: &Label, is_delivered: bool) -> Option<Refusal> {
        let group = label.envelope.scope.group();
        let Some(call) = label.envelope.call() else {
            // One whose send has resolved stays until this rank shrinks.
            if self.revoked.get(&group).is_some_and(|revocation| revocation.is_final || !is_delivered) {
                return Some(Refusal::Revoked { group });
            }
            // The receive for a reply was there first, so it has been dropped.
            return (phase != Phase::Running || label.envelope.role != Role::Message).then_some(Refusal::Leaving);
        };
        if phase != Phase::Running && !self.is_live(call) {
            // Its sender waits for a call that this rank will never make.
            self.abort_for_cause(ops, group, Cause::Departed { rank: self.rank, how: Departure::Left });
        }
        self.broken.contains_key(&group).then_some(Refusal::Broken { group })
    }

    fn error_of(&self, cause: Cause) -> Error {
        let (kind, ranks, message) = match cause {
            Cause::Departed { rank, how: Departure::Left } if rank == self.rank => return errors::closed(rank),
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
            Cause::Local { rank } => {
                let why = format!("because one failed on rank {rank}; its error there says why");
                (ErrorKind::Revoked, vec![rank], format!("collectives have ended, {why}"))
            }
        };
        Error::blaming(kind, Vec::from_iter(ranks.into_iter().filter(|&rank| rank != self.rank)), message)
    }
}
