//! A rank is stopped, and the others are told which. One that is only busy is not suspected.

use std::{
    thread,
    time::{Duration, Instant},
};

use allhands::{Communicator, ErrorKind::PeerFailed, Layout, Rank, op};
use futures::StreamExt;
use rustix::process::Signal;

use crate::{
    MIB, MIB_OF_WORDS, assert_blames, assert_contains, assert_words, command,
    failing::{ENDLESS, endless_message, messages_go_on},
    hosts::{Network, on_hosts_with},
    job::{Job, backend, mark, meet, published, rank, signal, stop, wait_for_first_bytes, wait_for_mark},
    words,
};

/// Short, yet far longer than a loaded machine keeps a thread waiting.
pub const TIMEOUT: Duration = Duration::from_millis(1500);

pub fn impatient(size: usize) -> Job {
    Job::of(size).with("ALLHANDS_PEER_TIMEOUT", humantime::format_duration(TIMEOUT))
}

async fn assert_expelled(world: &Communicator) {
    // What the others sent before they cut it off comes first.
    world.failures().next().await.unwrap();
    assert_put_out(&world.recv((world.rank() + 1) % world.size(), 77).await.unwrap_err());
    assert_put_out(&world.barrier().await.unwrap_err());
    assert_eq!(world.agree(true).await.unwrap_err().kind(), PeerFailed);
    assert_eq!(world.shrink().await.unwrap_err().kind(), PeerFailed);
}

#[track_caller]
pub fn assert_put_out(error: &allhands::Error) {
    assert_eq!(error.kind(), PeerFailed, "{error}");
    assert_contains(&error.to_string(), "put out of the job");
}

#[test]
fn a_stopped_rank_is_named_at_every_stage_and_gets_errors_when_it_resumes() {
    const SLEEPER: Rank = 5;
    impatient(8).run(async |world| {
        let window = world.expose(words(world.rank(), 0, 10)).await.unwrap();
        let offered = (world.rank() == SLEEPER).then(|| world.send(6, 0, words(SLEEPER, 0, MIB_OF_WORDS)));
        if world.rank() == 6 {
            world.probe(SLEEPER, 0).await.unwrap();
        }
        meet("ready");
        if let Some(offered) = offered {
            wait_for_mark("recovered", 0);
            let error = offered.await.unwrap_err();
            assert_put_out(&error);
            assert_eq!((error.ranks(), world.failures().next().await), (&[SLEEPER][..], Some(SLEEPER)));
            return assert_expelled(world).await;
        }
        stop(SLEEPER);
        let start = Instant::now();
        let error = match world.rank() {
            // These two have no link to it.
            0 => world.recv(SLEEPER, 0).await.unwrap_err(),
            2 => world.send(SLEEPER, 0, 1u8).await.unwrap_err(),
            1 => world.send(SLEEPER, 0, words(1, 0, MIB_OF_WORDS)).await.unwrap_err(),
            3 => world.recv_into(SLEEPER, 0, vec![0u8; 9]).await.unwrap_err(),
            4 => window.get(SLEEPER, 0, 10).await.unwrap_err(),
            _ => world.barrier().await.unwrap_err(),
        };
        eprintln!("a stop was noticed after {:.2?}, with a timeout of {TIMEOUT:?}", start.elapsed());
        assert_blames(&error, PeerFailed, SLEEPER);
        assert_eq!(error.take_buffer::<Vec<u8>>().is_some(), world.rank() == 3);
        assert_eq!(world.failures().next().await, Some(SLEEPER));
        messages_go_on(world, SLEEPER).await;
        assert!(world.agree(true).await.unwrap());
        let survivors = world.shrink().await.unwrap();
        assert_eq!(survivors.allreduce([1u32], op::Sum).await.unwrap(), [7]);
        if world.rank() == 0 {
            mark("recovered");
            signal(SLEEPER, Signal::CONT);
        }
    });
}

#[test]
fn of_two_ranks_the_one_that_was_cut_off_does_not_go_on_though_it_is_the_lowest() {
    impatient(2).run(async |world| {
        meet("joined");
        if world.rank() == 0 {
            wait_for_mark("gave up", 1);
            return assert_expelled(world).await;
        }
        stop(0);
        let error = world.shrink().await.unwrap_err();
        assert_blames(&error, PeerFailed, 0);
        assert_contains(&error.to_string(), "no majority");
        mark("gave up");
        signal(0, Signal::CONT);
        wait_for_mark("finished", 0);
    });
}

/// Rank 1 sends to rank 0. One of them is stopped once the first bytes are in, and resumes after it was cut off.
fn stop_mid_transfer(sleeper: Rank) {
    impatient(2).run(async |world| {
        let (other, is_sleeper) = (1 - world.rank(), world.rank() == sleeper);
        let error = if world.rank() == 0 {
            let receive = world.recv_into(1, 0, vec![0u64; ENDLESS]);
            wait_for_first_bytes(&receive);
            stop(sleeper);
            receive.await.map(drop).unwrap_err()
        } else {
            // Only its sender can copy a message with a gap. A receiver could finish any other while its sender sleeps.
            let halves = Layout::vector(0, 2, ENDLESS / 2 - usize::from(is_sleeper), ENDLESS / 2).unwrap();
            world.send(0, 0, halves.over(endless_message(1))).await.unwrap_err()
        };
        if is_sleeper {
            assert_put_out(&error);
            assert_eq!(error.ranks(), [sleeper], "it is told, though its link was full: {error}");
            return assert_expelled(world).await;
        }
        assert_blames(&error, PeerFailed, other);
        // Whatever comes back, and whatever is allocated next, must be out of the sleeper's reach.
        let target = error.take_buffer::<Vec<u64>>();
        assert!(target.is_some() || world.rank() == 1 || backend() != "tcp");
        let mut reused = target.unwrap_or_else(|| vec![0; ENDLESS]);
        let ends = [0..32 * MIB_OF_WORDS, ENDLESS - 32 * MIB_OF_WORDS..ENDLESS];
        ends.iter().for_each(|end| reused[end.clone()].fill(7));
        signal(sleeper, Signal::CONT);
        wait_for_mark("finished", sleeper);
        assert!(ends.into_iter().all(|end| reused[end].iter().all(|&word| word == 7)));
    });
}

#[test]
fn a_sender_stopped_mid_transfer_writes_nothing_that_is_reused() {
    stop_mid_transfer(1);
}

#[test]
fn a_receiver_stopped_mid_transfer_is_named() {
    stop_mid_transfer(0);
}

#[test]
fn a_shutdown_does_not_wait_for_a_stopped_rank() {
    impatient(2).run(async |world| {
        meet("joined");
        if world.rank() == 0 {
            stop(1);
            world.shutdown().await.unwrap();
            signal(1, Signal::CONT);
            mark("left");
        }
        wait_for_mark("left", 0);
    });
}

#[test]
fn a_rank_whose_every_driver_is_inside_an_operator_is_not_suspected() {
    impatient(2).run(async |world| {
        let slow = op::from_fn(|left: u32, right: u32| {
            thread::sleep(TIMEOUT * 4 / 3);
            left + right
        });
        let sum = world.allreduce([1], slow);
        // The background thread takes the operator on, and then this one is blocked too.
        thread::sleep(TIMEOUT * 4 / 3);
        assert_eq!(sum.await.unwrap(), [2]);
        world.barrier().await.unwrap();
    });
}

#[test]
fn a_job_that_is_suspended_and_resumed_suspects_nobody() {
    impatient(6).run(async |world| {
        let far = (rank() + 3) % 6;
        let waiting = world.recv_as::<u64>(far, 0);
        meet("waiting");
        if rank() == 0 {
            let pids = Vec::from_iter((0..6).map(|rank| published("pid", rank))).join(" ");
            let script = format!("kill -STOP {pids}; sleep {}; kill -CONT {pids}", (TIMEOUT * 4 / 3).as_secs_f32());
            assert!(command("sh").args(["-c", &script]).status().unwrap().success());
        }
        meet("resumed");
        world.send(far, 0, words(rank(), 0, 3)).await.unwrap();
        assert_words(&waiting.await.unwrap().data, far, 0, 3);
        // Long enough for the first ticks after the gap.
        thread::sleep(TIMEOUT / 4);
        world.barrier().await.unwrap();
    });
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn a_link_that_is_full_for_several_timeouts_is_not_suspected() {
    on_hosts_with(impatient(2), Network { hosts: &[0, 1], rate: Some("8mbit") }, async |world| {
        let mut noise = vec![0; 4 * MIB];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        assert!(world.sendrecv(1 - rank(), 1 - rank(), 0, &noise).await.unwrap() == noise);
    });
}

#[test]
fn a_rank_whose_log_is_blocked_is_not_suspected() {
    impatient(2).over("shm").with("ALLHANDS_STALL_WARNING", "100ms").run(async |world| {
        if world.rank() == 0 {
            let never_ready = || -> std::io::Sink {
                mark("blocked");
                loop {
                    thread::park();
                }
            };
            tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(never_ready).init();
        } else {
            wait_for_mark("blocked", 0);
            thread::sleep(2 * TIMEOUT);
        }
        world.barrier().await.unwrap();
    });
}

#[test]
fn a_rank_that_is_out_of_descriptors_says_so_and_stays_in_the_job() {
    for backend in ["shm", "tcp"] {
        impatient(6).over(backend).descriptors(200).run(async |world| {
            // The dials that lost may still be closing.
            thread::sleep(Duration::from_millis(500));
            let hoard =
                Vec::from_iter((0..).map_while(|_| std::fs::File::open("/dev/null").ok().filter(|_| rank() == 3)));
            // Marks need descriptors, and a collective may need new links. Neighbours have theirs already.
            let meet_by_ring = async || {
                for _ in 0..6 {
                    world.sendrecv((rank() + 1) % 6, (rank() + 5) % 6, 1, 0u8).await.unwrap();
                }
            };
            meet_by_ring().await;
            if rank() == 0 {
                let error = world.send(3, 0, 1u8).await.unwrap_err();
                assert_blames(&error, allhands::ErrorKind::Io, 3);
                assert_contains(&error.to_string(), "out of descriptors");
            }
            meet_by_ring().await;
            drop(hoard);
            meet_by_ring().await;
            world.sendrecv((rank() + 3) % 6, (rank() + 3) % 6, 0, 2u8).await.map(|data| assert_eq!(data, [2])).unwrap();
        });
    }
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn a_route_that_is_down_for_a_moment_costs_no_rank() {
    on_hosts_with(Job::of(6), Network { hosts: &[0, 1, 1, 1, 1, 1], rate: None }, async |world| {
        if rank() == 0 {
            crate::hosts::run("ip", "route add unreachable 10.0.0.2");
            let send = world.send(3, 0, 1u8);
            thread::sleep(Duration::from_millis(600));
            crate::hosts::run("ip", "route delete unreachable 10.0.0.2");
            send.await.unwrap();
        }
        world.barrier().await.unwrap();
        assert!(world.agree(true).await.unwrap());
    });
}
