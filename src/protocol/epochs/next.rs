//! What follows a step, and who may decide that. All of it is pure.

use std::{cmp::Ordering, sync::Arc};

use crate::{
    Rank,
    protocol::membership::Floor,
    wire::{
        Departure,
        cluster::{EpochRecord, FormerMember, MemberRecord, Position, Vote},
    },
};

/// How many group ids an epoch skips. A `split` that runs beside an `advance` takes one that the vote has not counted.
const SPARE_IDS: u64 = 64;
/// Only a cluster that goes on losing members, and never commits a step, gets here.
const MOST_DEPARTED: usize = 4096;

/// Who goes on after a step.
pub struct Change<'a> {
    pub vote: Vote,
    /// In their old order.
    pub stayers: Vec<Arc<MemberRecord>>,
    pub leavers: Vec<Rank>,
    pub arrivals: &'a [Arc<MemberRecord>],
}

impl Change<'_> {
    /// The step that follows the one `at`.
    pub fn after(self, at: &Position) -> Position {
        let (Self { vote, stayers: mut members, leavers, arrivals }, old) = (self, &at.epoch);
        let stays = |member: &MemberRecord| members.iter().any(|stayer| stayer.process == member.process);
        let holders =
            if vote.ok { members.len() } else { old.members[..at.holders()].iter().filter(|it| stays(it)).count() };
        let mut departed = if vote.ok { Vec::new() } else { at.departed().to_vec() };
        let former = |it: &Arc<MemberRecord>| FormerMember { name: it.name.clone(), incarnation: it.incarnation };
        departed.extend(old.members.iter().filter(|member| !stays(member)).map(former));
        departed.truncate(MOST_DEPARTED);
        for arrival in arrivals {
            let clashes = |it: &Arc<MemberRecord>| it.name == arrival.name || it.rank == arrival.rank;
            let was_here = old.member(arrival.process).is_some();
            if !was_here && !members.iter().any(clashes) && members.len() < Floor::MOST_MEMBERS {
                members.push(arrival.clone());
            }
        }
        if vote.ok && !vote.renews && members == old.members {
            return Position { epoch: old.clone(), step: at.step + 1 };
        }
        let epoch = EpochRecord {
            cluster: old.cluster,
            number: old.number + 1,
            group: Floor::id(old.group, vote.groups.saturating_add(SPARE_IDS), Floor::MOST_MEMBERS),
            committed: vote.ok,
            members,
            holders,
            departed,
            leavers,
        };
        Position { epoch: Arc::new(epoch), step: 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Share {
    Minority,
    /// Half, with the first member.
    WinningTie,
    Majority,
}

/// What the members that are present have of those that count. `absence` says how a member has departed, if it has.
///
/// A member that exited only after it was cut off may first have gone on with others. So it counts for as long as any of
/// them may run. Newcomers alone have nothing while a member that holds the state may run, since they would lose that.
fn share(at: &Position, absence: impl Fn(Rank) -> Option<Departure>) -> Share {
    let absences = Vec::from_iter(at.epoch.members.iter().map(|member| absence(member.rank)));
    let may_any_run = absences.iter().flatten().any(|how| how.is_unproven());
    let counts = |how: Departure| how.is_unproven() || how == Departure::ExitedLater && may_any_run;
    // Whether each that counts is present.
    let electorate =
        |of: &[Option<Departure>]| Vec::from_iter(of.iter().filter(|it| it.is_none_or(counts)).map(Option::is_none));
    let (holders, all) = (electorate(&absences[..at.holders()]), electorate(&absences));
    match (2 * all.iter().filter(|&&is_present| is_present).count()).cmp(&all.len()) {
        _ if !holders.is_empty() && !holders.contains(&true) => Share::Minority,
        Ordering::Greater => Share::Majority,
        Ordering::Equal if all.first() == Some(&true) => Share::WinningTie,
        _ => Share::Minority,
    }
}

/// No two sides of a partition both have it.
pub fn has_majority(at: &Position, absence: impl Fn(Rank) -> Option<Departure>) -> bool {
    share(at, absence) >= Share::WinningTie
}

/// Whether it is no tie, and rests on no exit after which others may have gone on. Then nobody else need be asked.
pub fn has_clear_majority(at: &Position, absence: impl Fn(Rank) -> Option<Departure>) -> bool {
    let doubting = |how| if how == Departure::ExitedLater { Departure::CutOff } else { how };
    share(at, |rank| absence(rank).map(doubting)) == Share::Majority
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Departure::*, Wire, cluster::ClusterId};

    fn member(rank: Rank) -> Arc<MemberRecord> {
        let any = MemberRecord::sample(&mut fastrand::Rng::with_seed(rank as u64));
        Arc::new(MemberRecord { name: format!("m{rank}"), rank, ..any })
    }

    fn position(size: usize, holders: usize) -> Position {
        let (cluster, members, (departed, leavers)) =
            (ClusterId { number: 1 }, (0..size).map(member).collect(), Default::default());
        let group = Floor::FIRST;
        let epoch = EpochRecord { cluster, number: 1, group, committed: true, members, holders, departed, leavers };
        Position { epoch: Arc::new(epoch), step: 0 }
    }

    fn step(at: &Position, ok: bool, stayers: &[Rank], arrivals: &[Rank]) -> Position {
        let [stayers, arrivals] = [stayers, arrivals].map(|ranks| Vec::from_iter(ranks.iter().copied().map(member)));
        let vote = Vote { ok, renews: false, proposal: 0, groups: 0 };
        Change { vote, stayers, leavers: Vec::new(), arrivals: &arrivals }.after(at)
    }

    #[test]
    fn newcomers_and_the_departed_are_kept_until_a_step_commits() {
        let summary = |at: &Position| {
            (at.epoch.number, at.holders(), Vec::from_iter(at.departed().iter().map(|it| &*it.name)).join(" "))
        };
        let at = step(&position(3, 3), true, &[0, 2], &[3]);
        assert_eq!(summary(&at), (2, 2, "m1".into()));
        let at = step(&at, false, &[2, 3], &[4]);
        assert_eq!(summary(&at), (3, 1, "m1 m0".into()));
        assert_eq!(summary(&step(&at, true, &[2, 3, 4], &[])), (3, 3, String::new()));
    }

    #[test]
    fn only_proof_lowers_the_majority_and_newcomers_alone_have_none() {
        let decides = |holders, absences: &[Option<Departure>]| {
            let at = position(absences.len(), holders);
            [has_majority(&at, |rank| absences[rank]), has_clear_majority(&at, |rank| absences[rank])]
        };
        assert_eq!(decides(3, &[Some(Lost), None, None]), [true, true]);
        assert_eq!(decides(3, &[None, Some(Lost), Some(CutOff)]), [false, false]);
        assert_eq!(decides(3, &[Some(Left), Some(Failed), None]), [true, true]);
        assert_eq!(decides(2, &[None, Some(Lost)]), [true, false]);
        assert_eq!(decides(2, &[Some(Lost), None]), [false, false]);
        assert_eq!(decides(3, &[None, Some(ExitedLater), Some(CutOff)]), [false, false]);
        assert_eq!(decides(3, &[None, Some(ExitedLater), Some(ExitedLater)]), [true, false]);
        assert_eq!(decides(1, &[Some(CutOff), None, None]), [false, false]);
        assert_eq!(decides(1, &[Some(Failed), None, None]), [true, true]);
    }
}
