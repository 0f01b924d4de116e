//! Streams, shuffles and requests, dropped and cut at any step. The simulator checks that they leave nothing behind.

use futures::{
    FutureExt, SinkExt, StreamExt, TryStreamExt,
    future::{Either, join, select},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const PARTS: usize = 30;

fn part(seed: u64, from: Rank, number: usize) -> Vec<u8> {
    pattern(from, number, length(seed, from, number))
}

/// Half of the jobs lose a rank.
fn job(seed: u64, size: usize) -> (Simulation, Option<Rank>) {
    let crash = (seed % 2 == 1).then(|| (seed as usize / 2 % size, Rng::with_seed(seed).usize(1..3000)));
    (Simulation { crash, ..Simulation::new(seed, size) }, crash.map(|(victim, _)| victim))
}

/// How many polls a rank spends before it drops its work. Most finish it.
fn poll_limit(seed: u64, rank: Rank, half: u64) -> Option<usize> {
    let mut random = Rng::with_seed(seed << 16 | (rank as u64) << 1 | half);
    (random.usize(..5) == 0).then(|| random.usize(..200))
}

async fn unless_dropped<T>(polls: Option<usize>, work: impl Future<Output = Result<T>>) -> Option<Result<T>> {
    match polls {
        Some(polls) => give_up_after(polls, Box::pin(work)).await,
        None => Some(work.await),
    }
}

#[test]
fn a_reader_gets_the_whole_stream_or_a_prefix_and_an_error() {
    for_seeds(0..400, |seed| {
        let (simulation, victim) = job(seed, 2 + seed as usize / 2 % 5);
        let (is_broadcast, whole) = (simulation.ranks > 2, Vec::from_iter((0..PARTS).flat_map(|n| part(seed, 0, n))));
        let inner = |error: std::io::Error| error.downcast::<Error>().unwrap();
        simulation.run(&async |world: Communicator| {
            let polls = poll_limit(seed, world.rank(), 0);
            if world.rank() == 0 {
                let mut writer = if is_broadcast { world.broadcast_writer() } else { world.writer(1, 0) };
                let write = async move {
                    for number in 0..PARTS {
                        writer.write_all(&part(seed, 0, number)).await.map_err(inner)?;
                    }
                    writer.shutdown().await.map_err(inner)
                };
                if let Some(Err(error)) = unless_dropped(polls, write).await {
                    assert!(victim.is_some() || !is_broadcast && poll_limit(seed, 1, 0).is_some(), "{error}");
                }
                return;
            }
            let mut reader = if is_broadcast { world.broadcast_reader(0) } else { world.reader(0, 0) };
            let mut found = Vec::new();
            match unless_dropped(polls, async { reader.read_to_end(&mut found).await.map_err(inner) }).await {
                Some(Ok(_)) => assert!(found == whole),
                // Once the stream has begun, the end of another reader does no harm, even if that was its relay.
                Some(Err(error)) => {
                    let is_harmless = victim.is_none_or(|victim| victim != 0 && !found.is_empty());
                    assert!(!is_harmless || poll_limit(seed, 0, 0).is_some(), "{error}");
                }
                None => {}
            }
            assert!(whole.starts_with(&found));
        });
    });
}

#[test]
fn a_shuffle_that_ends_without_an_error_has_brought_every_part() {
    for_seeds(0..300, |seed| {
        let size = 1 + seed as usize / 2 % 4;
        let (simulation, victim) = job(seed, size);
        let may_be_cut = victim.is_some() || (0..size).any(|rank| poll_limit(seed, rank, 0).is_some());
        simulation.run(&async |world: Communicator| {
            let (rank, (mut sender, mut receiver)) = (world.rank(), world.shuffle::<u8>());
            let send = async move {
                for number in 0..PARTS * size {
                    sender.feed((number % size, part(seed, rank, number).into())).await?;
                }
                sender.close().await
            };
            let receive = async move {
                let mut counts = vec![0; size];
                while let Some((from, data)) = receiver.try_next().await? {
                    assert!(data == part(seed, from, counts[from] * size + rank));
                    counts[from] += 1;
                }
                assert_eq!(counts, vec![PARTS; size]);
                Ok(())
            };
            let (sent, received) = join(
                unless_dropped(poll_limit(seed, rank, 0), send),
                unless_dropped(poll_limit(seed, rank, 1), receive),
            )
            .await;
            assert!(victim.is_some() || !matches!(sent, Some(Err(_))), "{sent:?}");
            assert!(may_be_cut || !matches!(received, Some(Err(_))), "{received:?}");
        });
    });
}

#[test]
fn a_request_gets_its_own_reply_whatever_becomes_of_the_others() {
    for_seeds(0..300, |seed| {
        let size = 2 + seed as usize / 2 % 3;
        let (simulation, victim) = job(seed, size);
        simulation.run(&async |world: Communicator| {
            let serve = world.requests::<u8>(0).for_each(async |(request, responder)| match request.data.len() % 5 {
                4 => drop(responder),
                _ => responder.reply(request.data),
            });
            let ask = async {
                let mut random = Rng::with_seed(seed << 8 | world.rank() as u64);
                for number in 0..PARTS {
                    let (to, data) = (random.usize(..size), part(seed, world.rank(), number));
                    let polls = random.bool().then(|| random.usize(..30));
                    match unless_dropped(polls, world.request::<u8>(to, 0, &data)).await {
                        Some(Ok(reply)) => assert!(reply == data),
                        Some(Err(error)) if error.kind() == ErrorKind::Refused => assert_eq!(data.len() % 5, 4),
                        Some(Err(error)) => assert_eq!((error.kind(), Some(to)), (ErrorKind::PeerFailed, victim)),
                        None => {}
                    }
                }
                world.agree(true).await.unwrap();
            };
            let first = select(Box::pin(serve), Box::pin(ask)).await;
            assert!(matches!(first, Either::Right(_)), "the stream of requests has ended");
        });
    });
}

#[test]
fn no_later_message_overtakes_the_news_that_a_request_was_given_up() {
    for_jobs(0..300, 2..=2, async |world, seed| {
        for number in 0..PARTS {
            if world.rank() == 0 {
                let request = world.request::<u8>(1, 0, "");
                world.recv(1, 0).await.unwrap();
                drop(request);
                world.send(1, 0, part(seed, 0, number)).await.unwrap();
            } else {
                let (_, responder) = world.requests::<u8>(0).next().await.unwrap();
                world.send(0, 0, "taken").await.unwrap();
                world.recv(0, 0).await.unwrap();
                assert!(responder.cancelled().now_or_never().is_some());
            }
        }
    });
}
