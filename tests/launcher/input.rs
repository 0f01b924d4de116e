//! Standard input, from a pipe and from a terminal.

use crate::*;

#[test]
fn only_rank_0_reads_stdin() {
    let script = "[ $rank = 0 ] && await 1; cat; touch $rank";
    let job = Job::in_shell("echo hello | $ALLHANDS run -n 2 --label sh -c \"$SCRIPT\"", script).ends_with(0);
    assert_eq!(job.text("stdout"), "[0] hello\n");
}

#[test]
fn rank_0_prompts_and_reads_at_a_terminal() {
    let script = "[ $rank = 0 ] && printf 'name? '; echo \"got $(cat) $ALLHANDS_TERMINAL.\"";
    let mut job = Job::on_terminal("$ALLHANDS run -n 2 sh -c \"$SCRIPT\"", script);
    job.wait_for("stdout", "name? ");
    job.type_in("Ada\n\x04");
    let screen = job.ends_with(0).text("stdout");
    assert!(screen.contains("got Ada 1.") && screen.contains("got  1."), "{screen}");
}

#[test]
fn a_background_job_leaves_the_terminal_alone_until_it_is_brought_forward() {
    let line = "$ALLHANDS run -n 1 sh -c \"$SCRIPT\" & read first; echo shell got $first; fg";
    let mut job = Job::on_terminal(line, "echo ready; read second; echo rank got $second");
    job.wait_for("stdout", "ready");
    job.type_in("one\ntwo\n");
    let screen = job.ends_with(0).text("stdout");
    assert!(screen.contains("shell got one") && screen.contains("rank got two"), "{screen}");
}

#[test]
fn a_rank_that_reads_the_terminal_itself_is_an_error_not_a_hang() {
    let job = Job::on_terminal("$ALLHANDS run -n 2 cat /dev/tty", "").ends_with(1);
    assert!(job.text("stdout").contains("tried to use the terminal directly"));
}
