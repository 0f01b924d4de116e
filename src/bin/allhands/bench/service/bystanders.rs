//! The 8-byte ping-pong beside other things that a service has.

use allhands::Communicator;

use super::{Result, Row, TURNS};
use crate::bench::{measure, transfers::Transfers};

/// Nothing is sent with this tag or those after it.
const SILENT: u64 = 1000;
const UNMATCHED: u64 = SILENT - 1;

pub async fn rows(world: &Communicator) -> Result<Vec<Row>> {
    Ok(vec![
        row(world, "pingpong: a recv that another task awaits", || beside_a_listener(world)).await?,
        row(world, "pingpong: 10000 receives on other tags", || beside_receives(world)).await?,
        row(world, "pingpong: 100000 unmatched messages each way", || beside_messages(world)).await?,
        row(world, "pingpong: a multi-threaded runtime", || beside_threads(world)).await?,
    ])
}

async fn row<F>(world: &Communicator, name: &'static str, beside: impl Fn() -> F) -> Result<Row>
where
    F: Future<Output = Result<f64>>,
{
    let mut turns = [[0.0; 2]; TURNS];
    for turn in &mut turns {
        *turn = [pingpong(world.clone()).await?, beside().await?];
    }
    Ok(Row::median_of(name, "µs", turns))
}

async fn pingpong(world: Communicator) -> Result<f64> {
    let mut workload = Transfers::pingpong(&world, 8)?;
    Ok(measure(&world, &mut workload).await? / 2.0 * 1e6)
}

async fn beside_a_listener(world: &Communicator) -> Result<f64> {
    let listener = tokio::spawn(world.recv(1 - world.rank(), SILENT));
    let time = pingpong(world.clone()).await;
    listener.abort();
    time
}

async fn beside_receives(world: &Communicator) -> Result<f64> {
    let _receives = Vec::from_iter((0..10_000).map(|index| world.recv(1 - world.rank(), SILENT + index)));
    pingpong(world.clone()).await
}

async fn beside_messages(world: &Communicator) -> Result<f64> {
    let other = 1 - world.rank();
    let sends = Vec::from_iter((0..100_000).map(|_| world.send(other, UNMATCHED, 0u64)));
    world.barrier().await?;
    let time = pingpong(world.clone()).await?;
    // Those past the credit are still with their sender, and each would take a round trip of its own.
    let receives = Vec::from_iter(sends.iter().map(|_| world.recv(other, UNMATCHED)));
    for receive in receives {
        receive.await?;
    }
    for send in sends {
        send.await?;
    }
    Ok(time)
}

async fn beside_threads(world: &Communicator) -> Result<f64> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_all().build()?;
    let time = runtime.spawn(pingpong(world.clone())).await;
    runtime.shutdown_background();
    time?
}
