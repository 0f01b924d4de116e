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
