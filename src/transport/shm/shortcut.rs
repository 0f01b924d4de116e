//! When a heap message of medium length should go through the ring at once, instead of by cross-memory attach.
//!
//! Between cores that share a cache, two copies through the ring can take a third of the time of one by the kernel.
//! Elsewhere they can take several times as long. A virtual machine moves between these cases, so it is measured.

use std::time::Duration;

/// A quarter of the ring. Nothing overlaps the two copies, so anything longer gains little.
const LONGEST: usize = 64 << 10;
/// Nearly twice the speed of cross-memory attach, which copies once where the ring copies twice.
const SLOWEST_BYTES_PER_NS: usize = 14;
/// An interrupt or a page fault spoils one sample now and then.
const SLOW_IN_A_ROW: u8 = 2;
/// Messages that go the other way before the ring is tried again. A try finds it cold and costs several messages' time,
/// so each that fails doubles the rest.
const SHORTEST_REST: u16 = 64;
const LONGEST_REST: u16 = 2048;

#[derive(Default)]
pub struct Shortcut {
    slow: u8,
    resting: u16,
    last_rest: u16,
}

impl Shortcut {
    /// Whether the next message takes it.
    pub fn is_open(&mut self, len: usize) -> bool {
        if len > LONGEST {
            return false;
        }
        self.resting = self.resting.saturating_sub(1);
        self.resting == 0
    }

    /// Notes how long `len` bytes took to write.
    pub fn record(&mut self, len: usize, time: Duration) {
        let is_slow = time > Duration::from_nanos((len / SLOWEST_BYTES_PER_NS) as u64);
        if !is_slow {
            *self = Self::default();
            return;
        }
        self.slow += 1;
        if self.slow == SLOW_IN_A_ROW {
            let rest = (2 * self.last_rest).clamp(SHORTEST_REST, LONGEST_REST);
            *self = Self { slow: 0, resting: rest, last_rest: rest };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a thousand messages take the shortcut, if those that do take these times in turn.
    fn taken(microseconds: &[u64]) -> usize {
        let (mut shortcut, mut times) = (Shortcut::default(), microseconds.iter().cycle());
        let take = |_: &u32| {
            let is_open = shortcut.is_open(LONGEST);
            if is_open {
                shortcut.record(LONGEST, Duration::from_micros(*times.next().unwrap()));
            }
            is_open
        };
        (0..1000).filter(take).count()
    }

    #[test]
    fn it_is_taken_while_it_is_quick_and_only_tried_now_and_then_while_it_is_not() {
        assert_eq!([taken(&[2]), taken(&[2, 500]), taken(&[5]), taken(&[20])], [1000, 1000, 10, 10]);
        assert!(!Shortcut::default().is_open(LONGEST + 1));
    }
}
