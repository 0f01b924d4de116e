//! The sending half of a shuffle of batches. It gathers them, since each part costs frames and a schema.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use arrow_array::RecordBatch;
use futures::{Sink, SinkExt};

use super::{Encoder, Word};
use crate::{Communicator, Error, Rank, Result, ShuffleSender};

/// A part goes once it holds this much. A longer one leaves the receiver's cache before it is read.
const FULL_PART: usize = 1 << 20;
/// The most that is gathered for all ranks together.
const MOST_GATHERED: usize = 8 << 20;

pub struct BatchSender {
    world: Communicator,
    parts: ShuffleSender<Word>,
    /// By rank.
    gathered: Vec<Option<Part>>,
}

struct Part {
    encoder: Encoder,
    /// It has the schema of all the part's batches, and no rows.
    empty: RecordBatch,
}

impl Part {
    fn suits(&self, batch: &RecordBatch) -> bool {
        let (ours, theirs) = (self.empty.schema_ref(), batch.schema_ref());
        // Arrow's equality overlooks whether a dictionary is ordered.
        let orders = |batch: &RecordBatch| {
            Vec::from_iter(batch.schema_ref().flattened_fields().iter().map(|field| field.dict_is_ordered()))
        };
        Arc::ptr_eq(ours, theirs) || ours == theirs && orders(&self.empty) == orders(batch)
    }
}

impl BatchSender {
    pub fn new(world: Communicator, parts: ShuffleSender<Word>) -> Self {
        Self { gathered: (0..world.size()).map(|_| None).collect(), world, parts }
    }

    fn send_gathered(&mut self, to: Rank) {
        if let Some(part) = self.gathered[to].take() {
            self.parts.push(to, self.world.finish_for(to, part.encoder));
        }
    }

    fn send_all_gathered(&mut self) {
        (0..self.gathered.len()).for_each(|to| self.send_gathered(to));
    }
}

impl Sink<(Rank, RecordBatch)> for BatchSender {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        self.parts.poll_ready_unpin(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, (to, batch): (Rank, RecordBatch)) -> Result<()> {
        self.parts.check_open(to)?;
        if self.gathered[to].as_ref().is_some_and(|part| !part.suits(&batch)) {
            self.send_gathered(to);
        }
        let full = FULL_PART.min(MOST_GATHERED / self.gathered.len());
        let held = match &mut self.gathered[to] {
            Some(Part { encoder, .. }) => encoder.push(&batch).map(|()| encoder.held()),
            none => Encoder::of(&batch).map(|encoder| {
                none.insert(Part { encoder, empty: RecordBatch::new_empty(batch.schema()) }).encoder.held()
            }),
        };
        if !held.as_ref().is_ok_and(|&held| held < full) {
            self.send_gathered(to);
        }
        held.map(drop)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        self.send_all_gathered();
        self.parts.poll_flush_unpin(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        self.send_all_gathered();
        self.parts.poll_close_unpin(cx)
    }
}
