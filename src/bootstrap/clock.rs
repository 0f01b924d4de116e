//! Deadlines that cannot overflow, and pauses between tries.

use std::time::Duration;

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

/// Pauses that double in length.
pub struct Backoff(Duration);

impl Backoff {
    pub fn new() -> Self {
        Self(FIRST_PAUSE)
    }

    pub async fn pause(&mut self) {
        sleep(self.0).await;
        self.0 = LONGEST_PAUSE.min(self.0 * 2);
    }
}
