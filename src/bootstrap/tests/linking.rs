//! In a job of six, the overlay links every pair but those three ranks apart. The tests dial those.

use std::{cell::Cell, rc::Rc};

use tokio::{io::AsyncReadExt, net::TcpListener, time::Instant};

use super::{recorder::stop_all, *};
use crate::{
    bootstrap::links::Verdict,
    protocol::{Denial, Unreachable},
    wire::Wire,
};

pub fn redirect(job: &mut Job, rank: Rank, backend: &str, address: &str) {
    let endpoint = job.table[rank].endpoints.iter_mut().find(|endpoint| endpoint.backend == backend);
    endpoint.unwrap().address = address.into();
}

/// A job over TCP whose rank 0 sees it as `alter` leaves it.
async fn altered_job(site: &Site, alter: impl FnOnce(&mut Job) + 'static) -> Vec<Arc<Recorder>> {
    let builder = |rank| site.builder(rank).transports(["tcp"]).peer_timeout(BRIEF);
    joined([launch_altered(builder(0), alter)].into_iter().chain((1..6).map(|rank| launch(builder(rank))))).await
}

#[track_caller]
fn assert_unproven(failure: Unreachable, words: &str) {
    let (Unreachable::Lost(why) | Unreachable::Silent(why)) = failure else { panic!("it is taken for proof") };
    assert!(why.contains(words), "{why}");
}

#[tokio::test]
async fn dials_that_cross_give_one_link_the_same_at_both_ends() {
    for round in 0..60 {
        let site = Site::new(6);
        // The two ends of each pair prefer different backends, so their dials cross on different sockets too.
        let order = |rank| if (rank < 3) == (round % 2 == 0) { ["shm", "tcp"] } else { ["tcp", "shm"] };
        let ranks = joined((0..6).map(|rank| launch(site.builder(rank).transports(order(rank))))).await;
        for rank in [0, 3, 4, 1, 2, 5, 5, 2] {
            ranks[rank].dial((rank + 3) % 6);
        }
        for near in &ranks {
            for far in ranks.iter().filter(|far| far.rank != near.rank) {
                assert_eq!(near.link_to(far.rank).await, far.link_to(near.rank).await);
                near.send_frame_to(far).await;
            }
            assert!(near.record().unreachable.is_empty());
        }
        stop_all(ranks).await;
    }
}

#[tokio::test]
async fn a_link_takes_the_diallers_preference_and_the_lower_limit() {
    let site = Site::new(6);
    let ranks = joined((0..6).map(|rank| match rank {
        3 => launch(site.builder(3).transports(["tcp", "shm"]).max_msg_size(500)),
        4 => launch(site.builder(4).transports(["tcp"])),
        _ => launch(site.builder(rank).max_msg_size(1000)),
    }))
    .await;
    for (dialler, acceptor, backend, limit) in [(3, 0, "tcp", 500), (1, 4, "tcp", 1000), (2, 5, "shm", 1000)] {
        ranks[dialler].dial(acceptor);
        for (near, far) in [(dialler, acceptor), (acceptor, dialler)] {
            assert_eq!(ranks[near].link_to(far).await, backend);
            assert_eq!(ranks[near].record().links[&far].terms.max_msg_size, limit);
        }
    }
    stop_all(ranks).await;
}

#[tokio::test(flavor = "local")]
async fn pairs_that_share_no_memory_fall_back_to_tcp() {
    let site = Site::new(4);
    // As if even and odd ranks were in two network namespaces.
    let start = |rank: Rank| {
        let others = (0..4).filter(move |other| other % 2 != rank % 2);
        launch_altered(site.builder(rank), |job| {
            let nobody = format!("\0allhands-nobody-{:032x}", u128::from_le_bytes(job.id));
            others.for_each(|other| redirect(job, other, "shm", &nobody));
        })
    };
    let ranks = joined((0..4).map(start)).await;
    for (far, backend) in [(1, "tcp"), (2, "shm"), (3, "tcp")] {
        assert_eq!(ranks[0].link_to(far).await, backend);
        ranks[0].send_frame_to(&ranks[far]).await;
    }
    stop_all(ranks).await;
}

#[tokio::test]
async fn a_dialler_learns_why_it_is_turned_away() {
    let ranks = local(Builder::new(), 6).await;
    ranks[3].record().denial = Some(Denial::Leaving);
    assert!(matches!(ranks[0].failure_to_dial(3).await, Unreachable::Left));
    ranks[1].record().denial = Some(Denial::Departed);
    assert!(matches!(ranks[4].failure_to_dial(1).await, Unreachable::Dismissed));

    ranks[2].record().denial = Some(Denial::Expelled);
    assert_unproven(ranks[5].failure_to_dial(2).await, "has been cut off");
    for no_peer in [0, 6] {
        assert!(matches!(ranks[0].failure_to_dial(no_peer).await, Unreachable::Local(_)));
    }
    stop_all(ranks).await;
}

#[tokio::test]
async fn a_rank_that_has_stopped_is_gone_after_a_wait_for_its_notice() {
    // Not TCP, whose port another test's job could take once it is free.
    let ranks = local(Builder::new().transports(["shm"]), 6).await;
    ranks[3].stop().await;
    let began = Instant::now();
    assert!(matches!(ranks[0].failure_to_dial(3).await, Unreachable::Gone(why) if why.contains("refused")));
    assert!(began.elapsed() >= Duration::from_millis(250));
    stop_all(ranks).await;
}

#[tokio::test(flavor = "local")]
async fn a_dial_to_a_silent_rank_ends_with_the_peer_timeout_or_with_the_connector() {
    let silent = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let ranks = altered_job(&Site::new(6), move |job| redirect(job, 3, "tcp", &address)).await;
    assert!(matches!(ranks[0].failure_to_dial(3).await, Unreachable::Silent(why) if why.contains("in time")));
    let (failure, ()) = tokio::join!(biased; ranks[0].failure_to_dial(3), ranks[0].stop());
    assert!(matches!(failure, Unreachable::Local(_)));
    stop_all(ranks).await;
}

#[tokio::test(flavor = "local")]
async fn another_rank_at_the_address_gets_no_link() {
    let ranks = altered_job(&Site::new(6), |job| job.table[3] = job.table[2].clone()).await;
    assert_unproven(ranks[0].failure_to_dial(3).await, "rank 2 answers in place of rank 3");
    stop_all(ranks).await;
}

#[tokio::test(flavor = "local")]
async fn an_earlier_run_is_not_admitted_and_a_dial_given_up_is_abandoned() {
    let (site, seen) = (Site::new(6), Rc::new(Cell::new(None)));
    let note = seen.clone();
    let ranks = altered_job(&site, move |job| note.set(Some((job.id, tcp_address(job, 3))))).await;
    let (id, address) = seen.get().unwrap();
    let verdict_for = async |job: JobId| {
        let mut stream = TcpStream::connect(address).await.unwrap();
        site.identity(0, job).dial(&mut stream).await.unwrap();
        stream.read_u8().await.ok().map(|byte| Verdict::from_bytes(&[byte]).unwrap())
    };
    assert_eq!(within(verdict_for([7; 16])).await, None);
    assert_eq!(within(verdict_for(id)).await, Some(Verdict::Welcome));
    until(|| ranks[3].record().abandoned == [0]).await;
    ranks[0].dial(3);
    ranks[3].link_to(0).await;
    assert_eq!(within(verdict_for(id)).await, Some(Verdict::Resuming));
    stop_all(ranks).await;
}
