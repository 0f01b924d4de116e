//! The rendezvous as every rank but 0 sees it.

use std::{fmt, io, net::SocketAddr, path::PathBuf, time::Duration};

use humantime::format_duration;
use socket2::SockRef;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Claim, Equip, Job, LAST_WORD, MAX_CLAIM, NO_JOB, Reply, Route, notice::Notice, whereabouts::Whereabouts};
use crate::{
    Error, ErrorKind, Result,
    bootstrap::{address::Address, clock::Backoff, settings::Settings},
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

/// How a guest finds rank 0.
pub enum Lead {
    Given(Address),
    Posted(Whereabouts),
    /// It may be missing, or be left from an earlier run, until rank 0 has started.
    File(PathBuf),
}

impl fmt::Display for Lead {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Given(address) => address.fmt(f),
            Self::Posted(whereabouts) => whereabouts.fmt(f),
            Self::File(path) => write!(f, "the address in {}", path.display()),
        }
    }
}

/// A connection on which rank 0 has proved the secret.
struct Call {
    connection: Box<dyn Connection>,
    route: Route,
}

enum Setback {
    /// Rank 0 may not have started yet, or may be too busy.
    Passing(io::Error),
    Final(Error),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        if is_out_of_descriptors(&error) {
            Self::Final(Error::io("call the rendezvous", &error))
        } else {
            Self::Passing(error)
        }
    }
}

struct Guest<'a> {
    settings: &'a Settings,
    lead: &'a Lead,
    deadline: Instant,
    equip: Equip<'a>,
}

/// Calls rank 0 until it answers or `deadline` passes.
pub async fn attend(settings: &Settings, lead: Lead, deadline: Instant, equip: Equip<'_>) -> Result<Job> {
    let guest = Guest { settings, lead: &lead, deadline, equip };
    let mut backoff = Backoff::new();
    let mut last_fault = "no answer".to_owned();
    while let Ok(called) = timeout_at(deadline, guest.call()).await {
        let outcome = match called {
            Ok(call) => guest.claim(call).await,
            Err(setback) => Err(setback),
        };
        match outcome {
            Ok(job) => return Ok(job),
            Err(Setback::Final(error)) => return Err(error),
            Err(Setback::Passing(error)) => {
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
        "rank {rank} did not find rank 0 at {lead} within {waited} ({last_fault}); \
         check that it runs and can be reached there, or raise ALLHANDS_JOIN_TIMEOUT"
    );
    Err(Error::blaming(ErrorKind::Timeout, [0], message))
}

impl Guest<'_> {
    /// Tries each address of the rendezvous once. The name is looked up afresh: it may appear only when rank 0 starts.
    async fn call(&self) -> Result<Call, Setback> {
        let rendezvous = match self.lead {
            Lead::Given(address) => address.clone().into(),
            Lead::Posted(whereabouts) => whereabouts.clone(),
            Lead::File(path) => Notice::read(path.clone()).await?,
        };
        let mut first_fault = None;
        for address in rendezvous.resolve().await? {
            match self.call_at(&rendezvous.address, address).await {
                Err(Setback::Passing(error)) => first_fault = first_fault.or(Some(error)),
                outcome => return outcome,
            }
        }
        Err(first_fault.unwrap_or_else(|| io::Error::other("the name has no address")).into())
    }

    async fn call_at(&self, rendezvous: &Address, address: SocketAddr) -> Result<Call, Setback> {
        let connecting = timeout(CONNECT_TIMEOUT, tcp_connect(address, self.settings.socket_buffer));
        let stream = connecting.await.map_err(io::Error::from)??;
        // A call to a free local port can be given that very port, and reach itself. A reset frees it for rank 0.
        if stream.local_addr()? == stream.peer_addr()? {
            SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
            return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        }
        let interface = rendezvous.interface_for(stream.local_addr()?.ip().to_canonical());
        let route = Route { interface, rendezvous: stream.peer_addr()?.ip() };
        let mut connection = tcp_connection(stream, self.settings.tls.as_ref());
        let identity = self.settings.identity(NO_JOB);
        let handshake = identity.dial(&mut *connection);
        let outcome = match self.lead {
            Lead::Given(_) => handshake.await,
            // What has the port of an earlier run, or at a wrong spare address, may never answer.
            Lead::Posted(_) | Lead::File(_) => timeout(CONNECT_TIMEOUT, handshake).await.map_err(io::Error::from)?,
        };
        let occupant = match outcome {
            Ok(hello) if hello.job == NO_JOB => return Ok(Call { connection, route }),
            Ok(hello) => format!("rank {} of a job that has formed already has that port", hello.rank),
            Err(HandshakeError::Stranger) => HandshakeError::Stranger.to_string(),
            Err(HandshakeError::Io(error)) => return Err(error.into()),
            Err(mismatch) => return Err(self.refused(mismatch.to_string())),
        };
        Err(match self.lead {
            Lead::Given(_) => self.refused(format!("{occupant}; check ALLHANDS_RENDEZVOUS")),
            Lead::Posted(_) | Lead::File(_) => io::Error::other(occupant).into(),
        })
    }

    /// Hands in this rank's card, and waits for the table.
    async fn claim(&self, Call { mut connection, route }: Call) -> Result<Job, Setback> {
        let (backends, card) = (self.equip)(route).map_err(Setback::Final)?;
        let patience_ms = self.deadline.saturating_duration_since(Instant::now()).as_millis() as u64;
        let size = self.settings.size;
        let exchange = async {
            send(&mut connection, &Claim { card, patience_ms }).await?;
            let limit = size.saturating_mul(MAX_CLAIM);
            receive::<Reply>(&mut connection, limit).await?.unpacked(limit).map_err(io::Error::other)
        };
        let error = match timeout_at(self.deadline + LAST_WORD, exchange).await.map_err(io::Error::from)?? {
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
        Err(Setback::Final(error))
    }

    fn refused(&self, reason: String) -> Setback {
        let message = format!("rank {} was refused at {}: {reason}", self.settings.rank, self.lead);
        Setback::Final(Error::new(ErrorKind::Refused, message))
    }
}
