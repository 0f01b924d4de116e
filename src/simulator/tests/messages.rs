//! Point-to-point messages, on links that do their worst.

use futures::future::{join_all, try_join_all};

use super::*;
use crate::Any;

const MESSAGES: usize = 6;

/// Every rank sends to every rank, itself too, and receives in every way, dropping receives at every stage.
async fn all_to_all(world: Communicator, seed: u64) {
    let (rank, size) = (world.rank(), world.size());
    let mut random = Rng::with_seed(seed + rank as u64);
    let mut sends = Vec::new();
    for number in 0..MESSAGES {
        for to in 0..size {
            let send = world.send(to, number as u64 % 2, pattern(rank, number, length(seed, rank, number)));
            sends.extend(random.bool().then_some(send));
        }
    }
    let mut received = vec![0; size];
    while let Some(from) = random.choice(Vec::from_iter((0..size).filter(|&from| received[from] < MESSAGES))) {
        let polls = [0, 1, 2, 5, 30, 300][random.usize(..6)];
        let (source, tag, bytes) = match random.u8(..4) {
            0 => match give_up_after(polls, world.recv(from, received[from] as u64 % 2)).await {
                Some(message) => message.map(|message| (message.source, message.tag, message.data.to_vec())).unwrap(),
                None => continue,
            },
            1 => match give_up_after(polls, world.recv_into(Any, Any, vec![0u8; 70_000])).await {
                Some(done) => {
                    done.map(|(target, status)| (status.source, status.tag, target[..status.bytes].to_vec())).unwrap()
                }
                None => continue,
            },
            2 => {
                let status = world.probe(from, Any).await.unwrap();
                if let Some(room) = status.bytes.checked_sub(1) {
                    let error = world.recv_into(from, Any, vec![0u8; room]).await.unwrap_err();
                    assert_eq!((error.kind(), error.take_buffer()), (ErrorKind::TooLarge, Some(vec![0u8; room])));
                }
                (from, status.tag, world.recv_into(from, Any, vec![0u8; status.bytes]).await.unwrap().0)
            }
            _ => {
                world.recv(Any, Any).await.map(|message| (message.source, message.tag, message.data.to_vec())).unwrap()
            }
        };
        let number = received[source];
        assert_eq!(tag, number as u64 % 2);
        assert!(bytes == pattern(source, number, length(seed, source, number)), "message {number} from rank {source}");
        received[source] += 1;
    }
    try_join_all(sends).await.unwrap();
}

#[test]
fn messages_arrive_once_whole_and_in_order_however_receives_are_dropped() {
    for_jobs(0..400, 1..=6, all_to_all);
}

#[test]
fn each_byte_of_a_long_message_comes_once_whichever_end_moves_it() {
    /// The first that the sender pushes is the fourth.
    const ROUNDS: usize = 5;
    let mixed = std::cell::Cell::new(0);
    for_jobs(0..100, 2..=2, async |world, seed| {
        let (rank, other, len) = (world.rank(), 1 - world.rank(), 70_001 + 3000 * seed as usize);
        let sends = |rank| seed % 3 != rank as u64;
        let (to, from) = (sends(rank).then_some(other), sends(other).then_some(other));
        let due = if from.is_some() { len } else { 0 };
        let mut before = crate::Paths::default();
        for round in 0..ROUNDS {
            assert!(
                world.sendrecv(to, from, 0, pattern(rank, round, len)).await.unwrap() == pattern(other, round, due)
            );
            let paths = world.links()[0].received;
            let by_cma = paths.cma_read + paths.cma_written > before.cma_read + before.cma_written;
            assert_eq!(paths.total() - before.total(), due as u64);
            mixed.set(mixed.get() + usize::from(round > 2 && by_cma && paths.fragments > before.fragments));
            world.barrier().await.unwrap();
            before = paths;
        }
    });
    assert!(mixed.get() > 0 || std::env::var_os("ALLHANDS_TEST_SEED").is_some());
}

#[test]
fn a_seed_replays_the_same_run() {
    let trace = |seed| Simulation::new(seed, 4).run(&async |world| all_to_all(world, 0).await);
    assert_eq!(trace(1), trace(1));
    assert_ne!(trace(1), trace(2));
}

#[test]
fn a_thousand_transfers_at_once_each_land_in_their_own_place() {
    for_jobs(0..12, 2..=2, async |world, seed| {
        let (rank, other) = (world.rank(), 1 - world.rank());
        let len = |rank, number| length(seed, rank, number) % 20_000;
        let receives: Vec<_> = (0..1000).rev().map(|number| world.recv(other, number as u64)).collect();
        let sends = (0..1000).map(|number| world.send(other, number as u64, pattern(rank, number, len(rank, number))));
        let sends: Vec<_> = sends.collect();
        for (number, message) in (0..1000).rev().zip(join_all(receives).await) {
            assert!(message.unwrap().data == pattern(other, number, len(other, number)), "message {number}");
        }
        try_join_all(sends).await.unwrap();
        assert_eq!(world.links()[0].received.total(), (0..1000).map(|number| len(other, number) as u64).sum::<u64>());
    });
}

#[test]
fn past_its_credit_a_sender_waits_and_a_posted_receive_still_completes() {
    const SENDS: usize = 20_000;
    for_jobs(0..8, 2..=2, async |world, _| {
        if world.rank() == 0 {
            let mut sends: Vec<_> = (0..SENDS).map(|number| world.send(1, 0, number)).collect();
            world.send(1, 1, "behind them all").await.unwrap();
            assert!((&mut sends[SENDS - 1]).now_or_never().is_none(), "the last send has no credit");
            world.barrier().await.unwrap();
            try_join_all(sends).await.unwrap();
        } else {
            assert_eq!(world.recv(0, 1).await.unwrap().data, "behind them all");
            world.barrier().await.unwrap();
            for number in 0..SENDS {
                assert_eq!(world.recv_into(0, 0, 0usize).await.unwrap().0, number);
            }
        }
    });
}

#[test]
fn corrupted_frames_cause_no_panic_and_cut_their_sender_off() {
    let cut_off = std::cell::Cell::new(0);
    for_seeds(0..500, |seed| {
        Simulation { corruption: Some(2 + seed as usize % 40), ..Simulation::new(seed, 3) }.run(&async |world| {
            let (rank, size) = (world.rank(), world.size());
            for number in 0..4 {
                let part = pattern(rank, number, length(seed, rank, number) % 5000);
                let exchange = world.sendrecv((rank + 1) % size, (rank + size - 1) % size, 0, &part);
                let (gather, in_place) = (world.allgather(part), world.allgather_in_place(vec![0u8; 9000]));
                for error in [exchange.await.err(), gather.await.err(), in_place.await.err()].into_iter().flatten() {
                    cut_off.set(cut_off.get() + usize::from(error.kind() == ErrorKind::Protocol));
                }
            }
        });
    });
    assert!(cut_off.get() > 0);
}

/// The simulated clock makes `auto` change its mind every few messages.
#[test]
fn a_buffer_comes_back_though_compression_stops_while_it_is_being_compressed() {
    for_jobs(0..300, 2..=2, async |world, _| {
        for number in (0..24).step_by(2) {
            let buffer = if world.rank() == 0 { pattern(0, number, 20_000) } else { vec![0; 20_000] };
            drop(world.send(1 - world.rank(), 0, pattern(0, number, 20_000)));
            assert!(world.broadcast_in_place(0, buffer).await.unwrap() == pattern(0, number, 20_000));
            world.recv(1 - world.rank(), 0).await.unwrap();
        }
    });
}

#[test]
fn every_fast_path_of_the_executor_is_taken() {
    cov_mark::check!(inline_completion);
    cov_mark::check!(busy_poll);
    cov_mark::check!(sender_push);
    cov_mark::check!(swap_as_round);
    for_jobs(0..100, 2..=2, async |world, _| {
        for number in 0..8 {
            let (rank, other) = (world.rank(), 1 - world.rank());
            world.barrier().await.unwrap();
            let message = world.sendrecv(other, other, 0, pattern(rank, number, 100_000)).await.unwrap();
            assert!(message[..] == pattern(other, number, 100_000));
        }
        let parts = world.allgather_in_place(pattern(world.rank(), 0, 5000).repeat(2)).await.unwrap();
        assert!(parts == [pattern(0, 0, 5000), pattern(1, 0, 5000)].concat());
    });
}

#[test]
fn a_rank_whose_waits_are_all_long_parks_at_once_and_misses_no_message() {
    cov_mark::check!(park_at_once);
    for_jobs(0..100, 2..=2, async |world, _| {
        let (rank, other) = (world.rank(), 1 - world.rank());
        for number in 0..30 {
            if number % 2 == rank {
                world.send(other, 0, pattern(rank, number, 8)).await.unwrap();
            } else {
                assert!(world.recv(other, 0).await.unwrap().data == pattern(other, number, 8));
            }
        }
    });
}

#[test]
fn requests_in_a_burst_go_in_one_write_and_each_gets_its_own_reply() {
    cov_mark::check!(gathered_burst);
    for_jobs(0..100, 2..=2, async |world, _| {
        let (other, mut requests) = (1 - world.rank(), futures::StreamExt::take(world.requests::<u64>(0), 16));
        let replies = Vec::from_iter((0..16u64).map(|number| world.request::<u64>(other, 0, number)));
        let serve = async {
            while let Some((request, responder)) = futures::StreamExt::next(&mut requests).await {
                responder.reply(!request.data[0]);
            }
        };
        let (replies, ()) = futures::future::join(futures::future::try_join_all(replies), serve).await;
        assert!(replies.unwrap().iter().map(|reply| !reply[0]).eq(0..16));
    });
}
