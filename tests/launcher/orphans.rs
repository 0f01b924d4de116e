//! No process outlives its job.

use crate::*;

#[test]
fn none_outlives_a_killed_launcher() {
    // `timeout` and `setsid` take the rank out of the job's process group.
    for wrapper in ["", "timeout 300", "setsid"] {
        let line = format!("exec $ALLHANDS run -n 2 {wrapper} sh -c \"$SCRIPT\"");
        let job = Job::in_shell(&line, "trap '' TERM HUP; sleep 300 & echo $$ $!; wait");
        let pids = job.words("stdout", 2);
        job.signal(Signal::KILL);
        wait_for_state(&pids, 'Z');
    }
}

#[test]
fn none_outlives_a_job_that_succeeds() {
    for redirection in ["", ">/dev/null 2>&1"] {
        let job = Job::start("-n 2", &format!("trap '' TERM; sleep 300 {redirection} & echo $!")).ends_with(0);
        wait_for_state(&job.words("stdout", 2), 'Z');
    }
}
