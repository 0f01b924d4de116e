//! Deadlines that cannot overflow, and pauses between tries.

use std::{convert::Infallible, time::Duration};

use tokio::time::{Instant, sleep};

/// Thirty years: never in practice, yet far from the end of the clock.
pub const NEVER: Duration = Duration::from_secs(30 * 365 * 24 * 3600);
/// About the time between the starts of two processes of one launcher.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
/// Adds little to a slow start, and holds a thousand waiting ranks to 4,000 calls a second.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(NEVER)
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
        self.0 = (self.0 * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        sleep(self.0).await;
    }
}
