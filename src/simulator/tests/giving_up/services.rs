//! Subgroups, windows, streams and requests that are given up, or lose a rank, in several tasks at once.

use std::{cell::Cell, pin::pin};

use futures::{
    StreamExt, TryStreamExt,
    future::{Either, join_all, select, try_join},
    stream,
};

use super::*;

/// Makes a collective until it has not been called off. A result that is dropped would leave the scope out of step.
async fn insist<T>(own: &mut Rng, call: impl Fn() -> crate::Operation<T>) -> Result<T> {
    loop {
        match Patience::random(own, 2).wait(call()).await.unwrap() {
            Err(error) if error.kind() == ErrorKind::Cancelled => {}
            outcome => return outcome,
        }
    }
}

async fn use_subgroup(world: &Communicator, own: &mut Rng) -> Result<()> {
    let half = insist(own, || world.split(world.rank() % 2, 0)).await?;
    let (rank, size) = (half.rank(), half.size());
    // Each of these would wait for ever for a member whose `split` has failed, so each comes first in some jobs.
    let exchange = async || half.sendrecv((rank + 1) % size, (rank + size - 1) % size, 0, 0u8).await.map(drop);
    let outcome = match world.size() % 3 {
        0 => exchange().await,
        1 => insist(own, || half.allgather(world.rank())).await.map(|parts| {
            assert_eq!(Vec::from_iter(parts.iter().map(|part| part[0])), half.members());
        }),
        _ => Ok(()),
    };
    half.agree(outcome.is_ok()).await.and(outcome)
}

async fn use_window(world: &Communicator, own: &mut Rng) -> Result<()> {
    let window = insist(own, || world.window::<u64>(100)).await?;
    let (next, mut added) = ((world.rank() + 1) % world.size(), 0);
    for _ in 0..3 {
        let outcome = match own.u8(..3) {
            0 => Patience::random(own, 2).wait(window.fetch_add(next, 0, 1)).await.map(|it| it.map(|_| 1)),
            1 => Patience::random(own, 2)
                .wait(window.accumulate(next, 0, vec![1; 100], crate::op::Sum))
                .await
                .map(|it| it.map(|()| 1)),
            _ => Patience::random(own, ALL).wait(window.get(next, 0, 100)).await.map(|it| it.map(|_| 0)),
        };
        added += outcome.unwrap_or(Ok(0)).or_else(|error| if is_withdrawn(&error) { Ok(0) } else { Err(error) })?;
    }
    assert_eq!(window.get(next, 0, 1).await?, [added]);
    Ok(())
}

async fn use_shuffle(world: &Communicator, own: &mut Rng) -> Result<()> {
    let (sender, receiver) = world.shuffle::<usize>();
    let parts = stream::iter(0..world.size()).map(|to| Ok((to, vec![to].into())));
    let shuffle = try_join(parts.forward(sender), receiver.try_collect::<Vec<_>>());
    match give_up_after(own.usize(..200), pin!(shuffle)).await {
        Some(Ok(((), parts))) => {
            assert!(parts.len() == world.size() && parts.iter().all(|(_, it)| *it == [world.rank()]))
        }
        Some(Err(error)) if error.kind() != ErrorKind::Cut => return Err(error),
        _ => {}
    }
    // However its ends were dropped, the scope is in step.
    world.barrier().await
}

async fn use_requests(world: &Communicator, own: &mut Rng) -> Result<()> {
    let served = Cell::new(0);
    let serve = world.requests::<u8>(0).for_each(|(request, responder)| {
        served.set(served.get() + 1);
        responder.reply(request.data);
        std::future::ready(())
    });
    let ask = async {
        for number in 0..3 {
            let (patience, question) = (Patience::random(own, ALL), pattern(world.rank(), number, own.usize(..3000)));
            let request = with_patience(world, patience).request::<u8>(own.usize(..world.size()), 0, question.clone());
            match patience.wait(request).await {
                Some(Err(error)) if is_withdrawn(&error) => {}
                Some(answer) => assert!(answer? == question),
                None => {}
            }
        }
        world.barrier().await
    };
    let outcome = match select(pin!(ask), pin!(serve)).await {
        Either::Left((outcome, _)) => outcome,
        Either::Right(((), ask)) => ask.await,
    };
    assert!(served.get() <= 3 * world.size());
    outcome
}

#[test]
fn every_task_ends_whatever_is_given_up_and_whoever_is_killed() {
    for_schedules(800, |schedule| {
        // A detached request that nobody serves any more holds a shutdown up until then.
        let shutdown_timeout = Some(Duration::from_secs(2));
        Simulation { shutdown_timeout, ..schedule.simulation.clone() }.run(&async |world| {
            let task = async |task: usize| {
                let (scope, mut own) = (world.scope(task), schedule.random([1 + world.rank(), task, 0]));
                pause(&mut own).await;
                let outcome = match schedule.random([0, task, 0]).u8(..5) {
                    0 => use_window(&scope, &mut own).await,
                    1 => use_shuffle(&scope, &mut own).await,
                    2 => use_requests(&scope, &mut own).await,
                    _ => use_subgroup(&scope, &mut own).await,
                };
                // That ends the others' wait for this task, but only in this communicator.
                outcome.inspect_err(|error| schedule.excuse(error)).inspect_err(|_| drop(scope.shrink())).is_ok()
            };
            let has_succeeded = join_all((0..2).map(task)).await.into_iter().all(|it| it);
            if !world.agree(has_succeeded).await.unwrap() {
                world.shrink().await.unwrap();
            }
        });
    });
}

#[test]
fn a_collective_in_a_subgroup_that_a_member_has_dropped_is_an_error() {
    for_jobs(0..60, 2..=4, async |world, _| {
        let again = world.split(0, 0).await.unwrap();
        if world.rank() > 0 {
            assert_names(&again.barrier().await.unwrap_err(), ErrorKind::Revoked, 0);
        }
        drop(again);
        // Rank 0 is in this meanwhile, and could take the old group for the one that it makes.
        world.split(0, 0).await.unwrap();
    });
}
