//! Meeting without an address that all know beforehand, and choosing where links go.

use std::{
    fs,
    net::TcpListener,
    os::{fd::AsRawFd, unix::net::UnixStream},
};

use tempfile::TempDir;
use tokio::join;

use super::{recorder::stop_all, *};

fn one_of(size: usize, rank: Rank) -> Builder {
    Builder::new().rank(rank).size(size).secret(SECRET).interface("lo")
}

fn bound() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

#[tokio::test]
async fn ranks_meet_through_a_directory_whatever_an_earlier_run_left_there() {
    let (_silent, taken) = bound();
    let free = Site::new(0);
    for left in [None, Some("\0garbage".into()), Some(free.address.to_string()), Some(taken.to_string())] {
        let directory = TempDir::new().unwrap();
        left.inspect(|left| fs::write(directory.path().join("allhands-rendezvous"), left).unwrap());
        let start = |rank| launch(one_of(3, rank).rendezvous_dir(directory.path()));
        let early = [start(2), start(1)];
        sleep(Duration::from_millis(100)).await;
        let ranks = joined(early.into_iter().chain([start(0)])).await;
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
        stop_all(ranks).await;
    }
}

#[tokio::test]
async fn a_directory_that_is_missing_is_named_by_every_rank() {
    let parent = TempDir::new().unwrap();
    let start = |rank| launch(one_of(2, rank).rendezvous_dir(parent.path().join("absent")).join_timeout(BRIEF));
    assert_error(&failure(start(0)).await, ErrorKind::Config, &["absent", "ALLHANDS_RENDEZVOUS_DIR"]);
    assert_error(&failure(start(1)).await, ErrorKind::Timeout, &["absent", "rank 0", "No such file"]);
}

#[tokio::test]
async fn rank_0_hosts_on_the_callers_listener_and_closes_it() {
    let directory = TempDir::new().unwrap();
    for is_published in [false, true] {
        let (listener, address) = bound();
        let (server, client) = (one_of(2, 0).listener(listener), one_of(2, 1));
        let builders = match is_published {
            true => [server, client].map(|builder| builder.rendezvous_dir(directory.path())),
            false => [server, client.rendezvous(address.to_string())],
        };
        let ranks = joined(builders.map(launch)).await;
        until(|| std::net::TcpStream::connect(address).is_err()).await;
        stop_all(ranks).await;
    }
    assert_error(&failure(launch(one_of(2, 1).listener(bound().0))).await, ErrorKind::Config, &["only rank 0"]);
}

#[tokio::test]
async fn an_address_record_has_the_interface_or_the_advertised_address() {
    let site = Site::new(3);
    let ((_, job), ..) = join!(
        meet(site.builder(0).interface(" LO\n")),
        meet(site.builder(1).interface("127.0.0.2")),
        meet(site.builder(2).interface("127.0.0.2").advertise([127, 0, 0, 3])),
    );
    assert_eq!([0, 1, 2].map(|rank| tcp_address(&job, rank).ip().to_string()), ["127.0.0.1", "127.0.0.2", "127.0.0.3"]);
}

#[tokio::test]
async fn a_secret_in_a_file_is_the_same_secret_with_any_line_ending() {
    let (site, directory) = (Site::new(3), TempDir::new().unwrap());
    let from_file = |rank: Rank, ending: &str| {
        let path = directory.path().join(rank.to_string());
        fs::write(&path, format!("{SECRET}{ending}")).unwrap();
        launch(site.builder(rank).secret_file(path))
    };
    stop_all(joined([site.launch(0), from_file(1, "\n"), from_file(2, " \r\n")]).await).await;
}

#[tokio::test]
async fn a_stale_pmi_descriptor_is_refused_and_left_as_it_was() {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let file = tempfile::tempfile().unwrap();
    for descriptor in [theirs.as_raw_fd(), file.as_raw_fd(), i32::MAX] {
        let variables = [("PMI_RANK", 1), ("PMI_SIZE", 2), ("PMI_FD", descriptor)];
        let lookup = |wanted: &str| Some(variables.iter().find(|(name, _)| *name == wanted)?.1.to_string().into());
        let error = failure(launch(Builder::from_variables(lookup).unwrap().secret(SECRET))).await;
        assert_error(&error, ErrorKind::Config, &[&format!("PMI_FD={descriptor}"), "ALLHANDS_RENDEZVOUS"]);
    }
    ours.set_nonblocking(true).unwrap();
    assert_eq!(std::io::Read::read(&mut ours, &mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    assert_eq!(file.metadata().unwrap().len(), 0);
}
