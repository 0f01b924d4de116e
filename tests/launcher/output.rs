//! How the ranks' output is passed on.

use crate::*;

#[test]
fn lines_written_in_pieces_stay_whole_on_their_own_stream() {
    let script = "printf a$rank; printf x$rank >&2; touch $rank; await 0; await 1; sleep 0.2; echo b; echo y >&2";
    let job = Job::start("-n 2 --label", script).ends_with(0);
    assert_eq!(sorted(&job.text("stdout")), ["[0] a0b", "[1] a1b"]);
    assert_eq!(sorted(&job.text("stderr")), ["[0] x0y", "[1] x1y"]);
}

#[test]
fn a_flood_on_both_streams_into_one_pipe_stays_whole() {
    let script = "yes out$rank | head -n 50000 & yes error$rank | head -n 50000 >&2; wait";
    let job = Job::in_shell("$ALLHANDS run -n 2 sh -c \"$SCRIPT\" 2>&1 | cat", script).ends_with(0);
    assert!(sorted(&job.text("stdout")) == ["error0", "error1", "out0", "out1"].map(|line| vec![line; 50000]).concat());
}

#[test]
fn bytes_pass_unchanged() {
    let job = Job::start("-n 1", r"printf '\377\000\r\n\n\376'").ends_with(0);
    assert_eq!(job.bytes("stdout"), b"\xff\0\r\n\n\xfe");
}

#[test]
fn unfinished_last_lines_are_kept_apart() {
    let job = Job::start("-n 3", "printf last$rank").ends_with(0);
    assert_eq!(sorted(&job.text("stdout")), ["last0", "last1", "last2"]);
}

#[test]
fn an_endless_line_takes_little_memory() {
    let script = "head -c 134217728 /dev/zero; grep VmHWM /proc/$PPID/status >&2";
    let job = Job::in_shell("$ALLHANDS run -n 1 --label sh -c \"$SCRIPT\" | wc -c", script).ends_with(0);
    assert_eq!(job.words("stdout", 1), [(134217728 + "[0] ".len()).to_string()]);
    let peak_kib: usize = job.words("stderr", 1)[2].parse().unwrap();
    assert!(peak_kib < 32 << 10, "{peak_kib} KiB");
}

#[test]
fn a_progress_bar_shows_before_its_line_ends() {
    let job = Job::start("-n 1 --label", r"printf '1\r2'; await go; printf '\r3\r\n'");
    job.wait_for("stdout", "[0] 2");
    job.touch("go");
    assert_eq!(job.ends_with(0).text("stdout"), "[0] 1\r[0] 2\r[0] 3\r\n");
}

#[test]
fn a_closed_stdout_ends_the_job_quietly() {
    let job = Job::in_shell("($ALLHANDS run -n 2 yes; echo $? >status) | head -n 1", "").ends_with(0);
    assert_eq!([job.text("stdout"), job.text("stderr"), job.text("status")], ["y\n", "", "141\n"]);
}

#[test]
fn a_full_disk_is_reported() {
    let job = Job::in_shell("exec $ALLHANDS run -n 2 yes >/dev/full", "").ends_with(1);
    assert!(job.text("stderr").starts_with("allhands: cannot write the job's output: No space"));
}

#[test]
fn a_stalled_reader_does_not_hold_up_signals() {
    let script = "head -c 100000 /dev/zero; echo; echo >full; yes";
    let job = Job::spawn("exec $ALLHANDS run -n 1 sh -c \"$SCRIPT\"", script, Some(Stdio::piped()));
    job.wait_for("full", "\n");
    job.signal(Signal::TERM);
    let start = Instant::now();
    job.ends_with(143);
    assert!(start.elapsed() < Duration::from_secs(20), "it waited out the grace period");
}
