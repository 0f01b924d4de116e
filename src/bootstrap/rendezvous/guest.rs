//! The rendezvous as every rank but 0 sees it.

use std::{io, net::SocketAddr, time::Duration};

use humantime::format_duration;
use socket2::SockRef;
use tokio::{
    net::TcpStream,
    time::{Instant, timeout, timeout_at},
};

use super::{Claim, Equip, Job, LAST_WORD, MAX_CLAIM, NO_JOB, Reply, Route};
use crate::{
    Error, ErrorKind, Result,
    bootstrap::{address::Address, clock::Backoff, settings::Settings},
    error::is_out_of_descriptors,
    transport::{
        handshake::HandshakeError,
        record::{receive, send},
        tcp_connect,
    },
};

/// Outlasts two lost connection requests. An address that swallows them must not keep the others from being tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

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
    address: &'a Address,
    deadline: Instant,
    equip: Equip<'a>,
}

/// Calls rank 0 until it answers or `deadline` passes.
pub async fn attend(settings: &Settings, address: &Address, deadline: Instant, equip: Equip<'_>) -> Result<Job> {
    let guest = Guest { settings, address, deadline, equip };
    let mut backoff = Backoff::new();
    let mut last_fault = "no answer".to_owned();
    while let Ok(called) = timeout_at(deadline, guest.call()).await {
        let outcome = match called {
            Ok(stream) => guest.claim(stream).await,
            Err(setback) => Err(setback),
        };
        match outcome {
            Ok(job) => return Ok(job),
            Err(Setback::Final(error)) => return Err(error),
            Err(Setback::Passing(error)) => last_fault = error.to_string(),
        }
        if timeout_at(deadline, backoff.pause()).await.is_err() || Instant::now() >= deadline {
            break;
        }
    }
    let (rank, waited) = (settings.rank, format_duration(settings.join_timeout));
    let message = format!(
        "rank {rank} did not find rank 0 at {address} within {waited} ({last_fault}); \
         check that it runs and can be reached there, or raise ALLHANDS_JOIN_TIMEOUT"
    );
    Err(Error::blaming(ErrorKind::Timeout, [0], message))
}

impl Guest<'_> {
    /// Tries each address of the rendezvous once. The name is looked up afresh: it may appear only when rank 0 starts.
    async fn call(&self) -> Result<TcpStream, Setback> {
        let mut first_fault = None;
        for address in self.address.resolve().await? {
            match self.call_at(address).await {
                Err(Setback::Passing(error)) => first_fault = first_fault.or(Some(error)),
                outcome => return outcome,
            }
        }
        Err(first_fault.unwrap_or_else(|| io::Error::other("the name has no address")).into())
    }

    async fn call_at(&self, address: SocketAddr) -> Result<TcpStream, Setback> {
        let connecting = timeout(CONNECT_TIMEOUT, tcp_connect(address, self.settings.socket_buffer));
        let mut stream = connecting.await.map_err(io::Error::from)??;
        // A call to a free local port can be given that very port, and reach itself. A reset frees it for rank 0.
        if stream.local_addr()? == stream.peer_addr()? {
            SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
            return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        }
        match self.settings.identity(NO_JOB).dial(&mut stream).await {
            Ok(hello) if hello.job == NO_JOB => Ok(stream),
            Ok(hello) => {
                Err(self.refused(format!("rank {} of a job that has formed already has that port", hello.rank)))
            }
            Err(HandshakeError::Io(error)) => Err(error.into()),
            Err(HandshakeError::Stranger) => {
                Err(self.refused(format!("{}; check ALLHANDS_RENDEZVOUS", HandshakeError::Stranger)))
            }
            Err(mismatch) => Err(self.refused(mismatch.to_string())),
        }
    }

    /// Hands in this rank's card, and waits for the table.
    async fn claim(&self, mut stream: TcpStream) -> Result<Job, Setback> {
        let interface = self.address.interface_for(stream.local_addr()?.ip().to_canonical());
        let route = Route { interface, rendezvous: stream.peer_addr()?.ip() };
        let (backends, card) = (self.equip)(route).map_err(Setback::Final)?;
        let patience_ms = self.deadline.saturating_duration_since(Instant::now()).as_millis() as u64;
        let size = self.settings.size;
        let exchange = async {
            send(&mut stream, &Claim { card, patience_ms }).await?;
            let limit = size.saturating_mul(MAX_CLAIM);
            receive::<Reply>(&mut stream, limit).await?.unpacked(limit).map_err(io::Error::other)
        };
        let error = match timeout_at(self.deadline + LAST_WORD, exchange).await.map_err(io::Error::from)?? {
            Reply::Formed { id, table } if table.len() == size => return Ok(Job { id, table, backends }),
            Reply::Formed { table, .. } => {
                let message = format!("rank 0 sent a table of {} ranks for a job of {size}", table.len());
                Error::blaming(ErrorKind::Protocol, [0], message)
            }
            Reply::Packed { .. } => Error::blaming(ErrorKind::Protocol, [0], "rank 0 compressed its reply twice"),
            Reply::Refused { reason } => return Err(self.refused(reason)),
            Reply::TimedOut { missing, message } => Error::blaming(ErrorKind::Timeout, missing, message),
            Reply::Failed { reason } => Error::blaming(ErrorKind::PeerFailed, [0], format!("rank 0 failed: {reason}")),
        };
        Err(Setback::Final(error))
    }

    fn refused(&self, reason: String) -> Setback {
        let message = format!("rank {} was refused at {}: {reason}", self.settings.rank, self.address);
        Setback::Final(Error::new(ErrorKind::Refused, message))
    }
}
