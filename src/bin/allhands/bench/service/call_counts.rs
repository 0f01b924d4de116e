//! What a ping-pong asks of the kernel and of the allocator, once it is under way.

use allhands::Communicator;
use taktora_bounded_alloc::CountingAllocator;

use super::{Result, Row, tracer::Tracer};
use crate::bench::{Workload, transfers::Transfers};

/// The system's allocator. It counts only for the row that asks, since counting would slow whatever is timed.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::new();

/// Enough that credit goes back several times.
const ROUND_TRIPS: usize = 10_000;

pub async fn rows(world: &Communicator) -> Result<Vec<Row>> {
    let allocations = || Ok(ALLOCATOR.alloc_count() as f64);
    ALLOCATOR.set_tracking(true);
    let allocations = Row {
        name: "allocations of a round trip: recv instead of recv_into",
        unit: "calls",
        without: of_each(&mut Transfers::pingpong(world, 8)?, allocations).await?,
        with: of_each(&mut Transfers::pingpong(world, 8)?.receiving_data(), allocations).await?,
    };
    ALLOCATOR.set_tracking(false);
    let mut tracer = if world.rank() == 0 { Tracer::attach()? } else { None };
    let mut system_calls = || tracer.as_mut().map_or(Ok(f64::NAN), Tracer::count);
    let system_calls = Row {
        name: "system calls of a round trip: 1 KiB instead of 8 B",
        unit: "calls",
        without: of_each(&mut Transfers::pingpong(world, 8)?, &mut system_calls).await?,
        with: of_each(&mut Transfers::pingpong(world, 1 << 10)?, &mut system_calls).await?,
    };
    Ok(vec![allocations, system_calls])
}

/// How much one call adds to `count`, after as many have warmed up.
async fn of_each(workload: &mut impl Workload, mut count: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut added = 0.0;
    for _ in 0..2 {
        let before = count()?;
        for _ in 0..ROUND_TRIPS {
            workload.call().await?;
        }
        added = count()? - before;
    }
    Ok(added / ROUND_TRIPS as f64)
}
