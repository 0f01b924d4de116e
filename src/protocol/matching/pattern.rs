//! What a message says of itself, and which messages a receive takes.

use crate::{
    Rank, Tag,
    wire::{CallId, Envelope, GroupId, Role, ScopeId},
};

/// Which messages a receive takes. Compact, since it is compared for every message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pattern {
    pub scope: ScopeId,
    /// Zero where the shape leaves them open.
    tag: Tag,
    source: u32,
    shape: u8,
    pub class: Class,
}

/// Messages of different classes never match.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Class {
    #[default]
    Message,
    Step,
    /// No receive is posted for these.
    Access,
    Reply,
}

/// A pattern's shape says which of source and tag it leaves open. One pattern of each shape fits a given message.
pub const SHAPES: usize = 4;
pub const EXACT: usize = 0;
pub const ANY_SOURCE: usize = 1;
pub const ANY_TAG: usize = 2;

impl Pattern {
    /// For the user's messages. `None` is any.
    pub fn new(scope: ScopeId, source: Option<Rank>, tag: Option<Tag>) -> Self {
        let shape = usize::from(source.is_none()) * ANY_SOURCE + usize::from(tag.is_none()) * ANY_TAG;
        let (tag, source) = (tag.unwrap_or(0), source.unwrap_or(0) as u32);
        Self { scope, tag, source, shape: shape as u8, class: Class::Message }
    }

    pub fn of_call(call: CallId, source: Rank) -> Self {
        Self { class: Class::Step, ..Self::new(call.scope, Some(source), Some(call.order)) }
    }

    pub fn of_reply(scope: ScopeId, source: Rank, tag: Tag) -> Self {
        Self { class: Class::Reply, ..Self::new(scope, Some(source), Some(tag)) }
    }

    pub fn source(&self) -> Option<Rank> {
        (self.shape() & ANY_SOURCE == 0).then_some(self.source as Rank)
    }

    pub fn tag(&self) -> Option<Tag> {
        (self.shape() & ANY_TAG == 0).then_some(self.tag)
    }

    /// The group whose collectives it belongs to, if any.
    pub fn collective_group(&self) -> Option<GroupId> {
        (self.class == Class::Step).then(|| self.scope.group())
    }

    pub fn call(&self) -> Option<CallId> {
        (self.class == Class::Step).then_some(CallId { scope: self.scope, order: self.tag })
    }

    pub(super) fn shape(&self) -> usize {
        usize::from(self.shape) % SHAPES
    }

    pub(super) fn fitting(Label { source, envelope, .. }: &Label, shape: usize) -> Self {
        let (source, tag) =
            ((shape & ANY_SOURCE == 0).then_some(*source), (shape & ANY_TAG == 0).then_some(envelope.tag));
        let class = match envelope.role {
            Role::Message | Role::Answer { .. } => Class::Message,
            Role::Step { .. } => Class::Step,
            Role::Access { .. } => Class::Access,
            Role::Reply | Role::Reject { .. } => Class::Reply,
        };
        Self { class, ..Self::new(envelope.scope, source, tag) }
    }
}

/// All that is known of a message but its bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Label {
    pub source: Rank,
    pub envelope: Envelope,
    pub len: usize,
    /// Its place among this rank's messages, to which it returns if its receive is dropped.
    pub order: u64,
}
