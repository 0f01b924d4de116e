//! Which ranks are started again, and when.

use std::time::{Duration, Instant};

use super::verdict::Exit;
use crate::Rank;

/// Too short to notice. It doubles with each short run in a row.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// A program that always fails then costs little, and one that has been mended is soon back.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A process that has lasted this long did not fail for the way it was started.
const LONG_RUN: Duration = Duration::from_secs(5);

/// Which processes a [`Launcher`](super::Launcher) starts again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Restart {
    /// None, as a job with fixed ranks needs.
    #[default]
    Never,
    /// Those that are killed, or exit with another status than 0. It suits work that finishes.
    OnFailure,
    /// All that exit. It suits a service.
    Always,
}

pub struct Restarts {
    policy: Restart,
    ranks: Vec<History>,
}

#[derive(Clone)]
struct History {
    started: Instant,
    next_pause: Duration,
    /// While it is down: when it is due, and how it ended.
    down: Option<(Instant, Exit)>,
}

impl Restarts {
    pub fn new(policy: Restart) -> Self {
        Self { policy, ranks: Vec::new() }
    }

    /// Ranks start for the first time in order.
    pub fn note_start(&mut self, rank: Rank, now: Instant) {
        match self.ranks.get_mut(rank) {
            Some(history) => history.started = now,
            None => self.ranks.push(History { started: now, next_pause: FIRST_PAUSE, down: None }),
        }
    }

    /// The pause after which it is due, if it is to start again.
    pub fn note_exit(&mut self, rank: Rank, exit: Exit, now: Instant) -> Option<Duration> {
        if self.policy == Restart::Never || self.policy == Restart::OnFailure && exit == Exit::Code(0) {
            return None;
        }
        let history = &mut self.ranks[rank];
        let pause = if now - history.started < LONG_RUN { history.next_pause } else { FIRST_PAUSE };
        (history.next_pause, history.down) = ((2 * pause).min(LONGEST_PAUSE), Some((now + pause, exit)));
        Some(pause)
    }

    /// When the next is due, if any is down.
    pub fn deadline(&self) -> Option<Instant> {
        self.ranks.iter().filter_map(|history| Some(history.down?.0)).min()
    }

    /// The ranks to start now, and how each had ended.
    pub fn take_due(&mut self, now: Instant) -> Vec<(Rank, Exit)> {
        self.take_down(|due| due <= now)
    }

    /// None starts from now on. Returns those that are down, and how each had ended.
    pub fn stop(&mut self) -> Vec<(Rank, Exit)> {
        self.policy = Restart::Never;
        self.take_down(|_| true)
    }

    fn take_down(&mut self, is_taken: impl Fn(Instant) -> bool) -> Vec<(Rank, Exit)> {
        let ranks = self.ranks.iter_mut().enumerate();
        ranks.filter_map(|(rank, history)| Some((rank, history.down.take_if(|(due, _)| is_taken(*due))?.1))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_a_limit_until_a_run_is_long() {
        let (mut restarts, mut now) = (Restarts::new(Restart::Always), Instant::now());
        let pauses = [0, 0, 0, 0, 0, 0, 0, 4, 5, 0].map(|seconds| {
            restarts.note_start(0, now);
            now += Duration::from_secs(seconds);
            let pause = restarts.note_exit(0, Exit::Code(1), now).unwrap();
            assert_eq!((restarts.take_due(now), restarts.deadline()), (vec![], Some(now + pause)));
            now += pause;
            assert_eq!((restarts.take_due(now), restarts.deadline()), (vec![(0, Exit::Code(1))], None));
            pause.as_millis()
        });
        assert_eq!(pauses, [100, 200, 400, 800, 1600, 3200, 5000, 5000, 100, 200]);
    }
}
