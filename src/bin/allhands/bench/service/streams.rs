//! What a stream, or a shuffle, costs beside plain sends of the same bytes.

use std::time::Instant;

use allhands::{Communicator, Data, Operation};
use futures::{SinkExt, StreamExt, TryStreamExt, future::try_join, stream};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};

use super::{Result, Row, TURNS, worst};
use crate::bench::pipes::{check, check_total};

const PART: usize = 1 << 20;
/// Plain sends, and their receives, that are under way at once.
const WINDOW: usize = 4;

#[derive(Clone, Copy)]
enum Means {
    /// Of borrowed bytes, as a writer takes them.
    SendsOneWay,
    Stream,
    SendsBothWays,
    Shuffle,
}

pub async fn rows(world: &Communicator, bulk: usize) -> Result<Vec<Row>> {
    let (part, count) = (Data::from(Vec::from_iter((0..PART).map(|index| index as u8))), bulk.div_ceil(PART));
    let mut rows = Vec::new();
    for (without, with, name) in [
        (Means::SendsOneWay, Means::Stream, "time of a byte: in a stream instead of sends"),
        (Means::SendsBothWays, Means::Shuffle, "time of a byte: in a shuffle instead of sends"),
    ] {
        let mut turns = [[0.0; 2]; TURNS];
        for turn in &mut turns {
            *turn = [time(world, without, count, &part).await?, time(world, with, count, &part).await?];
        }
        rows.push(Row::median_of(name, "ps", turns));
    }
    Ok(rows)
}

/// In picoseconds a byte.
async fn time(world: &Communicator, means: Means, count: usize, part: &Data) -> Result<f64> {
    world.barrier().await?;
    let (start, other) = (Instant::now(), 1 - world.rank());
    match (means, world.rank()) {
        (Means::SendsOneWay, 0) => send(count, || world.send(other, 0, &part[..])).await?,
        (Means::SendsOneWay, _) => receive(world, count).await?,
        (Means::Stream, 0) => write(world, count, part).await?,
        (Means::Stream, _) => read(world, count).await?,
        (Means::SendsBothWays, _) => {
            try_join(send(count, || world.send(other, 0, part)), receive(world, count)).await?;
        }
        (Means::Shuffle, _) => shuffle(world, count, part).await?,
    }
    Ok(worst(world, start.elapsed().as_secs_f64()).await? / (count * PART) as f64 * 1e12)
}

async fn send(count: usize, start: impl Fn() -> Operation<()>) -> Result<()> {
    Ok(stream::repeat_with(start).take(count).buffered(WINDOW).try_collect().await?)
}

async fn receive(world: &Communicator, count: usize) -> Result<()> {
    let mut messages = stream::iter(0..count).map(|_| world.recv(1 - world.rank(), 0)).buffered(WINDOW);
    let mut done = 0;
    while let Some(message) = messages.try_next().await? {
        done += check(&message.data)?;
    }
    check_total(done, count * PART)
}

async fn write(world: &Communicator, count: usize, part: &[u8]) -> Result<()> {
    let mut writer = world.writer(1, 0);
    for _ in 0..count {
        writer.write_all(part).await?;
    }
    Ok(writer.shutdown().await?)
}

async fn read(world: &Communicator, count: usize) -> Result<()> {
    let (mut reader, mut done) = (world.reader(0, 0), 0);
    while let bytes @ [_, ..] = reader.fill_buf().await? {
        let len = check(bytes)?;
        reader.consume(len);
        done += len;
    }
    check_total(done, count * PART)
}

async fn shuffle(world: &Communicator, count: usize, part: &Data) -> Result<()> {
    let (mut sender, mut receiver) = world.shuffle();
    let sending = async {
        for _ in 0..count {
            sender.feed((1 - world.rank(), part.clone())).await?;
        }
        Ok(sender.close().await?)
    };
    let receiving = async {
        let mut done = 0;
        while let Some((_, data)) = receiver.try_next().await? {
            done += check(&data)?;
        }
        check_total(done, count * PART)
    };
    try_join(sending, receiving).await.map(drop)
}
