use std::{
    net::Ipv6Addr,
    sync::{Mutex, mpsc},
    thread,
};

use futures::future::{Either, select};
use tokio::{io::AsyncReadExt, join, time::Instant};

use super::{recorder::stop_all, *};
use crate::{
    bootstrap::{
        clock::Stopwatch,
        rendezvous::{Joiner, NO_JOB},
    },
    progress::EngineConfig,
    protocol::neighbours,
    transport::handshake::Abilities,
    wire::{self, Compression, Wire},
    wire::{AddressRecord, Endpoint},
};

#[test]
fn a_local_job_forms_without_tokio_and_has_only_its_overlay() {
    let (sender, outcome) = mpsc::channel();
    let builder = Builder::new().rank(99).size(0).rendezvous("ignored").eager_limit(7).arena_size(0);
    thread::spawn(move || sender.send(futures::executor::block_on(builder.form_local(6, Recorder::start))));
    let ranks = outcome.recv_timeout(DEADLINE).unwrap().unwrap();
    assert_eq!(ranks[0].linked(), [1, 2, 4, 5]);
    for (rank, recorder) in ranks.iter().enumerate() {
        assert_eq!((recorder.rank, recorder.size, recorder.eager_limit, recorder.has_arena), (rank, 6, Some(7), false));
        assert_eq!((recorder.linked(), recorder.record().closes), (neighbours(rank, 6).collect(), 0));
        recorder.record().dials = None;
    }
    assert_eq!(Vec::from_iter(neighbours(1, 12)), [0, 2, 3, 5, 9, 11]);
}

#[tokio::test]
async fn a_job_of_one_needs_nothing_else() {
    stop_all(joined([launch(Builder::new().size(1))]).await).await;
    stop_all(local(Builder::new(), 1).await).await;
}

#[tokio::test]
async fn the_largest_settings_cause_no_panic() {
    let builder = Builder::new().join_timeout(Duration::MAX).peer_timeout(Duration::MAX).arena_size(usize::MAX);
    let ranks = local(builder.socket_buffer(usize::MAX).max_msg_size(usize::MAX), 6).await;
    ranks[0].dial(3);
    ranks[0].link_to(3).await;
    stop_all(ranks).await;
    for size in [0, usize::MAX] {
        let error = within(Builder::new().form_local(size, Recorder::start)).await.err().unwrap();
        assert_error(&error, ErrorKind::Config, &["size"]);
    }
}

#[tokio::test]
async fn rank_0_may_start_last_and_the_secret_may_be_waived() {
    let site = Site::new(3);
    let address = format!("localhost:{}", site.address.port());
    let start = |rank| launch(site.builder(rank).rendezvous(&address).secret("").no_secret(true));
    let early = [start(2), start(1)];
    sleep(Duration::from_millis(100)).await;
    stop_all(joined(early.into_iter().chain([start(0)])).await).await;
}

#[tokio::test]
async fn a_job_on_loopback_listens_on_loopback_alone() {
    let site = Site::new(2);
    let ((_, server), (_, client)) = join!(meet(site.builder(0)), meet(site.builder(1)));
    assert_eq!((server.id, &server.table), (client.id, &client.table));
    assert!((0..2).all(|rank| tcp_address(&server, rank).ip() == Ipv4Addr::LOCALHOST));
}

#[tokio::test]
#[ignore = "needs IPv6 on loopback, which containers often lack"]
async fn a_job_forms_over_ipv6() {
    let site = Site::at(Ipv6Addr::LOCALHOST.into(), 2);
    stop_all(joined([0, 1].map(|rank| launch(site.builder(rank).transports(["tcp"])))).await).await;
}

#[tokio::test]
async fn a_rank_that_never_starts_is_named_on_all_that_came_at_the_earliest_deadline() {
    let site = Site::new(6);
    let patient = [0, 1].map(|rank| launch(site.builder(rank).join_timeout(Duration::MAX)));
    for rank in patient.into_iter().chain([launch(site.builder(3).join_timeout(BRIEF))]) {
        let error = failure(rank).await;
        assert_error(&error, ErrorKind::Timeout, &["ranks 2, 4-5"]);
        assert_eq!(error.ranks(), [2, 4, 5]);
    }
}

#[tokio::test]
async fn a_rank_0_that_never_starts_is_named() {
    let site = Site::new(2);
    let error = failure(launch(site.builder(1).join_timeout(Duration::from_millis(100)))).await;
    assert_error(&error, ErrorKind::Timeout, &["rank 0", &site.address.to_string(), "100ms"]);
    assert_eq!(error.ranks(), [0]);
}

#[tokio::test]
async fn another_size_secret_or_wire_version_is_refused_and_the_job_still_forms() {
    let site = Site::new(2);
    let server = site.launch(0);
    assert_error(&failure(launch(site.builder(2).size(3))).await, ErrorKind::Refused, &["size 3", "size 2"]);
    assert_error(&failure(launch(site.builder(1).secret("guess"))).await, ErrorKind::Refused, &["different secrets"]);
    let newer = Identity { abilities: Abilities { versions: 900..=901, features: 0 }, ..site.identity(1, NO_JOB) };
    let refusal = within(newer.dial(&mut site.call().await)).await.unwrap_err();
    assert!(refusal.to_string().contains(&format!("900 and {}", wire::VERSION)));
    stop_all(joined([server, site.launch(1)]).await).await;
}

#[tokio::test]
async fn a_timeout_tells_of_the_rank_that_was_refused() {
    let site = Site::new(2);
    let _refused = launch(site.builder(1).secret("guess"));
    let error = failure(launch(site.builder(0).join_timeout(BRIEF))).await;
    assert_error(&error, ErrorKind::Timeout, &["rank 1", "different secrets"]);
}

#[tokio::test]
async fn the_second_claim_to_a_rank_is_refused() {
    let site = Site::new(3);
    let server = site.launch(0);
    let (Either::Left((refused, accepted)) | Either::Right((refused, accepted))) =
        within(select(site.launch(1), site.launch(1))).await;
    assert_error(&refused.unwrap().err().unwrap(), ErrorKind::Refused, &["two processes claim rank 1"]);
    assert_error(&failure(site.launch(0)).await, ErrorKind::Config, &["in use", "rank 0"]);
    stop_all(joined([server, accepted, site.launch(2)]).await).await;
}

#[tokio::test]
async fn a_claimant_that_hung_up_is_replaced() {
    let site = Site::new(3);
    let server = site.launch(0);
    let mut stream = site.call().await;
    let identity = site.identity(1, NO_JOB);
    within(identity.dial(&mut stream)).await.unwrap();
    let claim =
        [AddressRecord::default().to_bytes(), u64::MAX.to_bytes(), String::new().to_bytes()].concat().to_bytes();
    within(tokio::io::AsyncWriteExt::write_all(&mut stream, &claim)).await.unwrap();
    drop(stream);
    stop_all(joined([server, site.launch(1), site.launch(2)]).await).await;
}

#[tokio::test]
async fn ranks_with_no_backend_in_common_are_named_on_every_rank() {
    let site = Site::new(3);
    let only = |rank, backend| launch(site.builder(rank).transports([backend]));
    for rank in [site.launch(0), only(1, "shm"), only(2, "tcp")] {
        assert_error(&failure(rank).await, ErrorKind::Config, &["rank 1 has the backends `shm`", "rank 2 has `tcp`"]);
    }
}

/// Takes all ranks through the rendezvous at once, each with an address of `padding` bytes.
async fn assert_all_get_one_table(size: usize, padding: usize, adjust: fn(Builder) -> Builder) {
    let site = Site::new(size);
    let record = |rank: Rank| {
        let address = (rank..rank + padding).map(|byte| byte as u8).collect();
        AddressRecord { endpoints: vec![Endpoint { backend: "tcp".into(), address }], ..AddressRecord::default() }
    };
    let table: Vec<_> = (0..size).map(record).collect();
    let meet = async |rank| {
        let (settings, rendezvous) = adjust(site.builder(rank)).for_launched_rank().unwrap();
        let open = |_| Ok((record(rank), Vec::new()));
        let job = rendezvous.meet(&Joiner { settings: &settings, stopwatch: &Stopwatch::start(), open: &open }).await;
        assert!(job.unwrap().table == table);
    };
    within(join_all((0..size).map(meet))).await;
}

#[tokio::test]
async fn a_table_over_200_kib_passes_through_minimum_socket_buffers() {
    assert_all_get_one_table(4, 52 << 10, |builder| builder.socket_buffer(1).compression(Compression::Off)).await;
}

#[tokio::test]
async fn a_large_table_reaches_ranks_that_decompress_and_ranks_that_do_not() {
    let odd_ranks_off = |builder: Builder| match builder.rank.unwrap() % 2 {
        0 => builder,
        _ => builder.compression(Compression::Off),
    };
    assert_all_get_one_table(4, 52 << 10, odd_ranks_off).await;
}

#[tokio::test]
#[ignore = "needs more than the usual 1,024 descriptors"]
async fn four_hundred_ranks_all_join() {
    assert_all_get_one_table(400, 16, |builder| builder).await;
    stop_all(local(Builder::new().transports(["tcp"]).arena_size(0), 400).await).await;
}

#[tokio::test]
async fn a_neighbour_that_dies_or_stalls_after_the_rendezvous_is_named() {
    for (stalls, kind) in [(false, ErrorKind::PeerFailed), (true, ErrorKind::Timeout)] {
        let site = Site::new(2);
        let server = launch(site.builder(0).join_timeout(if stalls { BRIEF } else { DEADLINE }));
        let _listeners = Some(meet(site.builder(1)).await).filter(|_| stalls);
        let error = failure(server).await;
        assert_error(&error, kind, &["cannot link to rank 1"]);
        assert_eq!(error.ranks(), [1]);
    }
}

async fn assert_closed_once(started: &Mutex<Vec<Arc<Recorder>>>) {
    let started = std::mem::take(&mut *started.lock().unwrap());
    for recorder in started {
        until(|| Arc::strong_count(&recorder) == 1).await;
        assert_eq!(recorder.record().closes, 1);
    }
}

#[tokio::test]
async fn a_local_job_fails_with_its_root_cause_and_closes_the_other_ranks() {
    static STARTED: Mutex<Vec<Arc<Recorder>>> = Mutex::new(Vec::new());
    fn start(config: EngineConfig) -> Result<Arc<Recorder>> {
        if config.rank == 3 {
            let began = Instant::now();
            while STARTED.lock().unwrap().len() < 5 && began.elapsed() < DEADLINE {
                thread::sleep(Duration::from_millis(1));
            }
            return Err(Error::new(ErrorKind::Io, "the root cause"));
        }
        Recorder::start(config).inspect(|recorder| STARTED.lock().unwrap().push(recorder.clone()))
    }
    let error = within(Builder::new().join_timeout(Duration::MAX).form_local(6, start)).await.err().unwrap();
    assert_error(&error, ErrorKind::Io, &["the root cause"]);
    assert_closed_once(&STARTED).await;
}

#[tokio::test]
async fn giving_up_at_the_rendezvous_stops_the_connector() {
    let site = Site::new(2);
    let server = launch(site.builder(0).join_timeout(Duration::MAX));
    let mut stream = site.call().await;
    server.abort();
    assert!(within(stream.read_u8()).await.is_err());
    until(|| std::net::TcpStream::connect(site.address).is_err()).await;
}

#[tokio::test]
async fn giving_up_while_linking_closes_the_executor() {
    static STARTED: Mutex<Vec<Arc<Recorder>>> = Mutex::new(Vec::new());
    let start = |config| Recorder::start(config).inspect(|recorder| STARTED.lock().unwrap().push(recorder.clone()));
    let site = Site::new(2);
    let server = tokio::spawn(site.builder(0).join_timeout(Duration::MAX).form(start));
    let _stalled = meet(site.builder(1)).await;
    until(|| !STARTED.lock().unwrap().is_empty()).await;
    server.abort();
    assert_closed_once(&STARTED).await;
}
