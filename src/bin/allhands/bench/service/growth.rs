//! Whether a byte, or an operation, costs more when there are ten times as many.

use std::{fs, time::Instant};

use allhands::Communicator;

use super::{Result, Row, quantile, worst};
use crate::bench::{measure, transfers::Transfers};

const FEW_OPERATIONS: usize = 10_000;
const ROUNDS: usize = 9;

/// What each of some bytes or operations takes.
struct Cost {
    seconds: f64,
    bytes: f64,
}

pub async fn rows(world: &Communicator, bulk: usize) -> Result<Vec<Row>> {
    let before = resident()?;
    let few = operations(world, FEW_OPERATIONS, before).await?;
    let many = operations(world, 10 * FEW_OPERATIONS, before).await?;
    let before = resident()?;
    let (short, long) = (message(world, bulk / 20, before).await?, message(world, bulk / 2, before).await?);
    let row = |name, unit, without, with| Row { name, unit, without, with };
    Ok(vec![
        row("time of an operation: ten times as many in flight", "ns", few.seconds * 1e9, many.seconds * 1e9),
        row("memory of an operation: ten times as many in flight", "B", few.bytes, many.bytes),
        row("time of a byte: ten times as long a message", "ps", short.seconds * 1e12, long.seconds * 1e12),
        row("memory of a byte: ten times as long a message", "B", short.bytes, long.bytes),
    ])
}

/// In bytes.
fn resident() -> Result<f64> {
    let pages: f64 = fs::read_to_string("/proc/self/statm")?.split(' ').nth(1).unwrap_or_default().parse()?;
    Ok(pages * rustix::param::page_size() as f64)
}

/// Each rank posts `count` receives, each with a tag of its own, and then sends the other's in the opposite order.
async fn operations(world: &Communicator, count: usize, before: f64) -> Result<Cost> {
    let (other, mut times, mut peak) = (1 - world.rank(), Vec::new(), before);
    for _ in 0..ROUNDS {
        world.barrier().await?;
        let start = Instant::now();
        let receives = Vec::from_iter((0..count as u64).map(|tag| world.recv_as::<u64>(other, tag)));
        let sends = Vec::from_iter((0..count as u64).rev().map(|tag| world.send(other, tag, tag)));
        peak = peak.max(resident()?);
        for send in sends {
            send.await?;
        }
        for receive in receives {
            let message = receive.await?;
            if message.data != [message.tag] {
                return Err(format!("the message with tag {} brought wrong data", message.tag).into());
            }
        }
        times.push(start.elapsed().as_secs_f64());
    }
    each_of(world, 2 * count, quantile(times, 0.5), peak - before).await
}

/// The memory includes the message's source and its target.
async fn message(world: &Communicator, bytes: usize, before: f64) -> Result<Cost> {
    let mut workload = Transfers::pingpong(world, bytes)?;
    let seconds = measure(world, &mut workload).await? / 2.0;
    each_of(world, bytes, seconds, resident()? - before).await
}

async fn each_of(world: &Communicator, count: usize, seconds: f64, bytes: f64) -> Result<Cost> {
    Ok(Cost { seconds: worst(world, seconds).await? / count as f64, bytes: worst(world, bytes).await? / count as f64 })
}
