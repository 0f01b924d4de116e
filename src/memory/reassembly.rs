//! The destination of a transfer, which fills in any order.

use std::{collections::BTreeMap, ops::Range};

use super::{Region, Whole};

/// Hands out each byte of a destination once, so that no fragment can overlap another or fall outside.
pub struct ReassemblyBuffer {
    whole: Whole,
    /// The bytes not yet handed out, by offset.
    holes: BTreeMap<usize, Region>,
}

impl ReassemblyBuffer {
    /// A reassembly buffer for `len` bytes at the front of `destination`.
    pub fn new(destination: Region, len: usize) -> Self {
        let (whole, mut hole) = destination.divide(false);
        hole.truncate(len);
        Self { whole, holes: BTreeMap::from([(0, hole)]) }
    }

    /// The bytes of `range`, or `None` if any of them is outside or was handed out before.
    pub fn take(&mut self, range: Range<usize>) -> Option<Region> {
        let (&start, hole) = self.holes.range_mut(..=range.start).next_back()?;
        if range.is_empty() || range.end - start > hole.len() {
            return None;
        }
        let mut piece = hole.split_off(range.start - start);
        if hole.is_empty() {
            self.holes.remove(&start);
        }
        if piece.len() > range.len() {
            self.holes.insert(range.end, piece.split_off(range.len()));
        }
        Some(piece)
    }

    /// As `take`, for as much of the front of `range` as lies in one run.
    pub fn take_run(&mut self, range: Range<usize>) -> Option<Region> {
        let (&start, hole) = self.holes.range(..=range.start).next_back()?;
        let run_len = hole.run_len_at(range.start - start);
        self.take(range.start..range.end.min(range.start + run_len))
    }

    /// Returns the unfilled end of a piece, which begins at `offset`.
    pub fn give_back(&mut self, offset: usize, piece: Region) {
        // An empty piece may begin where a hole does, and must not replace it.
        if !piece.is_empty() {
            self.holes.insert(offset, piece);
        }
    }

    /// The whole destination, or `None` while a piece of it is still out.
    pub fn finish(self) -> Option<Region> {
        drop(self.holes);
        self.whole.reclaim()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_byte_is_handed_out_once() {
        let mut buffer = ReassemblyBuffer::new(Region::from_vec(vec![9u8; 12]), 10);
        buffer.take(4..6).unwrap().fill(2);
        for refused in [3..5, 5..7, 4..6, 0..10, 8..11, 10..11, 2..2, usize::MAX - 1..usize::MAX] {
            assert!(buffer.take(refused.clone()).is_none(), "{refused:?}");
        }
        buffer.take(6..10).unwrap().fill(3);
        buffer.take(0..4).unwrap().fill(1);
        assert_eq!(*buffer.finish().unwrap(), [1, 1, 1, 1, 2, 2, 3, 3, 3, 3, 9, 9]);
    }

    #[test]
    fn a_run_that_was_given_back_is_taken_again_whatever_is_asked_for_after_it() {
        let mut buffer = ReassemblyBuffer::new(Region::from_vec(vec![0u8; 8]), 8);
        let refused = buffer.take_run(0..3).unwrap();
        buffer.give_back(0, refused);
        assert_eq!(
            [0..6, 3..6, 3..6].map(|range| buffer.take_run(range).map(|run| run.len())),
            [Some(3), Some(3), None]
        );
    }

    #[test]
    fn giving_back_nothing_leaves_the_next_hole_open() {
        let mut buffer = ReassemblyBuffer::new(Region::from_vec(vec![0u8; 8]), 8);
        let unfilled = buffer.take(0..4).unwrap().split_off(4);
        buffer.give_back(4, unfilled);
        assert!(buffer.take(4..8).is_some());
    }

    #[test]
    fn a_destination_is_not_given_back_while_a_piece_is_out() {
        let mut buffer = ReassemblyBuffer::new(Region::from_vec(vec![0u8; 4]), 4);
        let _piece = buffer.take(0..1);
        assert!(buffer.finish().is_none());
    }
}
