//! The figures of `stats`, and the same through `metrics`.

use allhands::Communicator;

use crate::{
    DEADLINE, MIB,
    job::{Job, backend, meet},
    within,
};

/// Rank 0 has sent a mebibyte that has been received, and 100 bytes that have not.
async fn send_some(world: &Communicator) {
    if world.rank() == 0 {
        world.send(1, 1, vec![0u8; 100]).await.unwrap();
        world.send(1, 0, vec![0u8; MIB]).await.unwrap();
    } else {
        world.recv(0, 0).await.unwrap();
    }
    meet("sent");
}

#[test]
fn stats_tell_what_has_moved_and_what_waits() {
    Job::of(2).run(async |world| {
        send_some(world).await;
        let (stats, other) = (world.stats(), 1 - world.rank());
        let [link] = &stats.links[..] else { panic!("{stats:?}") };
        let (moved, waiting) = ((link.sent, link.received.total()), (stats.unmatched_messages, stats.unmatched_bytes));
        let bytes = MIB as u64 + 100;
        assert_eq!((moved, waiting), [((bytes, 0), (0, 0)), ((0, bytes), (1, 100))][world.rank()]);
        assert_eq!(link.fragments > 0, world.rank() == 1 && backend() != "shm", "{link:?}");
        meet("counted");

        let _pending = (world.recv(other, 2), world.send(other, 3, vec![0u8; MIB]));
        let _buffer = world.alloc::<u8>(MIB).unwrap();
        assert!(within(DEADLINE, || world.stats().unmatched_messages > stats.unmatched_messages || world.rank() == 0));
        let later = world.stats();
        assert_eq!((later.operations, later.posted_receives, later.links[0].queued_sends), (2, 1, 1));
        assert!(backend() != "shm" || (MIB..=later.arena_size).contains(&later.arena_used), "{later:?}");
        meet("counted again");
    });
}

#[test]
#[cfg(feature = "metrics")]
fn a_recorder_gets_the_figures_of_a_rank_that_makes_no_call() {
    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    Job::of(2).over("tcp").run(async |world| {
        let recorder = DebuggingRecorder::new();
        let snapshots = recorder.snapshotter();
        recorder.install().unwrap();
        send_some(world).await;
        let counter = |bytes: usize| DebugValue::Counter(bytes as u64);
        let expected = match world.rank() {
            0 => vec![("allhands_sent_bytes_total rank=0 peer=1 backend=tcp", counter(MIB + 100))],
            _ => vec![
                ("allhands_received_bytes_total rank=1 peer=0 backend=tcp path=eager", counter(100)),
                ("allhands_received_bytes_total rank=1 peer=0 backend=tcp path=fragments", counter(MIB)),
                ("allhands_unmatched_bytes rank=1", DebugValue::Gauge(100.0.into())),
            ],
        };
        let mut found = Vec::new();
        let has_all = within(DEADLINE, || {
            found.clear();
            for (key, _, _, value) in snapshots.snapshot().into_vec() {
                let labels = key.key().labels().map(|label| format!(" {}={}", label.key(), label.value()));
                found.push((key.key().name().to_owned() + &String::from_iter(labels), value));
            }
            expected.iter().all(|(name, value)| found.iter().any(|found| found.0 == *name && found.1 == *value))
        });
        assert!(has_all, "{found:?}");
        meet("recorded");
    });
}
