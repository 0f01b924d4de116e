//! The thread that joins one rank to its job, and then sets up its links, keeps its time and answers for it.

use std::{future::ready, pin::pin, sync::Arc, thread, time::Duration};

use futures::FutureExt;
use tokio::{
    runtime, select,
    sync::{mpsc, oneshot},
};

use super::{
    address_record::{open_backends, own_record},
    clock::{Stopwatch, every},
    links::{Links, Party, Peers, accept::accept_all, commands, dial::dial_overlay, query::open_inspect_socket},
    log::Log,
    on_drop::OnDrop,
    rendezvous::{Job, Joiner, Rendezvous, Route},
    settings::Settings,
};
use crate::{
    Error, ErrorKind, Result,
    memory::Arena,
    progress::{EngineConfig, Hosts, LinkEvents},
    protocol::are_neighbours,
    sys::presence::Presence,
    transport::random,
};

/// What [`Arena::tidy`] asks for.
pub const TIDY_INTERVAL: Duration = Duration::from_secs(1);

/// An executor that its user does not have yet. It is closed if it is dropped on the way there.
pub type Unclaimed<S> = OnDrop<Arc<S>>;

/// Starts a rank's executor.
pub type Start<S> = fn(EngineConfig) -> Result<Arc<S>>;

/// Where the outcome of joining goes. It closes if whoever joins gives up.
pub type Report<S> = oneshot::Sender<Result<Unclaimed<S>>>;

/// Starts the thread, which does `work`. The future needs no particular executor, and dropping it stops the thread.
pub fn spawn<S: LinkEvents>(
    settings: Settings,
    work: impl AsyncFnOnce(Connector, Report<S>) + Send + 'static,
) -> Result<impl Future<Output = Result<Unclaimed<S>>>> {
    let (report, outcome) = oneshot::channel();
    let thread = thread::Builder::new().name(format!("allhands-c{}", settings.rank));
    let body = move || match runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => {
            runtime.block_on(work(Connector::new(settings), report));
            // A name lookup cannot be interrupted, and is not worth waiting for.
            runtime.shutdown_background();
        }
        Err(error) => drop(report.send(Err(Error::io("start the connector", &error)))),
    };
    let thread = thread.spawn(body).map_err(|error| Error::io("start the connector's thread", &error))?;
    let panicked = |_| Err(Error::new(ErrorKind::Closed, "the connector's thread panicked while joining"));
    Ok(outcome.map(move |outcome| outcome.unwrap_or_else(panicked).inspect(|executor| executor.get().adopt(thread))))
}

pub struct Connector {
    pub settings: Settings,
    pub arena: Arc<Arena>,
    /// Runs from the start of joining.
    pub stopwatch: Stopwatch,
    /// Outlasts every listener, so that a rank which is missed has nothing more to say.
    pub presence: Option<Presence>,
}

impl Connector {
    pub fn new(settings: Settings) -> Self {
        let presence = (random().and_then(Presence::announce))
            .inspect_err(|error| tracing::warn!(%error, "the ranks of this host cannot prove it if this one exits"))
            .ok();
        Self { arena: Arc::new(Arena::new(settings.arena_size)), stopwatch: Stopwatch::start(), settings, presence }
    }

    /// Joins a job.
    pub async fn run<S: LinkEvents>(self, rendezvous: Rendezvous, start: Start<S>, mut report: Report<S>) {
        select! {
            biased;
            () = report.closed() => {}
            met = self.meet(rendezvous) => match met {
                Ok(job) => self.serve(job, start, report).await,
                Err(error) => drop(report.send(Err(error))),
            },
        }
    }

    pub async fn meet(&self, rendezvous: Rendezvous) -> Result<Job> {
        let open = |Route { interface, rendezvous, hosted }| {
            let options = self.settings.backend_options(self.arena.clone(), interface, rendezvous, hosted)?;
            let backends = open_backends(&self.settings.transports, &options)?;
            Ok((own_record(&backends, &options, self.presence.as_ref()), backends))
        };
        rendezvous.meet(&Joiner { settings: &self.settings, stopwatch: &self.stopwatch, open: &open }).await
    }

    /// Starts the executor, reports once the overlay is up, and sets up links for as long as the executor wants them.
    pub async fn serve<S: LinkEvents>(&self, job: Job, start: Start<S>, mut report: Report<S>) {
        let Settings { rank, size, eager_limit, .. } = self.settings;
        let (dials, mut requests) = mpsc::unbounded_channel();
        let oversubscribed = job.table[rank].is_oversubscribed_in(&job.table);
        let (arena, hosts) = (self.arena.clone(), Hosts::of(job.table.iter()));
        let shared_queue = job.backends.iter().find_map(|backend| backend.shared_queue());
        let timing = self.settings.timing();
        let member = None;
        let setup =
            EngineConfig { rank, size, arena, eager_limit, oversubscribed, hosts, member, timing, shared_queue, dials };
        let executor = match start(setup) {
            Ok(executor) => executor,
            Err(error) => return drop(report.send(Err(error))),
        };
        let unclaimed = OnDrop::new(executor.clone(), |executor| executor.close());
        let join_deadline = self.stopwatch.at(self.settings.join_timeout);
        let (wanted, mut wanted_connections) = mpsc::unbounded_channel();
        let (peers, log) = (Peers::new(job.table[rank].clone(), self.presence.as_ref()), Log::new());
        for (other, record) in job.table.into_iter().enumerate().filter(|&(other, _)| other != rank) {
            peers.add(other, record, are_neighbours(rank, other, size));
        }
        let party =
            Party { job: job.id, backends: &job.backends, peers, join_deadline: Some(join_deadline), agent: None };
        let links = Links::new(&self.settings, party, &*executor, &log, wanted);
        let inspect_socket = self.settings.inspected_as.and_then(|port| open_inspect_socket(&links, job.id, port));
        {
            let mut serving = pin!(async {
                select! {
                    error = accept_all(&links, &job.backends, ready(inspect_socket)) => error,
                    () = commands::serve(&links, &mut requests, &mut wanted_connections) => {
                        Error::new(ErrorKind::Closed, format!("rank {rank} stopped while it was joining"))
                    }
                    never = every(TIDY_INTERVAL, || self.arena.tidy()) => match never {},
                    never = every(timing.tick(), || links.tick()) => match never {},
                }
            });
            let joined = select! {
                biased;
                () = report.closed() => Err(Error::new(ErrorKind::Closed, "joining was given up")),
                linked = dial_overlay(&links) => linked,
                error = &mut serving => Err(error),
            };
            let has_joined = joined.is_ok();
            if report.send(joined.map(|()| unclaimed)).is_ok() && has_joined {
                serving.await;
            }
        }
        // Only now that `serving` is dropped: a dial that was under way has been answered, and none can start.
        commands::decline(&links, requests);
    }
}
