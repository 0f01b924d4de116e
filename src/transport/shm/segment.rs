//! The shared memory that one end of a link makes: the ring that it writes, and the words that it hands out as a
//! receiver.
//!
//! The words, and the ring's stamps and counters, are only ever touched as atomics.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    ptr::NonNull,
    slice,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering, fence},
    },
};

use super::ring::Memory;
use crate::{
    memory::{CACHE_LINE, Mapping},
    sys::host,
    sys::memory::{commit, sealed_memfd},
    transport::{CLAIM_SLOTS, corrupt},
};

/// How many messages a rank can be reading in one peer's memory. Further ones are copied.
const LEASES: usize = 1024;

/// The words end the segment: claims, leases, and a cache line for those that hardly ever change.
const WORDS_LEN: usize = (CLAIM_SLOTS + LEASES) * size_of::<u64>() + CACHE_LINE;

/// The length of a segment's spill area.
#[derive(Clone, Copy)]
pub enum Lap {
    Short,
    /// Longer than a second-level cache. A line has left the consumer's by the time that it is written again, which is
    /// up to three times as quick as taking it from there. Its window is longer too.
    Long,
}

impl Lap {
    pub const fn window(self) -> usize {
        match self {
            Self::Short => 256 << 10,
            // Each fragment costs about a microsecond beyond its two copies: a sixth of their time at 64 KiB.
            Self::Long => 1 << 20,
        }
    }

    fn segment_len(self) -> usize {
        let spill_len = match self {
            Self::Short => self.window(),
            Self::Long => 2 << 20,
        };
        Segment::SPILL_AT + spill_len + WORDS_LEN
    }
}

#[derive(Clone)]
pub struct Segment {
    /// Of the mapping. Knowing both spares every access a look at it.
    start: NonNull<u8>,
    len: usize,
    window: usize,
    _mapping: Arc<Mapping>,
}

// SAFETY: the pointer is the mapping's, which is both.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    pub fn create(lap: Lap) -> io::Result<(Self, OwnedFd)> {
        let file = sealed_memfd("allhands link", lap.segment_len())?;
        if host::may_refuse_pages() {
            commit(&file, 0..lap.segment_len())?;
        }
        Ok((Self::map(&file)?, file))
    }

    pub fn map(file: impl AsFd) -> io::Result<Self> {
        let mapping = Mapping::new(file)?;
        let lap = [Lap::Short, Lap::Long].into_iter().find(|lap| lap.segment_len() == mapping.len());
        let window = lap.ok_or_else(|| corrupt("its ring has the wrong size"))?.window();
        Ok(Self { start: mapping.start(), len: mapping.len(), window, _mapping: Arc::new(mapping) })
    }

    pub fn claims(&self) -> &[AtomicU64; CLAIM_SLOTS] {
        self.words(self.len - WORDS_LEN)
    }

    /// Each holds the id of the transfer that it leases, or zero.
    pub fn leases(&self) -> &[AtomicU64; LEASES] {
        self.words(self.len - CACHE_LINE - LEASES * size_of::<u64>())
    }

    /// For how long the segment's maker may touch its peer's memory. See [`Bond`](super::bond::Bond).
    pub fn hold(&self) -> &AtomicU64 {
        &self.words::<2>(self.len - CACHE_LINE)[0]
    }

    /// Zero for as long as the peer may write to the windows of the segment's maker.
    pub fn gate(&self) -> &AtomicU64 {
        &self.words::<2>(self.len - CACHE_LINE)[1]
    }

    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "offsets are computed from checked lengths");
        // SAFETY: the offset is within the mapping.
        unsafe { self.start.as_ptr().add(offset) }
    }

    fn words<const N: usize>(&self, offset: usize) -> &[AtomicU64; N] {
        assert!(offset.is_multiple_of(size_of::<u64>()));
        // SAFETY: the words are mapped while `self` lives, aligned, and never touched except as atomics.
        unsafe { &*self.pointer(offset, N * size_of::<u64>()).cast() }
    }
}

impl Memory for Segment {
    // Enough that a sender seldom waits.
    const SLOTS: usize = 256;

    fn spill_len(&self) -> usize {
        self.len - Self::SPILL_AT - WORDS_LEN
    }

    fn window(&self) -> usize {
        self.window
    }

    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.words::<1>(offset)[0].load(order)
    }

    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.words::<1>(offset)[0].store(value, order);
    }

    fn swap(&self, offset: usize, value: u64) -> u64 {
        self.words::<1>(offset)[0].swap(value, Ordering::Relaxed)
    }

    fn full_fence() {
        fence(Ordering::SeqCst);
    }

    #[cfg(target_arch = "x86_64")]
    fn prefetch(&self, offset: usize, for_writing: bool) {
        let line = self.start.as_ptr().wrapping_add(offset);
        // SAFETY: a prefetch changes nothing and never faults. The intrinsic for writing would need a build flag.
        unsafe {
            if for_writing {
                std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            } else {
                std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            }
        }
    }

    unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: mapped while `self` lives, and the caller's alone.
        unsafe { slice::from_raw_parts(self.pointer(offset, len), len) }
    }

    unsafe fn bytes_mut(&self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: mapped, and the caller's alone.
        unsafe { slice::from_raw_parts_mut(self.pointer(offset, len), len) }
    }
}
