//! Runs a program under a deadline. The examples that are packages share this.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

pub const BACKENDS: &[&str] = &[
    "shm",
    "tcp",
    #[cfg(feature = "ofi")]
    "ofi",
];
/// Only a hang takes this long, even on a loaded machine.
pub const DEADLINE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is missing from:\n{text}");
}

/// Returns whether `done` came true in time.
pub fn within(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}

/// A command that inherits no setting from whoever runs the tests.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"ALLHANDS_")) {
        command.env_remove(name);
    }
    command
}

/// A child with its output in files. Dropping it kills it, and a launcher takes its ranks along.
pub struct Process {
    child: Child,
    directory: TempDir,
}

pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let directory = TempDir::new().unwrap();
        let file = |name| File::create(directory.path().join(name)).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr")).spawn().unwrap();
        Self { child, directory }
    }

    #[track_caller]
    pub fn finish(mut self, limit: Duration) -> Outcome {
        let ended = within(limit, || self.child.try_wait().unwrap().is_some());
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| fs::read_to_string(self.directory.path().join(name)).unwrap());
        assert!(ended, "still running after {limit:?}:\n{stdout}\n{stderr}");
        Outcome { status: self.child.wait().unwrap(), stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Outcome {
    #[track_caller]
    pub fn with_status(self, status: i32) -> Self {
        assert_eq!(self.status.code(), Some(status), "{}\n{}", self.stdout, self.stderr);
        self
    }
}
