//! Where ranks first meet: each guest hands its card to the host, rank 0, and all get back the same table.
//!
//! After the handshake a guest sends one [`Claim`] and the host one [`Reply`], each with its length in front.

mod board;
mod guest;
mod host;
mod notice;
mod pmi;
pub mod whereabouts;

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use tokio::{net::TcpListener, time::Instant};

pub use self::board::Board;
use self::guest::Lead;
use super::{
    address::Address,
    card::{Card, check_common_backends, check_common_timeout},
    settings::Settings,
};
use crate::{
    Error, ErrorKind, Rank, Result,
    memory::Region,
    transport::{Transport, handshake::JobId},
    wire::{Codec, Compression, Malformed, Wire, wire_enum, wire_struct},
};

/// The job in handshakes at the rendezvous, where there is none yet.
pub const NO_JOB: JobId = [0; 16];
/// A card takes about 200 bytes. This leaves room for backends with long addresses.
const MAX_CLAIM: usize = 64 << 10;
/// Rank 0 sends the table once for each rank. From about 100 ranks on it is this long, and shrinks to a fifth.
const SHORTEST_PACKED_REPLY: usize = 16 << 10;
/// How long past its deadline a guest waits to be told who is missing: enough for a busy rank 0 and a lost packet.
const LAST_WORD: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub enum Venue {
    /// The job has one rank.
    Alone,
    At(Address),
    /// For rank 0: a listener that the others know of.
    Bound(std::net::TcpListener),
    /// Rank 0 posts the address of its `listener`, or of a new one.
    Posted {
        board: Board,
        listener: Option<std::net::TcpListener>,
        is_on_one_host: bool,
    },
}

impl Venue {
    /// Zero unless it is known beforehand.
    pub fn port(&self) -> u16 {
        match self {
            Self::At(address) => address.port(),
            Self::Bound(listener) => listener.local_addr().map_or(0, |address| address.port()),
            Self::Alone | Self::Posted { .. } => 0,
        }
    }
}

impl fmt::Display for Venue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Alone => f.write_str("none"),
            Self::At(address) => address.fmt(f),
            Self::Bound(_) => write!(f, "the listener on port {}", self.port()),
            Self::Posted { board: Board::File(path), .. } => path.display().fmt(f),
            Self::Posted { board: Board::Pmi(_), .. } => f.write_str("PMI_FD"),
        }
    }
}

/// What one rank knows once all have met.
pub struct Job {
    pub id: JobId,
    pub table: Vec<Card>,
    /// This rank's, in its order of preference.
    pub backends: Vec<Arc<dyn Transport>>,
}

/// How a rank is connected to the rendezvous. See [`crate::transport::Options`].
pub struct Route {
    pub interface: IpAddr,
    pub rendezvous: IpAddr,
}

/// Opens a rank's backends and writes its card, which cannot be done before its route is known.
pub type Equip<'a> = &'a dyn Fn(Route) -> Result<(Vec<Arc<dyn Transport>>, Card)>;

wire_struct! {
    pub struct Claim {
        pub card: Card,
        /// The time left to the guest's deadline. Hosts need not agree on the time of day.
        pub patience_ms: u64,
    }
}

wire_enum! {
    pub enum Reply {
        0 => Formed { id: JobId, table: Vec<Card> },
        1 => Refused { reason: String },
        2 => TimedOut { missing: Vec<Rank>, message: String },
        /// Rank 0 cannot go on.
        3 => Failed { reason: String },
        /// Another reply, which decompresses to `len` bytes.
        4 => Compressed { len: usize, bytes: Vec<u8> },
    }
}

impl Reply {
    /// The same in fewer bytes, if it is long and shrinks.
    fn packed(&self) -> Option<Self> {
        let plain = Some(self.to_bytes()).filter(|plain| plain.len() >= SHORTEST_PACKED_REPLY)?;
        Some(Self::Compressed { len: plain.len(), bytes: Codec::default().compress(&plain, Compression::QUICK)? })
    }

    pub fn unpacked(self, limit: usize) -> Result<Self, Malformed> {
        let Self::Compressed { len, bytes } = self else { return Ok(self) };
        let mut plain = (len <= limit).then(|| Region::zeroed(len, 1)).flatten().ok_or(Malformed)?;
        Codec::default().decompress(&bytes, &mut plain)?;
        Self::from_bytes(&plain)
    }
}

pub async fn meet(settings: &Settings, venue: Venue, deadline: Instant, equip: Equip<'_>) -> Result<Job> {
    let cannot_host = |error| Error::io("host the rendezvous", &error);
    let job = match venue {
        Venue::Alone => Job { id: NO_JOB, table: vec![Card::default()], backends: Vec::new() },
        Venue::At(address) if settings.rank != 0 => {
            guest::attend(settings, Lead::Given(address), deadline, equip).await?
        }
        Venue::At(address) => {
            let listener = address.listen(settings.socket_buffer).map_err(|error| cannot_listen(&address, &error))?;
            host::convene(settings, listener, deadline, equip).await?
        }
        Venue::Bound(listener) => {
            host::convene(settings, adopt(listener, settings).map_err(cannot_host)?, deadline, equip).await?
        }
        Venue::Posted { board, .. } if settings.rank != 0 => {
            guest::attend(settings, board.consult(settings, deadline).await?, deadline, equip).await?
        }
        Venue::Posted { board, listener, is_on_one_host } => {
            let listener = match listener {
                Some(listener) => adopt(listener, settings),
                None => board::listen_on_any_port(settings, is_on_one_host),
            };
            let listener = listener.map_err(cannot_host)?;
            let _notice = board.post(settings, listener.local_addr().map_err(cannot_host)?, deadline).await?;
            host::convene(settings, listener, deadline, equip).await?
        }
    };
    check_common_backends(&job.table)?;
    check_common_timeout(&job.table)?;
    Ok(job)
}

/// Gives a listener that was bound elsewhere what `tcp_listen` gives its own.
fn adopt(listener: std::net::TcpListener, settings: &Settings) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    let socket = socket2::SockRef::from(&listener);
    // Every rank may call at once. The kernel lowers this to its own limit.
    socket.listen(i32::MAX)?;
    socket.set_tcp_nodelay(true)?;
    if let Some(bytes) = settings.socket_buffer {
        socket.set_send_buffer_size(bytes.min(i32::MAX as usize))?;
    }
    TcpListener::from_std(listener)
}

impl Route {
    /// The route of rank 0, which listens on `interface`.
    fn of_host(interface: IpAddr) -> Self {
        Self { interface, rendezvous: if interface.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { interface } }
    }
}

fn cannot_listen(address: &Address, error: &io::Error) -> Error {
    let advice = match error.kind() {
        io::ErrorKind::AddrInUse => "stop the other program or rank 0 that has the port, or choose another",
        io::ErrorKind::AddrNotAvailable => "name an address of rank 0's host",
        io::ErrorKind::PermissionDenied => "choose a port above 1023",
        _ => return Error::io(format_args!("listen at the rendezvous {address}"), error),
    };
    let message = format!("rank 0 cannot listen at {address}: {error}; {advice} in ALLHANDS_RENDEZVOUS");
    Error::new(ErrorKind::Config, message)
}

#[cfg(all(test, feature = "zstd"))]
mod tests {
    use super::*;

    #[test]
    fn a_long_reply_is_compressed_and_expands_only_within_its_limit() {
        let table = |ranks| Reply::Formed { id: NO_JOB, table: vec![Card::new(&[], LAST_WORD); ranks] };
        assert!(table(4).packed().is_none());
        let (plain, packed) = (table(400).to_bytes(), || table(400).packed().unwrap());
        assert!(packed().to_bytes().len() < plain.len() / 5);
        assert_eq!(packed().unpacked(plain.len()).unwrap().to_bytes(), plain);
        assert!(packed().unpacked(plain.len() - 1).is_err());
    }
}
