//! A distributed `SELECT shop, SUM(cents) GROUP BY shop` over Arrow batches.
//!
//! Each rank cuts its batches by the hash of the key, and shuffles the pieces to the ranks that own those keys. Memory stays
//! bounded however many batches there are, and Arrow reads each piece where it arrived. An argument gives the batches a rank.
//!
//! ```text
//! cargo run --release -p arrow_shuffle
//! ```

use std::{collections::BTreeMap, env, error::Error, hash::BuildHasher, sync::Arc, time::Instant};

use allhands::{Data, Rank, ShuffleReceiver, ShuffleSender};
use arrow_array::{
    Array, Int64Array, RecordBatch, StringArray,
    builder::{Int64Builder, StringBuilder},
    cast::AsArray,
    types::Int64Type,
};
use arrow_ipc::{reader::StreamDecoder, writer::StreamWriter};
use futures::{SinkExt, TryStreamExt, future::try_join};
use rustc_hash::FxBuildHasher;

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Totals = BTreeMap<String, i64>;

const ROWS_PER_BATCH: usize = 1 << 16;
const SHOPS: u32 = 1000;

/// Stands for reading a batch from storage.
fn read_batch(rank: Rank, number: u64) -> Result<RecordBatch> {
    let mut random = fastrand::Rng::with_seed((rank as u64) << 32 | number);
    let shops = StringArray::from_iter_values((0..ROWS_PER_BATCH).map(|_| format!("shop {}", random.u32(..SHOPS))));
    let cents = Int64Array::from_iter_values((0..ROWS_PER_BATCH).map(|_| random.i64(0..10_000)));
    batch_of(shops, cents)
}

fn batch_of(shops: StringArray, cents: Int64Array) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter([("shop", Arc::new(shops) as _), ("cents", Arc::new(cents) as _)])?)
}

fn rows(batch: &RecordBatch) -> impl Iterator<Item = (&str, i64)> {
    let (shops, cents) = (batch["shop"].as_string::<i32>(), batch["cents"].as_primitive::<Int64Type>());
    (0..batch.num_rows()).map(|row| (shops.value(row), cents.value(row)))
}

fn add_up(batch: &RecordBatch, totals: &mut Totals) {
    for (shop, cents) in rows(batch) {
        match totals.get_mut(shop) {
            Some(total) => *total += cents,
            None => _ = totals.insert(shop.into(), cents),
        }
    }
}

/// A piece for each rank.
fn cut(batch: &RecordBatch, ranks: usize) -> Result<Vec<RecordBatch>> {
    let mut pieces = Vec::from_iter((0..ranks).map(|_| (StringBuilder::new(), Int64Builder::new())));
    for (shop, cents) in rows(batch) {
        // The hash must be the same in every process, which that of `HashMap` is not.
        let piece = &mut pieces[FxBuildHasher.hash_one(shop) as usize % ranks];
        piece.0.append_value(shop);
        piece.1.append_value(cents);
    }
    pieces.iter_mut().map(|(shops, cents)| batch_of(shops.finish(), cents.finish())).collect()
}

/// A piece is a whole Arrow stream. It travels as `u64`s, so that it arrives aligned for these columns.
fn encode(piece: &RecordBatch) -> Result<Data<u64>> {
    let mut writer = StreamWriter::try_new(Vec::with_capacity(piece.get_array_memory_size() + 4096), &piece.schema())?;
    writer.write(piece)?;
    Ok(Data::from(writer.into_inner()?).cast()?)
}

fn decode(piece: Data<u64>) -> Result<RecordBatch> {
    let received = piece.as_ptr_range();
    let mut buffer = arrow_buffer::Buffer::from(piece.into_bytes());
    let batch = StreamDecoder::new().decode(&mut buffer)?.ok_or("a piece holds no batch")?;
    let mut buffers = batch.columns().iter().flat_map(|column| column.to_data().buffers().to_vec());
    if !buffers.all(|buffer| buffer.is_empty() || received.contains(&buffer.as_ptr().cast())) {
        return Err("Arrow has copied a column".into());
    }
    Ok(batch)
}

async fn send(mut sender: ShuffleSender<u64>, rank: Rank, ranks: usize, batches: u64) -> Result<()> {
    for number in 0..batches {
        for (to, piece) in cut(&read_batch(rank, number)?, ranks)?.iter().enumerate() {
            sender.send((to, encode(piece)?)).await?;
        }
    }
    // Without this, every receiver gets an error rather than an end.
    Ok(sender.close().await?)
}

async fn receive(mut receiver: ShuffleReceiver<u64>) -> Result<Totals> {
    let mut totals = Totals::new();
    while let Some((_, piece)) = receiver.try_next().await? {
        add_up(&decode(piece)?, &mut totals);
    }
    Ok(totals)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let batches = env::args().nth(1).map_or(Ok(32), |count| count.parse().map_err(|_| "give a number of batches"))?;
    let world = allhands::join_or_spawn(4).await?;
    let (rank, ranks, start) = (world.rank(), world.size(), Instant::now());

    // The halves run side by side, since a sender waits for receivers that do not read.
    let (sender, receiver) = world.shuffle::<u64>();
    let ((), totals) = try_join(send(sender, rank, ranks, batches), receive(receiver)).await?;

    if let Some(shares) = world.gather(0, Data::encode(&totals)?).await? {
        let (time, mut found, mut expected) = (start.elapsed(), Totals::new(), Totals::new());
        for share in shares {
            found.extend(share.decode::<Totals>()?);
        }
        for (rank, number) in (0..ranks).flat_map(|rank| (0..batches).map(move |number| (rank, number))) {
            add_up(&read_batch(rank, number)?, &mut expected);
        }
        if found != expected {
            return Err("the totals differ from those of one process".into());
        }
        let rows = ranks as u64 * batches * ROWS_PER_BATCH as u64;
        println!("grouped and checked {rows} rows into {} shops on {ranks} ranks in {time:.1?}", found.len());
    }
    Ok(world.shutdown().await?)
}
