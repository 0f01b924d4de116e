//! `allhands bench --service`: what messaging costs the rest of a service, and what the rest costs messaging.

mod bystanders;
mod call_counts;
mod growth;
mod idling;
mod requests;
mod responsiveness;
mod streams;
mod tracer;

use std::io::{self, Write};

use allhands::Communicator;

pub use self::tracer::trace;
use super::Result;

/// One figure, without and with some load.
struct Row {
    name: &'static str,
    unit: &'static str,
    without: f64,
    with: f64,
}

/// The machine changes speed from second to second, so the two figures of a row take this many turns.
const TURNS: usize = 5;

impl Row {
    /// The turn whose ratio is the median.
    fn median_of(name: &'static str, unit: &'static str, mut turns: [[f64; 2]; TURNS]) -> Self {
        turns.sort_by(|[a, b], [c, d]| (b / a).total_cmp(&(d / c)));
        let [without, with] = turns[TURNS / 2];
        Self { name, unit, without, with }
    }
}

/// `bulk` is the length of the largest message. The other loads are in proportion.
pub async fn run(world: &Communicator, bulk: usize, csv: bool) -> Result<()> {
    if world.size() != 2 {
        return Err("`--service` takes exactly 2 ranks; start it with `allhands run -n 2`".into());
    }
    // Refuses at once a size that the host cannot hold, where filling a `Vec` would get the process killed.
    world.alloc::<u8>(bulk.saturating_mul(2))?;
    // First, while the heap has no free memory to hide growth in.
    let mut rows = growth::rows(world, bulk).await?;
    rows.extend(responsiveness::rows(world, bulk).await?);
    rows.extend(idling::rows(world, bulk).await?);
    rows.extend(bystanders::rows(world).await?);
    rows.extend(requests::rows(world).await?);
    rows.extend(streams::rows(world, bulk).await?);
    rows.extend(call_counts::rows(world).await?);
    if world.rank() != 0 {
        return Ok(());
    }
    let mut out = io::stdout().lock();
    if !csv {
        writeln!(out, "{:<56}{:>6}{:>12}{:>12}{:>8}", "figure, and its load", "unit", "without", "with", "ratio")?;
    }
    for Row { name, unit, without, with } in rows {
        match csv {
            true => writeln!(out, "{name},{unit},{without:.4},{with:.4}")?,
            false => {
                // A figure that shows as zero has no ratio worth reading.
                let ratio = if without >= 0.005 { format!("{:>7.2}x", with / without) } else { String::new() };
                writeln!(out, "{name:<56}{unit:>6}{without:>12.2}{with:>12.2}{ratio}")?
            }
        }
    }
    Ok(())
}

/// The larger of the two ranks' figures.
async fn worst(world: &Communicator, figure: f64) -> Result<f64> {
    Ok(world.allreduce(figure, allhands::op::Max).await?)
}

fn quantile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples.get((samples.len() as f64 * share) as usize).copied().unwrap_or(0.0)
}
