//! Arrow's record batches.

use std::{ops::Range, pin::Pin, sync::Arc, time::Duration};

use allhands::{Any, Data, ErrorKind, Result};
use arrow_array::{
    Array, ArrayRef, Decimal128Array, DictionaryArray, Int64Array, ListArray, NullArray, RecordBatch, StringViewArray,
    StructArray,
    cast::AsArray,
    types::{Int16Type, Int32Type, Int64Type},
};
use arrow_ipc::reader::StreamReader;
use futures::{Sink, SinkExt, StreamExt, TryStreamExt, stream};

use crate::harness::{NEAREST, Setup, builder, deliver, fails, mentions, run};

over_every_setup![
    batches_of_any_shape_arrive_whole_in_every_verb,
    gathered_batches_arrive_in_order_as_their_dictionaries_and_schemas_change,
];

/// Nulls, lists, views, numbers of 16 bytes, and a dictionary within a struct.
fn batch(seed: usize, rows: usize) -> RecordBatch {
    let rows = || (seed..seed + rows).map(|row| (row % 7 != 3).then_some(row));
    let lists =
        ListArray::from_iter_primitive::<Int32Type, _, _>(rows().map(|row| Some((0..row? as i32 % 4).map(Some))));
    let views = StringViewArray::from_iter(rows().map(|row| Some(format!("a text too long for its view, {}", row?))));
    let prices = Decimal128Array::from_iter(rows().map(|row| Some(row? as i128 * 1_000_003)));
    let colours = DictionaryArray::<Int16Type>::from_iter(rows().map(|row| Some(["red", "grün", "blue"][row? % 3])));
    let nested = StructArray::try_from(vec![("colour", Arc::new(colours) as ArrayRef), ("price", Arc::new(prices))]);
    let columns: [(_, ArrayRef); 3] =
        [("list", Arc::new(lists)), ("view", Arc::new(views)), ("nested", Arc::new(nested.unwrap()))];
    RecordBatch::try_from_iter(columns).unwrap()
}

async fn batches_of_any_shape_arrive_whole_in_every_verb(setup: Setup) -> Result<()> {
    let shapes = |seed| [batch(seed, 0), batch(seed, 5), batch(seed, 3000), batch(seed, 100).slice(33, 20)];
    let main = async |world: &allhands::Communicator| {
        let (rank, other) = (world.rank(), 1 - world.rank());
        for (ours, theirs) in shapes(rank).iter().zip(shapes(other)) {
            assert_eq!(
                deliver(world.send_batch(other, 0, ours), world.recv_batch(Any, 0)).await?,
                (other, theirs.clone())
            );
            let all = world.allgather_batches(ours).await?;
            assert_eq!((&all[rank], &all[other]), (ours, &theirs));
        }
        let (sender, receiver) = world.shuffle_batches();
        let parts = stream::iter(shapes(rank)).map(|batch| Ok((other, batch)));
        let ((), parts) = futures::try_join!(parts.forward(sender), receiver.try_collect::<Vec<_>>())?;
        assert_eq!(parts, shapes(other).map(|batch| (other, batch)));
        Ok(())
    };
    setup.each_rank(2, main).await
}

fn numbers(first: i64, rows: i64) -> RecordBatch {
    RecordBatch::try_from_iter([("n", Arc::new(Int64Array::from_iter_values(first..first + rows)) as ArrayRef)])
        .unwrap()
}

async fn gathered_batches_arrive_in_order_as_their_dictionaries_and_schemas_change(setup: Setup) -> Result<()> {
    // The numbers fill more than one part.
    let batches = |seed: usize| {
        let shapes = (0..5).map(move |step| batch(seed + step, 4 * step));
        shapes.clone().chain((0..5).map(move |step| numbers(step + seed as i64, 40_000))).chain(shapes)
    };
    let main = async |world: &allhands::Communicator| {
        let (sender, receiver) = world.shuffle_batches();
        let parts = batches(world.rank()).flat_map(|batch| [0, 1].map(|to| Ok((to, batch.clone()))));
        let ((), parts) = futures::try_join!(stream::iter(parts).forward(sender), receiver.try_collect::<Vec<_>>())?;
        for from in 0..2 {
            assert!(parts.iter().filter(|part| part.0 == from).map(|part| part.1.clone()).eq(batches(from)));
        }
        Ok(())
    };
    setup.each_rank(2, main).await
}

#[test]
fn batches_share_a_part_until_a_flush_and_a_wrong_rank_loses_none() {
    run(async || {
        let [near, far] = Setup(builder("tcp")).job().await?;
        let ((mut sender, _), (_uncut, mut parts)) = (near.shuffle_batches(), far.shuffle::<u128>());
        sender.feed((1, numbers(0, 1000))).await?;
        fails(sender.feed((2, numbers(0, 1))).await, ErrorKind::InvalidArgument);
        sender.send((1, numbers(1000, 1000))).await?;
        let (_, part) = parts.next().await.unwrap()?;
        let reader = StreamReader::try_new(bytemuck::cast_slice::<_, u8>(&part), None).unwrap();
        assert_eq!(reader.collect::<Result<Vec<_>, _>>().unwrap(), [numbers(0, 1000), numbers(1000, 1000)]);
        mentions(&fails(part.decode_batch(), ErrorKind::Codec), &["not exactly one batch"]);
        sender.close().await?;
        fails(sender.feed((1, numbers(0, 1))).await, ErrorKind::InvalidArgument);
        Ok(())
    });
}

#[test]
fn over_tcp_a_batch_goes_from_its_own_buffers_and_lets_go_of_them() {
    run(async || {
        let [sender, receiver] = Setup(builder("tcp")).job().await?;
        let batch = numbers(0, 100_000);
        let holders = || batch.column(0).as_primitive::<Int64Type>().values().inner().strong_count();
        let send = sender.send_batch(1, 0, &batch);
        assert_eq!(holders(), 2);
        assert_eq!(deliver(send, receiver.recv_batch(0, 0)).await?.1, batch);
        assert_eq!(holders(), 1);
        Ok(())
    });
}

#[test]
fn a_slice_keeps_no_long_batch_from_being_freed() {
    run(async || {
        for backend in [NEAREST, "tcp"] {
            let ([world, _peer], batch) = (Setup(builder(backend)).job().await?, numbers(0, 200_000));
            let (mut sender, _receiver) = world.shuffle_batches();
            let _send = world.send_batch(1, 0, &batch.slice(0, 50_000));
            Pin::new(&mut sender).start_send((1, batch.slice(0, 50_000)))?;
            assert_eq!(batch.column(0).as_primitive::<Int64Type>().values().inner().strong_count(), 1);
        }
        Ok(())
    });
}

#[test]
fn a_sender_that_has_failed_repeats_its_error_though_it_had_gathered_batches() {
    run(async || {
        let [world, _absent] = Setup(builder("tcp")).job().await?;
        let (mut sender, _receiver) = world.with_timeout(Duration::from_millis(20)).shuffle_batches();
        Pin::new(&mut sender).start_send((1, numbers(0, 1)))?;
        fails(sender.feed((1, numbers(1, 1))).await, ErrorKind::Timeout);
        fails(sender.close().await, ErrorKind::Timeout);
        Ok(())
    });
}

#[test]
fn a_dictionary_is_as_ordered_as_its_own_batch_says() {
    run(async || {
        let [world] = Setup(builder("tcp")).job().await?;
        let plain = RecordBatch::try_from_iter([(
            "colour",
            Arc::new(DictionaryArray::<Int16Type>::from_iter(["red"])) as ArrayRef,
        )])
        .unwrap();
        let mut schema = (*plain.schema()).clone();
        schema.fields = vec![schema.field(0).clone().with_dict_is_ordered(true)].into();
        let ordered = RecordBatch::try_new(schema.into(), plain.columns().to_vec()).unwrap();
        let (sender, receiver) = world.shuffle_batches();
        let orders = receiver.map_ok(|(_, batch)| batch.schema().field(0).dict_is_ordered());
        let sending = stream::iter([Ok((0, ordered)), Ok((0, plain))]).forward(sender);
        assert_eq!(futures::try_join!(sending, orders.try_collect::<Vec<_>>())?.1, [Some(true), Some(false)]);
        Ok(())
    });
}

fn lies_within(array: &dyn Array, memory: &Range<*const u128>) -> bool {
    let data = array.to_data();
    let mut buffers = data.buffers().iter().chain(data.nulls().map(|nulls| nulls.buffer()));
    buffers.all(|buffer| buffer.is_empty() || memory.contains(&buffer.as_ptr().cast()))
        && data.child_data().iter().all(|child| lies_within(&arrow_array::make_array(child.clone()), memory))
}

#[test]
fn a_batch_is_used_where_it_has_arrived_and_on_one_host_that_is_the_senders_memory() {
    run(async || {
        for backend in [NEAREST, "tcp"] {
            let [sender, receiver] = Setup(builder(backend)).job().await?;
            let words = deliver(sender.send_batch(1, 0, &batch(0, 3000)), receiver.recv_as::<u128>(0, 0)).await?.data;
            let (memory, bytes) = (words.as_ptr_range(), size_of_val(&*words) as u64);
            assert!(words.decode_batch()?.columns().iter().all(|column| lies_within(column, &memory)));
            assert_eq!(receiver.links()[0].received.lent, if backend == "shm" { bytes } else { 0 });
        }
        Ok(())
    });
}

#[test]
fn a_malformed_batch_is_an_error_that_names_its_sender() {
    run(async || {
        let [sender, receiver] = Setup(builder("tcp")).job().await?;
        let whole = sender.encode_batch(&batch(0, 5))?;
        for len in 0..whole.len() {
            fails(whole.slice(..len).decode_batch(), ErrorKind::Codec);
        }
        fails(Data::from([&whole[..], &whole].concat()).decode_batch(), ErrorKind::Codec);
        // A change to a value, a name or the padding leaves a batch, which must then be a valid one.
        let mut errors = 0;
        for (at, bits) in (0..size_of_val(&*whole)).flat_map(|at| [(at, 0x01), (at, 0xc0)]) {
            let mut changed = whole.to_vec();
            bytemuck::cast_slice_mut::<_, u8>(&mut changed)[at] ^= bits;
            match Data::from(changed).decode_batch() {
                Ok(batch) => batch.columns().iter().for_each(|column| column.to_data().validate_full().unwrap()),
                Err(error) => errors += usize::from(error.kind() == ErrorKind::Codec),
            }
        }
        assert!(errors > 500, "{errors}");

        let error =
            fails(deliver(sender.send(1, 0, vec![7u128; 9]), receiver.recv_batch(0, 0)).await, ErrorKind::Codec);
        mentions(&error, &["rank 0 sent a malformed batch"]);
        // Dropping its own sender would cut the receiver's shuffle, perhaps before the part has come.
        let ((mut raw, _), (_uncut, mut batches)) = (sender.shuffle::<u128>(), receiver.shuffle_batches());
        let (_, next) = tokio::join!(raw.send((1, whole.slice(1..))), batches.next());
        assert_eq!(fails(next.unwrap(), ErrorKind::Codec).ranks(), [0]);
        Ok(())
    });
}

#[test]
fn a_batch_that_claims_more_than_any_memory_holds_is_an_error() {
    run(async || {
        const ROWS: usize = 0x12345;
        let [world] = Setup(builder("tcp")).job().await?;
        let nulls = StructArray::try_from(vec![("null", Arc::new(NullArray::new(ROWS)) as ArrayRef)]).unwrap();
        let batch = RecordBatch::try_from_iter([("nested", Arc::new(nulls) as ArrayRef)]).unwrap();
        let mut words = world.encode_batch(&batch)?.to_vec();
        assert_eq!(Data::from(words.clone()).decode_batch()?, batch);
        let lengths = bytemuck::cast_slice_mut::<_, u64>(&mut words).iter_mut().filter(|word| **word == ROWS as u64);
        lengths.for_each(|length| *length = 1 << 60);
        mentions(&fails(Data::from(words).decode_batch(), ErrorKind::Codec), &["claims 1152921504606846976 rows"]);
        Ok(())
    });
}

#[test]
fn a_slice_of_views_takes_none_of_the_other_rows_along() {
    run(async || {
        let [world] = Setup(builder("tcp")).job().await?;
        let length = |batch| world.encode_batch(&batch).map(|words| words.len());
        assert_eq!(length(batch(0, 3000).slice(2000, 8))?, length(batch(2000, 8))?);
        Ok(())
    });
}
