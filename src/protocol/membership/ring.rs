//! The links by which ranks stay in touch however many depart.
//!
//! Round the ring of the job, or of the epoch, go the notices. Round the ring of a host, its survivors find the ranks
//! there that have died, of which they alone can have proof.

use std::time::Duration;

use super::{
    Group,
    member::{Members, Stage},
};
use crate::Rank;

/// How many ranks are dialled, at once and at most, in search of one that answers.
const SEARCH_STEP: usize = 64;
const MOST_DIALS: usize = 256;

pub struct Ring {
    /// The other ranks, in their order from this one on.
    others: Vec<Rank>,
    /// How many of those can send no more, before the first that can.
    passed: usize,
    /// That one, or the last one if none can, or this rank if it is alone.
    pub successor: Rank,
    /// The first tick at which it was being dialled, until this rank has searched beyond it.
    awaited_since: Option<Duration>,
    /// The other ranks on this host that may be there. The next round the ring is last.
    on_host: Vec<Rank>,
}

impl Ring {
    pub fn new(group: &Group) -> Self {
        let (own, world) = (group.own(), &group.world);
        let others = [&group.members[group.rank + 1..], &group.members[..group.rank]].concat();
        let on_host =
            others.iter().rev().copied().filter(|&other| world.host_of(other) == world.host_of(own)).collect();
        Self { successor: others.first().copied().unwrap_or(own), others, passed: 0, awaited_since: None, on_host }
    }

    /// Moves on to the next rank that can still send, if there is one.
    pub fn advance(&mut self, members: &Members) -> Option<Rank> {
        loop {
            self.successor = *self.others.get(self.passed)?;
            if !members.is_gone(self.successor) {
                return Some(self.successor);
            }
            (self.passed, self.awaited_since) = (self.passed + 1, Some(Duration::MAX));
        }
    }

    pub fn next_on_host(&mut self, members: &Members) -> Option<Rank> {
        while self.on_host.pop_if(|&mut rank| members.is_gone(rank)).is_some() {}
        self.on_host.last().copied()
    }

    /// Says, once, that a successor on another host has not answered for so long. If it is dead, its host only refuses,
    /// as a firewall would. Those who know better can be found only beyond it.
    pub fn is_stuck(&mut self, members: &Members, now: Duration, patience: Duration) -> bool {
        let is_awaited = members.link(self.successor) == Stage::Dialling && !self.on_host.contains(&self.successor);
        self.awaited_since = self.awaited_since.filter(|_| is_awaited).map(|since| since.min(now));
        self.awaited_since.take_if(|since| now - *since >= patience).is_some()
    }

    /// The next ranks from `rank` on that this one knows nothing of, as many as may be dialled now.
    pub fn unknown_beyond(&self, members: &Members, rank: Rank) -> Vec<Rank> {
        let Some(start) = self.others.iter().position(|&other| other == rank) else { return Vec::new() };
        let room = MOST_DIALS.saturating_sub(members.ranks_where(|member| member.link == Stage::Dialling).len());
        let onwards = self.others[start..].iter().chain(&self.others[..start]).copied();
        onwards.filter(|&other| members.link(other) == Stage::Absent).take(room.min(SEARCH_STEP)).collect()
    }
}
