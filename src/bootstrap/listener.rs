//! Takes connections from anyone, and lets through those that prove the secret. The rest cost bounded memory.

use std::{collections::VecDeque, io, time::Duration};

use futures::{Stream, StreamExt, stream::Fuse};
use tokio::{
    select,
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep_until, timeout},
};

use crate::{
    error::is_out_of_descriptors,
    transport::{
        Connection,
        handshake::{HandshakeError, Hello, Identity},
    },
};

/// A quarter of the usual descriptor limit. Further callers wait in the kernel's backlog.
pub const MAX_HANDSHAKES: usize = 256;
/// Up to four round trips, with room for lost packets and an overloaded host. A rank that takes longer calls again.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A handshake younger than this is not evicted, or many real ranks at once would keep evicting each other.
const EVICTION_AGE: Duration = Duration::from_secs(1);
/// The wait when there is no room or accepting fails: no spin, and small beside any timeout.
const PAUSE: Duration = Duration::from_millis(20);

/// New connections, each with the name of its backend.
pub trait Arrivals: Stream<Item = io::Result<(&'static str, Box<dyn Connection>)>> + Unpin {}
impl<S: Stream<Item = io::Result<(&'static str, Box<dyn Connection>)>> + Unpin> Arrivals for S {}

/// Someone who has proved the secret.
pub struct Contact {
    pub hello: Hello,
    pub backend: &'static str,
    pub connection: Box<dyn Connection>,
}

pub enum Incoming {
    Authenticated(Contact),
    /// Speaks the handshake, but with another secret, wire version or encryption. It has been told.
    Mismatched(HandshakeError),
    /// No descriptor is left, and no handshake holds one. The listener tries again if it is asked again.
    Exhausted(io::Error),
}

pub struct Listener<'a, S> {
    arrivals: Fuse<S>,
    identity: &'a dyn Fn() -> Identity,
    handshakes: JoinSet<Option<Incoming>>,
    /// When each unfinished handshake began, oldest first.
    unfinished: VecDeque<(Instant, AbortHandle)>,
    paused_until: Option<Instant>,
}

impl<'a, S: Arrivals> Listener<'a, S> {
    pub fn new(arrivals: S, identity: &'a dyn Fn() -> Identity) -> Self {
        let arrivals = arrivals.fuse();
        Self { arrivals, identity, handshakes: JoinSet::new(), unfinished: VecDeque::new(), paused_until: None }
    }

    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Incoming {
        loop {
            select! {
                biased;
                Some(outcome) = self.handshakes.join_next() => {
                    self.unfinished.retain(|(_, handshake)| !handshake.is_finished());
                    if let Ok(Some(incoming)) = outcome {
                        return incoming;
                    }
                }
                () = sleep_until(self.paused_until.unwrap_or_else(Instant::now)), if self.paused_until.is_some() => {
                    self.paused_until = None;
                    if self.unfinished.len() >= MAX_HANDSHAKES {
                        self.evict_or_pause();
                    }
                }
                Some(arrival) = self.arrivals.next(), if self.paused_until.is_none() => match arrival {
                    Ok((backend, connection)) => self.start_handshake(backend, connection),
                    Err(error) if is_out_of_descriptors(&error) && self.handshakes.is_empty() => {
                        self.pause();
                        return Incoming::Exhausted(error);
                    }
                    Err(error) if is_out_of_descriptors(&error) => {
                        self.evict_or_pause();
                        // An evicted handshake gives up its descriptor only once the runtime has had a turn.
                        self.pause();
                    }
                    Err(error) => {
                        tracing::debug!(%error, "cannot accept a connection");
                        self.pause();
                    }
                },
                else => std::future::pending().await,
            }
        }
    }

    fn start_handshake(&mut self, backend: &'static str, mut connection: Box<dyn Connection>) {
        let identity = (self.identity)();
        let handshake = self.handshakes.spawn(async move {
            match timeout(HANDSHAKE_TIMEOUT, identity.accept(&mut *connection)).await.ok()? {
                Ok(hello) => {
                    let backend = connection.backend().unwrap_or(backend);
                    Some(Incoming::Authenticated(Contact { hello, backend, connection }))
                }
                Err(HandshakeError::Io(_) | HandshakeError::Stranger) => None,
                Err(mismatch) => Some(Incoming::Mismatched(mismatch)),
            }
        });
        self.unfinished.push_back((Instant::now(), handshake));
        if self.unfinished.len() >= MAX_HANDSHAKES {
            self.evict_or_pause();
        }
    }

    fn evict_or_pause(&mut self) {
        match self.unfinished.pop_front_if(|(began, _)| began.elapsed() >= EVICTION_AGE) {
            Some((_, handshake)) => handshake.abort(),
            None => self.pause(),
        }
    }

    fn pause(&mut self) {
        self.paused_until = Some(Instant::now() + PAUSE);
    }
}
