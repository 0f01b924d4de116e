//! Which rank is blamed, and what becomes of the rest.

use crate::*;

#[test]
fn a_failure_is_named_after_its_last_words_and_the_rest_are_stopped() {
    let script = "case $rank in
        0) exec 2>/dev/null; trap 'echo tidied; exit 9' TERM; touch 0; idle;;
        1) trap '' TERM; touch 1; idle;;
        2) await 0; await 1; printf oops >&2; exit 7;;
    esac";
    let job = Job::start("-n 3", script).ends_with(7);
    assert_eq!(job.text("stderr"), "oops\nallhands: rank 2 exited with status 7; stopping the other ranks\n");
    assert_eq!(job.text("stdout"), "tidied\n");
}

/// Ends `ranks` in turn while the launcher is stopped, so that it learns of them all at once.
fn fail_together(script: &str, ranks: [usize; 2]) -> Job {
    let job = Job::start("-n 2", &format!("echo $$ >pid$rank; await go$rank; {script}"));
    let pids = ranks.map(|rank| job.words(&format!("pid{rank}"), 1));
    job.signal(Signal::STOP);
    wait_for_state(&[job.child.id().to_string()], 'T');
    for (rank, pid) in ranks.iter().zip(pids) {
        job.touch(&format!("go{rank}"));
        wait_for_state(&pid, 'Z');
    }
    job.signal(Signal::CONT);
    job
}

#[test]
fn the_first_to_fail_is_blamed() {
    let job = fail_together("exit 1$rank", [1, 0]).ends_with(11);
    assert_eq!(job.text("stderr"), "allhands: rank 1 exited with status 11\n");
}

#[test]
fn a_crash_is_blamed_over_an_error_status() {
    let job = fail_together("[ $rank = 1 ] && kill -KILL $$; exit 1", [0, 1]).ends_with(137);
    assert_eq!(job.text("stderr"), "allhands: rank 1 was killed by signal 9 (SIGKILL)\n");
}

#[test]
fn keep_going_lets_the_rest_finish() {
    let job = Job::start("-n 2 --keep-going", "[ $rank = 1 ] && exit 3; await go; sleep 1; echo finished");
    job.wait_for("stderr", "allhands: rank 1 exited with status 3\n");
    job.touch("go");
    assert_eq!(job.ends_with(3).text("stdout"), "finished\n");
}
