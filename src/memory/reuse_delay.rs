//! When to reuse memory that a neighbour has read.
//!
//! Where two cores share a cache, such memory is the quickest to write again. Where they do not, a write must first
//! take each line back from the other core, which is slower than writing to memory that no cache holds. The topology
//! that a virtual machine reports says nothing of which it is, and it changes as the machine is moved. So it is
//! measured.

use std::{collections::VecDeque, ops::Range, time::Duration};

use super::free_list::FreeList;

/// A range is reused after this many bytes of others: when it has left the reader's own cache, or also the cache that
/// the reader shares with other cores.
const NEAR: usize = 1 << 20;
pub const FAR: usize = 16 << 20;

/// How much of a range is written to time it, and every how many ranges.
pub const SAMPLE: usize = 8 << 10;
const SAMPLED_ONE_IN: u32 = 16;
/// What a sample takes at 10 GB/s, the speed of one core writing to uncached memory.
const SLOWER_THAN_MEMORY: Duration = Duration::from_nanos(800);
/// Samples in a row that it takes to change the choice, since an interrupt spoils one now and then.
const SAMPLES_TO_SWITCH: u8 = 2;

/// Ranges that are unused but not yet free, oldest first.
#[derive(Default)]
pub(super) struct ReuseDelay {
    ranges: VecDeque<Range<usize>>,
    bytes: usize,
    added: u32,
    readers_are_far: bool,
    contrary_samples: u8,
}

impl ReuseDelay {
    /// Holds `range` back, and frees those that enough others wait behind. Now and then it calls `sample`, which is to
    /// time a write to the range.
    pub fn add(&mut self, range: Range<usize>, free: &mut FreeList, sample: impl FnOnce() -> Duration) {
        self.added = self.added.wrapping_add(1);
        if self.added.is_multiple_of(SAMPLED_ONE_IN) && range.len() >= SAMPLE {
            let is_far = sample() > SLOWER_THAN_MEMORY;
            self.contrary_samples = if is_far == self.readers_are_far { 0 } else { self.contrary_samples + 1 };
            if self.contrary_samples == SAMPLES_TO_SWITCH {
                (self.readers_are_far, self.contrary_samples) = (is_far, 0);
            }
        }
        self.bytes += range.len();
        self.ranges.push_back(range);
        self.release_beyond(if self.readers_are_far { FAR } else { NEAR }, free);
    }

    /// Frees the oldest ranges, until no more than `held` bytes wait.
    pub fn release_beyond(&mut self, held: usize, free: &mut FreeList) {
        while let Some(range) = self.ranges.pop_front_if(|_| self.bytes > held) {
            self.bytes -= range.len();
            free.put(range);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds `samples` samples' worth of ranges, and returns the bytes that are held back afterwards.
    fn held_after(delay: &mut ReuseDelay, samples: u32, nanoseconds: u64) -> usize {
        for _ in 0..samples * SAMPLED_ONE_IN {
            delay.add(0..NEAR, &mut FreeList::default(), || Duration::from_nanos(nanoseconds));
        }
        delay.bytes
    }

    #[test]
    fn ranges_wait_longer_while_writing_to_them_is_slow_and_one_stray_sample_changes_nothing() {
        let delay = &mut ReuseDelay::default();
        for (samples, nanoseconds, held) in
            [(3, 200, NEAR), (1, 9000, NEAR), (1, 200, NEAR), (3, 1500, FAR), (1, 200, FAR), (1, 200, NEAR)]
        {
            assert_eq!(held_after(delay, samples, nanoseconds), held);
        }
    }
}
