//! How much sooner requests are answered when many tasks make them.

use std::time::Instant;

use allhands::Communicator;
use futures::{StreamExt, future::try_join_all};

use super::{Result, Row, TURNS, worst};

const TASKS: usize = 64;
const REQUESTS: usize = 100 * TASKS;
const TAG: u64 = 0;

pub async fn rows(world: &Communicator) -> Result<Vec<Row>> {
    let mut turns = [[0.0; 2]; TURNS];
    for turn in &mut turns {
        *turn = [time_of_one(world, 1).await?, time_of_one(world, TASKS).await?];
    }
    Ok(vec![Row::median_of("time of a request: 64 tasks ask instead of one", "µs", turns)])
}

async fn time_of_one(world: &Communicator, tasks: usize) -> Result<f64> {
    world.barrier().await?;
    let start = Instant::now();
    if world.rank() == 0 {
        let ask = |world: Communicator| async move {
            for number in 0..REQUESTS / tasks {
                world.request::<u64>(1, TAG, [number as u64]).await?;
            }
            allhands::Result::Ok(())
        };
        let outcomes = try_join_all((0..tasks).map(|_| tokio::spawn(ask(world.clone())))).await?;
        outcomes.into_iter().collect::<allhands::Result<()>>()?;
    } else {
        let mut requests = world.requests::<u64>(TAG).take(REQUESTS);
        while let Some((request, responder)) = requests.next().await {
            responder.reply([request.data[0]]);
        }
    }
    worst(world, start.elapsed().as_secs_f64() / REQUESTS as f64 * 1e6).await
}
