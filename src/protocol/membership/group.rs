//! Some of the job's ranks, under numbers of their own.
//!
//! The protocol and the wire number ranks as the job does. A communicator translates what goes in and what comes out.

use rustc_hash::FxHashMap;

use crate::{Error, Rank, wire::GroupId};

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
    /// The inverse of `members`. The whole job needs none.
    places: FxHashMap<Rank, Rank>,
}

impl Group {
    pub fn whole_job(rank: Rank, size: usize) -> Self {
        Self { id: WHOLE_JOB, members: (0..size).collect(), rank, founders: Vec::new(), places: FxHashMap::default() }
    }

    pub fn new(id: GroupId, members: Vec<Rank>, rank: Rank) -> Self {
        Self { id, places: members.iter().copied().zip(0..).collect(), members, rank, founders: Vec::new() }
    }

    /// A subgroup, whose id is the one that its first member brought.
    pub fn founded(founders: Vec<GroupId>, members: Vec<Rank>, rank: Rank) -> Self {
        Self { founders: founders.clone(), ..Self::new(founders[0], members, rank) }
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
        self.members.iter().copied().filter(|&member| member != self.members[self.rank])
    }

    /// The error with the ranks at fault numbered as in this group.
    #[cold]
    pub fn renumber(&self, error: &Error) -> Error {
        let mut pairs: Vec<_> = error.ranks().iter().filter_map(|&rank| Some((self.place_of(rank)?, rank))).collect();
        pairs.sort_unstable();
        let (places, _): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        let message = match pairs[..] {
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
