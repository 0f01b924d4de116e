//! What every member runs: steps whose state is a chain of hashes, with each result checked.
//!
//! It takes orders on its standard input, and reports on its standard error, between its log's lines.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Write},
    panic, process,
    sync::{Mutex, OnceLock},
    thread,
    time::Duration,
};

use allhands::{Cluster, Data, Epoch, Member, Result, Tag, Window, op};
use futures::{
    StreamExt,
    future::{OptionFuture, join_all},
};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::{select, sync::Notify, time::sleep};

use crate::{
    allocations::heap_in_use,
    assert_words,
    job::{block_on, wait_for_first_bytes},
    status_field, words,
};

/// Set for a member, to its first order or to nothing.
pub const FIRST_ORDER: &str = "CLUSTER_FIRST_ORDER";
/// How many words the state has after its chain.
pub const BALLAST: &str = "CLUSTER_BALLAST";
/// If set, a step is only a `hand_over` and an `allreduce`.
pub const PLAIN: &str = "CLUSTER_PLAIN";

const ECHO: Tag = 1;
const RING: Tag = 2;
/// What a member sends and writes after its pause.
const STALE: u64 = u64::MAX;
/// Leaves the cores to the processes that are starting.
const BETWEEN_STEPS: Duration = Duration::from_millis(5);

static CLUSTER: OnceLock<Cluster> = OnceLock::new();
/// Those that wait for their place in a step.
static ORDERS: Mutex<Vec<String>> = Mutex::new(Vec::new());
static GO: Notify = Notify::const_new();

/// In one write, so that no log line gets in between.
macro_rules! report {
    ($($line:tt)*) => { io::stderr().write_all(format!("{}\n", format_args!($($line)*)).as_bytes()).unwrap() };
}

pub fn run() -> ! {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    panic::set_hook(Box::new(|panic| {
        report!("{panic}");
        process::exit(101)
    }));
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_ansi(false).with_writer(io::stderr).init();
    let first = env::var(FIRST_ORDER).unwrap();
    thread::spawn(|| [first].into_iter().chain(io::stdin().lines().map(io::Result::unwrap)).for_each(obey));
    if let Err(error) = block_on(take_part()) {
        report!("ended {:?}: {error}", error.kind());
        process::exit(1)
    }
    report!("left");
    process::exit(0)
}

fn obey(order: String) {
    match order.split_once(' ').unwrap_or((&order, "")) {
        ("", _) => {}
        ("go", _) => GO.notify_one(),
        ("measure", _) => report_holdings(),
        ("declare_exited", name) => CLUSTER.wait().declare_exited(name),
        _ => ORDERS.lock().unwrap().push(order),
    }
}

fn is_ordered(order: &str) -> bool {
    ORDERS.lock().unwrap().extract_if(.., |given| given == order).count() > 0
}

/// To this thread, which would otherwise run on for a moment.
fn raise(signal: Signal) {
    // SAFETY: neither of the signals that come here has a handler.
    assert_eq!(unsafe { libc::raise(signal.as_raw()) }, 0);
}

fn report_holdings() {
    let [descriptors, threads] = ["fd", "task"].map(|name| fs::read_dir(format!("/proc/self/{name}")).unwrap().count());
    let mappings = fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    let [addresses, private] = ["VmSize", "RssAnon"].map(|field| status_field("self", field).unwrap());
    let (heap, arena) = ((heap_in_use() * 1024.0) as usize, CLUSTER.wait().epoch().world.stats().arena_used >> 10);
    report!("holdings {heap} {private} {arena} {addresses} {mappings} {descriptors} {threads}");
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

async fn take_part() -> Result<()> {
    let ballast = env::var(BALLAST).map_or(1000, |words| words.parse().unwrap());
    // Its origin, the number of steps, and their hash. A state that is lost shows as a second origin.
    let fresh = || Data::from([vec![fastrand::u64(..), 0, 0], words(0, 0, ballast)].concat());
    let mut state = fresh();
    let cluster = allhands::join_cluster().await?;
    CLUSTER.set(cluster.clone()).unwrap();
    tokio::spawn(cluster.requests::<u64>(ECHO).for_each_concurrent(None, async |(request, responder)| {
        assert_ne!(request.data[0], STALE, "a request has come from a member that was put out");
        // So that some are open when an epoch ends.
        sleep(BETWEEN_STEPS / 2).await;
        responder.reply(request.data);
    }));
    let mut work = Work::new(cluster.epoch(), ballast);
    loop {
        let outcome = work.step(&cluster, &state).await.inspect_err(|error| report!("failed step: {error}"));
        if let Ok((_, true)) = outcome {
            hold(&cluster).await?;
        }
        if outcome.is_ok() && is_ordered("leave") {
            return cluster.leave().await;
        }
        let (asked, question) = (fastrand::choice(&*work.epoch.members).unwrap(), fastrand::u64(..STALE));
        let request = work.is_full.then(|| cluster.request::<u64>(&asked.name, ECHO, [question]));
        let advance = cluster.advance(outcome.is_ok());
        if is_ordered("die_in_advance") {
            raise(Signal::KILL);
        }
        let (committed, next) = advance.await?;
        if committed {
            let (previous, new) = outcome.expect("a step has committed against a vote").0;
            report!("step {} {} {} {previous} {}", new[0], new[1], new[2], work.epoch.number);
            state = new;
        } else {
            report!("failed to commit");
            assert!(next.number > work.epoch.number);
            if next.newcomers.contains(&next.world.rank()) {
                state = fresh();
            }
        }
        match OptionFuture::from(request).await {
            Some(Ok(reply)) => assert_eq!(reply, [question]),
            Some(Err(error)) => report!("failed request: {error}"),
            None => {}
        }
        if next.number != work.epoch.number {
            work = Work::new(next, ballast);
        }
        sleep(BETWEEN_STEPS).await;
    }
}

/// Puts off this member's vote until it is told to go.
async fn hold(cluster: &Cluster) -> Result<()> {
    report!("held");
    select! {
        () = GO.notified() => return Ok(()),
        due = cluster.changed() => due?,
    }
    report!("due");
    GO.notified().await;
    Ok(())
}

/// What a member keeps for one epoch.
struct Work {
    epoch: Epoch,
    ballast: usize,
    is_full: bool,
    window: Option<Window<u64>>,
    steps: u64,
}

impl Work {
    fn new(epoch: Epoch, ballast: usize) -> Self {
        let names = Vec::from_iter(epoch.members.iter().map(|member| &*member.name)).join(",");
        let role = if epoch.newcomers.contains(&epoch.world.rank()) { "newcomer" } else { "holder" };
        report!("epoch {} {names} {role}", epoch.number);
        Self { epoch, ballast, is_full: env::var_os(PLAIN).is_none(), window: None, steps: 0 }
    }

    /// Returns the last hash and the next state, and whether any member has been told to hold.
    async fn step(&mut self, cluster: &Cluster, state: &Data<u64>) -> Result<((u64, Data<u64>), bool)> {
        let state = self.hand_over(state).await?;
        if self.is_full {
            self.exchange(cluster, state[2]).await?;
        }
        let (Epoch { world, members, number, .. }, head) = (&self.epoch, &state[..3]);
        let share = |member: &Member| hash((member, head)) >> 16;
        // The random part tells two attempts at one step apart.
        let own = [share(&members[world.rank()]), fastrand::u32(..).into(), is_ordered("hold").into()];
        let [shares, random, holds] = world.allreduce(own, op::Sum).await?;
        assert_eq!(shares, members.iter().map(share).sum::<u64>(), "the members' states differ");
        let mut next = state.to_vec();
        (next[1], next[2]) = (head[1] + 1, hash((head, random, number, members)));
        self.steps += 1;
        Ok(((head[2], next.into()), holds > 0))
    }

    async fn hand_over(&self, state: &Data<u64>) -> Result<Data<u64>> {
        let Epoch { world, newcomers, .. } = &self.epoch;
        let (handing, is_new) = (self.epoch.hand_over(state), newcomers.contains(&world.rank()));
        if !newcomers.is_empty() && is_ordered("die_in_hand_over") {
            is_new.then(|| wait_for_first_bytes(&handing));
            raise(Signal::KILL);
        }
        let state = handing.await?;
        if is_new {
            assert_words(&state[3..], 0, 0, self.ballast);
        }
        Ok(state)
    }

    /// A message and an atomic to the next member.
    async fn exchange(&mut self, cluster: &Cluster, hash: u64) -> Result<()> {
        let Epoch { world, members, .. } = &self.epoch;
        let (rank, size) = (world.rank(), world.size());
        let window = match &mut self.window {
            Some(window) => window,
            none => none.insert(world.window(1).await?),
        };
        if is_ordered("pause") {
            report!("pausing");
            raise(Signal::STOP);
            // Each begins before this member can have heard that it is out. Some may even succeed, where nobody looks.
            let others = || (0..size).filter(|&other| other != rank);
            let puts = join_all(others().map(|other| window.put(other, 0, [STALE])));
            let sends = join_all(others().map(|other| world.send(other, RING, [STALE])));
            let requests = join_all(others().map(|other| cluster.request::<u64>(&members[other].name, ECHO, [STALE])));
            _ = futures::join!(puts, sends, requests);
        }
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let count = window.fetch_add(next, 0, 1).await?;
        assert_eq!(world.sendrecv(next, previous, RING, [hash]).await?, [hash]);
        assert_eq!(count, self.steps, "the window has been written to");
        Ok(())
    }
}
