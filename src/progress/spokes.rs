//! The links that share a shared queue, and sleeping on that.

use std::{os::fd::OwnedFd, sync::Arc, time::Duration};

use rustix::event::epoll::{self, EventData, EventFlags};

use crate::{
    Rank,
    transport::{Rest, SharedQueue},
};

/// For a shared queue whose descriptors the kernel has no room to watch.
const NAP_UNWATCHED: Duration = Duration::from_millis(1);

pub struct Spokes {
    pub shared_queue: Arc<dyn SharedQueue>,
    /// Those whose links are open, and those that the shared queue has just named.
    pub ranks: Vec<Rank>,
    pub ready: Vec<Rank>,
    /// Its descriptors are in the epoll set only while it is armed, since they cost each arrival some time there.
    is_watched: bool,
    pub nap: Option<Duration>,
}

impl Spokes {
    pub fn new(shared_queue: Arc<dyn SharedQueue>) -> Self {
        Self { shared_queue, ranks: Vec::new(), ready: Vec::new(), is_watched: false, nap: None }
    }

    /// Says whether that worked.
    pub fn watch(&mut self, epoll: &OwnedFd, watched: bool) -> bool {
        if std::mem::replace(&mut self.is_watched, watched) == watched {
            return true;
        }
        let change = |descriptor| match watched {
            true => epoll::add(epoll, descriptor, EventData::new_u64(u64::MAX), EventFlags::IN),
            false => epoll::delete(epoll, descriptor),
        };
        let has_worked = self.shared_queue.descriptors().into_iter().map(change).filter(Result::is_err).count() == 0;
        if watched && !has_worked {
            self.watch(epoll, false);
        }
        has_worked
    }

    /// Returns false if the shared queue has work already.
    pub fn arm(&mut self, epoll: &OwnedFd) -> bool {
        self.nap = match self.shared_queue.arm() {
            Rest::Never => return false,
            Rest::AtMost(nap) => Some(nap),
            Rest::UntilReadable => None,
        };
        if !self.watch(epoll, true) {
            self.nap = Some(NAP_UNWATCHED);
        }
        true
    }
}
