//! Ranks that crash or leave at any moment.

use super::*;
use crate::Any;

#[test]
fn a_crash_at_any_step_ends_every_collective_with_its_rank() {
    for_random_sizes(0..400, 2..=10, |seed, size, random| {
        let victim = random.usize(..size);
        let crash = Some((victim, random.usize(1..3000)));
        Simulation { crash, ..Simulation::new(seed, size) }.run(&async |world| {
            for round in 0.. {
                let len = length(seed, 0, round) / size;
                let part = |rank| pattern(rank, round, len);
                let expected: Vec<_> = (0..size).flat_map(part).collect();
                let gathered = if round % 2 == 0 {
                    world.allgather(part(world.rank())).await.map(|parts| parts.iter().flatten().copied().collect())
                } else {
                    let in_place = world.allgather_in_place(part(world.rank()).repeat(size)).await;
                    in_place.inspect_err(|error| assert_eq!(error.take_buffer::<Vec<u8>>().unwrap().len(), size * len))
                };
                match gathered {
                    Ok(gathered) => assert!(gathered == expected),
                    Err(error) => return assert_names(&error, ErrorKind::PeerFailed, victim),
                }
            }
        });
    });
}

#[test]
fn messages_of_a_crashed_rank_come_without_a_gap_and_the_others_go_on() {
    for_random_sizes(0..400, 3..=8, |seed, size, random| {
        Simulation { crash: Some((0, random.usize(1..1500))), ..Simulation::new(seed, size) }.run(&async |world| {
            let rank = world.rank();
            let message = |number| pattern(0, number, length(seed, 0, number));
            for number in 0.. {
                if rank == 0 {
                    let sends = (1..size).map(|to| world.send(to, 0, message(number)));
                    // Two at a time, so that a small one can arrive behind a large one that is lost.
                    if let (sends, 1) = (sends.collect::<Vec<_>>(), number % 2) {
                        futures::future::try_join_all(sends).await.unwrap();
                    }
                    continue;
                }
                let receive = || world.recv_into(0, 0, vec![0u8; 70_000]);
                let received = match give_up_after(number % 4, receive()).await {
                    Some(received) => received,
                    None => receive().await,
                };
                match received {
                    Ok((target, status)) => assert!(target[..status.bytes] == message(number)),
                    Err(error) => {
                        assert_names(&error, ErrorKind::PeerFailed, 0);
                        assert!(error.take_buffer::<Vec<u8>>().is_some());
                        break;
                    }
                }
            }
            assert_names(&world.send(0, 0, vec![0u8; 1 << 21]).await.unwrap_err(), ErrorKind::PeerFailed, 0);
            let (next, previous) = (1 + rank % (size - 1), 1 + (rank + size - 3) % (size - 1));
            assert_eq!(world.sendrecv(next, previous, 1, rank).await.unwrap(), [previous]);
        });
    });
}

#[test]
fn a_receive_from_anyone_gets_all_that_was_sent_and_fails_once_all_are_gone() {
    for_jobs(0..200, 2..=13, async |world, seed| {
        let message = |rank| pattern(rank, 0, length(seed, rank, 0));
        if world.rank() > 0 {
            // Odd ranks leave with their send still under way, and the others send nothing.
            return drop((world.rank() % 2 == 1).then(|| world.send(0, 0, message(world.rank()))));
        }
        for _ in 0..world.size() / 2 {
            let received = world.recv(Any, Any).await.unwrap();
            assert!(received.data == message(received.source));
        }
        assert_eq!(world.recv(Any, Any).await.unwrap_err().kind(), ErrorKind::PeerLeft);
    });
}

#[test]
fn whatever_needs_a_rank_that_left_says_so() {
    for_jobs(0..200, 2..=10, async |world, seed| {
        let size = world.size();
        let leaver = seed as usize / 9 % size;
        if world.rank() == leaver {
            let unmatched = world.recv(Any, 9);
            world.shutdown().await.unwrap();
            assert_eq!(unmatched.await.unwrap_err().kind(), ErrorKind::Closed);
            return assert_eq!(world.barrier().await.unwrap_err().kind(), ErrorKind::Closed);
        }
        let (send, receive) = (world.send(leaver, 0, vec![0u8; 5 << 20]), world.recv(leaver, 0));
        for outcome in [world.barrier().await, send.await, receive.await.map(drop)] {
            assert_names(&outcome.unwrap_err(), ErrorKind::PeerLeft, leaver);
        }
    });
}

#[test]
fn ranks_that_leave_with_unmatched_sends_and_unlike_collectives_do_not_wait_for_each_other() {
    for_jobs(0..200, 2..=7, async |world, seed| {
        let rank = world.rank();
        for to in 0..world.size() {
            drop(world.send(to, 0, pattern(rank, to, length(seed, rank, to))));
        }
        let barrier = world.scope(rank).barrier();
        world.shutdown().await.unwrap();
        assert!(barrier.await.is_err());
    });
}

#[test]
fn a_rank_that_outlives_all_its_neighbours_still_knows_who_left() {
    for_seeds(0..100, |seed| {
        // Rank 0 starts with links to all but ranks 3 and 5. One rank leaves at a time, those two last.
        let order = [1, 2, 4, 6, 7, 3, 5, 0];
        let (turn, waiting) = tokio::sync::watch::channel(0);
        Simulation::new(seed, 8).run(&async |world| {
            let place = order.iter().position(|&rank| rank == world.rank()).unwrap();
            waiting.clone().wait_for(|&turn| turn == place).await.unwrap();
            while [3, 5].contains(&world.rank()) && world.links()[0].peer != 0 {
                tokio::task::yield_now().await;
            }
            for rank in (1..8).filter(|_| world.rank() == 0) {
                assert_names(&world.recv(rank, 0).await.unwrap_err(), ErrorKind::PeerLeft, rank);
            }
            world.shutdown().await.unwrap();
            turn.send_modify(|turn| *turn += 1);
        });
    });
}

#[test]
fn a_leaving_rank_turns_away_the_next_use_of_a_key() {
    for_jobs(0..300, 2..=2, async |world, _| {
        let first = world.scope("key").barrier();
        if world.rank() == 0 {
            first.detach();
            return drop(world.send(1, 0, vec![0u8; 70_000]));
        }
        first.await.unwrap();
        assert_names(&world.scope("key").barrier().await.unwrap_err(), ErrorKind::PeerLeft, 0);
    });
}
