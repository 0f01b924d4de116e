//! Cross-memory attach is used where the host allows it, and is not missed where it does not.

use std::{env, fs};

use allhands::{Communicator, Paths, Rank};
use futures::future::OptionFuture;
use libc::{ENOSYS, EPERM, SYS_process_vm_readv as READ, SYS_process_vm_writev as WRITE, c_long};
use rustix::process::Signal;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{
    MIB_OF_WORDS, assert_words,
    job::{Job, meet, signal, stop, wait_for_first_bytes},
    received_from, status_field, words,
};

/// Dozens of chunks, and not a whole number of pages.
const LEN: usize = 24 * MIB_OF_WORDS + 13;
const BYTES: u64 = (LEN * size_of::<u64>()) as u64;

/// Whether Yama lets one rank attach to another, which is not its descendant.
fn host_allows_cma() -> bool {
    const CAP_SYS_PTRACE: u64 = 1 << 19;
    let capabilities = u64::from_str_radix(&status_field("self", "CapEff").unwrap(), 16).unwrap();
    match fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").as_deref().map(str::trim) {
        Err(_) | Ok("0") => true,
        // Root in a container may lack the capability.
        Ok("1" | "2") => rustix::process::geteuid().is_root() && capabilities & CAP_SYS_PTRACE != 0,
        Ok(_) => false,
    }
}

/// Each of `bytes` came once: by cross-memory attach, unless the host forbids that.
#[track_caller]
pub fn assert_came_by_cma(paths: Paths, bytes: u64) {
    assert_eq!(paths.total(), bytes, "{paths:?}");
    if host_allows_cma() {
        assert_eq!(paths.cma_read + paths.cma_written, bytes, "{paths:?}");
    } else {
        eprintln!("Yama forbids cross-memory attach here, so this checks the fallback");
        assert_eq!(paths.fragments, bytes, "{paths:?}");
    }
}

/// Makes `calls` fail with `errno` on every thread of this process.
pub fn forbid(calls: &[c_long], errno: i32) {
    intercept(calls, SeccompAction::Errno(errno as u32));
}

pub fn intercept(calls: &[c_long], action: SeccompAction) {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, action, env::consts::ARCH.try_into().unwrap()).unwrap();
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

fn for_each_refusal(test: impl Fn(&[c_long], i32)) {
    for calls in [&[READ][..], &[WRITE], &[READ, WRITE]] {
        test(calls, EPERM);
        test(calls, ENOSYS);
    }
}

/// The senders of each turn.
type Turns = &'static [&'static [Rank]];
const IN_TURN: Turns = &[&[0], &[1]];
const AT_ONCE: Turns = &[&[0, 1]];

/// The two ranks swap a message, heap to heap, and call `midway` once its first bytes are in. Returns the counters,
/// which must show each byte of all rounds so far once.
async fn exchange(world: &Communicator, round: usize, turns: Turns, midway: impl Fn()) -> Paths {
    let other = 1 - world.rank();
    for senders in turns {
        let (message, target) = (words(world.rank(), round * LEN, LEN), vec![0u64; LEN]);
        meet(&format!("round {round} of {senders:?}"));
        let receive = senders.contains(&other).then(|| world.recv_into(other, 0, target));
        let send = senders.contains(&world.rank()).then(|| world.send(other, 0, message));
        if let Some(receive) = receive {
            wait_for_first_bytes(&receive);
            midway();
            assert_words(&receive.await.unwrap().0, other, round * LEN, LEN);
        }
        OptionFuture::from(send).await.transpose().unwrap();
    }
    let paths = received_from(world, other);
    assert_eq!(paths.total(), (round as u64 + 1) * BYTES, "{paths:?}");
    paths
}

#[track_caller]
fn assert_unused(calls: &[c_long], before: Paths, after: Paths) {
    for &call in calls {
        let count = |paths: Paths| if call == READ { paths.cma_read } else { paths.cma_written };
        assert_eq!(count(after), count(before), "from {before:?} to {after:?}");
    }
}

#[test]
fn heap_data_goes_by_cma_by_default() {
    Job::of(2).over("shm").run(async |world| assert_came_by_cma(exchange(world, 0, IN_TURN, || {}).await, BYTES));
}

#[test]
fn cma_can_be_switched_off() {
    Job::of(2).over("shm").with("ALLHANDS_CMA", "off").run(async |world| {
        assert_eq!(exchange(world, 0, AT_ONCE, || {}).await.fragments, BYTES);
    });
}

#[test]
fn each_byte_comes_once_when_seccomp_refuses_cma_from_the_start() {
    for_each_refusal(|calls, errno| {
        Job::of(2).over("shm").run_unjoined(async || {
            forbid(calls, errno);
            let world = allhands::join().await.unwrap();
            assert_unused(calls, Paths::default(), exchange(&world, 0, AT_ONCE, || {}).await);
            world.shutdown().await.unwrap();
        });
    });
}

#[test]
fn each_byte_comes_once_when_seccomp_begins_to_refuse_cma_mid_run() {
    for turns in [IN_TURN, AT_ONCE] {
        for_each_refusal(|calls, errno| {
            Job::of(2).over("shm").run(async |world| {
                assert_came_by_cma(exchange(world, 0, IN_TURN, || {}).await, BYTES);
                let before = exchange(world, 1, turns, || forbid(calls, errno)).await;
                assert_unused(calls, before, exchange(world, 2, turns, || {}).await);
            });
        });
    }
}

#[test]
#[ignore = "needs a host that allows cross-memory attach"]
fn a_rank_fetches_its_half_of_an_exchange_while_the_other_is_stopped() {
    Job::of(2).over("shm").run(async |world| {
        let other = 1 - world.rank();
        let send = world.send(other, 0, words(world.rank(), 0, LEN));
        world.probe(other, 0).await.unwrap();
        meet("offered");
        let receive =
            async || assert_words(&world.recv_into(other, 0, vec![0u64; LEN]).await.unwrap().0, other, 0, LEN);
        if world.rank() == 0 {
            stop(1);
            receive().await;
            signal(1, Signal::CONT);
            meet("resumed");
        } else {
            meet("resumed");
            receive().await;
        }
        send.await.unwrap();
    });
}
