//! Runs a closure as the ranks of a job.
//!
//! Each rank runs the calling test from its start, passes over the jobs before its own, and exits when that one ends.
//! So a test does nothing outside its jobs but start them.
//!
//! Ranks keep in step through marks, which are files, so that doing so opens no link and moves no counter.

use std::{
    cell::Cell,
    env, fs,
    path::PathBuf,
    process, thread,
    time::{Duration, Instant},
};

use allhands::{Communicator, Operation, Rank};
use futures::future::LocalBoxFuture;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{ALLHANDS, BACKENDS, DEADLINE, Process, command, status_field, this_test, within};

/// Which of the test's jobs a rank belongs to.
const JOB: &str = "PROCESSES_JOB";
const MARKS: &str = "PROCESSES_MARKS";
const KILLED: i32 = 128 + Signal::KILL.as_raw();

thread_local! {
    static JOBS_SO_FAR: Cell<usize> = const { Cell::new(0) };
}

#[must_use]
pub struct Job {
    size: usize,
    backends: Vec<&'static str>,
    variables: Vec<(&'static str, String)>,
    victims: Vec<Rank>,
    deadline: Duration,
    descriptors: Option<usize>,
}

impl Job {
    /// A job that runs once over each backend.
    pub fn of(size: usize) -> Self {
        Self {
            size,
            backends: BACKENDS.into(),
            variables: Vec::new(),
            victims: Vec::new(),
            deadline: DEADLINE,
            descriptors: None,
        }
    }

    pub fn over(self, backend: &'static str) -> Self {
        Self { backends: vec![backend], ..self }
    }

    pub fn with(mut self, variable: &'static str, value: impl ToString) -> Self {
        self.variables.push((variable, value.to_string()));
        self
    }

    /// These ranks must end by [`kill`]. All others must reach their end.
    pub fn losing(self, victims: &[Rank]) -> Self {
        Self { victims: victims.into(), ..self }
    }

    /// Gibibytes take far longer to fault in than to send, unless `malloc` asks for huge pages.
    pub fn on_huge_pages(self) -> Self {
        self.with("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    }

    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// The limit of the launcher, and of each rank.
    pub fn descriptors(self, limit: usize) -> Self {
        Self { descriptors: Some(limit), ..self }
    }

    /// Each rank joins, runs `body`, shuts down and exits at once.
    pub fn run(self, body: impl AsyncFn(&Communicator)) {
        self.run_unjoined(async || {
            let world = join().await;
            body(&world).await;
            leave(&world).await;
        });
    }

    /// For ranks that have something to do before they join or after they leave.
    pub fn run_unjoined(self, body: impl AsyncFn()) {
        self.run_boxed(&|| Box::pin(body()));
    }

    fn run_boxed<'a>(self, body: &dyn Fn() -> LocalBoxFuture<'a, ()>) {
        for backend in &self.backends {
            let number = JOBS_SO_FAR.replace(JOBS_SO_FAR.get() + 1).to_string();
            match env::var(JOB) {
                Err(_) => self.launch(&number, backend),
                Ok(own) if own == number => be_a_rank(body()),
                Ok(_) => {}
            }
        }
    }

    fn launch(&self, number: &str, backend: &str) {
        let marks = TempDir::new().unwrap();
        let mut launcher = command("sh");
        let limit = self.descriptors.map_or(String::new(), |limit| format!("ulimit -n {limit} && "));
        launcher
            .args(["-c", &format!("{limit}exec \"$0\" \"$@\""), ALLHANDS])
            .args(["run", "--no-bind", "--label", "-n", &self.size.to_string()])
            .args((!self.victims.is_empty()).then_some("--keep-going"))
            .arg("--")
            .arg(env::current_exe().unwrap())
            .args(this_test())
            .envs([(JOB, number), ("ALLHANDS_TRANSPORTS", backend)])
            .envs(self.variables.clone())
            .env(MARKS, marks.path());
        println!("job {number}, over {backend}");
        let outcome = Process::start(&mut launcher).finish(self.deadline);
        print!("{}", outcome.stderr);
        // A copy of this program that found no test to run exits with 0 too.
        for rank in 0..self.size {
            let end = if self.victims.contains(&rank) { "killed" } else { "finished" };
            assert!(marks.path().join(format!("{end}.{rank}")).exists(), "rank {rank} has not {end} as it should");
        }
        outcome.with_status(if self.victims.is_empty() { 0 } else { KILLED });
    }
}

// These are boxed so that no test compiles a copy of its own.
fn join() -> LocalBoxFuture<'static, Communicator> {
    Box::pin(async { allhands::join().await.unwrap() })
}

fn leave(world: &Communicator) -> LocalBoxFuture<'_, ()> {
    Box::pin(async {
        assert!(world.links().iter().all(|link| link.backend == backend()), "{:?}", world.links());
        world.shutdown().await.unwrap();
    })
}

fn be_a_rank(body: LocalBoxFuture<()>) -> ! {
    publish("pid", process::id());
    block_on(body);
    mark("finished");
    process::exit(0)
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

fn number(variable: &str) -> usize {
    env::var(variable).unwrap().parse().unwrap()
}

pub fn rank() -> Rank {
    number("ALLHANDS_RANK")
}

pub fn backend() -> String {
    env::var("ALLHANDS_TRANSPORTS").unwrap()
}

fn path(mark: &str, rank: Rank) -> PathBuf {
    PathBuf::from(env::var_os(MARKS).unwrap()).join(format!("{mark}.{rank}"))
}

pub fn mark(name: &str) {
    fs::write(path(name, rank()), "").unwrap();
}

/// Blocks the rank's runtime, which must not hold up its operations.
pub fn wait_for_mark(name: &str, rank: Rank) {
    assert!(within(DEADLINE, || path(name, rank).exists()), "rank {rank} never marked {name:?}");
}

/// Waits until every rank has come here.
pub fn meet(name: &str) {
    mark(name);
    (0..number("ALLHANDS_SIZE")).for_each(|rank| wait_for_mark(name, rank));
}

pub fn publish(name: &str, value: impl ToString) {
    fs::write(path(&format!("{name}.value"), rank()), value.to_string()).unwrap();
    mark(name);
}

pub fn published(name: &str, rank: Rank) -> String {
    wait_for_mark(name, rank);
    fs::read_to_string(path(&format!("{name}.value"), rank)).unwrap()
}

/// Sends `SIGKILL` to a rank, which may be this one.
pub fn kill(victim: Rank) {
    fs::write(path("killed", victim), "").unwrap();
    signal(victim, Signal::KILL);
}

/// Returns the rank's PID.
pub fn signal(rank: Rank, signal: Signal) -> String {
    let pid = published("pid", rank);
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
    pid
}

/// Returns once every thread of the rank has stopped, or if it is this one, once it has been continued.
pub fn stop(rank: Rank) {
    let pid = signal(rank, Signal::STOP);
    let is_stopped = || {
        let mut threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().map(|thread| thread.unwrap().file_name());
        threads.all(|thread| status_field(thread.to_str().unwrap(), "State").is_none_or(|state| state == "T"))
    };
    assert!(rank == self::rank() || within(DEADLINE, is_stopped), "rank {rank} still runs");
}

/// Keeps a victim from ending in any other way.
pub fn wait_to_be_killed() -> ! {
    thread::sleep(DEADLINE);
    panic!("no rank has killed this one")
}

/// Waits until the last thread of a rank has gone, and with it the rank's memory and descriptors.
pub fn wait_for_end(rank: Rank) {
    let pid = published("pid", rank);
    let is = |field, value| status_field(&pid, field).is_none_or(|found| found == value);
    assert!(within(DEADLINE, || is("State", "Z") && is("Threads", "1")), "rank {rank} still runs");
}

/// Returns once some of an operation's bytes have come. It never sleeps, so as not to miss the moment.
pub fn wait_for_first_bytes<T>(operation: &Operation<T>) {
    let (progress, start) = (operation.progress(), Instant::now());
    while progress.done() == 0 {
        assert!(start.elapsed() < DEADLINE, "no byte has come");
        thread::yield_now();
    }
}
