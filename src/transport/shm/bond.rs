//! How a rank learns that a neighbour is past touching its memory.
//!
//! A neighbour that lets go says so in a word of its segment. One that dies says nothing, but its socket closes. A rank
//! that has shut down holds no socket, though it may still read what it has borrowed. So it first says that the end of
//! its stream means nothing, and from then on its death shows only in that its PID is gone.

use std::{
    net::Shutdown,
    os::unix::net::UnixStream,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use rustix::{
    event::{PollFd, PollFlags, Timespec},
    io::Errno,
    process::{Pid, test_kill_process},
};
use tokio::sync::OwnedSemaphorePermit;

use super::segment::Segment;
use crate::{memory::Close, sync::lock};

/// The values of a [hold word](Segment::hold), which only ever rises.
const UNTIL_STREAM_ENDS: u64 = 0;
const PAST_STREAM_END: u64 = 1;
const LET_GO: u64 = 2;

/// What a link and the leases granted over it have in common. It outlives the link while any lease does.
pub struct Bond {
    pub ours: Segment,
    pub theirs: Segment,
    /// `None` once this rank has shut down.
    socket: Mutex<Option<Arc<UnixStream>>>,
    /// `None` if the peer is outside this PID namespace.
    pid: Option<Pid>,
    /// The peer's stream has ended, and with it the peer's hold. Or else its process is gone.
    ended: AtomicBool,
    /// The link is gone, and nobody watches the socket.
    unwatched: AtomicBool,
    /// Passes to a later link once `ours` is unmapped.
    _long_lap: Option<OwnedSemaphorePermit>,
}

impl Bond {
    pub fn new(
        ours: Segment,
        theirs: Segment,
        socket: Arc<UnixStream>,
        pid: Option<Pid>,
        long_lap: Option<OwnedSemaphorePermit>,
    ) -> Self {
        let (socket, (ended, unwatched)) = (Mutex::new(Some(socket)), Default::default());
        Self { ours, theirs, socket, pid, ended, unwatched, _long_lap: long_lap }
    }

    /// Whether the peer is known to be past touching this rank's memory. It makes no system call.
    pub fn has_ended(&self) -> bool {
        // Acquire "ended", and "hold".
        self.ended.load(Ordering::Acquire) || self.theirs.hold().load(Ordering::Acquire) == LET_GO
    }

    pub fn stream_ended(&self) {
        // Acquire "hold".
        if self.theirs.hold().load(Ordering::Acquire) == UNTIL_STREAM_ENDS {
            // Release "ended".
            self.ended.store(true, Ordering::Release);
        }
    }

    pub fn link_closed(&self) {
        self.unwatched.store(true, Ordering::Relaxed);
    }

    /// Looks for the peer's death, once there is no link to do so.
    pub fn refresh(&self) {
        if !self.unwatched.load(Ordering::Relaxed) || self.has_ended() {
            return;
        }
        if let Some(socket) = &*lock(&self.socket) {
            let mut socket = [PollFd::new(socket, PollFlags::RDHUP)];
            let polled = rustix::event::poll(&mut socket, Some(&Timespec::default()));
            if polled.is_err() || !socket[0].revents().contains(PollFlags::RDHUP) {
                return;
            }
            self.stream_ended();
        }
        // A PID that has been reused only keeps the memory for longer.
        if !self.has_ended() && self.pid.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH)) {
            // Release "ended".
            self.ended.store(true, Ordering::Release);
        }
    }

    /// This rank will never touch the peer's memory again.
    pub fn let_go(&self) {
        // Release "hold".
        self.ours.hold().store(LET_GO, Ordering::Release);
        if let Some(socket) = &*lock(&self.socket) {
            // The other half stays open for leases that this rank granted. It fails only if the peer is gone already.
            let _ = socket.shutdown(Shutdown::Write);
        }
    }
}

impl Close for Bond {
    fn close(&self) {
        // Release "hold": before the stream ends, or the peer would reuse what this rank still reads.
        self.ours.hold().fetch_max(PAST_STREAM_END, Ordering::Release);
        lock(&self.socket).take();
    }
}
