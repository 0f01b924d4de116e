//! Which receive gets which message.

use allhands::{Any, Communicator, Result};
use futures::{FutureExt, future::try_join_all};

use crate::harness::{KIB, LARGE, MIB, SMALL, Setup, allocated, check, deliver, pattern};

over_every_setup![
    waiting_messages_match_in_call_order_whatever_their_size,
    waiting_receives_match_in_call_order_whatever_they_select,
    a_tag_picks_its_message_from_among_others,
    any_source_and_any_tag_keep_each_senders_order,
    a_probe_describes_a_message_and_leaves_it,
    a_rank_can_send_to_itself,
    sendrecv_goes_round_a_ring,
    sendrecv_takes_none_for_an_absent_neighbour,
    a_posted_receive_completes_behind_thousands_of_unmatched_messages,
    a_small_message_passes_a_large_one_on_another_tag,
];

const MIXED: [usize; 9] = [LARGE, SMALL, 0, 20 * KIB, 1, LARGE, SMALL, 4 * KIB, SMALL];

async fn waiting_messages_match_in_call_order_whatever_their_size(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let sends = try_join_all(MIXED.iter().enumerate().map(|(i, &len)| sender.send(1, 0, pattern(0, i, len))));
    let last = sender.send(1, 1, 0u8);
    deliver(last, receiver.recv(0, 1)).await?;
    for (i, len) in MIXED.into_iter().enumerate() {
        check(&receiver.recv(0, 0).await?.data, 0, i, len);
    }
    sends.await.map(drop)
}

async fn waiting_receives_match_in_call_order_whatever_they_select(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let post = |i| match i % 4 {
        0 => receiver.recv(Any, 5),
        1 => receiver.recv(0, 5),
        2 => receiver.recv(Any, Any),
        _ => receiver.recv(0, Any),
    };
    let receives: Vec<_> = (0..MIXED.len()).map(post).collect();
    let sends = try_join_all(MIXED.iter().enumerate().map(|(i, &len)| sender.send(1, 5, pattern(0, i, len))));
    for (i, receive) in receives.into_iter().enumerate().rev() {
        check(&receive.await?.data, 0, i, MIXED[i]);
    }
    sends.await.map(drop)
}

async fn a_tag_picks_its_message_from_among_others(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let tags = [0, 1, 1 << 32, 1 << 63, u64::MAX];
    let sends = try_join_all(tags.iter().enumerate().map(|(i, &tag)| sender.send(1, tag, pattern(0, i, MIXED[i]))));
    for (i, tag) in tags.into_iter().enumerate().rev() {
        let message = receiver.recv(0, tag).await?;
        assert_eq!(message.tag, tag);
        check(&message.data, 0, i, MIXED[i]);
    }
    sends.await.map(drop)
}

async fn any_source_and_any_tag_keep_each_senders_order(setup: Setup) -> Result<()> {
    const RANKS: usize = 4;
    let main = async |world: &Communicator| {
        let send = |i| world.send(0, 100 - i as u64, pattern(world.rank(), i, MIXED[i]));
        let sends = try_join_all((0..MIXED.len()).map(send));
        if world.rank() == 0 {
            let mut next = [0; RANKS];
            for _ in 0..RANKS * MIXED.len() {
                let message = world.recv(Any, Any).await?;
                let i = next[message.source];
                assert_eq!(message.tag, 100 - i as u64);
                check(&message.data, message.source, i, MIXED[i]);
                next[message.source] += 1;
            }
        }
        sends.await.map(drop)
    };
    setup.each_rank(RANKS, main).await
}

async fn a_probe_describes_a_message_and_leaves_it(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    for len in [0, SMALL, LARGE] {
        let mut early = receiver.probe(Any, Any);
        assert!((&mut early).now_or_never().is_none());
        let send = sender.send(1, 9, pattern(0, 0, len));
        let status = early.await?;
        assert_eq!((status.source, status.tag, status.bytes), (0, 9, len));
        assert_eq!(receiver.probe(0, 9).await?, status);
        let (bytes, received) = deliver(send, receiver.recv_into(0, 9, vec![0u8; status.bytes])).await?;
        assert_eq!(received, status);
        check(&bytes, 0, 0, len);
    }
    Ok(())
}

async fn a_rank_can_send_to_itself(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        let me = world.rank();
        for len in [0, SMALL, LARGE, MIB + 1] {
            check(&deliver(world.send(me, 0, pattern(me, 0, len)), world.recv(me, 0)).await?.data, me, 0, len);
            let posted = world.recv_into(Any, 0, vec![0u8; len]);
            check(&deliver(world.send(me, 0, allocated(world, 1, len)), posted).await?.0, me, 1, len);
            check(&world.sendrecv(me, me, 0, pattern(me, 2, len)).await?, me, 2, len);
        }
        // A receive from any rank fails once every other rank has left.
        world.barrier().await
    };
    setup.each_rank(1, main).await?;
    setup.each_rank(2, main).await
}

async fn sendrecv_goes_round_a_ring(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        let (me, size) = (world.rank(), world.size());
        for len in [0, SMALL, 70 * KIB] {
            // Each rank passes on what it got, so data that was lent is forwarded too.
            let mut held = allocated(world, 0, len).freeze();
            for step in 1..=size {
                held = world.sendrecv((me + 1) % size, (me + size - 1) % size, 0, held).await?;
                check(&held, (me + size - step) % size, 0, len);
            }
        }
        Ok(())
    };
    setup.each_rank(2, main).await?;
    setup.each_rank(5, main).await
}

async fn sendrecv_takes_none_for_an_absent_neighbour(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        let me = world.rank();
        let (next, previous) = ((me + 1 < world.size()).then_some(me + 1), me.checked_sub(1));
        for len in [SMALL, LARGE] {
            assert!(world.sendrecv(None, None, 0, pattern(me, 0, len)).await?.is_empty());
            let received = world.sendrecv(next, previous, 0, pattern(me, 1, len)).await?;
            match previous {
                Some(previous) => check(&received, previous, 1, len),
                None => assert!(received.is_empty()),
            }
        }
        Ok(())
    };
    setup.each_rank(3, main).await
}

async fn a_posted_receive_completes_behind_thousands_of_unmatched_messages(setup: Setup) -> Result<()> {
    // Together they cost more credit than a peer has.
    const COUNT: usize = 20_000;
    let [sender, receiver] = setup.job().await?;
    let posted = receiver.recv(0, 1);
    let sends: Vec<_> = (0..COUNT).map(|i| sender.send(1, 0, pattern(0, i, SMALL))).collect();
    check(&deliver(sender.send(1, 1, pattern(0, COUNT, LARGE)), posted).await?.data, 0, COUNT, LARGE);

    let receives: Vec<_> = (0..COUNT).map(|_| receiver.recv(0, 0)).collect();
    for (i, (send, receive)) in sends.into_iter().zip(receives).enumerate() {
        check(&deliver(send, receive).await?.data, 0, i, SMALL);
    }
    Ok(())
}

/// `paths` has the same for a transfer whose fragments are already flowing.
async fn a_small_message_passes_a_large_one_on_another_tag(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let mut large = sender.send(1, 0, pattern(0, 0, MIB));
    check(&deliver(sender.send(1, 1, pattern(0, 1, SMALL)), receiver.recv(0, 1)).await?.data, 0, 1, SMALL);
    assert!((&mut large).now_or_never().is_none(), "a large send waits for its receive");
    check(&deliver(large, receiver.recv(0, 0)).await?.data, 0, 0, MIB);
    Ok(())
}
