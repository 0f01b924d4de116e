//! Processes started by hand, with the mistakes that people make in their variables.

use std::{
    env,
    net::{Ipv4Addr, SocketAddr},
    process::{self, Command},
};

use socket2::{Domain, Socket, Type};

use crate::{
    ALLHANDS, BACKENDS, DEADLINE, Process, assert_contains, assert_words, command, job::block_on, this_test, words,
};

const BY_HAND: &str = "PROCESSES_BY_HAND";
/// Exit statuses that a copy of this program which ran no test, or panicked, does not give.
const JOINED: i32 = 10;
const TURNED_AWAY: i32 = 11;

/// In a process from [`start`], does what a user's program would and exits.
fn be_the_program_if_started() {
    if env::var_os(BY_HAND).is_none() {
        return;
    }
    let outcome = block_on(async {
        let world = allhands::join().await?;
        for (rank, part) in world.allgather(words(world.rank(), 0, 3)).await?.iter().enumerate() {
            assert_words(part, rank, 0, 3);
        }
        world.shutdown().await
    });
    process::exit(outcome.inspect_err(|error| eprintln!("{error:?}")).map_or(TURNED_AWAY, |()| JOINED));
}

fn start(variables: &[(&str, &str)]) -> Process {
    let mut program = command(env::current_exe().unwrap());
    Process::start(program.args(this_test()).env(BY_HAND, "1").envs(variables.iter().copied()))
}

#[track_caller]
fn assert_turned_away(process: Process, parts: &[&str]) -> String {
    let error = process.finish(DEADLINE).with_status(TURNED_AWAY).stderr;
    parts.iter().for_each(|part| assert_contains(&error, part));
    error
}

/// A loopback port on which rank 0 can listen, and which the kernel gives to nobody else meanwhile.
struct Rendezvous {
    address: String,
    _reservation: Socket,
}

impl Rendezvous {
    fn reserve() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        Self { address: socket.local_addr().unwrap().as_socket().unwrap().to_string(), _reservation: socket }
    }

    /// All that a rank of a job of two needs.
    fn variables(&self, rank: &'static str) -> Vec<(&str, &str)> {
        vec![
            ("ALLHANDS_RANK", rank),
            ("ALLHANDS_SIZE", "2"),
            ("ALLHANDS_RENDEZVOUS", &self.address),
            ("ALLHANDS_SECRET", "open sesame"),
        ]
    }

    fn start(&self, rank: &'static str, changes: &[(&str, &str)]) -> Process {
        start(&[&self.variables(rank), changes].concat())
    }
}

#[test]
fn joining_outside_a_job_says_how_to_start_one() {
    be_the_program_if_started();
    assert_turned_away(start(&[]), &["Config: ", "not launched", "allhands run -n", "join_or_spawn"]);
}

#[test]
fn a_missing_variable_is_named() {
    be_the_program_if_started();
    let rendezvous = Rendezvous::reserve();
    for index in 0..4 {
        let mut variables = rendezvous.variables("1");
        let (missing, _) = variables.remove(index);
        let error = assert_turned_away(start(&variables), &["Config: ", missing]);
        assert!(variables.iter().all(|(present, _)| !error.contains(present)), "{error}");
    }
}

#[test]
fn a_malformed_variable_is_named_with_its_value_and_what_it_should_be() {
    be_the_program_if_started();
    let rendezvous = Rendezvous::reserve();
    for (name, value, remedy) in [
        ("ALLHANDS_RANK", "-1", "a whole number"),
        ("ALLHANDS_SIZE", "two", "a whole number"),
        ("ALLHANDS_RENDEZVOUS", "127.0.0.1", "port"),
        ("ALLHANDS_TRANSPORTS", "pigeon", "choose from shm, "),
        ("ALLHANDS_JOIN_TIMEOUT", "soon", "`2s`"),
        ("ALLHANDS_MAX_MSG_SIZE", "lots", "bytes"),
        ("ALLHANDS_MAX_MSG_SIZE", "100", "at least 128"),
        ("ALLHANDS_CMA", "maybe", "`on` or `off`"),
    ] {
        assert_turned_away(rendezvous.start("1", &[(name, value)]), &["Config: ", name, value, remedy]);
    }
    assert_turned_away(rendezvous.start("2", &[]), &["Config: ", "rank is 2", "ranks 0 to 1"]);
}

#[test]
fn a_wrong_secret_is_refused_and_the_job_still_forms() {
    be_the_program_if_started();
    for &backend in BACKENDS {
        let (rendezvous, transports) = (Rendezvous::reserve(), ("ALLHANDS_TRANSPORTS", backend));
        let host = rendezvous.start("0", &[transports]);
        let mistaken = rendezvous.start("1", &[transports, ("ALLHANDS_SECRET", "open barley")]);
        let error = assert_turned_away(mistaken, &["Refused: ", "different secrets", "ALLHANDS_SECRET"]);
        assert!(!error.contains("sesame") && !error.contains("barley"), "{error}");

        rendezvous.start("1", &[transports]).finish(DEADLINE).with_status(JOINED);
        host.finish(DEADLINE).with_status(JOINED);
    }
}

/// Runs its arguments as a child, where a plain `sh -c` might `exec` them.
const WRAPPER: [&str; 3] = ["sh", "-c", r#""$0" "$@"; exit"#];
const ROLE: &str = "PROCESSES_ROLE";

/// Starts this test again with all of this process's variables, and waits for it.
fn run_child(role: &str) {
    let mut child = Command::new(WRAPPER[0]);
    child.args(&WRAPPER[1..]).arg(env::current_exe().unwrap()).args(this_test()).env(ROLE, role);
    print!("{}", Process::start(&mut child).finish(DEADLINE).with_status(0).stdout);
}

async fn play(role: &str) {
    if role == "joiner" {
        return println!("\njoiner: {:?}", allhands::join().await.unwrap_err());
    }
    let world = allhands::join_or_spawn(3).await.unwrap();
    println!("\n{role}: rank {} of {}", world.rank(), world.size());
    let has_children = role == "parent" && world.rank() == 1;
    if has_children {
        run_child("child");
        run_child("joiner");
    }
    world.barrier().await.unwrap();
    world.shutdown().await.unwrap();
    if has_children {
        run_child("late child");
    }
}

#[test]
fn the_child_of_a_rank_is_a_job_of_its_own_and_the_child_of_a_wrapper_is_a_rank() {
    if let Ok(role) = env::var(ROLE) {
        return block_on(play(&role));
    }
    let as_slurm = "export SLURM_PROCID=$ALLHANDS_RANK SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0
        unset ALLHANDS_RANK ALLHANDS_SIZE";
    for prelude in ["", as_slurm] {
        let mut launcher = command(ALLHANDS);
        launcher.args(["run", "--no-bind", "-n", "2", "sh", "-c", &format!("{prelude}\n{}", WRAPPER[2])]);
        launcher.arg(env::current_exe().unwrap()).args(this_test());
        launcher.envs([(ROLE, "parent"), ("ALLHANDS_JOIN_TIMEOUT", "20s")]);
        let output = Process::start(&mut launcher).finish(DEADLINE).with_status(0).stdout;
        for (role, size) in [("parent", 2), ("child", 3), ("late child", 3)] {
            (0..size).for_each(|rank| assert_contains(&output, &format!("\n{role}: rank {rank} of {size}\n")));
        }
        assert_contains(&output, "joiner: Config: this process was started by rank 1");
    }
}
