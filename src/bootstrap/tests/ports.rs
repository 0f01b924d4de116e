//! Ranks that are told which ports to take.

use std::{collections::BTreeSet, net::TcpListener};

use tempfile::TempDir;

use super::{queues::Queues, recorder::stop_all, *};
use crate::protocol::Unreachable;

/// Below those that the kernel picks, and those that are derived from a launcher's variables.
const FIRST: u16 = 17400;

/// An address on loopback that no other test has, so that all its ports are free.
struct Host(IpAddr);

impl Host {
    fn new() -> Self {
        Self([127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255)].into())
    }

    fn rank(&self, rank: Rank, size: usize, rendezvous: u16) -> Builder {
        let builder = Builder::new().rank(rank).size(size).secret(SECRET).interface(self.0.to_string());
        builder.rendezvous(format!("{}:{rendezvous}", self.0)).transports(["tcp"])
    }

    /// By the kernel's table, as offsets from `FIRST`. A port that the kernel has picked is far off.
    fn listening(&self) -> Vec<u16> {
        let IpAddr::V4(ip) = self.0 else { unreachable!("it is made of four bytes") };
        let prefix = format!("{:08X}:", u32::from_ne_bytes(ip.octets()));
        let port = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
            [_, local, _, "0A", ..] => u16::from_str_radix(local.strip_prefix(&prefix)?, 16).ok(),
            _ => None,
        };
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        Vec::from_iter(BTreeSet::from_iter(table.lines().filter_map(port).map(|port| port.wrapping_sub(FIRST))))
    }
}

#[tokio::test]
async fn ranks_of_a_host_take_the_first_free_ports_wherever_the_rendezvous_is() {
    for (rendezvous, expected) in [(100, [0, 2, 3, 4]), (0, [0, 2, 3, 4]), (3, [0, 2, 3, 4]), (5, [0, 2, 3, 5])] {
        let host = Host::new();
        let taken = TcpListener::bind((host.0, FIRST + 1)).unwrap();
        let start = |rank| launch(host.rank(rank, 4, FIRST + rendezvous).ports(FIRST..=FIRST + 5));
        let ranks = joined((0..4).map(start)).await;
        drop(taken);
        assert_eq!(host.listening(), expected);
        ranks[3].send_frame_to(&ranks[0]).await;
        stop_all(ranks).await;
    }
}

#[tokio::test]
async fn one_port_serves_the_rendezvous_and_links_and_is_free_again_at_once() {
    let (first, second) = (Host::new(), Host::new());
    for _ in 0..2 {
        let guest = || first.rank(1, 2, FIRST).interface(second.0.to_string()).port(FIRST);
        let ranks = joined([launch(first.rank(0, 2, FIRST).port(FIRST)), launch(guest())]).await;
        assert_eq!([first.listening(), second.listening()], [[0], [0]]);
        ranks[1].send_frame_to(&ranks[0]).await;
        assert_error(&failure(launch(guest())).await, ErrorKind::Refused, &["a job that has formed already"]);
        stop_all(ranks).await;
        until(|| first.listening().is_empty() && second.listening().is_empty()).await;
    }
}

#[tokio::test]
async fn rank_0_takes_links_on_another_interface_at_the_port_of_the_rendezvous() {
    let (front, back) = (Host::new(), Host::new());
    let start = |rank| launch(front.rank(rank, 2, FIRST).interface(back.0.to_string()).ports(FIRST..=FIRST + 1));
    let ranks = joined([0, 1].map(start)).await;
    assert_eq!((front.listening(), back.listening()), (vec![], vec![0, 1]));
    stop_all(ranks).await;
}

#[tokio::test]
async fn a_rendezvous_without_a_known_port_takes_one_of_those_given() {
    let (host, directory) = (Host::new(), TempDir::new().unwrap());
    let start = |rank| launch(host.rank(rank, 2, 1).rendezvous_dir(directory.path()).ports(FIRST..=FIRST + 1));
    let server = start(0);
    until(|| directory.path().join("allhands-rendezvous").exists()).await;
    assert_eq!(host.listening(), [0]);
    let ranks = joined([server, start(1)]).await;
    assert_eq!(host.listening(), [0, 1]);
    stop_all(ranks).await;
}

#[tokio::test]
async fn all_backends_of_a_rank_share_its_port() {
    let (host, backends) = (Host::new(), [Queues::named("left"), Queues::named("right")]);
    let start = |rank: Rank| {
        let mut names = ["left", "right", "tcp"];
        names.rotate_left((rank + rank / 3) % 3);
        let builder = backends.iter().cloned().fold(host.rank(rank, 6, FIRST), Builder::backend);
        launch(builder.transports(names).ports(FIRST..=FIRST + 5))
    };
    let ranks = joined((0..6).map(start)).await;
    assert_eq!(host.listening(), [0, 1, 2, 3, 4, 5]);
    // These pairs are not linked yet, so each gets its dialler's first choice.
    for (dialler, backend) in ["left", "right", "tcp"].into_iter().enumerate() {
        let (near, far) = (&ranks[dialler], &ranks[dialler + 3]);
        near.dial(far.rank);
        assert_eq!([near.link_to(far.rank).await, far.link_to(dialler).await], [backend; 2]);
        near.send_frame_to(far).await;
    }
    stop_all(ranks).await;
}

#[tokio::test]
async fn a_port_that_is_taken_is_named_though_shared_memory_would_do() {
    let host = Host::new();
    let _taken = [0, 1].map(|offset| TcpListener::bind((host.0, FIRST + offset)).unwrap());
    let builder = |rank| host.rank(rank, 2, FIRST + 2).transports(["shm", "tcp"]);
    let error = failure(launch(builder(0).ports(FIRST..=FIRST + 1))).await;
    assert_error(&error, ErrorKind::Config, &["rank 0", "ports 17400-17401 are all in use", "ALLHANDS_PORT"]);

    let server = launch(builder(0).port(FIRST + 2));
    let error = failure(launch(builder(1).port(FIRST + 2))).await;
    assert_error(&error, ErrorKind::Config, &["rank 1", &host.0.to_string(), "port 17402 is in use", "a range"]);
    stop_all(joined([server, launch(builder(1).port(0))]).await).await;
}

#[tokio::test]
async fn a_failed_dial_names_the_address_and_the_port() {
    let host = Host::new();
    let ranks = joined((0..6).map(|rank| launch(host.rank(rank, 6, FIRST).port(FIRST + rank as u16)))).await;
    ranks[3].stop().await;
    until(|| !host.listening().contains(&3)).await;
    let (Unreachable::Gone(why) | Unreachable::Silent(why)) = ranks[0].failure_to_dial(3).await else {
        panic!("the rank is not blamed")
    };
    assert!(why.contains(&format!("tcp at {}:17403", host.0)), "{why}");
    stop_all(ranks).await;
}
