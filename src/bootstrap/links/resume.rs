//! The connections of TCP links: the first of each, those that replace it, and those beside it.
//!
//! After the verdict the dialler says which stream a connection is for. The acceptor hands it to its link before it
//! answers, so the end that is told of a new connection by the end of the old one is always the one that dialled.

use std::{io, mem, sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    Links, Peer, Verdict,
    dial::{DialError, Dialled, read_verdict},
};
use crate::{
    Rank,
    bootstrap::clock::{Backoff, before, sleep_awake},
    protocol::{Unreachable, are_neighbours},
    transport::{
        Connection, Link, Transport,
        record::{receive, send},
        tcp::{self, Attempt, Demand, NewConnection, ORDERED, Route, STREAMS, Session, TcpLink},
    },
    wire::{Wire, wire_enum, wire_struct},
};

/// Both ranks usually find a connection broken at once. The higher gives the lower this long to replace it.
const HIGHER_RANK_WAITS: Duration = Duration::from_millis(20);

wire_struct! {
    #[derive(Default)]
    pub struct Request {
        pub stream: u8,
        pub number: u64,
        /// Frames wait for this connection, so it is taken whatever the descriptors.
        pub is_needed: bool,
        /// The dialler's own. A proxy calls from another.
        pub port: u16,
    }
}

wire_enum! {
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Reply {
        0 => Direct,
        1 => Relayed,
        /// The acceptor has no descriptors to spare for bulk connections.
        2 => Declined,
    }
}

enum Outcome {
    /// The stream has a connection, or has no use for one any more.
    Settled,
    Declined,
}

fn socket(connection: &dyn Connection) -> io::Result<&tokio::net::TcpStream> {
    connection.socket().ok_or_else(|| io::ErrorKind::NotConnected.into())
}

impl Links<'_> {
    pub(super) fn session<'a>(&self, peer: &'a Peer, rank: Rank) -> &'a Arc<Session> {
        peer.session.get_or_init(|| {
            let wanted = self.wanted.clone();
            // It fails only once the connector has stopped.
            Session::new(self.bulk_links.clone(), move |stream| wanted.send((rank, stream)).unwrap_or(()))
        })
    }

    /// The link that takes what is offered to the session with `rank`.
    pub(super) fn tcp_link(&self, peer: &Peer, rank: Rank, has_zero_copy: bool) -> Box<dyn Link> {
        let (is_remote, timing) = (self.is_remote(rank), self.settings.timing());
        let keeps_idle_connection =
            !self.exits.is_in_sight(rank) && are_neighbours(self.settings.rank, rank, self.settings.size);
        let [quiet_ticks, longest_break_ticks] =
            [self.quiet_time(), timing.longest_break()].map(|time| time.div_duration_f64(timing.tick()).ceil() as u32);
        let route = Route { is_remote, keeps_idle_connection, has_zero_copy, quiet_ticks, longest_break_ticks };
        Box::new(TcpLink::new(self.session(peer, rank).clone(), route))
    }

    pub(super) fn is_remote(&self, rank: Rank) -> bool {
        !self.job.table[rank].shares_host_with(&self.job.table[self.settings.rank])
    }

    /// A connection that is quiet for this long is replaced, which leaves time for a few tries.
    pub(super) fn quiet_time(&self) -> Duration {
        self.settings.peer_timeout / 4
    }

    /// The dialler's part after the verdict. Says whether the connection has zero-copy sends, unless it was declined.
    pub(super) async fn request(
        &self,
        session: &Session,
        rank: Rank,
        stream: usize,
        mut connection: Box<dyn Connection>,
    ) -> io::Result<Option<bool>> {
        let (number, is_needed) = (session.next_number(stream), session.demand(stream) == Demand::Needed);
        let port = socket(&*connection)?.local_addr()?.port();
        send(&mut connection, &Request { stream: stream as u8, number, is_needed, port }).await?;
        let reply = receive(&mut connection, 1).await?;
        if reply == Reply::Declined {
            return Ok(None);
        }
        let attempt = Attempt { number, is_by_lower_rank: self.settings.rank < rank };
        self.offer(session, rank, stream, attempt, reply, connection).map(Some)
    }

    /// The acceptor's part, likewise. It does not wait between its answer and its offer.
    pub(super) async fn reply(
        &self,
        session: &Session,
        rank: Rank,
        mut connection: Box<dyn Connection>,
    ) -> io::Result<Option<bool>> {
        let request = receive(&mut connection, Request::default().to_bytes().len());
        // A dial that was cut off halfway may hold the pair's lock, which the next one needs.
        let Request { stream, number, is_needed, port } =
            before(self.quiet_expiry(), request).await.ok_or(io::ErrorKind::TimedOut)??;
        let stream = Some(usize::from(stream)).filter(|&stream| stream < STREAMS).ok_or(io::ErrorKind::InvalidData)?;
        let reply = match socket(&*connection)?.peer_addr()?.port() == port {
            _ if !session.has_room_for(stream) && !is_needed => Reply::Declined,
            true => Reply::Direct,
            false => Reply::Relayed,
        };
        send(&mut connection, &reply).await?;
        let attempt = Attempt { number, is_by_lower_rank: rank < self.settings.rank };
        (reply != Reply::Declined).then(|| self.offer(session, rank, stream, attempt, reply, connection)).transpose()
    }

    fn offer(
        &self,
        session: &Session,
        rank: Rank,
        stream: usize,
        attempt: Attempt,
        reply: Reply,
        connection: Box<dyn Connection>,
    ) -> io::Result<bool> {
        tcp::tune(socket(&*connection)?, self.is_remote(rank), self.settings.peer_timeout);
        let pipe = connection.into_pipe()?;
        let has_zero_copy = pipe.has_zero_copy();
        session.offer(stream, attempt, NewConnection { pipe, is_direct: reply == Reply::Direct });
        self.events.flush(rank);
        Ok(has_zero_copy)
    }

    /// Dials for as long as a stream of the link to `rank` wants a connection, or until the link is lost.
    pub(super) async fn reconnect(&self, rank: Rank, stream: usize) {
        let session = self.session(&self.peers[rank], rank);
        let (mut backoff, mut why, mut has_waited) = (Backoff::default(), None, false);
        while session.keep_dialling(stream) {
            if let Some(loss) = self.loss(session, rank, stream, why.as_deref()) {
                return self.events.lost(rank, loss);
            }
            let pause = self.pause_before_dialling(session, rank, stream);
            if !mem::replace(&mut has_waited, true) && !pause.is_zero() {
                sleep(pause).await;
                continue;
            }
            match self.dial_again(session, rank, stream).await {
                Ok(Outcome::Settled) => (backoff, why, has_waited) = Default::default(),
                Ok(Outcome::Declined) => sleep(self.quiet_time()).await,
                Err(DialError::Final(Unreachable::Local(error))) => why = Some(error.to_string()),
                Err(DialError::Final(loss)) => return self.events.lost(rank, loss),
                Err(DialError::NotThere(why)) if self.looks_crashed(session, rank) => {
                    return self.events.lost(rank, Unreachable::Lost(format!("its connections have closed ({why})")));
                }
                Err(DialError::NotThere(fault) | DialError::NoAnswer(fault) | DialError::Interrupted(fault)) => {
                    let (backend, address) = self.tcp_to(rank);
                    why = Some(format!("{}: {fault}", backend.describe(address)));
                }
            }
            if why.is_some() {
                // A bulk or idle connection that cannot be had says little about the way there.
                session.is_down().then(|| self.events.disturbed(rank));
                backoff.pause_at_most(self.between_dials()).await;
            }
        }
    }

    /// Why there is no point in dialling, if so. `why` is how the last dial failed.
    fn loss(&self, session: &Session, rank: Rank, stream: usize, why: Option<&str>) -> Option<Unreachable> {
        // Until the ordered stream has ended, it may hold the rank's last messages.
        if session.is_down() && self.exits.has_exited(rank) {
            return Some(Unreachable::Gone("its process has ended without a goodbye".into()));
        }
        (session.demand(stream) == Demand::Overdue).then(|| {
            let timeout = humantime::format_duration(self.settings.peer_timeout);
            let why = why.map_or_else(|| self.no_answer_from(rank), String::from);
            Unreachable::Silent(format!("it was silent for {timeout}, so it is stopped or cannot be reached ({why})"))
        })
    }

    /// Connections that die as soon as they are made are not to be made as fast as they can.
    fn pause_before_dialling(&self, session: &Session, rank: Rank, stream: usize) -> Duration {
        let pauses = session.early_losses(stream).saturating_sub(2) + u32::from(rank < self.settings.rank);
        HIGHER_RANK_WAITS.saturating_mul(pauses).min(self.between_dials())
    }

    /// On this host there is no need to guess.
    fn looks_crashed(&self, session: &Session, rank: Rank) -> bool {
        session.is_down() && session.was_hung_up_on() && !self.exits.is_in_sight(rank)
    }

    fn tcp_to(&self, rank: Rank) -> (&dyn Transport, &[u8]) {
        let backend = self.job.backends.iter().map(Arc::as_ref).find(|backend| backend.name() == tcp::NAME);
        backend.zip(self.job.table[rank].address(tcp::NAME)).expect("the two have a TCP link")
    }

    async fn dial_again(&self, session: &Session, rank: Rank, stream: usize) -> Dialled<Outcome> {
        let (backend, address) = self.tcp_to(rank);
        let is_pointless =
            || session.demand(stream) == Demand::None || self.loss(session, rank, stream, None).is_some();
        let Some(contact) = before(self.until(is_pointless), self.reach(&self.identity, backend, address, rank)).await
        else {
            return Ok(Outcome::Settled);
        };
        let mut connection = contact?.connection;
        self.while_not_quiet(async {
            match read_verdict(&mut connection, rank).await? {
                // The other end's dial may have got through meanwhile.
                _ if is_pointless() => Ok(Outcome::Settled),
                Verdict::Welcome if stream != ORDERED => {
                    Err(DialError::Interrupted("it has yet to open the link".into()))
                }
                _ => Ok(self
                    .request(session, rank, stream, connection)
                    .await?
                    .map_or(Outcome::Declined, |_| Outcome::Settled)),
            }
        })
        .await
    }

    /// Does what is left of setting a TCP connection up, after its handshake. Whatever befalls it, the next may do better.
    pub(super) async fn while_not_quiet<T>(&self, work: impl Future<Output = Dialled<T>>) -> Dialled<T> {
        match before(self.quiet_expiry(), work).await {
            None => Err(DialError::Interrupted("it did not answer in time".into())),
            Some(Err(DialError::NotThere(why) | DialError::NoAnswer(why))) => Err(DialError::Interrupted(why)),
            Some(outcome) => outcome,
        }
    }

    async fn quiet_expiry(&self) {
        match self.join_deadline.get() {
            Some(deadline) => deadline.passed().await,
            None => sleep_awake(self.quiet_time()).await,
        }
    }

    /// The longest time from the end of a break to the next dial. The kernel would try again only after 1, 3 and 7 s.
    pub(super) fn between_dials(&self) -> Duration {
        self.settings.peer_timeout / 20
    }
}
