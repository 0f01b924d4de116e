//! The beginning and end of a collective or an agreement, each of which takes several parts.

use std::{sync::Arc, task::Poll};

use super::{
    Protocol,
    groups::{RingCount, Stage},
    membership::Group,
    ops::{Content, Event, OpId},
};
use crate::{
    Error, Result,
    wire::{Ballot, CallId, GroupId, ScopeId, Signature},
};

/// The protocol, as collectives use it.
pub struct Collectives<'a>(pub(super) &'a mut Protocol);

impl Collectives<'_> {
    /// Begins a collective that has taken the steps in `count`, among `group` or the whole job. Says whether it may run
    /// now. If not, it becomes runnable in its turn.
    pub fn begin(
        self,
        id: CallId,
        signature: Signature,
        group: Option<&Arc<Group>>,
        count: RingCount,
    ) -> Result<(OpId, bool)> {
        let Self(protocol) = self;
        protocol.membership.check_member()?;
        protocol.groups.error(id.scope.group()).map_or(Ok(()), Err)?;
        let needs_review = protocol.call_offs.concerns(id);
        needs_review.then(|| protocol.call_offs.admit(&mut protocol.groups, id)).transpose()?;
        let (op, call) = protocol.groups.calls.begin(&mut protocol.ops, id, signature, group, !needs_review);
        call.count = count;
        let may_run = call.stage == Stage::Running;
        if needs_review {
            protocol.with_calls(|call_offs, cx| call_offs.review(cx, id));
            protocol.route();
        }
        Ok((op, may_run))
    }

    /// See [`CallOffs::commit`](super::CallOffs::commit).
    pub fn commit(self, op: OpId) -> Poll<Result<()>> {
        self.0.call_offs.commit(&mut self.0.groups, op)
    }

    /// Whether it is known to be too late to call a collective off.
    pub fn is_committed(&self, op: OpId) -> bool {
        self.0.groups.calls.get(op).is_some_and(|call| matches!(call.stage, Stage::Committed | Stage::Ended))
    }

    /// Completes a collective or a background task.
    pub fn end(self, op: OpId, error: Option<Error>, content: Content) {
        let Self(protocol) = self;
        *protocol.ops.content(op) = content;
        match protocol.groups.calls.get(op).map(|call| (call.id, call.signature.collective.makes_group())) {
            None => protocol.groups.calls.end_task(&mut protocol.ops, op, error),
            Some((id, makes_group)) => {
                if !protocol.call_offs.is_idle() {
                    protocol.with_calls(|call_offs, cx| call_offs.end_call(cx, op, error));
                } else if protocol.groups.end_call(&mut protocol.ops, op, error) {
                    protocol.ops.raise(Event::CallDue(id));
                }
                // Messages of a later use of the scope's key, or of the new group, looked wanted until now.
                if makes_group || !protocol.membership.is_running() || protocol.groups.find(id.scope.group()).is_none()
                {
                    protocol.groups_changed();
                }
            }
        }
        protocol.route();
    }

    pub fn abort(self, group: GroupId, error: &Error) {
        self.0.groups.abort_for_error(&mut self.0.ops, group, error);
    }

    /// The operation completes with the AND of the votes, as a word.
    pub fn agree(self, scope: ScopeId, group: &Arc<Group>, vote: bool) -> Result<(OpId, CallId)> {
        let Self(protocol) = self;
        protocol.membership.check_running()?;
        protocol.groups.dissolution(group.id).map_or(Ok(()), Err)?;
        protocol.agreements.check_vote(scope, vote)?;
        Ok(protocol.agreements.call(
            &mut protocol.ops,
            scope,
            group,
            Ballot { vote, agrees: true, ..Ballot::default() },
        ))
    }

    /// The operation completes with the [`Survivors`](super::Survivors), who get `context`.
    pub fn shrink(self, scope: ScopeId, group: &Arc<Group>, context: Content) -> Result<(OpId, CallId)> {
        let Self(protocol) = self;
        protocol.membership.check_running()?;
        protocol.groups.dissolution(group.id).map_or(Ok(()), Err)?;
        let ballot = Ballot { shrinks: true, fresh_id: protocol.groups.fresh_id()?, ..Ballot::default() };
        let (op, call) = protocol.agreements.call(&mut protocol.ops, scope, group, ballot);
        if protocol.ops.is_under_way(op) {
            *protocol.ops.content(op) = context;
        }
        protocol.groups.revoke_for_good(&mut protocol.ops, &protocol.membership, group);
        protocol.turn_away_unwanted();
        Ok((op, call))
    }
}
