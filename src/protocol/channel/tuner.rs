//! Whether a peer's long messages come quicker with the kernel's copy or [without](super::Path::avoids_kernel_copy):
//! by a push in shared memory, or by a zero-copy send over TCP.
//!
//! That depends on the processor, the size of pages, which cores share a cache, and how lately the data was written.
//! Either can take several times as long as the other, so a receiver times both now and then and keeps the quicker.

use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::trial::{SHORTEST_REST, Trial};

/// A sample ends after this many bytes, even if the peer never pauses.
const LONGEST_SAMPLE: usize = 64 << 20;

/// Transfers that are alike enough to be compared.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Kind {
    pub is_exchange: bool,
    pub has_mapped_destination: bool,
    /// As their offers say.
    pub huge_pages: bool,
    pub zero_copy: bool,
    pub magnitude: u8,
}

/// A length, to within a factor of four.
pub fn magnitude(len: usize) -> u8 {
    (len.max(1).ilog2() / 2) as u8
}

impl Kind {
    /// Its way `true` is that without the kernel's copy.
    fn first_trial(self) -> Trial {
        // From huge pages the kernel's copy has seldom lost to a push, and a trial of such lengths is dear.
        Trial::after(if self.huge_pages { 4 * SHORTEST_REST } else { 0 }, self.zero_copy)
    }
}

/// A stretch in which transfers from the peer are under way. They slow each other, so they are timed together.
struct Sample {
    /// That of its first transfer.
    kind: Kind,
    began: Instant,
    transfers: usize,
    bytes: usize,
}

#[derive(Default)]
pub struct PathTuner {
    by_kind: FxHashMap<Kind, Trial>,
    sample: Option<Sample>,
}

impl PathTuner {
    /// Begins to time a transfer, and says whether it is to be pushed.
    pub fn begin(&mut self, kind: Kind, now: Instant) -> bool {
        let sample = self.sample.get_or_insert(Sample { kind, began: now, transfers: 0, bytes: 0 });
        sample.transfers += 1;
        self.by_kind.entry(sample.kind).or_insert(sample.kind.first_trial()).way()
    }

    /// A transfer of `len` bytes that was being timed has ended.
    pub fn end(&mut self, len: usize, now: Instant) {
        let Some(sample) = &mut self.sample else { return };
        (sample.transfers, sample.bytes) = (sample.transfers - 1, sample.bytes + len);
        if sample.transfers == 0 || sample.bytes >= LONGEST_SAMPLE {
            let pace = (now - sample.began).as_secs_f32() / sample.bytes as f32;
            // Neither caches nor interrupts matter at that length. But in an exchange the peer follows a transfer late.
            let conclusive = len >= LONGEST_SAMPLE && !sample.kind.is_exchange;
            self.by_kind.entry(sample.kind).and_modify(|trial| trial.record(pace, conclusive));
            (sample.began, sample.bytes) = (now, 0);
            self.sample.take_if(|sample| sample.transfers == 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::trial::{LONGEST_REST, SAMPLES_PER_WAY};

    const LEN: usize = 1 << 20;

    /// How many of `count` transfers are pushed, if `micros` gives the time of each by its number and its way.
    fn pushed(tuner: &mut PathTuner, len: usize, count: usize, micros: impl Fn(usize, bool) -> u64) -> usize {
        let now = Instant::now();
        let transfer = |&number: &usize| {
            let pushes = tuner.begin(Kind { magnitude: magnitude(len), ..Kind::default() }, now);
            tuner.end(len, now + Duration::from_micros(micros(number, pushes)));
            pushes
        };
        (0..count).filter(transfer).count()
    }

    fn taking(direct: u64, pushed: u64) -> impl Fn(usize, bool) -> u64 {
        move |_, pushes| if pushes { pushed } else { direct }
    }

    #[test]
    fn the_slower_way_is_only_tried_ever_more_seldom() {
        let of_1000 = |(direct, push)| pushed(&mut PathTuner::default(), LEN, 1000, taking(direct, push));
        // Eight trials, after rests of 0, 8, 16, 32, 64, 128, 256 and 256 samples.
        assert_eq!([(100, 150), (100, 90), (600, 140)].map(of_1000), [24, 976, 976]);
    }

    #[test]
    fn a_trial_takes_only_one_of_the_longest_transfers() {
        assert_eq!(pushed(&mut PathTuner::default(), LONGEST_SAMPLE, 12, taking(100, 150)), 1);
    }

    #[test]
    fn a_change_is_noticed_within_one_rest_and_spoilt_samples_are_not_taken_for_one() {
        let tuner = &mut PathTuner::default();
        pushed(tuner, LEN, 1000, taking(100, 50));
        pushed(tuner, LEN, usize::from(LONGEST_REST + 4 * SAMPLES_PER_WAY), taking(100, 150));
        let mostly_interrupted = |number, pushes| if number % 3 > 0 { 9000 } else { taking(100, 150)(number, pushes) };
        assert!(pushed(tuner, LEN, 1000, mostly_interrupted) <= 24);
    }

    #[test]
    fn each_size_has_a_verdict_of_its_own() {
        let tuner = &mut PathTuner::default();
        pushed(tuner, LEN, 6, taking(100, 50));
        pushed(tuner, 16 * LEN, 6, taking(1000, 2000));
        assert_eq!([LEN, 16 * LEN].map(|len| pushed(tuner, len, 8, taking(1, 1))), [8, 0]);
    }

    #[test]
    fn a_peer_that_never_pauses_is_judged_too() {
        let (mut tuner, kind, mut now) =
            (PathTuner::default(), Kind { magnitude: magnitude(LEN), ..Kind::default() }, Instant::now());
        let mut pushes = tuner.begin(kind, now);
        let overlapping = |_: &usize| {
            now += Duration::from_micros(if pushes { 50 } else { 100 });
            pushes = tuner.begin(kind, now);
            tuner.end(LEN, now);
            pushes
        };
        let per_sample = LONGEST_SAMPLE / LEN;
        assert_eq!((0..14 * per_sample).filter(overlapping).count(), 11 * per_sample);
    }
}
