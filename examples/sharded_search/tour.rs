//! A client that searches, kills a shard, searches again, and stops the service in the middle of a search.

use std::{
    net::{SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

use allhands::Rank;
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;

use crate::{Result, frontend::Answer, shard};

const VICTIM: Rank = 2;
const SLOW: Rank = 1;

/// `processes` has the id of each rank, all on this host.
pub fn take(address: SocketAddr, processes: Vec<u32>) -> Result<()> {
    let shards = processes.len() - 1;
    let signal = |rank: Rank, signal| -> Result<()> {
        let process = processes.get(rank).and_then(|&id| Pid::from_raw(id as i32)).ok_or("a tour needs three ranks")?;
        Ok(kill_process(process, signal)?)
    };

    println!("all shards found {} products", search(address, shards, &[])?);
    signal(VICTIM, Signal::KILL)?;
    println!("without shard {VICTIM}, the others found {}", search(address, shards, &[VICTIM])?);

    // A stopped shard holds a search up for as long as the tour needs.
    signal(SLOW, Signal::STOP)?;
    let last = thread::spawn(move || search(address, shards, &[VICTIM]));
    let stopped = wait_until("the search has begun", || get(address, "/load").is_ok_and(|load: usize| load == 1))
        .and_then(|()| (0..=shards).filter(|&rank| rank != VICTIM).try_for_each(|rank| signal(rank, Signal::TERM)))
        .and_then(|()| wait_until("the port is closed", || TcpStream::connect(address).is_err()));
    signal(SLOW, Signal::CONT)?;
    stopped?;
    let total = last.join().map_err(|_| "the last search panicked")??;
    println!("after SIGTERM the port closed, and the search under way still found {total}");
    Ok(())
}

/// Checks the answer against a search of all shards but those `missing`.
fn search(address: SocketAddr, shards: usize, missing: &[Rank]) -> Result<usize> {
    let answer: Answer = get(address, "/search?q=Red+oak")?;
    let present = (1..=shards).filter(|shard| !missing.contains(shard));
    let mut products = Vec::from_iter(present.flat_map(|shard| shard::load(shard, shards)));
    products.sort();
    let expected = Answer { found: shard::search(&products, "red oak"), missing_shards: missing.into() };
    if answer != expected {
        return Err(format!("the answer is {answer:?}, not {expected:?}").into());
    }
    Ok(answer.found.total)
}

fn get<T: DeserializeOwned>(address: SocketAddr, path: &str) -> Result<T> {
    let request = ureq::get(format!("http://{address}{path}")).config().proxy(None).build();
    Ok(serde_json::from_reader(request.call()?.into_body().into_reader())?)
}

fn wait_until(what: &str, is_so: impl Fn() -> bool) -> Result<()> {
    let start = Instant::now();
    while !is_so() {
        if start.elapsed() > Duration::from_secs(10) {
            return Err(format!("gave up waiting until {what}").into());
        }
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
