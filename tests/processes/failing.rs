//! A rank is killed, and the others are told which.

use allhands::{Any, Communicator, ErrorKind::PeerFailed, Operation, Rank};

use crate::{
    MIB_OF_WORDS, assert_blames, assert_words, fill,
    job::{Job, kill, mark, meet, wait_for_end, wait_for_first_bytes, wait_for_mark, wait_to_be_killed},
    words,
};

/// So long that a signal always overtakes the transfer. Only the pages that it reaches take memory.
pub const ENDLESS: usize = 1024 * MIB_OF_WORDS;

pub fn endless_message(rank: Rank) -> Vec<u64> {
    let mut message = vec![0; ENDLESS];
    fill(&mut message[..MIB_OF_WORDS], rank, 0);
    message
}

/// Passes a small and a large message round the ring of survivors.
pub async fn messages_go_on(world: &Communicator, victim: Rank) {
    let ring: Vec<_> = (1..world.size()).map(|step| (world.rank() + step) % world.size()).collect();
    let next = *ring.iter().find(|&&rank| rank != victim).unwrap();
    let previous = *ring.iter().rfind(|&&rank| rank != victim).unwrap();
    for len in [3, MIB_OF_WORDS] {
        let data = world.sendrecv(next, previous, 99, words(world.rank(), 0, len)).await.unwrap();
        assert_words(&data, previous, 0, len);
    }
}

fn has_link(world: &Communicator, peer: Rank) -> bool {
    world.links().iter().any(|link| link.peer == peer)
}

#[test]
fn operations_begun_after_a_kill_name_the_rank_with_or_without_a_link_to_it() {
    const VICTIM: Rank = 5;
    Job::of(8).losing(&[VICTIM]).run(async |world| {
        match world.rank() {
            4 => assert_words(&world.recv_as(VICTIM, 0).await.unwrap().data, VICTIM, 0, 3),
            VICTIM => world.send(4, 0, words(VICTIM, 0, 3)).await.unwrap(),
            0 | 2 => assert!(!has_link(world, VICTIM)),
            _ => {}
        }
        meet("ready");
        if world.rank() == VICTIM {
            kill(VICTIM);
        }
        wait_for_end(VICTIM);
        assert_blames(&world.recv(VICTIM, 1).await.unwrap_err(), PeerFailed, VICTIM);
        assert_blames(&world.probe(VICTIM, Any).await.unwrap_err(), PeerFailed, VICTIM);
        assert_blames(&world.send(VICTIM, 1, 7u8).await.unwrap_err(), PeerFailed, VICTIM);
        assert_blames(&world.barrier().await.unwrap_err(), PeerFailed, VICTIM);
        messages_go_on(world, VICTIM).await;
    });
}

#[test]
fn operations_that_wait_for_a_killed_rank_name_it_and_give_their_targets_back() {
    Job::of(3).losing(&[1]).run(async |world| {
        if world.rank() == 1 {
            meet("waiting");
            kill(1);
        }
        let receive = world.recv_into(1, 0, words(world.rank(), 0, 1000));
        let send = world.send(1, 0, words(world.rank(), 0, 8 * MIB_OF_WORDS));
        meet("waiting");

        let error = receive.await.unwrap_err();
        assert_blames(&error, PeerFailed, 1);
        assert_words(&error.take_buffer::<Vec<u64>>().expect("the target comes back"), world.rank(), 0, 1000);
        assert_blames(&send.await.unwrap_err(), PeerFailed, 1);
        messages_go_on(world, 1).await;
    });
}

/// Rank 1 sends to rank 0, which kills one of the two once the first bytes are in. Rank 2 looks on.
fn kill_mid_transfer(victim: Rank) {
    const SPARE: usize = 1000;
    for job in [Job::of(3), Job::of(3).over("shm").with("ALLHANDS_CMA", "off")] {
        job.losing(&[victim]).run(async |world| {
            meet("joined");
            if world.rank() == 0 {
                let mut target = vec![0; ENDLESS + SPARE];
                fill(&mut target[ENDLESS..], 0, ENDLESS);
                let address = target.as_ptr();
                let receive = world.recv_into(1, 0, target);
                wait_for_first_bytes(&receive);
                kill(victim);

                let error = receive.await.map(drop).unwrap_err();
                assert_blames(&error, PeerFailed, victim);
                let target = error.take_buffer::<Vec<u64>>().expect("a dead rank cannot write to the target");
                assert_eq!(target.as_ptr(), address);
                assert_words(&target[ENDLESS..], 0, ENDLESS, SPARE);
            } else if world.rank() == 1 {
                assert_blames(&world.send(0, 0, endless_message(1)).await.unwrap_err(), PeerFailed, victim);
            }
            messages_go_on(world, victim).await;
        });
    }
}

#[test]
fn a_sender_killed_mid_transfer_is_named_and_the_target_comes_back() {
    kill_mid_transfer(1);
}

#[test]
fn a_receiver_killed_mid_transfer_is_named() {
    kill_mid_transfer(0);
}

/// The victim takes part in one collective, and dies when the other seven are in the next.
fn kill_during<T>(victim: Rank, collective: impl Fn(&Communicator) -> Operation<T>) {
    Job::of(8).losing(&[victim]).run(async |world| {
        collective(world).await.unwrap();
        if world.rank() == victim {
            assert!(world.links().len() < 7, "some survivor must have no link to the victim");
            meet("waiting");
            kill(victim);
        }
        let operation = collective(world);
        meet("waiting");
        assert_blames(&operation.await.map(drop).unwrap_err(), PeerFailed, victim);
        assert_blames(&collective(world).await.map(drop).unwrap_err(), PeerFailed, victim);
        messages_go_on(world, victim).await;
    });
}

#[test]
fn a_kill_during_a_barrier_is_named_on_every_rank() {
    kill_during(5, Communicator::barrier);
}

#[test]
fn a_kill_of_rank_0_during_an_allgather_is_named_on_every_rank() {
    kill_during(0, |world| world.allgather(words(world.rank(), 0, 1 + world.rank())));
}

#[test]
fn a_kill_amid_the_bytes_of_an_allgather_in_place_gives_the_buffer_back() {
    Job::of(2).losing(&[1]).run(async |world| {
        let mut buffer = vec![0; 2 * ENDLESS];
        fill(&mut buffer[world.rank() * ENDLESS..][..MIB_OF_WORDS], world.rank(), 0);
        let gather = world.allgather_in_place(buffer);
        if world.rank() == 1 {
            wait_to_be_killed();
        }
        wait_for_first_bytes(&gather);
        kill(1);

        let error = gather.await.map(drop).unwrap_err();
        assert_blames(&error, PeerFailed, 1);
        let buffer = error.take_buffer::<Vec<u64>>().expect("a dead rank cannot write to the buffer");
        assert_words(&buffer[..MIB_OF_WORDS], 0, 0, MIB_OF_WORDS);
    });
}

#[test]
fn a_receive_from_any_rank_fails_only_once_all_are_gone() {
    Job::of(4).losing(&[1, 2, 3]).run(async |world| {
        meet("joined");
        if world.rank() == 3 {
            wait_for_mark("two are gone", 0);
            world.send(0, 0, words(3, 0, 5)).await.unwrap();
        }
        if world.rank() != 0 {
            wait_to_be_killed();
        }

        let [first, second] = [(); 2].map(|()| world.recv_as::<u64>(Any, Any));
        for victim in [1, 2] {
            kill(victim);
            assert_blames(&world.recv(victim, 0).await.unwrap_err(), PeerFailed, victim);
        }
        mark("two are gone");
        let message = first.await.unwrap();
        assert_eq!(message.source, 3);
        assert_words(&message.data, 3, 0, 5);

        kill(3);
        for error in [second.await.unwrap_err(), world.recv(Any, Any).await.unwrap_err()] {
            assert_eq!((error.kind(), error.ranks()), (PeerFailed, &[1, 2, 3][..]), "{error}");
        }
    });
}
