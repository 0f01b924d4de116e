//! The example, started as a user starts it.

#[path = "../../tests/processes/process.rs"]
mod process;

use process::{BACKENDS, DEADLINE, Outcome, Process, assert_contains, command};

#[test]
fn the_search_example_answers_without_a_dead_shard_and_drains() {
    for &backend in BACKENDS {
        let outcome = Process::start(command(env!("CARGO_BIN_EXE_sharded_search")).env("ALLHANDS_TRANSPORTS", backend));
        let Outcome { stdout, stderr, .. } = outcome.finish(DEADLINE).with_status(0);
        assert_contains(&stdout, "all shards found 1500 products\nwithout shard 2, the others found 1000\n");
        assert_contains(&stdout, "the search under way still found 1000");
        assert_eq!(stderr, "allhands: rank 2 was killed by signal 9 (SIGKILL)\n");
    }
}
