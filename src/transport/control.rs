//! Backends that have no connection of their own to authenticate.
//!
//! Each of their links is set up over a TCP connection that has proved the job's secret. That connection then stays
//! open and silent, as a control connection: its end tells that the peer has closed the link, or died.

use std::{
    fmt,
    future::ready,
    io::{self, Read},
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use async_trait::async_trait;
use tokio::try_join;

use super::{Dismissed, Link, SharedQueue, hung_up, record, tcp::TlsConnection};
use crate::{Rank, wire::wire_enum};

/// Far above any address, key or certificate chain.
const LONGEST_NOTE: usize = 1 << 20;

/// The one byte that is ever sent on a control connection, outside TLS. Like a reset, a forged one costs a rank.
const DISMISSED: u8 = 1;

/// The part of such a backend that makes a link.
#[async_trait]
pub trait Linker: Send + Sync {
    fn name(&self) -> &'static str;

    fn shared_queue(&self) -> Option<Arc<dyn SharedQueue>> {
        None
    }

    /// Runs on both ranks at once.
    async fn link(&self, meeting: &mut Meeting) -> io::Result<Box<dyn Link>>;
}

wire_enum! {
    enum SetupMessage {
        0 => Note { bytes: Vec<u8> },
        /// The sender has its end of the link.
        1 => Linked,
        2 => Failed { reason: String },
    }
}

/// Two ranks that have proved the job's secret to each other, and are about to be linked.
pub struct Meeting {
    stream: TlsConnection,
    rank: Rank,
    peer: Rank,
    local_ip: IpAddr,
}

impl Meeting {
    /// This rank's number in the job.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The other rank's.
    pub fn peer(&self) -> Rank {
        self.peer
    }

    /// An address of this host that the other rank can reach.
    pub fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    /// Hands the other rank up to 1 MiB, such as an address and a token, and returns what it handed over.
    ///
    /// Both ranks must call this equally often, and await it to its end. Between hosts the bytes are
    /// encrypted, unless [`encryption`](crate::Builder::encryption) is off.
    ///
    /// # Errors
    /// If `note` is too long, or the other rank has died or failed to set up its end. The error then gives its reason.
    pub async fn exchange(&mut self, note: &[u8]) -> io::Result<Vec<u8>> {
        if note.len() > LONGEST_NOTE {
            let message = format!("a note of {} bytes is over the {LONGEST_NOTE} that ranks can exchange", note.len());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        self.converse(ready(Ok(SetupMessage::Note { bytes: note.into() }))).await?.ok_or_else(out_of_step)
    }

    /// Returns once `stage` has ended on both ranks, or at once if it fails on either.
    #[cfg(feature = "ofi")]
    pub(super) async fn pass(&mut self, stage: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        let passed = async { stage.await.map(|()| SetupMessage::Note { bytes: Vec::new() }) };
        self.converse(passed).await?.map(drop).ok_or_else(out_of_step)
    }

    /// Returns the peer's note, or `None` if it has its link.
    async fn converse(&mut self, ours: impl Future<Output = io::Result<SetupMessage>>) -> io::Result<Option<Vec<u8>>> {
        let (mut from, mut to) = tokio::io::split(&mut self.stream);
        let hear = async {
            match record::receive(&mut from, 2 * LONGEST_NOTE).await? {
                SetupMessage::Note { bytes } => Ok(Some(bytes)),
                SetupMessage::Linked => Ok(None),
                SetupMessage::Failed { reason } => Err(io::Error::other(format!("on rank {}, {reason}", self.peer))),
            }
        };
        Ok(try_join!(biased; hear, async { record::send(&mut to, &ours.await?).await })?.0)
    }

    pub(super) fn control(&self) -> io::Result<ControlConnection> {
        Ok(ControlConnection {
            stream: self.stream.tcp_stream()?.as_fd().try_clone_to_owned()?.into(),
            is_cut: false,
            is_dismissed: false,
            is_reset: false,
        })
    }

    #[cfg(feature = "ofi")]
    pub(super) fn is_within_host(&self) -> io::Result<bool> {
        super::tcp::is_within_host(self.stream.tcp_stream()?)
    }
}

impl fmt::Debug for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rank, peer, local_ip, .. } = self;
        let mut shown = f.debug_struct("Meeting");
        shown.field("rank", rank).field("peer", peer).field("local_ip", local_ip).finish_non_exhaustive()
    }
}

fn out_of_step() -> io::Error {
    io::Error::other("the two ranks called `Meeting::exchange` a different number of times")
}

/// What is left of a meeting.
pub struct ControlConnection {
    stream: std::net::TcpStream,
    is_cut: bool,
    is_dismissed: bool,
    is_reset: bool,
}

impl ControlConnection {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    /// To be called when the descriptor may be ready. Whatever comes is the end.
    pub fn check(&mut self) {
        let is_passing = |kind| matches!(kind, io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted);
        let mut byte = [0];
        let error = self.stream.read(&mut byte).err().map(|error| error.kind());
        self.is_reset |= !self.is_cut && error == Some(io::ErrorKind::ConnectionReset);
        self.is_cut |= !error.is_some_and(is_passing);
        self.is_dismissed |= byte == [DISMISSED];
    }

    pub fn dismiss(&self) {
        // It fails only if the peer is gone.
        let _ = rustix::net::send(&self.stream, &[DISMISSED], rustix::net::SendFlags::NOSIGNAL);
    }

    /// Why the link has ended, if it has.
    pub fn end(&self) -> Option<io::Error> {
        self.is_cut.then(|| match self {
            Self { is_dismissed: true, .. } => io::Error::other(Dismissed),
            // A process that dies ends an idle connection with FIN. So this is the network's doing, and no crash.
            Self { is_reset: true, .. } => io::Error::new(io::ErrorKind::HostUnreachable, "its connection was reset"),
            _ => hung_up(),
        })
    }

    pub fn is_cut(&self) -> bool {
        self.is_cut
    }
}

/// Has `linker` make its link over a connection that has proved the secret. If either end fails, so does the other.
pub async fn link_by(linker: &dyn Linker, stream: TlsConnection, rank: Rank, peer: Rank) -> io::Result<Box<dyn Link>> {
    let mut meeting = Meeting { local_ip: stream.tcp_stream()?.local_addr()?.ip().to_canonical(), stream, rank, peer };
    match linker.link(&mut meeting).await {
        Ok(link) => meeting.converse(ready(Ok(SetupMessage::Linked))).await?.map_or(Ok(link), |_| Err(out_of_step())),
        Err(error) => {
            // Only the dialler's error reaches a user, and the cause may be at the other end.
            let _ = record::send(&mut meeting.stream, &SetupMessage::Failed { reason: error.to_string() }).await;
            Err(error)
        }
    }
}
