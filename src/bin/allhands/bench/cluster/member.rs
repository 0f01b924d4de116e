//! `allhands bench-member`: what each process of the benchmark's clusters does. Its settings are in its environment.

use std::{
    env,
    io::{self, Write},
    process, thread,
};

use allhands::{Cluster, Data, Epoch, op};
use tokio::{select, sync::mpsc};

use super::{
    Result,
    lines::{Order, Report, now},
};
use crate::bench::{BATCH_SECONDS, Workload, time};

/// The machine changes speed from moment to moment, so `agree` and `advance` take this many turns in a trial.
const TURNS: usize = 4;

#[derive(Clone, Copy, clap::Subcommand)]
pub enum Role {
    /// Time `agree` and `advance` by turns
    Advance,
    /// Make steps without a pause
    Step,
    /// Join when ordered to, and make one step in each epoch
    Follow,
    /// Hold a state, and hand it over to each newcomer
    Hold { bytes: usize },
    /// Join holders, and time `hand_over`
    Receive {
        bytes: usize,
        /// Time one message from the first holder instead
        #[arg(long)]
        plain: bool,
    },
}

type Orders = mpsc::UnboundedReceiver<Order>;

impl Role {
    /// Runs until it is ordered to leave, or its input ends.
    pub async fn play(self) -> Result<()> {
        let mut orders = read_orders()?;
        if let Self::Follow = self {
            report(Report::Started {})?;
            orders.recv().await;
        }
        let cluster = allhands::join_cluster().await?;
        match self {
            Self::Advance => compare_calls(&cluster).await,
            Self::Step => make_steps(&cluster, orders).await,
            Self::Follow => follow(&cluster, orders, async |epoch| count(&epoch).await).await,
            Self::Hold { bytes } => {
                // Refuses at once what the host cannot hold, where filling a `Vec` would get some process killed.
                let world = cluster.epoch().world;
                world.alloc::<u8>(bytes.saturating_mul(world.size() + 1))?;
                let state = Data::from(Vec::from_iter(words(bytes)));
                follow(&cluster, orders, async move |epoch| hand_over(&epoch, state, bytes, false).await).await
            }
            Self::Receive { bytes, plain } => {
                follow(&cluster, orders, async move |epoch| hand_over(&epoch, Vec::new().into(), bytes, plain).await)
                    .await
            }
        }
    }
}

/// Ends the process with its input, so that no member outlives the benchmark.
fn read_orders() -> io::Result<Orders> {
    let (sender, orders) = mpsc::unbounded_channel();
    thread::Builder::new().spawn(move || {
        let lines = io::stdin().lines().map_while(io::Result::ok);
        lines.filter_map(|line| Order::parse(&line)).for_each(|order| _ = sender.send(order));
        process::exit(0)
    })?;
    Ok(orders)
}

fn report(report: Report) -> Result<()> {
    Ok(io::stdout().write_all(format!("{} {report}\n", env::var("ALLHANDS_NAME")?).as_bytes())?)
}

fn report_commit(epoch: &Epoch, at: f64) -> Result<()> {
    report(Report::Committed { epoch: epoch.number, size: epoch.world.size(), rank: epoch.world.rank(), at })
}

struct Agree(Epoch);
struct Advance(Cluster);

impl Workload for Agree {
    async fn call(&mut self) -> Result<()> {
        if self.0.world.agree(true).await? { Ok(()) } else { Err("`agree` gave `false`".into()) }
    }

    async fn check(&mut self) -> Result<()> {
        self.call().await
    }
}

impl Workload for Advance {
    async fn call(&mut self) -> Result<()> {
        if self.0.advance(true).await?.0 { Ok(()) } else { Err("a step did not commit".into()) }
    }

    async fn check(&mut self) -> Result<()> {
        self.call().await
    }
}

async fn compare_calls(cluster: &Cluster) -> Result<()> {
    let (_, epoch) = cluster.advance(true).await?;
    let (world, mut agree, mut advance) = (epoch.world.clone(), Agree(epoch), Advance(cluster.clone()));
    time(&world, &mut agree, 1).await?;
    let mut calls = 1;
    while time(&world, &mut agree, calls).await? < BATCH_SECONDS {
        calls *= 2;
    }
    loop {
        let mut seconds = [0.0; 2];
        for _ in 0..TURNS {
            seconds[0] += time(&world, &mut agree, calls).await?;
            seconds[1] += time(&world, &mut advance, calls).await?;
        }
        let [agree, advance] = seconds.map(|seconds| seconds / (TURNS * calls) as f64);
        if world.rank() == 0 {
            report(Report::Calls { agree, advance })?;
        }
    }
}

/// The work of a small step. Resolves to its vote.
async fn count(epoch: &Epoch) -> Result<bool> {
    match epoch.world.allreduce([1usize], op::Sum).await {
        Ok([sum]) if sum != epoch.world.size() => Err(format!("{} members counted {sum}", epoch.world.size()).into()),
        outcome => Ok(outcome.is_ok()),
    }
}

async fn make_steps(cluster: &Cluster, mut orders: Orders) -> Result<()> {
    let (mut epoch, mut reported, mut commits) = (cluster.epoch(), 0, Vec::new());
    loop {
        let (committed, next) = cluster.advance(count(&epoch).await?).await?;
        let at = now();
        if committed {
            commits.push(at);
        }
        if committed && reported != epoch.number {
            reported = epoch.number;
            report_commit(&epoch, at)?;
        }
        // Only after a commit, which closes the gap that reaches over the end.
        if committed && let Ok(Order::Gaps { from, middle, to }) = orders.try_recv() {
            report(gaps(&commits, from, middle, to))?;
            commits.drain(..commits.len() - 1);
        }
        epoch = next;
    }
}

fn gaps(commits: &[f64], from: f64, middle: f64, to: f64) -> Report {
    let during = |from, to| {
        let overlapping = commits.windows(2).filter(|pair| pair[1] > from && pair[0] < to);
        let mut gaps = Vec::from_iter(overlapping.map(|pair| pair[1] - pair[0]));
        gaps.sort_by(f64::total_cmp);
        gaps
    };
    let (before, after) = (during(from, middle), during(middle, to));
    let longest = |gaps: &[f64]| gaps.last().copied().unwrap_or(0.0);
    let usual = after.get(after.len() / 2).copied().unwrap_or(0.0);
    Report::Gaps { usual, before: longest(&before), after: longest(&after) }
}

/// Does `work` once in each epoch, and otherwise sleeps. The only order that it expects is to leave.
async fn follow(
    cluster: &Cluster,
    mut orders: Orders,
    work: impl AsyncFnOnce(Epoch) -> Result<bool> + Clone,
) -> Result<()> {
    let (mut epoch, mut worked) = (cluster.epoch(), 0);
    loop {
        let is_new = worked != epoch.number;
        let vote = !is_new || work.clone()(epoch.clone()).await?;
        let is_due = async { if is_new { Ok(()) } else { cluster.changed().await } };
        select! {
            biased;
            _ = orders.recv(), if vote => return Ok(cluster.leave().await?),
            due = is_due => due?,
        }
        let (committed, next) = cluster.advance(vote).await?;
        if committed && is_new {
            report_commit(&epoch, now())?;
        }
        (worked, epoch) = (epoch.number, next);
    }
}

/// The state, which does not compress.
fn words(bytes: usize) -> impl Iterator<Item = u64> {
    (0..bytes as u64 / 8).map(|index| {
        let word = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (word ^ word >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9)
    })
}

async fn hand_over(epoch: &Epoch, state: Data<u64>, bytes: usize, is_plain: bool) -> Result<bool> {
    let (world, holders) = (&epoch.world, epoch.world.size() - epoch.newcomers.len());
    // Founders have each made the state for themselves.
    if holders == 0 || epoch.newcomers.is_empty() {
        return Ok(true);
    }
    let sent = || world.links().iter().map(|link| (link.name.clone(), link.sent)).collect::<Vec<_>>();
    let before = sent();
    let is_plain = world.allreduce(u8::from(is_plain), op::Max).await? > 0;
    let start = now();
    let state = match world.rank() {
        _ if !is_plain => epoch.hand_over(&state).await?,
        0 => world.send(holders, 0, &state).await.map(|()| state)?,
        rank if rank == holders => world.recv_as(0, 0).await?.data,
        _ => state,
    };
    let seconds = now() - start;
    world.barrier().await?;
    // By link, since that to an earlier newcomer may have closed meanwhile.
    let earlier = |name: &_| before.iter().find(|(other, _)| other == name).map_or(0, |&(_, sent)| sent);
    let own: u64 = sent().iter().map(|(name, sent)| sent.saturating_sub(earlier(name))).sum();
    let most = world.allreduce(own, op::Max).await?;
    if world.rank() >= holders {
        if !state.iter().copied().eq(words(bytes)) {
            return Err("`hand_over` brought wrong data".into());
        }
        report(Report::Received { seconds, share: most as f64 * holders as f64 / bytes as f64 })?;
    }
    Ok(true)
}
