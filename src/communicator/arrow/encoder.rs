//! An Arrow IPC stream whose long buffers stay where the batches have them.

use std::{mem, sync::Arc};

use arrow_array::{
    ArrayRef, GenericByteViewArray, RecordBatch, RecordBatchOptions,
    cast::AsArray,
    types::{BinaryViewType, ByteViewType, StringViewType},
};
use arrow_buffer::Buffer;
use arrow_ipc::writer::StreamEncoder;

use super::{END, Word};
use crate::{Error, ErrorKind, Result, memory::Span};

/// Shorter pieces are copied together. Freeing each of them later, when no cache holds it, would take longer.
const SHORTEST_KEPT: usize = 4 << 10;

pub struct Encoder {
    writer: StreamEncoder,
    pieces: Vec<Buffer>,
    /// What follows those.
    tail: Vec<u8>,
    len: usize,
    held: usize,
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Codec, format!("cannot encode a batch: {error}"))
}

impl Encoder {
    /// A stream that begins with `batch`.
    pub fn of(batch: &RecordBatch) -> Result<Self> {
        let writer = StreamEncoder::try_new(batch.schema_ref()).map_err(failed)?;
        let mut this = Self { writer, pieces: Vec::new(), tail: Vec::new(), len: 0, held: 0 };
        this.push(batch)?;
        Ok(this)
    }

    /// The most memory that it keeps from being freed. A slice of a batch keeps the whole.
    pub fn held(&self) -> usize {
        self.held
    }

    /// Whether most of that is not its own bytes.
    pub fn holds_excess(&self) -> bool {
        self.held / 2 > self.len
    }

    /// The batch has the schema of the first. After an error it has the batches before, and may only be finished.
    pub fn push(&mut self, batch: &RecordBatch) -> Result<()> {
        let columns = batch.columns().iter().map(|column| {
            let compact = compact::<StringViewType>(column).or_else(|| compact::<BinaryViewType>(column));
            compact.unwrap_or_else(|| column.clone())
        });
        let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        let batch = RecordBatch::try_new_with_options(batch.schema(), columns.collect(), &rows).map_err(failed)?;
        for piece in self.writer.encode(&batch).map_err(failed)? {
            self.len += piece.len();
            if piece.len() < SHORTEST_KEPT {
                self.held += piece.len();
                self.tail.extend_from_slice(&piece);
            } else {
                self.held += piece.capacity().max(piece.len());
                self.pieces.extend((!self.tail.is_empty()).then(|| Buffer::from_vec(mem::take(&mut self.tail))));
                self.pieces.push(piece);
            }
        }
        Ok(())
    }

    /// The stream, and zeros up to a whole word.
    pub fn finish(self) -> Span {
        let Self { mut pieces, mut tail, len, .. } = self;
        tail.extend_from_slice(&END);
        let len = len + END.len();
        tail.resize(tail.len() + len.next_multiple_of(size_of::<Word>()) - len, 0);
        pieces.push(Buffer::from_vec(tail));
        Span::joined(pieces)
    }
}

/// Views keep all the bytes that they were cut from, as after a filter or a slice, and Arrow would write those too.
fn compact<T: ByteViewType>(column: &ArrayRef) -> Option<ArrayRef> {
    let views: &GenericByteViewArray<T> = column.as_byte_view_opt()?;
    let held: usize = views.data_buffers().iter().map(|buffer| buffer.len()).sum();
    (views.total_buffer_bytes_used() < held).then(|| Arc::new(views.gc()) as _)
}
