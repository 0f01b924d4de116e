//! Every kind of operation dropped, cancelled, timed out or detached at any step, in jobs where a rank may crash.
//!
//! `ALLHANDS_TEST_SCHEDULES` sets how many schedules each test runs.

mod collectives;
mod messages;
mod services;
mod shutdown;

use std::{cell::RefCell, time::Duration};

use super::*;

/// How many of the ways to give up, in [`Patience::random`], always tell whether it was too late; and all of them.
const GENTLE: usize = 3;
const ALL: usize = 6;

/// One job of a few ranks.
struct Schedule {
    seed: u64,
    size: usize,
    victim: Option<Rank>,
    simulation: Simulation,
}

impl Schedule {
    /// The same on every rank that gives the same `salt`.
    fn random(&self, salt: [usize; 3]) -> Rng {
        Rng::with_seed(salt.iter().fold(self.seed, |seed, &salt| Rng::with_seed(seed).u64(..) ^ salt as u64))
    }

    /// Panics unless a crash explains `error`. The survivors then leave in their own time.
    #[track_caller]
    fn excuse(&self, error: &Error) {
        let is_departure = matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::PeerLeft | ErrorKind::Revoked);
        assert!(self.victim.is_some() && is_departure, "{error:?}");
    }
}

/// Runs `test` on so many schedules. In a third of them one rank crashes.
fn for_schedules(count: u64, test: impl Fn(&Schedule)) {
    let count = std::env::var("ALLHANDS_TEST_SCHEDULES").map_or(count, |count| count.trim().parse().expect("a number"));
    for_random_sizes(0..count, 2..=5, |seed, size, random| {
        let crash = (random.u8(..3) == 0).then(|| (random.usize(..size), random.usize(1..100 * size)));
        let simulation = Simulation { crash, ..Simulation::new(seed, size) };
        test(&Schedule { seed, size, victim: crash.map(|(victim, _)| victim), simulation });
    });
}

/// The communicator to make a call with that patience on.
fn with_patience(world: &Communicator, patience: Patience) -> Communicator {
    if let Patience::LooksLate(_) = patience { world.with_timeout(Duration::ZERO) } else { world.clone() }
}

fn is_withdrawn(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Timeout)
}

async fn pause(random: &mut Rng) {
    let longest = [1, 1, 8, 64][random.usize(..4)];
    for _ in 0..random.usize(..longest) {
        tokio::task::yield_now().await;
    }
}
