//! An agent's questions, over TCP connections to the other members' ports.

use std::{cell::RefCell, io, time::Duration};

use async_trait::async_trait;
use futures::future::join_all;
use rustc_hash::FxHashMap;
use tracing::Level;

use crate::{
    bootstrap::{
        address::Address,
        clock::Stopwatch,
        links::query::{LONGEST_REPORT, QUERY_RANK, Query},
        log::Log,
        settings::Settings,
    },
    cluster::{Network, NoAnswer, Seed},
    error::explain,
    transport::{
        Connection,
        handshake::{HandshakeError, JobId},
        random,
        record::{receive, send},
        tcp_connect, tcp_connection,
    },
    wire::cluster::{Reply, Request},
};

/// The job in a cluster's handshakes. A link is told from those of other clusters by its ranks.
pub const ANY_CLUSTER: JobId = *b"allhands cluster";

/// Enough for the rounds of one decision to share their connections, in all but a large cluster.
const MOST_IDLE: usize = 64;

struct Idle {
    connection: Box<dyn Connection>,
    /// It has been used since the last [`Sockets::close_idle`].
    is_fresh: bool,
}

pub struct Sockets<'a> {
    settings: &'a Settings,
    seeds: &'a [Address],
    stopwatch: &'a Stopwatch,
    log: &'a Log,
    /// By address.
    idle: RefCell<FxHashMap<String, Idle>>,
}

impl<'a> Sockets<'a> {
    pub fn new(settings: &'a Settings, seeds: &'a [Address], stopwatch: &'a Stopwatch, log: &'a Log) -> Self {
        Self { settings, seeds, stopwatch, log, idle: RefCell::default() }
    }

    pub fn close_idle(&self) {
        self.idle.borrow_mut().retain(|_, idle| std::mem::take(&mut idle.is_fresh));
    }

    async fn connect(&self, address: &str) -> Result<Box<dyn Connection>, NoAnswer> {
        let to = address.parse().map_err(|_| NoAnswer::Gone("that is no address".into()))?;
        let mut connection = tcp_connection(tcp_connect(to, None).await.map_err(no_answer)?, &self.settings.encryption);
        let mut identity = self.settings.identity(ANY_CLUSTER);
        identity.hello.rank = QUERY_RANK;
        match identity.dial(&mut *connection).await {
            Ok(hello) if hello.job == ANY_CLUSTER => {}
            Ok(_) => return Err(NoAnswer::Foreign("a rank of a job answers, and no member of a cluster".into())),
            Err(HandshakeError::Io(error)) => return Err(no_answer(error)),
            Err(stranger @ HandshakeError::Stranger) => return Err(NoAnswer::Gone(stranger.to_string())),
            Err(mismatch) => return Err(NoAnswer::Foreign(mismatch.to_string())),
        }
        send(&mut connection, &Query::Agent).await.map_err(no_answer)?;
        Ok(connection)
    }

    async fn exchange(
        &self,
        address: &str,
        mut connection: Box<dyn Connection>,
        request: &Request,
    ) -> io::Result<Reply> {
        send(&mut connection, request).await?;
        let reply = receive(&mut connection, LONGEST_REPORT).await?;
        if self.idle.borrow().len() < MOST_IDLE {
            self.idle.borrow_mut().insert(address.into(), Idle { connection, is_fresh: true });
        }
        Ok(reply)
    }
}

fn no_answer(error: io::Error) -> NoAnswer {
    (if error.kind() == io::ErrorKind::ConnectionRefused { NoAnswer::Gone } else { NoAnswer::Silent })(explain(&error))
}

#[async_trait(?Send)]
impl Network for Sockets<'_> {
    async fn seeds(&self) -> Vec<Seed> {
        let resolve = async |seed: &Address| {
            let addresses = seed.resolve().await.map_err(|error| error.to_string());
            Seed {
                given: seed.to_string(),
                addresses: addresses.map(|all| all.iter().map(ToString::to_string).collect()),
            }
        };
        join_all(self.seeds.iter().map(resolve)).await
    }

    async fn ask(&self, address: &str, request: &Request) -> Result<Reply, NoAnswer> {
        // The process at its other end may have gone since, and another have come.
        let kept = self.idle.borrow_mut().remove(address);
        if let Some(Idle { connection, .. }) = kept
            && let Ok(reply) = self.exchange(address, connection, request).await
        {
            return Ok(reply);
        }
        self.exchange(address, self.connect(address).await?, request).await.map_err(no_answer)
    }

    async fn sleep(&self, time: Duration) {
        self.stopwatch.after(time).passed().await;
    }

    fn now(&self) -> Duration {
        self.stopwatch.elapsed()
    }

    fn random(&self) -> u64 {
        u64::from_le_bytes(random().expect("the kernel gave random bytes when this process began to join"))
    }

    fn log(&self, level: Level, message: String) {
        self.log.add(move || match level {
            Level::ERROR => tracing::error!("{message}"),
            Level::WARN => tracing::warn!("{message}"),
            _ => tracing::info!("{message}"),
        });
    }
}
