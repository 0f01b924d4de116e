//! What else gets done while bulk data moves, and whether that moves while something else is done.

use std::{
    hint,
    time::{Duration, Instant},
};

use allhands::{Communicator, Data, Progress};
use tokio::{task::JoinHandle, time::sleep};

use super::{Result, Row, quantile, worst};

const TICK: Duration = Duration::from_millis(1);
/// Enough that the 99th percentile is no single sample.
const SAMPLES: usize = 500;
const ROUNDS: usize = 5;
/// A transfer that takes longer has waited for the computing to end.
const LONGEST_COMPUTING: Duration = Duration::from_secs(1);

const BULK: u64 = 0;
const PING: u64 = 1;

/// Rank 0's source, or rank 1's target.
enum End {
    Source(Data),
    Target(Vec<u8>),
}

impl End {
    fn new(world: &Communicator, len: usize) -> Self {
        if world.rank() == 0 { Self::Source(vec![1; len].into()) } else { Self::Target(vec![1; len]) }
    }

    /// Moves the message, calling `meanwhile` between starting and awaiting it.
    async fn transfer(&mut self, world: &Communicator, meanwhile: impl FnOnce(Progress)) -> Result<()> {
        match self {
            Self::Source(data) => {
                let send = world.send(1, BULK, &*data);
                meanwhile(send.progress());
                send.await?;
            }
            Self::Target(buffer) => {
                let receive = world.recv_into(0, BULK, std::mem::take(buffer));
                meanwhile(receive.progress());
                *buffer = receive.await?.0;
            }
        }
        Ok(())
    }
}

pub async fn rows(world: &Communicator, bulk: usize) -> Result<Vec<Row>> {
    let mut end = End::new(world, bulk);
    let mut rows = Vec::new();
    type Sampler = fn(Communicator) -> JoinHandle<Result<Vec<f64>>>;
    for (name, start) in [
        ("lateness of a 1 ms timer (p99): a bulk transfer", (|_| tokio::spawn(lateness())) as Sampler),
        ("8-byte round trip (p99): a bulk transfer", |world| tokio::spawn(round_trips(world))),
    ] {
        world.barrier().await?;
        let without = worst(world, quantile(start(world.clone()).await??, 0.99)).await?;
        let sampler = start(world.clone());
        while worst(world, f64::from(!sampler.is_finished())).await? > 0.0 {
            end.transfer(world, drop).await?;
        }
        rows.push(Row { name, unit: "µs", without, with: worst(world, quantile(sampler.await??, 0.99)).await? });
    }

    let mut end = End::new(world, bulk / 16);
    let without = overlapped(world, &mut end, None).await?;
    for (busy, name) in [(0, "a transfer: its sender computes"), (1, "a transfer: its receiver computes")] {
        rows.push(Row { name, unit: "ms", without, with: overlapped(world, &mut end, Some(busy)).await? });
    }
    Ok(rows)
}

async fn lateness() -> Result<Vec<f64>> {
    let mut samples = Vec::new();
    for _ in 0..SAMPLES {
        let start = Instant::now();
        sleep(TICK).await;
        samples.push(start.elapsed().saturating_sub(TICK).as_secs_f64() * 1e6);
    }
    Ok(samples)
}

async fn round_trips(world: Communicator) -> Result<Vec<f64>> {
    let mut samples = Vec::new();
    for _ in 0..SAMPLES {
        if world.rank() == 1 {
            world.send(0, PING, world.recv_as::<u64>(0, PING).await?.data).await?;
            continue;
        }
        sleep(TICK).await;
        let start = Instant::now();
        world.sendrecv(1, 1, PING, 0u64).await?;
        samples.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(samples)
}

/// The ms that a transfer takes, if the `busy` rank keeps its thread until the bytes have moved.
async fn overlapped(world: &Communicator, end: &mut End, busy: Option<usize>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        world.barrier().await?;
        let start = Instant::now();
        let compute = |progress: Progress| {
            let is_under_way = || Some(progress.done()) != progress.total();
            while busy == Some(world.rank()) && is_under_way() && start.elapsed() < LONGEST_COMPUTING {
                hint::spin_loop();
            }
        };
        end.transfer(world, compute).await?;
        times.push(worst(world, start.elapsed().as_secs_f64() * 1e3).await?);
    }
    Ok(quantile(times, 0.5))
}
