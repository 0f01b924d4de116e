//! The end of a group's messages, once any member has called `shrink`.

use super::{Group, Protocol, mailbox::Class, peer::Peer};
use crate::{
    Error, ErrorKind, Rank,
    wire::{Cause, Departure, Frame, GroupId, Role},
};

pub struct Revocation {
    by: Rank,
    /// This rank has called `shrink` too.
    is_final: bool,
}

impl Protocol {
    /// For this rank's own `shrink`.
    pub(super) fn revoke_for_good(&mut self, group: &Group) {
        let has_failed = |&rank: &Rank| self.peers.get(rank).is_some_and(Peer::has_failed);
        let failed = self.departures.iter().copied().filter(has_failed).find(|&rank| group.place_of(rank).is_some());
        // The failure says more than the revoking does.
        if let Some(rank) = failed {
            self.break_by(group.id, Cause::Departed { rank, how: Departure::Failed });
        }
        self.revoke(group.id, self.rank);
        self.revoked.entry(group.id).and_modify(|revocation| revocation.is_final = true);
        self.turn_away_unwanted();
    }

    pub(super) fn revoke(&mut self, group: GroupId, by: Rank) {
        if self.revoked.contains_key(&group) {
            return;
        }
        self.break_by(group, Cause::Revoked { rank: by });
        self.revoked.insert(group, Revocation { by, is_final: false });
        self.peers.tell_all(Frame::Revoke { group, by });
        self.cancel_requests(|_, of| of == group);
        let error = self.revoked_by(by);
        // A receive from a rank that is said to be dead is about to fail with a better error.
        let is_dying =
            |rank| self.peers.get(rank).is_some_and(|peer| peer.rumour.is_some() || peer.departure.is_some());
        let receives = self.mailbox.receives_where(|pattern| {
            pattern.class == Class::Message && pattern.scope.group() == group && !pattern.source().is_some_and(is_dying)
        });
        receives.into_iter().for_each(|receive| self.fail_receive(receive, error.clone()));
        for rank in Vec::from_iter(self.peers.iter().map(|(rank, _)| rank)) {
            self.fail_queued(rank, &error, |envelope| {
                envelope.role == Role::Message && envelope.scope.group() == group
            });
        }
        self.turn_away_unwanted();
    }

    /// Whether a message of `group` will never be received. One that is delivered stays until this rank shrinks.
    pub(super) fn is_revoked_for(&self, group: GroupId, is_delivered: bool) -> bool {
        self.revoked.get(&group).is_some_and(|revocation| revocation.is_final || !is_delivered)
    }

    pub fn revocation(&self, group: GroupId) -> Option<Error> {
        self.revoked.get(&group).map(|revocation| self.revoked_by(revocation.by))
    }

    pub(super) fn revocations(&self) -> impl Iterator<Item = Frame> {
        self.revoked.iter().map(|(&group, &Revocation { by, .. })| Frame::Revoke { group, by })
    }

    pub(super) fn revoked_by(&self, by: Rank) -> Error {
        let message = format!("rank {by} has called `shrink` on this communicator; call that, and use its result");
        Error::blaming(ErrorKind::Revoked, Vec::from_iter((by != self.rank).then_some(by)), message)
    }
}
