//! What a rank has sent outlasts it.

use std::{thread, time::Duration};

use allhands::{Communicator, Data, ErrorKind};

use crate::{
    MIB, MIB_OF_WORDS, assert_blames, assert_words, fill,
    job::{Job, backend, kill, mark, wait_for_end, wait_for_mark, wait_to_be_killed},
    received_from, words,
};

const BULK: u64 = 0;
const NOTE: u64 = 1;
const UNREAD: u64 = 2;

/// Rank 1 sends 64 MiB in `pieces`, awaits none of them, shuts down and exits.
fn leave_a_slow_reader(pieces: usize) {
    let len = 64 * MIB_OF_WORDS / pieces;
    // Small socket buffers keep bytes waiting in the sender, where a reset would lose them.
    Job::of(2).with("ALLHANDS_SOCKET_BUFFER", "128KiB").run(async |world| {
        if world.rank() == 1 {
            world.probe(0, UNREAD).await.unwrap();
            world.send(0, NOTE, words(1, 0, 3)).await.unwrap();
            (0..pieces).for_each(|piece| drop(world.send(0, BULK, words(1, piece * len, len))));
            return mark("leaving");
        }

        world.send(1, UNREAD, words(0, 0, 3)).await.unwrap();
        let unmatched = world.send(1, UNREAD, words(0, 0, 8 * MIB_OF_WORDS));
        wait_for_mark("leaving", 1);
        thread::sleep(Duration::from_millis(200));
        for piece in 0..pieces {
            if piece % pieces.div_ceil(32) == 0 {
                thread::sleep(Duration::from_millis(5));
            }
            drop(world.send(1, UNREAD, words(0, piece, 3)));
            assert_words(&world.recv_as(1, BULK).await.unwrap().data, 1, piece * len, len);
        }

        wait_for_end(1);
        assert_words(&world.recv_as(1, NOTE).await.unwrap().data, 1, 0, 3);
        assert_blames(&unmatched.await.unwrap_err(), ErrorKind::PeerLeft, 1);
        assert_blames(&world.recv(1, BULK).await.unwrap_err(), ErrorKind::PeerLeft, 1);
    });
}

#[test]
fn a_large_message_reaches_a_slow_reader_though_its_sender_exits_with_unread_input() {
    leave_a_slow_reader(1);
}

#[test]
fn many_small_messages_reach_a_slow_reader_though_their_sender_exits_with_unread_input() {
    leave_a_slow_reader(16 << 10);
}

const LENT: usize = 8 * MIB_OF_WORDS;

async fn lend(world: &Communicator) {
    let mut buffer = world.alloc(LENT).unwrap();
    fill(&mut buffer, 1, 0);
    world.send(0, BULK, buffer).await.unwrap();
    // This would overwrite the lent memory, had that been recycled.
    fill(&mut world.alloc(LENT).unwrap(), 2, 0);
    mark("lent");
}

/// Reads none of it, so that no page is mapped here while the lender lives.
async fn borrow(world: &Communicator) -> Data<u64> {
    let data = world.recv_as(1, BULK).await.unwrap().data;
    assert_eq!(received_from(world, 1).lent, if backend() == "shm" { 8 * MIB as u64 } else { 0 });
    wait_for_mark("lent", 1);
    data
}

async fn outlive_the_lender(world: &Communicator, data: Data<u64>, departure: ErrorKind) {
    wait_for_end(1);
    assert_blames(&world.recv(1, BULK).await.unwrap_err(), departure, 1);
    assert_words(&data, 1, 0, LENT);
    world.shutdown().await.unwrap();
    assert_words(&data, 1, 0, LENT);
}

#[test]
fn lent_data_stays_readable_after_its_sender_is_killed() {
    Job::of(2).losing(&[1]).run(async |world| {
        if world.rank() == 1 {
            lend(world).await;
            wait_to_be_killed();
        }
        let data = borrow(world).await;
        kill(1);
        outlive_the_lender(world, data, ErrorKind::PeerFailed).await;
    });
}

#[test]
fn lent_data_stays_readable_after_its_sender_has_shut_down_and_exited() {
    Job::of(2).run(async |world| match world.rank() {
        0 => outlive_the_lender(world, borrow(world).await, ErrorKind::PeerLeft).await,
        _ => lend(world).await,
    });
}
