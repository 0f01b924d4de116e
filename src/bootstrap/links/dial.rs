//! Dials other ranks: the overlay while joining, and whichever the executor asks for.

use std::{io, time::Duration};

use futures::{FutureExt, TryStreamExt, stream::FuturesUnordered};
use tokio::{select, time::sleep};

use super::{
    Links, Peer,
    call::{DialError, Dialled, by_any_backend, no_answer_from, read_verdict},
    resume::{request, tcp_link},
};
use crate::{
    Error, ErrorKind, Result,
    bootstrap::{
        clock::{Backoff, Deadline, before},
        listener::Contact,
    },
    protocol::{Unreachable, neighbours},
    transport::{Connection, Link, handshake::Hello, record::send_bytes, tcp},
};

/// How long a notice that a rank has left is given to cross the overlay: a dozen hops, each waking a thread.
const NOTICE_DELAY: Duration = Duration::from_millis(250);

/// Links this rank to its neighbours, which ends its joining. Both ends dial, so either notices if the other died.
pub async fn dial_overlay(links: &Links<'_>) -> Result<()> {
    let Hello { rank: ours, size, .. } = links.identity().hello;
    let is_late = || links.join_deadline.get().is_some_and(Deadline::has_passed);
    let link = async |rank| {
        let (kind, why) = match dial(links, &links.peers.get(rank).expect("it is in the job")).await {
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
    neighbours(ours, size).map(link).collect::<FuturesUnordered<_>>().try_collect::<()>().await?;
    links.join_deadline.set(None);
    Ok(())
}

/// Succeeds once the peer is opened, by this dial or by one of its own.
pub async fn dial(links: &Links<'_>, peer: &Peer<'_>) -> Result<(), Unreachable> {
    let dialling = async {
        let mut why = None;
        let outcome =
            before(links.expiry(links.settings.timing().longest_break()), keep_trying(links, peer, &mut why)).await;
        let failure = match outcome
            .unwrap_or_else(|| Err(Unreachable::Silent(why.unwrap_or_else(|| no_answer_from(links, peer)))))
        {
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

/// A refusal may be a firewall's, and over in a moment. While the job forms, it is likelier to be for good.
async fn keep_trying(links: &Links<'_>, peer: &Peer<'_>, why: &mut Option<String>) -> Result<(), Unreachable> {
    let mut backoff = Backoff::default();
    loop {
        let (fault, is_refused) = match try_backends(links, peer).await {
            Ok(()) => return Ok(()),
            Err(DialError::Final(failure)) => return Err(failure),
            Err(DialError::NoAnswer(why)) => return Err(Unreachable::Silent(why)),
            Err(DialError::NotThere(fault)) => (fault, true),
            Err(DialError::Interrupted(fault)) => (fault, false),
        };
        if peer.has_exited() {
            return Err(Unreachable::Gone(fault));
        } else if is_refused && links.join_deadline.get().is_some() || links.events.is_reported(peer.rank) {
            return Err(Unreachable::Lost(fault));
        }
        *why = Some(fault);
        links.events.disturbed(peer.rank);
        backoff.pause_at_most(links.between_dials()).await;
    }
}

async fn try_backends(links: &Links<'_>, peer: &Peer<'_>) -> Dialled<()> {
    let is_lower = links.rank() < peer.rank;
    let _whole_dial = if is_lower { Some(peer.setup.lock().await) } else { None };
    let attempt = async |Contact { hello, backend, mut connection }| {
        let failed = |error: DialError| match error {
            // It was there a moment ago, and may have hung up for a shortage of its own.
            DialError::NotThere(why) if !peer.has_exited() => DialError::NoAnswer(why),
            error => error,
        };
        read_verdict(&mut connection, peer.rank).await.map_err(failed)?;
        let _from_welcome = if is_lower { None } else { Some(peer.setup.lock().await) };
        if !peer.opened.initialized() {
            let link = confirm(links, peer, backend, connection).await.map_err(|error| failed(error.into()))?;
            links.open(peer, &hello, backend, link);
        }
        Ok(())
    };
    by_any_backend(links, &links.identity(), peer, attempt).await
}

async fn confirm(
    links: &Links<'_>,
    peer: &Peer<'_>,
    backend: &str,
    mut connection: Box<dyn Connection>,
) -> io::Result<Box<dyn Link>> {
    if backend != tcp::NAME {
        send_bytes(&mut connection, &[0]).await?;
        return connection.into_link(links.rank(), peer.rank).await;
    }
    tcp_link(links, peer, request(links, peer, tcp::ORDERED, connection).await?)
}
