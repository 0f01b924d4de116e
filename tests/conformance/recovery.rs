//! `agree`, `shrink`, `declare_exited` and `diagnose` in a job where nobody crashes.

use std::time::Duration;

use allhands::{ErrorKind, Result};
use futures::future::{join, try_join, try_join_all};

use crate::harness::{LARGE, Setup, fails, mentions, pattern};

over_every_setup! {
    agreements_run_in_their_own_order_even_after_collectives_have_ended,
    a_shrink_revokes_the_old_communicator_and_no_other,
    a_rank_that_is_declared_exited_is_put_out_and_no_longer_counts,
    a_diagnosis_names_the_cycle_and_disturbs_nothing,
}

async fn agreements_run_in_their_own_order_even_after_collectives_have_ended(setup: Setup) -> Result<()> {
    let job = setup.job::<3>().await?;
    fails(job[1].broadcast::<u8>(9, None).await, ErrorKind::InvalidArgument);
    let votes =
        job.iter().flat_map(|world| [world.agree(true), world.agree(world.rank() != 2), world.scope(1).agree(true)]);
    assert_eq!(try_join_all(votes).await?, [true, false, true].repeat(3));

    let late = fails(job[0].with_timeout(Duration::from_millis(1)).agree(true).await, ErrorKind::Timeout);
    assert_eq!(late.ranks(), [1, 2]);
    let (agreed, shrunk) = join(job[1].agree(true), job[2].shrink()).await;
    mentions(&fails(agreed, ErrorKind::Mismatch), &["`agree`", "`shrink`"]);
    fails(shrunk, ErrorKind::Mismatch);
    Ok(())
}

async fn a_shrink_revokes_the_old_communicator_and_no_other(setup: Setup) -> Result<()> {
    let [zero, one] = setup.job().await?;
    let (near, far) = try_join(zero.split(0, 0), one.split(0, 0)).await?;
    let (elsewhere, barrier) = (far.recv(0, 0), one.barrier());
    let (receive, send) = (one.recv_into(0, 0, vec![5u8; 3]), one.send(0, 1, pattern(1, 0, LARGE)));
    let shrinking = zero.shrink();
    assert_eq!(fails(receive.await, ErrorKind::Revoked).take_buffer(), Some(vec![5u8; 3]));
    mentions(&fails(send.await, ErrorKind::Revoked), &["rank 0", "shrink"]);
    fails(barrier.await, ErrorKind::Revoked);
    let (zero, one) = try_join(shrinking, one.shrink()).await?;
    try_join(zero.barrier(), one.barrier()).await?;
    try_join(near.send(1, 0, 1u8), elsewhere).await.map(drop)
}

async fn a_rank_that_is_declared_exited_is_put_out_and_no_longer_counts(setup: Setup) -> Result<()> {
    let [zero, one] = setup.job().await?;
    let (near, far) = try_join(zero.split(0, 1), one.split(0, 0)).await?;
    [far.rank(), 2, usize::MAX].into_iter().for_each(|no_other| far.declare_exited(no_other));
    try_join(near.barrier(), far.barrier()).await?;

    // That is rank 0 of the job, which would win a tie.
    far.declare_exited(1);
    far.declare_exited(1);
    assert_eq!(one.shrink().await?.members(), [1]);
    mentions(&fails(zero.agree(true).await, ErrorKind::PeerFailed), &["put out"]);
    Ok(())
}

async fn a_diagnosis_names_the_cycle_and_disturbs_nothing(setup: Setup) -> Result<()> {
    let [zero, one, two] = setup.job().await?;
    let (send, receive) = (zero.send(1, 3, pattern(0, 0, LARGE)), one.scope("loads").recv(0, 4));
    let report = two.diagnose().await?.to_string();
    assert!(report.starts_with("There is a wait cycle: rank 0 -> rank 1 -> rank 0.\n"), "{report}");
    for line in [
        "rank 0: send to rank 1 with tag 3, 0 B of 300.0 KiB done",
        "rank 1: recv from rank 0 with tag 4 in scope \"loads\"",
    ] {
        assert!(report.contains(line), "{report}");
    }
    try_join(try_join(send, one.recv(0, 3)), try_join(zero.scope("loads").send(1, 4, 1u8), receive)).await?;
    let unfinished = two.diagnose();
    two.shutdown().await?;
    assert!(unfinished.await.err().is_none_or(|error| error.kind() == ErrorKind::Closed));
    fails(two.diagnose().await, ErrorKind::Closed);
    Ok(())
}
