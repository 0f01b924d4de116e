//! `allhands bench --cluster`: what it costs that members come and go.
//!
//! This process is no member. It starts the members, orders them about, and compares the times that they report.

mod fleet;
mod lines;
mod member;
mod parts;

use std::io::{self, Write};

use bytesize::ByteSize;
use clap::{ValueEnum, builder::RangedU64ValueParser};

pub use self::member::Role;
use super::Result;

/// Trials of the parts that take seconds each.
const LONG_TRIALS: usize = 3;

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// `advance` with no change, against `agree`
    Advance,
    /// Kill a member and start it again
    Restart,
    /// Give a newcomer the state
    HandOver,
    /// Admit many members at once, and let them leave
    Growth,
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Clusters")]
pub struct Options {
    /// Instead, start a cluster on this host, and measure what it costs that members come and go. By default, every part
    #[arg(long, value_name = "PART", num_args = 0.., value_delimiter = ',')]
    #[arg(conflicts_with_all = ["cases", "service", "buffers"])]
    cluster: Option<Vec<Part>>,
    /// How many members it has
    #[arg(long, value_name = "N", default_value = "8", requires = "cluster", value_parser = count_from(3))]
    members: usize,
    /// How often each figure is measured. `hand-over` and `growth` stop at 3
    #[arg(long, value_name = "N", default_value = "16", requires = "cluster", value_parser = count_from(1))]
    trials: usize,
    /// The state to hand over, of which every member holds a copy
    #[arg(long, value_name = "BYTES", default_value = "1GiB", requires = "cluster")]
    state: ByteSize,
    /// How many members it grows to, from 3
    #[arg(long, value_name = "N", default_value = "200", requires = "cluster", value_parser = count_from(4))]
    grow_to: usize,
}

/// A cluster takes no more than 4,094 members.
fn count_from(least: u64) -> RangedU64ValueParser<usize> {
    (least..=4094).into()
}

/// One figure, from each trial.
struct Row {
    name: String,
    unit: &'static str,
    /// The best first.
    trials: Vec<f64>,
}

impl Row {
    fn cost(name: impl Into<String>, unit: &'static str, trials: impl IntoIterator<Item = f64>) -> Self {
        let mut trials = Vec::from_iter(trials);
        trials.sort_by(f64::total_cmp);
        Self { name: name.into(), unit, trials }
    }

    fn speed(name: impl Into<String>, unit: &'static str, trials: impl IntoIterator<Item = f64>) -> Self {
        let mut row = Self::cost(name, unit, trials);
        row.trials.reverse();
        row
    }
}

impl Options {
    pub fn is_chosen(&self) -> bool {
        self.cluster.is_some()
    }

    pub fn run(self, csv: bool) -> Result<()> {
        let Self { cluster, members, trials, state, grow_to } = self;
        let chosen = cluster.filter(|parts| !parts.is_empty()).unwrap_or_else(|| Part::value_variants().to_vec());
        let mut out = io::stdout();
        if !csv {
            let heading = format!("figure, with {members} members");
            writeln!(out, "{heading:<56}{:>7}{:>10}{:>10}{:>8}", "unit", "median", "worst", "trials")?;
        }
        for part in chosen {
            let rows = match part {
                Part::Advance => parts::advance(members, trials)?,
                Part::Restart => parts::restart(members, trials)?,
                Part::HandOver => parts::hand_over(members, state, trials.min(LONG_TRIALS))?,
                Part::Growth => parts::growth(grow_to, trials.min(LONG_TRIALS))?,
            };
            for Row { name, unit, trials } in rows {
                let (median, worst, count) = (trials[trials.len() / 2], trials[trials.len() - 1], trials.len());
                match csv {
                    true => writeln!(out, "{name},{unit},{median:.4},{worst:.4},{count}")?,
                    false => writeln!(out, "{name:<56}{unit:>7}{median:>10.2}{worst:>10.2}{count:>8}")?,
                }
            }
        }
        Ok(())
    }
}
