//! Timeouts. Each one here waits for something that never happens, so no test races a clock.

use std::time::Duration;

use allhands::{
    Any, Communicator,
    ErrorKind::{Cancelled, Timeout},
    Result,
};
use futures::future::{try_join, try_join_all};

use crate::harness::{LARGE, SMALL, Setup, check, deliver, fails, mentions, pattern};

over_every_setup![
    a_receive_that_times_out_names_its_source_and_consumes_nothing,
    a_send_that_times_out_names_its_receiver_and_is_withdrawn,
    a_sendrecv_that_times_out_names_the_rank_that_did_not_send,
    a_collective_that_times_out_names_the_absent_ranks_and_is_called_off,
    scopes_inherit_a_timeout_and_the_original_has_none,
    the_longest_timeout_is_no_timeout,
    a_shutdown_that_times_out_goes_on,
];

const BRIEF: Duration = Duration::from_millis(10);

async fn a_receive_that_times_out_names_its_source_and_consumes_nothing(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    for (limit, len) in [(Duration::ZERO, SMALL), (BRIEF, LARGE)] {
        let hasty = receiver.with_timeout(limit);
        let error = fails(hasty.recv(0, 7).await, Timeout);
        assert_eq!(error.ranks(), [0]);
        mentions(&error, &["rank 0", "tag 7"]);
        mentions(&fails(hasty.probe(Any, Any).await, Timeout), &["any rank", "any tag"]);
        let error = fails(hasty.recv_into(0, 7, pattern(1, 0, len)).await, Timeout);
        let target = error.take_buffer::<Vec<u8>>().unwrap();
        check(&target, 1, 0, len);

        check(&deliver(sender.send(1, 7, pattern(0, 0, len)), receiver.recv_into(0, 7, target)).await?.0, 0, 0, len);
    }
    Ok(())
}

async fn a_send_that_times_out_names_its_receiver_and_is_withdrawn(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let error = fails(sender.with_timeout(BRIEF).send(1, 7, pattern(0, 0, LARGE)).await, Timeout);
    assert_eq!(error.ranks(), [1]);
    check(&deliver(sender.send(1, 7, pattern(0, 1, LARGE)), receiver.recv(0, 7)).await?.data, 0, 1, LARGE);
    Ok(())
}

async fn a_sendrecv_that_times_out_names_the_rank_that_did_not_send(setup: Setup) -> Result<()> {
    let [world, next, previous] = setup.job().await?;
    let error = fails(world.with_timeout(BRIEF).sendrecv(1, 2, 0, pattern(0, 0, SMALL)).await, Timeout);
    assert!(error.ranks().contains(&2), "{error}");
    if error.to_string().contains("its own has been sent") {
        check(&next.recv(0, 0).await?.data, 0, 0, SMALL);
    }
    check(&deliver(world.send(1, 0, pattern(0, 1, SMALL)), next.recv(0, 0)).await?.data, 0, 1, SMALL);
    check(&deliver(previous.send(0, 0, pattern(2, 0, SMALL)), world.recv(2, 0)).await?.data, 2, 0, SMALL);
    Ok(())
}

async fn a_collective_that_times_out_names_the_absent_ranks_and_is_called_off(setup: Setup) -> Result<()> {
    let job: [_; 4] = setup.job().await?;
    let gather = |world: &Communicator| world.allgather(pattern(world.rank(), 0, SMALL));
    let present = gather(&job[2]);
    let error = fails(gather(&job[0].with_timeout(BRIEF)).await, Timeout);
    mentions(&error, &["allgather"]);
    // On a loaded machine rank 2 may answer the inquiry too late, but it is never said to be absent.
    match error.ranks() {
        [1, 3] => {}
        [1, 2, 3] => mentions(&error, &["no answer from"]),
        _ => panic!("ranks 1 and 3 are absent: {error}"),
    }

    crate::streams::settle(&[&job[0]]);
    for outcome in [present.await, gather(&job[1]).await, gather(&job[3]).await] {
        assert_eq!(fails(outcome, Cancelled).ranks(), [0]);
    }
    for parts in try_join_all(job.iter().map(gather)).await? {
        (0..4).for_each(|rank| check(&parts[rank], rank, 0, SMALL));
    }
    try_join_all(job.iter().map(Communicator::barrier)).await.map(drop)
}

async fn scopes_inherit_a_timeout_and_the_original_has_none(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let hasty = receiver.with_timeout(BRIEF);
    let patient = receiver.recv(0, 0);
    fails(hasty.scope("inner").recv(0, 0).await, Timeout);
    check(&deliver(sender.send(1, 0, pattern(0, 0, SMALL)), patient).await?.data, 0, 0, SMALL);
    Ok(())
}

async fn the_longest_timeout_is_no_timeout(setup: Setup) -> Result<()> {
    // The second is still within the range of the clock.
    for limit in [Duration::MAX, Duration::from_secs(1 << 62)] {
        let [sender, receiver] = setup.job().await?.map(|world| world.with_timeout(limit));
        let mut receive = receiver.recv(0, 0);
        assert!(tokio::time::timeout(BRIEF, &mut receive).await.is_err());
        check(&deliver(sender.send(1, 0, pattern(0, 0, LARGE)), receive).await?.data, 0, 0, LARGE);
        try_join(sender.barrier(), receiver.barrier()).await?;
        try_join(sender.shutdown(), receiver.shutdown()).await?;
    }
    Ok(())
}

async fn a_shutdown_that_times_out_goes_on(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let send = sender.send(1, 0, pattern(0, 0, LARGE));
    fails(sender.with_timeout(BRIEF).shutdown().await, Timeout);
    check(&deliver(send, receiver.recv(0, 0)).await?.data, 0, 0, LARGE);
    sender.shutdown().await
}
