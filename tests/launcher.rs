//! The `allhands` program, run for real, with `sh` as the ranks.

mod launcher {
    mod cluster_bench;
    mod cluster_inspect;
    mod failing;
    mod input;
    mod orphans;
    mod other_commands;
    mod output;
    mod restarting;
    mod signals;
    mod starting;
}

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

const ALLHANDS: &str = env!("CARGO_BIN_EXE_allhands");
/// Only a hang takes this long, even on a loaded machine.
const DEADLINE: Duration = Duration::from_secs(60);
/// Comes before each rank's script. `idle` outlasts the deadline, and `await` waits for a file.
const PRELUDE: &str = r#"
    rank=$ALLHANDS_RANK
    ulimit -c 0
    idle() { sleep 300 & wait $!; }
    await() { until [ -e "$1" ]; do sleep 0.02; done; }
"#;

fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < DEADLINE, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A process's state letter. One that is gone counts as a zombie, since a container may have nobody to reap orphans.
fn state(pid: &str) -> char {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").and_then(|(_, rest)| rest.chars().next()).unwrap_or('Z')
}

fn wait_for_state(pids: &[String], wanted: char) {
    wait_until(&format!("{pids:?} are in state {wanted}"), || pids.iter().all(|pid| state(pid) == wanted));
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort();
    lines
}

/// A launcher in a directory of its own, with its output in files there.
struct Job {
    child: Child,
    directory: TempDir,
}

impl Job {
    fn start(options: &str, script: &str) -> Self {
        Self::in_shell(&format!("exec \"$ALLHANDS\" run {options} -- sh -c \"$SCRIPT\""), script)
    }

    fn in_shell(line: &str, script: &str) -> Self {
        Self::spawn(line, script, None)
    }

    /// Runs a shell that has job control, on a terminal of its own.
    fn on_terminal(line: &str, script: &str) -> Self {
        Self::in_shell(&format!("exec script -qec 'set -m; {line}' /dev/null"), script)
    }

    fn spawn(line: &str, script: &str, stdout: Option<Stdio>) -> Self {
        let directory = TempDir::new().unwrap();
        let file = |name| File::create(directory.path().join(name)).unwrap();
        let child = Command::new("sh")
            .args(["-c", line])
            .envs([("ALLHANDS", ALLHANDS), ("SCRIPT", &format!("{PRELUDE}{script}")), ("SHELL", "/bin/sh")])
            .current_dir(&directory)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(stdout.unwrap_or_else(|| file("stdout").into()))
            .stderr(file("stderr"))
            .spawn()
            .unwrap();
        Self { child, directory }
    }

    fn bytes(&self, file: &str) -> Vec<u8> {
        fs::read(self.directory.path().join(file)).unwrap_or_default()
    }

    fn text(&self, file: &str) -> String {
        String::from_utf8(self.bytes(file)).unwrap()
    }

    fn touch(&self, file: &str) {
        File::create(self.directory.path().join(file)).unwrap();
    }

    fn wait_for(&self, file: &str, text: &str) {
        wait_until(&format!("{file} has {text:?}"), || self.text(file).contains(text));
    }

    /// The words of the first `lines` lines of a file.
    fn words(&self, file: &str, lines: usize) -> Vec<String> {
        wait_until(&format!("{file} has {lines} lines"), || self.text(file).matches('\n').count() >= lines);
        self.text(file).lines().take(lines).flat_map(str::split_whitespace).map(String::from).collect()
    }

    fn type_in(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    fn ends_with(mut self, status: i32) -> Self {
        wait_until("the launcher exits", || self.child.try_wait().unwrap().is_some());
        assert_eq!(self.child.wait().unwrap().code(), Some(status), "stderr: {}", self.text("stderr"));
        self
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        _ = self.child.wait();
    }
}
