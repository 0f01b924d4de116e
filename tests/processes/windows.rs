//! Windows and layouts between processes.

use std::fs::File;

use allhands::{ErrorKind, Layout};
use bytes::Bytes;
use rustix::process::Signal;

use crate::{
    MIB, MIB_OF_WORDS, assert_blames, assert_words,
    footprint::memory,
    hosts::{Network, on_hosts},
    job::{Job, backend, kill, mark, meet, signal, stop, wait_for_end, wait_for_mark, wait_to_be_killed},
    reference::windows::{check_atomics, check_sweep},
    word, words,
};

/// A thousand lengths from nothing to 4 MiB, in elements of four bytes, on and beside each power of two.
fn sweep() -> Vec<usize> {
    let edges = (0..=20).flat_map(|power| [(1 << power) - 1, 1 << power]);
    edges.chain((0..).map(|number| (1 << (number % 16)) + number / 16)).take(1000).collect()
}

#[test]
fn a_thousand_puts_and_gets_of_up_to_4_mib_are_in_flight_at_once() {
    for job in [Job::of(2), Job::of(2).over("shm").with("ALLHANDS_ARENA_SIZE", 0)] {
        job.run(async |world| check_sweep(world, &sweep()).await.unwrap());
    }
}

#[test]
fn a_rank_serves_its_part_while_its_program_is_blocked() {
    Job::of(2).run(async |world| {
        let window = world.window::<u64>(MIB_OF_WORDS).await.unwrap();
        if world.rank() == 1 {
            wait_for_mark("done", 0);
            return assert_words(&window.get(1, 0, MIB_OF_WORDS).await.unwrap(), 0, 0, MIB_OF_WORDS);
        }
        assert_eq!(window.fetch_add(1, 7, 1).await.unwrap(), 0);
        window.put(1, 0, words(0, 0, MIB_OF_WORDS)).await.unwrap();
        mark("done");
    });
}

#[test]
fn on_one_host_a_window_works_while_its_owner_is_stopped() {
    Job::of(2).over("shm").run(async |world| {
        let window = world.window::<u64>(MIB_OF_WORDS).await.unwrap();
        meet("made");
        if world.rank() == 0 {
            stop(1);
            window.put(1, 0, words(0, 0, MIB_OF_WORDS)).await.unwrap();
            assert_words(&window.get(1, 0, MIB_OF_WORDS).await.unwrap(), 0, 0, MIB_OF_WORDS);
            assert_eq!(window.compare_and_swap(1, 3, word(0, 3), 0).await.unwrap(), word(0, 3));
            signal(1, Signal::CONT);
        }
    });
}

#[test]
fn access_to_a_killed_rank_names_it_and_the_others_go_on() {
    Job::of(3).losing(&[2]).run(async |world| {
        let window = world.window::<u64>(1).await.unwrap();
        meet("made");
        match world.rank() {
            0 => kill(2),
            1 => {}
            _ => wait_to_be_killed(),
        }
        wait_for_end(2);
        assert_blames(&world.recv(2, 0).await.unwrap_err(), ErrorKind::PeerFailed, 2);
        assert_blames(&window.get(2, 0, 1).await.unwrap_err(), ErrorKind::PeerFailed, 2);
        assert_blames(&window.put(2, 0, 1u64).await.unwrap_err(), ErrorKind::PeerFailed, 2);
        assert_blames(&window.fetch_add(2, 0, 1).await.unwrap_err(), ErrorKind::PeerFailed, 2);
        assert_eq!(window.fetch_add(1 - world.rank(), 0, 1).await.unwrap(), 0);
        meet_survivors();
    });
}

fn meet_survivors() {
    mark("updated");
    (0..2).for_each(|rank| wait_for_mark("updated", rank));
}

#[test]
fn a_mapped_file_past_4_gib_is_served_without_being_read() {
    const LEN: usize = 5 << 30;
    Job::of(2).run(async |world| {
        let file: File = tempfile::tempfile().unwrap();
        let ends = [0, (1 << 32) - MIB / 2, LEN - MIB];
        for at in ends {
            let part = words(world.rank(), at, MIB_OF_WORDS);
            std::os::unix::fs::FileExt::write_all_at(&file, bytemuck::cast_slice(&part), at as u64).unwrap();
        }
        // SAFETY: nobody else has the file.
        let window = world.expose(Bytes::from_owner(unsafe { memmap2::Mmap::map(&file) }.unwrap())).await.unwrap();
        let other = 1 - world.rank();
        for at in ends {
            let found = window.get(other, at, MIB).await.unwrap().cast().unwrap();
            assert_words(&found, other, at, MIB_OF_WORDS);
        }
        world.barrier().await.unwrap();
        assert!(memory("VmHWM") < 128.0, "over {}", backend());
    });
}

#[test]
fn a_strided_message_takes_no_packed_copy_of_the_whole() {
    const LEN: usize = 128 * MIB_OF_WORDS;
    Job::of(2).run(async |world| {
        let (layout, buffer) = (Layout::vector(world.rank(), LEN / 8, 4, 8).unwrap(), words(world.rank(), 0, LEN));
        let before = memory("VmHWM");
        if world.rank() == 0 {
            world.send(1, 0, layout.over(buffer)).await.unwrap();
        } else {
            let found = world.recv_into(0, 0, layout.over(buffer)).await.unwrap().0.into_inner();
            let due = |index: usize| if (1..5).contains(&(index % 8)) { word(0, index - 1) } else { word(1, index) };
            assert!(found.into_iter().eq((0..LEN).map(due)));
        }
        let growth = memory("VmHWM") - before;
        eprintln!("memory for a strided message of 64 MiB: {growth:.1} MiB");
        assert!(growth < 16.0);
    });
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn updates_by_the_owner_a_neighbour_and_a_remote_rank_are_exact() {
    on_hosts(Network { hosts: &[0, 0, 2], rate: None }, async |world| {
        check_atomics(world, 3000, MIB_OF_WORDS).await.unwrap();
        check_sweep(world, &sweep()).await.unwrap();

        // The two on one host go on for as long as the remote rank does, so that all three race throughout.
        let window = world.window::<u64>(2).await.unwrap();
        let mut added = 0u64;
        while if world.rank() == 2 { added < 20_000 } else { window.get_into(0, 1, 0u64).await.unwrap() == 0 } {
            window.fetch_add(0, 0, 1).await.unwrap();
            added += 1;
        }
        window.put(0, 1, 1u64).await.unwrap();
        let added = world.allreduce(added, allhands::op::Sum).await.unwrap();
        assert_eq!(window.get_into(0, 0, 0u64).await.unwrap(), added);
    });
}
