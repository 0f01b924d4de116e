//! The pool of memory that ranks on one host map from each other.
//!
//! A range of the pool is free, or belongs to one [`Block`]. A block that a peer may still read waits in `lent` until
//! its leases end, and then in `cooling` until it is quick to write again. Once the [`Arena`] is dropped nothing is
//! allocated again, and such a block is left as it is.

use std::{
    collections::VecDeque,
    mem,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering, fence},
    },
    time::{Duration, Instant},
};

use super::{
    Mapping, Region, Span, View,
    cooling::{self, Cooling},
    free_list::FreeList,
    mapping::file_size_limit,
    sealed_memfd,
    span::{Leases, all_released},
};
use crate::sync::lock;

/// A cache line: the alignment of everything allocated here.
const ALIGN: usize = 64;
/// Anything smaller comes from the heap: it would waste most of a page, and it travels by copy anyway.
const SMALLEST_BLOCK: usize = 4096;
/// How many lent blocks one allocation looks at, so that its cost does not grow with their number.
const SWEPT_PER_ALLOCATION: usize = 16;
/// How many calls of `tidy` without an allocation count as idle.
const IDLE_TICKS: u32 = 3;

/// The host's memory and swap, in bytes.
pub fn host_memory() -> usize {
    let host = rustix::system::sysinfo();
    (host.totalram as usize + host.totalswap as usize) * host.mem_unit as usize
}

/// Allocates from shared memory while there is room, and from the heap after that.
pub struct Arena {
    shared: Option<(Arc<Pool>, OwnedFd)>,
    /// More than this could be mapped, but filling it would end in an OOM kill.
    largest_allocation: usize,
}

pub(super) struct Pool {
    mapping: Mapping,
    page: usize,
    space: Mutex<Space>,
    /// `None` once the arena is dropped.
    lent: Mutex<Option<VecDeque<(Region, Leases)>>>,
}

#[derive(Default)]
struct Space {
    free: FreeList,
    cooling: Cooling,
    /// No page above this has been handed out.
    high_water: usize,
    /// The bytes of all blocks.
    used: usize,
    quiet_ticks: u32,
    freed_since_trim: bool,
    closed: bool,
}

impl Space {
    fn end_cooling(&mut self) {
        while let Some(range) = self.cooling.take_oldest() {
            self.free.put(range);
        }
    }
}

impl Arena {
    /// An arena of at most `capacity` bytes. Where the host allows none, everything comes from the heap.
    pub fn new(capacity: usize) -> Self {
        let page = rustix::param::page_size();
        let capacity = capacity.min(file_size_limit()) / page * page;
        let share = || {
            let file = sealed_memfd("allhands arena", capacity)?;
            let mut space = Space::default();
            space.free.put(0..capacity);
            let lent = Mutex::new(Some(VecDeque::new()));
            let pool = Pool { mapping: Mapping::new(&file)?, page, space: Mutex::new(space), lent };
            std::io::Result::Ok((Arc::new(pool), file))
        };
        let shared = (capacity > 0).then(share).transpose().unwrap_or_else(|error| {
            tracing::warn!(%error, "no shared arena: large messages on this host will be copied");
            None
        });
        Self { shared, largest_allocation: host_memory() }
    }

    /// The file that peers map.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.shared.as_ref().map(|(_, file)| file.as_fd())
    }

    /// How many bytes are in use, and how many there are.
    pub fn usage(&self) -> (usize, usize) {
        self.shared.as_ref().map_or((0, 0), |(pool, _)| (lock(&pool.space).used, pool.mapping.len()))
    }

    /// Where `address` lies in that file, if it does.
    pub fn offset_of(&self, address: usize) -> Option<usize> {
        let mapping = &self.shared.as_ref()?.0.mapping;
        address.checked_sub(mapping.start().addr().get()).filter(|&offset| offset < mapping.len())
    }

    /// Initialised bytes of unspecified value that peers can map, if there is room.
    pub fn allocate_shared(&self, len: usize) -> Option<Region> {
        let (pool, _) = self.shared.as_ref().filter(|_| (SMALLEST_BLOCK..=self.largest_allocation).contains(&len))?;
        pool.sweep(SWEPT_PER_ALLOCATION);
        let block = pool.take(len).or_else(|| {
            pool.sweep(usize::MAX);
            lock(&pool.space).end_cooling();
            pool.take(len)
        })?;
        Some(Region::from_block(block, len))
    }

    /// Initialised bytes of unspecified value, or `None` if the host cannot hold that many.
    pub fn allocate(&self, len: usize, align: usize) -> Option<Region> {
        if len > self.largest_allocation {
            return None;
        }
        let shared = if align <= SMALLEST_BLOCK { self.allocate_shared(len) } else { None };
        shared.or_else(|| Region::zeroed(len, align.max(ALIGN)))
    }

    /// A copy of `bytes`, in shared memory where that pays. `None` if the host cannot hold it.
    pub fn copy_of(&self, bytes: &View) -> Option<Span> {
        let mut region = match (self.allocate_shared(bytes.len()), bytes.as_bytes()) {
            (Some(region), _) => region,
            (None, Some(bytes)) => return Some(Span::copy_of(bytes)),
            // A layout that repeats its elements can be far longer than its buffer.
            (None, None) => self.allocate(bytes.len(), 1)?,
        };
        region.copy_from(bytes);
        Some(region.into())
    }

    /// Zeros, which peers can map if there is room, however few they are.
    pub fn allocate_segment(&self, len: usize, align: usize) -> Option<Region> {
        let shared = (len > 0 && align <= SMALLEST_BLOCK).then(|| self.allocate_shared(len.max(SMALLEST_BLOCK)));
        let Some(mut region) = shared.flatten() else {
            return Region::zeroed(Some(len).filter(|&len| len <= self.largest_allocation)?, align.max(ALIGN));
        };
        region.truncate(len);
        region.fill(0);
        Some(region)
    }

    /// Lets go of all lent memory that its borrowers have released.
    pub fn sweep(&self) {
        self.shared.iter().for_each(|(pool, _)| pool.sweep(usize::MAX));
    }

    /// To be called about once a second: gives free pages back to the host once the arena has been idle a while.
    pub fn tidy(&self) {
        let Some((pool, _)) = &self.shared else { return };
        pool.sweep(usize::MAX);
        let mut space = lock(&pool.space);
        space.quiet_ticks = space.quiet_ticks.saturating_add(1);
        let idle = space.quiet_ticks >= IDLE_TICKS;
        drop(space);
        if idle {
            pool.trim();
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        let Some((pool, _)) = self.shared.take() else { return };
        let lent = lock(&pool.lent).take();
        for (region, leases) in lent.into_iter().flatten() {
            pool.keep_for_borrowers(region, leases);
        }
        // Data that outlives the job keeps the file alive, here or in a peer. It should keep no more than itself.
        lock(&pool.space).closed = true;
        pool.trim();
    }
}

impl Pool {
    fn take(self: &Arc<Self>, len: usize) -> Option<Block> {
        let mut space = lock(&self.space);
        let range = space.free.take(len.checked_next_multiple_of(self.page)?)?;
        space.high_water = space.high_water.max(range.end);
        space.quiet_ticks = 0;
        space.used += range.len();
        Some(Block { pool: self.clone(), range, abandoned: false.into(), offered: false.into() })
    }

    /// Holds `region` until `leases` have ended.
    pub(super) fn keep_for_borrowers(&self, region: Region, mut leases: Leases) {
        if let Some(lent) = &mut *lock(&self.lent) {
            return lent.push_back((region, leases));
        }
        if let Some(block) = region.block().filter(|_| !all_released(&mut leases)) {
            // Relaxed: the block's `Arc` orders this before its drop.
            block.abandoned.store(true, Ordering::Relaxed);
        }
    }

    /// Frees those of the `limit` longest unchecked lent blocks that their borrowers have released.
    fn sweep(&self, limit: usize) {
        let Some(lent) = &mut *lock(&self.lent) else { return };
        for _ in 0..lent.len().min(limit) {
            if let Some((region, mut leases)) = lent.pop_front()
                && !all_released(&mut leases)
            {
                lent.push_back((region, leases));
            }
        }
    }

    fn trim(&self) {
        let mut space = lock(&self.space);
        if !mem::take(&mut space.freed_since_trim) {
            return;
        }
        space.end_cooling();
        let high_water = space.high_water;
        let unused = space.free.take_below(high_water);
        // Discarding gibibytes takes a while, and allocations should not wait for it.
        drop(space);
        for range in unused {
            // SAFETY: the range was free, and is out of the free list.
            unsafe { self.discard(&range) };
            lock(&self.space).free.put(range);
        }
    }

    /// # Safety
    /// Nobody, in any process, is using the [`cooling::SAMPLE`] bytes at `offset`.
    unsafe fn time_write(&self, offset: usize) -> Duration {
        let start = self.mapping.at(offset, cooling::SAMPLE).expect("ranges come from the pool");
        let began = Instant::now();
        // SAFETY: the bytes are mapped, and nobody is looking.
        unsafe { start.write_bytes(0, cooling::SAMPLE) };
        // Waits for the stores to reach the cache.
        fence(Ordering::SeqCst);
        began.elapsed()
    }

    /// Through libc, where libfabric watches for pages that a network card must no longer use.
    ///
    /// # Safety
    /// Nobody, in any process, is using `range`.
    unsafe fn discard(&self, range: &Range<usize>) {
        let start = self.mapping.at(range.start, range.len()).expect("ranges come from the pool");
        // SAFETY: the pages read as zeros from now on, and nobody is looking. A failure only leaves them resident.
        unsafe { libc::madvise(start.as_ptr().cast(), range.len(), libc::MADV_REMOVE) };
    }
}

/// Whole pages of a pool, returned to it on drop.
pub(super) struct Block {
    pool: Arc<Pool>,
    range: Range<usize>,
    /// A peer may read it for as long as it likes.
    abandoned: AtomicBool,
    offered: AtomicBool,
}

impl Block {
    pub fn start(&self) -> NonNull<u8> {
        self.pool.mapping.at(self.range.start, self.len()).expect("blocks come from the pool")
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// A neighbour is about to read it.
    pub fn note_offer(&self) {
        // Relaxed: the block's `Arc` orders this before its drop.
        self.offered.store(true, Ordering::Relaxed);
    }

    pub fn pool(&self) -> Arc<Pool> {
        self.pool.clone()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if *self.abandoned.get_mut() {
            return;
        }
        let mut space = lock(&self.pool.space);
        space.used -= self.len();
        if space.closed {
            drop(space);
            // SAFETY: this was the last handle, and a block with a live lease is kept or abandoned.
            unsafe { self.pool.discard(&self.range) };
            return;
        }
        space.freed_since_trim = true;
        // A larger block pushes its own beginning out of the cache.
        if *self.offered.get_mut() && self.len() < cooling::FAR {
            // SAFETY: this was the last handle, and every lease on it has ended.
            space.cooling.add(self.range.clone(), || unsafe { self.pool.time_write(self.range.end - cooling::SAMPLE) });
            while let Some(cooled) = space.cooling.take_cooled() {
                space.free.put(cooled);
            }
        } else {
            space.free.put(self.range.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Access, Lease};

    const MIB: usize = 1 << 20;

    impl Lease for Arc<AtomicBool> {
        fn is_released(&self) -> bool {
            self.load(Ordering::Acquire)
        }
    }

    fn filled(arena: &Arena, byte: u8, len: usize) -> Span {
        arena.copy_of(&vec![byte; len][..].into()).unwrap()
    }

    /// A mebibyte of sevens under a lease, and the flag that releases it.
    fn lent(arena: &Arena) -> (Span, Arc<AtomicBool>) {
        let (span, released) = (filled(arena, 7, MIB), Arc::new(AtomicBool::new(false)));
        span.lend(Box::new(released.clone()));
        (span, released)
    }

    fn resident(file: impl AsFd) -> usize {
        rustix::fs::fstat(file).unwrap().st_blocks as usize * 512
    }

    #[test]
    fn a_full_arena_falls_back_to_the_heap() {
        let arena = Arena::new(MIB);
        let (first, second) = (arena.allocate(MIB, 1).unwrap(), arena.allocate(MIB, 1).unwrap());
        assert_eq!(arena.offset_of(first.address()), Some(0));
        assert_eq!(arena.offset_of(second.address()), None);
        assert_eq!(second.address() % ALIGN, 0);
    }

    #[test]
    fn lent_memory_is_neither_reused_nor_thawed_until_it_is_released() {
        let arena = Arena::new(MIB);
        let (span, released) = lent(&arena);
        drop(span.thaw().unwrap_err());
        assert!(arena.allocate_shared(MIB).is_none());
        released.store(true, Ordering::Release);
        assert!(arena.allocate_shared(MIB).is_some());
    }

    #[test]
    fn memory_that_a_neighbour_has_read_is_reused_last_and_within_bounds() {
        for (capacity, most_blocks) in [(4 * cooling::FAR, cooling::FAR / MIB + 1), (3 * MIB, 3)] {
            let arena = Arena::new(capacity);
            let offer = |_| {
                let span = Span::from(arena.allocate_shared(MIB).unwrap());
                assert_eq!(span.offer_in_place(), Access::Read);
                span.address()
            };
            let addresses: Vec<_> = (0..100).map(offer).collect();
            assert_ne!(addresses[0], addresses[1]);
            assert!(std::collections::BTreeSet::from_iter(addresses).len() <= most_blocks);
        }
    }

    #[test]
    fn an_idle_arena_gives_back_all_but_what_is_in_use_or_lent() {
        let arena = Arena::new(8 * MIB);
        let (kept, unused) = (filled(&arena, 1, MIB), filled(&arena, 2, 4 * MIB));
        drop((lent(&arena), unused));
        assert_eq!(resident(arena.file().unwrap()), 6 * MIB);
        (0..IDLE_TICKS).for_each(|_| arena.tidy());
        assert_eq!(resident(arena.file().unwrap()), 2 * MIB);
        assert_eq!(*kept, vec![1; MIB]);
    }

    #[test]
    fn lent_memory_outlives_the_arena_whichever_is_dropped_first() {
        let arena = Arena::new(8 * MIB);
        let file = arena.file().unwrap().try_clone_to_owned().unwrap();
        let (before, after, unlent) = (lent(&arena), lent(&arena), filled(&arena, 1, MIB));
        drop((before, arena, after, unlent));
        assert_eq!(resident(&file), 2 * MIB);
    }
}
