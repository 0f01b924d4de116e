//! Dials other ranks: the overlay while joining, and whichever the executor asks for.

use std::{io, time::Duration};

use futures::{FutureExt, StreamExt, TryStreamExt, future::select_all, stream::FuturesUnordered};
use tokio::{io::AsyncReadExt, select, sync::mpsc::UnboundedReceiver, time::sleep};

use super::{Links, Peer, Verdict, overlay};
use crate::{
    Error, ErrorKind, Rank, Result,
    bootstrap::{
        clock::{Backoff, Deadline, NEVER, before},
        listener::Contact,
        on_drop::OnDrop,
    },
    progress::ConnectorCommand::{self, Dial, Probe, Survey},
    protocol::Unreachable,
    transport::{
        Connection, IN_MEMORY, Link, Transport,
        handshake::{HandshakeError, Hello, Identity},
        record::send_bytes,
        tcp,
    },
    wire::Wire,
};

/// How long a notice that a rank has left is given to cross the overlay: a dozen hops, each waking a thread.
const NOTICE_DELAY: Duration = Duration::from_millis(250);

/// The first call, and the latest few.
const CALLS_AT_ONCE: usize = 4;

pub(super) type Dialled<T> = Result<T, DialError>;

pub(super) enum DialError {
    /// The rank is not where this backend leads. Another may find it.
    NotThere(String),
    /// Likewise, but it may be there.
    NoAnswer(String),
    /// The connection broke, or went quiet. The next may do better.
    Interrupted(String),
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

impl Links<'_> {
    /// Does what the executor asks for, until it drops its sender.
    pub async fn serve_requests(
        &self,
        requests: &mut UnboundedReceiver<ConnectorCommand>,
        wanted: &mut UnboundedReceiver<(Rank, usize)>,
    ) {
        let mut reconnections = FuturesUnordered::new();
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
                Some((rank, stream)) = wanted.recv() => reconnections.push(self.reconnect(rank, stream)),
                Some(()) = reconnections.next() => {}
                Some(()) = dials.next() => {}
                Some(()) = probes.next() => {}
                Some((op, survey)) = surveys.next() => self.events.surveyed(op, survey),
            }
        }
    }

    /// Tells the executor when `rank` has exited, if this host's kernel can know.
    async fn probe(&self, rank: Rank) {
        let mut backoff = Backoff::default();
        while self.exits.is_in_sight(rank) {
            if self.exits.has_exited(rank) {
                return self.events.exited(rank);
            }
            backoff.pause().await;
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
                Err(Unreachable::Gone(why) | Unreachable::Lost(why) | Unreachable::Silent(why)) => {
                    (if is_late() { ErrorKind::Timeout } else { ErrorKind::PeerFailed }, why)
                }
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
            let mut why = self.no_answer_from(rank);
            let outcome = before(self.expiry(), self.keep_trying(rank, peer, &mut why)).await;
            let failure = match outcome.unwrap_or(Err(Unreachable::Silent(why))) {
                Ok(()) => return Ok(()),
                Err(failure @ (Unreachable::Local(_) | Unreachable::Dismissed)) => failure,
                // It may have left because collectives have ended, and the notice of that names the true cause.
                Err(failure) => sleep(NOTICE_DELAY).map(|()| failure).await,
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

    /// Names the address that a firewall would have to let through.
    pub(super) fn no_answer_from(&self, rank: Rank) -> String {
        let places = self.job.backends.iter().filter(|backend| backend.name() != IN_MEMORY || !self.is_remote(rank));
        let places = places.filter_map(|backend| Some(backend.describe(self.job.table[rank].address(backend.name())?)));
        format!("{}: it did not answer in time", Vec::from_iter(places).join(", "))
    }

    /// A refusal may be a firewall's, and over in a moment. While the job forms, it is likelier to be for good.
    async fn keep_trying(&self, rank: Rank, peer: &Peer, why: &mut String) -> Result<(), Unreachable> {
        let mut backoff = Backoff::default();
        loop {
            let mut is_refused = false;
            match self.try_backends(rank, peer).await {
                Ok(()) => return Ok(()),
                Err(DialError::Final(failure)) => return Err(failure),
                Err(DialError::NoAnswer(why)) => return Err(Unreachable::Silent(why)),
                Err(DialError::NotThere(fault)) => (*why, is_refused) = (fault, true),
                Err(DialError::Interrupted(fault)) => *why = fault,
            }
            if self.exits.has_exited(rank) {
                return Err(Unreachable::Gone(why.clone()));
            } else if is_refused && self.join_deadline.get().is_some() || self.events.is_reported(rank) {
                return Err(Unreachable::Lost(why.clone()));
            }
            self.events.disturbed(rank);
            backoff.pause_at_most(self.between_dials()).await;
        }
    }

    async fn try_backends(&self, rank: Rank, peer: &Peer) -> Dialled<()> {
        let is_lower = self.settings.rank < rank;
        let _whole_dial = if is_lower { Some(peer.setup.lock().await) } else { None };
        let attempt = async |Contact { hello, backend, mut connection }| {
            let failed = |error: DialError| match error {
                // It was there a moment ago, and may have hung up for a shortage of its own.
                DialError::NotThere(why) if !self.exits.has_exited(rank) => DialError::NoAnswer(why),
                error => error,
            };
            read_verdict(&mut connection, rank).await.map_err(failed)?;
            let _from_welcome = if is_lower { None } else { Some(peer.setup.lock().await) };
            if !peer.opened.initialized() {
                let link = self.confirm(peer, rank, backend, connection).await.map_err(|error| failed(error.into()))?;
                self.open(peer, &hello, backend, link);
            }
            Ok(())
        };
        self.by_any_backend(&self.identity, rank, attempt).await
    }

    async fn confirm(
        &self,
        peer: &Peer,
        rank: Rank,
        backend: &str,
        mut connection: Box<dyn Connection>,
    ) -> io::Result<Box<dyn Link>> {
        if backend != tcp::NAME {
            send_bytes(&mut connection, &[0]).await?;
            return connection.into_link(rank).await;
        }
        let has_zero_copy = self.request(self.session(peer, rank), rank, tcp::ORDERED, connection).await?;
        Ok(self.tcp_link(peer, rank, has_zero_copy.ok_or(io::ErrorKind::InvalidData)?))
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
            // Only up to the end of the handshake: past that, the link may already hold the rank's last messages.
            let is_pointless = self.until(|| self.exits.has_exited(rank) || self.events.is_reported(rank));
            let contact = before(is_pointless, self.reach(ours, &**backend, address, rank)).await;
            let outcome = match contact.unwrap_or_else(|| Err(DialError::NotThere("it did not answer".into()))) {
                Ok(contact) if backend.name() == tcp::NAME => self.while_not_quiet(attempt(contact)).await,
                Ok(contact) => attempt(contact).await,
                Err(error) => Err(error),
            };
            let why = match outcome {
                Err(DialError::NotThere(why)) => why,
                Err(DialError::NoAnswer(why)) => {
                    may_be_there = true;
                    why
                }
                // The next backend is no better a way there, and the pair would keep it.
                Err(DialError::Interrupted(why)) => {
                    return Err(DialError::Interrupted(format!("{}: {why}", backend.describe(address))));
                }
                outcome => return outcome,
            };
            faults.push(format!("{}: {why}", backend.describe(address)));
        }
        Err(if may_be_there { DialError::NoAnswer } else { DialError::NotThere }(faults.join(", ")))
    }

    /// A call that hangs may have been swallowed by a break that is over by now, or may only be slow. So it goes on, and
    /// others begin beside it.
    pub(super) async fn reach(
        &self,
        ours: &Identity,
        backend: &dyn Transport,
        at: &[u8],
        rank: Rank,
    ) -> Dialled<Contact> {
        // Within a host, what is slow is the host.
        let interval = if self.is_remote(rank) { self.between_dials() } else { self.quiet_time() };
        let mut calls = Vec::new();
        loop {
            if calls.len() == CALLS_AT_ONCE {
                drop(calls.remove(1));
            }
            calls.push(Box::pin(self.shake_hands(ours, backend, at, rank)));
            let interval = if self.join_deadline.get().is_some() { NEVER } else { interval.min(NEVER) };
            if let Some((outcome, ..)) = before(sleep(interval), select_all(&mut calls)).await {
                return outcome;
            }
        }
    }

    async fn shake_hands(&self, ours: &Identity, backend: &dyn Transport, at: &[u8], rank: Rank) -> Dialled<Contact> {
        let mut connection = backend.dial(at).await.map_err(|error| match (error.kind(), DialError::from(error)) {
            // A Unix socket's backlog is full. Or a route is down for a moment, which must not cost the job a rank.
            (kind, DialError::NoAnswer(why))
                if kind == io::ErrorKind::WouldBlock || self.join_deadline.get().is_none() =>
            {
                DialError::Interrupted(why)
            }
            (_, error) => error,
        })?;
        let why = match ours.dial(&mut *connection).await {
            Ok(hello) => match self.recognise(&hello) {
                Ok(_) if hello.rank == rank => return Ok(Contact { hello, backend: backend.name(), connection }),
                Ok(_) => format!("rank {} answers in place of rank {rank}", hello.rank),
                Err(why) => format!("another process answers: {why}"),
            },
            // A full listener hangs up. If the far end did so because it died, the next call is refused.
            Err(HandshakeError::Io(error)) => return Err(DialError::Interrupted(error.to_string())),
            Err(mismatch) => format!("another process answers: {mismatch}"),
        };
        Err(DialError::NotThere(why))
    }
}

/// Fails unless the acceptor takes the connection.
pub(super) async fn read_verdict(connection: &mut Box<dyn Connection>, rank: Rank) -> Dialled<Verdict> {
    let failure = match Verdict::from_bytes(&[connection.read_u8().await?]).map_err(io::Error::other)? {
        verdict @ (Verdict::Welcome | Verdict::Resuming) => return Ok(verdict),
        Verdict::Left => Unreachable::Left,
        // A failure only if the link that won never opens at this end.
        Verdict::Crossed => Unreachable::Silent("its link to this rank broke as it was set up".into()),
        Verdict::CutOff => Unreachable::Dismissed,
        Verdict::Exhausted => {
            let message = format!("cannot open a link: rank {rank} is out of descriptors; raise its `ulimit -n`");
            Unreachable::Local(Error::blaming(ErrorKind::Io, [rank], message))
        }
        Verdict::Expelled => Unreachable::Lost("it has been cut off from the job".into()),
    };
    Err(DialError::Final(failure))
}
