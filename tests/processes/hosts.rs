//! Jobs that span hosts. Each host is a network namespace that its ranks make, and that ends with the job.

use std::{fs, mem, os::fd::AsFd};

use allhands::{Builder, Communicator, Rank};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, gettid, move_into_link_name_space, unshare_unsafe};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    DEADLINE, MIB, Process, command,
    job::{Job, kill, meet, publish, published, rank, wait_to_be_killed},
    reference::{Case, Verb, strided::check_strided},
    within, words,
};

#[derive(Clone, Copy)]
pub struct Network {
    /// The host of each rank, named by its first rank.
    pub hosts: &'static [Rank],
    /// How fast each host sends, as `tc` writes it.
    pub rate: Option<&'static str>,
}

/// They are uneven, and interleaved.
const HOSTS: [Rank; 7] = [0, 1, 0, 3, 0, 1, 0];
const UNEVEN: Network = Network { hosts: &HOSTS, rate: None };

pub fn run(program: &str, arguments: &str) {
    Process::start(command(program).args(arguments.split(' '))).finish(DEADLINE).with_status(0);
}

fn ip(arguments: &str) {
    run("ip", arguments);
}

/// Moves this thread to its host. Host 0 is also the switch, with a cable to each other.
pub fn enter_host(Network { hosts, rate }: Network) {
    let host = hosts[rank()];
    if rank() == host {
        // SAFETY: a network namespace of its own changes nothing about the thread's memory or descriptors.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("making a network namespace needs root");
        publish("thread", gettid().as_raw_pid());
    } else {
        let namespace = fs::File::open(format!("/proc/{}/ns/net", published("thread", host))).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }
    if rank() == 0 {
        ip("link add eth0 type bridge");
        for other in (1..hosts.len()).filter(|&rank| hosts[rank] == rank) {
            ip(&format!("link add to{other} type veth peer name eth0 netns {}", published("thread", other)));
            ip(&format!("link set to{other} master eth0 up"));
        }
    }
    // A host outlives its processes, as its kernel answers for them. Host 0 also has the switch.
    for &host in hosts {
        mem::forget(fs::File::open(format!("/proc/{}/ns/net", published("thread", host))).unwrap());
    }
    meet("cabled");
    if rank() == host {
        ip(&format!("address add 10.0.0.{}/24 dev eth0", host + 1));
        ip("link set eth0 up");
        ip("link set lo up");
        rate.inspect(|rate| run("tc", &format!("qdisc add dev eth0 root tbf rate {rate} burst 128kb latency 50ms")));
    }
    meet("addressed");
    // The kernel takes up to a second to note a carrier, and libfabric passes over an interface until then.
    let state = || command("ip").args(["link", "show", "eth0"]).output().unwrap().stdout;
    assert!(within(DEADLINE, || String::from_utf8_lossy(&state()).contains("state UP")));
}

pub fn on_hosts(network: Network, body: impl AsyncFn(&Communicator)) {
    on_hosts_with(Job::of(network.hosts.len()), network, body);
}

pub fn on_hosts_with(job: Job, network: Network, body: impl AsyncFn(&Communicator)) {
    let hosts = network.hosts;
    job.over("shm,tcp").run_unjoined(async || {
        enter_host(network);
        let world = Builder::from_env().unwrap().rendezvous("10.0.0.1:7400").join().await.unwrap();
        body(&world).await;
        for link in world.links() {
            assert_eq!(link.backend, if hosts[link.peer] == hosts[rank()] { "shm" } else { "tcp" }, "{link:?}");
        }
        world.shutdown().await.unwrap();
    });
}

/// What the kernel has counted into this host, headers included.
pub fn bytes_into_host() -> usize {
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let row = table.lines().find_map(|line| line.trim().strip_prefix("eth0:")).unwrap();
    row.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn data_crosses_the_network_once_a_host() {
    const BYTES: usize = 6 * MIB;
    const ROOT: Rank = 5;
    on_hosts(UNEVEN, async |world| {
        let host = world.split_by_host().await.unwrap();
        assert_eq!(host.members(), Vec::from_iter((0..HOSTS.len()).filter(|&other| HOSTS[other] == HOSTS[rank()])));
        let unless_root_is_here = if HOSTS[ROOT] == HOSTS[rank()] { 0 } else { BYTES };
        for (verb, due) in [
            (Verb::Broadcast, unless_root_is_here),
            (Verb::BroadcastInPlace, unless_root_is_here),
            (Verb::AllgatherInPlace, (world.size() - host.size()) * BYTES),
            // Two other hosts' operands for a third of it, and then the other two thirds of the result.
            (Verb::Allreduce, 4 * BYTES / 3),
            // Two other hosts' operands for the shares of this one's ranks.
            (Verb::ReduceScatter, 2 * (BYTES / 4 / world.size() * 4) * host.size()),
        ] {
            let before = bytes_into_host();
            meet(&format!("before {verb:?}"));
            Case { verb, root: ROOT, len: BYTES / 4, ordered: false, shared: false }.check(world).await.unwrap();
            meet(&format!("after {verb:?}"));
            let crossed = bytes_into_host() - before;
            if host.rank() == 0 {
                eprintln!("{verb:?}: {crossed} bytes into a host of {} ranks, for {due} of payload", host.size());
            }
            // Headers and acknowledgements are a few per cent. A second copy would add `BYTES` or more.
            assert!((due..due + BYTES / 2).contains(&crossed), "{verb:?}: {crossed} bytes for {due}");
        }
    });
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn every_collective_equals_a_serial_reference_across_uneven_hosts() {
    on_hosts(UNEVEN, async |world| super::collectives::check_every_verb(world, &[0, 8, 1009, 200_003]).await);
    on_hosts(UNEVEN, async |world| {
        for (style, verb) in Verb::ALL.into_iter().enumerate() {
            check_strided(world, verb, 200_003, style).await.unwrap();
        }
    });
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn a_broadcast_stream_enters_each_host_once_and_outlives_the_rank_that_passes_it_on() {
    /// More than a relay's window, so that some is written only after the crash.
    const HALF: usize = 40 * MIB;
    /// The leader of the first host after the root's.
    const RELAY: Rank = 5;
    on_hosts_with(Job::of(HOSTS.len()).losing(&[RELAY]), UNEVEN, async |world| {
        let (words, before) = (words(0, 0, 2 * HALF / size_of::<u64>()), bytes_into_host());
        let (head, tail) = bytemuck::cast_slice::<_, u8>(&words).split_at(HALF);
        meet("counted");
        if rank() == 0 {
            let mut writer = world.broadcast_writer();
            writer.write_all(head).await.unwrap();
            meet("halfway");
            let sent: u64 = world.links().iter().filter(|link| HOSTS[link.peer] != 0).map(|link| link.sent).sum();
            assert!(sent < (HALF + MIB) as u64, "{sent}");
            kill(RELAY);
            writer.write_all(tail).await.unwrap();
            return writer.shutdown().await.unwrap();
        }
        let (mut reader, mut found) = (world.broadcast_reader(0), vec![0; HALF]);
        reader.read_exact(&mut found).await.unwrap();
        let due = if HOSTS[rank()] == 0 { 0 } else { HALF };
        assert!(found == head && (due..due + HALF / 4).contains(&(bytes_into_host() - before)));
        meet("halfway");
        if rank() == RELAY {
            wait_to_be_killed();
        }
        found.clear();
        reader.read_to_end(&mut found).await.unwrap();
        assert!(found == tail);
    });
}
