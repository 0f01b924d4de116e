//! Which ranks of a team share a host.

use rustc_hash::FxHashMap;

use crate::{
    Rank,
    collective::{CutOvers, Ring, Team},
    protocol::Group,
};

/// Ranks in several sets, each of which lies on one host and counts as one.
pub struct Tiers {
    /// Ranks of the team. The sets are in the order of their first ranks.
    sets: Vec<Vec<Rank>>,
    set_of: Vec<usize>,
    /// This rank's set, and the leader of each, as ranks of the job.
    locals: Vec<Rank>,
    leaders: Vec<Rank>,
}

impl Tiers {
    /// A set for each host of `members`, which are ranks of the job, this one among them. `None` if that is only one.
    pub fn by_host(group: &Group, members: &[Rank]) -> Option<Self> {
        let mut sets = FxHashMap::default();
        let set_of = members.iter().map(|&member| {
            let next = sets.len();
            *sets.entry(group.world.host_of(member)).or_insert(next)
        });
        Self::new(group, members, set_of.collect())
    }

    /// A set for each run of consecutive ranks on one host, for operands that must stay in order.
    pub fn by_run(group: &Group) -> Option<Self> {
        let runs = group.members.chunk_by(|&a, &b| group.world.host_of(a) == group.world.host_of(b));
        Self::new(group, &group.members, runs.enumerate().flat_map(|(set, run)| run.iter().map(move |_| set)).collect())
    }

    fn new(group: &Group, members: &[Rank], set_of: Vec<usize>) -> Option<Self> {
        let mut sets = vec![Vec::new(); set_of.iter().max().filter(|&&last| last > 0)? + 1];
        set_of.iter().enumerate().for_each(|(rank, &set)| sets[set].push(rank));
        let own = set_of[members.iter().position(|&member| member == group.own())?];
        let locals = sets[own].iter().map(|&rank| members[rank]).collect();
        let leaders = sets.iter().filter_map(|set| set.last()).map(|&rank| members[rank]).collect();
        Some(Self { sets, set_of, locals, leaders })
    }

    pub fn hosts(&self) -> usize {
        self.sets.len()
    }

    /// See [`Roster::relay_of`](crate::collective::Roster::relay_of).
    pub fn relay_of(&self, root: Rank, reader: Rank) -> Option<Rank> {
        let (home, host) = (self.set_of[root], self.set_of[reader]);
        let before = (host + self.hosts() - 1) % self.hosts();
        let leader = |host: usize| self.sets[host].last().copied();
        match leader(host) {
            _ if host == home || self.set_of.len() - self.sets[home].len() == 1 => None,
            own if own != Some(reader) => own,
            _ if before == home => Some(root),
            _ => leader(before),
        }
    }

    pub fn have_followers(&self) -> bool {
        self.sets.len() < self.set_of.len()
    }
}

/// A team that spans hosts. Ranks here are those of the team.
#[derive(Clone, Copy)]
pub struct Across<'a> {
    pub team: Team<'a>,
    /// This host's place among the others.
    pub hosts: Ring,
    tiers: &'a Tiers,
}

impl<'a> Across<'a> {
    pub fn new(team: Team<'a>, tiers: &'a Tiers) -> Self {
        Self { team, hosts: Ring { rank: tiers.set_of[team.rank()], size: tiers.hosts() }, tiers }
    }

    pub fn cut_overs(self) -> &'a CutOvers {
        self.team.cut_overs()
    }

    #[must_use]
    pub fn counted(self, is_counted: bool) -> Self {
        Self { team: self.team.counted(is_counted), ..self }
    }

    /// Whether a leader can afford a link to every other.
    pub fn are_all_linked(self) -> bool {
        self.hosts.size <= self.cut_overs().linked_hosts
    }

    /// To how many others a leader spreads its host's parts: all, or the next of a ring.
    pub fn readers(self) -> usize {
        if self.are_all_linked() { self.hosts.size - 1 } else { 1 }
    }

    pub fn has_followers(self) -> bool {
        self.tiers.have_followers()
    }

    pub fn host_of(self, rank: Rank) -> usize {
        self.tiers.set_of[rank]
    }

    pub fn ranks_of(self, host: usize) -> &'a [Rank] {
        &self.tiers.sets[host]
    }

    pub fn leader_of(self, host: usize) -> Rank {
        *self.ranks_of(host).last().expect("a host has a rank")
    }

    /// The ranks of this host, this one too.
    pub fn locals(self) -> &'a [Rank] {
        self.ranks_of(self.hosts.rank)
    }

    pub fn other_locals(self) -> Vec<Rank> {
        self.locals().iter().copied().filter(|&rank| rank != self.team.rank()).collect()
    }

    pub fn leader(self) -> Rank {
        self.leader_of(self.hosts.rank)
    }

    pub fn is_leader(self) -> bool {
        self.leader() == self.team.rank()
    }

    /// The ranks of this host as a team of their own, whose last is the leader.
    pub fn local_team(self) -> Team<'a> {
        self.team.call.on_this_host(&self.tiers.locals)
    }

    /// `None` on a follower.
    pub fn leaders(self) -> Option<Team<'a>> {
        self.team.call.team(&self.tiers.leaders)
    }

    /// Has both neighbours compare their calls with this one, and waits for neither. Without followers that is what the
    /// first steps of every algorithm do anyway.
    pub fn greet(self) {
        if self.has_followers() {
            self.team.send_copy(self.team.ring.ahead(1), &[]).leave();
            self.team.receive_exactly(self.team.ring.behind(1), 0).leave();
        }
    }
}
