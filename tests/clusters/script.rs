//! Runs a shell script that starts ranks, as a user's would.
//!
//! Its command `rank VARIABLE` is a copy of this program that runs the calling test, and becomes a rank on reaching the
//! first script. It joins, and checks that its rank is the value of `VARIABLE`. All ranks log to the file `$LOG`.
//! `rank capture` becomes an [onlooker](crate::capture::capture) instead, and `rank member` a member of a cluster.

use std::{
    env,
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{self, Command, Stdio},
    sync::{Arc, atomic::Ordering},
    thread,
    time::Duration,
};

use allhands::{Communicator, Result};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use tempfile::TempDir;

use crate::DEADLINE;

const RANK_VARIABLE: &str = "CLUSTERS_RANK_VARIABLE";
pub const SECRET: &str = "open-sesame";

/// `logged N TEXT` waits until that many lines of the log have the text.
const PRELUDE: &str = r#"
    logged() { until [ "$(grep -c -- "$2" "$LOG")" -ge "$1" ]; do sleep 0.02; done; }
    wait_for_all() { for pid in $(jobs -p); do wait "$pid"; done; }
"#;

/// What the ranks have logged, at every level.
pub struct Log(pub String);

/// For ranks that keep to loopback by themselves.
pub fn run(script: &str) -> Log {
    run_under(&[], script)
}

/// On a host named `node0` that has only loopback. Whatever the script starts ends with it.
pub fn run_isolated(script: &str) -> Log {
    let unshare = ["unshare", "--net", "--uts", "--ipc", "--pid", "--mount-proc", "--fork", "--kill-child"];
    run_under(&unshare, &format!("{}\n{script}", include_str!("host.sh")))
}

/// Likewise, where the script can start further hosts.
pub fn run_with_pods(script: &str) -> Log {
    run_isolated(&format!("{}{script}", include_str!("pods.sh")))
}

fn run_under(wrapper: &[&str], script: &str) -> Log {
    match env::var(RANK_VARIABLE).as_deref() {
        Ok("capture") => crate::capture::capture(),
        Ok("member") => exit_after(be_a_member()),
        Ok(variable) => exit_after(take_part(variable)),
        Err(_) => {}
    }
    let home = TempDir::new().unwrap();
    let [log, output, rank] = ["log", "output", "rank"].map(|name| home.path().join(name));
    let (program, thread) = (env::current_exe().unwrap(), thread::current());
    let this_test = format!("{program:?} --exact {} --include-ignored --nocapture", thread.name().unwrap());
    // Unlike dash, bash can read a script under a limit of a few descriptors.
    fs::write(&rank, format!("#!/bin/bash\n{RANK_VARIABLE}=$1 exec {this_test}\n")).unwrap();
    fs::set_permissions(&rank, PermissionsExt::from_mode(0o755)).unwrap();
    File::create(&log).unwrap();
    let output_file = File::create(&output).unwrap();

    let programs = [home.path(), Path::new(env!("CARGO_BIN_EXE_allhands")).parent().unwrap()].map(Path::to_owned);
    let path = env::join_paths(programs.into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap()))).unwrap();
    let status = Command::new("timeout")
        .args(["--signal=KILL", &DEADLINE.as_secs().to_string()])
        .args(wrapper)
        .args(["bash", "-euc", &format!("{PRELUDE}{script}")])
        .current_dir(&home)
        // Whoever runs the tests may be inside a job.
        .env_clear()
        .envs(["LD_LIBRARY_PATH", "LAUNCHERS"].into_iter().filter_map(|name| Some((name, env::var_os(name)?))))
        .envs([("HOME", home.path()), ("TMPDIR", home.path()), ("LOG", &log)])
        .env("PATH", path)
        .env("ALLHANDS_SECRET", SECRET)
        .stdin(Stdio::null())
        .stdout(output_file.try_clone().unwrap())
        .stderr(output_file)
        .status()
        .unwrap();
    let [log, output] = [log, output].map(|path| fs::read_to_string(path).unwrap());
    assert!(status.success(), "the script ended with {status}:\n{output}\n{log}");
    Log(log)
}

fn exit_after(work: impl Future<Output = Result<()>>) -> ! {
    let log = File::options().append(true).open(env::var_os("LOG").unwrap()).unwrap();
    tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_ansi(false).with_writer(log).init();
    if env::var_os("NOT_DUMPABLE").is_some() {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
    }
    let outcome = futures::executor::block_on(work);
    process::exit(outcome.inspect_err(|error| tracing::error!("failed: {error}")).is_err().into())
}

/// Counts steps until SIGTERM, and logs each change of members.
async fn be_a_member() -> Result<()> {
    let is_told_to_end = Arc::default();
    signal_hook::flag::register(libc::SIGTERM, Arc::clone(&is_told_to_end)).unwrap();
    let cluster = allhands::join_cluster().await?;
    let (mut epoch, mut steps) = (cluster.epoch(), 0u64);
    loop {
        steps = epoch.hand_over([steps]).await?[0];
        if !epoch.newcomers.is_empty() {
            let (name, members) = (cluster.name(), epoch.members.len());
            tracing::info!(name, members, is_fresh = steps == 0, "handed over");
        }
        if is_told_to_end.load(Ordering::Relaxed) {
            return cluster.leave().await;
        }
        thread::sleep(Duration::from_millis(10));
        let (committed, next) = cluster.advance(true).await?;
        assert!(committed);
        (epoch, steps) = (next, steps + 1);
    }
}

async fn take_part(variable: &str) -> Result<()> {
    let world = allhands::join().await?;
    let (rank, size) = (world.rank(), world.size());
    assert_eq!(rank.to_string(), env::var(variable).unwrap());
    world.barrier().await?;
    if env::var_os("LINGER").is_some() {
        tracing::info!("lingering");
        std::io::read_to_string(std::io::stdin()).unwrap();
    }
    if let Ok(message) = env::var("MESSAGE") {
        assert!(
            world.allgather(message.clone().into_bytes()).await?.iter().all(|found| **found == *message.as_bytes())
        );
    }
    exchange(&world).await?;
    world.shutdown().await?;
    tracing::info!(rank, size, "finished");
    Ok(())
}

/// Through the arena, and from heap to heap.
async fn exchange(world: &Communicator) -> Result<()> {
    const LEN: usize = 300_007;
    let part = |rank: usize| Vec::from_iter((0..LEN).map(|index| (rank as u64) << 32 | index as u64));
    let (rank, size) = (world.rank(), world.size());
    let all = world.allgather(part(rank)).await?;
    assert!(all.len() == size && all.iter().enumerate().all(|(rank, found)| *found == part(rank)));
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (send, receive) = (world.send(next, 0, part(rank)), world.recv_into(previous, 0, vec![0u64; LEN]));
    assert!(futures::try_join!(receive, send)?.0.0 == part(previous));
    Ok(())
}

impl Log {
    pub fn count(&self, parts: &[&str]) -> usize {
        self.0.lines().filter(|line| parts.iter().all(|part| line.contains(part))).count()
    }

    #[track_caller]
    pub fn assert_linked_by(&self, backend: &str) {
        let (links, right) = (self.count(&[": linked "]), self.count(&[": linked ", &format!("backend={backend:?}")]));
        assert!(links > 0 && right == links, "not all links are {backend}:\n{}", self.0);
    }

    /// Each rank of that many jobs has named its source, and has finished.
    #[track_caller]
    pub fn assert_jobs(&self, jobs: usize, size: usize, source: &str) {
        for rank in 0..size {
            let place = format!("rank={rank} size={size}");
            let joining = format!("joining source={source:?} {place} ");
            let found = (self.count(&[&joining]), self.count(&[&format!("finished {place}")]));
            assert_eq!(found, (jobs, jobs), "{place} under {source}:\n{}", self.0);
        }
    }
}
