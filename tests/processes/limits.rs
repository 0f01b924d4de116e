//! Ranks whose memory is limited: by a cgroup, by `ulimit -v`, or by a host that does not overcommit.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process, ptr,
};

use allhands::{Communicator, ErrorKind};
use futures::future::join_all;
use rustix::{
    mm::{MapFlags, ProtFlags, mmap_anonymous},
    process::{Resource, Rlimit, setrlimit},
};

use crate::{
    MIB, MIB_OF_WORDS, assert_words,
    cma::forbid,
    command, fill,
    footprint::zeros,
    job::{Job, backend, meet, rank},
    received_from,
};

const GIB: usize = 1 << 30;

/// Every rank sends a mebibyte from `alloc` to every other. Returns how much of the next rank's came in place.
async fn lend_all_round(world: &Communicator) -> u64 {
    let mut buffer = world.alloc(MIB_OF_WORDS).unwrap();
    fill(&mut buffer, world.rank(), 0);
    for (rank, part) in world.allgather(buffer).await.unwrap().iter().enumerate() {
        assert_words(part, rank, 0, MIB_OF_WORDS);
    }
    received_from(world, (world.rank() + 1) % world.size()).lent
}

fn limit_address_space(bytes: usize) {
    setrlimit(Resource::As, Rlimit { current: Some(bytes as u64), maximum: Some(bytes as u64) }).unwrap();
}

fn can_reserve(bytes: usize) -> bool {
    // SAFETY: the mapping is new, replaces nothing, and is never touched.
    unsafe { mmap_anonymous(ptr::null_mut(), bytes, ProtFlags::empty(), MapFlags::PRIVATE) }.is_ok()
}

#[test]
fn a_program_keeps_nearly_all_of_a_limited_address_space() {
    Job::of(4).run_unjoined(async || {
        limit_address_space(8 * GIB);
        let world = allhands::join().await.unwrap();
        assert_eq!(lend_all_round(&world).await, if backend() == "shm" { MIB as u64 } else { 0 });
        assert!(can_reserve(7 * GIB));
        meet("reserved");
        world.shutdown().await.unwrap();
    });
}

#[test]
fn the_arenas_of_neighbours_without_that_limit_do_not_use_it_up() {
    Job::of(3).over("shm").run_unjoined(async || {
        let mut builder = allhands::Builder::from_env().unwrap();
        match rank() {
            0 => limit_address_space(8 * GIB),
            _ => builder = builder.arena_size(2 * GIB),
        }
        let world = builder.join().await.unwrap();
        lend_all_round(&world).await;
        assert!(can_reserve(7 * GIB));
        meet("reserved");
        world.shutdown().await.unwrap();
    });
}

/// A cgroup of 256 MiB without swap, around one with no limit of its own. Both are removed on drop.
struct NestedGroups(PathBuf);

impl NestedGroups {
    const VARIABLE: &str = "PROCESSES_CGROUP";

    fn new() -> Self {
        let (name, limit) = (format!("allhands-test-{}", process::id()), (256 * MIB).to_string());
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (outer, memory, swap) = match groups.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, own)) => (
                format!("/sys/fs/cgroup/memory{own}/{name}"),
                "memory.limit_in_bytes",
                ("memory.memsw.limit_in_bytes", &*limit),
            ),
            // In version 2, a group with processes can have no limited children.
            None => (format!("/sys/fs/cgroup/{name}"), "memory.max", ("memory.swap.max", "0")),
        };
        let groups = Self(outer.into());
        fs::create_dir_all(groups.inner()).unwrap();
        fs::write(groups.0.join(memory), &limit).unwrap();
        // A kernel that does not account for swap has no such file.
        if groups.0.join(swap.0).exists() {
            fs::write(groups.0.join(swap.0), swap.1).unwrap();
        }
        groups
    }

    fn inner(&self) -> PathBuf {
        self.0.join("inner")
    }
}

impl Drop for NestedGroups {
    fn drop(&mut self) {
        _ = fs::remove_dir(self.inner()).and_then(|()| fs::remove_dir(&self.0));
    }
}

#[test]
#[ignore = "needs root, to make cgroups"]
fn what_does_not_fit_a_cgroup_is_too_large_and_the_rank_lives() {
    let groups = env::var_os(NestedGroups::VARIABLE).is_none().then(NestedGroups::new);
    let inner = groups.as_ref().map(NestedGroups::inner).unwrap_or_default();
    Job::of(2).with(NestedGroups::VARIABLE, inner.display()).run_unjoined(async || {
        if rank() == 0 {
            let inner = PathBuf::from(env::var_os(NestedGroups::VARIABLE).unwrap());
            fs::write(inner.join("cgroup.procs"), process::id().to_string()).unwrap();
        }
        let world = allhands::join().await.unwrap();
        // One past the limit. Two at once that fit one by one. One past what is left beside the first of those.
        let rounds = [&[300][..], &[140, 140], &[130], &[1]];
        let (mut kept, mut fitted) = (Vec::new(), Vec::new());
        for lens in rounds {
            let transfer = async |&len: &usize| match rank() {
                0 => world.recv(1, 0).await.map(Some),
                _ => world.send(0, 0, zeros(len * MIB)).await.map(|()| None),
            };
            for outcome in join_all(lens.iter().map(transfer)).await {
                fitted.push(outcome.map(|message| kept.push(message)).map_err(|error| error.kind()));
            }
        }
        let too_large = Err(ErrorKind::TooLarge);
        assert_eq!(fitted, [too_large, Ok(()), too_large, too_large, Ok(())]);
        if rank() == 0 {
            assert!(world.stats().arena_size <= 64 * MIB);
            assert_eq!(world.alloc::<u8>(200 * MIB).unwrap_err().kind(), ErrorKind::TooLarge);
            // Borrowed data would have to be copied.
            assert_eq!(world.send(0, 0, &zeros(200 * MIB)[..]).await.unwrap_err().kind(), ErrorKind::TooLarge);
            drop(kept);
            world.alloc::<u8>(200 * MIB).unwrap().fill(1);
        }
        world.shutdown().await.unwrap();
    });
}

/// Has this thread, and those that it starts, read that the host does not overcommit. The kernel still does.
fn pretend_strict_accounting(setting: &Path) {
    fs::write(setting, "2\n").unwrap();
    // SAFETY: it takes no pointer, and leaves the descriptors shared.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
    assert!(command("mount").args(["--make-rprivate", "/"]).status().unwrap().success());
    assert!(
        command("mount").arg("--bind").arg(setting).arg("/proc/sys/vm/overcommit_memory").status().unwrap().success()
    );
}

#[test]
#[ignore = "needs root, to mount a file in a namespace"]
fn a_host_that_cannot_commit_shared_pages_gives_the_heap_or_an_error() {
    Job::of(2).over("shm").run_unjoined(async || {
        let setting = tempfile::NamedTempFile::new().unwrap();
        pretend_strict_accounting(setting.path());
        let world = allhands::join().await.unwrap();
        let held = world.alloc::<u8>(MIB).unwrap();
        assert_eq!(world.stats().arena_used, MIB);
        meet("linked");

        // This is how the kernel answers at its limit.
        forbid(&[libc::SYS_fallocate], libc::ENOMEM);
        assert_eq!(lend_all_round(&world).await, 0);
        drop(held);
        // Pages that were committed before are still used.
        assert_eq!(lend_all_round(&world).await, MIB as u64);
        allhands::Builder::new().transports(["shm"]).local(2).await.unwrap_err();
        world.shutdown().await.unwrap();
    });
}
