//! The links by which ranks stay in touch however many depart.
//!
//! Round the job's ring go the notices. Round the ring of a host, its survivors find the ranks there that have died,
//! of which they alone can have proof.

use std::time::Duration;

use super::member::{Member, Stage};
use crate::{Rank, protocol::per_rank::PerRank};

/// How many ranks are dialled, at once and at most, in search of one that answers.
const SEARCH_STEP: usize = 64;
const MOST_DIALS: usize = 256;

#[derive(Default)]
pub struct Ring {
    rank: Rank,
    size: usize,
    /// The next rank that can still send, if there is one.
    pub successor: Rank,
    /// The first tick at which it was being dialled, until this rank has searched beyond it.
    awaited_since: Option<Duration>,
    /// The other ranks on this host that may be there. The next round the ring is last.
    on_host: Vec<Rank>,
}

fn is_gone(members: &PerRank<Member>, rank: Rank) -> bool {
    members.get(rank).is_some_and(Member::is_gone)
}

impl Ring {
    pub fn new(rank: Rank, hosts: &[usize]) -> Self {
        let size = hosts.len();
        let on_host = (rank + 1..size).chain(0..rank).rev().filter(|&other| hosts[other] == hosts[rank]).collect();
        Self { rank, size, successor: (rank + 1) % size, awaited_since: None, on_host }
    }

    /// Moves on to the next rank that can still send. There must be one.
    pub fn advance(&mut self, members: &PerRank<Member>) -> Rank {
        while self.successor == self.rank || is_gone(members, self.successor) {
            (self.successor, self.awaited_since) = ((self.successor + 1) % self.size, Some(Duration::MAX));
        }
        self.successor
    }

    pub fn next_on_host(&mut self, members: &PerRank<Member>) -> Option<Rank> {
        while self.on_host.pop_if(|&mut rank| is_gone(members, rank)).is_some() {}
        self.on_host.last().copied()
    }

    /// Says, once, that a successor on another host has not answered for so long. If it is dead, its host only refuses,
    /// as a firewall would. Those who know better can be found only beyond it.
    pub fn is_stuck(&mut self, members: &PerRank<Member>, now: Duration, patience: Duration) -> bool {
        let is_dialled = members.get(self.successor).is_some_and(|member| member.link == Stage::Dialling);
        let is_awaited = is_dialled && !self.on_host.contains(&self.successor);
        self.awaited_since = self.awaited_since.filter(|_| is_awaited).map(|since| since.min(now));
        self.awaited_since.take_if(|since| now - *since >= patience).is_some()
    }

    /// The next ranks from `rank` on that this one knows nothing of, as many as may be dialled now.
    pub fn unknown_beyond(&self, members: &PerRank<Member>, rank: Rank) -> Vec<Rank> {
        let room = MOST_DIALS.saturating_sub(members.ranks_where(|member| member.link == Stage::Dialling).len());
        let is_unknown =
            |&other: &Rank| other != self.rank && members.get(other).is_none_or(|member| member.link == Stage::Absent);
        (rank..self.size).chain(0..rank).filter(is_unknown).take(room.min(SEARCH_STEP)).collect()
    }
}
