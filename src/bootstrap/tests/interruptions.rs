//! Ranks that fall silent, or stand still, while the job forms. `tests/clusters` does the same to hosts and processes.

use std::thread;

use tokio::{select, sync::Notify, time::Instant};

use super::{recorder::stop_all, *};
use crate::{
    bootstrap::{clock::Stopwatch, rendezvous::Joiner},
    wire::AddressRecord,
};

fn impatient(site: &Site, rank: Rank) -> Builder {
    site.builder(rank).peer_timeout(Duration::from_millis(500)).join_timeout(BRIEF * 5)
}

/// Claims a rank. While `meanwhile` runs its connection stays open and answers nothing, as when its host vanishes.
async fn with_a_vanished<T>(builder: Builder, meanwhile: impl Future<Output = T>) -> T {
    let ((settings, rendezvous), claimed) = (builder.for_launched_rank().unwrap(), Notify::new());
    let open = |_| {
        // The claim goes out in the same poll.
        claimed.notify_one();
        Ok((AddressRecord { peer_timeout: settings.peer_timeout, ..AddressRecord::default() }, Vec::new()))
    };
    let joiner = Joiner { settings: &settings, stopwatch: &Stopwatch::start(), open: &open };
    let mut meeting = Box::pin(rendezvous.meet(&joiner));
    select! {
        _ = within(&mut meeting) => panic!("it did not wait for the others"),
        () = claimed.notified() => meanwhile.await,
    }
}

#[tokio::test]
async fn a_rank_that_vanished_is_replaced_whether_it_is_back_before_the_last_rank_or_after() {
    let run = async |order: [Rank; 2]| {
        let site = Site::new(3);
        let server = launch(impatient(&site, 0));
        let rest = async {
            let first = launch(impatient(&site, order[0]));
            sleep(Duration::from_millis(100)).await;
            joined([first, launch(impatient(&site, order[1])), server]).await
        };
        stop_all(with_a_vanished(impatient(&site, 1), rest).await).await;
    };
    tokio::join!(run([1, 2]), run([2, 1]));
}

#[tokio::test]
async fn a_rank_that_vanished_for_good_is_named_as_missing_and_its_deadline_ends_no_wait() {
    const TIMEOUT: Duration = Duration::from_millis(1500);
    let (site, began) = (Site::new(3), Instant::now());
    let server = launch(impatient(&site, 0).join_timeout(TIMEOUT));
    site.call().await;
    let error = with_a_vanished(impatient(&site, 1).join_timeout(TIMEOUT / 3), failure(server)).await;
    assert_error(&error, ErrorKind::Timeout, &["did not join"]);
    assert_eq!(error.ranks(), [1, 2]);
    assert!(began.elapsed() >= TIMEOUT);
}

#[tokio::test(flavor = "local")]
async fn standing_still_between_the_rendezvous_and_the_links_uses_up_no_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(1);
    let site = Site::new(2);
    let builder = |rank| site.builder(rank).join_timeout(TIMEOUT);
    // Both ranks run on this thread.
    let ranks = [launch_altered(builder(0), |_| thread::sleep(TIMEOUT)), launch_altered(builder(1), |_| {})];
    stop_all(joined(ranks).await).await;
}
