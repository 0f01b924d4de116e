//! The example, started as a user starts it.

#[path = "../../tests/processes/process.rs"]
mod process;

use process::{BACKENDS, DEADLINE, Outcome, Process, assert_contains, command};

fn verdict(batches: &str, backend: &str) -> String {
    let mut example = command(env!("CARGO_BIN_EXE_arrow_shuffle"));
    let outcome = Process::start(example.arg(batches).env("ALLHANDS_TRANSPORTS", backend));
    let Outcome { stdout, stderr, .. } = outcome.finish(DEADLINE).with_status(0);
    assert_eq!(stderr, "");
    stdout.lines().last().unwrap().into()
}

#[test]
fn the_arrow_example_groups_any_number_of_batches() {
    for &backend in BACKENDS {
        assert_contains(&verdict("3", backend), "checked 786432 rows into 1000 shops on 4 ranks");
    }
    assert_contains(&verdict("0", "shm"), "checked 0 rows into 0 shops");
}
