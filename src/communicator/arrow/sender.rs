//! The sending half of a shuffle of batches. It gathers them, since each part costs frames and a schema.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use arrow_array::RecordBatch;
use futures::{Sink, SinkExt};

use super::{Encoder, Word};
use crate::{Communicator, Error, Rank, Result, ShuffleSender};

/// A part goes once it is this long. A longer one leaves the receiver's cache before it is read.
const FULL_PART: usize = 1 << 20;
/// The most that is gathered for all ranks together.
const MOST_GATHERED: usize = 8 << 20;

pub struct BatchSender {
    world: Communicator,
    parts: ShuffleSender<Word>,
    /// By rank.
    gathered: Vec<Option<Encoder>>,
}

impl BatchSender {
    pub fn new(world: Communicator, parts: ShuffleSender<Word>) -> Self {
        Self { gathered: (0..world.size()).map(|_| None).collect(), world, parts }
    }

    fn send_gathered(&mut self, to: Rank) -> Result<()> {
        let Some(encoder) = self.gathered[to].take() else { return Ok(()) };
        self.parts.push(to, self.world.prepared_for(to, encoder.finish()?)?)
    }

    fn send_all_gathered(&mut self) -> Result<()> {
        (0..self.gathered.len()).try_for_each(|to| self.send_gathered(to))
    }
}

impl Sink<(Rank, RecordBatch)> for BatchSender {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        self.parts.poll_ready_unpin(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, (to, batch): (Rank, RecordBatch)) -> Result<()> {
        self.parts.check_open(to)?;
        if self.gathered[to].as_ref().is_some_and(|encoder| !encoder.suits(&batch)) {
            self.send_gathered(to)?;
        }
        let full = FULL_PART.min(MOST_GATHERED / self.gathered.len());
        let len = match &mut self.gathered[to] {
            Some(encoder) => encoder.push(&batch).map(|()| encoder.len()),
            none => Encoder::of(&batch).map(|encoder| none.insert(encoder).len()),
        };
        if !len.as_ref().is_ok_and(|&len| len < full) {
            self.send_gathered(to)?;
        }
        len.map(drop)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        self.send_all_gathered()?;
        self.parts.poll_flush_unpin(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        self.send_all_gathered()?;
        self.parts.poll_close_unpin(cx)
    }
}
