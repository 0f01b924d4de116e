//! `allhands inspect`.

use std::env;

use allhands::{Builder, Inspector, Result};

#[derive(clap::Args)]
#[command(after_help = "With no secret set, it is read from the environment of a rank of yours.")]
pub struct Options {
    /// Print everything, as JSON
    #[arg(long, conflicts_with = "dot")]
    json: bool,
    /// Print who waits for whom, for Graphviz
    #[arg(long)]
    dot: bool,
    /// Choose among this host's jobs and clusters, by the process of a rank, a member or a launcher
    #[arg(long)]
    pid: Option<u32>,
    /// The rendezvous of a job on this host, or where a rank or member on any host listens [default: ALLHANDS_RENDEZVOUS]
    #[arg(value_name = "HOST:PORT")]
    address: Option<String>,
}

impl Options {
    pub fn report(self) -> Result<String> {
        let rendezvous =
            env::var("ALLHANDS_RENDEZVOUS").ok().filter(|text| self.pid.is_none() && !text.trim().is_empty());
        let inspector = Inspector::new().credentials(&Builder::from_env()?)?;
        let inspector = self.pid.into_iter().fold(inspector, Inspector::pid);
        let diagnosis = self.address.or(rendezvous).into_iter().fold(inspector, Inspector::address).diagnose()?;
        Ok(match (self.json, self.dot) {
            (true, _) => diagnosis.to_json(),
            (_, true) => diagnosis.to_dot(),
            _ => diagnosis.to_string(),
        })
    }
}
