//! `allhands run`.

use std::ffi::OsString;

use allhands::Launcher;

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
    /// Do not give each rank its own share of the CPUs
    #[arg(long)]
    no_bind: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Options {
    pub fn launcher(&self) -> Launcher {
        Launcher::new(&self.command[0], &self.command[1..])
            .ranks(self.ranks)
            .label(self.label)
            .keep_going(self.keep_going)
            .bind(!self.no_bind)
    }
}

fn parse_ranks(text: &str) -> Result<usize, &'static str> {
    match text {
        // What is left of mpirun's `-np`.
        "p" => Err("write `-n`, not `-np`"),
        _ => text.parse().map_err(|_| "give a whole number of ranks, such as `-n 4`"),
    }
}
