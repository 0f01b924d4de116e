//! Who may decide, and what the end of an agreement means to its caller.

use std::any::Any;

use crate::{
    Error, ErrorKind, Rank, Result,
    error::Ranks,
    protocol::{Content, Group, Protocol},
    wire::{Ballot, Departure, Outcome},
};

/// What a `shrink` completes with.
pub struct Survivors {
    pub group: Group,
    /// What its caller gave it to keep.
    pub keepsake: Box<dyn Any + Send + Sync>,
}

impl Protocol {
    /// The members of `group`, in its order, but for the first `departed` of them to go.
    ///
    /// Every rank that took part in a view has had exactly its departures at one time, so all find the same ranks.
    pub(super) fn remaining(&self, group: &Group, departed: usize) -> Vec<Rank> {
        let mut remains = vec![true; group.members.len()];
        for place in self.departures.iter().filter_map(|&rank| group.place_of(rank)).take(departed) {
            remains[place] = false;
        }
        group.members.iter().zip(remains).filter_map(|(&rank, remains)| remains.then_some(rank)).collect()
    }

    /// The members that are not known to have exited, each with whether it is cut off.
    fn electorate(&self, group: &Group) -> impl Iterator<Item = (Rank, bool)> {
        group.members.iter().filter_map(|&rank| match self.peers.get(rank).and_then(|peer| peer.departure.as_ref()) {
            None => Some((rank, false)),
            Some((how, _)) => (*how == Departure::CutOff).then_some((rank, true)),
        })
    }

    /// No two sides of a partition both have it. A tie goes to the side of the first rank, but never to a rank that was
    /// stopped: word that it is cut off may not have fitted into a full link.
    pub(super) fn has_majority(&self, group: &Group) -> bool {
        let lead: isize = self.electorate(group).map(|(_, is_cut_off)| if is_cut_off { -1 } else { 1 }).sum();
        let has_first = self.electorate(group).next().is_some_and(|(_, is_cut_off)| !is_cut_off);
        lead > 0 || lead == 0 && has_first && !self.liveness.overslept
    }

    /// `keepsake` is there for a `shrink`.
    pub(super) fn verdict(&self, group: &Group, outcome: Outcome, keepsake: Content) -> Result<Content> {
        let other = |rank| Vec::from_iter((rank != self.rank).then_some(rank));
        let (kind, ranks, message) = match (outcome, keepsake) {
            (Outcome::Decided { ballot: Ballot { agrees: true, shrinks: true, .. } }, _) => {
                let message = "some ranks called `agree` and others `shrink`; all must call them in the same order";
                (ErrorKind::Mismatch, Vec::new(), message.into())
            }
            (Outcome::Decided { ballot }, Content::Value(keepsake)) => {
                let members = self.remaining(group, ballot.accepted.unwrap_or(0) as usize);
                let place =
                    members.iter().position(|&rank| rank == self.rank).expect("a rank never departs from itself");
                let group = Group::new(ballot.fresh_id, members, place);
                return Ok(Content::Value(Box::new(Survivors { group, keepsake })));
            }
            (Outcome::Decided { ballot }, _) => return Ok(Content::Word(ballot.vote.into())),
            (Outcome::NoMajority { rank }, _) => return Err(self.no_majority(group, rank)),
            (Outcome::Leaving { rank }, _) => {
                let message =
                    format!("the ranks cannot agree: rank {rank} is shutting down, and has yet to finish that");
                (ErrorKind::PeerLeft, other(rank), message)
            }
            (Outcome::Local { rank }, _) => {
                (ErrorKind::Io, other(rank), format!("the ranks cannot agree: rank {rank} could not open a link"))
            }
        };
        Err(Error::blaming(kind, ranks, message))
    }

    fn no_majority(&self, group: &Group, rank: Rank) -> Error {
        let mut cut_off =
            Vec::from_iter(self.electorate(group).filter_map(|(rank, is_cut_off)| is_cut_off.then_some(rank)));
        cut_off.sort_unstable();
        let message = match self.expelled_by {
            Some(by) => self.expulsion(by),
            None if cut_off.is_empty() => format!("the ranks cannot agree: rank {rank} finds no majority"),
            None => format!(
                "the ranks cannot agree: rank {rank} finds no majority without {}, which may still run beyond a partition",
                Ranks(&cut_off)
            ),
        };
        Error::blaming(ErrorKind::PeerFailed, cut_off, message)
    }
}
