//! `allhands run`.

use std::{ffi::OsString, time::Duration};

use allhands::{Launcher, Restart};

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks, allow_negative_numbers = true)]
    ranks: usize,
    /// Start each line of output with its rank
    #[arg(long)]
    label: bool,
    /// Let the other ranks run on when one fails
    #[arg(long)]
    keep_going: bool,
    /// Start a process again when it exits, for a cluster: `always`, or only `on-failure`
    #[arg(long, value_name = "WHEN", value_parser = parse_restart)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "always")]
    restart: Option<Restart>,
    /// Do not give each rank its own share of the CPUs
    #[arg(long)]
    no_bind: bool,
    /// Stop the job after this long, such as `90s`, and print what its ranks were waiting for
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    timeout: Option<Duration>,
    /// How long the ranks have to end after SIGTERM, before they are killed [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    grace: Option<Duration>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Options {
    pub fn launcher(&self) -> Launcher {
        let launcher = Launcher::new(&self.command[0], &self.command[1..])
            .ranks(self.ranks)
            .label(self.label)
            .keep_going(self.keep_going)
            .restart(self.restart.unwrap_or_default())
            .bind(!self.no_bind);
        let launcher = self.grace.into_iter().fold(launcher, Launcher::grace);
        self.timeout.into_iter().fold(launcher, Launcher::timeout)
    }
}

fn parse_ranks(text: &str) -> Result<usize, &'static str> {
    match text {
        // What is left of mpirun's `-np`.
        "p" => Err("write `-n`, not `-np`"),
        _ => text.parse().map_err(|_| "give a whole number of ranks, such as `-n 4`"),
    }
}

/// With the spellings of Docker, Kubernetes and systemd.
fn parse_restart(text: &str) -> Result<Restart, &'static str> {
    match &*text.to_ascii_lowercase().replace(['-', '_'], "") {
        "always" => Ok(Restart::Always),
        "onfailure" => Ok(Restart::OnFailure),
        "never" | "no" => Ok(Restart::Never),
        _ => Err("write `--restart`, `--restart=on-failure` or `--restart=never`"),
    }
}

/// A bare number is seconds, as for `timeout` and `mpirun --timeout`.
fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim();
    let unit = if text.ends_with(|last: char| last.is_ascii_digit()) { "s" } else { "" };
    // To humantime, `5M` would be five months.
    humantime::parse_duration(&(text.to_ascii_lowercase() + unit)).map_err(|_| "give a time, such as `90s` or `5m`")
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    parse_time(text).ok().filter(|time| !time.is_zero()).ok_or("give a time above zero, such as `90s` or `5m`")
}
