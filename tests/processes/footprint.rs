//! What a job takes from its host: memory, CPU time, descriptors and threads.

use std::{
    fs, ptr, slice, thread,
    time::{Duration, Instant},
};

use allhands::{Builder, Communicator, ErrorKind, op};
use bytes::Bytes;
use futures::future::try_join_all;
use rustix::{
    mm::{MapFlags, MlockAllFlags, ProtFlags, mlockall, mmap_anonymous},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
    time::{ClockId, clock_gettime},
};

use crate::{
    DEADLINE, MIB_OF_WORDS,
    allocations::heap_in_use,
    assert_blames, assert_contains, assert_words, fill,
    job::{Job, backend, meet},
    received_from, status_field, within, word, words,
};

const MILLION: usize = 1_000_000;

/// A figure of this process's memory, in MiB.
pub fn memory(field: &str) -> f64 {
    status_field("self", field).unwrap().parse::<f64>().unwrap() / 1024.0
}

#[test]
fn a_million_sends_to_a_sleeping_receiver_arrive_in_order_in_bounded_memory() {
    const LEN: usize = 1024 / size_of::<u64>();
    Job::of(2).run(async |world| {
        let mut message = vec![0; LEN];
        if world.rank() == 0 {
            for index in 0..MILLION {
                fill(&mut message, 0, index * LEN);
                world.send(1, 0, &message).await.unwrap();
            }
        } else {
            world.probe(0, 0).await.unwrap();
            thread::sleep(Duration::from_secs(2));
            for index in 0..MILLION {
                assert_words(&world.recv_as(0, 0).await.unwrap().data, 0, index * LEN, LEN);
            }
        }
        world.barrier().await.unwrap();
        let peak = memory("VmHWM");
        eprintln!("peak memory with a million sends: {peak:.1} MiB");
        assert!(peak < 128.0);
    });
}

#[test]
fn a_tcp_link_that_carries_only_heartbeats_gives_back_its_buffers() {
    Job::of(2).over("tcp").run(async |world| {
        let other = 1 - world.rank();
        world.barrier().await.unwrap();
        let before = heap_in_use();
        for message in 0..4 {
            let data = world.sendrecv(other, other, 0, words(world.rank(), message, 15_000)).await.unwrap();
            assert_words(&data, other, message, 15_000);
        }
        // Each end has had 117 KiB in one frame. The job's deadline ends this if they are kept.
        while heap_in_use() - before > 0.0625 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        world.barrier().await.unwrap();
    });
}

#[test]
fn a_million_scopes_used_once_leave_memory_flat() {
    const BATCH: usize = 1000;
    Job::of(2).run(async |world| {
        let other = 1 - world.rank();
        let use_scopes = async |keys: std::ops::Range<usize>| {
            // In batches, since a million round trips would take minutes on a loaded machine.
            for first in keys.step_by(BATCH) {
                let (mut barriers, mut exchanges) = (Vec::new(), Vec::new());
                for key in (first..first + BATCH).step_by(2) {
                    exchanges.push((key, world.scope(key).sendrecv(other, other, 0, word(world.rank(), key))));
                    barriers.push(world.scope(key + 1).barrier());
                }
                for ((key, exchange), barrier) in exchanges.into_iter().zip(barriers) {
                    assert_words(&exchange.await.unwrap(), other, key, 1);
                    barrier.await.unwrap();
                }
            }
            memory("VmRSS")
        };
        let (early, late) = (use_scopes(0..MILLION / 10).await, use_scopes(MILLION / 10..MILLION).await);
        eprintln!("memory after 100,000 scopes: {early:.1} MiB; after a million: {late:.1} MiB");
        // Less than 5 bytes a scope.
        assert!(late - early < 4.0);
    });
}

#[test]
fn collectives_in_place_take_scratch_memory_that_does_not_grow_with_the_message() {
    const LEN: usize = 256 * MIB_OF_WORDS;
    Job::of(3).run(async |world| {
        let buffer = words(world.rank(), 0, LEN);
        let before = memory("VmHWM");
        let buffer = world.allreduce(buffer, op::BitXor).await.unwrap();
        let buffer = world.scan(buffer, op::Sum).await.unwrap();
        let buffer = world.broadcast_in_place(1, buffer).await.unwrap();
        let scratch = memory("VmHWM") - before;
        eprintln!("scratch memory for 256 MiB, the neighbours' that it has read included: {scratch:.1} MiB");
        // An arena holds back up to 16 MiB that neighbours have read, and a rank maps all three.
        assert!(scratch < 64.0);
        let expected = |index| (word(0, index) ^ word(1, index) ^ word(2, index)).wrapping_mul(2);
        assert!(buffer.iter().enumerate().all(|(index, &found)| found == expected(index)));
    });
}

/// Zeros that take no memory.
pub fn zeros(len: usize) -> Bytes {
    // SAFETY: the mapping is new, replaces nothing, is readable throughout, and is never written or unmapped.
    Bytes::from_static(unsafe {
        let start = mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ, MapFlags::PRIVATE | MapFlags::NORESERVE);
        slice::from_raw_parts(start.unwrap().cast(), len)
    })
}

#[test]
fn a_message_larger_than_the_host_is_too_large_at_both_ends_before_a_byte_moves() {
    Job::of(2).run(async |world| {
        let host = rustix::system::sysinfo();
        let len = 2 * (host.totalram + host.totalswap) as usize * host.mem_unit as usize;
        let other = 1 - world.rank();
        let outcome = if other == 1 { world.send(1, 0, zeros(len)).await } else { world.recv(0, 0).await.map(drop) };
        let error = outcome.unwrap_err();
        assert_blames(&error, ErrorKind::TooLarge, other);
        assert_contains(&error.to_string(), &format!("{len} bytes"));

        assert_words(&world.sendrecv(other, other, 0, words(world.rank(), 0, 3)).await.unwrap(), other, 0, 3);
        assert_eq!(received_from(world, other).total(), 24);
    });
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Every other rank waits 3 s for a message from rank 0, on under 0.5% of a core.
async fn wait_idly(world: &Communicator) {
    world.barrier().await.unwrap();
    if world.rank() == 0 {
        meet("waiting");
        thread::sleep(Duration::from_secs(3));
        try_join_all((1..world.size()).map(|rank| world.send(rank, 0, word(0, rank)))).await.unwrap();
    } else {
        meet("waiting");
        let (start, cpu_before) = (Instant::now(), cpu_time());
        let message = world.recv_as(0, 0).await.unwrap();
        let (cpu, waited) = (cpu_time() - cpu_before, start.elapsed());
        assert_words(&message.data, 0, world.rank(), 1);
        let percent = 100.0 * cpu.div_duration_f64(waited);
        eprintln!("{cpu:.1?} of CPU time in {waited:.1?}: {percent:.3}% of a core");
        assert!(percent < 0.5);
    }
    world.barrier().await.unwrap();
}

#[test]
fn a_rank_that_waits_uses_no_cpu_to_speak_of() {
    Job::of(2).run(wait_idly);
}

#[test]
fn sixteen_ranks_that_wait_on_one_core_do_not_spin() {
    Job::of(16).run_unjoined(async || {
        let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        one.set((0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)).unwrap());
        // The threads that joining starts inherit this.
        sched_setaffinity(None, &one).unwrap();
        let world = allhands::join().await.unwrap();
        wait_idly(&world).await;
        world.shutdown().await.unwrap();
    });
}

#[derive(Debug, PartialEq)]
struct Holdings {
    descriptors: usize,
    threads: usize,
    shared_mappings: usize,
}

impl Holdings {
    fn now() -> Self {
        let count = |directory| fs::read_dir(directory).unwrap().count();
        let shared_mappings = fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:").count();
        Self { descriptors: count("/proc/self/fd"), threads: count("/proc/self/task"), shared_mappings }
    }

    /// Dropping the last handle never blocks, so a job's thread ends a moment later.
    fn assert_restored(&self) {
        within(DEADLINE / 4, || Self::now() == *self);
        assert_eq!(Self::now(), *self);
    }
}

async fn gather_and_leave(world: Communicator) -> allhands::Result<()> {
    for (rank, part) in world.allgather(words(world.rank(), 0, MIB_OF_WORDS / 4)).await?.iter().enumerate() {
        assert_words(part, rank, 0, MIB_OF_WORDS / 4);
    }
    assert!(world.links().iter().all(|link| link.backend == backend()));
    world.shutdown().await
}

#[test]
fn a_rank_that_has_shut_down_holds_no_descriptor_thread_or_shared_memory() {
    Job::of(4).run_unjoined(async || {
        let before = Holdings::now();
        gather_and_leave(allhands::join().await.unwrap()).await.unwrap();
        before.assert_restored();
    });
}

#[test]
fn local_jobs_made_one_after_another_leave_nothing_behind() {
    // In a process of its own, where no other test moves the counts.
    Job::of(1).run_unjoined(async || {
        let before = Holdings::now();
        for _ in 0..20 {
            try_join_all(allhands::local(3).await.unwrap().into_iter().map(gather_and_leave)).await.unwrap();
            before.assert_restored();
        }
    });
}

#[test]
fn handles_that_outlive_a_shutdown_hold_no_descriptor_or_thread() {
    Job::of(1).run_unjoined(async || {
        let (before, mut handles) = (Holdings::now(), Vec::new());
        for _ in 0..10 {
            let job = allhands::local(2).await.unwrap();
            let subgroups = try_join_all(job.iter().map(|world| world.split(0, 0))).await.unwrap();
            let windows = try_join_all(job.iter().map(|world| world.window::<u8>(9))).await.unwrap();
            let lent = job.iter().map(|world| world.allgather(world.alloc::<u8>(1 << 20).unwrap()));
            handles.push((subgroups, windows, try_join_all(lent).await.unwrap()));
            try_join_all(job.iter().map(Communicator::shutdown)).await.unwrap();
            assert_eq!(Holdings::now().descriptors, before.descriptors);
            // The kernel lists a thread for a moment after its last instruction.
            assert!(within(DEADLINE / 4, || Holdings::now().threads == before.threads));
        }
    });
}

#[test]
#[ignore = "needs root, to lock memory"]
fn a_program_that_locks_its_memory_pays_only_for_the_shared_pages_that_it_uses() {
    Job::of(2).over("shm").run_unjoined(async || {
        mlockall(MlockAllFlags::FUTURE).unwrap();
        let world = Builder::from_env().unwrap().arena_size(1 << 30).join().await.unwrap();
        let mut used = world.alloc::<u64>(4 * MIB_OF_WORDS).unwrap();
        used.fill(1);
        world.barrier().await.unwrap();
        let shared = memory("RssShmem");
        meet("measured");
        assert!((1.0..64.0).contains(&shared), "{shared} MiB");
        world.shutdown().await.unwrap();
    });
}

#[test]
fn neither_a_forked_child_nor_a_core_dump_gets_shared_memory() {
    Job::of(2).over("shm").run(async |world| {
        world.barrier().await.unwrap();
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        // A neighbour that leaves takes its mappings along.
        meet("read");
        let mappings = Vec::from_iter(maps.split("memfd:allhands").skip(1));
        // Two arenas and the rings.
        assert!(mappings.len() >= 3, "{maps}");
        for mapping in mappings {
            let flags = mapping.lines().find(|line| line.starts_with("VmFlags")).unwrap();
            assert!(flags.contains(" dc") && flags.contains(" dd"), "{flags}");
        }
    });
}
