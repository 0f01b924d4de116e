//! The time that ranks get to end by themselves, once a signal has asked them to.

use std::time::{Duration, Instant};

use rustix::process::Signal;

/// As Kubernetes and Slurm give.
pub const DEFAULT: Duration = Duration::from_secs(30);
/// `timeout` signals its child and then its own process group, so the launcher gets one request twice.
const SAME_REQUEST: Duration = Duration::from_millis(200);

/// What a signal that asks the job to end amounts to.
pub enum Request {
    /// It is passed on, and starts the period unless `TERM` has.
    Ask,
    /// A copy of the `TERM` just before it.
    Duplicate,
    /// A second Ctrl-C, which is the way out of a job that ignores the first.
    Stop,
    /// `INT` or `TERM` after `TERM`.
    Kill,
}

/// `TERM` is an order, and the job is killed when its period ends. A job may take any other signal and go on.
pub struct Grace {
    pub length: Duration,
    /// The signal that last started the period, and when.
    began: Option<(Signal, Instant)>,
    is_running: bool,
}

impl Grace {
    pub fn new(length: Duration) -> Self {
        Self { length, began: None, is_running: false }
    }

    pub fn request(&mut self, signal: Signal, now: Instant) -> Request {
        match (self.began, signal) {
            (Some((Signal::TERM, then)), Signal::TERM) if now - then < SAME_REQUEST => Request::Duplicate,
            (Some((Signal::TERM, _)), Signal::TERM | Signal::INT) => Request::Kill,
            (Some((Signal::TERM, _)), _) => Request::Ask,
            (Some((Signal::INT, _)), Signal::INT) => Request::Stop,
            _ => {
                (self.began, self.is_running) = (Some((signal, now)), true);
                Request::Ask
            }
        }
    }

    /// The signal that has asked the launcher to end, if one has.
    pub fn signal(&self) -> Option<Signal> {
        self.began.map(|(signal, _)| signal)
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    pub fn follows_term(&self) -> bool {
        self.signal() == Some(Signal::TERM)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.began.filter(|_| self.is_running)?.1.checked_add(self.length)
    }

    /// True once, when the period is over.
    pub fn expires(&mut self, now: Instant) -> bool {
        let is_due = self.deadline().is_some_and(|deadline| deadline <= now);
        self.is_running &= !is_due;
        is_due
    }
}
