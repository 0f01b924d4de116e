//! Collectives, each a plain `async fn` over point-to-point steps.
//!
//! Every algorithm begins by sending to the next rank and receiving from the one before. So if any two ranks disagree
//! on a call, two neighbours do, and one of them sees the other's signature.

mod allgather;
mod allgather_in_place;
mod barrier;
mod call;

pub use self::{
    allgather::allgather,
    allgather_in_place::{SmallAllgather, allgather_in_place},
    barrier::Barrier,
    call::Call,
};
use crate::Rank;

/// A rank's place among the others, round a ring.
#[derive(Clone, Copy)]
pub struct Ring {
    pub rank: Rank,
    pub size: usize,
}

impl Ring {
    /// The rank `distance` places on. The distance is at most the size.
    #[inline]
    fn ahead(self, distance: usize) -> Rank {
        let rank = self.rank + distance;
        if rank < self.size { rank } else { rank - self.size }
    }

    #[inline]
    fn behind(self, distance: usize) -> Rank {
        self.ahead(self.size - distance)
    }
}

/// The distances 1, 2, 4, ... below `size`: the rounds after which every rank has heard from every other.
fn doubling(size: usize) -> impl Iterator<Item = usize> {
    (0..usize::BITS).map(|round| 1 << round).take_while(move |&distance| distance < size)
}
