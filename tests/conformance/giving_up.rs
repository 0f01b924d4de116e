//! Cancelling, and calling collectives off: each verb takes effect once or nowhere, and says which.

use std::time::Duration;

use allhands::{
    Any, Communicator,
    ErrorKind::{Cancelled, Closed, InvalidArgument, PeerLeft, Revoked},
    Result, op,
};
use futures::{
    FutureExt, StreamExt,
    future::{join, try_join, try_join_all},
};

use crate::{
    harness::{LARGE, SMALL, Setup, check, deliver, fails, mentions, pattern},
    reference::{
        Case, Verb,
        patience::{Patience, Pause},
    },
    streams::settle,
};

over_every_setup![
    a_cancelled_send_is_withdrawn_unless_a_receive_has_matched_it,
    a_cancelled_receive_gives_its_buffer_back_or_its_message,
    every_collective_is_called_off_for_a_rank_that_waits_and_one_that_comes_later,
    a_cancelled_reduction_gives_its_result_or_its_operand_back,
    a_result_that_is_dropped_ends_its_scope_and_no_other,
    subgroups_windows_and_agreements_can_be_tried_again,
    shutdown_waits_for_replies_and_detached_calls_and_not_for_ever_for_the_rest,
];

async fn a_cancelled_send_is_withdrawn_unless_a_receive_has_matched_it(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    for to in [&receiver, &sender] {
        let send = |message| sender.send(to.rank(), 0, pattern(0, message, 5 << 20));
        assert_eq!(fails(send(0).cancel().await, Cancelled).ranks(), [0]);
        drop(send(1).cancel_on_drop());
        settle(&[&sender, &receiver]);

        let send = sender.send(to.rank(), 0, pattern(0, 2, LARGE));
        to.probe(0, 0).await?;
        let receive = to.recv(0, 0);
        check(&deliver(send.cancel(), receive).await?.data, 0, 2, LARGE);
    }
    Ok(())
}

async fn a_cancelled_receive_gives_its_buffer_back_or_its_message(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let error = fails(receiver.recv_into(Any, 0, pattern(1, 0, LARGE)).cancel().await, Cancelled);
    let target: Vec<u8> = error.take_buffer().unwrap();
    check(&target, 1, 0, LARGE);

    let send = sender.send(1, 0, pattern(0, 0, LARGE));
    receiver.probe(0, 0).await?;
    check(&deliver(send, receiver.recv_into(0, 0, target).cancel()).await?.0, 0, 0, LARGE);
    Ok(())
}

async fn every_collective_is_called_off_for_a_rank_that_waits_and_one_that_comes_later(setup: Setup) -> Result<()> {
    let job @ [hasty, waiting, late] = &setup.job().await?;
    let cancels = Patience::Cancels(Pause { yields: 2, polls: true });
    for (verb, len) in Verb::ALL.into_iter().flat_map(|verb| [(verb, 3), (verb, 5000)]) {
        let case = Case { verb, root: 1, len, ordered: false, shared: len > 3 };
        let (first, second) = join(case.attempt(hasty, 0, cancels), case.check(waiting)).await;
        for outcome in [first.map(drop), second, case.check(late).await] {
            assert_eq!(fails(outcome, Cancelled).ranks(), [0]);
        }
        try_join_all(job.iter().map(|world| case.attempt(world, 1, Patience::Endless))).await?;
    }
    settle(&job.each_ref());
    Ok(())
}

/// The reference checks each buffer. Those from `alloc` are lent to the other rank meanwhile.
async fn a_cancelled_reduction_gives_its_result_or_its_operand_back(setup: Setup) -> Result<()> {
    let ([hasty, other], mut random) = (&setup.job().await?, fastrand::Rng::with_seed(1));
    for (step, len) in [3, 2000, 20_000].repeat(8).into_iter().enumerate() {
        let case = Case { verb: Verb::Allreduce, root: 0, len, ordered: false, shared: step % 2 == 0 };
        let cancels = Patience::random(&mut random, 2);
        let (first, second) =
            join(case.attempt(hasty, step, cancels), case.attempt(other, step, Patience::Endless)).await;
        let outcomes = [first, second].map(|outcome| outcome.map_err(|error| error.kind()));
        assert!(outcomes == [Ok(true); 2] || outcomes == [Err(Cancelled); 2], "{outcomes:?}");
    }
    Ok(())
}

async fn a_result_that_is_dropped_ends_its_scope_and_no_other(setup: Setup) -> Result<()> {
    let job @ [fickle, steady] = &setup.job().await?;
    // The second to call may have its result within the call.
    for (key, is_first) in [("first", true), ("second", false)] {
        let sum = |world: &Communicator| world.scope(key).allreduce(1u8, op::Sum);
        let early = is_first.then(|| sum(fickle));
        let (awaited, dropped) = (sum(steady), early.unwrap_or_else(|| sum(fickle)));
        assert_eq!(awaited.await?, 2);
        drop(dropped);
        for world in job {
            let error = fails(sum(world).await, Revoked);
            assert_eq!(error.ranks(), [0]);
            mentions(&error, &["too late", "new scope"]);
        }
    }
    // Cancelling too late loses nothing.
    let sum = fickle.allreduce(1u8, op::Sum);
    assert_eq!((steady.allreduce(1u8, op::Sum).await?, sum.cancel().await?), (2, 2));
    try_join(fickle.barrier(), steady.barrier()).await.map(drop)
}

async fn subgroups_windows_and_agreements_can_be_tried_again(setup: Setup) -> Result<()> {
    let [hasty, late] = &setup.job().await?;
    for world in [hasty, late] {
        fails(world.split(0, 0).cancel().await, Cancelled);
        fails(world.window::<u64>(1).cancel().await, Cancelled);
    }
    let (hasty, late) = try_join(hasty.split(0, 0), late.split(0, 0)).await?;
    let (window, _other) = try_join(hasty.window::<u64>(1), late.window::<u64>(1)).await?;
    // An atomic cannot be taken back, so it always tells its outcome.
    assert_eq!((window.fetch_add(1, 0, 1).cancel().await?, window.fetch_add(1, 0, 1).await?), (0, 1));

    fails(hasty.agree(true).cancel().await, Cancelled);
    drop(hasty.agree(true));
    mentions(&fails(hasty.agree(false).await, InvalidArgument), &["cannot be taken back"]);
    assert_eq!((late.agree(false).await?, hasty.agree(true).await?), (false, false));
    assert_eq!(try_join(hasty.agree(true), late.agree(true)).await?, (true, true));
    let mut requests = late.requests::<u8>(0);
    drop(hasty.shrink());
    assert!(requests.next().await.is_none());
    assert_eq!(requests.error().map(|error| (error.kind(), error.ranks())), Some((Revoked, &[0][..])));
    let (hasty, late) = try_join(hasty.shrink(), late.shrink()).await?;
    try_join(hasty.barrier(), late.barrier()).await.map(drop)
}

async fn shutdown_waits_for_replies_and_detached_calls_and_not_for_ever_for_the_rest(setup: Setup) -> Result<()> {
    let [server, client] = setup.job().await?;
    let (request, mut requests) = (client.request::<u8>(0, 0, ""), server.requests::<u8>(0));
    let (_, responder) = requests.next().await.unwrap();
    let mut shutdown = server.shutdown();
    assert!(requests.next().await.is_none() && requests.error().is_some_and(|error| error.kind() == Closed));
    assert!(responder.cancelled().now_or_never().is_none() && (&mut shutdown).now_or_never().is_none());
    responder.reply(pattern(0, 0, LARGE));
    check(&try_join(request, shutdown).await?.0, 0, 0, LARGE);

    let [leaver, idler] = Setup(setup.0.shutdown_timeout(Duration::ZERO)).job().await?;
    let (_own, window) = try_join(leaver.window::<u8>(1), idler.window::<u8>(1)).await?;
    let (unreceived, uncalled) = (leaver.send(1, 0, pattern(0, 0, LARGE)), leaver.barrier());
    leaver.send(1, 1, pattern(0, 1, LARGE)).detach();
    leaver.scope("detached").allgather(pattern(0, 2, SMALL)).detach();
    let shutdown = leaver.shutdown();
    for outcome in [unreceived.await, uncalled.await] {
        fails(outcome, Closed);
    }
    check(&idler.recv(0, 1).await?.data, 0, 1, LARGE);
    check(&idler.scope("detached").allgather("").await?[0], 0, 2, SMALL);
    shutdown.await?;
    fails(idler.barrier().await, PeerLeft);
    fails(window.get(0, 0, 1).await, PeerLeft);
    Ok(())
}
