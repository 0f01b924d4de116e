//! Tables with an entry for each rank that this one has dealt with.

use rustc_hash::FxHashMap;

use crate::Rank;

/// A job's ranks index it. A cluster draws its ranks at random, and those are hashed.
#[derive(Default)]
pub struct RankMap<T> {
    indexed: Vec<T>,
    hashed: FxHashMap<Rank, T>,
}

impl<T: Default> RankMap<T> {
    pub fn new(size: usize) -> Self {
        Self { indexed: (0..size).map(|_| T::default()).collect(), hashed: FxHashMap::default() }
    }

    #[inline]
    pub fn get(&self, rank: Rank) -> Option<&T> {
        self.indexed.get(rank).or_else(|| self.hashed.get(&rank))
    }

    #[inline]
    pub fn get_mut(&mut self, rank: Rank) -> Option<&mut T> {
        self.indexed.get_mut(rank).or_else(|| self.hashed.get_mut(&rank))
    }

    #[inline]
    pub fn at(&mut self, rank: Rank) -> &mut T {
        #[inline(never)]
        fn hashed<T: Default>(map: &mut FxHashMap<Rank, T>, rank: Rank) -> &mut T {
            map.entry(rank).or_default()
        }
        self.indexed.get_mut(rank).unwrap_or_else(|| hashed(&mut self.hashed, rank))
    }

    pub fn remove(&mut self, rank: Rank) -> T {
        self.indexed.get_mut(rank).map_or_else(|| self.hashed.remove(&rank).unwrap_or_default(), std::mem::take)
    }
}

/// A rank of a job costs one pointer until it gets an entry.
#[derive(Default)]
pub struct PerRank<T> {
    entries: RankMap<Option<Box<T>>>,
    /// Those that have one, so that a walk does not grow with the job.
    known: Vec<Rank>,
}

impl<T> PerRank<T> {
    pub fn new(size: usize) -> Self {
        Self { entries: RankMap::new(size), known: Vec::new() }
    }

    #[inline]
    pub fn get(&self, rank: Rank) -> Option<&T> {
        self.entries.get(rank)?.as_deref()
    }

    #[inline]
    pub fn get_or_insert_with(&mut self, rank: Rank, make: impl FnOnce() -> T) -> &mut T {
        #[cold]
        fn insert<T>(known: &mut Vec<Rank>, rank: Rank, make: impl FnOnce() -> T) -> Box<T> {
            known.push(rank);
            Box::new(make())
        }
        match self.entries.at(rank) {
            Some(entry) => entry,
            vacant => vacant.insert(insert(&mut self.known, rank, make)),
        }
    }

    pub fn at(&mut self, rank: Rank) -> &mut T
    where
        T: Default,
    {
        self.get_or_insert_with(rank, T::default)
    }

    pub fn remove(&mut self, rank: Rank) -> Option<Box<T>> {
        self.entries.remove(rank).inspect(|_| self.known.retain(|&known| known != rank))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Rank, &T)> {
        self.known.iter().filter_map(|&rank| Some((rank, self.get(rank)?)))
    }

    /// The ranks whose entries are `chosen`, as a list that borrows nothing.
    pub fn ranks_where(&self, chosen: impl Fn(&T) -> bool) -> Vec<Rank> {
        self.iter().filter(|(_, entry)| chosen(entry)).map(|(rank, _)| rank).collect()
    }
}
