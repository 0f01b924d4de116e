//! This rank's part of one window, and what each verb does to it. Every request is checked again here.

use std::ops::Range;

use crate::{
    memory::{Combiner, ElementType, Region, Span, Update, WindowSegment},
    wire::{OperatorName, Rejection, Verb},
};

const WORD: usize = size_of::<u64>();

pub struct Exposure {
    pub segment: WindowSegment,
    pub element: ElementType,
    pub combiner: fn(ElementType, OperatorName) -> Option<Combiner>,
}

impl Exposure {
    fn range(&self, offset: usize, len: usize) -> Result<Range<usize>, Rejection> {
        let end = offset.checked_add(len).filter(|&end| end <= self.segment.len());
        end.map(|end| offset..end).ok_or(Rejection::OutOfBounds { len: self.segment.len() })
    }

    /// Where `len` bytes of operands go, if into the window.
    pub(super) fn destination(&self, verb: Verb, offset: usize, len: usize) -> Result<Option<Region>, Rejection> {
        let combiner = match (verb, len) {
            (Verb::Get | Verb::FetchAdd, WORD) | (Verb::CompareAndSwap, 16) => return Ok(None),
            (Verb::Put, _) => Some(None),
            (Verb::Accumulate { operator }, _) => (self.combiner)(self.element, operator)
                .filter(|combiner| (offset | len).is_multiple_of(combiner.size))
                .map(Some),
            _ => None,
        };
        let combiner = combiner.filter(|_| self.segment.is_writable()).ok_or(Rejection::Unsuitable)?;
        Ok(Some(self.segment.destination(self.range(offset, len)?, combiner)))
    }

    /// The payload of the reply, once the operands are in.
    pub(super) fn answer(&self, verb: Verb, offset: usize, operands: &[u8]) -> Result<Span, Rejection> {
        let mut words = operands.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        let words = [(); 2].map(|()| words.next().unwrap_or(0));
        match verb {
            Verb::Put | Verb::Accumulate { .. } => Ok(Span::default()),
            Verb::Get => Ok(self.segment.source(self.range(offset, words[0] as usize)?)),
            Verb::FetchAdd | Verb::CompareAndSwap => {
                let [first, new] = words;
                let update =
                    if verb == Verb::FetchAdd { Update::Add(first) } else { Update::Swap { expected: first, new } };
                let found =
                    self.segment.update(self.range(offset, WORD)?.start, update).ok_or(Rejection::Unsuitable)?;
                Ok(Span::copy_of(&found.to_le_bytes()))
            }
        }
    }
}
