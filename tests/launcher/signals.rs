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
