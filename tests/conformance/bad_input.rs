//! A caller's mistake is an error that names its cause, and costs nothing else.

use allhands::{
    Buffer, Communicator, Data,
    ErrorKind::{InvalidArgument, Mismatch, Revoked, TooLarge},
    Operation, Result, op,
};
use bytemuck::{cast_slice, pod_collect_to_vec};
use futures::future::join_all;

use crate::harness::{KIB, LARGE, SMALL, Setup, allocated, check, deliver, fails, mentions, pattern};

over_every_setup![
    a_rank_out_of_range_is_refused_by_every_verb,
    a_target_too_small_comes_back_and_leaves_the_message,
    a_wrong_element_type_gives_the_target_back_and_leaves_the_message,
    zero_sized_elements_are_refused,
    a_length_that_does_not_divide_fails_every_rank,
    a_bad_argument_to_a_collective_is_explained_there_and_blamed_elsewhere,
    a_mismatched_reduction_shows_both_calls_and_gives_the_buffers_back,
    collectives_of_different_kinds_show_both_calls,
    collectives_of_different_element_types_show_both_calls,
    collectives_of_different_lengths_show_both_calls,
    an_allocation_larger_than_the_host_is_refused,
];

/// Shows that messages still travel, and that none was left over with tag 0.
async fn still_talk(sender: &Communicator, receiver: &Communicator) -> Result<()> {
    let send = sender.send(receiver.rank(), 0, pattern(sender.rank(), 99, SMALL));
    check(&deliver(send, receiver.recv(sender.rank(), 0)).await?.data, sender.rank(), 99, SMALL);
    Ok(())
}

async fn a_rank_out_of_range_is_refused_by_every_verb(setup: Setup) -> Result<()> {
    let [world, other] = setup.job().await?;
    for rank in [2, usize::MAX] {
        let error = fails(world.send(rank, 0, 1u8).await, InvalidArgument);
        mentions(&error, &[&format!("rank {rank}"), "0 to 1"]);
        fails(world.recv(rank, 0).await, InvalidArgument);
        fails(world.recv_as::<u32>(rank, 0).await, InvalidArgument);
        fails(world.probe(rank, 0).await, InvalidArgument);
        fails(world.sendrecv(rank, 1, 0, 1u8).await, InvalidArgument);
        fails(world.sendrecv(1, rank, 0, 1u8).await, InvalidArgument);
        let error = fails(world.recv_into(rank, 0, vec![1u8, 2]).await, InvalidArgument);
        assert_eq!(error.take_buffer(), Some(vec![1u8, 2]));
    }
    still_talk(&world, &other).await?;
    still_talk(&other, &world).await
}

async fn a_target_too_small_comes_back_and_leaves_the_message(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    for len in [1, SMALL, LARGE] {
        let posted = receiver.recv_into(0, 0, pattern(1, 0, len - 1));
        let send = sender.send(1, 0, pattern(0, 0, len));
        let error = fails(posted.await, TooLarge);
        mentions(&error, &[&format!("{len} bytes"), &format!("only {}", len - 1), "larger target"]);
        check(&error.take_buffer::<Vec<u8>>().unwrap(), 1, 0, len - 1);
        assert!(error.take_buffer::<Vec<u8>>().is_none());

        let error = fails(receiver.recv_into(0, 0, allocated(&receiver, 1, len - 1)).await, TooLarge);
        check(&error.take_buffer::<Buffer>().unwrap(), 1, 1, len - 1);
        check(&deliver(send, receiver.recv_into(0, 0, vec![0u8; len])).await?.0, 0, 0, len);
    }
    still_talk(&sender, &receiver).await
}

async fn a_wrong_element_type_gives_the_target_back_and_leaves_the_message(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    for len in [0, 10, 50_000] {
        let posted = receiver.recv_as::<f32>(0, 0);
        let send = sender.send(1, 0, pod_collect_to_vec::<_, u32>(&pattern(0, 0, 4 * len)));
        let error = fails(posted.await, Mismatch);
        mentions(&error, &["u32", "f32"]);
        assert_eq!(error.ranks(), [0]);

        let error = fails(receiver.recv_into(0, 0, vec![-1i32; len]).await, Mismatch);
        assert!(error.take_buffer() == Some(vec![-1i32; len]));
        check(cast_slice(&deliver(send, receiver.recv_as::<u32>(0, 0)).await?.data), 0, 0, 4 * len);
    }
    still_talk(&sender, &receiver).await
}

async fn zero_sized_elements_are_refused(setup: Setup) -> Result<()> {
    let [world, other] = setup.job().await?;
    mentions(&fails(world.send(1, 0, vec![(); 3]).await, InvalidArgument), &["()", "no bytes"]);
    fails(world.recv_as::<()>(1, 0).await, InvalidArgument);
    fails(world.recv_into(1, 0, vec![(); 3]).await, InvalidArgument);
    fails(world.sendrecv(1, 1, 0, [(); 3]).await, InvalidArgument);
    fails(world.alloc::<()>(3), InvalidArgument);
    fails(world.allgather(vec![(); 3]).await, InvalidArgument);
    fails(other.allgather_in_place(vec![(); 2]).await, InvalidArgument);
    still_talk(&world, &other).await
}

async fn a_length_that_does_not_divide_fails_every_rank(setup: Setup) -> Result<()> {
    for part in [SMALL, 20 * KIB] {
        let job: [_; 5] = setup.job().await?;
        let others = join_all(job[..4].iter().map(|world| world.allgather_in_place(vec![0u8; 5 * part])));
        let error = fails(job[4].allgather_in_place(pattern(4, 0, 5 * part + 1)).await, InvalidArgument);
        mentions(&error, &[&format!("{} elements", 5 * part + 1), "5 ranks"]);
        check(&error.take_buffer::<Vec<u8>>().unwrap(), 4, 0, 5 * part + 1);
        for outcome in others.await {
            assert_eq!(fails(outcome, Revoked).ranks(), [4]);
        }
        for world in &job {
            fails(world.barrier().await, Revoked);
        }
        still_talk(&job[4], &job[0]).await?;
    }
    Ok(())
}

async fn a_bad_argument_to_a_collective_is_explained_there_and_blamed_elsewhere(setup: Setup) -> Result<()> {
    let phrases = ["0 to 2", "the root, but passed `None`", "number of parts is 2", "is more than 3", "equally long"];
    for (mistake, phrase) in phrases.into_iter().enumerate() {
        let rank_main = async |world: &Communicator| {
            let wrong = usize::from(world.rank() == 1);
            let parts = |count| vec![Data::<u8>::default(); count];
            match mistake {
                0 => world.reduce(3 * wrong, 1u8, op::Sum).await.map(drop),
                1 => world.broadcast::<u8>(1, None).await.map(drop),
                2 => world.scatter(1, Some(parts(2))).await.map(drop),
                3 => world.alltoall(parts(3 + 5 * wrong)).await.map(drop),
                _ => world.alltoall_into(vec![0u8; 3 << wrong], vec![0; 3]).await.map(drop),
            }
        };
        let job = setup.job_of(3).await?;
        let mut outcomes = join_all(job.iter().map(rank_main)).await;
        mentions(&fails(outcomes.remove(1), InvalidArgument), &[phrase]);
        outcomes.into_iter().for_each(|outcome| assert_eq!(fails(outcome, Revoked).ranks(), [1]));
        still_talk(&job[1], &job[0]).await?;
    }
    Ok(())
}

async fn a_mismatched_reduction_shows_both_calls_and_gives_the_buffers_back(setup: Setup) -> Result<()> {
    for (ranks, len) in [(2, SMALL), (2, LARGE), (5, LARGE)] {
        let job = setup.job_of(ranks).await?;
        let start = |world: &Communicator| match (world.rank(), allocated(world, 0, len)) {
            (1, buffer) => world.allreduce(buffer, op::Min),
            (_, buffer) => world.allreduce(buffer, op::BitOr),
        };
        for (rank, outcome) in join_all(job.iter().map(start)).await.into_iter().enumerate() {
            let error = fails(outcome, Mismatch);
            mentions(&error, &["by Min", "by BitOr", "rank 1"]);
            let buffer = error.take_buffer::<Buffer>().unwrap();
            if len == LARGE {
                check(&buffer, rank, 0, len);
            }
        }
    }
    Ok(())
}

/// The last rank makes the `odd` call and the rest the `usual` one. Each must hear of both, at the latest in its next.
async fn disagree<T, U>(
    setup: &Setup,
    usual: impl Fn(&Communicator) -> Operation<T>,
    odd: impl Fn(&Communicator) -> Operation<U>,
    phrases: impl Fn(usize) -> [String; 2],
) -> Result<()> {
    for ranks in [2, 5] {
        let job = setup.job_of(ranks).await?;
        let rank_main = async |world: &Communicator| {
            if world.rank() == ranks - 1 { odd(world).await.map(drop) } else { usual(world).await.map(drop) }?;
            world.barrier().await
        };
        let [first, second] = phrases(ranks);
        for outcome in join_all(job.iter().map(rank_main)).await {
            mentions(&fails(outcome, Mismatch), &[&first, &second, &format!("rank {}", ranks - 1)]);
        }
        still_talk(&job[0], &job[ranks - 1]).await?;
    }
    Ok(())
}

async fn collectives_of_different_kinds_show_both_calls(setup: Setup) -> Result<()> {
    for len in [SMALL, 20 * KIB] {
        let gather = |world: &Communicator| world.allgather(pattern(world.rank(), 0, len));
        disagree(&setup, gather, Communicator::barrier, |_| ["allgather", "barrier"].map(String::from)).await?;
    }
    Ok(())
}

async fn collectives_of_different_element_types_show_both_calls(setup: Setup) -> Result<()> {
    let phrases = |_| ["u32", "f32"].map(String::from);
    disagree(&setup, |world| world.allgather(1u32), |world| world.allgather(1f32), phrases).await
}

async fn collectives_of_different_lengths_show_both_calls(setup: Setup) -> Result<()> {
    // The last two pairs select different algorithms.
    for (usual, odd) in [(11, 13), (11, 20 * KIB), (20 * KIB, 11)] {
        let gather = |part| move |world: &Communicator| world.allgather_in_place(vec![0u8; part * world.size()]);
        disagree(&setup, gather(usual), gather(odd), |ranks| [usual, odd].map(|part| (part * ranks).to_string()))
            .await?;
    }
    Ok(())
}

async fn an_allocation_larger_than_the_host_is_refused(setup: Setup) -> Result<()> {
    let [world] = setup.job().await?;
    for len in [1 << 50, usize::MAX / 8 + 2, usize::MAX] {
        mentions(&fails(world.alloc::<u64>(len), TooLarge), &[&len.to_string(), "u64"]);
        fails(world.alloc_zeroed::<u8>(len), TooLarge);
    }
    drop(allocated(&world, 0, LARGE));
    assert!(world.alloc_zeroed::<u8>(LARGE)?.iter().all(|&byte| byte == 0));
    Ok(())
}
