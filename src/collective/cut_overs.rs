//! Where one algorithm gives way to another. `docs/algorithms.md` has the measurements.

/// The same on every rank. Only tests use other values than the default, to force each algorithm.
#[derive(Clone, Copy, Debug)]
pub struct CutOvers {
    /// Up to here, sending to every rank takes at most one message more than log P rounds do.
    pub few_ranks: usize,
    /// Up to here, a rank can afford a link to every other.
    pub linked_whole: usize,
    /// A part up to this long costs less to copy in each round than to send by itself.
    pub small_part: usize,
    /// A message up to this long costs less to send whole in each round than to divide.
    pub small_message: usize,
    /// What a pipeline moves at a time. A piece of each operand fits a level 2 cache.
    pub piece: usize,
}

impl Default for CutOvers {
    fn default() -> Self {
        Self { few_ranks: 4, linked_whole: 16, small_part: 4 << 10, small_message: 16 << 10, piece: 256 << 10 }
    }
}

impl CutOvers {
    /// Whether `ranks` reduce `len` bytes fastest in log P rounds.
    pub(super) fn reduces_whole(&self, len: usize, ranks: usize) -> bool {
        // The alternatives, slices and a chain, take a step for each rank.
        len <= self.small_message.max((ranks * self.small_part).min(4 * self.piece))
    }

    /// Up to here, an algorithm among `ranks` may work on its whole buffer at once, so that must be contiguous.
    #[inline]
    pub fn longest_whole(&self, ranks: usize) -> usize {
        self.small_message.max(ranks * self.small_part)
    }

    /// The piece of a slice. On a network, each costs three control frames and their system calls.
    pub(super) fn slice_piece(&self, in_memory: bool) -> usize {
        if in_memory { self.piece } else { 2 * self.piece }
    }

    /// The most that is copied to the arena at once, for ranks that copy it out again: some 100 µs.
    pub(super) fn longest_staged(&self) -> usize {
        4 * self.piece
    }

    /// How much of a buffer is reduced across hosts at a time, if it needs a wide copy: some ms on a network.
    pub(super) fn widened_segment(&self) -> usize {
        16 * self.piece
    }

    /// The piece of a chain through `ranks`: short enough that filling the chain takes no longer than the rest.
    pub(super) fn chain_piece(&self, len: usize, ranks: usize) -> usize {
        (len / ranks).max(self.small_message).min(self.piece)
    }
}
