//! Every collective among real processes.

use allhands::{Communicator, ErrorKind, op};

use crate::{
    MIB_OF_WORDS, assert_blames,
    job::{Job, kill, meet, wait_to_be_killed},
    reference::{Case, Verb},
    words,
};

pub async fn check_every_verb(world: &Communicator, lengths: &[usize]) {
    for (index, (&len, verb)) in lengths.iter().flat_map(|len| Verb::ALL.map(|verb| (len, verb))).enumerate() {
        for shared in [false, true] {
            let (root, ordered) = (index % world.size(), (index % 3 == 0) == shared);
            Case { verb, root, len, ordered, shared }.check(world).await.unwrap();
        }
    }
}

#[test]
fn every_collective_equals_a_serial_reference() {
    for ranks in [2, 3, 6] {
        Job::of(ranks).run(async |world| check_every_verb(world, &[0, 1, ranks + 1, 1009, 200_003]).await);
    }
}

#[test]
fn more_ranks_than_are_all_linked_get_the_same_results_and_so_do_their_subgroups() {
    Job::of(17).run(async |world| {
        check_every_verb(world, &[16, 20_011]).await;
        let third = world.split(world.rank() % 3, 0).await.unwrap();
        check_every_verb(&third, &[7, 20_011]).await;
        world.barrier().await.unwrap();
    });
}

#[test]
fn a_rank_killed_during_an_allreduce_is_named_by_all_others() {
    const VICTIM: usize = 2;
    for shared in [false, true] {
        Job::of(4).losing(&[VICTIM]).run(async |world| {
            let operand = words(world.rank(), 0, 8 * MIB_OF_WORDS);
            let mut buffer = world.alloc(operand.len()).unwrap();
            buffer.copy_from_slice(&operand);
            meet("ready");
            if world.rank() == VICTIM {
                let fatal = op::from_fn(|_: u64, _| {
                    kill(VICTIM);
                    wait_to_be_killed()
                });
                world.allreduce(operand, fatal).detach();
                wait_to_be_killed();
            }
            let add = op::from_fn(u64::wrapping_add);
            let outcome = if shared {
                world.allreduce(buffer, add).await.map(drop)
            } else {
                world.allreduce(operand, add).await.map(drop)
            };
            assert_blames(&outcome.unwrap_err(), ErrorKind::PeerFailed, VICTIM);
        });
    }
}
