//! Turns signals into events of the poll loop.

use std::{io, os::unix::net::UnixStream};

use rustix::{
    event::{PollFd, PollFlags},
    process::{Pid, Signal},
};
use signal_hook::iterator::{backend::SignalDelivery, exfiltrator::WithOrigin};

use crate::sys::host;

/// The signals that ask a program to end.
pub const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
const OTHERS: [Signal; 5] = [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::CONT, Signal::CHILD];

pub struct Signals(SignalDelivery<UnixStream, WithOrigin>);

#[derive(Default)]
pub struct Caught {
    pub for_ranks: Vec<Signal>,
    /// `Some` if a child changed state. The kernel merges these signals, so it lists the earliest children, not all.
    pub children: Option<Vec<Pid>>,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        // A handler would undo `nohup`, for the ranks as well.
        let nohup = host::ignores(Signal::HUP);
        let signals = ENDING.into_iter().chain(OTHERS).filter(|&signal| !(nohup && signal == Signal::HUP));
        let (reader, writer) = UnixStream::pair()?;
        SignalDelivery::with_pipe(reader, writer, WithOrigin::default(), signals.map(Signal::as_raw)).map(Self)
    }

    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(self.0.get_read(), PollFlags::IN)
    }

    pub fn take(&mut self) -> Caught {
        let mut caught = Caught::default();
        for origin in self.0.pending() {
            if origin.signal == libc::SIGCHLD {
                caught.children.get_or_insert_default().extend(origin.process.and_then(|it| Pid::from_raw(it.pid)));
            } else {
                caught.for_ranks.extend(Signal::from_named_raw(origin.signal));
            }
        }
        // Which came first is lost, and a job that runs by mistake is better than one that sleeps for ever.
        if caught.for_ranks.contains(&Signal::CONT) {
            caught.for_ranks.retain(|&signal| signal != Signal::TSTP);
        }
        caught
    }
}
