//! How a long payload is written to a ring.
//!
//! The consumer's cache holds the ring's lines from their last use. Between cores that share a cache they come back
//! quickly. Between others that is five times as slow as writing past the caches, and a virtual machine moves between
//! the two cases. So it is measured.

use std::time::{Duration, Instant};

use crate::memory::{View, copy_past_caches};

/// A shorter payload is not worth a look at the clock.
pub const LONG: usize = 8 << 10;
/// Below this speed, the consumer is far.
const SLOWEST_BYTES_PER_NS: usize = 4;
/// An interrupt or a page fault spoils one sample now and then.
const SLOW_IN_A_ROW: u8 = 2;
/// While it is far, this much of every so many payloads tests whether it still is.
const SAMPLE: usize = 4 << 10;
const SAMPLED_ONE_IN: u8 = 32;

#[derive(Default)]
pub struct RingWriter {
    slow: u8,
    unsampled: u8,
}

impl RingWriter {
    pub fn is_far(&self) -> bool {
        self.slow == SLOW_IN_A_ROW
    }

    /// The two are equally long, and at least [`LONG`].
    pub fn write(&mut self, payload: &View, place: &mut [u8]) {
        let streamed = place.len() - self.next_cached(place.len());
        let (front, back) = place.split_at_mut(streamed);
        match payload.as_bytes() {
            Some(bytes) => copy_past_caches(&bytes[..streamed], front),
            None => pack_past_caches(payload, front),
        }
        if !back.is_empty() {
            let began = Instant::now();
            payload.slice(streamed..payload.len()).pack_into(back);
            self.record(back.len(), began.elapsed());
        }
    }

    /// How much of the next payload goes through the cache.
    fn next_cached(&mut self, len: usize) -> usize {
        if !self.is_far() {
            return len;
        }
        self.unsampled = (self.unsampled + 1) % SAMPLED_ONE_IN;
        if self.unsampled == 0 { SAMPLE } else { 0 }
    }

    fn record(&mut self, len: usize, time: Duration) {
        let is_slow = time > Duration::from_nanos((len / SLOWEST_BYTES_PER_NS) as u64);
        self.slow = if is_slow { SLOW_IN_A_ROW.min(self.slow + 1) } else { 0 };
    }
}

/// Fills `place` from the front of a scattered payload.
#[inline(never)]
fn pack_past_caches(payload: &View, place: &mut [u8]) {
    let mut bounce = [0; LONG];
    for (index, piece) in place.chunks_mut(LONG).enumerate() {
        let bounce = &mut bounce[..piece.len()];
        payload.slice(index * LONG..index * LONG + piece.len()).pack_into(bounce);
        copy_past_caches(bounce, piece);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Layout, Payload};

    #[test]
    fn only_samples_go_through_the_cache_while_that_is_slow() {
        let mut writer = RingWriter::default();
        let mut cached_of_64 = |microseconds| -> usize {
            let write = |_| {
                let cached = writer.next_cached(LONG);
                (cached > 0).then(|| writer.record(cached, Duration::from_micros(microseconds)));
                cached
            };
            (0..64).map(write).sum()
        };
        assert_eq!([0, 9, 9, 0].map(&mut cached_of_64), [64 * LONG, 2 * LONG + SAMPLE, 2 * SAMPLE, SAMPLE + 62 * LONG]);
    }

    #[test]
    fn each_way_of_writing_gives_the_same_bytes() {
        fn view<P: Payload>(payload: &P) -> View<'_> {
            P::view(payload).unwrap()
        }
        let bytes = Vec::from_iter((0..5 * LONG).map(|index| (index % 251) as u8));
        let strided = Layout::vector(1, LONG / 2 + 3, 5, 7).unwrap().over(&bytes[..]);
        for payload in [View::from(&bytes[3..]), view(&strided)] {
            for (slow, unsampled) in [(0, 0), (SLOW_IN_A_ROW, 0), (SLOW_IN_A_ROW, SAMPLED_ONE_IN - 1)] {
                let mut place = vec![0; payload.len()];
                RingWriter { slow, unsampled }.write(&payload, &mut place);
                assert!(place == payload.to_vec());
            }
        }
    }
}
