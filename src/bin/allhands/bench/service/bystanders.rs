//! The 8-byte ping-pong beside other things that a service has.

use allhands::Communicator;

use super::{Result, Row, TURNS};
use crate::bench::{measure, transfers::Transfers};

/// Nothing is sent with this tag or those after it.
const SILENT: u64 = 1000;

#[derive(Clone, Copy)]
enum Bystander {
    Listener,
    Receives,
    Threads,
}

pub async fn rows(world: &Communicator) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (bystander, name) in [
        (Bystander::Listener, "pingpong: a recv that another task awaits"),
        (Bystander::Receives, "pingpong: 10000 receives on other tags"),
        (Bystander::Threads, "pingpong: a multi-threaded runtime"),
    ] {
        let mut turns = [[0.0; 2]; TURNS];
        for turn in &mut turns {
            *turn = [pingpong(world.clone()).await?, beside(world, bystander).await?];
        }
        rows.push(Row::median_of(name, "µs", turns));
    }
    Ok(rows)
}

async fn pingpong(world: Communicator) -> Result<f64> {
    let mut workload = Transfers::pingpong(&world, 8)?;
    Ok(measure(&world, &mut workload).await? / 2.0 * 1e6)
}

async fn beside(world: &Communicator, bystander: Bystander) -> Result<f64> {
    let other = 1 - world.rank();
    match bystander {
        Bystander::Listener => {
            let listener = tokio::spawn(world.recv(other, SILENT));
            let time = pingpong(world.clone()).await;
            listener.abort();
            time
        }
        Bystander::Receives => {
            let _receives = Vec::from_iter((0..10_000).map(|index| world.recv(other, SILENT + index)));
            pingpong(world.clone()).await
        }
        Bystander::Threads => {
            let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_all().build()?;
            let time = runtime.spawn(pingpong(world.clone())).await;
            runtime.shutdown_background();
            time?
        }
    }
}
