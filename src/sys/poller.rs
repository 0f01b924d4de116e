//! Waiting for any of many descriptors, and a timer that can be one of them.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::{
    event::epoll::{self, CreateFlags, EventData, EventFlags},
    time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime},
};

/// A set of descriptors, each under a key. It is level-triggered, and is itself readable while any of them is ready.
pub struct Poller(OwnedFd);

impl Poller {
    /// The most keys that one call gives. The kernel takes ready descriptors in turn, so the rest come next time.
    pub const BATCH: usize = 16;

    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    /// Watches for `descriptor` to be readable.
    pub fn add(&self, descriptor: impl AsFd, key: usize) -> io::Result<()> {
        Ok(epoll::add(&self.0, descriptor, EventData::new_u64(key as u64), EventFlags::IN)?)
    }

    /// Changes what is watched for on a descriptor that has been added.
    pub fn modify(&self, descriptor: impl AsFd, key: usize, readable: bool, writable: bool) {
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, readable);
        interest.set(EventFlags::OUT, writable);
        epoll::modify(&self.0, descriptor, EventData::new_u64(key as u64), interest).expect("it has been added");
    }

    /// Does nothing if it was never added.
    pub fn remove(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(&self.0, descriptor);
    }

    /// The keys of those that are ready now.
    pub fn ready(&self) -> impl Iterator<Item = usize> + use<> {
        let (mut events, mut keys) = ([MaybeUninit::uninit(); Self::BATCH], [0; Self::BATCH]);
        let ready = epoll::wait(&self.0, &mut events, Some(&Timespec::default())).map_or(&[][..], |(ready, _)| ready);
        keys.iter_mut().zip(ready).for_each(|(key, event)| *key = event.data.u64() as usize);
        keys.into_iter().take(ready.len())
    }

    /// Blocks until one is ready, or a signal comes.
    pub fn wait(&self) {
        let _ = epoll::wait(&self.0, &mut [MaybeUninit::uninit()], None);
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Readable from when it expires until it is cleared or set again.
pub struct Timer(OwnedFd);

impl Timer {
    pub fn new() -> io::Result<Self> {
        Ok(Self(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?))
    }

    /// Expires after `first`, or with `None` never, and then after each `period`, if there is one.
    pub fn set(&self, first: Option<Duration>, period: Option<Duration>) {
        // The kernel takes zero for never.
        let [it_value, it_interval] = [first, period].map(|time| {
            let time = time.map_or(Duration::ZERO, |time| time.max(Duration::from_nanos(1)));
            Timespec::try_from(time).expect("it fits an `Instant`")
        });
        timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &Itimerspec { it_interval, it_value })
            .expect("the times are valid");
    }

    pub fn clear(&self) {
        // It fails only if the timer has not expired.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
