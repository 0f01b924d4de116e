//! Dials other ranks: the overlay while joining, and whichever the executor asks for.

use std::{io, time::Duration};

use futures::{FutureExt, StreamExt, TryStreamExt, stream::FuturesUnordered};
use tokio::{io::AsyncReadExt, select, sync::mpsc::UnboundedReceiver, time::sleep};

use super::{Links, Peer, Verdict, overlay};
use crate::{
    Error, ErrorKind, Rank, Result,
    bootstrap::{
        clock::{Backoff, Deadline, before},
        listener::Contact,
        on_drop::OnDrop,
    },
    progress::ConnectorCommand::{self, Dial, Probe, Survey},
    protocol::Unreachable,
    transport::{
        Connection, Transport,
        handshake::{HandshakeError, Hello, Identity},
        record::send_bytes,
    },
    wire::Wire,
};

/// How long a notice that a rank has left is given to cross the overlay: a dozen hops, each waking a thread.
const NOTICE_DELAY: Duration = Duration::from_millis(250);

type Dialled<T> = Result<T, DialError>;

pub(super) enum DialError {
    /// The rank is not where this backend leads. Another may find it.
    NotThere(String),
    /// Likewise, but it may be there.
    NoAnswer(String),
    Final(Unreachable),
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            // This rank's own shortages must not be blamed on the other.
            Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM | libc::EADDRNOTAVAIL) => {
                Self::Final(Unreachable::Local(Error::io("open a link", &error)))
            }
            Some(libc::ECONNREFUSED | libc::ECONNRESET | libc::EPIPE) => Self::NotThere(error.to_string()),
            _ if error.kind() == io::ErrorKind::UnexpectedEof => Self::NotThere(error.to_string()),
            _ => Self::NoAnswer(error.to_string()),
        }
    }
}

fn has_no_route(error: &io::Error) -> bool {
    use io::ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    matches!(error.kind(), HostUnreachable | NetworkDown | NetworkUnreachable | TimedOut)
}

impl Links<'_> {
    /// Does what the executor asks for, until it drops its sender.
    pub async fn serve_requests(&self, requests: &mut UnboundedReceiver<ConnectorCommand>) {
        let (mut dials, mut probes, mut surveys) =
            (FuturesUnordered::new(), FuturesUnordered::new(), FuturesUnordered::new());
        loop {
            select! {
                request = requests.recv() => match request {
                    Some(Dial(rank)) => dials.push(self.fulfil(rank)),
                    Some(Probe(rank)) => probes.push(self.probe(rank)),
                    Some(Survey(op)) => surveys.push(self.survey().map(move |survey| (op, survey))),
                    None => return,
                },
                Some(()) = dials.next() => {}
                Some(()) = probes.next() => {}
                Some((op, survey)) = surveys.next() => self.events.surveyed(op, survey),
            }
        }
    }

    /// The executor is answered also if the connector stops first, even before the future's first poll.
    fn fulfil(&self, rank: Rank) -> impl Future<Output = ()> {
        let request = OnDrop::new((self, rank), |(links, rank)| links.answer_dial(rank, None));
        self.dial(rank).map(move |outcome| self.answer_dial(request.claim().1, outcome.err()))
    }

    fn answer_dial(&self, rank: Rank, failure: Option<Unreachable>) {
        if !self.peer(rank).is_some_and(|peer| peer.opened.initialized()) {
            let stopped = || Unreachable::Local(Error::new(ErrorKind::Closed, "this rank opens no more links"));
            self.events.unreachable(rank, failure.unwrap_or_else(stopped));
        }
    }

    /// Answers the requests that were never taken up, and takes no more.
    pub fn decline(&self, mut requests: UnboundedReceiver<ConnectorCommand>) {
        requests.close();
        while let Ok(request) = requests.try_recv() {
            if let Dial(rank) = request {
                self.answer_dial(rank, None);
            }
        }
    }

    /// Links this rank to its neighbours, which ends its joining. Both ends dial, so either notices if the other died.
    pub async fn dial_overlay(&self) -> Result<()> {
        let Hello { rank: ours, size, .. } = self.identity.hello;
        let is_late = || self.join_deadline.get().is_some_and(Deadline::has_passed);
        let link = async |rank| {
            let (kind, why) = match self.dial(rank).await {
                Ok(()) => return Ok(()),
                Err(Unreachable::Local(error)) => return Err(error),
                Err(Unreachable::Left) => (ErrorKind::PeerLeft, "it has shut down".into()),
                Err(Unreachable::Dismissed) => (ErrorKind::PeerFailed, "it counts this rank as failed".into()),
                Err(Unreachable::Gone(why) | Unreachable::Silent(why)) if is_late() => (ErrorKind::Timeout, why),
                Err(Unreachable::Gone(why) | Unreachable::Silent(why)) => (ErrorKind::PeerFailed, why),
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
            let message = format!("rank {} has no peer {rank} to link to", self.settings.rank);
            return Err(Unreachable::Local(Error::new(ErrorKind::InvalidArgument, message)));
        };
        let dialling = async {
            let outcome = before(self.expiry(), self.try_backends(rank, peer)).await;
            let failure = match outcome.unwrap_or_else(|| Err(DialError::NoAnswer("it did not answer in time".into())))
            {
                Ok(()) => return Ok(()),
                // It may have left because collectives have ended, and the notice of that names the true cause.
                Err(DialError::Final(Unreachable::Left)) => sleep(NOTICE_DELAY).map(|()| Unreachable::Left).await,
                Err(DialError::Final(failure)) => failure,
                Err(DialError::NotThere(why)) => sleep(NOTICE_DELAY).map(|()| Unreachable::Gone(why)).await,
                Err(DialError::NoAnswer(why)) => sleep(NOTICE_DELAY).map(|()| Unreachable::Silent(why)).await,
            };
            // Its own dial may be half-way to a link.
            let _setup = peer.setup.lock().await;
            if peer.opened.initialized() { Ok(()) } else { Err(failure) }
        };
        select! {
            biased;
            _ = peer.opened.wait() => Ok(()),
            outcome = dialling => outcome,
        }
    }

    async fn try_backends(&self, rank: Rank, peer: &Peer) -> Dialled<()> {
        let is_lower = self.settings.rank < rank;
        let _whole_dial = if is_lower { Some(peer.setup.lock().await) } else { None };
        let attempt = async |Contact { hello, backend, mut connection }| {
            expect_welcome(&mut connection, rank).await?;
            let _from_welcome = if is_lower { None } else { Some(peer.setup.lock().await) };
            if !peer.opened.initialized() {
                let link = async {
                    send_bytes(&mut connection, &[0]).await?;
                    connection.into_link(rank).await
                };
                let link = link.await.map_err(|error| match DialError::from(error) {
                    // It was there a moment ago, and may have hung up for a shortage of its own.
                    DialError::NotThere(why) => DialError::NoAnswer(why),
                    error => error,
                })?;
                self.open(peer, &hello, backend, link);
            }
            Ok(())
        };
        self.by_any_backend(&self.identity, rank, attempt).await
    }

    /// Shakes hands and makes the attempt by each backend that both have, in this rank's order, until one leads there.
    pub(super) async fn by_any_backend<T>(
        &self,
        ours: &Identity,
        rank: Rank,
        attempt: impl AsyncFn(Contact) -> Dialled<T>,
    ) -> Dialled<T> {
        let (mut faults, mut may_be_there) = (Vec::new(), false);
        for backend in &self.job.backends {
            let Some(address) = self.job.table[rank].address(backend.name()) else { continue };
            match async { attempt(self.shake_hands(ours, &**backend, address, rank).await?).await }.await {
                Err(DialError::NotThere(why)) => faults.push(format!("{}: {why}", backend.describe(address))),
                Err(DialError::NoAnswer(why)) => {
                    faults.push(format!("{}: {why}", backend.describe(address)));
                    may_be_there = true;
                }
                outcome => return outcome,
            }
        }
        Err(if may_be_there { DialError::NoAnswer } else { DialError::NotThere }(faults.join(", ")))
    }

    /// Calls again if the far end hangs up, as a full listener does. If that is because it died, the next call fails.
    async fn shake_hands(&self, ours: &Identity, backend: &dyn Transport, at: &[u8], rank: Rank) -> Dialled<Contact> {
        let mut backoff = Backoff::default();
        let why = loop {
            match backend.dial(at).await {
                Ok(mut connection) => match ours.dial(&mut *connection).await {
                    Ok(hello) => match self.recognise(&hello) {
                        Ok(_) if hello.rank == rank => {
                            return Ok(Contact { hello, backend: backend.name(), connection });
                        }
                        Ok(_) => break format!("rank {} answers in place of rank {rank}", hello.rank),
                        Err(why) => break format!("another process answers: {why}"),
                    },
                    Err(HandshakeError::Io(_)) => {}
                    Err(mismatch) => break format!("another process answers: {mismatch}"),
                },
                // A Unix socket's backlog is full.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                // A route that is down for a moment must not cost the job a rank.
                Err(error) if has_no_route(&error) && self.join_deadline.get().is_none() => {}
                Err(error) => return Err(error.into()),
            }
            backoff.pause().await;
        };
        Err(DialError::NotThere(why))
    }
}

async fn expect_welcome(connection: &mut Box<dyn Connection>, rank: Rank) -> Dialled<()> {
    let failure = match Verdict::from_bytes(&[connection.read_u8().await?]).map_err(io::Error::other)? {
        Verdict::Welcome => return Ok(()),
        Verdict::Left => Unreachable::Left,
        // A failure only if the link that won never opens at this end.
        Verdict::Crossed => Unreachable::Silent("its link to this rank broke as it was set up".into()),
        Verdict::CutOff => Unreachable::Dismissed,
        Verdict::Exhausted => {
            let message = format!("cannot open a link: rank {rank} is out of descriptors; raise its `ulimit -n`");
            Unreachable::Local(Error::blaming(ErrorKind::Io, [rank], message))
        }
        Verdict::Expelled => Unreachable::Gone("it has been cut off from the job".into()),
    };
    Err(DialError::Final(failure))
}
