//! Arrow's record batches, as messages.

mod decoder;
mod encoder;
mod sender;

use arrow_array::RecordBatch;
use futures::{Sink, Stream, StreamExt, future::Either, stream};

use self::{decoder::Decoder, encoder::Encoder, sender::BatchSender};
use super::{Communicator, Operation, Select, calls, operation, point_to_point::message};
use crate::{
    Data, Error, ErrorKind, Rank, Result, Tag, collective,
    memory::{Span, SpanOf},
    protocol::{self, Content, Expects},
    wire::Collective,
};

/// A batch travels as these, so that it arrives aligned for every type of column.
type Word = u128;
/// The last message of an Arrow IPC stream.
const END: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

/// With the feature `arrow`. A batch may have nested types and dictionaries, and brings its own schema.
///
/// Its receiver checks it, and uses it where it has arrived. On one host that is a copy which its sender has made. To a
/// single rank elsewhere, the link takes it from its own buffers. Bytes that are not a valid batch give [`Codec`](ErrorKind::Codec).
impl Communicator {
    /// As [`send`](Self::send).
    pub fn send_batch(&self, to: Rank, tag: Tag, batch: &RecordBatch) -> Operation<()> {
        match Encoder::of(batch) {
            Ok(encoder) => self.send(to, tag, SpanOf::<Word>::from(self.finish_for(to, encoder))),
            Err(error) => self.ended(Err(error), Content::Nothing, operation::unit),
        }
    }

    /// As [`recv_as`](Self::recv_as). Resolves to the rank that sent the batch, and the batch.
    pub fn recv_batch(&self, from: impl Select<Rank>, tag: impl Select<Tag>) -> Operation<(Rank, RecordBatch)> {
        let expects = super::element_type::<Word>().map(Expects::Elements);
        self.receive(from, tag, expects, protocol::Sink::Data, |done| {
            message::<Word>(done).and_then(|message| sent_by(message.source, message.data))
        })
    }

    /// As [`allgather`](Self::allgather). The ranks' schemas may differ.
    pub fn allgather_batches(&self, batch: &RecordBatch) -> Operation<Vec<RecordBatch>> {
        let output = |done| {
            let parts = calls::parts::<Word>(done)?.into_iter().enumerate();
            parts.map(|(rank, part)| Ok(sent_by(rank, part)?.1)).collect()
        };
        match self.encode_batch(batch) {
            Ok(words) => self.call_with(words, |_| Ok(Collective::Allgather), output, |call, part| async move {
                call.end(collective::allgather(&call, part).await.map(Content::Parts)).await
            }),
            Err(error) => self.refuse(error, None, output),
        }
    }

    /// As [`shuffle`](Self::shuffle). Until a flush, batches for one rank are gathered into parts of up to about 1 MiB,
    /// whose memory they then share. After a malformed part the stream goes on.
    pub fn shuffle_batches(
        &self,
    ) -> (
        impl Sink<(Rank, RecordBatch), Error = Error> + Send + Unpin + use<>,
        impl Stream<Item = Result<(Rank, RecordBatch)>> + Send + Unpin + use<>,
    ) {
        let (sender, receiver) = self.shuffle::<Word>();
        let batches = |part| match part {
            Ok((from, words)) => {
                Either::Left(stream::iter(Decoder::new(words).map(move |batch| from_rank(from, batch))))
            }
            Err(error) => Either::Right(stream::iter([Err(error)])),
        };
        (BatchSender::new(self.clone(), sender), receiver.flat_map(batches))
    }

    /// A batch as data for any other verb, such as a request or a broadcast. [`Data::decode_batch`] undoes it.
    ///
    /// It is an Arrow IPC stream of one batch, and zeros up to a whole element, in memory from [`alloc`](Self::alloc).
    pub fn encode_batch(&self, batch: &RecordBatch) -> Result<Data<u128>> {
        self.copy_of_words(&Encoder::of(batch)?.finish())
    }

    fn copy_of_words(&self, stream: &Span) -> Result<Data<Word>> {
        let mut words = self.alloc::<Word>(stream.len() / size_of::<Word>())?;
        stream.view().pack_into(bytemuck::cast_slice_mut(&mut words));
        Ok(words.freeze())
    }

    /// The stream is copied for a rank that can use the copy where it lies, and to let go of memory that is not sent.
    fn finish_for(&self, to: Rank, encoder: Encoder) -> Span {
        let is_copied = self.roster().can_borrow(to) || encoder.holds_excess();
        let stream = encoder.finish();
        // Where there is no memory for that, it can still go as it is.
        is_copied.then(|| self.copy_of_words(&stream).ok()).flatten().map_or(stream, Data::into_span)
    }
}

impl Data<u128> {
    /// The batch that [`Communicator::encode_batch`] made these of. Its columns are this memory, uncopied.
    ///
    /// # Errors
    /// [`Codec`](ErrorKind::Codec) unless the bytes are one valid batch.
    pub fn decode_batch(self) -> Result<RecordBatch> {
        Decoder::new(self)
            .only_batch()
            .map_err(|fault| Error::new(ErrorKind::Codec, format!("cannot decode a batch: {fault}")))
    }
}

fn sent_by(rank: Rank, words: Data<Word>) -> Result<(Rank, RecordBatch)> {
    from_rank(rank, Decoder::new(words).only_batch())
}

fn from_rank(rank: Rank, decoded: Result<RecordBatch, String>) -> Result<(Rank, RecordBatch)> {
    let malformed =
        |fault| Error::blaming(ErrorKind::Codec, [rank], format!("rank {rank} sent a malformed batch: {fault}"));
    Ok((rank, decoded.map_err(malformed)?))
}
