//! Ranks with little to do take work from the others, who never notice.
//!
//! Each rank exposes its tasks, and has a shared counter of those that are taken. Anyone claims a batch with
//! `fetch_add`, and reads it with `get`. Rank 0 starts with nearly everything.
//!
//! ```text
//! cargo run --release --example work_stealing
//! ```

use std::error::Error;

use allhands::{Rank, op::Sum};

/// Enough work to hide a round trip, and little enough that all ranks finish together.
const BATCH: usize = 256;

fn tasks_of(rank: Rank) -> Vec<u64> {
    let count = if rank == 0 { 400_000 } else { 1000 * rank as u64 };
    (1..=count).map(|task| task + 1_000_000 * rank as u64).collect()
}

/// The length of a Collatz sequence, which nobody can tell beforehand.
fn work(task: u64) -> u64 {
    std::iter::successors(Some(task), |&n| (n > 1).then(|| if n % 2 == 0 { n / 2 } else { 3 * n + 1 })).count() as u64
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let world = allhands::join_or_spawn(4).await?;
    let (rank, size) = (world.rank(), world.size());
    let tasks = world.expose(tasks_of(rank)).await?;
    let taken = world.window::<u64>(1).await?;

    let (mut done, mut stolen, mut total) = (0, 0, 0);
    // Its own first. A queue that is empty stays so, and one round is enough.
    for owner in (rank..size).chain(0..rank) {
        loop {
            let first = taken.fetch_add(owner, 0, BATCH as u64).await? as usize;
            let Some(left @ 1..) = tasks.len_at(owner).checked_sub(first) else { break };
            let batch = tasks.get(owner, first, left.min(BATCH)).await?;
            total += batch.iter().copied().map(work).sum::<u64>();
            done += batch.len() as u64;
            stolen += if owner == rank { 0 } else { batch.len() as u64 };
        }
    }

    let [done, stolen, total] = world.allreduce([done, stolen, total], Sum).await?;
    if rank == 0 {
        let all = Vec::from_iter((0..size).flat_map(tasks_of));
        if (done, total) != (all.len() as u64, all.into_iter().map(work).sum()) {
            return Err("a task was lost, or done twice".into());
        }
        println!("{size} ranks did each of {done} tasks once, and stole {stolen} of them");
    }
    Ok(world.shutdown().await?)
}
