//! The descriptor limit belongs to the whole process, so this test runs itself again in a process of its own.

use std::{env, fs::File, iter, process::Command};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{recorder::stop_all, *};
use crate::protocol::Unreachable;

const IN_OWN_PROCESS: &str = "BOOTSTRAP_TEST_IN_OWN_PROCESS";
const LIMIT: u64 = 200;
const NAMES_THE_LIMIT: [&str; 2] = ["only 200 descriptors", "ulimit -n"];

#[test]
fn running_out_of_descriptors_is_an_error_that_names_the_limit() {
    if env::var_os(IN_OWN_PROCESS).is_some() {
        setrlimit(Resource::Nofile, Rlimit { current: Some(LIMIT), ..getrlimit(Resource::Nofile) }).unwrap();
        return tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(run_out());
    }
    // Every wait in the child has a deadline.
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child.args(["--exact", std::thread::current().name().unwrap()]).env(IN_OWN_PROCESS, "1").output();
    let report = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(report.contains("1 passed"), "{report}");
}

async fn run_out() {
    let ranks = local(Builder::new(), 6).await;
    // The dials that lost may still be closing.
    sleep(Duration::from_millis(500)).await;
    let hoard: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
    let Unreachable::Local(error) = ranks[0].failure_to_dial(3).await else { panic!("the peer is blamed") };
    assert_error(&error, ErrorKind::Io, &NAMES_THE_LIMIT);
    drop(hoard);
    ranks[0].dial(3);
    ranks[0].link_to(3).await;
    stop_all(ranks).await;

    // These run out while linking, at the rendezvous, while starting, and before starting.
    for size in [16, 24, 45, 60_000] {
        let error = within(Builder::new().form_local(size, Recorder::start)).await.err().unwrap();
        assert_error(&error, ErrorKind::Io, &NAMES_THE_LIMIT);
    }
}
