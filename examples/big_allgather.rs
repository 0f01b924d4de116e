//! Two processes gather parts of 4 GiB + 64 KiB, more than fits a 32-bit length, with a progress bar.
//!
//! It needs 16 GiB of memory. An argument gives another size.
//!
//! ```text
//! cargo run --release --example big_allgather
//! cargo run --release --example big_allgather 500MiB
//! ALLHANDS_TRANSPORTS=ofi ALLHANDS_MAX_MSG_SIZE=2GiB cargo run --release --features ofi --example big_allgather
//! ```

use std::{env, error::Error, time::Duration};

use allhands::Rank;
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Differs with the rank and the place, so that a misplaced byte shows.
fn value(rank: Rank, index: usize) -> u64 {
    (rank as u64 + 1) << 48 | index as u64
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let part_size = env::args().nth(1).map_or(Ok(ByteSize::gib(4) + ByteSize::kib(64)), |size| size.parse())?;
    let len = (part_size.as_u64() as usize).div_ceil(size_of::<u64>());
    let world = allhands::join_or_spawn(2).await?;
    let rank = world.rank();

    let mut buffer = vec![0; world.size() * len];
    buffer[rank * len..][..len].iter_mut().enumerate().for_each(|(index, element)| *element = value(rank, index));
    world.barrier().await?;

    let target = if rank == 0 { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    let bar = ProgressBar::with_draw_target(None, target).with_style(style);
    let mut gather = world.allgather_in_place(buffer);
    // A live handle, which does not borrow the operation.
    let progress = gather.progress();
    let mut ticks = tokio::time::interval(Duration::from_millis(100));
    let buffer = loop {
        tokio::select! {
            gathered = &mut gather => break gathered?,
            _ = ticks.tick() => {
                progress.total().inspect(|&total| bar.set_length(total));
                bar.set_position(progress.done());
            }
        }
    };
    bar.finish_and_clear();
    let time = bar.elapsed();

    if !buffer.iter().copied().eq((0..world.size()).flat_map(|from| (0..len).map(move |index| value(from, index)))) {
        return Err(format!("rank {rank} got a wrong part").into());
    }
    let backend = world.links().first().map_or("no link", |link| link.backend);
    println!(
        "rank {rank} gathered and checked {} parts of {} bytes over {backend} in {time:.1?}",
        world.size(),
        8 * len
    );
    Ok(world.shutdown().await?)
}
