//! Operations as futures: they begin at the call, report their progress, and run on any executor.

use std::{thread, time::Duration};

use allhands::{
    Buffer, Builder, Communicator, Data, Error, Failures, Message, Operation, Progress, ReadWindow, Reader, Requests,
    Responder, Result, ShuffleReceiver, ShuffleSender, Status, Window, Writer,
};
use futures::{
    FutureExt,
    executor::block_on,
    future::{FusedFuture, try_join, try_join_all},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{KIB, LARGE, MIB, SMALL, Setup, block_until, check, deliver, on_threads, pattern};

over_every_setup![
    a_transfer_completes_while_its_caller_blocks_without_polling,
    a_collective_completes_while_one_caller_never_polls,
    a_job_runs_from_join_to_shutdown_without_tokio,
    a_task_that_never_waits_goes_on_under_a_foreign_block_on_inside_tokio,
    sends_and_writes_that_never_wait_let_the_runtime_see_to_its_timers,
    many_tasks_share_a_job_on_a_multi_thread_runtime,
    an_operation_wakes_the_task_that_polled_it_last,
    progress_only_grows_and_outlasts_its_operation,
    a_resolved_operation_is_terminated,
];

#[test]
fn operations_and_handles_can_move_between_tasks() {
    fn portable<T: Send + Sync + Unpin + 'static>() {}
    fn operation<T: 'static>() {
        fn fused<F: FusedFuture>() {}
        fused::<Operation<T>>();
        portable::<Operation<T>>();
    }
    operation::<()>();
    operation::<Message<f64>>();
    operation::<(Buffer, Status)>();
    operation::<Vec<Data>>();
    portable::<(Communicator, Builder, Progress, Error, Data<f64>, Buffer<f64>)>();
    portable::<(Reader, Writer, ShuffleSender<f64>, ShuffleReceiver<f64>, Requests<f64>, Responder, Failures)>();
    portable::<(Window<f64>, ReadWindow<f64>)>();
}

fn is_complete(progress: &Progress) -> bool {
    progress.total() == Some(progress.done())
}

async fn a_transfer_completes_while_its_caller_blocks_without_polling(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    for len in [SMALL, LARGE] {
        let (send, receive) = (sender.send(1, 0, pattern(0, 0, len)), receiver.recv_into(0, 0, vec![0u8; len]));
        let both = [send.progress(), receive.progress()];
        block_until(|| both.iter().all(|progress| progress.done() == len as u64));
        check(&deliver(send, receive).await?.0, 0, 0, len);
    }
    Ok(())
}

async fn a_collective_completes_while_one_caller_never_polls(setup: Setup) -> Result<()> {
    // Enough ranks that the idle one has to pass on the parts of others.
    let job: [_; 5] = setup.job().await?;
    for len in [SMALL, 30 * KIB] {
        let [idle, others @ ..] = job.each_ref().map(|world| world.allgather(pattern(world.rank(), 0, len)));
        let mut results = try_join_all(others).await?;
        results.push(idle.await?);
        for parts in results {
            (0..5).for_each(|rank| check(&parts[rank], rank, 0, len));
        }
    }
    Ok(())
}

async fn a_job_runs_from_join_to_shutdown_without_tokio(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        assert!(tokio::runtime::Handle::try_current().is_err());
        let (me, other) = (world.rank(), 1 - world.rank());
        check(&world.sendrecv(other, other, 0, pattern(me, 0, LARGE)).await?, other, 0, LARGE);
        let silence = world.with_timeout(Duration::from_millis(5)).recv(me, 1).await;
        crate::harness::fails(silence, allhands::ErrorKind::Timeout);
        world.barrier().await
    };
    thread::spawn(move || on_threads(block_on(setup.0.local(2))?, main)).join().unwrap()
}

/// Tokio puts off the wake of a task that yields until its thread is back, which here it never is.
async fn a_task_that_never_waits_goes_on_under_a_foreign_block_on_inside_tokio(setup: Setup) -> Result<()> {
    let [world] = setup.job().await?;
    let exchange = async move {
        for number in 0..4000u64 {
            assert_eq!(world.sendrecv(0, 0, 0, number).await?[..], [number]);
        }
        Ok(())
    };
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
    let outcome = runtime.spawn(async { block_on(exchange) }).await;
    runtime.shutdown_background();
    outcome.unwrap()
}

/// Tokio wakes a task that has yielded only once it has seen to its timers and sockets. Left to itself, it does that after
/// `event_interval` polls, which here is never.
async fn sends_and_writes_that_never_wait_let_the_runtime_see_to_its_timers(setup: Setup) -> Result<()> {
    let [world] = setup.job().await?;
    let work = async move {
        let timer = tokio::spawn(tokio::time::sleep(Duration::from_millis(1)));
        while !timer.is_finished() {
            world.sendrecv(0, 0, 0, 0u64).await?;
        }
        let (mut writer, mut reader) = (world.writer(0, 0), world.reader(0, 0));
        let timer = tokio::spawn(tokio::time::sleep(Duration::from_millis(1)));
        while !timer.is_finished() {
            writer.write_u64(7).await.unwrap();
            assert_eq!(reader.read_u64().await.unwrap(), 7);
        }
        Ok(())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().event_interval(u32::MAX).build().unwrap();
    thread::spawn(move || runtime.block_on(runtime.spawn(work))).join().unwrap().unwrap()
}

async fn many_tasks_share_a_job_on_a_multi_thread_runtime(setup: Setup) -> Result<()> {
    const RANKS: usize = 3;
    async fn task(world: Communicator, task: usize) -> Result<()> {
        let (me, scope) = (world.rank(), world.scope(task));
        let (next, previous) = ((me + 1) % RANKS, (me + RANKS - 1) % RANKS);
        for round in 0..4 {
            let (message, len) = (4 * task + round, [SMALL, 0, 20 * KIB, KIB][(task + round) % 4]);
            let received = world.sendrecv(next, previous, task as u64, pattern(me, message, len)).await?;
            check(&received, previous, message, len);
            let parts = scope.allgather(pattern(me, message, SMALL)).await?;
            (0..RANKS).for_each(|rank| check(&parts[rank], rank, message, SMALL));
        }
        Ok(())
    }
    let job: [_; RANKS] = setup.job().await?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(4).build().unwrap();
    let tasks = job.iter().flat_map(|world| (0..50).map(|i| runtime.spawn(task(world.clone(), i))));
    let outcomes = try_join_all(tasks).await;
    runtime.shutdown_background();
    outcomes.unwrap().into_iter().collect()
}

async fn an_operation_wakes_the_task_that_polled_it_last(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let mut receive = receiver.recv(0, 0);
    let pause = Duration::from_millis(5);
    assert!(tokio::time::timeout(pause, &mut receive).await.is_err());
    let waiter = thread::spawn(|| block_on(receive));
    thread::sleep(pause);
    sender.send(1, 0, pattern(0, 0, SMALL)).await?;
    check(&waiter.join().unwrap()?.data, 0, 0, SMALL);
    Ok(())
}

async fn progress_only_grows_and_outlasts_its_operation(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    for len in [0, SMALL, MIB + 1] {
        let (total, receive) = (len as u64, receiver.recv(0, 0));
        let incoming = receive.progress();
        assert_eq!((incoming.done(), incoming.total()), (0, None));
        let send = sender.send(1, 0, pattern(0, 0, len));
        let outgoing = send.progress();
        assert_eq!(outgoing.total(), Some(total));

        let mut seen = [0; 2];
        while !(is_complete(&incoming) && is_complete(&outgoing)) {
            for (seen, done) in seen.iter_mut().zip([incoming.done(), outgoing.done()]) {
                assert!((*seen..=total).contains(&done), "{done} of {total}, after {seen}");
                *seen = done;
            }
            thread::sleep(Duration::from_micros(50));
        }
        check(&deliver(send, receive).await?.data, 0, 0, len);
        // Later operations must not be counted on the old handles.
        try_join(sender.allgather(1u8), receiver.allgather(2u8)).await?;
        for progress in [incoming, outgoing] {
            assert_eq!((progress.done(), progress.total()), (total, Some(total)));
        }
    }

    let gathers = [&sender, &receiver].map(|world| world.allgather(pattern(world.rank(), 0, LARGE)));
    let handles = gathers.each_ref().map(Operation::progress);
    try_join_all(gathers).await?;
    assert!(handles.iter().all(|progress| is_complete(progress) && progress.done() >= LARGE as u64), "{handles:?}");
    Ok(())
}

async fn a_resolved_operation_is_terminated(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let (mut send, mut receive) = (sender.send(1, 0, 1u8), receiver.recv(0, 0));
    let mut refused = sender.send(2, 0, 1u8);
    assert!(!send.is_terminated() && !receive.is_terminated() && !refused.is_terminated());
    try_join(&mut send, &mut receive).await?;
    assert!((&mut refused).await.is_err());
    assert!(send.is_terminated() && receive.is_terminated() && refused.is_terminated());
    assert!(receive.now_or_never().is_none(), "it resolves only once");
    Ok(())
}
