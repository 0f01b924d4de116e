//! A rank is killed in the middle of a computation. The others shrink the job, redo one round, and get the right answer.
//!
//! The job counts the primes below a limit, a round at a time. A round counts only once the survivors agree that it
//! has succeeded on all of them, since a collective can succeed on some ranks and fail on others.
//!
//! ```text
//! cargo run --release --example fault_tolerant
//! ```

use std::{env, error::Error, process::ExitCode};

use allhands::{Communicator, Launcher, op::Sum};
use rustix::process::{Signal, getpid, kill_process};

const ROUNDS: u64 = 20;
const NUMBERS_PER_ROUND: u64 = 100_000;
/// There are this many primes below two million.
const PRIMES: u64 = 148_933;
/// No rank is special, not even this one.
const VICTIM: usize = 0;

fn is_prime(n: u64) -> bool {
    n > 1 && (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor))
}

/// The shares follow from the communicator, so they cover the round however many ranks are left.
fn count_own_share(world: &Communicator, round: u64) -> u64 {
    let numbers = round * NUMBERS_PER_ROUND..(round + 1) * NUMBERS_PER_ROUND;
    numbers.skip(world.rank()).step_by(world.size()).filter(|&n| is_prime(n)).count() as u64
}

#[tokio::main(flavor = "current_thread")]
async fn rank_main() -> Result<(), Box<dyn Error>> {
    let mut world = allhands::join().await?;
    let (first_rank, first_size) = (world.rank(), world.size());
    let (mut round, mut primes) = (0, 0);
    while round < ROUNDS {
        if (first_rank, round) == (VICTIM, ROUNDS / 2) {
            kill_process(getpid(), Signal::KILL)?;
        }
        let outcome = world.allreduce([count_own_share(&world, round)], Sum).await;
        match (world.agree(outcome.is_ok()).await?, outcome) {
            (true, Ok([found])) => (round, primes) = (round + 1, primes + found),
            _ => {
                let survivors = world.shrink().await?;
                if survivors.size() == world.size() {
                    return Err("a round failed though no rank did, so it would fail again".into());
                }
                world = survivors;
                if world.rank() == 0 {
                    println!("round {round} failed; going on with ranks {:?}", world.members());
                }
            }
        }
    }

    if primes != PRIMES {
        return Err(format!("counted {primes} primes, not {PRIMES}").into());
    }
    if world.rank() == 0 {
        println!("{} of {first_size} ranks finished, with the right answer: {primes} primes", world.size());
    }
    Ok(world.shutdown().await?)
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    if env::var_os("ALLHANDS_RANK").is_some() {
        return rank_main().map(|()| ExitCode::SUCCESS);
    }
    // As `allhands run -n 4 --keep-going`. Otherwise the launcher would stop the survivors.
    let status = Launcher::new(env::current_exe()?, env::args_os().skip(1)).ranks(4).keep_going(true).run()?;
    // That is the status of the first rank to fail, and this one death was planned.
    Ok(if i32::from(status) == 128 + Signal::KILL.as_raw() { 0 } else { status }.into())
}
