//! The rendezvous as every rank but 0 sees it.

use std::{fmt, io, net::SocketAddr, path::PathBuf, time::Duration};

use humantime::format_duration;
use socket2::SockRef;
use tokio::{
    task::spawn_blocking,
    time::{Instant, timeout, timeout_at},
};

use super::{
    exchange::{Claim, Job, Joiner, MAX_CLAIM, NO_JOB, REPLY_GRACE, Reply, Route},
    published::{PublishedAddress, read_file},
};
use crate::{
    Error, ErrorKind, Result,
    bootstrap::{address::Address, clock::Backoff},
    error::is_out_of_descriptors,
    transport::{
        Connection,
        handshake::HandshakeError,
        record::{receive, send},
        tcp_connect, tcp_connection,
    },
};

/// Outlasts two lost connection requests. An address that swallows them must not keep the others from being tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// How a client finds rank 0.
#[derive(Clone)]
pub enum ServerAddress {
    Given(Address),
    Published(PublishedAddress),
    /// It may be missing, or be left from an earlier run, until rank 0 has started.
    File(PathBuf),
}

impl fmt::Display for ServerAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Given(address) => address.fmt(f),
            Self::Published(published) => published.fmt(f),
            Self::File(path) => write!(f, "the address in {}", path.display()),
        }
    }
}

/// A connection on which rank 0 has proved the secret.
type Call = (Box<dyn Connection>, Route);

enum Failure {
    /// Rank 0 may not have started yet, or may be too busy.
    Transient(io::Error),
    Final(Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        if is_out_of_descriptors(&error) {
            Self::Final(Error::io("call the rendezvous", &error))
        } else {
            Self::Transient(error)
        }
    }
}

pub struct Client<'a> {
    pub joiner: &'a Joiner<'a>,
    pub server: ServerAddress,
}

impl Client<'_> {
    /// Calls rank 0 until it answers or the deadline passes.
    pub async fn join(&self) -> Result<Job> {
        let Self { joiner: &Joiner { settings, deadline, .. }, ref server } = *self;
        let mut backoff = Backoff::default();
        let mut last_fault = "no answer".to_owned();
        while let Ok(called) = timeout_at(deadline, self.call()).await {
            // Outside the timeout: the reply that names the missing ranks comes just after the deadline.
            match async { self.claim(called?).await }.await {
                Ok(job) => return Ok(job),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Transient(error)) => {
                    let fault = error.to_string();
                    if fault != last_fault {
                        tracing::debug!(rank = settings.rank, fault, "waiting for rank 0");
                    }
                    last_fault = fault;
                }
            }
            if timeout_at(deadline, backoff.pause()).await.is_err() || Instant::now() >= deadline {
                break;
            }
        }
        let (rank, waited) = (settings.rank, format_duration(settings.join_timeout));
        let message = format!(
            "rank {rank} did not find rank 0 at {server} within {waited} ({last_fault}); \
             check that it runs and can be reached there, or raise ALLHANDS_JOIN_TIMEOUT"
        );
        Err(Error::blaming(ErrorKind::Timeout, [0], message))
    }

    /// Tries each address of the rendezvous once. The name is looked up afresh: it may appear only when rank 0 starts.
    async fn call(&self) -> Result<Call, Failure> {
        let rendezvous = match self.server.clone() {
            ServerAddress::Given(address) => PublishedAddress { address, fallbacks: Vec::new() },
            ServerAddress::Published(published) => published,
            ServerAddress::File(path) => spawn_blocking(move || read_file(&path)).await.map_err(io::Error::from)??,
        };
        let mut first_fault = None;
        for address in rendezvous.resolve().await? {
            match self.call_at(&rendezvous.address, address).await {
                Err(Failure::Transient(error)) => first_fault = first_fault.or(Some(error)),
                outcome => return outcome,
            }
        }
        Err(first_fault.unwrap_or_else(|| io::Error::other("the name has no address")).into())
    }

    async fn call_at(&self, rendezvous: &Address, address: SocketAddr) -> Result<Call, Failure> {
        let connecting = timeout(CONNECT_TIMEOUT, tcp_connect(address, self.joiner.settings.socket_buffer));
        let stream = connecting.await.map_err(io::Error::from)??;
        // A call to a free local port can be given that very port, and reach itself. A reset frees it for rank 0.
        if stream.local_addr()? == stream.peer_addr()? {
            SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
            return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        }
        let interface = rendezvous.interface_for(stream.local_addr()?.ip().to_canonical());
        let route = Route { interface, rendezvous: stream.peer_addr()?.ip() };
        let mut connection = tcp_connection(stream, self.joiner.settings.tls.as_ref());
        let identity = self.joiner.settings.identity(NO_JOB);
        let handshake = identity.dial(&mut *connection);
        let outcome = match self.server {
            ServerAddress::Given(_) => handshake.await,
            // What has the port of an earlier run, or at a wrong fallback address, may never answer.
            _ => timeout(CONNECT_TIMEOUT, handshake).await.map_err(io::Error::from)?,
        };
        let occupant = match outcome {
            Ok(hello) if hello.job == NO_JOB => return Ok((connection, route)),
            Ok(hello) => format!("rank {} of a job that has formed already has that port", hello.rank),
            Err(HandshakeError::Stranger) => HandshakeError::Stranger.to_string(),
            Err(HandshakeError::Io(error)) => return Err(error.into()),
            Err(mismatch) => return Err(self.refused(mismatch.to_string())),
        };
        Err(match self.server {
            ServerAddress::Given(_) => self.refused(format!("{occupant}; check ALLHANDS_RENDEZVOUS")),
            _ => io::Error::other(occupant).into(),
        })
    }

    /// Sends this rank's address record, and waits for the table.
    async fn claim(&self, (mut connection, route): Call) -> Result<Job, Failure> {
        let (record, backends) = (self.joiner.open)(route).map_err(Failure::Final)?;
        let time_left_ms = self.joiner.deadline.saturating_duration_since(Instant::now()).as_millis() as u64;
        let size = self.joiner.settings.size;
        let exchange = async {
            send(&mut connection, &Claim { record, time_left_ms }).await?;
            let limit = size.saturating_mul(MAX_CLAIM);
            receive::<Reply>(&mut connection, limit).await?.decompressed(limit).map_err(io::Error::other)
        };
        let error = match timeout_at(self.joiner.deadline + REPLY_GRACE, exchange).await.map_err(io::Error::from)?? {
            Reply::Formed { id, table } if table.len() == size => return Ok(Job { id, table, backends }),
            Reply::Formed { table, .. } => {
                let message = format!("rank 0 sent a table of {} ranks for a job of {size}", table.len());
                Error::blaming(ErrorKind::Protocol, [0], message)
            }
            Reply::Compressed { .. } => Error::blaming(ErrorKind::Protocol, [0], "rank 0 compressed its reply twice"),
            Reply::Refused { reason } => return Err(self.refused(reason)),
            Reply::TimedOut { missing, message } => Error::blaming(ErrorKind::Timeout, missing, message),
            Reply::Failed { reason } => Error::blaming(ErrorKind::PeerFailed, [0], format!("rank 0 failed: {reason}")),
        };
        Err(Failure::Final(error))
    }

    fn refused(&self, reason: String) -> Failure {
        let message = format!("rank {} was refused at {}: {reason}", self.joiner.settings.rank, self.server);
        Failure::Final(Error::new(ErrorKind::Refused, message))
    }
}
