//! Survivors agree, shrink and go on.

use std::time::Instant;

use allhands::{Builder, Communicator, ErrorKind::PeerFailed, Rank, op};
use futures::StreamExt;

use crate::{
    MIB_OF_WORDS, assert_blames,
    hosts::{Network, enter_host, run},
    job::{Job, kill, mark, meet, rank, wait_for_mark},
    silence::{TIMEOUT, impatient},
    words,
};

/// Shrinks until a collective has worked on every survivor.
async fn recover(mut world: Communicator) -> allhands::Result<Communicator> {
    loop {
        world = world.shrink().await?;
        let count = world.allreduce([1], op::Sum).await;
        if world.agree(count.is_ok()).await? {
            assert_eq!(count?, [world.size()]);
            return Ok(world);
        }
    }
}

#[test]
fn survivors_agree_and_shrink_when_rank_0_dies_and_more_die_meanwhile() {
    Job::of(8).losing(&[0, 3, 6]).run(async |world| {
        meet("joined");
        if rank() == 0 {
            kill(0);
        }
        let start = Instant::now();
        assert_blames(&world.barrier().await.unwrap_err(), PeerFailed, 0);
        eprintln!("a crash was noticed after {:.2?}", start.elapsed());
        let agreement = world.agree(rank() != 5);
        if rank() == 3 {
            kill(3);
        }
        assert!(!agreement.await.unwrap());
        if rank() == 6 {
            let _shrinking = world.shrink();
            kill(6);
        }
        let survivors = recover(world.clone()).await.unwrap();
        assert_eq!(survivors.members(), [1, 2, 4, 5, 7]);
        let mut failed: Vec<_> = world.failures().take(3).collect().await;
        failed.sort_unstable();
        assert_eq!(failed, [0, 3, 6]);
    });
}

/// Drops every packet into or out of this rank's host.
fn isolate_host() {
    run("nft", "add table inet cut");
    for (hook, port) in [("input", "iifname"), ("output", "oifname")] {
        run("nft", &format!("add chain inet cut {hook} {{ type filter hook {hook} priority 0 ; }}"));
        run("nft", &format!("add rule inet cut {hook} {port} eth0 drop"));
    }
}

/// The ranks of the second host are cut off from those of the first, amid a collective.
fn partition(hosts: &'static [Rank], backends: &'static str, winners: &[Rank]) {
    let far_host = *hosts.iter().max().unwrap();
    impatient(hosts.len()).over(backends).with("FI_TCP_IFACE", "eth0").run_unjoined(async || {
        enter_host(Network { hosts, rate: None });
        let world = Builder::from_env().unwrap().rendezvous("10.0.0.1:7400").join().await.unwrap();
        world.barrier().await.unwrap();
        let mut must_cut = rank() == far_host;
        let (error, start) = loop {
            let gather = world.allgather(words(rank(), 0, MIB_OF_WORDS));
            if std::mem::take(&mut must_cut) {
                isolate_host();
            }
            let start = Instant::now();
            if let Err(error) = gather.await {
                break (error, start);
            }
        };
        eprintln!("a partition was noticed after {:.2?}, with a timeout of {TIMEOUT:?}", start.elapsed());
        assert_eq!(error.kind(), PeerFailed, "{error}");
        assert_ne!(hosts[error.ranks()[0]], hosts[rank()], "{error}");
        let recovered = recover(world.clone()).await;
        meet("decided");
        if rank() == far_host {
            run("nft", "delete table inet cut");
            mark("healed");
        }
        wait_for_mark("healed", far_host);
        if winners.contains(&rank()) {
            let survivors = recovered.unwrap();
            assert_eq!(survivors.members(), winners);
            survivors.barrier().await.unwrap();
        } else {
            assert_eq!(recovered.unwrap_err().kind(), PeerFailed);
            assert_eq!(world.shrink().await.unwrap_err().kind(), PeerFailed);
        }
        world.shutdown().await.unwrap();
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables, to partition network namespaces"]
fn under_a_partition_only_the_majority_goes_on_or_in_a_tie_the_side_of_the_lowest_rank() {
    partition(&[0, 1, 1, 0, 1, 1, 0], "shm,tcp", &[1, 2, 4, 5]);
    partition(&[0, 0, 2, 2], "tcp", &[0, 1]);
    #[cfg(feature = "ofi")]
    partition(&[0, 0, 2], "ofi", &[0, 1]);
}
