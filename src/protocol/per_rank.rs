//! A table with an entry for each rank that this one has dealt with.

use crate::Rank;

/// A rank costs one pointer until it gets an entry.
#[derive(Default)]
pub struct PerRank<T> {
    entries: Vec<Option<Box<T>>>,
    /// Those that have one, so that a walk does not grow with the job.
    known: Vec<Rank>,
}

impl<T> PerRank<T> {
    pub fn new(size: usize) -> Self {
        Self { entries: (0..size).map(|_| None).collect(), known: Vec::new() }
    }

    pub fn get(&self, rank: Rank) -> Option<&T> {
        self.entries[rank].as_deref()
    }

    pub fn get_or_insert_with(&mut self, rank: Rank, make: impl FnOnce() -> T) -> &mut T {
        #[cold]
        fn insert<T>(known: &mut Vec<Rank>, rank: Rank, make: impl FnOnce() -> T) -> Box<T> {
            known.push(rank);
            Box::new(make())
        }
        match &mut self.entries[rank] {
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

    pub fn iter(&self) -> impl Iterator<Item = (Rank, &T)> {
        self.known.iter().filter_map(|&rank| Some((rank, self.get(rank)?)))
    }

    /// The ranks whose entries are `chosen`, as a list that borrows nothing.
    pub fn ranks_where(&self, chosen: impl Fn(&T) -> bool) -> Vec<Rank> {
        self.iter().filter(|(_, entry)| chosen(entry)).map(|(rank, _)| rank).collect()
    }
}
