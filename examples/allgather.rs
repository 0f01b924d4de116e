//! Four processes exchange parts of different sizes, and check what they got.
//!
//! ```text
//! cargo run --release --example allgather
//! ALLHANDS_TRANSPORTS=tcp cargo run --release --example allgather
//! ```

use std::{error::Error, time::Instant};

use allhands::Rank;

const ROUNDS: u64 = 5;
const MIB: f64 = (1 << 20) as f64;

/// Rank r has (r + 1) × 8 MiB. The others need not know that to receive it.
fn part_len(rank: Rank) -> usize {
    (rank + 1) << 20
}

fn value(round: u64, rank: Rank, index: usize) -> u64 {
    round << 56 | (rank as u64) << 40 | index as u64
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    // Started by hand, this launches four copies of the program. Under `allhands run` it joins that job.
    let world = allhands::join_or_spawn(4).await?;
    let rank = world.rank();

    let mut seconds = Vec::new();
    let mut sizes = Vec::new();
    for round in 0..ROUNDS {
        // A `Vec` would do too. Ranks on this host read a buffer from `alloc` in place.
        let mut part = world.alloc::<u64>(part_len(rank))?;
        part.iter_mut().enumerate().for_each(|(index, element)| *element = value(round, rank, index));

        world.barrier().await?;
        let start = Instant::now();
        let parts = world.allgather(part).await?;
        // Reading every element is timed too, since data that is read in place has not moved until then.
        for (from, part) in parts.iter().enumerate() {
            if !part.iter().copied().eq((0..part_len(from)).map(|index| value(round, from, index))) {
                return Err(format!("rank {rank} got a wrong part from rank {from}").into());
            }
        }
        seconds.push(start.elapsed().as_secs_f64());
        sizes = parts.iter().map(|part| size_of_val(&**part) as f64 / MIB).collect();
    }

    seconds.sort_by(f64::total_cmp);
    let median = seconds[seconds.len() / 2];
    let backend = world.links().first().map_or("no link", |link| link.backend);
    println!(
        "rank {rank} got and checked parts of {sizes:.0?} MiB over {backend} in {:.1} ms ({:.1} GiB/s)",
        median * 1e3,
        sizes.iter().sum::<f64>() / 1024.0 / median,
    );
    Ok(world.shutdown().await?)
}
