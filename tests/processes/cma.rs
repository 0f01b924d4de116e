//! Cross-memory attach is used where the host allows it, and is not missed where it does not.

use std::{env, fs};

use allhands::{Communicator, Paths};
use libc::{ENOSYS, EPERM, SYS_process_vm_readv as READ, SYS_process_vm_writev as WRITE, c_long};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{
    MIB_OF_WORDS, assert_words,
    job::{Job, meet, wait_for_first_bytes},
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
fn forbid(calls: &[c_long], errno: i32) {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let (refusal, architecture) = (SeccompAction::Errno(errno as u32), env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, architecture).unwrap();
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

fn for_each_refusal(test: impl Fn(&[c_long], i32)) {
    for calls in [&[READ][..], &[WRITE], &[READ, WRITE]] {
        test(calls, EPERM);
        test(calls, ENOSYS);
    }
}

/// The two ranks swap a message, heap to heap, and call `midway` once its first bytes are in. Returns the counters,
/// which must show each byte of all rounds so far once.
async fn exchange(world: &Communicator, round: usize, midway: impl FnOnce()) -> Paths {
    let (other, message) = (1 - world.rank(), words(world.rank(), round * LEN, LEN));
    meet(&format!("round {round}"));
    let (receive, send) = (world.recv_into(other, 0, vec![0u64; LEN]), world.send(other, 0, message));
    wait_for_first_bytes(&receive);
    midway();
    let ((target, _), ()) = futures::try_join!(receive, send).unwrap();
    assert_words(&target, other, round * LEN, LEN);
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
    Job::of(2).over("shm").run(async |world| assert_came_by_cma(exchange(world, 0, || {}).await, BYTES));
}

#[test]
fn cma_can_be_switched_off() {
    Job::of(2).over("shm").with("ALLHANDS_CMA", "off").run(async |world| {
        assert_eq!(exchange(world, 0, || {}).await.fragments, BYTES);
    });
}

#[test]
fn each_byte_comes_once_when_seccomp_refuses_cma_from_the_start() {
    for_each_refusal(|calls, errno| {
        Job::of(2).over("shm").run_unjoined(async || {
            forbid(calls, errno);
            let world = allhands::join().await.unwrap();
            assert_unused(calls, Paths::default(), exchange(&world, 0, || {}).await);
            world.shutdown().await.unwrap();
        });
    });
}

#[test]
fn each_byte_comes_once_when_seccomp_begins_to_refuse_cma_mid_run() {
    for_each_refusal(|calls, errno| {
        Job::of(2).over("shm").run(async |world| {
            assert_came_by_cma(exchange(world, 0, || {}).await, BYTES);
            let before = exchange(world, 1, || forbid(calls, errno)).await;
            assert_unused(calls, before, exchange(world, 2, || {}).await);
        });
    });
}
