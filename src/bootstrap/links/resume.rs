//! The connections of TCP links: the first of each, those that replace it, and those beside it.
//!
//! After the verdict the dialler says which stream a connection is for. The acceptor hands it to its link just after
//! it answers, with no wait between, so the end that is told of a new connection by the end of the old one is always the one that dialled.

use std::{io, mem, sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    Links, Peer, Verdict,
    call::{DialError, Dialled, no_answer_from, reach, read_verdict, while_not_quiet},
};
use crate::{
    bootstrap::clock::{Backoff, before},
    protocol::Unreachable,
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

/// What has become of a connection.
pub enum Taken {
    Offered { has_zero_copy: bool },
    Declined,
}

enum Outcome {
    /// The stream has a connection, or has no use for one any more.
    Settled,
    Declined,
}

fn socket(connection: &dyn Connection) -> io::Result<&tokio::net::TcpStream> {
    connection.socket().ok_or_else(|| io::ErrorKind::NotConnected.into())
}

fn session<'a>(links: &Links, peer: &'a Peer) -> &'a Arc<Session> {
    peer.session.get_or_init(|| {
        let (wanted, rank) = (links.wanted.clone(), peer.rank);
        // It fails only once the connector has stopped.
        Session::new(links.bulk_links.clone(), move |stream| wanted.send((rank, stream)).unwrap_or(()))
    })
}

/// The link that takes what is offered to the peer's session, given what became of its first connection.
pub fn tcp_link(links: &Links, peer: &Peer, first: Taken) -> io::Result<Box<dyn Link>> {
    let Taken::Offered { has_zero_copy } = first else { return Err(io::ErrorKind::InvalidData.into()) };
    let (timing, keeps_idle_connection) = (links.settings.timing(), !peer.is_in_sight() && peer.is_watched);
    let [quiet_ticks, longest_break_ticks] =
        [links.quiet_time(), timing.longest_break()].map(|time| time.div_duration_f64(timing.tick()).ceil() as u32);
    let (is_remote, is_lower_rank) = (peer.is_remote, links.rank() < peer.rank);
    let route =
        Route { is_remote, is_lower_rank, keeps_idle_connection, has_zero_copy, quiet_ticks, longest_break_ticks };
    Ok(Box::new(TcpLink::new(session(links, peer).clone(), route)))
}

/// The dialler's part after the verdict.
pub async fn request(
    links: &Links<'_>,
    peer: &Peer<'_>,
    stream: usize,
    mut connection: Box<dyn Connection>,
) -> io::Result<Taken> {
    let session = session(links, peer);
    let (number, is_needed) = (session.next_number(stream), session.demand(stream) == Demand::Needed);
    let port = socket(&*connection)?.local_addr()?.port();
    send(&mut connection, &Request { stream: stream as u8, number, is_needed, port }).await?;
    let reply = receive(&mut connection, 1).await?;
    if reply == Reply::Declined {
        return Ok(Taken::Declined);
    }
    let attempt = Attempt { number, is_by_lower_rank: links.rank() < peer.rank };
    offer(links, peer, stream, attempt, reply, connection)
}

/// The acceptor's part, likewise. It does not wait between its answer and its offer.
pub async fn reply(links: &Links<'_>, peer: &Peer<'_>, mut connection: Box<dyn Connection>) -> io::Result<Taken> {
    let request = receive(&mut connection, Request::default().to_bytes().len());
    // A dial that was cut off halfway may hold the pair's lock, which the next one needs.
    let Request { stream, number, is_needed, port } =
        before(links.expiry(links.quiet_time()), request).await.ok_or(io::ErrorKind::TimedOut)??;
    let stream = Some(usize::from(stream)).filter(|&stream| stream < STREAMS).ok_or(io::ErrorKind::InvalidData)?;
    let reply = match socket(&*connection)?.peer_addr()?.port() == port {
        _ if !session(links, peer).has_room_for(stream) && !is_needed => Reply::Declined,
        true => Reply::Direct,
        false => Reply::Relayed,
    };
    send(&mut connection, &reply).await?;
    let attempt = Attempt { number, is_by_lower_rank: peer.rank < links.rank() };
    if reply == Reply::Declined { Ok(Taken::Declined) } else { offer(links, peer, stream, attempt, reply, connection) }
}

fn offer(
    links: &Links<'_>,
    peer: &Peer<'_>,
    stream: usize,
    attempt: Attempt,
    reply: Reply,
    connection: Box<dyn Connection>,
) -> io::Result<Taken> {
    tcp::tune(socket(&*connection)?, peer.is_remote, links.settings.peer_timeout);
    let pipe = connection.into_pipe()?;
    let has_zero_copy = pipe.has_zero_copy();
    session(links, peer).offer(stream, attempt, NewConnection { pipe, is_direct: reply == Reply::Direct });
    links.events.flush(peer.rank);
    Ok(Taken::Offered { has_zero_copy })
}

/// Dials for as long as a stream of the link wants a connection, or until the link is lost.
pub async fn reconnect(links: &Links<'_>, peer: &Peer<'_>, stream: usize) {
    let (rank, Some(session)) = (peer.rank, peer.session.get()) else { return };
    let (mut backoff, mut why, mut has_waited) = (Backoff::default(), None, false);
    while session.keep_dialling(stream) {
        if let Some(loss) = loss(links, peer, stream, why.as_deref()) {
            return links.events.lost(rank, loss);
        }
        let pause = pause_before_dialling(links, peer, stream);
        if !mem::replace(&mut has_waited, true) && !pause.is_zero() {
            sleep(pause).await;
            continue;
        }
        match dial_again(links, peer, stream).await {
            Ok(Outcome::Settled) => (backoff, why, has_waited) = Default::default(),
            Ok(Outcome::Declined) => sleep(links.quiet_time()).await,
            Err(DialError::Final(Unreachable::Local(error))) => why = Some(error.to_string()),
            Err(DialError::Final(loss)) => return links.events.lost(rank, loss),
            Err(DialError::NotThere(why)) if looks_crashed(session, peer) => {
                return links.events.lost(rank, Unreachable::Lost(format!("its connections have closed ({why})")));
            }
            Err(DialError::NotThere(fault) | DialError::NoAnswer(fault) | DialError::Interrupted(fault)) => {
                let (backend, address) = tcp_to(links, peer);
                why = Some(format!("{}: {fault}", backend.describe(address)));
            }
        }
        if why.is_some() {
            // A bulk or idle connection that cannot be had says little about the way there.
            session.is_down().then(|| links.events.disturbed(rank));
            backoff.pause_at_most(links.between_dials()).await;
        }
    }
}

/// Why there is no point in dialling, if so. `why` is how the last dial failed.
fn loss(links: &Links<'_>, peer: &Peer<'_>, stream: usize, why: Option<&str>) -> Option<Unreachable> {
    let session = session(links, peer);
    // Until the ordered stream has ended, it may hold the rank's last messages.
    if session.is_down() && peer.has_exited() {
        return Some(Unreachable::Gone("its process has ended without a goodbye".into()));
    }
    (session.demand(stream) == Demand::Overdue).then(|| {
        let timeout = humantime::format_duration(links.settings.peer_timeout);
        let why = why.map_or_else(|| no_answer_from(links, peer), String::from);
        Unreachable::Silent(format!("it was silent for {timeout}, so it is stopped or cannot be reached ({why})"))
    })
}

/// Connections that die as soon as they are made are not to be made as fast as they can.
fn pause_before_dialling(links: &Links<'_>, peer: &Peer<'_>, stream: usize) -> Duration {
    let pauses = session(links, peer).early_losses(stream).saturating_sub(2) + u32::from(peer.rank < links.rank());
    HIGHER_RANK_WAITS.saturating_mul(pauses).min(links.between_dials())
}

/// On this host there is no need to guess.
fn looks_crashed(session: &Session, peer: &Peer) -> bool {
    session.is_down() && session.was_hung_up_on() && !peer.is_in_sight()
}

fn tcp_to<'a>(links: &'a Links, peer: &'a Peer) -> (&'a dyn Transport, &'a [u8]) {
    let backend = links.backends.iter().map(Arc::as_ref).find(|backend| backend.name() == tcp::NAME);
    backend.zip(peer.record.address(tcp::NAME)).expect("the two have a TCP link")
}

async fn dial_again(links: &Links<'_>, peer: &Peer<'_>, stream: usize) -> Dialled<Outcome> {
    let (backend, address) = tcp_to(links, peer);
    let is_pointless =
        || session(links, peer).demand(stream) == Demand::None || loss(links, peer, stream, None).is_some();
    let identity = links.identity();
    let Some(contact) = before(links.until(is_pointless), reach(links, &identity, backend, address, peer)).await else {
        return Ok(Outcome::Settled);
    };
    let mut connection = contact?.connection;
    while_not_quiet(links, async {
        match read_verdict(&mut connection, peer.rank).await? {
            // The other end's dial may have got through meanwhile.
            _ if is_pointless() => Ok(Outcome::Settled),
            Verdict::Welcome if stream != ORDERED => Err(DialError::Interrupted("it has yet to open the link".into())),
            _ => Ok(match request(links, peer, stream, connection).await? {
                Taken::Offered { .. } => Outcome::Settled,
                Taken::Declined => Outcome::Declined,
            }),
        }
    })
    .await
}
