//! Who may decide, and what the end of an agreement means to its caller.

use std::{any::Any, sync::Arc};

use crate::{
    Error, ErrorKind, Rank, Result,
    error::Ranks,
    protocol::{
        membership::{Group, Membership},
        ops::Content,
    },
    wire::{Ballot, Departure, Outcome},
};

/// What a `shrink` completes with.
pub struct Survivors {
    pub group: Arc<Group>,
    /// What its caller gave it to keep.
    pub context: Box<dyn Any + Send + Sync>,
}

/// The members of `group`, in its order, but for the first `departed` of them to go.
///
/// Every rank that took part in a view has had exactly its departures at one time, so all find the same ranks.
pub fn remaining(membership: &Membership, group: &Group, departed: usize) -> Vec<Rank> {
    let mut remains = vec![true; group.members.len()];
    for place in membership.departures.ranks().filter_map(|rank| group.place_of(rank)).take(departed) {
        remains[place] = false;
    }
    group.members.iter().zip(remains).filter_map(|(&rank, remains)| remains.then_some(rank)).collect()
}

/// The members that have failed without proof of their exit, in ascending order.
pub fn unproven(membership: &Membership, group: &Group) -> Vec<(Rank, Departure)> {
    let departures = membership.members.iter().filter_map(|(rank, member)| Some((rank, member.how_departed()?)));
    let mut ranks =
        Vec::from_iter(departures.filter(|&(rank, how)| how.is_unproven() && group.place_of(rank).is_some()));
    ranks.sort_unstable_by_key(|&(rank, _)| rank);
    ranks
}

/// The members that count, each with whether it has failed.
///
/// One that exited only after it was cut off may first have made a majority with others, who then went on without it.
/// So it counts for as long as any of them may run.
fn electorate(membership: &Membership, group: &Group) -> impl Iterator<Item = (Rank, bool)> {
    let may_any_run = !unproven(membership, group).is_empty();
    group.members.iter().filter_map(move |&rank| match membership.members.how_departed(rank) {
        None => Some((rank, false)),
        Some(how) => (how.is_unproven() || how == Departure::ExitedLater && may_any_run).then_some((rank, true)),
    })
}

/// No two sides of a partition both have it. A tie goes to the side of the first rank, but never to a rank that was
/// suspended: word that it is cut off may not have fitted into a full link.
pub fn has_majority(membership: &Membership, group: &Group) -> bool {
    let lead: isize = electorate(membership, group).map(|(_, has_failed)| if has_failed { -1 } else { 1 }).sum();
    let has_first = electorate(membership, group).next().is_some_and(|(_, has_failed)| !has_failed);
    lead > 0 || lead == 0 && has_first && !membership.detector.was_suspended
}

/// `context` is there for a `shrink`.
pub fn verdict(membership: &Membership, group: &Group, outcome: Outcome, context: Content) -> Result<Content> {
    let own = membership.rank;
    let other = |rank| Vec::from_iter((rank != own).then_some(rank));
    let (kind, ranks, message) = match (outcome, context) {
        (Outcome::Decided { ballot: Ballot { agrees: true, shrinks: true, .. } }, _) => {
            let message = "some ranks called `agree` and others `shrink`; all must call them in the same order";
            (ErrorKind::Mismatch, Vec::new(), message.into())
        }
        (Outcome::Decided { ballot }, Content::Value(context)) => {
            let members = remaining(membership, group, ballot.accepted.unwrap_or(0) as usize);
            let place = members.iter().position(|&rank| rank == own).expect("a rank never departs from itself");
            let group = Arc::new(group.part(ballot.fresh_id, members, place));
            return Ok(Content::Value(Box::new(Survivors { group, context })));
        }
        (Outcome::Decided { ballot }, _) => return Ok(Content::Word(ballot.vote.into())),
        (Outcome::NoMajority { .. }, _) if let Some(error) = membership.departures.put_out_error() => {
            return Err(error.clone());
        }
        (Outcome::NoMajority { rank }, _) => {
            let ranks = Vec::from_iter(unproven(membership, group).into_iter().map(|(rank, _)| rank));
            let message = format!("the ranks cannot agree: rank {rank} finds no majority");
            let advice = "call `declare_exited` for each that is known to have exited, and try again";
            let message = match ranks[..] {
                [] => message,
                _ => format!("{message} without {}, which may still run beyond a partition; {advice}", Ranks(&ranks)),
            };
            (ErrorKind::PeerFailed, ranks, message)
        }
        (Outcome::Leaving { rank }, _) => {
            let message = format!("the ranks cannot agree: rank {rank} is shutting down, and has yet to finish that");
            (ErrorKind::PeerLeft, other(rank), message)
        }
        (Outcome::Local { rank }, _) => {
            (ErrorKind::Io, other(rank), format!("the ranks cannot agree: rank {rank} could not open a link"))
        }
    };
    Err(Error::blaming(kind, ranks, message))
}
