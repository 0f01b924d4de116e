//! Decides which rank is to blame, and what the launcher exits with.

use std::{
    fmt,
    time::{Duration, Instant},
};

use crate::Rank;

/// Failures this close together count as one event: a crashing rank's connections close before its death is reported,
/// so the ranks that it takes down can be seen to fail first. It also lets them print their errors.
const SAME_EVENT: Duration = Duration::from_millis(250);

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(u8),
    Signal(i32),
}

impl Exit {
    /// The status that a shell would report.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal as u8,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => match signal_hook::low_level::signal_name(signal) {
                Some(name) => write!(f, "was killed by signal {signal} ({name})"),
                None => write!(f, "was killed by signal {signal}"),
            },
        }
    }
}

pub struct Verdict {
    pub keep_going: bool,
    /// The rank to blame so far, and until when another may take its place.
    suspect: Option<(Rank, Exit, Instant)>,
    status: Option<u8>,
}

impl Verdict {
    pub fn new(keep_going: bool) -> Self {
        Self { keep_going, suspect: None, status: None }
    }

    /// The first failure is to blame, unless it is an error status and a death by signal follows at once.
    pub fn record_failure(&mut self, rank: Rank, exit: Exit, now: Instant) {
        match (self.suspect, exit) {
            _ if self.status.is_some() => {}
            (None, _) => self.suspect = Some((rank, exit, now + SAME_EVENT)),
            (Some((_, Exit::Code(_), deadline)), Exit::Signal(_)) => self.suspect = Some((rank, exit, deadline)),
            (Some(_), _) => {}
        }
    }

    /// When to call [`blame`](Self::blame), if a rank has failed.
    pub fn deadline(&self) -> Option<Instant> {
        self.suspect.map(|(_, _, deadline)| deadline)
    }

    /// Settles on the suspect, once.
    pub fn blame(&mut self) -> Option<(Rank, Exit)> {
        let (rank, exit, _) = self.suspect.take()?;
        self.status = Some(exit.status());
        Some((rank, exit))
    }

    /// Ends the job for a reason of the launcher's own. No rank that fails later is blamed.
    pub fn abandon(&mut self, exit: Exit) {
        self.status.get_or_insert(exit.status());
    }

    pub fn status(&self) -> u8 {
        self.status.unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blame(failures: &[(Rank, Exit)]) -> Option<(Rank, Exit)> {
        let mut verdict = Verdict::new(false);
        failures.iter().for_each(|&(rank, exit)| verdict.record_failure(rank, exit, Instant::now()));
        verdict.blame()
    }

    #[test]
    fn the_first_death_by_signal_is_blamed_or_else_the_first_failure() {
        assert_eq!(blame(&[(2, Exit::Code(3)), (0, Exit::Code(1))]), Some((2, Exit::Code(3))));
        let crash = (2, Exit::Signal(libc::SIGSEGV));
        assert_eq!(blame(&[(0, Exit::Code(1)), crash, (1, Exit::Signal(libc::SIGABRT))]), Some(crash));
    }
}
