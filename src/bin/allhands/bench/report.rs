//! What rank 0 prints.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal, Write},
};

use allhands::LinkStats;
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::case::Case;

pub struct Report {
    ranks: usize,
    /// The rows so far. Lines of CSV are printed at once instead.
    table: Option<Vec<String>>,
    bar: ProgressBar,
}

impl Report {
    pub fn new(csv: bool, cases: usize, ranks: usize) -> Self {
        // Under `allhands run`, standard error is a pipe to the launcher, which says whether it has a terminal.
        let watched = io::stderr().is_terminal() || std::env::var_os("ALLHANDS_TERMINAL").is_some();
        let target = if watched && !csv {
            ProgressDrawTarget::term_like(Box::new(console::Term::buffered_stderr()))
        } else {
            ProgressDrawTarget::hidden()
        };
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").expect("the template is valid");
        let bar = ProgressBar::with_draw_target(Some(cases as u64), target).with_style(style);
        Self { ranks, table: (!csv).then(Vec::new), bar }
    }

    pub fn begin(&self, Case { op, bytes }: Case) {
        self.bar.set_message(format!("{op} {}", ByteSize(bytes as u64)));
    }

    pub fn add(&mut self, Case { op, bytes }: Case, seconds: f64) -> io::Result<()> {
        self.bar.inc(1);
        let microseconds = seconds * 1e6;
        let Some(table) = &mut self.table else {
            return writeln!(io::stdout(), "{op},{bytes},{},{microseconds:.4}", self.ranks);
        };
        let received = bytes * if op.gathers() { self.ranks - 1 } else { 1 };
        let rate =
            if received > 0 { format!("{}/s", ByteSize((received as f64 / seconds) as u64)) } else { "-".into() };
        table.push(format!("{op:<16}{:>10}{microseconds:>14.2}{rate:>16}", ByteSize(bytes as u64).to_string()));
        Ok(())
    }

    pub fn finish(self, links: &[LinkStats]) -> io::Result<()> {
        self.bar.finish_and_clear();
        let Some(table) = &self.table else { return Ok(()) };
        let backends = Vec::from_iter(BTreeSet::from_iter(links.iter().map(|link| link.backend))).join(" and ");
        let header = format!("{:<16}{:>10}{:>14}{:>16}", "operation", "size", "µs", "into a rank");
        writeln!(io::stdout(), "{} ranks over {backends}\n{header}\n{}", self.ranks, table.join("\n"))
    }
}
