//! Sorts 100 million keys across four processes, and checks the result.
//!
//! Each rank sorts its own keys, the ranks agree on splitters from a sample, and one `alltoall` takes every key to the
//! rank that owns its range. Afterwards no key on a rank is larger than any key on the next.
//!
//! ```text
//! cargo run --release --example sample_sort             # takes about 2 GiB of memory
//! cargo run --release --example sample_sort -- 1000000  # another number of keys
//! ```

use std::{env, error::Error, time::Instant};

use allhands::{Buffer, Communicator, Data, op};

/// From each rank, for each range. More samples make the ranges more even.
const OVERSAMPLING: usize = 64;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let count = env::args().nth(1).map_or(Ok(100_000_000), |count| count.parse());
    let count: usize = count.map_err(|error| format!("give the number of keys, such as 1000000: {error}"))?;
    let world = allhands::join_or_spawn(4).await?;

    let keys = own_keys(&world, count)?;
    let before = world.allreduce(fingerprint(&keys), op::Sum).await?;
    let start = Instant::now();
    let sorted = sample_sort(&world, keys).await?;
    let seconds = world.allreduce(start.elapsed().as_secs_f64(), op::Max).await?;

    // The largest key of all ranks before this one.
    let largest_before = world.exclusive_scan(sorted.last().copied().unwrap_or(0), op::Max).await?;
    let in_order = largest_before.iter().chain(&sorted).is_sorted();
    if !in_order || world.allreduce(fingerprint(&sorted), op::Sum).await? != before {
        return Err(format!("rank {} has keys that are out of order, or not the original ones", world.rank()).into());
    }
    if let Some(shares) = world.gather(0, sorted.len()).await? {
        let shares: Vec<_> = shares.iter().map(|share| share[0]).collect();
        println!("sorted and checked {count} keys in {seconds:.2} s; the ranks hold {shares:?}");
    }
    Ok(world.shutdown().await?)
}

/// Returns this rank's range of all ranks' keys, in order. Equal keys all go to one rank.
async fn sample_sort(world: &Communicator, mut keys: Buffer<u64>) -> allhands::Result<Vec<u64>> {
    keys.sort_unstable();
    let keys = keys.freeze();

    let stride = (keys.len() / (OVERSAMPLING * world.size())).max(1);
    let mut samples = world.allgather(Vec::from_iter(keys.iter().copied().step_by(stride))).await?.concat();
    samples.sort_unstable();

    // Rank r gets the keys from splitter r up to splitter r + 1.
    let start_of = |rank| match samples.get(rank * samples.len() / world.size()) {
        Some(splitter) => keys.partition_point(|key| key < splitter),
        None => keys.len(),
    };
    // Slicing copies nothing, and ranks on this host read their slices in place.
    let slices = (0..world.size()).map(|rank| keys.slice(start_of(rank)..start_of(rank + 1)));
    let runs: Vec<Data<u64>> = world.alltoall(slices).await?;

    // The stable sort finds the sorted runs, and merges them.
    let mut merged = runs.concat();
    merged.sort();
    Ok(merged)
}

/// This rank's share of `count` scrambled keys.
fn own_keys(world: &Communicator, count: usize) -> allhands::Result<Buffer<u64>> {
    let indices = (world.rank()..count).step_by(world.size());
    let mut keys = world.alloc(indices.len())?;
    keys.iter_mut().zip(indices).for_each(|(key, index)| *key = scramble(index as u64));
    Ok(keys)
}

fn scramble(number: u64) -> u64 {
    let mixed = (number + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 31).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

/// A count and a checksum that do not depend on order. Sums of integers wrap.
fn fingerprint(keys: &[u64]) -> [u64; 2] {
    [keys.len() as u64, keys.iter().map(|&key| scramble(key >> 1) ^ key).fold(0, u64::wrapping_add)]
}
