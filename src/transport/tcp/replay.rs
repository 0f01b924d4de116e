//! The bytes of a stream that its peer may not have yet, by their position in it.

use std::{collections::VecDeque, iter, ops::Range};

use crate::memory::{Span, View};

/// Room for heartbeats and a few small messages, so that a link which is seldom used allocates nothing for them.
const KEPT_WHEN_IDLE: usize = 4 << 10;

enum Bytes {
    /// In their owner's memory.
    Shared(Span),
    ZeroCopy(Span),
    /// A payload that lay scattered, or in a window that may change.
    Packed(Vec<u8>),
}

/// A long run of the stream, which has a place of its own.
struct Held {
    start: u64,
    /// How many bytes of the stream before these were copied.
    copied_before: u64,
    bytes: Bytes,
}

impl Held {
    fn bytes(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Shared(bytes) | Bytes::ZeroCopy(bytes) => bytes,
            Bytes::Packed(bytes) => bytes,
        }
    }

    fn is_zero_copy(&self) -> bool {
        matches!(self.bytes, Bytes::ZeroCopy(_))
    }

    fn end(&self) -> u64 {
        self.start + self.bytes().len() as u64
    }
}

#[derive(Default)]
pub struct ReplayBuffer {
    positions: Range<u64>,
    /// The bytes between those that are held, and how many such there have ever been.
    copies: VecDeque<u8>,
    copied: u64,
    held: VecDeque<Held>,
    /// For packing into. Several are freed at once, which the allocator would hand back to the kernel each time.
    spare: Vec<Vec<u8>>,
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
        self.push(if is_zero_copy { Bytes::ZeroCopy(bytes) } else { Bytes::Shared(bytes) });
    }

    pub fn pack(&mut self, payload: &View) {
        let mut bytes = self.spare.pop().unwrap_or_default();
        bytes.resize(payload.len(), 0);
        // A short payload must not keep a long buffer, or what is kept would have no bound.
        bytes.shrink_to(2 * bytes.len());
        payload.pack_into(&mut bytes);
        self.push(Bytes::Packed(bytes));
    }

    fn push(&mut self, bytes: Bytes) {
        let held = Held { start: self.end(), copied_before: self.copied, bytes };
        self.positions.end = held.end();
        self.held.push_back(held);
    }

    /// Lets go of the bytes before `position`, which is at least that of the last call.
    pub fn release(&mut self, position: u64) {
        let (held, copies) = self.locate(position);
        for held in self.held.drain(..held) {
            if let Bytes::Packed(bytes) = held.bytes {
                self.spare.push(bytes);
            }
        }
        self.copies.drain(..copies);
        self.positions.start = position;
    }

    pub fn shrink(&mut self) {
        self.copies.shrink_to(KEPT_WHEN_IDLE);
        self.spare = Vec::new();
    }

    /// The bytes from `position` on, if they are copies that lie in one piece, as those of a few small frames do.
    pub fn last_piece(&self, position: u64) -> Option<&[u8]> {
        let (front, back) = self.copies.as_slices();
        let last = if back.is_empty() { front } else { back };
        let start = last.len().checked_sub((self.end() - position) as usize)?;
        self.held.back().is_none_or(|held| held.end() <= position).then(|| &last[start..])
    }

    /// The bytes from `position` on, in pieces that are not empty. Each comes with whether it is zero-copy.
    pub fn pieces(&self, mut position: u64) -> impl Iterator<Item = (&[u8], bool)> {
        let (mut next_held, mut next_copy) = self.locate(position);
        let (front, back) = self.copies.as_slices();
        iter::from_fn(move || {
            let piece = match self.held.get(next_held) {
                Some(held) if held.start <= position => {
                    next_held += 1;
                    (&held.bytes()[(position - held.start) as usize..], held.is_zero_copy())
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
        self.held.get(self.locate(position).0).is_some_and(|held| held.start == position && held.is_zero_copy())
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
