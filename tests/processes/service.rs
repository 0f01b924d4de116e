//! Streams, shuffles and requests at length, and with a rank that dies.

use std::io;

use allhands::{Data, Error, ErrorKind};
use futures::{SinkExt, StreamExt, TryStreamExt, future::join};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};

use crate::{
    MIB, MIB_OF_WORDS, assert_blames, assert_words,
    footprint::memory,
    job::{Job, kill, meet, wait_to_be_killed},
    received_from, words,
};

/// The parts of a long transfer repeat this many, which is quicker than making each.
const CYCLE: usize = 7;

fn assert_small_peak(of: &str) {
    let peak = memory("VmHWM");
    eprintln!("peak memory of {of}: {peak:.1} MiB");
    assert!(peak < 256.0);
}

fn stream_in_bounded_memory(job: Job, mebibytes: usize) {
    job.run(async |world| {
        let cycle = words(0, 0, CYCLE * MIB_OF_WORDS);
        let cycle: &[u8] = bytemuck::cast_slice(&cycle);
        if world.rank() == 0 {
            let mut writer = world.writer(1, 0);
            for part in cycle.chunks(MIB).cycle().take(mebibytes) {
                writer.write_all(part).await.unwrap();
            }
            writer.shutdown().await.unwrap();
        } else {
            let (mut reader, mut done) = (world.reader(0, 0), 0);
            while let part @ [_, ..] = reader.fill_buf().await.unwrap() {
                let len = part.len();
                assert!(*part == cycle[done % cycle.len()..][..len], "wrong after byte {done}");
                reader.consume(len);
                done += len;
            }
            assert_eq!(done, mebibytes * MIB);
        }
        assert_small_peak("a stream");
    });
}

/// Each of two ranks sends half of it, mostly to the other.
fn shuffle_in_bounded_memory(job: Job, mebibytes: usize) {
    job.run(async |world| {
        let cycles = [0, 1].map(|rank| Vec::from_iter((0..CYCLE).map(|part| words(rank, part, MIB_OF_WORDS))));
        let destination = |from: usize, part: usize| if part.is_multiple_of(10) { from } else { 1 - from };
        let (rank, (mut sender, mut receiver)) = (world.rank(), world.shuffle::<u64>());
        let send = async {
            for part in 0..mebibytes / 2 {
                sender.feed((destination(rank, part), Data::from(cycles[rank][part % CYCLE].clone()))).await.unwrap();
            }
            sender.close().await.unwrap();
        };
        let receive = async {
            let mut due = [0, 1].map(|from| (0..mebibytes / 2).filter(move |&part| destination(from, part) == rank));
            while let Some((from, data)) = receiver.try_next().await.unwrap() {
                assert!(data == cycles[from][due[from].next().unwrap() % CYCLE]);
            }
            assert_eq!(due.map(Iterator::count), [0, 0]);
        };
        join(send, receive).await;
        assert_small_peak("a shuffle");
    });
}

#[test]
fn a_gibibyte_streams_and_shuffles_in_bounded_memory() {
    stream_in_bounded_memory(Job::of(2), 1 << 10);
    shuffle_in_bounded_memory(Job::of(2), 1 << 10);
}

#[test]
#[ignore = "moves 80 GiB"]
fn twenty_gibibytes_stream_and_shuffle_in_bounded_memory() {
    for backend in ["shm", "tcp"] {
        stream_in_bounded_memory(Job::of(2).over(backend), 20 << 10);
        shuffle_in_bounded_memory(Job::of(2).over(backend), 20 << 10);
    }
}

#[test]
fn a_hundred_thousand_abandoned_requests_leave_memory_flat() {
    const ANSWERED: u64 = 0;
    const UNSERVED: u64 = 1;
    const BATCH: usize = 500;
    Job::of(2).run(async |world| {
        let server =
            world.requests::<u8>(ANSWERED).for_each(async |(request, responder)| responder.reply(request.data));
        let server = tokio::spawn(server);
        let abandon = async |count: usize| {
            for _ in 0..count / BATCH {
                let other = 1 - world.rank();
                let ask =
                    |number: usize| world.request::<u8>(other, [ANSWERED, UNSERVED][number % 2], &[7u8; 1000][..]);
                // Some are dropped at once, and the others once they have been answered or have arrived.
                (0..BATCH / 2).map(ask).for_each(drop);
                let late = Vec::from_iter((0..BATCH / 2).map(ask));
                assert_eq!(ask(0).await.unwrap(), [7; 1000]);
                drop(late);
            }
            world.barrier().await.unwrap();
            memory("VmRSS")
        };
        let (early, late) = (abandon(20_000).await, abandon(100_000).await);
        eprintln!("memory after 20,000 abandoned requests: {early:.1} MiB; after 100,000 more: {late:.1} MiB");
        // Less than 42 bytes a request.
        assert!(late - early < 4.0);
        server.abort();
    });
}

#[test]
fn the_death_of_a_rank_is_an_error_at_the_other_end_of_all_its_streams() {
    Job::of(2).losing(&[1]).run(async |world| {
        let other = 1 - world.rank();
        let (mut writer, mut reader) = (world.writer(other, 0), world.reader(other, 0));
        let (mut sender, mut receiver) = world.shuffle::<u64>();
        writer.write_u8(7).await.unwrap();
        sender.send((other, words(world.rank(), 0, 5).into())).await.unwrap();
        assert_eq!(reader.read_u8().await.unwrap(), 7);
        assert_words(&receiver.try_next().await.unwrap().unwrap().1, other, 0, 5);
        meet("begun");
        if world.rank() == 1 {
            wait_to_be_killed();
        }
        kill(1);
        let inner = |error: io::Error| error.downcast::<Error>().unwrap();
        for error in [
            inner(reader.read_to_end(&mut Vec::new()).await.unwrap_err()),
            inner(tokio::io::copy(&mut tokio::io::repeat(0), &mut writer).await.unwrap_err()),
            receiver.try_next().await.unwrap_err(),
            sender.close().await.unwrap_err(),
        ] {
            assert_blames(&error, ErrorKind::PeerFailed, 1);
        }
    });
}

#[test]
fn a_server_and_a_broadcast_outlive_a_rank_that_dies() {
    const LEN: usize = 20 * MIB_OF_WORDS;
    Job::of(3).losing(&[2]).run(async |world| {
        let whole = words(0, 0, LEN);
        if world.rank() == 0 {
            let (mut writer, mut requests) = (world.broadcast_writer(), world.requests::<u8>(0));
            let (head, tail) = bytemuck::cast_slice(&whole).split_at(1);
            writer.write_all(head).await.unwrap();
            let (request, responder) = requests.next().await.unwrap();
            assert_eq!(request.source, 2);
            meet("begun");
            kill(2);
            responder.cancelled().await;
            writer.write_all(tail).await.unwrap();
            writer.shutdown().await.unwrap();
            return requests.next().await.unwrap().1.reply("still here");
        }
        let mut reader = world.broadcast_reader(0);
        reader.fill_buf().await.unwrap();
        let _request = (world.rank() == 2).then(|| world.request::<u8>(0, 0, ""));
        meet("begun");
        if world.rank() == 2 {
            wait_to_be_killed();
        }
        let mut found = Vec::new();
        reader.read_to_end(&mut found).await.unwrap();
        assert!(found == bytemuck::cast_slice::<_, u8>(&whole));
        assert_eq!(world.request::<u8>(0, 0, "").await.unwrap(), *b"still here");
        assert_blames(&world.request::<u8>(2, 0, "").await.unwrap_err(), ErrorKind::PeerFailed, 2);
    });
}

#[test]
fn a_flood_that_nobody_receives_leaves_credit_for_the_messages_of_another_tag() {
    const ROUND_TRIPS: u64 = 5000;
    Job::of(2).run(async |world| {
        let other = 1 - world.rank();
        let flood = Vec::from_iter((0..20_000u64).map(|number| world.send(other, 1, number)));
        let exchange =
            async |number: u64| assert_eq!(world.sendrecv(other, other, 2, number).await.unwrap()[0], number);
        // The first is an offer, whose answer shows that this tag is received on. All of the flood has come before it.
        exchange(0).await;
        let before = received_from(world, other).fragments;
        for number in 0..ROUND_TRIPS {
            exchange(number).await;
        }
        assert_eq!(received_from(world, other).fragments, before);
        for number in 0..flood.len() as u64 {
            assert_eq!(world.recv_as::<u64>(other, 1).await.unwrap().data[0], number);
        }
        futures::future::try_join_all(flood).await.unwrap();
    });
}
