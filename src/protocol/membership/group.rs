//! Some of the job's ranks, under numbers of their own.
//!
//! The protocol and the wire number ranks as the job does. A communicator translates what goes in and what comes out.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::World;
use crate::{
    Error, Rank,
    error::with_names,
    wire::{GroupId, cluster::EpochRecord},
};

pub const WHOLE_JOB: GroupId = 0;

#[derive(Debug)]
pub struct Group {
    pub id: GroupId,
    /// Each member's rank in the job.
    pub members: Vec<Rank>,
    /// This rank's place among them.
    pub rank: Rank,
    /// The id that each member brought to the `split` that made it.
    pub founders: Vec<GroupId>,
    pub world: Arc<World>,
    /// The inverse of `members`. The whole job needs none.
    places: FxHashMap<Rank, Rank>,
}

impl Group {
    pub fn whole_job(rank: Rank, world: World) -> Self {
        Self::whole(Vec::from_iter(0..world.hosts.of_rank.len()), rank, world)
    }

    /// Stands for the whole job in a cluster, where only requests use that.
    pub fn of_process(rank: Rank) -> Self {
        Self::whole(vec![rank], 0, World::of_process(rank))
    }

    fn whole(members: Vec<Rank>, rank: Rank, world: World) -> Self {
        let (founders, places) = Default::default();
        Self { id: WHOLE_JOB, members, rank, founders, world: Arc::new(world), places }
    }

    pub fn of_epoch(epoch: Arc<EpochRecord>, place: Rank) -> Self {
        let (id, members) = (epoch.group, epoch.members.iter().map(|member| member.rank).collect());
        Self::within(Arc::new(World::of_epoch(epoch)), id, members, place)
    }

    fn within(world: Arc<World>, id: GroupId, members: Vec<Rank>, rank: Rank) -> Self {
        Self { id, places: members.iter().copied().zip(0..).collect(), members, rank, founders: Vec::new(), world }
    }

    /// A group of some of this one's members.
    pub fn part(&self, id: GroupId, members: Vec<Rank>, rank: Rank) -> Self {
        Self::within(self.world.clone(), id, members, rank)
    }

    /// Likewise, with the id that its first member brought to a `split`.
    pub fn split(&self, founders: Vec<GroupId>, members: Vec<Rank>, rank: Rank) -> Self {
        Self { founders: founders.clone(), ..self.part(founders[0], members, rank) }
    }

    /// This rank, as the job knows it.
    #[inline]
    pub fn own(&self) -> Rank {
        self.members[self.rank]
    }

    /// Whether it is a job's, or an epoch's, group of all.
    pub fn is_root(&self) -> bool {
        self.is_whole_job() || self.world.epoch.as_ref().is_some_and(|epoch| epoch.group == self.id)
    }

    pub fn is_whole_job(&self) -> bool {
        self.id == WHOLE_JOB
    }

    /// The number here of a rank of the job.
    pub fn place_of(&self, member: Rank) -> Option<Rank> {
        if self.is_whole_job() { Some(member) } else { self.places.get(&member).copied() }
    }

    /// The members before and after this one round the ring, as ranks of the job.
    #[inline]
    pub fn neighbours(&self) -> [Rank; 2] {
        let before = self.members[..self.rank].last().or(self.members.last());
        [before, self.members.get(self.rank + 1).or(self.members.first())].map(|rank| *rank.expect("this is a member"))
    }

    /// The other members, as ranks of the job.
    pub fn others(&self) -> impl Iterator<Item = Rank> + Clone {
        self.members.iter().copied().filter(|&member| member != self.own())
    }

    /// The error with the ranks at fault numbered as in this group.
    #[cold]
    pub fn renumber(&self, error: &Error) -> Error {
        let mut pairs: Vec<_> = error.ranks().iter().filter_map(|&rank| Some((self.place_of(rank)?, rank))).collect();
        pairs.sort_unstable();
        let (places, _): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        let message = match pairs[..] {
            _ if self.world.epoch.is_some() => with_names(&error.to_string(), |rank| self.world.name_of(rank)),
            [] => error.to_string(),
            [(place, rank)] => format!("{error} (rank {rank} of the job is rank {place} of this communicator)"),
            _ => {
                let places = crate::error::Ranks(&places);
                format!("{error} (these are ranks of the job; in this communicator, {places})")
            }
        };
        Error::blaming(error.kind(), places, message)
    }
}
