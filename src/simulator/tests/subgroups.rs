//! Communicators that `split` makes.

use super::*;
use crate::Any;

#[test]
fn subgroups_of_subgroups_number_their_ranks_and_run_every_collective() {
    for_jobs(0..100, 1..=12, async |world, seed| {
        let size = world.size();
        let parity = world.rank() % 2;
        let half = world.split(parity, size - world.rank()).await.unwrap();
        let expected: Vec<_> = (0..size).rev().filter(|rank| rank % 2 == parity).collect();
        assert_eq!((half.members(), half.members()[half.rank()]), (&expected[..], world.rank()));
        let quarter = half.split(half.rank() / 3, 0).await.unwrap();
        assert_eq!(quarter.members(), expected.chunks(3).nth(half.rank() / 3).unwrap());

        for group in [&half, &quarter, &half.scope("task"), &world] {
            random_case(&mut Rng::with_seed(seed), group.size()).check(group).await.unwrap();
        }
    });
}

#[test]
fn two_splits_with_the_same_members_share_no_messages() {
    for_jobs(0..40, 3..=3, async |world, _| {
        // The same key and order of calls, twice.
        let reversed = async || world.scope("again").split(0, 3 - world.rank()).await.unwrap();
        let (first, second) = (reversed().await, reversed().await);
        let (next, before) = ((first.rank() + 1) % 3, (first.rank() + 2) % 3);
        let sends = [first.send(next, 0, 1u8), second.send(next, 0, 2u8)];
        for (group, expected) in [(&second, 2), (&first, 1)] {
            let message = group.recv(Any, Any).await.unwrap();
            assert_eq!((message.source, message.data[0]), (before, expected));
        }
        futures::future::try_join_all(sends).await.unwrap();
    });
}

#[test]
fn a_mismatch_in_one_group_leaves_the_others_working() {
    for_jobs(0..60, 6..=6, async |world, _| {
        let half = world.split(world.rank() / 3, 0).await.unwrap();
        let outcome = half.gather(usize::from(world.rank() == 5), 1u8).await;
        assert_eq!(outcome.err().map(|error| error.kind()), (world.rank() >= 3).then_some(ErrorKind::Mismatch));
        world.barrier().await.unwrap();
        assert_eq!(half.scope("any").barrier().await.is_ok(), world.rank() < 3);
    });
}

#[test]
fn a_departure_is_numbered_as_in_the_group_and_ends_only_receives_from_that_group() {
    for_jobs(0..60, 4..=4, async |world, _| {
        let pair = world.split(world.rank() / 2, 0).await.unwrap();
        world.barrier().await.unwrap();
        match world.rank() {
            3 => return,
            2 => {
                for error in [pair.recv(Any, Any).await.unwrap_err(), pair.barrier().await.unwrap_err()] {
                    assert_names(&error, ErrorKind::PeerLeft, 1);
                }
                world.send(0, 0, 1u8).await.unwrap();
            }
            0 => drop(world.recv(Any, Any).await.unwrap()),
            _ => {}
        }
        assert_eq!(pair.barrier().await.is_ok(), world.rank() < 2);
    });
}

#[test]
fn a_split_that_is_let_go_of_does_not_keep_its_rank_in_the_job() {
    for_jobs(0..120, 3..=3, async |world, seed| {
        let (pause, drops) = (Pause { yields: seed as usize / 2 % 5, polls: true }, seed % 2 == 0);
        let hasty = if drops { Patience::Drops(pause) } else { Patience::Detaches(pause) };
        let patience = if world.rank() == 0 { hasty } else { Patience::Endless };
        if let Some(Err(error)) = patience.wait(world.split(0, 0)).await {
            assert!(drops && matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::PeerLeft), "{error}");
        }
    });
}
