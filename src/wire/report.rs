//! What a rank says of itself when it is asked why a job is stuck. All ranks here are ranks of the job.

use std::time::Duration;

use super::{CallId, Departure, GroupId, ScopeId, Signature, wire_enum, wire_struct};
use crate::{Rank, Tag};

wire_enum! {
    /// What an operation is to do. `None` is any.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Work {
        0 => Send { to: Rank, tag: Tag },
        1 => Receive { from: Option<Rank>, tag: Option<Tag> },
        2 => Probe { from: Option<Rank>, tag: Option<Tag> },
        /// A receive that has matched its message.
        3 => Arrival { from: Rank, tag: Tag },
        4 => Collective { order: u64, signature: Signature },
        /// To a window.
        5 => Access { owner: Rank },
        /// This rank has let go of a window, and serves it until the others have.
        6 => Release,
        7 => Shutdown,
    }
}

wire_struct! {
    /// An operation that has not finished.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Pending {
        pub work: Work,
        pub scope: ScopeId,
        /// No other operation of its rank has had this number.
        pub serial: u64,
        pub done: usize,
        pub total: Option<usize>,
        pub age: Duration,
    }
}

impl Pending {
    /// The call, if it takes every member of a group.
    pub fn call(&self) -> Option<CallId> {
        match self.work {
            Work::Collective { order, .. } => Some(CallId { scope: self.scope, order }),
            Work::Release => Some(CallId { scope: self.scope, order: CallId::RELEASE }),
            _ => None,
        }
    }
}

wire_struct! {
    /// A message that no receive has taken.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Unmatched {
        pub source: Rank,
        pub tag: Tag,
        pub scope: ScopeId,
        pub len: usize,
    }
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct LinkState {
        pub peer: Rank,
        pub backend: String,
        pub max_msg_size: usize,
        pub eager_size: Option<usize>,
        pub fragment_size: usize,
        /// What this rank may still send eagerly, out of the `window` of its report.
        pub credit: usize,
    }
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct ScopeName {
        pub scope: ScopeId,
        pub name: String,
    }
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Members {
        pub group: GroupId,
        pub ranks: Vec<Rank>,
    }
}

wire_struct! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Report {
        pub pid: u32,
        pub host: String,
        /// Each of these two lists is cut short if it is long. The count after it is of the whole.
        pub pending: Vec<Pending>,
        pub pending_count: usize,
        pub unmatched: Vec<Unmatched>,
        pub unmatched_count: usize,
        pub links: Vec<LinkState>,
        pub window: usize,
        /// The scopes and subgroups that those lists mention, as far as this rank knows them.
        pub scopes: Vec<ScopeName>,
        pub groups: Vec<Members>,
        /// Its latest collectives.
        pub ended: Vec<CallId>,
    }
}

wire_enum! {
    /// What a survey has learnt of one rank.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub enum Answer {
        /// `stuck` has the serials of those operations that were pending a moment before, and have not moved since.
        0 => Reported { report: Report, stuck: Vec<u64> },
        1 => Departed { how: Departure },
        2 => Silent { why: String },
    }
}

/// An answer for each rank of the job.
pub type Survey = Vec<Answer>;
