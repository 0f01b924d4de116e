//! From the user's settings to a process that is a member of a cluster.

mod network;
mod route;
mod settings;

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{
    select,
    sync::{SetOnce, mpsc},
};

pub use self::{
    network::ANY_CLUSTER,
    settings::{ClusterSettings, MemberSettings, parse_seeds},
};
use self::{network::Sockets, route::Route};
use super::{
    address_record::{open_backends, own_record},
    clock::every,
    connector::{Connector, Report, Start, TIDY_INTERVAL},
    links::{Links, Party, Peers, accept::accept_all, commands, query::open_inspect_socket},
    log::Log,
    on_drop::OnDrop,
};
use crate::{
    Error, ErrorKind, Result,
    cluster::{self, Agent},
    error::with_names,
    progress::{Engine, EngineConfig, Hosts, LinkEvents},
    transport::{Choice, Transport, random},
    wire::cluster::{MemberRecord, ProcessId},
};

/// How long a connection to another agent is kept for the next question.
const KEPT_IDLE: Duration = Duration::from_millis(500);

/// This process, and where it listens.
struct Opened {
    record: Arc<MemberRecord>,
    port: u16,
    backends: Vec<Arc<dyn Transport>>,
    /// The backends, and the port if none of them uses that.
    listeners: Vec<Arc<dyn Transport>>,
}

/// Joins, reports that, and then does a member's work for as long as the executor runs.
pub async fn run(connector: Connector, mut member: MemberSettings, start: Start<Engine>, mut report: Report<Engine>) {
    let opened = select! {
        biased;
        () = report.closed() => return,
        opened = open(&connector, &mut member) => opened,
    };
    let named = |error: Error| {
        let name_of = |rank| (rank == connector.settings.rank).then_some(&*member.name);
        Error::new(error.kind(), with_names(&error.to_string(), name_of))
    };
    match opened {
        Ok(opened) => serve(&connector, &member, opened, start, report).await,
        Err(error) => drop(report.send(Err(named(error)))),
    }
}

async fn open(connector: &Connector, member: &mut MemberSettings) -> Result<Opened> {
    let Connector { settings, arena, stopwatch, presence } = connector;
    let Route { interface, advertised } =
        Route::find(settings, &member.seeds, stopwatch.at(settings.join_timeout)).await?;
    let options = settings.member_options(arena.clone(), interface, advertised, member.listener.take())?;
    let backends = open_backends(&settings.transports, &options)?;
    let port = Choice::Tcp.open(&options).map_err(|error| Error::io("listen for other members", &error))?;
    let address = String::from_utf8_lossy(&port.address()).into_owned();
    let is_served = backends.iter().any(|backend| backend.address() == port.address());
    let listeners = backends.iter().cloned().chain((!is_served).then_some(port)).collect();

    let draw = || random().map(u64::from_le_bytes).map_err(|error| Error::io("draw a member's id", &error));
    let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let (process, links) = (ProcessId { started, nonce: draw()? }, own_record(&backends, &options, presence.as_ref()));
    let port = options.port.get().map_or(0, |port| port.number());
    let record =
        MemberRecord { name: member.name.clone(), process, incarnation: draw()?, rank: settings.rank, address, links };
    Ok(Opened { record: Arc::new(record), port, backends, listeners })
}

async fn serve(
    connector: &Connector,
    member: &MemberSettings,
    opened: Opened,
    start: Start<Engine>,
    mut report: Report<Engine>,
) {
    let (Connector { settings, arena, stopwatch, presence }, Opened { record, port, backends, listeners }) =
        (connector, opened);
    let ((dials, mut requests), timing) = (mpsc::unbounded_channel(), settings.timing());
    let config = EngineConfig {
        rank: settings.rank,
        size: settings.size,
        arena: arena.clone(),
        eager_limit: settings.eager_limit,
        oversubscribed: false,
        hosts: Hosts::default(),
        member: Some(record.clone()),
        timing,
        shared_queue: backends.iter().find_map(|backend| backend.shared_queue()),
        dials,
    };
    let engine = match start(config) {
        Ok(engine) => engine,
        Err(error) => return drop(report.send(Err(error))),
    };
    let (unclaimed, log) = (OnDrop::new(engine.clone(), |engine| engine.close()), Log::new());
    let network = Sockets::new(settings, &member.seeds, stopwatch, &log);
    let config = cluster::Config { min_size: member.min_size, join_timeout: settings.join_timeout, timing };
    let (agent, peers) = (Agent::new(&engine, &network, config), Peers::new(record.links.clone(), presence.as_ref()));
    let party = Party { job: ANY_CLUSTER, backends: &backends, peers, join_deadline: None, agent: Some(&agent) };
    let ((wanted, mut wanted_connections), cluster) = (mpsc::unbounded_channel(), SetOnce::<u64>::new());
    let links = Links::new(settings, party, &*engine, &log, wanted);
    let inspect_socket = async { open_inspect_socket(&links, u128::from(*cluster.wait().await).to_be_bytes(), port) };
    {
        let mut serving = pin!(async {
            select! {
                // The executor's news comes first, since the rest may be about a peer that it has forgotten.
                biased;
                () = commands::serve(&links, &mut requests, &mut wanted_connections) => {}
                _ = accept_all(&links, &listeners, inspect_socket) => {}
                never = every(TIDY_INTERVAL, || arena.tidy()) => match never {},
                never = every(timing.tick(), || links.tick()) => match never {},
                never = every(KEPT_IDLE, || network.close_idle()) => match never {},
            }
        });
        let closed = |what: &str| Err(Error::new(ErrorKind::Closed, format!("`{}` {what}", member.name)));
        let joined = select! {
            biased;
            () = report.closed() => closed("gave up joining"),
            () = &mut serving => closed("stopped while it was joining"),
            joined = agent.join() => joined,
        };
        let id = joined.as_ref().ok().map(|id| id.number);
        if let (Ok(()), Some(id)) = (report.send(joined.map(|_| unclaimed)).map_err(drop), id) {
            let _ = cluster.set(id);
            select! {
                biased;
                () = serving => {}
                never = agent.run() => match never {},
            }
        }
    }
    commands::decline(&links, requests);
}
