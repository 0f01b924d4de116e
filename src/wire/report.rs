//! What a rank says of itself when it is asked why a job is stuck. All ranks here are ranks of the job.
//!
//! A member of a cluster reports the ranks that its links know. A [`Survey`] has places in its [`Roll`] instead.

use std::time::Duration;

use super::{CallId, Departure, GroupId, ScopeId, Signature, cluster::StepId, wire_enum, wire_struct};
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

impl Work {
    fn peer_mut(&mut self) -> Option<&mut Rank> {
        match self {
            Self::Send { to: peer, .. } | Self::Arrival { from: peer, .. } | Self::Access { owner: peer } => Some(peer),
            Self::Receive { from, .. } | Self::Probe { from, .. } => from.as_mut(),
            Self::Collective { .. } | Self::Release | Self::Shutdown => None,
        }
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
    /// The one rank that it is with, if there is one.
    pub fn peer(&self) -> Option<Rank> {
        { self.work }.peer_mut().copied()
    }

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

wire_enum! {
    /// Where a process stands in its cluster.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub enum Seat {
        0 => Joining,
        /// `group` is that of its epoch. If it has no clear majority, `lacks` has the absent members that may still run.
        1 => Member { at: StepId, group: GroupId, has_voted: bool, lacks: Option<Vec<Rank>> },
        2 => PutOut,
        3 => Left,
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
        /// Only in a cluster.
        pub seat: Option<Seat>,
    }
}

impl Report {
    /// Replaces every rank that it mentions.
    pub fn renumber(&mut self, new: impl Fn(Rank) -> Rank) {
        let peers = self.pending.iter_mut().filter_map(|pending| pending.work.peer_mut());
        let lacking = match &mut self.seat {
            Some(Seat::Member { lacks: Some(ranks), .. }) => &mut ranks[..],
            _ => &mut [],
        };
        let ranks = peers
            .chain(self.unmatched.iter_mut().map(|message| &mut message.source))
            .chain(self.links.iter_mut().map(|link| &mut link.peer))
            .chain(self.groups.iter_mut().flat_map(|members| &mut members.ranks))
            .chain(lacking);
        ranks.for_each(|rank| *rank = new(*rank));
        self.links.sort_by_key(|link| link.peer);
    }
}

wire_enum! {
    /// What a survey has learnt of one rank.
    #[allow(clippy::large_enum_variant, reason = "nearly every answer is a report")]
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub enum Answer {
        /// `stuck` has the serials of those operations that were pending a moment before, and have not moved since.
        0 => Reported { report: Report, stuck: Vec<u64> },
        1 => Departed { how: Departure },
        2 => Silent { why: String },
    }
}

wire_struct! {
    /// Who is in a cluster, as the process that makes a survey sees it.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Roll {
        /// If that process is in none, it surveys only itself.
        pub epoch: Option<u64>,
        pub group: GroupId,
        /// So many of the first members are no newcomers.
        pub holders: usize,
        /// Those of the members, and then of others that may have links, such as applicants and members that are leaving.
        pub names: Vec<String>,
    }
}

wire_struct! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Survey {
        /// One for each rank of the job, or each member of the epoch.
        pub answers: Vec<Answer>,
        /// Only of a cluster.
        pub roll: Option<Roll>,
    }
}

impl Survey {
    /// Whether it is of a cluster, and was made by a process in no epoch, or in one that has ended.
    pub fn is_out_of_date(&self) -> bool {
        let Some(roll) = &self.roll else { return false };
        let is_later = |answer: &Answer| match answer {
            Answer::Reported { report: Report { seat: Some(Seat::Member { at, .. }), .. }, .. } => {
                Some(at.epoch) > roll.epoch
            }
            _ => false,
        };
        roll.epoch.is_none() || self.answers.iter().any(is_later)
    }
}
