//! Four hundred processes, however few the cores.

use std::time::Instant;

use crate::{
    assert_contains, assert_words,
    footprint::memory,
    job::{Job, backend, mark, rank, wait_for_mark},
    words,
};

const RANKS: usize = 400;

#[test]
#[ignore = "starts 400 processes"]
fn four_hundred_ranks_go_round_a_ring_gather_and_leave_within_1024_descriptors() {
    for transport in ["shm", "tcp"] {
        let start = Instant::now();
        Job::of(RANKS).over(transport).descriptors(1024).run(async |world| {
            let (next, previous) = ((rank() + 1) % RANKS, (rank() + RANKS - 1) % RANKS);
            world.barrier().await.unwrap();
            let idle = memory("VmRSS");
            assert!(idle < 16.0, "an idle rank takes {idle} MiB");
            for len in (0..14).map(|power| (1 << power) / 2) {
                assert_words(
                    &world.sendrecv(next, previous, 0, words(rank(), 0, len)).await.unwrap(),
                    previous,
                    0,
                    len,
                );
            }
            let parts = world.allgather(words(rank(), 0, 1 + rank() % 7)).await.unwrap();
            parts.iter().enumerate().for_each(|(rank, part)| assert_words(part, rank, 0, 1 + rank % 7));
            if rank() == 0 {
                eprintln!("an idle rank of {RANKS} takes {idle:.1} MiB over {}", backend());
            }
        });
        println!("{:.1?} in all", start.elapsed());
    }
}

#[test]
#[ignore = "starts 400 processes"]
fn when_one_of_four_hundred_leaves_a_send_out_all_are_told_who_waits_for_whom() {
    Job::of(RANKS).over("shm").descriptors(1024).run(async |world| {
        let (next, previous) = ((rank() + 1) % RANKS, (rank() + RANKS - 1) % RANKS);
        let send = (rank() != 200).then(|| world.send(next, 5, 1u8));
        let receive = world.recv(previous, 5);
        if rank() == 201 {
            (0..RANKS).filter(|&other| other != 201).for_each(|other| wait_for_mark("stuck", other));
            let report = world.diagnose().await.unwrap().to_string();
            eprintln!("{report}");
            assert!(report.starts_with("There is a wait cycle: rank 200 -> rank 201 -> rank 200.\n"));
            assert_contains(&report, "ranks 0-200, 202-399: barrier");
            assert!(report.lines().count() <= 24);
            mark("reported");
            receive.await.unwrap();
            world.barrier().await.unwrap();
        } else {
            receive.await.unwrap();
            let barrier = world.barrier();
            mark("stuck");
            if let Some(send) = send {
                send.await.unwrap();
            } else {
                wait_for_mark("reported", 201);
                world.send(next, 5, 1u8).await.unwrap();
            }
            barrier.await.unwrap();
        }
    });
}
