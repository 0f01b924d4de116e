//! What the background thread sleeps on. Other threads change that without waking it.

use std::{io, time::Duration};

use crate::sys::{Poller, Timer};

pub struct Alarm {
    poller: Poller,
    timer: Timer,
    /// Has the descriptors of the links, by rank.
    pub links: Poller,
    /// Whether it was last set to ring at once. The simulator has no clock to tell that by.
    #[cfg(test)]
    pub is_due: std::sync::atomic::AtomicBool,
}

impl Alarm {
    /// Begins by watching the links, with no timer set.
    pub fn new() -> io::Result<Self> {
        let (poller, timer, links) = (Poller::new()?, Timer::new()?, Poller::new()?);
        poller.add(&timer, 0)?;
        poller.add(&links, 0)?;
        Ok(Self {
            poller,
            timer,
            links,
            #[cfg(test)]
            is_due: false.into(),
        })
    }

    /// It may return early.
    pub fn wait(&self) {
        self.poller.wait();
        self.timer.clear();
    }

    pub fn watch_links(&self, watched: bool) {
        self.poller.modify(&self.links, 0, watched, false);
    }

    pub fn ring_every(&self, period: Duration) {
        self.timer.set(Some(period), Some(period));
    }

    /// Rings once, or with `None` never.
    pub fn ring_after(&self, delay: Option<Duration>) {
        #[cfg(test)]
        self.is_due.store(delay == Some(Duration::ZERO), std::sync::atomic::Ordering::Relaxed);
        self.timer.set(delay, None);
    }
}
