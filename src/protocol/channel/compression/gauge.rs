//! Finds out whether a link is faster with compression, by trying both ways.
//!
//! While it measures, the sender follows its payloads with probes, which the receiver answers as they come. A batch of
//! payloads has taken from when it began, or the one before it was answered, until its own answer. So time in which the
//! link had nothing to do does not count, and time spent compressing does.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// A rate is taken over this many bytes or this long, whichever comes first: more than a shaper's usual burst.
const WINDOW_BYTES: usize = 2 << 20;
const WINDOW_TIME: Duration = Duration::from_millis(20);
/// A conclusion needs this many windows, since one can fall into a rank's pause.
const WINDOWS: u8 = 2;
/// Bytes a second that one core cannot beat by compressing text.
const FAST: f64 = 600e6;
/// How much faster compression must be. The time to decompress the last payload is not measured.
const MARGIN: f64 = 1.25;
/// The least and the most time before the question is asked again. It doubles while the answer stays the same.
/// Asking costs some 50 ms of the slower way.
const COMPRESSING: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(8)];
const RESTING: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];
/// A message's small fragments share a probe up to this size.
const BATCH: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// Sends plain bytes, and times them.
    Timing { windows: u8, best: f64 },
    /// Compresses, and times that. Only the time of windows is taken off what is `left`.
    Compressing { to_beat: f64, defeats: u8, left: Duration },
    /// Sends plain bytes, and no probes.
    Resting { until: Instant },
}

impl Default for Phase {
    fn default() -> Self {
        Self::Timing { windows: 0, best: 0.0 }
    }
}

struct Batch {
    began: Instant,
    bytes: usize,
    epoch: u32,
}

#[derive(Default)]
pub struct Gauge {
    phase: Phase,
    /// Counts the phases, so that what was sent in one does not count in the next.
    epoch: u32,
    unprobed: Option<Batch>,
    probed: VecDeque<Batch>,
    last_reply: Option<Instant>,
    window: (usize, Duration),
    next_compressing: Duration,
    next_resting: Duration,
}

impl Gauge {
    pub fn new() -> Self {
        Self { next_compressing: COMPRESSING[0], next_resting: RESTING[0], ..Self::default() }
    }

    pub fn is_compressing(&self) -> bool {
        matches!(self.phase, Phase::Compressing { .. })
    }

    pub fn is_measuring(&mut self, now: Instant) -> bool {
        match self.phase {
            Phase::Resting { until } if now < until => return false,
            Phase::Resting { .. } => self.enter(Phase::default()),
            _ => {}
        }
        true
    }

    fn enter(&mut self, phase: Phase) {
        (self.phase, self.epoch, self.window) = (phase, self.epoch.wrapping_add(1), Default::default());
        self.unprobed = None;
    }

    /// Counts a payload of so many plain `bytes`, on which work `began` then. Says whether a probe is to follow it.
    pub fn sent(&mut self, bytes: usize, began: Instant, ends_message: bool) -> bool {
        if !self.is_measuring(began) {
            return false;
        }
        self.unprobed.get_or_insert(Batch { began, bytes: 0, epoch: self.epoch }).bytes += bytes;
        let Some(batch) = self.unprobed.take_if(|batch| ends_message || batch.bytes >= BATCH) else { return false };
        self.probed.push_back(batch);
        true
    }

    /// `None` if no probe was out.
    pub fn answered(&mut self, now: Instant) -> Option<()> {
        let Batch { began, bytes, epoch } = self.probed.pop_front()?;
        let began = self.last_reply.replace(now).map_or(began, |reply| reply.max(began));
        if epoch == self.epoch {
            self.window = (self.window.0 + bytes, self.window.1 + now.saturating_duration_since(began));
        }
        if self.window.0 >= WINDOW_BYTES || self.window.1 >= WINDOW_TIME {
            let (bytes, time) = std::mem::take(&mut self.window);
            self.judge(bytes as f64 / time.as_secs_f64(), time, now);
        }
        Some(())
    }

    fn judge(&mut self, rate: f64, time: Duration, now: Instant) {
        match &mut self.phase {
            Phase::Timing { .. } if rate > FAST => self.rest(now),
            Phase::Timing { windows, best } => {
                (*windows, *best) = (*windows + 1, best.max(rate));
                if *windows == WINDOWS {
                    let to_beat = MARGIN * *best;
                    self.enter(Phase::Compressing { to_beat, defeats: 0, left: self.next_compressing });
                }
            }
            Phase::Compressing { to_beat, defeats, left } => {
                (*defeats, *left) = (if rate < *to_beat { *defeats + 1 } else { 0 }, left.saturating_sub(time));
                if *defeats == WINDOWS {
                    self.rest(now);
                } else if left.is_zero() && *defeats == 0 {
                    (self.next_compressing, self.next_resting) =
                        ((2 * self.next_compressing).min(COMPRESSING[1]), RESTING[0]);
                    self.enter(Phase::default());
                }
            }
            Phase::Resting { .. } => {}
        }
    }

    fn rest(&mut self, now: Instant) {
        self.enter(Phase::Resting { until: now + self.next_resting });
        (self.next_compressing, self.next_resting) = (COMPRESSING[0], (2 * self.next_resting).min(RESTING[1]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE: usize = 128 << 10;
    const GIGABIT: f64 = 119e6;

    /// A sender that compresses 400 MB/s, on a clock of its own.
    struct Model {
        gauge: Gauge,
        now: Instant,
    }

    impl Model {
        fn new() -> Self {
            Self { gauge: Gauge::new(), now: Instant::now() }
        }

        /// Sends 2 GiB through a link that holds 4 MiB, with a pause after each piece. Returns the share compressed.
        fn run(&mut self, link_rate: f64, shrinks_to: f64, pause: Duration) -> f64 {
            const PIECES: usize = 16 << 10;
            let seconds = |rate: f64| Duration::from_secs_f64(PIECE as f64 / rate);
            let (mut echoes, mut link_is_free, mut packed) = (VecDeque::new(), self.now, 0);
            for _ in 0..PIECES {
                while let Some(echo) = echoes.pop_front_if(|echo| *echo <= self.now) {
                    self.gauge.answered(echo).unwrap();
                }
                let (began, packs) = (self.now, self.gauge.is_compressing());
                packed += usize::from(packs);
                self.now += if packs { seconds(400e6) } else { Duration::ZERO };
                link_is_free = link_is_free.max(self.now) + seconds(link_rate / if packs { shrinks_to } else { 1.0 });
                echoes.extend(self.gauge.sent(PIECE, began, true).then_some(link_is_free));
                self.now = self.now.max(link_is_free - 32 * seconds(link_rate)) + pause;
            }
            self.now = self.now.max(link_is_free);
            echoes.into_iter().for_each(|echo| self.gauge.answered(echo).unwrap());
            packed as f64 / PIECES as f64
        }
    }

    #[test]
    fn text_on_a_slow_link_is_compressed_even_when_it_comes_seldom() {
        assert!(Model::new().run(GIGABIT, 0.2, Duration::ZERO) > 0.97);
        assert!(Model::new().run(GIGABIT, 0.2, Duration::from_secs(10)) > 0.97);
    }

    #[test]
    fn a_fast_link_is_not_taken_for_a_slow_one_while_it_idles() {
        assert_eq!(Model::new().run(10.0 * GIGABIT, 0.2, Duration::ZERO), 0.0);
        assert_eq!(Model::new().run(10.0 * GIGABIT, 0.2, Duration::from_millis(50)), 0.0);
    }

    #[test]
    fn compression_that_does_not_win_is_only_tried() {
        assert!(Model::new().run(4.0 * GIGABIT, 0.2, Duration::ZERO) < 0.02);
        assert!(Model::new().run(GIGABIT, 0.87, Duration::ZERO) < 0.06);
    }

    #[test]
    fn the_answer_follows_the_link() {
        let mut model = Model::new();
        for (link_rate, is_slow) in [(GIGABIT, true), (20.0 * GIGABIT, false), (GIGABIT, true)] {
            model.run(link_rate, 0.2, Duration::ZERO);
            model.run(link_rate, 0.2, Duration::ZERO);
            assert_eq!(model.run(link_rate, 0.2, Duration::ZERO) > 0.5, is_slow, "at {link_rate}");
        }
    }

    #[test]
    fn an_echo_needs_a_probe() {
        assert_eq!(Gauge::new().answered(Instant::now()), None);
    }
}
