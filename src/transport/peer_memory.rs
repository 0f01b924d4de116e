//! Direct access to the memory of a peer on the same host.

use std::sync::{Arc, atomic::AtomicU64};

use crate::{
    Rank,
    memory::{Access, Gate, Lease, Region, Span, View},
    wire::{Location, TransferId},
};

/// How many transfers one rank can share with one peer at a time.
pub const CLAIM_SLOTS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer to this rank.
    In,
    Out,
}

/// How some memory of a peer is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Mapped,
    Cma,
}

impl Reach {
    /// Whether it is the quickest way for local bytes that lie in runs of this mean length.
    pub fn suits(self, run_len: usize) -> bool {
        self == Self::Mapped || run_len >= super::SHORTEST_VECTOR
    }
}

/// Used outside the engine's lock, from any thread. While it lives, the peer counts this rank as able to touch its
/// memory.
///
/// A location is good from the frame that gave it until its transfer ends.
pub trait PeerMemory: Send + Sync {
    /// How bytes would move in `direction` from or to `location`, if they can. The answer can turn to `None`.
    fn reach(&self, location: Location, direction: Direction) -> Option<Reach>;

    /// Returns how many bytes were read. If not all, this path is lost and the rest must take another.
    fn read(&self, from: Location, into: &mut Region) -> usize;

    /// Returns how many bytes were written, as `read` does.
    fn write(&self, from: &View, to: Location) -> usize;

    /// Takes a lease on the peer's bytes of transfer `id`, unless too many are out. Returns the bytes and the number
    /// that the peer passes to `lease`. With access to write, they thaw to a borrowed region.
    fn borrow(self: Arc<Self>, source: Location, len: usize, id: TransferId, access: Access) -> Option<(Span, u16)>;

    /// The lender's side of `borrow`, unless the number is out of range.
    fn lease(&self, number: u16, id: TransferId) -> Option<Box<dyn Lease>>;

    /// What this rank's writes to the windows of the peer, which they know as `owner`, go through.
    fn gate(&self, owner: Rank) -> Option<Gate>;

    /// Ends the peer's writes to this rank's windows, for good. It makes no system call.
    fn close_gate(&self);

    /// Words that both ranks see, in which they divide the work of transfers that run in `direction`.
    fn claims(&self, direction: Direction) -> &[AtomicU64; CLAIM_SLOTS];

    /// Whether the peer is known to be past touching this rank's memory.
    fn has_let_go(&self) -> bool;
}
