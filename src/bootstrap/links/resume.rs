//! The connections of TCP links: the first of each, those that replace it, and those beside it.
//!
//! After the verdict the dialler says which stream a connection is for. The acceptor hands it to its link before it
//! answers, so the end that is told of a new connection by the end of the old one is always the one that dialled.

use std::{io, sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    Links, Peer, Verdict,
    dial::{DialError, Dialled, read_verdict},
};
use crate::{
    Rank,
    bootstrap::{
        clock::{Backoff, Stopwatch, before, sleep_awake},
        listener::Contact,
    },
    protocol::{Unreachable, are_neighbours},
    transport::{
        Connection, Link,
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
        let keeps_idle_connection = is_remote && are_neighbours(self.settings.rank, rank, self.settings.size);
        let patience = self.quiet_time().div_duration_f64(timing.tick()).ceil() as u32;
        let route = Route { is_remote, keeps_idle_connection, has_zero_copy, patience };
        Box::new(TcpLink::new(self.session(peer, rank).clone(), route))
    }

    fn is_remote(&self, rank: Rank) -> bool {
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
            before(self.attempt_expiry(0), request).await.ok_or(io::ErrorKind::TimedOut)??;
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
        let (session, longest_break) = (self.session(&self.peers[rank], rank), self.settings.timing().longest_break());
        let (stopwatch, mut backoff, mut timeouts) = (Stopwatch::start(), Backoff::default(), 0);
        let (mut deadline, mut is_first) = (stopwatch.after(longest_break), true);
        while session.keep_dialling(stream) {
            // Until the ordered stream has ended, it may hold the rank's last messages.
            if session.is_down() && self.exits.has_exited(rank) {
                return self.events.lost(rank, Unreachable::Gone("its process has ended without a goodbye".into()));
            }
            if std::mem::take(&mut is_first) && rank < self.settings.rank {
                sleep(HIGHER_RANK_WAITS).await;
                continue;
            }
            let outcome =
                stopwatch.during(before(self.attempt_expiry(timeouts), self.dial_again(session, rank, stream)));
            let why = match outcome.await {
                Some(Ok(true)) => {
                    (deadline, backoff, is_first) = (stopwatch.after(longest_break), Backoff::default(), true);
                    continue;
                }
                Some(Ok(false)) => {
                    sleep(self.quiet_time()).await;
                    continue;
                }
                Some(Err(DialError::Final(Unreachable::Local(error)))) => error.to_string(),
                Some(Err(DialError::Final(why))) => return self.events.lost(rank, why),
                Some(Err(DialError::NotThere(why))) if self.looks_crashed(session, rank) => {
                    return self.events.lost(rank, Unreachable::Lost(format!("its connections have closed ({why})")));
                }
                Some(Err(DialError::NotThere(why) | DialError::NoAnswer(why) | DialError::Interrupted(why))) => why,
                None | Some(Err(DialError::TimedOut)) => {
                    timeouts += 1;
                    "it did not answer in time".into()
                }
            };
            if deadline.has_passed() && session.demand(stream) == Demand::Needed {
                let timeout = humantime::format_duration(self.settings.peer_timeout);
                let why = format!("its connection broke, and could not be replaced within {timeout} ({why})");
                return self.events.lost(rank, Unreachable::Silent(why));
            }
            stopwatch.during(backoff.pause_at_most(self.connect_time())).await;
        }
    }

    /// On this host there is no need to guess.
    fn looks_crashed(&self, session: &Session, rank: Rank) -> bool {
        session.is_down() && session.was_hung_up_on() && !self.exits.is_in_sight(rank)
    }

    /// Returns false if the connection was declined.
    async fn dial_again(&self, session: &Session, rank: Rank, stream: usize) -> Dialled<bool> {
        let backend = self.job.backends.iter().find(|backend| backend.name() == tcp::NAME);
        let (backend, address) = backend.zip(self.job.table[rank].address(tcp::NAME)).expect("the two have a TCP link");
        let Contact { mut connection, .. } = self.shake_hands(&self.identity, &**backend, address, rank).await?;
        let verdict = read_verdict(&mut connection, rank).await.map_err(DialError::interrupted)?;
        // The other end's dial may have got through meanwhile. And where the link never opened, it opens in order.
        if session.demand(stream) == Demand::None {
            return Ok(true);
        } else if verdict == Verdict::Welcome && stream != ORDERED {
            return Err(DialError::Interrupted("it has yet to open the link".into()));
        }
        let outcome = self.request(session, rank, stream, connection).await;
        Ok(outcome.map_err(|error| DialError::from(error).interrupted())?.is_some())
    }

    /// When to give up on a connection that may have gone quiet while it was set up. An overloaded host needs longer.
    pub(super) async fn attempt_expiry(&self, timeouts: u32) {
        match self.join_deadline.get() {
            Some(deadline) => deadline.passed().await,
            None => sleep_awake(self.quiet_time().saturating_mul(1 << timeouts.min(2))).await,
        }
    }

    /// The kernel would try again only after 1, 3 and 7 s, and so miss the end of a break by seconds.
    pub(super) fn connect_time(&self) -> Duration {
        self.settings.peer_timeout / 20
    }
}
