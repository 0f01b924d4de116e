//! The batches of an Arrow IPC stream that a peer has made, checked and uncopied.

use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;

use super::{END, Word};
use crate::Data;

const NOT_A_STREAM: &str = "the bytes are not a whole stream of batches";

/// It gives at least one item, and ends after its first error.
pub struct Decoder {
    reader: StreamDecoder,
    /// `None` at the end.
    rest: Option<Result<Buffer, String>>,
}

impl Decoder {
    pub fn new(words: Data<Word>) -> Self {
        let rest = check_claims(bytemuck::cast_slice(&words)).map(|()| Buffer::from(words.into_bytes()));
        Self { reader: StreamDecoder::new().with_require_alignment(true), rest: Some(rest) }
    }

    pub fn only_batch(mut self) -> Result<RecordBatch, String> {
        let batch = self.next().expect("there is a first item")?;
        self.rest.is_none().then_some(batch).ok_or_else(|| "the bytes are not exactly one batch".into())
    }

    fn decode(&mut self, mut rest: Buffer) -> Result<RecordBatch, String> {
        // Arrow checks every length and offset, but some of them by a panic.
        let decoded = catch_unwind(AssertUnwindSafe(|| self.reader.decode(&mut rest)));
        let batch = decoded.map_err(|_| "Arrow's reader has panicked")?.map_err(|error| error.to_string())?;
        let batch = batch.ok_or(NOT_A_STREAM)?;
        self.rest = (!rest.starts_with(&END)).then_some(Ok(rest));
        Ok(batch)
    }
}

impl Iterator for Decoder {
    type Item = Result<RecordBatch, String>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.rest.take()?.and_then(|rest| self.decode(rest)))
    }
}

/// Arrow allocates as much as a compressed buffer or a column of nulls claims, and a failed allocation aborts.
fn check_claims(mut rest: &[u8]) -> Result<(), String> {
    let most_rows = (8 * rest.len() as u64).max(1 << 31);
    loop {
        let (len, after) = rest.strip_prefix(&[0xff; 4]).and_then(<[u8]>::split_first_chunk).ok_or(NOT_A_STREAM)?;
        let (header, after) = after.split_at_checked(u32::from_le_bytes(*len) as usize).ok_or(NOT_A_STREAM)?;
        if header.is_empty() {
            return if after.len() < size_of::<Word>() { Ok(()) } else { Err(NOT_A_STREAM.into()) };
        }
        let message = arrow_ipc::root_as_message(header).map_err(|error| error.to_string())?;
        let dictionary = message.header_as_dictionary_batch();
        if let Some(batch) = message.header_as_record_batch().or_else(|| dictionary?.data()) {
            if batch.compression().is_some() || dictionary.is_some_and(|it| it.isDelta()) {
                return Err("it is compressed, or adds to a dictionary".into());
            }
            if let Some(node) = batch.nodes().into_iter().flatten().find(|node| node.length() as u64 > most_rows) {
                return Err(format!("a column claims {} rows", node.length()));
            }
        }
        rest = after.get(message.bodyLength() as usize..).ok_or(NOT_A_STREAM)?;
    }
}
