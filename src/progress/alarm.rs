//! What the background thread sleeps on. Other threads change that without waking it.

use std::{io, sync::Arc, time::Duration};

use crate::sys::{Poller, Timer};

pub struct Alarm {
    poller: Poller,
    timer: Timer,
    links: Arc<Poller>,
    /// Whether it was last set to ring at once. The simulator has no clock to tell that by.
    #[cfg(test)]
    pub is_due: std::sync::atomic::AtomicBool,
}

impl Alarm {
    /// Begins by watching `links`, with no timer set.
    pub fn new(links: Arc<Poller>) -> io::Result<Self> {
        let (poller, timer) = (Poller::new()?, Timer::new()?);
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
