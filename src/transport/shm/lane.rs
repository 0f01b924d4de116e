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
    memory::{Mapping, sealed_memfd},
    transport::{CLAIM_SLOTS, corrupt},
};

/// How many messages a rank can be reading in one peer's memory. Further ones are copied.
const LEASES: usize = 1024;

const CLAIMS_AT: usize = Lane::LEN;
const LEASES_AT: usize = CLAIMS_AT + CLAIM_SLOTS * size_of::<u64>();
const FILE_LEN: usize = LEASES_AT + LEASES * size_of::<u64>();

#[derive(Clone)]
pub struct Lane {
    /// Of the mapping, which is `FILE_LEN` long. Knowing both spares every access a look at it.
    start: NonNull<u8>,
    _mapping: Arc<Mapping>,
}

// SAFETY: the pointer is the mapping's, which is both.
unsafe impl Send for Lane {}
// SAFETY: as above.
unsafe impl Sync for Lane {}

impl Lane {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = sealed_memfd("allhands link", FILE_LEN)?;
        Ok((Self::map(&file)?, file))
    }

    pub fn map(file: impl AsFd) -> io::Result<Self> {
        let mapping = Mapping::new(file)?;
        if mapping.len() == FILE_LEN {
            Ok(Self { start: mapping.start(), _mapping: Arc::new(mapping) })
        } else {
            Err(corrupt("its ring has the wrong size"))
        }
    }

    pub fn claims(&self) -> &[AtomicU64; CLAIM_SLOTS] {
        self.words(CLAIMS_AT)
    }

    /// Each holds the id of the transfer that it leases, or zero.
    pub fn leases(&self) -> &[AtomicU64; LEASES] {
        self.words(LEASES_AT)
    }

    #[inline]
    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= FILE_LEN && len <= FILE_LEN - offset, "offsets are computed from checked lengths");
        // SAFETY: the offset is within the mapping.
        unsafe { self.start.as_ptr().add(offset) }
    }

    #[inline]
    fn words<const N: usize>(&self, offset: usize) -> &[AtomicU64; N] {
        assert!(offset.is_multiple_of(size_of::<u64>()));
        // SAFETY: the words are mapped while `self` lives, aligned, and never touched except as atomics.
        unsafe { &*self.pointer(offset, N * size_of::<u64>()).cast() }
    }
}

impl Memory for Lane {
    // Enough that a sender seldom waits, while both rings of a link stay within a core's second-level cache.
    const SLOTS: usize = 256;
    const SPILL: usize = 256 << 10;

    #[inline]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.words::<1>(offset)[0].load(order)
    }

    #[inline]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.words::<1>(offset)[0].store(value, order);
    }

    #[inline]
    fn swap(&self, offset: usize, value: u64) -> u64 {
        self.words::<1>(offset)[0].swap(value, Ordering::Relaxed)
    }

    #[inline]
    fn full_fence() {
        fence(Ordering::SeqCst);
    }

    #[cfg(target_arch = "x86_64")]
    #[inline]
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

    #[inline]
    unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: mapped while `self` lives, and the caller's alone.
        unsafe { slice::from_raw_parts(self.pointer(offset, len), len) }
    }

    #[inline]
    unsafe fn bytes_mut(&self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: mapped, and the caller's alone.
        unsafe { slice::from_raw_parts_mut(self.pointer(offset, len), len) }
    }
}
