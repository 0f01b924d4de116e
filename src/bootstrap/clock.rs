//! Deadlines that neither overflow nor pass while the process is suspended, and pauses between tries.

use std::{cell::Cell, convert::Infallible, time::Duration};

use tokio::time::{Instant, sleep};

/// Thirty years: never in practice, yet far from the end of the clock.
pub const NEVER: Duration = Duration::from_secs(30 * 365 * 24 * 3600);
/// About the time between the starts of two processes of one launcher.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
/// Adds little to a slow start, and holds a thousand waiting ranks to 4,000 calls a second.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How often a wait reads its [`Stopwatch`]. A suspension uses up two of these, which is little beside a join timeout.
const BETWEEN_READINGS: Duration = Duration::from_millis(100);

/// The time for which this process has run. It is read often, so a long gap between two readings is a suspension.
pub struct Stopwatch {
    read_at: Cell<Instant>,
    elapsed: Cell<Duration>,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { read_at: Cell::new(Instant::now()), elapsed: Cell::default() }
    }

    pub fn elapsed(&self) -> Duration {
        let now = Instant::now();
        let gap = now - self.read_at.replace(now);
        self.elapsed.update(|elapsed| elapsed + gap.min(2 * BETWEEN_READINGS));
        self.elapsed.get()
    }

    /// When it will show `time`.
    pub fn at(&self, time: Duration) -> Deadline<'_> {
        Deadline { stopwatch: self, time }
    }

    pub fn after(&self, time: Duration) -> Deadline<'_> {
        self.at(self.elapsed() + time.min(NEVER))
    }
}

#[derive(Clone, Copy)]
pub struct Deadline<'a> {
    stopwatch: &'a Stopwatch,
    time: Duration,
}

impl Deadline<'_> {
    pub fn time_left(self) -> Duration {
        self.time.saturating_sub(self.stopwatch.elapsed())
    }

    pub fn has_passed(self) -> bool {
        self.time_left().is_zero()
    }

    pub async fn passed(self) {
        while !self.has_passed() {
            sleep(self.time_left().min(BETWEEN_READINGS)).await;
        }
    }
}

/// Sleeps for `time` of this process's running. A suspension, however long, uses up only one slice of that.
pub async fn sleep_awake(time: Duration) {
    const SLICES: u32 = 20;
    for _ in 0..SLICES {
        sleep(time.min(NEVER) / SLICES).await;
    }
}

/// The output of `work`, or `None` if `expiry` comes first.
pub async fn before<T>(expiry: impl Future<Output = ()>, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        output = work => Some(output),
        () = expiry => None,
    }
}

pub async fn every(period: Duration, work: impl Fn()) -> Infallible {
    loop {
        sleep(period).await;
        work();
    }
}

/// Pauses that double in length.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    pub async fn pause(&mut self) {
        self.pause_at_most(LONGEST_PAUSE).await;
    }

    pub async fn pause_at_most(&mut self, longest: Duration) {
        self.0 = (self.0 * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        sleep(self.0.min(longest)).await;
    }
}
