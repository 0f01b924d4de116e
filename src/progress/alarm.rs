//! What the background thread sleeps on. Other threads change that without waking it.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::{
    event::epoll::{self, CreateFlags, EventData, EventFlags},
    time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime},
};

pub struct Alarm {
    epoll: OwnedFd,
    timer: OwnedFd,
    /// Whether it was last set to ring at once. The simulator has no clock to tell that by.
    #[cfg(test)]
    pub is_due: std::sync::atomic::AtomicBool,
}

const NO_DATA: EventData = EventData::new_u64(0);

impl Alarm {
    /// Begins by watching `links`, with no timer set.
    pub fn new(links: BorrowedFd) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &timer, NO_DATA, EventFlags::IN)?;
        epoll::add(&epoll, links, NO_DATA, EventFlags::IN)?;
        Ok(Self {
            epoll,
            timer,
            #[cfg(test)]
            is_due: false.into(),
        })
    }

    /// It may return early.
    pub fn wait(&self) {
        // Neither can fail but for a signal, or for a timer that has not fired.
        let _ = epoll::wait(&self.epoll, &mut [MaybeUninit::uninit(); 2], None);
        let _ = rustix::io::read(&self.timer, &mut [0; 8]);
    }

    pub fn watch(&self, links: BorrowedFd, watched: bool) {
        let interest = if watched { EventFlags::IN } else { EventFlags::empty() };
        epoll::modify(&self.epoll, links, NO_DATA, interest).expect("the links were added at the start");
    }

    pub fn ring_every(&self, period: Duration) {
        self.set(period, period);
    }

    /// Rings once, or with `None` never.
    pub fn ring_after(&self, delay: Option<Duration>) {
        #[cfg(test)]
        self.is_due.store(delay == Some(Duration::ZERO), std::sync::atomic::Ordering::Relaxed);
        // The kernel takes zero for never.
        self.set(delay.map_or(Duration::ZERO, |delay| delay.max(Duration::from_nanos(1))), Duration::ZERO);
    }

    fn set(&self, first: Duration, period: Duration) {
        let [it_value, it_interval] = [first, period].map(|time| Timespec::try_from(time).expect("fits an `Instant`"));
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &Itimerspec { it_interval, it_value })
            .expect("the times are valid");
    }
}
