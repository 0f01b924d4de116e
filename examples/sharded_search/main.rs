//! An HTTP service that asks every shard for each search, answers in part when one dies, and drains on SIGTERM.
//!
//! Rank 0 is the [`frontend`], and each other rank a [`shard`]. With an address it serves there until it is stopped.
//! Without one it takes a [`tour`] of itself, and checks every answer.
//!
//! ```text
//! cargo run --release -p sharded_search
//! cargo run --release -p sharded_search 127.0.0.1:8080
//! curl 'http://127.0.0.1:8080/search?q=red+oak'
//! ```

mod frontend;
mod shard;
mod tour;

use std::{
    env,
    error::Error,
    process::{self, ExitCode},
};

use allhands::{Launcher, Rank};
use futures::future::try_join;
use rustix::process::Signal;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const FRONTEND: Rank = 0;

#[tokio::main]
async fn rank_main(address: Option<String>) -> Result<()> {
    // Every rank catches these, since a shard must outlive the searches that the frontend has yet to finish.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let world = allhands::join().await?;
    let processes = world.allgather(process::id()).await?;

    if world.rank() != FRONTEND {
        shard::serve(&world).await;
    } else if let Some(address) = address {
        let listener =
            TcpListener::bind(&address).await.map_err(|error| format!("cannot serve on {address}: {error}"))?;
        println!("serving on http://{}/search?q=red+oak", listener.local_addr()?);
        frontend::serve(&world, listener, stop).await?;
    } else {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (address, processes) = (listener.local_addr()?, processes.iter().map(|id| id[0]).collect());
        let tour = async { tokio::task::spawn_blocking(move || tour::take(address, processes)).await? };
        try_join(frontend::serve(&world, listener, stop), tour).await?;
    }
    Ok(world.shutdown().await?)
}

fn main() -> Result<ExitCode> {
    let address = env::args().nth(1);
    if env::var_os("ALLHANDS_RANK").is_some() {
        return rank_main(address).map(|()| ExitCode::SUCCESS);
    }
    // As `allhands run -n 4 --keep-going`. Otherwise the launcher would stop the survivors.
    let status = Launcher::new(env::current_exe()?, &address).ranks(4).keep_going(true).run()?;
    let is_planned = address.is_none() && i32::from(status) == 128 + Signal::KILL.as_raw();
    Ok(if is_planned { 0 } else { status }.into())
}
