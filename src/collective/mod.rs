//! Collectives, each a plain `async fn` over point-to-point steps.
//!
//! Every algorithm begins by sending to the next rank and receiving from the one before. So if any two ranks disagree
//! on a call, two neighbours do, and one of them sees the other's signature.

mod allgather;
mod allgather_in_place;
mod barrier;
mod call;

pub use self::{allgather::allgather, allgather_in_place::allgather_in_place, barrier::barrier, call::Call};

/// The distances 1, 2, 4, ... below `size`: the rounds after which every rank has heard from every other.
fn doubling(size: usize) -> impl Iterator<Item = usize> {
    (0..usize::BITS).map(|round| 1 << round).take_while(move |&distance| distance < size)
}
