//! Backends: ways to move frames between two ranks.
//!
//! A backend knows no tags and no collectives. It states facts about itself as [`Capabilities`], and the
//! protocol's `select_path` alone decides from them how a transfer travels.

mod control;
pub mod custom;
mod greeting;
pub mod handshake;
mod inherited;
mod inspect_socket;
mod link;
#[cfg(feature = "ofi")]
mod ofi;
mod peer_memory;
mod port;
pub mod record;
mod rma;
mod shared_queue;
#[cfg_attr(any(not(target_os = "linux"), allhands_portable), path = "no_shm.rs")]
mod shm;
#[cfg(test)]
pub mod simulated;
pub mod tcp;

use std::{
    fmt, io,
    net::IpAddr,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Duration,
};

use async_trait::async_trait;
use rustix::net::SendFlags;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

#[cfg(any(test, fuzzing))]
pub use self::tcp::Throwaway;
#[cfg(feature = "tls")]
pub use self::tcp::{Certificates, Configs as TlsConfigs};
use self::{
    control::Linker,
    handshake::{BackendTag, Demand, HandshakeError, Role, SessionKey},
};
pub use self::{
    control::Meeting,
    inherited::inherited_socket,
    inspect_socket::{InspectSocket, LocalRank},
    link::{
        Bottleneck, BufferTag, Capabilities, Dismissed, Flow, Inbox, Link, MIN_MSG_SIZE, Polling, Sleep, Submitted,
        Ticket, Transfer, Watcher,
    },
    peer_memory::{CLAIM_SLOTS, Direction, PeerMemory, Reach},
    port::{Port, tcp_connection},
    rma::{ExposureId, LONGEST_RMA, Rma, RmaUse},
    shared_queue::{Rest, SharedQueue},
    tcp::{Encryption, connect as tcp_connect, listen as tcp_listen, set_up as tcp_set_up},
};
use crate::{Error, Rank, Result, memory::Arena};

/// The backend whose links reach each other's memory.
pub const IN_MEMORY: &str = shm::NAME;

/// Shorter blocks of a layout are quicker packed than given to the kernel as vectors.
const SHORTEST_VECTOR: usize = 2 << 10;

/// Keeps a send from raising SIGPIPE, which a program may not be ignoring. rustix lacks its name on macOS.
const NO_SIGNAL: SendFlags = SendFlags::from_bits_retain(libc::MSG_NOSIGNAL as _);

/// The name of the libfabric backend, which a build may lack.
pub const OFI: &str = "ofi";
pub const HOW_TO_GET_OFI: &str = "this build lacks the libfabric backend; install libfabric 1.22 or later and \
    libclang, and build allhands with `--features ofi`";

/// A backend that has yet to be started.
#[derive(Clone)]
pub enum Choice {
    Shm,
    #[cfg(feature = "ofi")]
    Ofi,
    Tcp,
    Custom(Arc<dyn Linker>),
}

impl Choice {
    pub const BUILT_IN: &[Self] = &[
        Self::Shm,
        #[cfg(feature = "ofi")]
        Self::Ofi,
        Self::Tcp,
    ];

    pub fn name(&self) -> &'static str {
        match self {
            Self::Shm => shm::NAME,
            #[cfg(feature = "ofi")]
            Self::Ofi => OFI,
            Self::Tcp => tcp::NAME,
            Self::Custom(linker) => linker.name(),
        }
    }

    /// Whether its frames may leave the host by a way that TLS does not cover.
    pub fn bypasses_tls(&self) -> bool {
        !matches!(self, Self::Shm | Self::Tcp)
    }

    /// Whether its links begin as connections to the rank's [`Port`].
    pub fn uses_port(&self) -> bool {
        !matches!(self, Self::Shm)
    }

    /// Needs a tokio runtime.
    pub fn open(&self, options: &Options) -> io::Result<Arc<dyn Transport>> {
        Ok(match self {
            Self::Shm => shm::open(options)?,
            #[cfg(feature = "ofi")]
            Self::Ofi => Port::of(options)?.serve(Some(Arc::new(ofi::Ofi::open(options)?))),
            Self::Tcp => Port::of(options)?.serve(None),
            Self::Custom(linker) => Port::of(options)?.serve(Some(linker.clone())),
        })
    }
}

impl fmt::Debug for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.name().fmt(f)
    }
}

/// A backend that has started on one rank. It sets links up, and nothing here is on the data path.
#[async_trait]
pub trait Transport: Send + Sync {
    fn name(&self) -> &'static str;

    /// What another rank's backend of the same name needs to dial this one.
    fn address(&self) -> Vec<u8>;

    /// For messages: where a dial of that address goes, as in `tcp at 10.0.0.2:7400`.
    fn describe(&self, _address: &[u8]) -> String {
        self.name().into()
    }

    fn shared_queue(&self) -> Option<Arc<dyn SharedQueue>> {
        None
    }

    /// The length below which a collective should not cut its data, for the sake of this backend.
    fn piece_size(&self) -> usize {
        0
    }

    async fn dial(&self, address: &[u8]) -> io::Result<Box<dyn Connection>>;

    /// Where backends share a port, the connection may be for another of them. See [`Connection::backend`].
    async fn accept(&self) -> io::Result<Box<dyn Connection>>;
}

/// A byte stream to someone who has yet to prove the job's secret.
#[async_trait]
pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin {
    fn demand(&self) -> Demand {
        Demand::Either
    }

    /// From here on, what is written has to be flushed.
    async fn start_tls(&mut self, _role: Role) -> Result<SessionKey, HandshakeError> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "this connection cannot be encrypted").into())
    }

    /// Which of the backends that share a port it is for. Its acceptor knows once the handshake is over.
    fn backend(&self) -> Option<&'static str> {
        None
    }

    /// The handshake tells the acceptor what the dialler's `backend` is.
    fn assign_backend(&mut self, _tag: BackendTag) {}

    /// Called on both ends after the handshake. If either end fails, so does the other.
    async fn into_link(self: Box<Self>, _own: Rank, _peer: Rank) -> io::Result<Box<dyn Link>> {
        Err(io::Error::other("this kind of connection carries no link"))
    }

    /// Its socket, if it is over TCP. For the backend `tcp` it becomes no link, but a pipe for one.
    fn socket(&self) -> Option<&tokio::net::TcpStream> {
        None
    }

    fn into_pipe(self: Box<Self>) -> io::Result<Box<dyn tcp::Pipe>> {
        Err(io::Error::other("this kind of connection cannot resume a link"))
    }
}

/// A stream, with what its backend needs in order to make a link of it.
struct Unlinked<S, B> {
    stream: S,
    backend: B,
}

impl<S: AsyncRead + Unpin, B: Unpin> AsyncRead for Unlinked<S, B> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, into)
    }
}

impl<S: AsyncWrite + Unpin, B: Unpin> AsyncWrite for Unlinked<S, B> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// What backends need to know of their rank.
#[cfg_attr(not(feature = "ofi"), expect(dead_code))]
pub struct Options {
    pub arena: Arc<Arena>,
    pub cma: bool,
    /// `None` leaves it to the provider.
    pub rma: Option<bool>,
    pub socket_buffer: Option<usize>,
    pub max_msg_size: usize,
    pub peer_timeout: Duration,
    /// The interface to listen on. Unspecified means all of them, on the rendezvous's host.
    pub interface: IpAddr,
    /// The address at which this rank reaches the rendezvous's host.
    pub rendezvous: IpAddr,
    /// The address that others are told to call, if not the interface's.
    pub advertise: Option<IpAddr>,
    pub encryption: Encryption,
    /// Unless it is given, the first backend that needs it opens one that the kernel picks.
    pub port: OnceLock<Arc<Port>>,
}

/// Each built-in backend's name, with what it can do on this host or why it cannot be used here.
pub fn backends() -> Vec<(&'static str, Result<Capabilities>)> {
    let probed =
        |name, found: io::Result<_>| (name, found.map_err(|error| Error::io(format_args!("use {name}"), &error)));
    #[cfg(feature = "ofi")]
    let ofi = probed(OFI, ofi::probe());
    #[cfg(not(feature = "ofi"))]
    let ofi = (OFI, Err(Error::new(crate::ErrorKind::Config, HOW_TO_GET_OFI)));
    vec![probed(shm::NAME, shm::probe()), ofi, probed(tcp::NAME, tcp::probe())]
}

/// Which of libfabric's offers a rank on `interface` would take, and what it would use RMA for.
#[cfg(feature = "ofi")]
pub fn describe_fabric(interface: IpAddr, rma: Option<bool>) -> Result<String> {
    ofi::describe(interface, rma).map_err(|error| Error::io(format_args!("use {OFI}"), &error))
}

#[cfg(not(feature = "ofi"))]
pub fn describe_fabric(_: IpAddr, _: Option<bool>) -> Result<String> {
    Err(Error::new(crate::ErrorKind::Config, HOW_TO_GET_OFI))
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

/// The header and payload of a frame that begins with its header's length.
fn split_frame(frame: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&header_len, rest) = frame.split_first()?;
    rest.split_at_checked(header_len.into())
}
