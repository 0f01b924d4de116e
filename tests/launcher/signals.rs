//! Signals sent to the launcher.

use std::sync::{Arc, atomic::AtomicBool};

use crate::*;

#[test]
fn each_signal_reaches_every_rank() {
    // The tests may themselves run under `nohup`. A handler, unlike being ignored, is not inherited.
    signal_hook::flag::register_conditional_default(libc::SIGHUP, Arc::new(AtomicBool::new(true))).unwrap();
    for signal in [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2] {
        let script = format!("trap 'echo caught; exit 0' {}; echo ready; await never", signal.as_raw());
        let job = Job::start("-n 2", &script);
        job.words("stdout", 2);
        job.signal(signal);
        assert_eq!(job.ends_with(0).text("stdout"), "ready\nready\ncaught\ncaught\n", "{signal:?}");
    }
}

#[test]
fn a_second_interrupt_stops_ranks_that_survive_the_first() {
    let job = Job::start("-n 1", "trap 'echo caught' INT; echo ready; await never");
    job.wait_for("stdout", "ready");
    job.signal(Signal::INT);
    job.wait_for("stdout", "caught");
    job.signal(Signal::INT);
    job.ends_with(130);
}

#[test]
fn nohup_covers_the_ranks() {
    let job = Job::in_shell("exec nohup $ALLHANDS run -n 1 sh -c \"$SCRIPT\"", "kill -HUP $PPID $$; echo alive");
    assert_eq!(job.ends_with(0).text("stdout"), "alive\n");
}

#[test]
fn the_whole_job_is_suspended_and_continued() {
    let job = Job::start("-n 2", "echo $$; exec sleep 300");
    let mut pids = job.words("stdout", 2);
    pids.push(job.child.id().to_string());
    job.signal(Signal::TSTP);
    wait_for_state(&pids, 'T');
    job.signal(Signal::CONT);
    wait_for_state(&pids, 'S');
}

/// Rank 0 dies of the signal. Rank 1 takes longer to save its state than a failed job's ranks are given.
#[test]
fn a_rank_may_save_its_state_though_another_has_died_of_the_signal() {
    let saver = "trap 'sleep 2.5 && echo saved; exit' TERM INT; echo ready; await never";
    let script = format!("[ $rank = 0 ] && echo ready && exec sleep 300; {saver}");
    // A wrapper dies at once, and leaves the program behind.
    let wrapped = r#"exec $ALLHANDS run -n 2 sh -c 'sh -c "$SCRIPT"; exit'"#;
    let jobs = [
        (Job::start("-n 2", &script), Signal::TERM),
        (Job::start("-n 2", &script), Signal::INT),
        (Job::in_shell(wrapped, &script), Signal::TERM),
    ];
    for (job, signal) in &jobs {
        job.words("stdout", 2);
        job.signal(*signal);
    }
    for (job, signal) in jobs {
        assert_eq!(job.ends_with(128 + signal.as_raw()).text("stdout"), "ready\nready\nsaved\n", "{signal:?}");
    }
}

#[test]
fn ranks_that_outlast_the_grace_period_are_killed() {
    let job = Job::start("-n 2 --grace 0.2", "trap '' TERM; echo ready; idle");
    job.words("stdout", 2);
    job.signal(Signal::TERM);
    assert!(job.ends_with(137).text("stderr").contains("200ms after SIGTERM"));
}

#[test]
fn a_second_signal_cuts_the_grace_period_short() {
    for second in [Signal::TERM, Signal::INT] {
        let job = Job::start("-n 1 --grace 1h", "trap 'sleep 0.3; echo caught' TERM INT; echo ready; await never");
        job.wait_for("stdout", "ready");
        job.signal(Signal::TERM);
        job.wait_for("stdout", "caught");
        job.signal(second);
        job.ends_with(128 + second.as_raw());
    }
}

/// It signals its child, and then its whole process group.
#[test]
fn the_two_signals_of_timeout_count_as_one() {
    let script = "trap 'sleep 0.3 && echo saved; exit 0' TERM; echo ready; await never";
    let job = Job::in_shell("exec timeout 300 $ALLHANDS run -n 1 sh -c \"$SCRIPT\"", script);
    job.wait_for("stdout", "ready");
    job.signal(Signal::TERM);
    assert_eq!(job.ends_with(0).text("stdout"), "ready\nsaved\n");
}

#[test]
fn another_signal_ends_a_job_after_the_grace_period_only_if_a_rank_has_failed() {
    for (action, status) in [("sleep 0.4; exit 0", 0), ("[ $rank = 1 ] && exit 3", 3)] {
        let job = Job::start("-n 2 --grace 100ms", &format!("trap '{action}' INT; echo ready; await never"));
        job.words("stdout", 2);
        job.signal(Signal::INT);
        job.ends_with(status);
    }
}
