//! Collectives against a serial reference, in jobs of each size that selects another algorithm.

use std::sync::atomic::{AtomicUsize, Ordering};

use allhands::{Any, Communicator, Data, Layout, Result};
use bytemuck::{cast_slice, pod_collect_to_vec};
use futures::{FutureExt, future::try_join};

use crate::{
    harness::{KIB, LARGE, SMALL, Setup, allocated, check, pattern},
    reference::{Case, Verb},
};

over_every_setup![
    every_collective_equals_a_serial_reference,
    subgroups_run_collectives_side_by_side,
    no_rank_passes_a_barrier_before_all_have_reached_it,
    allgather_gives_every_rank_every_part_however_uneven,
    allgather_in_place_puts_every_part_in_its_place,
    two_ranks_swap_their_parts_though_only_one_has_a_layout,
    large_parts_are_gathered_from_the_heap_and_from_alloc,
    gathered_parts_keep_their_element_type,
    collectives_pair_up_in_call_order_among_clones,
    collectives_and_messages_never_match_each_other,
];

async fn in_jobs_of_every_size(setup: Setup, main: impl AsyncFn(&Communicator) -> Result<()> + Sync) -> Result<()> {
    for ranks in [1, 2, 3, 5, 8, 17] {
        setup.each_rank(ranks, &main).await?;
    }
    Ok(())
}

#[track_caller]
fn check_parts(world: &Communicator, parts: &[Data], message: usize, len_at: impl Fn(usize) -> usize) {
    assert_eq!(parts.len(), world.size());
    for (rank, part) in parts.iter().enumerate() {
        check(part, rank, message, len_at(rank));
    }
}

/// Gathers parts of `len` bytes within a `Vec`, and then within a `Buffer`.
async fn gather_in_place(world: &Communicator, len: usize) -> Result<()> {
    let place = |rank| rank * len..(rank + 1) * len;
    let (mut heap, mut shared) = (vec![0; len * world.size()], world.alloc(len * world.size())?);
    heap[place(world.rank())].copy_from_slice(&pattern(world.rank(), 0, len));
    shared[place(world.rank())].copy_from_slice(&pattern(world.rank(), 1, len));
    let (heap, shared) = (world.allgather_in_place(heap).await?, world.allgather_in_place(shared).await?);
    assert_eq!([heap.len(), shared.len()], [len * world.size(); 2]);
    for rank in 0..world.size() {
        check(&heap[place(rank)], rank, 0, len);
        check(&shared[place(rank)], rank, 1, len);
    }
    Ok(())
}

async fn every_collective_equals_a_serial_reference(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        // The longest is past the cut-overs, and does not divide among the ranks.
        let lengths = [0, world.size() - 1, 601, if world.size() > 3 { 1100 * world.size() + 1 } else { 70_001 }];
        for (index, (len, verb)) in lengths.into_iter().flat_map(|len| Verb::ALL.map(|verb| (len, verb))).enumerate() {
            // Among many ranks, each verb takes one kind of element and memory. Fewer ranks cover the rest.
            for kind in if world.size() > 3 { index..index + 1 } else { 0..4 } {
                let (root, ordered, shared) = (index % world.size(), kind & 1 != 0, kind & 2 != 0);
                Case { verb, root, len, ordered, shared }.check(world).await?;
            }
        }
        Ok(())
    };
    in_jobs_of_every_size(setup, main).await
}

async fn subgroups_run_collectives_side_by_side(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        let (row, column) = (world.rank() / 3, world.rank() % 3);
        let (across, down) = (world.split(row, 2 - column).await?, world.split(("column", column), 0).await?);
        assert_eq!(across.members(), [2, 1, 0].map(|column| 3 * row + column));
        assert_eq!(down.members(), [column, 3 + column]);
        assert_eq!(world.split_by_host().await?.members(), world.members());
        for verb in Verb::ALL {
            let case = Case { verb, root: 1, len: 5003, ordered: true, shared: false };
            try_join(case.check(&across), case.check(&down)).await?;
        }
        world.barrier().await
    };
    setup.each_rank(6, main).await
}

async fn no_rank_passes_a_barrier_before_all_have_reached_it(setup: Setup) -> Result<()> {
    for ranks in [1, 2, 3, 5, 8, 17] {
        let arrivals = AtomicUsize::new(0);
        let main = async |world: &Communicator| {
            for round in 1..=5 {
                if world.rank() == round % ranks {
                    std::thread::sleep(std::time::Duration::from_millis(2));
                }
                arrivals.fetch_add(1, Ordering::SeqCst);
                world.barrier().await?;
                assert!(arrivals.load(Ordering::SeqCst) >= round * ranks);
            }
            Ok(())
        };
        setup.each_rank(ranks, main).await?;
    }
    Ok(())
}

async fn allgather_gives_every_rank_every_part_however_uneven(setup: Setup) -> Result<()> {
    let shapes: [fn(usize) -> usize; 6] = [
        |_| 0,
        |_| 1,
        |rank| rank * 7,
        |rank| 4 * KIB - 1 + rank % 3,
        |rank| [20 * KIB + rank, 0, SMALL][rank % 3],
        |rank| 9 * KIB + rank,
    ];
    let main = async |world: &Communicator| {
        for (i, len_at) in shapes.into_iter().enumerate() {
            let parts = world.allgather(pattern(world.rank(), i, len_at(world.rank()))).await?;
            check_parts(world, &parts, i, len_at);
        }
        Ok(())
    };
    in_jobs_of_every_size(setup, main).await
}

async fn two_ranks_swap_their_parts_though_only_one_has_a_layout(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        for len in [20_000, 1 << 16, (1 << 16) + 8] {
            let (own, all) = (pattern(world.rank(), 0, len), [pattern(0, 0, len), pattern(1, 0, len)].concat());
            let gathered = if world.rank() == 0 {
                world.allgather_in_place(own.repeat(2)).await?
            } else {
                let (layout, mut buffer) = (Layout::vector(0, len / 4, 8, 16)?, vec![0; 4 * len]);
                layout.unpack(&own.repeat(2), &mut buffer)?;
                layout.pack(&world.allgather_in_place(layout.over(buffer)).await?.into_inner())?.to_vec()
            };
            assert!(gathered == all, "{len}");
        }
        Ok(())
    };
    setup.each_rank(2, main).await
}

async fn allgather_in_place_puts_every_part_in_its_place(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        for len in [0, 1, world.size() + 1, 4 * KIB, 4 * KIB + 1, 9 * KIB + 1] {
            gather_in_place(world, len).await?;
        }
        Ok(())
    };
    in_jobs_of_every_size(setup, main).await
}

async fn large_parts_are_gathered_from_the_heap_and_from_alloc(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        // The bytes that travel grow with the square of the size.
        let len = (8 * LARGE / world.size().pow(2)).max(17 * KIB);
        let (me, len_at) = (world.rank(), |rank| len + rank);
        check_parts(world, &world.allgather(pattern(me, 0, len_at(me))).await?, 0, len_at);
        check_parts(world, &world.allgather(allocated(world, 1, len_at(me))).await?, 1, len_at);
        gather_in_place(world, len).await
    };
    in_jobs_of_every_size(setup, main).await
}

async fn gathered_parts_keep_their_element_type(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        let me = world.rank();
        let words: Vec<u64> = pod_collect_to_vec(&pattern(me, 0, 8 * me));
        for (rank, part) in world.allgather(&words).await?.iter().enumerate() {
            check(cast_slice(part), rank, 0, 8 * rank);
        }
        let mut halves = [0.0; 5];
        halves[me] = me as f64 / 2.0;
        assert_eq!(world.allgather_in_place(halves).await?, [0.0, 0.5, 1.0, 1.5, 2.0]);
        Ok(())
    };
    setup.each_rank(5, main).await
}

async fn collectives_pair_up_in_call_order_among_clones(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        let (me, clone) = (world.rank(), world.clone());
        let len = |i: usize| [30 * KIB, SMALL, 0][i % 3];
        let start = |i: usize| [world, &clone][(i + me) % 2].allgather(pattern(me, i, len(i)));
        let mut started: Vec<_> = (0..9).map(|i| (i, start(i))).collect();
        started.rotate_left(2 * me);
        for (i, gather) in started {
            check_parts(world, &gather.await?, i, |_| len(i));
        }
        Ok(())
    };
    setup.each_rank(3, main).await
}

async fn collectives_and_messages_never_match_each_other(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        let (me, other) = (world.rank(), 1 - world.rank());
        let mut anything = world.recv(Any, Any);
        check_parts(world, &world.allgather(pattern(me, 0, SMALL)).await?, 0, |_| SMALL);
        assert!((&mut anything).now_or_never().is_none());
        drop(anything);
        world.barrier().await?;

        // Its tag is the number of the next collective.
        let send = world.send(other, 2, pattern(me, 1, SMALL));
        check_parts(world, &world.allgather(pattern(me, 2, SMALL)).await?, 2, |_| SMALL);
        check(&world.recv(other, 2).await?.data, other, 1, SMALL);
        send.await
    };
    setup.each_rank(2, main).await
}
