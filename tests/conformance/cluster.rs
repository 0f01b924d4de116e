//! A cluster in which nobody crashes: steps, arrivals, leaving, eviction and requests by name.

use std::time::Duration;

use allhands::{Cluster, Data, Epoch, ErrorKind, Result, op};
use futures::{
    FutureExt, StreamExt,
    future::{join, try_join, try_join_all},
};

use crate::harness::{LARGE, SMALL, Setup, block_until, check, fails, mentions, pattern};

over_every_setup! {
    a_step_commits_only_if_all_vote_for_it,
    a_vote_against_ends_all_that_the_others_wait_for,
    all_that_an_epoch_has_made_ends_with_it,
    newcomers_get_the_state_and_stay_newcomers_until_a_step_commits,
    a_request_by_name_outlasts_epochs_and_its_server_leaving,
    an_evicted_member_comes_back_as_a_newcomer,
    an_advance_that_is_given_up_is_taken_up_again,
    a_step_ends_on_a_member_that_has_not_heard_that_the_first_is_shutting_down,
}

impl Setup {
    async fn cluster(&self, members: usize) -> Result<Vec<Cluster>> {
        self.0.clone().local_cluster(members).await
    }
}

/// Ends a step on all of `members`, with these votes and then `true`. Returns its flag, and each one's epoch.
async fn advance(members: &[Cluster], votes: &[bool]) -> Result<(bool, Vec<Epoch>)> {
    let calls = members.iter().enumerate().map(|(index, it)| it.advance(votes.get(index).copied().unwrap_or(true)));
    let (flags, epochs): (Vec<_>, Vec<_>) = try_join_all(calls).await?.into_iter().unzip();
    assert!(flags.iter().all(|&flag| flag == flags[0]), "{flags:?}");
    let summary =
        |epoch: &Epoch| (epoch.number, epoch.members.clone(), epoch.newcomers.clone(), epoch.departed.clone());
    epochs.iter().for_each(|epoch| assert_eq!(summary(epoch), summary(&epochs[0])));
    Ok((flags[0], epochs))
}

/// Waits until an `advance` is due on all, and makes it.
async fn follow(members: &[Cluster], vote: bool) -> Result<Vec<Epoch>> {
    try_join_all(members.iter().map(Cluster::changed)).await?;
    Ok(advance(members, &[vote]).await?.1)
}

async fn admit(members: &mut Vec<Cluster>, name: &str, vote: bool) -> Result<Epoch> {
    let (newcomer, _) = try_join(members[0].invite(name).join_cluster(), follow(members, vote)).await?;
    members.push(newcomer);
    Ok(members[0].epoch())
}

fn names(members: &[allhands::Member]) -> Vec<&str> {
    members.iter().map(|member| &*member.name).collect()
}

async fn count(members: &[Cluster]) -> Result<()> {
    let sums = try_join_all(members.iter().map(|it| it.epoch().world.allreduce([1usize], op::Sum))).await?;
    assert_eq!(sums, vec![[members.len()]; members.len()]);
    Ok(())
}

async fn leave(members: Vec<Cluster>) -> Result<()> {
    try_join_all(members.iter().map(Cluster::leave)).await.map(drop)
}

async fn a_step_commits_only_if_all_vote_for_it(setup: Setup) -> Result<()> {
    let members = setup.cluster(3).await?;
    let first = members[2].epoch();
    assert_eq!((first.number, first.world.rank(), &first.newcomers[..]), (1, 2, &[0, 1, 2][..]));
    assert_eq!(names(&first.members), ["member-0", "member-1", "member-2"]);
    for (votes, number) in
        [([true, true], 1), ([true, true], 1), ([true, false], 2), ([false, false], 3), ([true; 2], 3)]
    {
        count(&members).await?;
        let (committed, epochs) = advance(&members, &votes).await?;
        assert_eq!((committed, epochs[0].number, &epochs[0].members), (votes == [true; 2], number, &first.members));
        assert!(epochs[0].newcomers.is_empty() && epochs[0].departed.is_empty());
    }
    assert!(members[0].changed().now_or_never().is_none());
    let stats = members[0].epoch().world.stats();
    let mut linked = Vec::from_iter(stats.links.iter().filter_map(|link| link.name.as_deref()));
    linked.sort_unstable();
    assert_eq!((stats.name.as_deref(), linked), (Some("member-0"), vec!["member-1", "member-2"]));

    // Collectives that have ended would stay so in the same epoch.
    fails(members[1].epoch().world.broadcast::<u8>(9, None).await, ErrorKind::InvalidArgument);
    assert_eq!(advance(&members, &[]).await.map(|(committed, epochs)| (committed, epochs[0].number))?, (true, 4));
    count(&members).await?;
    leave(members.clone()).await?;
    fails(members[0].advance(true).await, ErrorKind::Closed);
    Ok(())
}

async fn a_vote_against_ends_all_that_the_others_wait_for(setup: Setup) -> Result<()> {
    let members = setup.cluster(3).await?;
    let worlds = Vec::from_iter(members.iter().map(|member| member.epoch().world));
    let halves = try_join_all(worlds.iter().map(|world| world.split(world.rank().min(1), 0))).await?;
    let (barrier, receive, agree) = (halves[1].barrier(), worlds[0].recv(2, 0), worlds[1].agree(true));
    let against = members[2].advance(false);
    for error in [barrier.await.unwrap_err(), receive.await.unwrap_err(), agree.await.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Revoked);
        mentions(&error, &["member `member-2` has voted against"]);
    }
    try_join_all(members[..2].iter().map(Cluster::changed)).await?;
    assert!(!try_join(advance(&members[..2], &[]), against).await?.1.0);
    count(&members).await?;
    leave(members).await
}

async fn all_that_an_epoch_has_made_ends_with_it(setup: Setup) -> Result<()> {
    let mut members = setup.cluster(2).await?;
    let old = Vec::from_iter(members.iter().map(|member| member.epoch().world));
    let windows = try_join_all(old.iter().map(|world| world.window::<u64>(1))).await?;
    assert_eq!(windows[0].fetch_add(1, 0, 1).await?, 0);
    let (unreceived, receive, mut failures) =
        (old[0].send(1, 7, pattern(0, 0, LARGE)), old[1].recv(0, 8), old[0].failures());
    admit(&mut members, "third", true).await?;
    fails(unreceived.await, ErrorKind::Revoked);
    fails(receive.await, ErrorKind::Revoked);
    fails(old[0].barrier().await, ErrorKind::Revoked);
    fails(old[0].send(1, 0, [1u8]).await, ErrorKind::Revoked);
    fails(windows[0].fetch_add(1, 0, 1).await, ErrorKind::Revoked);
    assert_eq!(failures.next().await, None);
    drop((windows, failures));

    let windows = try_join_all(members.iter().map(|member| member.epoch().world.window::<u64>(1))).await?;
    assert_eq!(windows[2].fetch_add(1, 0, 1).await?, 0);
    let stats = members[1].epoch().world.stats();
    assert_eq!((stats.unmatched_messages, stats.posted_receives), (0, 0));
    leave(members).await
}

async fn newcomers_get_the_state_and_stay_newcomers_until_a_step_commits(setup: Setup) -> Result<()> {
    let mut members = setup.cluster(3).await?;
    let hand_over = async |members: &[Cluster], len| {
        let holders = (members.len() - members[0].epoch().newcomers.len()).max(1);
        let own = |rank| Data::from(if rank < holders { pattern(0, 0, len) } else { vec![1, 2, 3] });
        let states = Vec::from_iter((0..members.len()).map(own));
        let handed = try_join_all(members.iter().zip(&states).map(|(it, state)| it.epoch().hand_over(state))).await?;
        handed.iter().for_each(|state| check(state, 0, 0, len));
        assert!(len == 0 || (0..holders).all(|rank| handed[rank].as_ptr() == states[rank].as_ptr()));
        Ok::<_, allhands::Error>(())
    };
    hand_over(&members, LARGE).await?;
    assert_eq!(admit(&mut members, "fourth", true).await?.newcomers, [3]);
    hand_over(&members, LARGE).await?;
    let from_each = members[3].epoch().world.links().into_iter().map(|link| link.received.total() as usize);
    assert!(from_each.clone().all(|bytes| bytes.abs_diff(LARGE / 3) < 200), "{:?}", Vec::from_iter(from_each));

    assert_eq!(admit(&mut members, "fifth", false).await?.newcomers, [3, 4]);
    for len in [0, 1, SMALL, LARGE] {
        hand_over(&members, len).await?;
    }
    let unequal =
        members.iter().enumerate().map(|(rank, it)| it.epoch().hand_over(vec![0u8; rank]).map(Result::unwrap_err));
    futures::future::join_all(unequal).await.iter().for_each(|error| assert_ne!(error.kind(), ErrorKind::PeerFailed));
    assert!(advance(&members, &[]).await?.1[0].newcomers.is_empty());
    assert!(members[4].epoch().hand_over([7u8]).now_or_never().unwrap()? == [7]);
    leave(members).await
}

async fn a_request_by_name_outlasts_epochs_and_its_server_leaving(setup: Setup) -> Result<()> {
    let mut members = setup.cluster(3).await?;
    let mut requests = members[0].requests::<u8>(5);
    let (taken, untaken) =
        (members[1].request::<u8>("member-0", 5, [1u8]), members[2].request::<u8>("member-0", 6, pattern(2, 0, LARGE)));
    let (request, responder) = requests.next().await.unwrap();
    assert_eq!(request.source as u64, members[0].epoch().members[1].incarnation);
    advance(&members, &[false]).await?;
    admit(&mut members, "fourth", true).await?;

    let leaver = members.remove(0);
    let mut leaving = leaver.leave();
    let epochs = follow(&members, true).await?;
    assert_eq!((names(&epochs[0].departed), epochs[0].newcomers.len()), (vec!["member-0"], 0));
    count(&members).await?;
    assert!(tokio::time::timeout(Duration::from_millis(20), &mut leaving).await.is_err());
    responder.reply([2u8]);
    let (request, responder) = leaver.requests::<u8>(6).next().await.unwrap();
    responder.reply(request.data);
    assert_eq!(taken.await?, [2]);
    check(&untaken.await?, 2, 0, LARGE);
    leaving.await?;
    assert!(requests.next().await.is_none());
    mentions(&fails(members[0].request::<u8>("member-0", 5, [1u8]).await, ErrorKind::PeerLeft), &["`member-0`"]);
    assert!(members[0].changed().now_or_never().is_none());
    leave(members).await
}

async fn an_evicted_member_comes_back_as_a_newcomer(setup: Setup) -> Result<()> {
    // The first of two wins a tie, so only its own agent can give the second a majority.
    for size in [2, 3] {
        let mut members = setup.cluster(size).await?;
        let old = advance(&members, &[]).await?.1.remove(0);
        let (hung, mut requests) = (members.remove(0), members[0].requests::<u8>(1));
        let (mut own_requests, step) = (hung.requests::<u8>(1), members[0].epoch().world.barrier());
        members[0].evict("member-0");
        let error = fails(step.await, ErrorKind::PeerFailed);
        assert_eq!(error.ranks(), [0]);
        mentions(&error, &["member `member-1` needs member `member-0`"]);
        assert_eq!(advance(&members, &[false]).await?.1[0].departed, old.members[..1]);

        hung.changed().await?;
        assert!(old.world.barrier().await.is_err());
        let ((committed, new), _) = try_join(hung.advance(true), follow(&members, true)).await?;
        assert_eq!((committed, new.number, &new.newcomers[..]), (false, 3, &[size - 1][..]));
        assert!(new.members[size - 1].name == old.members[0].name && new.members[size - 1] != old.members[0]);
        let serve = async |requests: &mut allhands::Requests| requests.next().await.unwrap().1.reply([9u8]);
        assert_eq!(join(hung.request::<u8>("member-1", 1, [0u8]), serve(&mut requests)).await.0?, [9]);
        assert_eq!(join(members[0].request::<u8>("member-0", 1, [0u8]), serve(&mut own_requests)).await.0?, [9]);
        members.push(hung);
        count(&members).await?;
        leave(members).await?;
    }
    Ok(())
}

async fn an_advance_that_is_given_up_is_taken_up_again(setup: Setup) -> Result<()> {
    let members = setup.cluster(2).await?;
    let first = members[0].advance(true);
    fails(members[0].advance(true).await, ErrorKind::InvalidArgument);
    fails(first.cancel().await, ErrorKind::Cancelled);
    fails(members[0].advance(false).await, ErrorKind::InvalidArgument);
    assert!(!members[1].advance(false).await?.0);
    members[0].changed().await?;
    assert_eq!(members[0].advance(true).await.map(|(committed, epoch)| (committed, epoch.number))?, (false, 2));

    // One that the program has gone on past is not.
    let unread = members[0].advance(true);
    assert!(!members[1].advance(false).await?.0);
    block_until(|| members[0].epoch().number == 3);
    advance(&members, &[]).await?;
    drop(unread);
    assert!(advance(&members, &[]).await?.0);
    count(&members).await?;
    leave(members).await
}

async fn a_step_ends_on_a_member_that_has_not_heard_that_the_first_is_shutting_down(setup: Setup) -> Result<()> {
    let mut members = setup.cluster(6).await?;
    let first = members.remove(0).epoch().world;
    // This keeps it from saying goodbye, and rank 3 has no link on which to hear that it is leaving.
    first.scope(1).barrier().detach();
    let shutdown = first.shutdown();
    members[0].changed().await?;
    assert_eq!(advance(&members, &[]).await?.1[0].members.len(), 5);
    count(&members).await?;
    shutdown.await?;
    leave(members).await
}
