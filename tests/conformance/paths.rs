//! Which way the bytes travel, by the counters of [`Communicator::links`].
//!
//! All ranks are in one process, which may always attach to itself, so cross-memory attach needs no privilege here.

use std::net::{Ipv4Addr, SocketAddr};

use allhands::{Builder, Communicator, LinkStats, Paths, Rank, Result};
use futures::future::try_join_all;
use socket2::{Domain, Socket, Type};

use crate::harness::{KIB, LARGE, MIB, SMALL, Setup, allocated, builder, check, deliver, on_threads, pattern, run};

/// Several chunks, so that both sides can share the copying.
const BULK: usize = 3 * MIB + 5;

#[derive(Clone, Copy, Debug)]
enum Memory {
    Heap,
    Arena,
}
use Memory::{Arena, Heap};

fn link(world: &Communicator, peer: Rank) -> LinkStats {
    world.links().into_iter().find(|link| link.peer == peer).unwrap()
}

/// The paths that one message takes in a new job, into a target or else as `Data`. No byte may travel twice.
async fn paths_of(builder: Builder, len: usize, source: Memory, target: Option<Memory>) -> Result<Paths> {
    let [sender, receiver] = Setup(builder).job().await?;
    let send = match source {
        Heap => sender.send(1, 0, pattern(0, 0, len)),
        Arena => sender.send(1, 0, allocated(&sender, 0, len)),
    };
    match target {
        None => check(&deliver(send, receiver.recv(0, 0)).await?.data, 0, 0, len),
        Some(Heap) => check(&deliver(send, receiver.recv_into(0, 0, vec![0u8; len])).await?.0, 0, 0, len),
        Some(Arena) => check(&deliver(send, receiver.recv_into(0, 0, receiver.alloc(len)?)).await?.0, 0, 0, len),
    }
    let paths = link(&receiver, 0).received;
    assert_eq!(paths.total(), len as u64, "{source:?} to {target:?}: {paths:?}");
    assert_eq!(link(&sender, 1).received.total(), 0);
    Ok(paths)
}

/// Asserts that every byte of a bulk message is among those that `counted` adds up.
///
/// Where both sides may copy, which of them does how much is a race. So only their sum is certain.
fn bulk_goes(builder: Builder, source: Memory, target: Option<Memory>, counted: fn(Paths) -> u64) {
    run(async move || {
        let paths = paths_of(builder, BULK, source, target).await?;
        assert_eq!(counted(paths), BULK as u64, "{source:?} to {target:?}: {paths:?}");
        Ok(())
    });
}

#[test]
fn a_small_message_is_eager_unless_that_is_switched_off() {
    run(async || {
        for backend in ["shm", "tcp"] {
            assert_eq!(paths_of(builder(backend), SMALL, Heap, None).await?.eager, SMALL as u64);
            assert_eq!(paths_of(builder(backend).eager_limit(0), SMALL, Heap, None).await?.fragments, SMALL as u64);
        }
        Ok(())
    });
}

#[test]
fn a_message_of_64_kib_is_eager_only_from_the_heap() {
    run(async || {
        assert_eq!(paths_of(builder("shm"), 64 * KIB, Heap, None).await?.eager, 64 * KIB as u64);
        assert_eq!(paths_of(builder("shm"), 64 * KIB + 1, Heap, None).await?.eager, 0);
        assert_eq!(paths_of(builder("shm"), 64 * KIB, Arena, None).await?.lent, 64 * KIB as u64);
        Ok(())
    });
}

#[test]
fn arena_memory_received_as_data_is_lent() {
    bulk_goes(builder("shm"), Arena, None, |paths| paths.lent);
    bulk_goes(builder("shm").cma(false), Arena, None, |paths| paths.lent);
}

#[test]
fn between_two_arenas_bytes_are_copied_through_mappings() {
    bulk_goes(builder("shm"), Arena, Some(Arena), |paths| paths.mapped_read + paths.mapped_written);
}

#[test]
fn without_cma_the_side_that_can_map_the_other_copies() {
    bulk_goes(builder("shm").cma(false), Arena, Some(Heap), |paths| paths.mapped_read);
    bulk_goes(builder("shm").cma(false), Heap, Some(Arena), |paths| paths.mapped_written);
    bulk_goes(builder("shm").cma(false), Heap, None, |paths| paths.mapped_written);
}

#[test]
fn with_one_end_in_an_arena_each_side_copies_by_its_own_means() {
    bulk_goes(builder("shm"), Arena, Some(Heap), |paths| paths.mapped_read + paths.cma_written);
    bulk_goes(builder("shm"), Heap, Some(Arena), |paths| paths.cma_read + paths.mapped_written);
}

#[test]
fn between_two_heaps_bytes_are_copied_by_cma() {
    bulk_goes(builder("shm"), Heap, Some(Heap), |paths| paths.cma_read + paths.cma_written);
    bulk_goes(builder("shm").arena_size(0), Arena, None, |paths| paths.cma_read + paths.cma_written);
}

#[test]
fn with_no_direct_path_bytes_go_as_fragments() {
    bulk_goes(builder("shm").cma(false), Heap, Some(Heap), |paths| paths.fragments);
    bulk_goes(builder("shm").cma(false).arena_size(0), Arena, None, |paths| paths.fragments);
    bulk_goes(builder("tcp"), Arena, None, |paths| paths.fragments);
}

#[test]
fn a_link_reports_its_backend_and_its_lowered_limit() {
    run(async || {
        for backend in ["shm", "tcp"] {
            let [world, _other] = Setup(builder(backend).max_msg_size(128)).job().await?;
            let link = link(&world, 1);
            assert_eq!((link.backend, link.max_msg_size), (backend, 128));
        }
        Ok(())
    });
}

#[test]
fn lent_memory_is_reused_only_after_it_is_released() {
    run(async || {
        // Room for a few messages only: without reuse the later ones would come from the heap, and not be lent.
        let [sender, receiver] = Setup(builder("shm").arena_size(4 * MIB)).job().await?;
        let lend = |message| deliver(sender.send(1, 0, allocated(&sender, message, LARGE)), receiver.recv(0, 0));
        let whole = lend(0).await?.data;
        let held = whole.slice(..SMALL);
        drop(whole);
        for message in 1..100 {
            check(&lend(message).await?.data, 0, message, LARGE);
        }
        assert_eq!(held, pattern(0, 0, LARGE)[..SMALL]);
        assert_eq!(link(&receiver, 0).received.lent, 100 * LARGE as u64);
        Ok(())
    });
}

#[test]
fn writing_to_lent_memory_changes_only_a_copy() {
    run(async || {
        let [sender, receiver] = Setup(builder("shm")).job().await?;
        let original = allocated(&sender, 0, LARGE).freeze();
        let lend = || deliver(sender.send(1, 0, &original), receiver.recv(0, 0));
        let (held, changed) = (lend().await?.data, lend().await?.data);
        assert_eq!(link(&receiver, 0).received.lent, 2 * LARGE as u64);
        changed.into_buffer().fill(0);
        check(&original, 0, 0, LARGE);
        original.into_buffer().fill(0);
        check(&held, 0, 0, LARGE);
        Ok(())
    });
}

#[test]
fn messages_held_beyond_the_last_lease_are_copied() {
    const LEASES: usize = 1024;
    const COUNT: usize = LEASES + 200;
    const LEN: usize = 16 * KIB;
    run(async || {
        let [sender, receiver] = Setup(builder("shm").eager_limit(0)).job().await?;
        let lend = |message| deliver(sender.send(1, 0, allocated(&sender, message, LEN)), receiver.recv(0, 0));
        let mut held = Vec::new();
        for message in 0..COUNT {
            held.push(lend(message).await?.data);
        }
        held.iter().enumerate().for_each(|(message, data)| check(data, 0, message, LEN));
        let paths = link(&receiver, 0).received;
        assert_eq!((paths.lent, paths.total()), ((LEASES * LEN) as u64, (COUNT * LEN) as u64));

        drop(held);
        check(&lend(COUNT).await?.data, 0, COUNT, LEN);
        assert_eq!(link(&receiver, 0).received.lent, paths.lent + LEN as u64, "released leases are used again");
        Ok(())
    });
}

#[test]
fn a_small_message_overtakes_the_fragments_of_a_large_one() {
    const LEN: usize = 32 * MIB;
    /// Far more than the ring or the sockets hold.
    const IN_FLIGHT: u64 = 8 * MIB as u64;
    for builder in [builder("shm").cma(false), builder("tcp").socket_buffer(128 * KIB)] {
        run(async || {
            let [sender, receiver] = Setup(builder).job().await?;
            let (large, small) = (receiver.recv_into(0, 0, vec![0u8; LEN]), receiver.recv(0, 1));
            let (flowing, passing) = (large.progress(), small.progress());
            let send_large = sender.send(1, 0, pattern(0, 0, LEN));
            while flowing.done() == 0 {
                std::thread::yield_now();
            }
            let send_small = sender.send(1, 1, pattern(0, 1, SMALL));
            // Counted in bytes and read in this order, no delay of this thread can make the small one look late.
            let limit = flowing.done() + IN_FLIGHT;
            while let (ahead, 0) = (flowing.done(), passing.done()) {
                assert!(ahead <= limit, "the small message is still behind {ahead} bytes");
                std::thread::yield_now();
            }
            check(&deliver(send_small, small).await?.data, 0, 1, SMALL);
            check(&deliver(send_large, large).await?.0, 0, 0, LEN);
            Ok(())
        });
    }
}

#[test]
fn one_job_mixes_shm_and_tcp_pair_by_pair() {
    const TRANSPORTS: [&[&str]; 4] = [&["shm", "tcp"], &["tcp"], &["shm", "tcp"], &["shm", "tcp"]];
    run(async || {
        // Bound but not listening: rank 0 can listen on the port, and the kernel gives it to nobody else meanwhile.
        let reservation = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        reservation.set_reuse_address(true).unwrap();
        reservation.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let address = reservation.local_addr().unwrap().as_socket().unwrap();
        let common = builder("tcp").size(4).rendezvous(address.to_string()).secret(allhands::new_secret()?);
        let job =
            try_join_all((0..4).map(|rank| common.clone().rank(rank).transports(TRANSPORTS[rank]).join())).await?;

        on_threads(job, async |world| {
            let me = world.rank();
            let parts = world.allgather(allocated(world, 0, LARGE)).await?;
            (0..4).for_each(|rank| check(&parts[rank], rank, 0, LARGE));
            for peer in (0..4).filter(|&peer| peer != me) {
                let LinkStats { backend, received, .. } = link(world, peer);
                let shares = me != 1 && peer != 1;
                assert_eq!(backend, if shares { "shm" } else { "tcp" }, "from {me} to {peer}");
                assert_eq!(if shares { received.lent } else { received.fragments }, LARGE as u64, "{received:?}");
            }
            world.barrier().await
        })
    });
}

#[test]
fn medium_heap_messages_keep_their_order_whichever_way_each_goes() {
    run(async || {
        let [sender, receiver] = Setup(builder("shm")).job().await?;
        // Together they are more than the ring holds, and more than the sender has credit for.
        let len = |message: usize| [16 * KIB + 1, 64 * KIB, SMALL, 64 * KIB + 1][message % 4];
        let sends = try_join_all((0..400).map(|message| sender.send(1, 0, pattern(0, message, len(message)))));
        for message in 0..400 {
            check(&receiver.recv(0, 0).await?.data, 0, message, len(message));
        }
        assert_eq!(link(&receiver, 0).received.total(), (0..400).map(len).sum::<usize>() as u64);
        sends.await.map(drop)
    });
}
