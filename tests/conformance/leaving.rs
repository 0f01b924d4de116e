//! Shutting down: what is still delivered, and what fails with which error.

use allhands::{
    Any, Communicator,
    ErrorKind::{Closed, PeerLeft},
    Result,
};
use futures::{
    FutureExt,
    future::{join_all, try_join, try_join_all},
};

use crate::harness::{LARGE, SMALL, Setup, allocated, check, deliver, fails, mentions, pattern};

over_every_setup![
    operations_that_need_a_rank_that_left_name_it,
    a_collective_fails_on_every_rank_when_one_leaves_instead,
    a_receive_from_any_rank_fails_only_once_all_have_left,
    every_handle_of_a_rank_that_left_is_closed,
    shutdown_delivers_what_was_sent_to_a_slow_reader,
    shutdown_finishes_a_collective_that_has_begun,
    data_stays_readable_after_both_ranks_have_left,
    shutdown_can_be_repeated,
    dropping_the_last_handle_delivers_and_then_leaves,
];

async fn operations_that_need_a_rank_that_left_name_it(setup: Setup) -> Result<()> {
    let [world, leaver, bystander] = setup.job().await?;
    let (receive, send) = (world.recv_into(1, 0, vec![7u8]), world.send(1, 0, pattern(0, 0, LARGE)));
    leaver.shutdown().await?;

    let error = fails(receive.await, PeerLeft);
    assert_eq!(error.take_buffer(), Some(vec![7u8]));
    let later = [world.send(1, 0, 1u8).await, world.recv(1, 0).await.map(drop), world.probe(1, 0).await.map(drop)];
    for outcome in [Err(error), send.await].into_iter().chain(later) {
        let error = fails(outcome, PeerLeft);
        assert_eq!(error.ranks(), [1]);
        mentions(&error, &["rank 1"]);
    }
    check(&deliver(world.send(2, 0, pattern(0, 1, LARGE)), bystander.recv(0, 0)).await?.data, 0, 1, LARGE);
    Ok(())
}

async fn a_collective_fails_on_every_rank_when_one_leaves_instead(setup: Setup) -> Result<()> {
    let [others @ .., leaver]: [_; 8] = setup.job().await?;
    let barriers = join_all(others.iter().map(Communicator::barrier));
    leaver.shutdown().await?;
    for outcome in barriers.await {
        assert_eq!(fails(outcome, PeerLeft).ranks(), [7]);
    }
    // Ranks that never had a link to it must say the same.
    for world in &others {
        assert_eq!(fails(world.recv(7, 0).await, PeerLeft).ranks(), [7]);
    }
    Ok(())
}

async fn a_receive_from_any_rank_fails_only_once_all_have_left(setup: Setup) -> Result<()> {
    let [world, first, second] = setup.job().await?;
    let (served, unserved) = (world.recv(Any, 0), world.recv(Any, 1));
    first.shutdown().await?;
    check(&deliver(second.send(0, 0, pattern(2, 0, SMALL)), served).await?.data, 2, 0, SMALL);
    second.shutdown().await?;
    fails(unserved.await, PeerLeft);
    fails(world.recv(Any, Any).await, PeerLeft);
    Ok(())
}

async fn every_handle_of_a_rank_that_left_is_closed(setup: Setup) -> Result<()> {
    let [world, _other] = setup.job().await?;
    let handles = [world.clone(), world.scope("inner"), world];
    let unmatched = handles[0].recv_into(1, 0, vec![7u8]);
    handles[1].shutdown().await?;
    assert_eq!(fails(unmatched.await, Closed).take_buffer(), Some(vec![7u8]));
    for world in handles {
        fails(world.send(1, 0, 1u8).await, Closed);
        fails(world.send(0, 0, 1u8).await, Closed);
        fails(world.recv(Any, Any).await, Closed);
        fails(world.probe(1, 0).await, Closed);
        fails(world.sendrecv(1, 1, 0, 1u8).await, Closed);
        fails(world.barrier().await, Closed);
        assert_eq!(fails(world.allgather_in_place([1u8, 2]).await, Closed).take_buffer(), Some([1u8, 2]));
    }
    Ok(())
}

async fn shutdown_delivers_what_was_sent_to_a_slow_reader(setup: Setup) -> Result<()> {
    let [sender, reader] = setup.job().await?;
    // Input that the sender never reads, which must not make it reset the link.
    drop(reader.send(0, 0, pattern(1, 0, SMALL)));
    let lens = [SMALL, LARGE, 0, LARGE, SMALL];
    lens.iter().enumerate().for_each(|(i, &len)| drop(sender.send(1, 0, pattern(0, i, len))));
    let mut shutdown = sender.shutdown();
    assert!((&mut shutdown).now_or_never().is_none(), "large messages have yet to be received");
    for (i, len) in lens.into_iter().enumerate() {
        tokio::time::sleep(std::time::Duration::from_millis(3)).await;
        check(&reader.recv(0, 0).await?.data, 0, i, len);
    }
    shutdown.await?;
    fails(reader.recv(0, 0).await, PeerLeft);
    Ok(())
}

async fn shutdown_finishes_a_collective_that_has_begun(setup: Setup) -> Result<()> {
    for len in [SMALL, LARGE / 10] {
        let [leaver, others @ ..]: [_; 5] = setup.job().await?;
        let gather = |world: &Communicator| world.allgather(pattern(world.rank(), 0, len));
        let (begun, shutdown) = (gather(&leaver), leaver.shutdown());
        for parts in try_join_all(others.iter().map(gather).chain([begun])).await? {
            (0..5).for_each(|rank| check(&parts[rank], rank, 0, len));
        }
        shutdown.await?;
    }
    Ok(())
}

async fn data_stays_readable_after_both_ranks_have_left(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let held = deliver(sender.send(1, 0, allocated(&sender, 0, LARGE)), receiver.recv(0, 0)).await?.data;
    // A receive that is dropped once its send has resolved leaves the message with the receiver, in any setup.
    for (message, len) in [(1, SMALL), (2, LARGE)] {
        let receive = receiver.recv(0, message as u64);
        sender.send(1, message as u64, allocated(&sender, message, len)).await?;
        drop(receive);
    }
    sender.shutdown().await?;
    let reused = [(); 3].map(|()| allocated(&sender, 3, LARGE));
    drop((reused, sender));

    check(&receiver.recv(0, 1).await?.data, 0, 1, SMALL);
    let late = receiver.recv(0, 2).await?.data;
    receiver.shutdown().await?;
    drop(receiver);
    check(&held, 0, 0, LARGE);
    check(&late, 0, 2, LARGE);
    Ok(())
}

async fn shutdown_can_be_repeated(setup: Setup) -> Result<()> {
    let [world, other] = setup.job().await?;
    drop(world.shutdown());
    try_join(world.shutdown(), world.shutdown()).await?;
    world.shutdown().await?;
    other.shutdown().await?;
    other.shutdown().await
}

async fn dropping_the_last_handle_delivers_and_then_leaves(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let scope = sender.scope("inner");
    let pending = sender.recv(1, 0);
    drop(sender);
    drop(scope.send(1, 0, pattern(0, 0, LARGE)));
    drop(scope);
    // An operation is a handle too. This drops the last one while the large send is unmatched, and must not block.
    check(&deliver(receiver.send(0, 0, pattern(1, 0, SMALL)), pending).await?.data, 1, 0, SMALL);

    check(&receiver.scope("inner").recv(0, 0).await?.data, 0, 0, LARGE);
    assert_eq!(fails(receiver.recv(0, 0).await, PeerLeft).ranks(), [0]);
    Ok(())
}
