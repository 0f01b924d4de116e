//! A rank that resumes after it was cut off still maps its neighbours' windows, and must not change them.

use allhands::{Communicator, ErrorKind::PeerFailed, Layout, Operation, Window, op};
use futures::{StreamExt, executor::block_on};
use rustix::process::Signal;

use crate::{
    MIB_OF_WORDS,
    job::{mark, signal, wait_for_mark},
    silence::impatient,
};

const SLEEPER: usize = 2;
/// Too long to be copied within the call, unless it is borrowed.
const LONG: usize = MIB_OF_WORDS / 2;
static ONES: [u64; LONG] = [1; LONG];

type Write = fn(&Window<u64>) -> allhands::Result<()>;

/// Every way to write to rank 0's part. Each leaves something else than zeros.
const WRITES: [Write; 9] = [
    |window| finish(window.put(0, 0, 1u64)),
    |window| finish(window.put(0, 0, &ONES[..LONG / 8])),
    |window| finish(window.put(0, 0, &ONES[..])),
    |window| finish(window.put(0, 0, ONES.to_vec())),
    |window| finish(window.put(0, 0, Layout::vector(0, 1000, 1, 2)?.over(&ONES[..]))),
    |window| finish(window.accumulate(0, 0, &ONES[..1000], op::Sum)),
    |window| finish(window.accumulate(0, 0, ONES[..LONG / 2].to_vec(), op::Sum)),
    |window| finish(window.fetch_add(0, 0, 1)),
    |window| finish(window.compare_and_swap(0, 0, 0, 1)),
];

fn finish<T>(operation: Operation<T>) -> allhands::Result<()> {
    block_on(operation).map(drop)
}

/// Shrinks the sleeper away, clears rank 0's part, lets the sleeper resume, and finds the part still clear.
async fn survive(world: &Communicator, window: &Window<u64>) {
    assert_eq!(world.failures().next().await, Some(SLEEPER));
    let survivors = world.shrink().await.unwrap();
    if world.rank() == 1 {
        window.put(0, 0, vec![0u64; LONG]).await.unwrap();
        signal(SLEEPER, Signal::CONT);
    }
    wait_for_mark("refused", SLEEPER);
    assert!(window.get(0, 0, LONG).await.unwrap() == vec![0; LONG], "the part has changed");
    survivors.barrier().await.unwrap();
}

#[test]
fn every_write_of_a_rank_that_was_shrunk_away_fails_and_changes_nothing() {
    impatient(3).over("shm").run(async |world| {
        let window = world.window::<u64>(LONG).await.unwrap();
        if world.rank() != SLEEPER {
            return survive(world, &window).await;
        }
        // A signal to the whole process would let this thread run on for a moment.
        signal_hook::low_level::raise(libc::SIGSTOP).unwrap();
        let outcomes = WRITES.map(|write| write(&window).map_err(|error| error.kind()));
        mark("refused");
        assert_eq!(outcomes, [Err(PeerFailed); WRITES.len()]);
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "needs restartable sequences: glibc 2.35 and Linux 4.18"]
fn a_rank_that_is_stopped_in_the_middle_of_its_writes_does_not_finish_them() {
    impatient(3).over("shm").run(async |world| {
        let window = &world.window::<u64>(LONG).await.unwrap();
        if world.rank() != SLEEPER {
            (0..WRITES.len()).for_each(|number| wait_for_mark(&format!("writing {number}"), SLEEPER));
            if world.rank() == 0 {
                crate::job::stop(SLEEPER);
            }
            return survive(world, window).await;
        }
        std::thread::scope(|threads| {
            for (number, write) in WRITES.into_iter().enumerate() {
                threads.spawn(move || {
                    mark(&format!("writing {number}"));
                    let error = std::iter::repeat_with(|| write(window)).find_map(Result::err).unwrap();
                    assert_eq!(error.kind(), PeerFailed, "{error}");
                });
            }
        });
        mark("refused");
    });
}
