//! Dials other ranks: the overlay while joining, and whichever the executor asks for.

use std::{io, time::Duration};

use futures::FutureExt;
use futures::{StreamExt, TryStreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    select,
    sync::mpsc::UnboundedReceiver,
    time::{Instant, sleep, timeout_at},
};

use super::{Links, Peer, Verdict, overlay};
use crate::{
    Error, ErrorKind, Rank, Result,
    bootstrap::clock::Backoff,
    progress::Unreachable,
    transport::{
        Connection, Transport,
        handshake::{HandshakeError, Hello},
    },
    wire::Wire,
};

/// How long a notice that a rank has left is given to cross the overlay: a dozen hops, each waking a thread.
const NOTICE_DELAY: Duration = Duration::from_millis(250);

enum Miss {
    /// This backend did not lead to the rank. Another may.
    NoAnswer(String),
    Final(Unreachable),
}

impl From<io::Error> for Miss {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            // This rank's own shortages must not be blamed on the other.
            Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM | libc::EADDRNOTAVAIL) => {
                Self::Final(Unreachable::Local(Error::io("open a link", &error)))
            }
            _ => Self::NoAnswer(error.to_string()),
        }
    }
}

/// A request of the executor. It is answered when dropped, so also when the connector stops first.
struct Request<'a> {
    links: &'a Links<'a>,
    rank: Rank,
    failure: Option<Unreachable>,
}

impl Request<'_> {
    async fn fulfil(mut self) {
        self.failure = self.links.dial(self.rank).await.err();
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        if !self.links.peer(self.rank).is_some_and(|peer| peer.opened.initialized()) {
            let stopped = || Unreachable::Local(Error::new(ErrorKind::Closed, "this rank opens no more links"));
            self.links.board.unreachable(self.rank, self.failure.take().unwrap_or_else(stopped));
        }
    }
}

impl Links<'_> {
    /// Dials each rank that the executor asks for, until it drops its sender.
    pub async fn dial_on_request(&self, requests: &mut UnboundedReceiver<Rank>) {
        let mut dials = FuturesUnordered::new();
        loop {
            select! {
                request = requests.recv() => match request {
                    Some(rank) => dials.push(Request { links: self, rank, failure: None }.fulfil()),
                    None => return,
                },
                Some(()) = dials.next() => {}
            }
        }
    }

    /// Answers the requests that were never taken up, and takes no more.
    pub fn decline(&self, mut requests: UnboundedReceiver<Rank>) {
        requests.close();
        while let Ok(rank) = requests.try_recv() {
            drop(Request { links: self, rank, failure: None });
        }
    }

    /// Links this rank to its neighbours, which ends its joining. Both ends dial, so either notices if the other died.
    pub async fn dial_overlay(&self) -> Result<()> {
        let (Hello { rank: ours, size, .. }, deadline) = (self.identity.hello, self.deadline());
        let link = async |rank| {
            let (kind, why) = match self.dial(rank).await {
                Ok(()) => return Ok(()),
                Err(Unreachable::Local(error)) => return Err(error),
                Err(Unreachable::Left) => (ErrorKind::PeerLeft, "it has shut down".into()),
                Err(Unreachable::Gone(why)) if Instant::now() >= deadline => (ErrorKind::Timeout, why),
                Err(Unreachable::Gone(why)) => (ErrorKind::PeerFailed, why),
            };
            let message = format!(
                "rank {ours} cannot link to rank {rank}, which came to the rendezvous: {why}; \
                 check that it still runs, and that no firewall is in between"
            );
            Err(Error::blaming(kind, [rank], message))
        };
        overlay(ours, size).into_iter().map(link).collect::<FuturesUnordered<_>>().try_collect::<()>().await?;
        self.join_deadline.set(None);
        Ok(())
    }

    /// Succeeds once `rank` is opened, by this dial or by one of its own.
    async fn dial(&self, rank: Rank) -> Result<(), Unreachable> {
        let Some(peer) = self.peer(rank) else {
            let message = format!("rank {} has no peer {rank} to link to", self.identity.hello.rank);
            return Err(Unreachable::Local(Error::new(ErrorKind::InvalidArgument, message)));
        };
        let dialling = async {
            let outcome = timeout_at(self.deadline(), self.try_backends(rank, peer)).await;
            let failure = match outcome.unwrap_or_else(|_| Err(Miss::NoAnswer("it did not answer in time".into()))) {
                Ok(()) => return Ok(()),
                // It may have left because collectives have ended, and the notice of that names the true cause.
                Err(Miss::Final(Unreachable::Left)) => sleep(NOTICE_DELAY).map(|()| Unreachable::Left).await,
                Err(Miss::Final(failure)) => failure,
                Err(Miss::NoAnswer(why)) => {
                    sleep(NOTICE_DELAY).await;
                    Unreachable::Gone(why)
                }
            };
            // Its own dial may be half-way to a link.
            let _turn = peer.turn.lock().await;
            if peer.opened.initialized() { Ok(()) } else { Err(failure) }
        };
        select! {
            biased;
            _ = peer.opened.wait() => Ok(()),
            outcome = dialling => outcome,
        }
    }

    async fn try_backends(&self, rank: Rank, peer: &Peer) -> Result<(), Miss> {
        let is_lower = self.identity.hello.rank < rank;
        let _whole_dial = if is_lower { Some(peer.turn.lock().await) } else { None };
        let mut faults = Vec::new();
        for backend in &self.job.backends {
            let Some(address) = self.job.table[rank].address(backend.name()) else { continue };
            let attempt = async {
                let (hello, mut connection) = self.get_welcome(&**backend, address, rank).await?;
                let _from_welcome = if is_lower { None } else { Some(peer.turn.lock().await) };
                if !peer.opened.initialized() {
                    connection.write_u8(0).await?;
                    self.open(peer, &hello, backend.name(), connection.into_link(rank).await?);
                }
                Ok(())
            };
            match attempt.await {
                Err(Miss::NoAnswer(why)) => faults.push(format!("{}: {why}", backend.name())),
                outcome => return outcome,
            }
        }
        Err(Miss::NoAnswer(faults.join(", ")))
    }

    async fn get_welcome(
        &self,
        backend: &dyn Transport,
        address: &[u8],
        rank: Rank,
    ) -> Result<(Hello, Box<dyn Connection>), Miss> {
        let (hello, mut connection) = self.shake_hands(backend, address).await?;
        self.recognise(&hello).map_err(|why| Miss::NoAnswer(format!("another process answers: {why}")))?;
        if hello.rank != rank {
            return Err(Miss::NoAnswer(format!("rank {} answers in place of rank {rank}", hello.rank)));
        }
        let failure = match Verdict::from_bytes(&[connection.read_u8().await?]).map_err(io::Error::other)? {
            Verdict::Welcome => return Ok((hello, connection)),
            Verdict::Left => Unreachable::Left,
            // A failure only if the link that won never opens at this end.
            Verdict::Crossed => Unreachable::Gone("its link to this rank broke as it was set up".into()),
            Verdict::CutOff => Unreachable::Gone("it counts this rank as departed, and has cut it off".into()),
        };
        Err(Miss::Final(failure))
    }

    /// Calls again if the far end hangs up, as a crowded door does. If that is because it died, the next call fails.
    async fn shake_hands(&self, backend: &dyn Transport, address: &[u8]) -> Result<(Hello, Box<dyn Connection>), Miss> {
        let mut backoff = Backoff::new();
        loop {
            match backend.dial(address).await {
                Ok(mut connection) => match self.identity.dial(&mut connection).await {
                    Ok(hello) => return Ok((hello, connection)),
                    Err(HandshakeError::Io(_)) => {}
                    Err(mismatch) => return Err(Miss::NoAnswer(format!("another process answers: {mismatch}"))),
                },
                // A Unix socket's backlog is full.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error.into()),
            }
            backoff.pause().await;
        }
    }
}
