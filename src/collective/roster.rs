//! The members of a communicator, and which of them share a host.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{CutOvers, Ring};
use crate::{Rank, protocol::Group};

/// All that the choice of an algorithm depends on, beside the call itself. Every member comes to the same choice.
pub struct Roster {
    pub group: Arc<Group>,
    pub cut_overs: CutOvers,
    pub(super) by_host: Option<Tiers>,
    /// Runs of consecutive ranks on one host, for operators whose operands must stay in order.
    pub(super) by_run: Option<Tiers>,
    /// All members are linked by their memory.
    pub(super) in_memory: bool,
    /// They are a few on one host, and take turns on its cores.
    pub(super) is_oversubscribed: bool,
}

/// Members in sets that each lie on one host. There are several sets, and fewer sets than members.
pub(super) struct Tiers {
    /// Ranks of the communicator. The sets are in the order of their first ranks.
    pub sets: Vec<Vec<Rank>>,
    /// This rank's set, as ranks of the job.
    pub locals: Vec<Rank>,
    /// The last rank of each set, which speaks for it, as ranks of the job.
    pub leaders: Vec<Rank>,
    pub own_set: usize,
}

impl Roster {
    pub fn new(group: Arc<Group>, cut_overs: CutOvers) -> Self {
        let (hosts, host_of) = (&group.world.hosts, |rank: Rank| group.world.host_of(group.members[rank]));
        let ranks: Vec<_> = (0..group.members.len()).collect();
        let (mut sets, mut set_of_host) = (Vec::<Vec<Rank>>::new(), FxHashMap::default());
        for &rank in &ranks {
            let set = *set_of_host.entry(host_of(rank)).or_insert(sets.len());
            sets.resize_with(sets.len().max(set + 1), Vec::new);
            sets[set].push(rank);
        }
        let runs = ranks.chunk_by(|&a, &b| host_of(a) == host_of(b)).map(Vec::from).collect();
        Self {
            in_memory: hosts.share_memory && sets.len() == 1,
            is_oversubscribed: hosts.are_oversubscribed
                && sets.len() == 1
                && (3..=cut_overs.linked_whole).contains(&ranks.len()),
            by_host: Tiers::new(sets, &group),
            by_run: Tiers::new(runs, &group),
            group,
            cut_overs,
        }
    }

    #[inline]
    pub fn ring(&self) -> Ring {
        Ring { rank: self.group.rank, size: self.group.members.len() }
    }
}

impl Tiers {
    fn new(sets: Vec<Vec<Rank>>, group: &Group) -> Option<Self> {
        if sets.len() == 1 || sets.len() == group.members.len() {
            return None;
        }
        let own_set = sets.iter().position(|set| set.contains(&group.rank))?;
        let in_job = |&rank: &Rank| group.members[rank];
        let locals = sets[own_set].iter().map(in_job).collect();
        let leaders = sets.iter().filter_map(|set| set.last()).map(in_job).collect();
        Some(Self { sets, locals, leaders, own_set })
    }
}
