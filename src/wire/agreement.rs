//! What ranks exchange in order to agree.

use super::{GroupId, wire_enum, wire_struct};
use crate::Rank;

wire_struct! {
    /// Which members of a group a rank counts as still there.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct View {
        /// How many have departed. It only grows.
        pub departed: u32,
        /// Of the ranks that remain.
        pub hash: [u8; 8],
    }
}

wire_struct! {
    /// The votes of some ranks, combined.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Ballot {
        pub vote: bool,
        /// Whether any has called `agree`, and whether any has called `shrink`.
        pub agrees: bool,
        pub shrinks: bool,
        /// For the group that a `shrink` makes.
        pub fresh_id: GroupId,
        /// Set once it holds the votes of a whole view, to that view's `departed`. It never changes after that.
        pub accepted: Option<u32>,
    }
}

impl Ballot {
    /// Merging a ballot again changes nothing.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        [self, other].into_iter().find(|ballot| ballot.accepted.is_some()).unwrap_or(Self {
            vote: self.vote && other.vote,
            agrees: self.agrees || other.agrees,
            shrinks: self.shrinks || other.shrinks,
            fresh_id: self.fresh_id.max(other.fresh_id),
            accepted: None,
        })
    }
}

wire_enum! {
    /// How an agreement has ended. Each way of giving up names the rank that gave up first.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Outcome {
        0 => Decided { ballot: Ballot },
        1 => NoMajority { rank: Rank },
        /// It is shutting down without having made the call, and cannot finish that yet.
        2 => Leaving { rank: Rank },
        /// It could not open a link.
        3 => Local { rank: Rank },
    }
}
