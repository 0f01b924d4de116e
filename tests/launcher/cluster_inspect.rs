//! `inspect` of clusters, whose members are those of the benchmark.

use std::net::{Ipv4Addr, SocketAddr};

use rustix::thread::{UnshareFlags, unshare_unsafe};
use socket2::{Domain, Socket, Type};

use crate::*;

/// Ports on loopback, the first of which is the seed.
struct Cluster {
    ports: Vec<Socket>,
    min_size: usize,
    secret: String,
}

impl Cluster {
    fn new(min_size: usize) -> Self {
        let reserve = |_| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
            socket.set_reuse_address(true).unwrap();
            socket
        };
        Self { ports: (0..min_size).map(reserve).collect(), min_size, secret: allhands::new_secret().unwrap() }
    }

    fn address(&self, member: usize) -> SocketAddr {
        self.ports[member].local_addr().unwrap().as_socket().unwrap()
    }

    /// It steps without a pause.
    fn start(&self, member: usize, settings: &str) -> Job {
        let (Self { min_size, secret, .. }, seed, port) = (self, self.address(0), self.address(member).port());
        let place = format!("ALLHANDS_NAME=m{member} ALLHANDS_SEEDS={seed} ALLHANDS_PORT={port}");
        let rest = format!("ALLHANDS_MIN_SIZE={min_size} ALLHANDS_SECRET={secret} {settings}");
        Job::in_shell(&format!("export {place} {rest}; exec $ALLHANDS bench-member step"), "")
    }

    fn found(&self, settings: &str) -> Vec<Job> {
        let members = Vec::from_iter((0..self.min_size).map(|member| self.start(member, settings)));
        members.iter().for_each(|member| member.wait_for("stdout", "Committed"));
        members
    }

    /// What it prints to either stream.
    fn inspect(&self, arguments: &str) -> String {
        let line = format!("export ALLHANDS_SECRET={}; $ALLHANDS inspect {arguments} 2>&1; exit 0", self.secret);
        Job::in_shell(&line, "").ends_with(0).text("stdout")
    }

    fn await_report(&self, arguments: &str, phrase: &str) {
        wait_until(&format!("a report has {phrase:?}"), || {
            let report = self.inspect(arguments);
            println!("{report}");
            report.contains(phrase)
        });
    }
}

/// Runs `test` where `inspect` sees no socket but those of the processes that it starts.
fn on_a_host_of_its_own(test: fn()) {
    let isolated = move || {
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("making a network namespace needs root");
        assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
        test();
    };
    thread::spawn(isolated).join().unwrap();
}

#[test]
#[ignore = "needs root, for a network namespace"]
fn inspect_finds_a_cluster_by_itself_or_by_a_members_process_or_address() {
    on_a_host_of_its_own(find_clusters);
}

#[test]
#[ignore = "needs root, for a network namespace"]
fn inspect_passes_over_members_that_have_been_put_out() {
    on_a_host_of_its_own(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let cluster = Cluster::new(1);
        let test = async {
            let builder = allhands::Builder::new().secret(&cluster.secret).seeds(["127.0.0.1:7400"]);
            let member = |name, port| builder.clone().min_size(3).name(name).port(port).join_cluster();
            let (a, b, c) = tokio::try_join!(member("a", 7401), member("b", 7400), member("c", 7402))?;
            tokio::try_join!(a.advance(true), b.advance(true), c.advance(true))?;
            // It has the lowest port, and so is dialled first.
            a.evict("b");
            tokio::try_join!(a.advance(true), c.advance(true), b.changed())?;
            let report = cluster.inspect("");
            assert!(report.contains("Members of epoch 2:") && !report.contains("put out"), "{report}");
            Ok::<_, allhands::Error>(())
        };
        runtime.block_on(async { tokio::time::timeout(DEADLINE, test).await }).unwrap().unwrap();
    });
}

fn find_clusters() {
    let cluster = Cluster::new(2);
    let members = cluster.found("");
    for arguments in [String::new(), format!("--pid {}", members[1].child.id()), cluster.address(1).to_string()] {
        let report = cluster.inspect(&arguments);
        assert!(report.contains("Members of epoch 1:") && report.contains("member `m1`: rank "), "{report}");
    }
    let json: serde_json::Value = cluster.inspect("--json").parse().unwrap();
    let first = &json["ranks"][0];
    assert!(first["links"][0]["peer"] == 1 && first["links"][0]["peer_name"] == json["ranks"][1]["name"], "{json}");
    assert!(cluster.inspect("--dot").contains("[label=\"m0\""));

    let other = Cluster { secret: cluster.secret.clone(), ..Cluster::new(1) };
    let _alone = other.found("");
    cluster.await_report("", "2 clusters run on this host; choose one with `--pid`");
}

#[test]
fn inspect_says_that_a_process_is_in_no_epoch() {
    let cluster = Cluster::new(2);
    let _early = cluster.start(0, "");
    cluster.await_report(&cluster.address(0).to_string(), "Member `m0` is in no epoch at present: still waiting");
}

#[test]
fn inspect_says_why_a_side_without_a_majority_waits() {
    let cluster = Cluster::new(3);
    let members = cluster.found("ALLHANDS_PEER_TIMEOUT=2s");
    members[1..].iter().for_each(|member| member.signal(Signal::STOP));
    let arguments = cluster.address(0).to_string();
    cluster
        .await_report(&arguments, "Member `m0` waits on a side that has no majority of the 3 members without members");
}
