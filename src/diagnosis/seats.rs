//! What follows from where the members of a cluster stand: outside the epoch, or on a side without a majority.

use std::collections::BTreeMap;

use super::{conclusions::Conclusion, job_state::JobState};
use crate::{
    Rank,
    wire::{
        Collective,
        report::{Seat, Work},
    },
};

/// What some members have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Plight {
    Joining,
    PutOut,
    Left,
    NoMajority { without: Vec<Rank> },
    InEpoch(u64),
}

/// None for a job.
pub fn conclusions(job: &JobState) -> Vec<Conclusion> {
    let Some(roll) = job.names.roll else { return Vec::new() };
    let mut alike = BTreeMap::<Plight, Vec<Rank>>::new();
    for rank in 0..job.size() {
        plight(job, rank, roll.epoch).into_iter().for_each(|plight| alike.entry(plight).or_default().push(rank));
    }
    let conclude = |(plight, ranks): (Plight, Vec<Rank>)| {
        let outside = |why| format!("{} in no epoch at present: {why}.", job.names.subject(&ranks, "is", "are"));
        let (kind, text) = match plight {
            Plight::Joining => ("no_epoch", outside("still waiting to found a cluster, or to be admitted to one")),
            Plight::PutOut => ("no_epoch", outside("put out of the cluster; `advance` is the way back")),
            Plight::Left => ("no_epoch", outside("gone by `leave`, and only answering the last requests")),
            Plight::NoMajority { without } => ("no_majority", no_majority(job, &ranks, &without)),
            Plight::InEpoch(epoch) => {
                let subject = job.names.subject(&ranks, "is", "are");
                ("other_epoch", format!("{subject} in epoch {epoch}, unlike the member that was asked."))
            }
        };
        Conclusion { kind, ranks, text }
    };
    alike.into_iter().map(conclude).collect()
}

fn plight(job: &JobState, rank: Rank, epoch: Option<u64>) -> Option<Plight> {
    match job.seat(rank)? {
        Seat::Joining => Some(Plight::Joining),
        Seat::PutOut => Some(Plight::PutOut),
        Seat::Left => Some(Plight::Left),
        Seat::Member { at, .. } if Some(at.epoch) != epoch => Some(Plight::InEpoch(at.epoch)),
        Seat::Member { has_voted, lacks, .. } => {
            // A side may yet win a tie, which only a wait after its vote rules out.
            let is_advance = |work| matches!(work, Work::Collective { signature, .. } if signature.collective == Collective::Advance);
            let is_moving = job.pending(rank).any(|(pending, is_stuck)| is_advance(pending.work) && !is_stuck);
            let lacks = lacks.as_ref().filter(|_| *has_voted && !is_moving)?;
            Some(Plight::NoMajority { without: (0..job.size()).filter(|rank| lacks.contains(rank)).collect() })
        }
    }
}

fn no_majority(job: &JobState, ranks: &[Rank], without: &[Rank]) -> String {
    let missing = if without.is_empty() { "some that have exited".into() } else { job.names.some(without) };
    format!(
        "{} on a side that has no majority of the {} members without {missing}, which may still run beyond a partition.\n  \
         It goes on when they answer, are started again under their names, or are given to `declare_exited`.",
        job.names.subject(ranks, "waits", "wait"),
        job.size(),
    )
}
