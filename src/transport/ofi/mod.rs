//! The libfabric backend: one reliable-datagram endpoint a rank, which all its links share.
//!
//! Frames are copied into packets, which arrive in buffers that are always posted. Bulk data is not copied: its
//! receiver posts each fragment's destination as a tagged receive, and only then asks for it. Addresses and
//! tokens are exchanged over a link's [control connection](super::control), which also tells of death.

mod address_book;
mod endpoint;
mod in_process;
mod link;
mod object;
mod provider;
mod registry;
mod route;
mod router;

use std::{
    io, mem,
    net::Ipv4Addr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use async_trait::async_trait;

use self::{
    in_process::InProcessEndpoints,
    link::OfiLink,
    provider::{Facts, Info},
    route::STAMP,
    router::Router,
};
use super::{
    Bottleneck, Capabilities, Link, MIN_MSG_SIZE, Meeting, OFI, Options, Rest, SharedQueue, bell::Bell, control::Linker,
};
use crate::{Rank, sync::lock, wire::MAX_HEADER};

/// Up to this, two copies cost less than the round trip of an offer.
const INLINE_SIZE: usize = 64 << 10;
const FRAGMENT_SIZE: usize = 1 << 20;
const FRAMING: usize = STAMP + 1;

/// A provider moves a fragment only while it is polled, and tells nothing until the end. So a rank keeps polling for
/// as long as that takes at 500 MB/s.
const BULK_POLL_TIME: Duration = Duration::from_millis(2);
/// Where only polling finds work, a rank naps for a quarter of the time that it has found none, within these bounds.
/// The longest costs about 0.2% of a core.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(10);

fn capabilities(max_msg_size: usize) -> Capabilities {
    let inline_size = INLINE_SIZE.min(max_msg_size - FRAMING);
    let frames = Capabilities::new(max_msg_size, inline_size, FRAGMENT_SIZE.min(max_msg_size));
    Capabilities { framing: FRAMING, posted_buffers: true, bottleneck: Bottleneck::Processor, ..frames }
}

pub fn probe() -> io::Result<Capabilities> {
    let facts = Info::choose(Ipv4Addr::LOCALHOST.into())?.facts();
    Ok(capabilities(Limits::new(&facts, usize::MAX)?.max_msg_size))
}

/// How this rank divides what its provider allows.
#[derive(Clone, Copy)]
struct Limits {
    max_msg_size: usize,
    packet_size: usize,
    inject_size: usize,
    tag_mask: u64,
    /// Buffers for incoming packets.
    posted: usize,
    /// Unfinished sends, and buffers posted for fragments, of all links together.
    sends: usize,
    posted_buffers: usize,
    /// One link's share is small, since what is sent to a dead peer may stay unfinished for good.
    packets_per_link: usize,
    fragments_per_link: usize,
}

impl Limits {
    fn new(facts: &Facts, max_msg_size: usize) -> io::Result<Self> {
        if facts.max_msg_size < MIN_MSG_SIZE || facts.send_depth < 1 || facts.receive_depth < 2 {
            return Err(io::Error::other(format!("the provider's limits are too low: {facts:?}")));
        }
        let max_msg_size = max_msg_size.min(facts.max_msg_size);
        let packet_size = max_msg_size.min(FRAMING + MAX_HEADER + INLINE_SIZE);
        let posted = (facts.receive_depth / 2).min(16);
        let (sends, posted_buffers) = (facts.send_depth.min(1024), (facts.receive_depth - posted).min(1024));
        Ok(Self {
            max_msg_size,
            packet_size,
            inject_size: facts.inject_size.min(packet_size),
            tag_mask: facts.tag_mask,
            posted,
            sends,
            posted_buffers,
            packets_per_link: (sends / 8).clamp(1, 16),
            // Enough to hide a round trip at 400 Gbit/s, and little for a small message to wait behind.
            fragments_per_link: (sends.min(posted_buffers) / 8).clamp(1, 4),
        })
    }

    /// How many operations can be unfinished at once.
    fn depth(&self) -> usize {
        self.sends + self.posted + self.posted_buffers
    }
}

/// What a rank's links and its executor share.
struct Fabric {
    /// `None` once the rank has left.
    router: Mutex<Option<Router>>,
    in_process: InProcessEndpoints,
    facts: Facts,
    limits: Limits,
    /// Wakes the executor when another thread has read completions.
    bell: Bell,
    descriptor: Option<OwnedFd>,
    last_active: Mutex<Instant>,
    /// How long a new link's first packet may take. The rest of the peer's timeout is left for the next backend.
    setup_timeout: Duration,
}

impl Fabric {
    fn lock(&self) -> MutexGuard<'_, Option<Router>> {
        lock(&self.router)
    }

    fn with_open<T>(&self, work: impl FnOnce(&mut Router) -> io::Result<T>) -> io::Result<T> {
        work(self.lock().as_mut().ok_or_else(|| io::Error::other("the rank has left"))?)
    }
}

impl SharedQueue for Fabric {
    fn advance(&self, ready: &mut Vec<Rank>) -> bool {
        self.lock().as_mut().is_some_and(|router| {
            let has_advanced = router.advance();
            router.name_listed(ready);
            has_advanced
        })
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.descriptor.iter().map(AsFd::as_fd).chain([self.bell.as_fd()]).collect()
    }

    fn arm(&self) -> Rest {
        let mut router = self.lock();
        let Some(router) = router.as_mut() else { return Rest::UntilReadable };
        let mut last_active = lock(&self.last_active);
        if mem::take(&mut router.was_active) {
            *last_active = Instant::now();
        }
        let quiet = last_active.elapsed();
        if router.has_news() || quiet < BULK_POLL_TIME && router.is_moving_bulk() {
            return Rest::Never;
        }
        self.bell.silence();
        router.log_fault();
        let can_wait = self.descriptor.as_ref().map(|_| router.try_wait());
        // No completion need follow when a busy provider has room again.
        match (can_wait, mem::take(&mut router.was_refused)) {
            (Some(Ok(false)), _) => Rest::Never,
            (Some(Ok(true)), false) => Rest::UntilReadable,
            _ => Rest::AtMost((quiet / 4).clamp(SHORTEST_NAP, LONGEST_NAP)),
        }
    }

    fn close(&self) {
        if let Some(router) = self.lock().take() {
            self.in_process.leave(router);
        }
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        self.close();
    }
}

pub struct Ofi(Arc<Fabric>);

impl Ofi {
    pub fn open(options: &Options) -> io::Result<Self> {
        let info = Info::choose(options.interface)?;
        let facts = info.facts();
        let limits = Limits::new(&facts, options.max_msg_size)?;
        let (router, descriptor) = Router::open(info, &facts, limits)?;
        tracing::debug!(?facts, can_sleep = descriptor.is_some(), "libfabric endpoint opened");
        Ok(Self(Arc::new(Fabric {
            router: Mutex::new(Some(router)),
            in_process: InProcessEndpoints::default(),
            facts,
            limits,
            bell: Bell::new()?,
            descriptor,
            last_active: Mutex::new(Instant::now()),
            setup_timeout: options.peer_timeout / 2,
        })))
    }
}

#[async_trait]
impl Linker for Ofi {
    fn name(&self) -> &'static str {
        OFI
    }

    fn shared_queue(&self) -> Option<Arc<dyn SharedQueue>> {
        Some(self.0.clone())
    }

    async fn link(&self, meeting: &mut Meeting) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(OfiLink::open(self.0.clone(), meeting).await?))
    }
}
