//! Collectives against a serial reference, at sizes that select every algorithm.

use futures::future::try_join_all;

use super::*;
use crate::{Communicator, ErrorKind};

/// Up to one past the largest job that is linked whole.
fn ranks(seed: u64) -> usize {
    1 + seed as usize % 18
}

#[test]
fn allgather_gives_every_rank_every_part() {
    for_seeds(0..90, |seed| {
        let size = ranks(seed);
        let part = |rank| pattern(rank, 0, length(seed, rank, 0) % 20_000);
        let expected: Vec<_> = (0..size).map(part).collect();
        Simulation::new(seed, size).run(&async |world| {
            let gather = world.allgather(part(world.rank()));
            let progress = gather.progress();
            assert!(gather.await.unwrap() == expected);
            assert_eq!(progress.total(), Some(progress.done()));
        });
    });
}

#[test]
fn allgather_in_place_fills_every_place() {
    for_seeds(0..90, |seed| {
        let (size, len) = (ranks(seed), [0, 1, 7, 2048, 2049][seed as usize % 5]);
        let len = if size <= 4 && len > 2048 { 40_009 } else { len };
        let expected: Vec<_> = (0..size).flat_map(|rank| pattern(rank, 0, len)).collect();
        Simulation::new(seed, size).run(&async |world| {
            let mut buffer = vec![0; size * len];
            buffer[world.rank() * len..][..len].copy_from_slice(&pattern(world.rank(), 0, len));
            assert!(world.allgather_in_place(buffer).await.unwrap() == expected);
        });
    });
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_entered() {
    for_seeds(0..90, |seed| {
        let entered = std::cell::Cell::new(0);
        Simulation::new(seed, ranks(seed)).run(&async |world| {
            for round in 1..=3 {
                entered.set(entered.get() + 1);
                world.barrier().await.unwrap();
                assert!(entered.get() >= round * world.size());
            }
        });
    });
}

#[test]
fn scopes_pair_up_in_any_order_and_a_key_used_again_queues() {
    for_seeds(0..60, |seed| {
        Simulation::new(seed, 2 + seed as usize % 5).run(&async |world| {
            let mut keys: Vec<usize> = (0..8).collect();
            Rng::with_seed(seed + world.rank() as u64).shuffle(&mut keys);
            let uses = keys.iter().flat_map(|&key| [(key, key), (key, key + 100)]);
            let part = |rank, number| pattern(rank, number, length(seed, rank, number) % 5000);
            let started: Vec<_> =
                uses.map(|(key, number)| (number, world.scope(key).allgather(part(world.rank(), number)))).collect();
            let (numbers, gathers): (Vec<_>, Vec<_>) = started.into_iter().unzip();
            for (number, parts) in numbers.into_iter().zip(try_join_all(gathers).await.unwrap()) {
                assert!(parts == Vec::from_iter((0..world.size()).map(|rank| part(rank, number))));
            }
        });
    });
}

#[test]
fn a_dropped_collective_finishes_unnoticed_even_if_its_rank_leaves_at_once() {
    for_seeds(0..200, |seed| {
        let size = 2 + seed as usize % 6;
        let part = |rank| pattern(rank, 0, length(seed, rank, 0));
        Simulation::new(seed, size).run(&async |world| {
            let gather = world.allgather(part(world.rank()));
            if world.rank() % 2 == 1 {
                give_up_after(seed as usize % 7, gather).await.transpose().unwrap();
            } else {
                assert!(gather.await.unwrap() == Vec::from_iter((0..size).map(part)));
            }
        });
    });
}

/// One of several calls that all differ, in kind, element type, or a length that selects another algorithm.
async fn call(world: &Communicator, which: usize) -> Result<()> {
    match which % 6 {
        0 => world.barrier().await,
        1 => world.allgather([1u8; 8]).await.map(drop),
        2 => world.allgather([1u32; 2000]).await.map(drop),
        3 => world.allgather_in_place(vec![0u8; world.size()]).await.map(drop),
        4 => world.allgather_in_place(vec![0i8; world.size()]).await.map(drop),
        _ => world.allgather_in_place(vec![0u8; world.size() * 9000]).await.map(drop),
    }
}

#[test]
fn when_one_rank_makes_another_call_every_rank_hears_of_the_mismatch() {
    for_seeds(0..300, |seed| {
        let mut random = Rng::with_seed(seed);
        let size = random.usize(2..=9);
        let (odd_rank, usual, difference) = (random.usize(..size), random.usize(..6), random.usize(1..6));
        Simulation::new(seed, size).run(&async |world| {
            let error = call(&world, usual + if world.rank() == odd_rank { difference } else { 0 }).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            assert!(error.to_string().contains(&format!("rank {odd_rank} called")), "{error}");
        });
    });
}
