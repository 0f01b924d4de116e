//! What is under way on a link follows its bandwidth and delay. The times are those of the model, so they repeat exactly.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures::{SinkExt, TryStreamExt, future::try_join};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_buf, sink};

use super::super::{modelled::Medium, timed::TimedJob};
use crate::{
    Communicator, Data, ErrorKind,
    op::Sum,
    progress::LinkEvents,
    wire::report::{Pending, Work},
};

const MIB: usize = 1 << 20;

fn gigabit(delay_ms: u64) -> Medium {
    Medium { bytes_per_second: 125e6, delay: Duration::from_millis(delay_ms), per_frame: Duration::from_micros(5) }
}

/// The share of the time in which the busiest cable is busy with the `bytes` that it must carry.
fn share(job: &mut TimedJob, bytes: usize, program: impl AsyncFn(&Communicator)) -> f64 {
    gigabit(0).time_for(bytes).div_duration_f64(job.time(program))
}

/// Likewise the second time, when the links have been measured.
fn share_again(job: &mut TimedJob, bytes: usize, program: impl AsyncFn(&Communicator)) -> f64 {
    share(job, bytes, &program);
    share(job, bytes, program)
}

async fn write(mut writer: crate::Writer, mebibytes: usize) {
    let part = vec![7; MIB];
    for _ in 0..mebibytes {
        writer.write_all(&part).await.unwrap();
    }
    writer.shutdown().await.unwrap();
}

async fn read(mut reader: crate::Reader, mebibytes: usize) {
    assert_eq!(copy_buf(&mut reader, &mut sink()).await.unwrap(), (mebibytes * MIB) as u64);
}

#[test]
fn one_stream_fills_a_link_with_a_delay_of_fifty_milliseconds() {
    let share = share(&mut TimedJob::new(2, 1, gigabit(50)), 512 * MIB, async |world| match world.rank() {
        0 => write(world.writer(1, 0), 512).await,
        _ => read(world.reader(0, 0), 512).await,
    });
    assert!(share > 0.8, "{share}");
}

#[test]
fn a_broadcast_stream_fills_the_links_of_eight_hosts() {
    let share = share(&mut TimedJob::new(8, 2, gigabit(1)), 64 * MIB, async |world| match world.rank() {
        0 => write(world.broadcast_writer(), 64).await,
        _ => read(world.broadcast_reader(0), 64).await,
    });
    assert!(share > 0.85, "{share}");
}

#[test]
fn a_shuffle_fills_long_links() {
    let part = Data::from(vec![7u8; MIB / 16]);
    let share = share_again(&mut TimedJob::new(2, 1, gigabit(20)), 128 * MIB, async |world| {
        let (mut sender, receiver) = world.shuffle();
        let send = async {
            for _ in 0..128 * 16 {
                sender.feed((1 - world.rank(), part.clone())).await?;
            }
            sender.close().await
        };
        let (_, bytes) = try_join(send, receiver.try_fold(0, async |sum, (_, it)| Ok(sum + it.len()))).await.unwrap();
        assert_eq!(bytes, 128 * MIB);
    });
    assert!(share > 0.8, "{share}");
}

#[test]
fn the_pieces_of_a_collective_wait_for_no_round_trip() {
    // The first are eager, within the first credit. The second need more credit, and the third are offered.
    for (mebibytes, delay_ms) in [(4, 2), (24, 10), (128, 20)] {
        let mut job = TimedJob::new(2, 1, gigabit(delay_ms));
        let share = share_again(&mut job, mebibytes * MIB, async |world| {
            let sums = world.allreduce(vec![1u32; mebibytes * MIB / 4], Sum).await.unwrap();
            assert!(sums.first() == Some(&2) && sums.last() == Some(&2));
        });
        assert!(share > 0.8, "{mebibytes} MiB: {share}");
    }
}

#[test]
fn a_reader_that_stops_holds_no_more_than_its_window() {
    let mut job = TimedJob::new(2, 1, gigabit(50));
    let (mut writer, mut reader) = (job.worlds[0].writer(1, 0), job.worlds[1].reader(0, 0));
    let ends = RefCell::new((Some(&mut writer), Some(&mut reader)));
    let (written, read) = (Cell::new(0), 200);
    job.time(async |world| {
        if world.rank() == 1 {
            let reader = ends.borrow_mut().1.take().unwrap();
            copy_buf(&mut reader.take((read * MIB) as u64), &mut sink()).await.unwrap();
            return world.send(0, 0, "stopped").await.unwrap();
        }
        let (writer, part) = (ends.borrow_mut().0.take().unwrap(), vec![7; MIB]);
        let write = async {
            loop {
                writer.write_all(&part).await.unwrap();
                written.set(written.get() + 1);
            }
        };
        futures::future::select(std::pin::pin!(write), world.recv(1, 0)).await;
    });
    assert!((read + 16..=read + 33).contains(&written.get()), "{}", written.get());
}

#[test]
fn a_report_shows_a_relayed_reader_waiting_for_the_root_and_the_root_for_nobody() {
    let mut job = TimedJob::new(3, 2, gigabit(1));
    let (writer, readers) = (RefCell::new(None), RefCell::new(Vec::new()));
    job.time(async |world| {
        if world.rank() == 0 {
            let mut own = world.broadcast_writer();
            own.write_all(&vec![7; 6 * MIB]).await.unwrap();
            return *writer.borrow_mut() = Some(own);
        }
        let mut reader = world.broadcast_reader(0);
        reader.read_exact(&mut vec![0; 6 * MIB]).await.unwrap();
        readers.borrow_mut().push(reader);
    });
    for world in &job.worlds {
        let pending = job.engines[world.rank()].report().pending;
        let is_right = |it: &Pending| matches!(it.work, Work::Receive { from: Some(0), .. }) == (world.rank() > 0);
        assert!(pending.iter().all(is_right) && (world.rank() == 0 || !pending.is_empty()), "{pending:?}");
        let is_remote = |it: &Pending| matches!(it.work, Work::Receive { from: Some(2..), .. });
        assert!(!pending.iter().any(is_remote), "{pending:?}");
    }
}

#[test]
fn what_has_reached_a_relay_stays_readable_when_another_rank_shrinks() {
    let mut job = TimedJob::new(3, 1, gigabit(1));
    job.time(async |world| {
        if world.rank() == 0 {
            write(world.broadcast_writer(), 20).await;
            return drop(world.shrink().await.unwrap());
        }
        let reader = world.broadcast_reader(0);
        assert_eq!(world.recv(0, 0).await.unwrap_err().kind(), ErrorKind::Revoked);
        read(reader, 20).await;
        world.shrink().await.unwrap();
    });
}
