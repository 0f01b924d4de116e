//! Backends: ways to move frames between two ranks.
//!
//! A backend knows no tags and no collectives. It states facts about itself as [`Capabilities`], and the scheduler
//! alone decides from them how a transfer travels.

pub mod handshake;
mod link;
mod peer_memory;
mod shm;
#[cfg(test)]
pub mod simulated;
mod tcp;

use std::{io, net::IpAddr, sync::Arc};

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

pub use self::{
    link::{Capabilities, Flow, Inbox, Link, MIN_MSG_SIZE, Sleep, Submitted, Ticket},
    peer_memory::{CLAIM_SLOTS, Direction, PeerMemory, Reach},
    tcp::{connect as tcp_connect, listen as tcp_listen},
};
use crate::{Error, Result, memory::Arena};

/// The backends of this build, best first.
pub const BACKENDS: [&str; 2] = [shm::NAME, tcp::NAME];

/// The backend whose links reach each other's memory.
pub const IN_MEMORY: &str = shm::NAME;

/// Sets links up. Nothing here is on the data path.
#[async_trait]
pub trait Backend: Send + Sync {
    fn name(&self) -> &'static str;

    /// What another rank's backend of the same name needs to dial this one.
    fn address(&self) -> Vec<u8>;

    async fn dial(&self, address: &[u8]) -> io::Result<Box<dyn Connection>>;

    async fn accept(&self) -> io::Result<Box<dyn Connection>>;
}

/// A byte stream to someone who has yet to prove the job's secret.
#[async_trait]
pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin {
    /// Called on both ends after the handshake. If either end fails, so does the other.
    async fn into_link(self: Box<Self>) -> io::Result<Box<dyn Link>>;
}

/// What backends need to know of their rank.
pub struct Options {
    pub arena: Arc<Arena>,
    pub cma: bool,
    pub socket_buffer: Option<usize>,
    /// The interface to listen on. Unspecified means all of them, on the rendezvous's host.
    pub interface: IpAddr,
    /// The address at which this rank reaches the rendezvous's host.
    pub rendezvous: IpAddr,
}

/// Starts the backend called `name`, one of [`BACKENDS`]. Needs a tokio runtime.
pub fn open(name: &str, options: &Options) -> io::Result<Arc<dyn Backend>> {
    match name {
        shm::NAME => Ok(Arc::new(shm::Shm::open(options)?)),
        tcp::NAME => Ok(Arc::new(tcp::Tcp::open(options)?)),
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}

/// Each backend's name, with what it can do on this host or why it cannot be used here.
pub fn backends() -> Vec<(&'static str, Result<Capabilities>)> {
    [(shm::NAME, shm::probe()), (tcp::NAME, tcp::probe())]
        .map(|(name, found)| (name, found.map_err(|error| Error::io(format_args!("use {name}"), &error))))
        .into()
}

/// Unpredictable bytes from the kernel.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

/// The error for a peer's bytes that break a backend's own framing.
fn corrupt(what: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

fn hung_up() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "its connection closed without a goodbye")
}
