//! Scopes: separate spaces of messages, each with its own order of collectives.

use allhands::{Any, Communicator, Result, op};
use futures::future::{try_join, try_join_all};

use crate::harness::{KIB, SMALL, Setup, check, deliver, pattern};

over_every_setup![
    a_message_is_received_only_in_its_own_scope,
    keys_are_compared_by_value,
    tasks_with_a_scope_each_may_start_in_any_order,
    a_thousand_tasks_reach_their_collectives_in_another_order_on_each_rank,
    a_key_can_be_used_again_once_its_collective_has_ended,
    uses_of_one_key_queue_behind_each_other,
    a_collective_that_waits_holds_up_no_other_scope,
];

const RANKS: usize = 5;

fn len_of(message: usize) -> usize {
    [SMALL, 20 * KIB, 0][message % 3]
}

/// Starts an allgather at the call, and checks it when awaited.
fn gather(scope: &Communicator, message: usize) -> impl Future<Output = Result<()>> + use<> {
    let (size, parts) = (scope.size(), scope.allgather(pattern(scope.rank(), message, len_of(message))));
    async move {
        let parts = parts.await?;
        assert_eq!(parts.len(), size);
        parts.iter().enumerate().for_each(|(rank, part)| check(part, rank, message, len_of(message)));
        Ok(())
    }
}

async fn a_message_is_received_only_in_its_own_scope(setup: Setup) -> Result<()> {
    let scopes = |world: Communicator| {
        let (a, b) = (world.scope("a"), world.scope("b"));
        [a.scope("b"), b.scope("a"), a.scope("a"), world.scope("ab"), world.scope(("a", 1u32)), a, b, world]
    };
    let [senders, receivers] = setup.job().await?.map(scopes);
    let sends = try_join_all(senders.iter().enumerate().map(|(i, scope)| scope.send(1, 0, pattern(0, i, len_of(i)))));
    for (i, scope) in receivers.iter().enumerate().rev() {
        check(&scope.recv(Any, Any).await?.data, 0, i, len_of(i));
    }
    sends.await.map(drop)
}

async fn keys_are_compared_by_value(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let pairs = [
        (sender.scope(7u32), receiver.scope(7usize)),
        (sender.scope("layer"), receiver.scope(String::from("layer"))),
        (sender.scope(("layer", 3u8)), receiver.scope(("layer", 3i64))),
    ];
    for (i, (sender, receiver)) in pairs.into_iter().enumerate() {
        check(&deliver(sender.send(1, 0, pattern(0, i, SMALL)), receiver.recv(0, 0)).await?.data, 0, i, SMALL);
    }
    Ok(())
}

async fn tasks_with_a_scope_each_may_start_in_any_order(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        let task = async |task: usize| {
            let scope = world.scope(("task", task));
            gather(&scope, task).await?;
            scope.barrier().await?;
            gather(&scope, 100 + task).await
        };
        let mut order: Vec<_> = (0..6).collect();
        fastrand::Rng::with_seed(world.rank() as u64).shuffle(&mut order);
        try_join_all(order.into_iter().map(task)).await.map(drop)
    };
    setup.each_rank(RANKS, main).await
}

async fn a_thousand_tasks_reach_their_collectives_in_another_order_on_each_rank(setup: Setup) -> Result<()> {
    const RANKS: usize = 3;
    let task = async |scope: Communicator, task: usize| {
        let len = if task.is_multiple_of(50) { 5 * KIB } else { 1 + task % 7 };
        let sums = scope.allreduce(vec![task * (scope.rank() + 1); len], op::Sum).await?;
        assert_eq!(sums, vec![6 * task; len]);
        let root = task % RANKS;
        check(&scope.broadcast(root, Some(pattern(scope.rank(), task, len).into())).await?, root, task, len);
        Result::Ok(())
    };
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(3).build().unwrap();
    let (job, mut tasks) = (setup.job::<RANKS>().await?, Vec::new());
    let mut starts: Vec<_> = job.iter().flat_map(|world| (0..1000).map(move |number| (world, number))).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut starts);
    for (world, number) in starts {
        tasks.push(runtime.spawn(task(world.scope(number), number)));
    }
    let outcomes = try_join_all(tasks).await;
    runtime.shutdown_background();
    outcomes.unwrap().into_iter().collect()
}

async fn a_key_can_be_used_again_once_its_collective_has_ended(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        for round in 0..6 {
            gather(&world.scope("step"), round).await?;
            // The same place in the order, now with another kind of collective.
            world.scope("step").barrier().await?;
        }
        Ok(())
    };
    setup.each_rank(RANKS, main).await
}

async fn uses_of_one_key_queue_behind_each_other(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        let started: Vec<_> = (0..6).map(|round| gather(&world.scope("step"), round)).collect();
        try_join_all(started.into_iter().rev()).await.map(drop)
    };
    setup.each_rank(RANKS, main).await
}

async fn a_collective_that_waits_holds_up_no_other_scope(setup: Setup) -> Result<()> {
    let [early, late] = setup.job().await?;
    let waiting = gather(&early.scope("slow"), 1);
    try_join(gather(&early.scope("fast"), 4), gather(&late.scope("fast"), 4)).await?;
    try_join(gather(&early, 0), gather(&late, 0)).await?;
    try_join(waiting, gather(&late.scope("slow"), 1)).await.map(drop)
}
