//! Answers the ranks that dial this one.

use std::{io, mem, os::fd::OwnedFd};

use futures::{
    FutureExt, StreamExt, TryStreamExt,
    stream::{self, FuturesUnordered},
};
use rustix::event::{EventfdFlags, eventfd};
use tokio::{io::AsyncReadExt, select};

use super::{Links, Verdict, query::QUERY_RANK};
use crate::{
    Error,
    bootstrap::{
        clock::before,
        listener::{Contact, Incoming, Listener},
        on_drop::OnDrop,
    },
    error::{explain, is_out_of_descriptors},
    protocol::Denial,
    transport::{InspectSocket, record::send_bytes, tcp},
    wire::Wire,
};

fn spare_descriptor() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC)?)
}

/// Setting up shared memory takes the most: two segments, an arena, and a handle on the peer's process.
fn has_room_for_a_link() -> bool {
    !Vec::from_iter((0..4).map(|_| spare_descriptor()))
        .iter()
        .any(|spare| spare.as_ref().is_err_and(is_out_of_descriptors))
}

impl Links<'_> {
    /// Accepts on every backend. Ends only if descriptors run out while this rank is joining.
    pub async fn accept_all(&self) -> Error {
        let backends = stream::select_all(self.job.backends.iter().map(|backend| {
            let named = |connection| (backend.name(), connection);
            stream::unfold((), move |()| backend.accept().map(move |accepted| Some((accepted.map(named), ()))))
        }));
        let inspectors = stream::iter(self.open_inspect_socket()).flat_map(InspectSocket::arrivals);
        let arrivals = stream::select(backends, inspectors.map_ok(|connection| ("inspect socket", connection)));
        let mut listener = Listener::new(arrivals, self.identity.clone());
        let mut accepts = FuturesUnordered::new();
        let (mut spare, mut warned) = (spare_descriptor().ok(), false);
        loop {
            let fault = select! {
                incoming = listener.next() => match incoming {
                    Incoming::Authenticated(caller) => {
                        accepts.push(self.answer(caller));
                        warned = false;
                        continue;
                    }
                    Incoming::Mismatched(mismatch) => io::Error::other(mismatch),
                    Incoming::Exhausted(error) => {
                        // It lets one caller in to be told so, who would otherwise take this rank for silent.
                        spare = None;
                        error
                    }
                },
                Some(outcome) = accepts.next() => {
                    spare = spare.or_else(|| spare_descriptor().ok());
                    let Err(error) = outcome else { continue };
                    error
                }
            };
            if !is_out_of_descriptors(&fault) {
                if tracing::enabled!(tracing::Level::DEBUG) {
                    self.log(move || tracing::debug!(%fault, "a caller got no link"));
                }
            } else if self.join_deadline.get().is_some() {
                return Error::io("accept a link", &fault);
            } else if !mem::replace(&mut warned, true) {
                // No operation waits on this rank's side, so there is none to fail.
                let why = explain(&fault);
                self.log(move || tracing::error!("cannot accept a link: {why}"));
            }
        }
    }

    async fn answer(&self, caller: Contact) -> io::Result<()> {
        if caller.hello.rank == QUERY_RANK {
            return self.answer_query(caller.connection).await;
        }
        before(self.expiry(), self.accept(caller)).await.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()))
    }

    async fn accept(&self, Contact { hello, backend, mut connection }: Contact) -> io::Result<()> {
        let peer = self.recognise(&hello).map_err(io::Error::other)?;
        let resumed = || peer.open_session().filter(|_| backend == tcp::NAME);
        let setup = if resumed().is_none() { Some(peer.setup.lock().await) } else { None };
        if let Some(session) = resumed() {
            drop(setup);
            send_bytes(&mut connection, &Verdict::Resuming.to_bytes()).await?;
            return self.reply(session, hello.rank, connection).await.map(drop);
        }
        let verdict = match peer.opened.get() {
            Some(&opened) if opened != tcp::NAME || backend != tcp::NAME => Verdict::Crossed,
            None if self.join_deadline.get().is_none() && !has_room_for_a_link() => Verdict::Exhausted,
            // If a TCP link has been closed, the dialler is told why.
            opened => match self.events.admit(hello.rank) {
                Ok(()) if opened.is_none() => Verdict::Welcome,
                Ok(()) => {
                    self.events.abandoned(hello.rank);
                    Verdict::Crossed
                }
                Err(Denial::Leaving) => Verdict::Left,
                Err(Denial::Departed) => Verdict::CutOff,
                Err(Denial::Expelled) => Verdict::Expelled,
            },
        };
        if verdict != Verdict::Welcome {
            return send_bytes(&mut connection, &verdict.to_bytes()).await;
        }
        // However accepting ends, a successful `admit` is followed by `opened` or by `abandoned`.
        let admission = OnDrop::new((self.events, hello.rank), |(events, rank)| events.abandoned(rank));
        send_bytes(&mut connection, &verdict.to_bytes()).await?;
        // The dialler confirms, so that a dial which it has given up never becomes a link.
        let link = if backend == tcp::NAME {
            let has_zero_copy = self.reply(self.session(peer, hello.rank), hello.rank, connection).await?;
            self.tcp_link(peer, hello.rank, has_zero_copy.ok_or(io::ErrorKind::InvalidData)?)
        } else {
            connection.read_u8().await?;
            connection.into_link(hello.rank).await?
        };
        self.open(peer, &hello, backend, link);
        admission.claim();
        Ok(())
    }
}
