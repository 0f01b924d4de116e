//! Programs for the simulator. Each runs under many seeds.

mod collectives;
mod departures;
mod messages;

use std::{future::poll_fn, task::Poll};

use fastrand::Rng;
use futures::FutureExt;

use super::{Simulation, for_seeds};
use crate::{Operation, Rank, Result};

/// Bytes that tell their sender, their message and their position.
fn pattern(rank: Rank, number: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed((rank << 32 | number) as u64).fill(&mut bytes);
    bytes
}

/// A length that every rank works out alike: empty, eager, fragmented, or long enough to share.
fn length(seed: u64, rank: Rank, number: usize) -> usize {
    let mut random = Rng::with_seed(seed << 32 ^ (rank << 16 | number) as u64);
    let longest = [0, 40, 40, 300, 300, 3000, 10_000, 70_000][random.usize(..8)];
    random.usize(longest / 2..=longest)
}

/// Polls an operation up to `polls` times, with the rest of the job moving in between, and then drops it.
async fn give_up_after<T>(polls: usize, mut operation: Operation<T>) -> Option<Result<T>> {
    for _ in 0..polls {
        if let Poll::Ready(result) = poll_fn(|cx| Poll::Ready(operation.poll_unpin(cx))).await {
            return Some(result);
        }
        tokio::task::yield_now().await;
    }
    None
}
