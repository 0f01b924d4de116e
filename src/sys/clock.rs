//! The clock by which silence is measured.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Unlike an `Instant`, this goes on while the host sleeps.
pub fn since_boot() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}
