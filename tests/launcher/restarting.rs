//! `--restart`: which exits it follows, and how such a run ends.

use crate::*;

/// Sets `run` to how often this rank has been started.
const COUNT: &str = "echo $$ >>pids$rank; run=$(wc -l <pids$rank)";

#[test]
fn any_exit_is_followed_by_a_process_with_the_same_variables_and_cpus() {
    let script = format!(
        "{COUNT}; (env | grep ^ALLHANDS_; grep Cpus_allowed_list /proc/self/status) >given$rank.$run
        case $rank.$run in 1.1) printf oops >&2; exit 3;; 1.2) kill -KILL $$;; 1.3) exit 0;; esac
        exec 2>/dev/null; trap 'exit 0' TERM; echo ready; await never"
    );
    let job = Job::start("-n 2 --restart", &script);
    job.words("stdout", 2);
    let pids = job.words("pids1", 4);
    assert!(pids[..3].iter().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap()), "one was not reaped");
    job.signal(Signal::TERM);
    let job = job.ends_with(0);
    let stderr = job.text("stderr");
    let lines = Vec::from_iter(stderr.lines().map(|line| line.split("; starting it again in ").next().unwrap()));
    let ends = ["exited with status 3", "was killed by signal 9 (SIGKILL)", "exited with status 0"];
    let expected = ends.iter().zip(&pids[1..]).flat_map(|(end, pid)| {
        [format!("allhands: rank 1 {end}"), format!("allhands: rank 1 runs again, as process {pid}")]
    });
    assert_eq!(lines, Vec::from_iter(["oops".to_owned()].into_iter().chain(expected)));
    assert_eq!(job.text("given1.1"), job.text("given1.4"));
    assert_eq!((job.text("pids0").lines().count(), job.text("pids1").lines().count()), (1, 4));
}

#[test]
fn on_failure_ends_once_each_has_succeeded() {
    let job = Job::start("-n 3 --restart=on-failure", &format!("{COUNT}; [ $run -gt $rank ]")).ends_with(0);
    assert_eq!([0, 1, 2].map(|rank| job.text(&format!("pids{rank}")).lines().count()), [1, 2, 3]);
}

#[test]
fn a_signal_ends_a_run_that_always_fails_with_that_failure() {
    for signal in [Signal::INT, Signal::TERM] {
        let job = Job::start("-n 1 --restart", "exit 3");
        job.wait_for("stderr", "starting it again in 400ms");
        job.signal(signal);

        wait_for_state(&[job.child.id().to_string()], 'Z');
        let last = job.text("stderr").lines().last().unwrap().to_owned();
        // The signal may just have met a new process.
        job.ends_with(if last == "allhands: rank 0 exited with status 3" { 3 } else { 128 + signal.as_raw() });
    }
}

#[test]
fn a_timeout_ends_the_restarts() {
    let job = Job::start("-n 2 --restart --timeout 200ms", "exit 3").ends_with(124);
    let stderr = job.text("stderr");
    assert!(!stderr.split_once("timed out").unwrap().1.contains("again"), "{stderr}");
}

#[test]
fn a_program_that_is_missing_for_a_while_is_tried_again() {
    let line = "ln -s /bin/sh program; exec $ALLHANDS run -n 1 --restart=on-failure ./program -c \"$SCRIPT\"";
    let job = Job::in_shell(line, &format!("{COUNT}; [ $run = 2 ] || {{ rm program; exit 1; }}"));
    job.wait_for("stderr", "cannot start `./program`");
    std::os::unix::fs::symlink("/bin/sh", job.directory.path().join("program")).unwrap();
    assert_eq!(job.ends_with(0).text("pids0").lines().count(), 2);
}

#[test]
fn no_process_in_a_group_of_its_own_outlives_a_restart_or_a_killed_launcher() {
    let script = format!("{COUNT}; sleep 300 & echo $!; [ $rank.$run = 0.1 ] || wait");
    let job = Job::in_shell("exec $ALLHANDS run -n 2 --restart setsid sh -c \"$SCRIPT\"", &script);
    let children = job.words("stdout", 3);
    job.wait_for("stderr", "runs again");
    job.signal(Signal::KILL);
    wait_for_state(&children, 'Z');
}
