//! `diagnose` in a cluster.

use allhands::{Cluster, Diagnosis, Result};
use futures::future::{try_join, try_join_all};

use crate::harness::Setup;

over_every_setup! {
    a_diagnosis_names_members_and_says_who_has_not_advanced,
    a_diagnosis_follows_the_epoch,
    a_member_that_has_been_put_out_says_so,
}

/// It must also be free of the long numbers by which links know members.
#[track_caller]
fn assert_says(diagnosis: &Diagnosis, phrases: &[&str]) {
    let text = diagnosis.to_string();
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no {phrase:?} in:\n{text}"));
    let is_long = |rest: &str| rest.trim_start_matches(['s', ' ']).bytes().take_while(u8::is_ascii_digit).count() > 1;
    assert!(!text.split("rank").any(is_long), "{text}");
}

async fn a_diagnosis_names_members_and_says_who_has_not_advanced(setup: Setup) -> Result<()> {
    let members = setup.0.local_cluster(4).await?;
    let worlds = Vec::from_iter(members.iter().map(|member| member.epoch().world));
    let halves = try_join_all(worlds.iter().map(|world| world.split(world.rank() / 2, 0))).await?;
    let (first, barrier) = (members[0].advance(true), halves[2].barrier());
    let request = members[1].request::<u8>("member-3", 9, [1u8]);
    assert_says(
        &worlds[1].diagnose().await?,
        &[
            "Member `member-0` waits in advance, which members `member-1`, `member-2`, `member-3` have not called.",
            "member `member-2`: barrier (call 0 in the root scope of the group of members `member-2`, `member-3`)",
            "Members of epoch 1:\n  member `member-0`: rank 0, process ",
        ],
    );
    drop(request);
    try_join(barrier, halves[3].barrier()).await?;
    try_join(first, try_join_all(members[1..].iter().map(|member| member.advance(true)))).await?;
    try_join_all(members.iter().map(Cluster::leave)).await.map(drop)
}

async fn a_diagnosis_follows_the_epoch(setup: Setup) -> Result<()> {
    let members = setup.0.local_cluster(2).await?;
    let old = members[0].epoch().world;
    let admit = async |member: &Cluster| {
        member.changed().await?;
        member.advance(true).await
    };
    let (third, _) =
        try_join(members[0].invite("thi\"rd").join_cluster(), try_join_all(members.iter().map(admit))).await?;
    let receive = members[1].epoch().world.recv(2, 7);
    assert_says(
        &old.diagnose().await?,
        &["Member `member-1` waits for member `thi\"rd`.", "Members of epoch 2:", "a newcomer"],
    );
    drop(receive);
    try_join_all(members.iter().chain([&third]).map(Cluster::leave)).await.map(drop)
}

async fn a_member_that_has_been_put_out_says_so(setup: Setup) -> Result<()> {
    let members = setup.0.local_cluster(3).await?;
    try_join_all(members.iter().map(|member| member.advance(true))).await?;
    members[0].evict("member-2");
    try_join_all(members[..2].iter().map(|member| member.advance(true))).await?;
    members[2].changed().await?;
    assert_says(&members[2].epoch().world.diagnose().await?, &["Member `member-2` is in no epoch at present: put out"]);
    // Were the others gone first, it could not learn that they have gone on, and would wait for `shutdown_timeout`.
    members[2].leave().await?;
    try_join_all(members[..2].iter().map(Cluster::leave)).await.map(drop)
}
