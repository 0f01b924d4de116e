//! What a member of a cluster adds to a report, and to a survey.

use super::View;
use crate::{
    Rank,
    protocol::epochs::Standing,
    wire::report::{Roll, Seat},
};

/// A roll, with what it takes to ask its members and to read their reports.
pub struct Census {
    pub roll: Roll,
    /// The rank that goes with each of its names.
    pub ranks: Vec<Rank>,
    /// So many of the first are to be asked.
    pub size: usize,
}

/// `None` in a job.
pub fn census(view: View) -> Option<Census> {
    let epochs = view.epochs?;
    let at = epochs.current();
    let members = at.map_or(std::slice::from_ref(&epochs.own), |at| &at.epoch.members);
    let is_other = |rank| at.is_none() || view.membership.group().place_of(rank).is_none();
    let others = epochs.directory.values().filter(|record| is_other(record.rank));
    let (ranks, names) = members.iter().chain(others).map(|record| (record.rank, record.name.clone())).unzip();
    let roll = match at {
        Some(at) => Roll { epoch: Some(at.epoch.number), group: at.epoch.group, holders: at.holders(), names },
        None => Roll { names, ..Roll::default() },
    };
    Some(Census { roll, ranks, size: members.len() })
}

/// `None` in a job.
pub(super) fn seat(view: View) -> Option<Seat> {
    let epochs = view.epochs?;
    // Until it votes, one whose links have been cut does not find out where the others have got to.
    let Some(at) = epochs.current().filter(|_| !view.membership.is_put_out() || epochs.step.vote.is_some()) else {
        return Some(match epochs.standing {
            Standing::Seeking => Seat::Joining,
            _ if epochs.leaves => Seat::Left,
            _ => Seat::PutOut,
        });
    };
    let lacks = (!epochs.has_majority(view.membership)).then(|| {
        let unproven = epochs.absent(view.membership).into_iter().filter(|absence| absence.how.is_unproven());
        unproven.map(|absence| absence.rank).collect()
    });
    Some(Seat::Member { at: at.id(), group: at.epoch.group, has_voted: epochs.step.vote.is_some(), lacks })
}
