//! The shared-memory backend, for ranks on one host.
//!
//! Ranks meet on an abstract Unix socket, which leaves no file behind, and pass each other sealed memfds over it. That
//! exchange, not a host name, proves that they share memory.

mod bond;
mod cma;
mod link;
mod neighbour;
mod peer_arena;
mod ring;
#[cfg(test)]
mod ring_model;
mod segment;
mod setup;
#[cfg(test)]
mod tests;

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    sync::{Arc, atomic::AtomicBool},
};

use async_trait::async_trait;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::Semaphore,
};

use self::segment::{Lap, Segment};
use super::{Bottleneck, Capabilities, Connection, Direction, Options, Transport, Unlinked, random};
use crate::{
    memory::{Arena, CACHE_LINE},
    sys::host,
};

pub const NAME: &str = "shm";

/// Above this, one direct copy can beat two through the ring, even with the round trip of an offer.
const INLINE_SIZE: usize = 16 << 10;
/// The same where that copy would be the kernel's.
const HEAP_INLINE_SIZE: usize = 64 << 10;
/// Any shorter, and the frames cost more than is saved by filling one part of the ring while another is emptied.
const SHORTEST_FRAGMENT: usize = 16 << 10;
/// How many of a rank's links get a [long lap](Lap::Long), which bounds their memory. Its first links are to its
/// neighbours.
const LONG_LAPS: usize = 8;
/// It gets one for each this much memory that it may fill, so that they take a sixty-fourth at most.
const MEMORY_PER_LONG_LAP: usize = 128 << 20;

/// Those of a link whose rings both have at least that `window`.
fn capabilities(window: usize, maps_memory: bool, copies_memory: bool) -> Capabilities {
    let frames = Capabilities::new(window / 2, INLINE_SIZE, window / 4);
    Capabilities {
        maps_memory,
        copies_memory,
        heap_inline_size: HEAP_INLINE_SIZE,
        alignment: CACHE_LINE,
        overlap_unit: Some(SHORTEST_FRAGMENT),
        bottleneck: Bottleneck::Memory,
        ..frames
    }
}

pub fn probe() -> io::Result<Capabilities> {
    Segment::create(Lap::Short)?;
    let cma = cma::attach_to_self(&cma::Guard::new()?);
    Ok(capabilities(Lap::Long.window(), true, cma.allows(Direction::In)))
}

/// What each link of one rank is made from.
#[derive(Clone)]
struct Resources {
    arena: Arc<Arena>,
    cma: bool,
    cma_failure_reported: Arc<AtomicBool>,
    long_laps: Arc<Semaphore>,
}

struct Shm {
    listener: UnixListener,
    /// Begins with a zero byte, which makes it abstract.
    address: Vec<u8>,
    resources: Resources,
}

pub fn open(options: &Options) -> io::Result<Arc<dyn Transport>> {
    // Better to know now than at each link that this host allows no rings.
    Segment::create(Lap::Short)?;
    let address = format!("\0allhands-{:032x}", u128::from_le_bytes(random()?)).into_bytes();
    let resources = Resources {
        arena: options.arena.clone(),
        cma: options.cma,
        cma_failure_reported: Arc::default(),
        long_laps: Semaphore::new(LONG_LAPS.min(host::memory_size() / MEMORY_PER_LONG_LAP)).into(),
    };
    Ok(Arc::new(Shm { listener: UnixListener::bind(OsStr::from_bytes(&address))?, address, resources }))
}

impl Shm {
    fn connection(&self, stream: UnixStream) -> Box<dyn Connection> {
        Box::new(Unlinked { stream, backend: self.resources.clone() })
    }
}

#[async_trait]
impl Transport for Shm {
    fn name(&self) -> &'static str {
        NAME
    }

    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    async fn dial(&self, address: &[u8]) -> io::Result<Box<dyn Connection>> {
        Ok(self.connection(UnixStream::connect(OsStr::from_bytes(address)).await?))
    }

    async fn accept(&self) -> io::Result<Box<dyn Connection>> {
        Ok(self.connection(self.listener.accept().await?.0))
    }
}
