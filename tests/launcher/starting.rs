//! What each rank is started with, and why a job may not start.

use std::{
    collections::BTreeSet,
    net::{SocketAddr, TcpListener, TcpStream},
};

use crate::*;

#[test]
fn ranks_share_a_size_a_rendezvous_and_a_new_secret() {
    let script = "echo $rank $ALLHANDS_SIZE $ALLHANDS_RENDEZVOUS $ALLHANDS_SECRET ${ALLHANDS_TERMINAL-no}";
    let [first, second] = [(); 2].map(|()| Job::start("-n 3", script).ends_with(0));
    let [_, _, rendezvous, secret, _] = &first.words("stdout", 1)[..] else { panic!("a variable is missing") };
    assert_eq!(sorted(&first.text("stdout")), [0, 1, 2].map(|rank| format!("{rank} 3 {rendezvous} {secret} no")));
    assert!(!second.text("stdout").contains(secret));
}

#[test]
fn the_rendezvous_port_is_held_for_rank_0() {
    let job = Job::start("-n 1", "echo $ALLHANDS_RENDEZVOUS; idle");
    let address: SocketAddr = job.words("stdout", 1)[0].parse().unwrap();
    assert!(address.ip().is_loopback());
    let other = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::STREAM, None).unwrap();
    assert_eq!(other.bind(&address.into()).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    let _listener = TcpListener::bind(address).unwrap();
    TcpStream::connect_timeout(&address, DEADLINE).unwrap();
}

/// Each rank's name, seeds, `min_size`, port as a member, and port for all that it joins.
fn cluster_variables(line: &str) -> Vec<Vec<String>> {
    let script = "echo $ALLHANDS_NAME $ALLHANDS_SEEDS $ALLHANDS_MIN_SIZE ${ALLHANDS_MEMBER_PORT--} ${ALLHANDS_PORT--}";
    let output = Job::in_shell(&format!("{line} sh -c \"$SCRIPT\""), script).ends_with(0).text("stdout");
    sorted(&output).into_iter().map(|line| line.split(' ').map(String::from).collect()).collect()
}

#[test]
fn the_first_eight_ranks_are_seeds_and_all_are_founders() {
    for (line, size) in [("$ALLHANDS run -n 10", 10), ("$ALLHANDS run -n 1 $ALLHANDS run -n 9", 9)] {
        let ranks = cluster_variables(line);
        let seeds = &ranks[0][1];
        let addresses = Vec::from_iter(seeds.split(',').map(|seed| seed.parse::<SocketAddr>().unwrap()));
        assert!(addresses.iter().all(|address| address.ip().is_loopback()));
        assert_eq!((BTreeSet::from_iter(&addresses).len(), ranks.len()), (8, size));
        for (rank, variables) in ranks.iter().enumerate() {
            let port = addresses.get(rank).map_or("-".into(), |address| address.port().to_string());
            assert_eq!(variables.join(" "), format!("member-{rank} {seeds} {size} {port} -"));
        }
    }
}

#[test]
fn the_users_ports_and_min_size_are_kept() {
    let ranks = cluster_variables("ALLHANDS_PORT=7400-7415 ALLHANDS_MIN_SIZE=1 $ALLHANDS run -n 2");
    assert_eq!(ranks[1].join(" "), "member-1 127.0.0.1:7400,127.0.0.1:7401 1 - 7400-7415");
}

#[test]
fn the_seeds_are_where_the_members_will_listen() {
    // Kubernetes sets such a port for a service named `allhands`, and members ignore it.
    let ranks = cluster_variables("ALLHANDS_INTERFACE=127.0.0.2 ALLHANDS_PORT=tcp://10.96.0.7:80 $ALLHANDS run -n 1");
    let [_, seeds, _, port, _] = &ranks[0][..] else { panic!("{ranks:?}") };
    assert_eq!(*seeds, format!("127.0.0.2:{port}"));
}

#[test]
fn a_seed_that_is_down_refuses_calls_and_keeps_its_port() {
    let job = Job::start("-n 1", "echo $ALLHANDS_SEEDS; idle");
    let address: SocketAddr = job.words("stdout", 1)[0].parse().unwrap();
    let other = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::STREAM, None).unwrap();
    assert_eq!(other.bind(&address.into()).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    assert_eq!(TcpStream::connect_timeout(&address, DEADLINE).unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    TcpListener::bind(address).unwrap();
}

#[test]
fn options_after_the_program_are_its_own() {
    let job = Job::in_shell("$ALLHANDS run -n1 printf '%s,' --label -n 3 -- --help", "").ends_with(0);
    assert_eq!(job.text("stdout"), "--label,-n,3,--,--help,");
}

#[test]
fn bad_arguments_name_the_remedy() {
    for (arguments, status, remedy) in [
        ("-n 0 true", 1, "at least 1"),
        ("-n -1 true", 2, "whole number"),
        ("-np 2 true", 2, "write `-n`"),
        ("-n 2 --restart=twice true", 2, "`--restart=on-failure`"),
        ("-n 2", 2, "<PROGRAM>"),
        ("-n 2 ./absent", 1, "check the path"),
        ("-n 2 absent", 1, "write `./absent`"),
        ("-n 2 ./stdout", 1, "executable"),
    ] {
        let error = Job::in_shell(&format!("PATH=/bin $ALLHANDS run {arguments}"), "").ends_with(status).text("stderr");
        assert!(error.starts_with("allhands: ") && error.contains(remedy), "{arguments}: {error}");
    }
}

#[test]
fn four_hundred_ranks_fit_in_1024_descriptors() {
    let job = Job::in_shell("ulimit -n 1024; exec $ALLHANDS run -n 400 sh -c \"$SCRIPT\"", "echo $rank").ends_with(0);
    assert_eq!(job.text("stdout").lines().collect::<BTreeSet<_>>().len(), 400);
}

#[test]
fn the_descriptor_limit_is_named_when_it_is_hit() {
    let job = Job::in_shell("ulimit -n 64; exec $ALLHANDS run -n 100 sleep 300", "").ends_with(1);
    assert!(job.text("stderr").contains("only 64 descriptors open; raise the limit with `ulimit -n`"));
}

#[test]
fn ranks_get_cpus_of_their_own_if_they_fit() {
    let cpus = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    let script = "grep Cpus_allowed_list /proc/self/status | cut -f2";
    let shares = |options: String| BTreeSet::from_iter(Job::start(&options, script).ends_with(0).words("stdout", 1));
    let all = BTreeSet::from_iter(Job::in_shell(script, "").words("stdout", 1));
    assert_eq!(shares("-n 1".into()), all);
    assert_eq!(shares(format!("-n {cpus} --no-bind")), all);
    assert_eq!(shares(format!("-n {}", cpus + 1)), all);

    let bound = Job::start(&format!("-n {cpus}"), script).ends_with(0).words("stdout", cpus);
    assert_eq!(bound.iter().map(|cpu| cpu.parse().unwrap()).collect::<BTreeSet<usize>>().len(), cpus);
}
