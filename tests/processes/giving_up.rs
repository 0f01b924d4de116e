//! Real processes that time calls out and try again.

use std::time::Duration;

use allhands::{Communicator, ErrorKind, Result, op};
use rustix::process::Signal;

use crate::{
    MIB, assert_blames,
    footprint::memory,
    job::{Job, mark, meet, signal, stop, wait_for_mark},
};

const BRIEF: Duration = Duration::from_millis(5);

/// `None` if it was dropped.
async fn gather_briefly(world: &Communicator, way: &str, step: u64) -> Option<Result<Vec<allhands::Data<u64>>>> {
    match way {
        "with_timeout" => Some(world.with_timeout(BRIEF).allgather(step).await),
        "timeout" => tokio::time::timeout(BRIEF, world.allgather(step)).await.ok(),
        _ => tokio::select! {
            outcome = world.allgather(step) => Some(outcome),
            () = tokio::time::sleep(BRIEF) => None,
        },
    }
}

#[test]
fn a_loop_that_tries_again_gathers_one_step_when_the_late_rank_comes() {
    const HASTY_ATTEMPTS: usize = 5;
    Job::of(3).run(async |world| {
        for way in ["with_timeout", "timeout", "select"] {
            if world.rank() == 2 {
                (0..2).for_each(|rank| wait_for_mark(way, rank));
            }
            let mut attempts = 0;
            for step in 0..3 {
                let steps = loop {
                    attempts += 1;
                    let outcome = match world.rank() < 2 && attempts <= HASTY_ATTEMPTS {
                        true => gather_briefly(world, way, step).await,
                        false => Some(world.allgather(step).await),
                    };
                    if attempts == HASTY_ATTEMPTS {
                        // Until a dropped call has been called off, the late rank could finish it.
                        assert!(crate::within(crate::DEADLINE, || world.stats().operations == 0));
                        mark(way);
                    }
                    match outcome {
                        Some(Ok(steps)) => break steps,
                        Some(Err(error)) => {
                            assert!(matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Cancelled), "{error}")
                        }
                        None => {}
                    }
                };
                assert!(steps.iter().all(|other| *other == [step]), "{steps:?}");
            }
            assert_eq!(attempts, HASTY_ATTEMPTS + 3);
        }
    });
}

#[test]
fn sends_that_time_out_unreceived_leave_memory_flat() {
    Job::of(2).run(async |world| {
        if world.rank() == 0 {
            for _ in 0..300 {
                let error = world.with_timeout(Duration::ZERO).send(1, 0, vec![1u8; MIB]).await.unwrap_err();
                assert_blames(&error, ErrorKind::Timeout, 1);
            }
            assert!(memory("VmHWM") < 64.0);
        }
        world.barrier().await.unwrap();
        assert_eq!(world.stats().unmatched_messages, 0);
    });
}

#[test]
fn a_million_calls_given_up_leave_memory_flat() {
    const CALLS: usize = 1_000_000;
    Job::of(2).over("shm").run(async |world| {
        let mut figures = Vec::new();
        for (name, numbers) in [("early", 0..CALLS / 5), ("late", CALLS / 5..CALLS)] {
            for number in numbers.filter(|_| world.rank() == 0) {
                // Rank 1 never uses the scopes.
                match number % 8 {
                    0 => drop(world.scope(number).barrier()),
                    1 => drop(world.scope("again").allgather(number)),
                    2 => drop(world.allreduce(number, op::Sum)),
                    3 => drop(world.request::<u8>(1, 0, number)),
                    4 => drop(world.send(1, 0, world.alloc::<u8>(1 << 17).unwrap()).cancel().await.unwrap_err()),
                    _ => drop(world.recv_into(1, number as u64, [0u8; 8])),
                }
            }
            world.scope(name).barrier().await.unwrap();
            figures.push(memory("RssAnon"));
        }
        eprintln!("memory after a fifth of a million calls given up, and after all: {figures:.1?} MiB");
        assert!(figures[1] - figures[0] < 4.0);
        for _ in (0..CALLS / 8).filter(|_| world.rank() == 1) {
            assert_blames(&world.allreduce(0usize, op::Sum).await.unwrap_err(), ErrorKind::Cancelled, 0);
        }
        assert_eq!(world.allreduce(1usize, op::Sum).await.unwrap(), 2);
    });
}

#[test]
fn a_collective_times_out_though_a_rank_is_stopped_and_is_called_off_when_that_resumes() {
    Job::of(2).run(async |world| {
        world.barrier().await.unwrap();
        meet("linked");
        if world.rank() == 0 {
            stop(1);
            assert_blames(&world.with_timeout(BRIEF).barrier().await.unwrap_err(), ErrorKind::Timeout, 1);
            signal(1, Signal::CONT);
            assert!(crate::within(crate::DEADLINE, || world.stats().operations == 0));
            mark("called off");
        } else {
            wait_for_mark("called off", 0);
            assert_blames(&world.barrier().await.unwrap_err(), ErrorKind::Cancelled, 0);
        }
        world.barrier().await.unwrap();
    });
}
