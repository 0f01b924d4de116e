//! How the two ends of a transfer divide its copying, without waiting for each other.
//!
//! They share one word: the transfer's id, and the first and last chunks not yet claimed. The receiver claims from the
//! front and the sender from the back. So an end that is busy elsewhere simply does none of the work.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use crate::{transport::Direction, wire::TransferId};

/// One copy takes some tens of µs, which bounds a poll and still hides the cost of a system call.
pub const LARGEST_CHUNK: usize = 512 << 10;
/// A rank that copies alone leaves no other idle at the end, so it takes more at once.
const LONGEST_ALONE: usize = 2 * LARGEST_CHUNK;
/// With smaller chunks, the sender's help costs more in frames than it saves in copying.
pub const SMALLEST_CHUNK: usize = 16 << 10;
const PAGE: usize = 4096;

/// `None` if nothing is left.
type Claim = Option<Range<usize>>;

/// The bytes of a transfer that one end is to copy.
pub enum Portion {
    Range(Range<usize>),
    /// Whichever chunks it can claim in the word of this slot.
    Claims(u8),
}

fn chunk_len(len: usize) -> usize {
    let half = len.div_ceil(2).clamp(SMALLEST_CHUNK, LARGEST_CHUNK);
    half.max(len.div_ceil(u16::MAX.into())).next_multiple_of(PAGE)
}

fn pack(id: TransferId, chunks: Range<u16>) -> u64 {
    id << 32 | u64::from(chunks.start) << 16 | u64::from(chunks.end)
}

/// The receiver puts every chunk of a transfer up for claiming.
pub fn open(word: &AtomicU64, id: TransferId, len: usize) {
    // Relaxed throughout: the word only divides the work. Frames order the bytes.
    word.store(pack(id, 0..len.div_ceil(chunk_len(len)) as u16), Ordering::Relaxed);
}

/// Claims up to `most` chunks from this side's end. The word of another transfer, or nonsense, yields none.
fn claim(word: &AtomicU64, id: TransferId, len: usize, side: Direction, most: u16) -> Claim {
    let mut claimed = 0..0;
    let take = |word: u64| {
        let (front, back) = ((word >> 16) as u16, word as u16);
        let count = back.saturating_sub(front).min(most);
        let rest;
        (claimed, rest) = match side {
            Direction::In => (front..front + count, front + count..back),
            Direction::Out => (back - count..back, front..back - count),
        };
        (count > 0 && word == pack(id, front..back)).then(|| pack(id, rest))
    };
    word.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).ok()?;
    let offset = |chunk: u16| usize::from(chunk).saturating_mul(chunk_len(len)).min(len);
    Some(offset(claimed.start)..offset(claimed.end)).filter(|range| !range.is_empty())
}

impl Portion {
    /// Takes the next chunk of a transfer of `len` bytes, or if `most` is more than one, all that is left.
    pub fn take(&mut self, words: &[AtomicU64], side: Direction, id: TransferId, len: usize, most: u16) -> Claim {
        match self {
            Self::Claims(slot) => claim(&words[usize::from(*slot)], id, len, side, most),
            Self::Range(rest) => {
                let end = if most > 1 { rest.end } else { rest.start + rest.len().min(LONGEST_ALONE) };
                Some(std::mem::replace(&mut rest.start, end)..end).filter(|range| !range.is_empty())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_ends_claim_every_byte_once_at_any_size() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in [1, SMALLEST_CHUNK + 1, (1 << 31) + 100, (1 << 32) + 65_536, (1 << 45) + 1] {
            let word = AtomicU64::new(0);
            open(&word, 7, len);
            let mut rest = 0..len;
            while !rest.is_empty() {
                if random.bool() {
                    let front = claim(&word, 7, len, Direction::In, 1).unwrap();
                    assert_eq!(std::mem::replace(&mut rest.start, front.end), front.start);
                } else {
                    let back = claim(&word, 7, len, Direction::Out, 1).unwrap();
                    assert_eq!(std::mem::replace(&mut rest.end, back.start), back.end);
                }
            }
            assert_eq!(claim(&word, 7, len, Direction::Out, 1), None);
        }
    }

    #[test]
    fn a_sender_that_comes_late_claims_nothing_of_the_next_transfer() {
        let word = AtomicU64::new(0);
        open(&word, 8, 1 << 20);
        assert_eq!(claim(&word, 7, 1 << 20, Direction::Out, 1), None);
        assert_eq!(claim(&word, 8, 1 << 20, Direction::In, u16::MAX), Some(0..1 << 20));
    }
}
