//! Ranks in a circle.

use crate::{Rank, protocol::Round};

/// A rank's place among the others.
#[derive(Clone, Copy)]
pub struct Ring {
    pub rank: Rank,
    pub size: usize,
}

impl Ring {
    /// The rank `distance` places on. The distance is at most the size.
    #[inline]
    pub(super) fn ahead(self, distance: usize) -> Rank {
        let rank = self.rank + distance;
        if rank < self.size { rank } else { rank - self.size }
    }

    #[inline]
    pub(super) fn behind(self, distance: usize) -> Rank {
        self.ahead(self.size - distance)
    }

    /// How many places this rank is ahead of `other`.
    #[inline]
    pub(super) fn past(self, other: Rank) -> usize {
        self.behind(other)
    }

    /// Every other rank, beginning with the next. As each begins elsewhere, no rank is everyone's first.
    pub(super) fn onwards(self) -> impl Iterator<Item = Rank> + Clone {
        (1..self.size).map(move |distance| self.ahead(distance))
    }

    /// Every other rank, in the order in which they turn to this one going [`onwards`](Self::onwards).
    pub(super) fn backwards(self) -> impl Iterator<Item = Rank> + Clone {
        (1..self.size).map(move |distance| self.behind(distance))
    }

    /// The round that sends `message` that far ahead, and receives from as far behind. `None` once that is full circle.
    #[inline]
    pub(super) fn round(self, distance: usize, message: &[u8]) -> Option<Round<'_>> {
        (distance < self.size)
            .then(|| Round { send: Some((self.ahead(distance), message)), from: Some(self.behind(distance)) })
    }

    /// The distances 1, 2, 4, ... below the size: the rounds after which every rank has heard from every other.
    pub(super) fn doubling(self) -> impl Iterator<Item = usize> {
        (0..usize::BITS).map(|round| 1 << round).take_while(move |&distance| distance < self.size)
    }
}
