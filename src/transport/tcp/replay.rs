//! The bytes of a stream that its peer may not have yet, by their position in it.

use std::{collections::VecDeque, iter, ops::Range};

use crate::memory::Span;

/// Room for heartbeats and a few small messages, so that a link which is seldom used allocates nothing for them.
const KEPT_WHEN_IDLE: usize = 4 << 10;

/// Bytes that stay in their owner's memory.
struct Held {
    start: u64,
    /// How many bytes of the stream before these were copied.
    copied_before: u64,
    bytes: Span,
    is_zero_copy: bool,
}

impl Held {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

#[derive(Default)]
pub struct ReplayBuffer {
    positions: Range<u64>,
    /// The bytes between those that are held, and how many such there have ever been.
    copies: VecDeque<u8>,
    copied: u64,
    held: VecDeque<Held>,
}

impl ReplayBuffer {
    pub fn end(&self) -> u64 {
        self.positions.end
    }

    pub fn len(&self) -> usize {
        (self.positions.end - self.positions.start) as usize
    }

    pub fn copy(&mut self, bytes: &[u8]) {
        self.copies.extend(bytes);
        self.copied += bytes.len() as u64;
        self.positions.end += bytes.len() as u64;
    }

    pub fn hold(&mut self, bytes: Span, is_zero_copy: bool) {
        let held = Held { start: self.end(), copied_before: self.copied, bytes, is_zero_copy };
        self.positions.end = held.end();
        self.held.push_back(held);
    }

    /// Lets go of the bytes before `position`, which is at least that of the last call.
    pub fn release(&mut self, position: u64) {
        let (held, copies) = self.locate(position);
        self.held.drain(..held);
        self.copies.drain(..copies);
        self.positions.start = position;
    }

    pub fn shrink(&mut self) {
        self.copies.shrink_to(KEPT_WHEN_IDLE);
    }

    /// The bytes from `position` on, in pieces that are not empty. Each comes with whether it is zero-copy.
    pub fn pieces(&self, mut position: u64) -> impl Iterator<Item = (&[u8], bool)> {
        let (mut next_held, mut next_copy) = self.locate(position);
        let (front, back) = self.copies.as_slices();
        iter::from_fn(move || {
            let piece = match self.held.get(next_held) {
                Some(held) if held.start <= position => {
                    next_held += 1;
                    (&held.bytes[(position - held.start) as usize..], held.is_zero_copy)
                }
                held => {
                    let len = (held.map_or(self.end(), |held| held.start) - position) as usize;
                    let run =
                        if next_copy < front.len() { &front[next_copy..] } else { &back[next_copy - front.len()..] };
                    next_copy += len.min(run.len());
                    (&run[..len.min(run.len())], false)
                }
            };
            position += piece.0.len() as u64;
            Some(piece).filter(|(bytes, _)| !bytes.is_empty())
        })
    }

    pub fn begins_zero_copy(&self, position: u64) -> bool {
        self.held.get(self.locate(position).0).is_some_and(|held| held.start == position && held.is_zero_copy)
    }

    /// How many of `held`, and of `copies`, lie wholly before `position`.
    fn locate(&self, position: u64) -> (usize, usize) {
        let index = self.held.partition_point(|held| held.end() <= position);
        let (next, copied_by_then) =
            self.held.get(index).map_or((self.end(), self.copied), |held| (held.start, held.copied_before));
        let copies_after = self.copied - copied_by_then + next.saturating_sub(position);
        (index, self.copies.len() - copies_after as usize)
    }
}
