//! A peer's memory as this rank reaches it, and the leases between the two.
//!
//! Everything that can touch the peer's memory holds the [`Neighbour`], borrowed data included. Only when the last of
//! them is gone does this rank [let go](Bond::let_go).

use std::{
    ptr::NonNull,
    slice,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use super::{bond::Bond, cma::Cma, peer_arena::PeerArena};
use crate::{
    Rank,
    memory::{Access, Gate, Lease, Region, Span, View},
    transport::{CLAIM_SLOTS, Direction, PeerMemory, Reach},
    wire::{Location, TransferId},
};

pub struct Neighbour {
    pub bond: Arc<Bond>,
    pub arena: Option<PeerArena>,
    pub cma: Option<Cma>,
    /// Where the search for a free lease word begins.
    pub next_lease: AtomicUsize,
}

impl Neighbour {
    fn mapped(&self, location: Location, len: usize) -> Option<NonNull<u8>> {
        self.arena.as_ref()?.at(location.arena_offset?, len)
    }

    pub fn cma(&self, direction: Direction) -> Option<&Cma> {
        self.cma.as_ref().filter(|cma| cma.allows(direction))
    }
}

impl PeerMemory for Neighbour {
    fn reach(&self, location: Location, direction: Direction) -> Option<Reach> {
        self.mapped(location, 0).map(|_| Reach::Mapped).or_else(|| self.cma(direction).map(|_| Reach::Cma))
    }

    fn read(&self, from: Location, into: &mut Region) -> usize {
        let Some(source) = self.mapped(from, into.len()) else {
            // The kernel would store into a window what is to be combined into it.
            return self
                .cma(Direction::In)
                .filter(|_| into.run_len() > 0)
                .map_or(0, |cma| cma.read(from.address, into));
        };
        // SAFETY: the source is mapped, and its owner leaves it alone until the transfer ends. `into` is this rank's.
        into.unpack(0, unsafe { slice::from_raw_parts(source.as_ptr(), into.len()) });
        into.len()
    }

    fn write(&self, from: &View, to: Location) -> usize {
        let Some(destination) = self.mapped(to, from.len()) else {
            // SAFETY: the peer gave this location, and leaves these bytes alone until it hears that they are placed.
            return self.cma(Direction::Out).map_or(0, |cma| unsafe { cma.write(from, to.address) });
        };
        // SAFETY: as above, and the destination is mapped. It is writable there, so `from` cannot be a view of it.
        from.pack_into(unsafe { slice::from_raw_parts_mut(destination.as_ptr(), from.len()) });
        from.len()
    }

    fn borrow(self: Arc<Self>, source: Location, len: usize, id: TransferId, access: Access) -> Option<(Span, u16)> {
        let start = self.mapped(source, len)?;
        let words = self.bond.ours.leases();
        let first = self.next_lease.load(Ordering::Relaxed);
        // Release "lease": the lender takes any other value in the word for a release of the lease before.
        let take = |&number: &usize| words[number].compare_exchange(0, id, Ordering::AcqRel, Ordering::Relaxed).is_ok();
        let number = (first..words.len()).chain(0..first).find(take)?;
        self.next_lease.store(number, Ordering::Relaxed);
        let bytes = Borrowed { start, len, number, neighbour: self };
        let span =
            if access == Access::Write { Region::from_loan(Exclusive(bytes)).into() } else { Span::from_owner(bytes) };
        Some((span, number as u16))
    }

    fn lease(&self, number: u16, id: TransferId) -> Option<Box<dyn Lease>> {
        self.bond.theirs.leases().get(usize::from(number))?;
        Some(Box::new(Lent { bond: self.bond.clone(), number: number.into(), id }))
    }

    fn gate(&self, owner: Rank) -> Option<Gate> {
        Some(Gate::new(self.bond.clone(), |bond| bond.theirs.gate(), owner))
    }

    fn close_gate(&self) {
        // Visible to the peer before this rank does anything else.
        self.bond.ours.gate().store(1, Ordering::SeqCst);
    }

    fn claims(&self, direction: Direction) -> &[AtomicU64; CLAIM_SLOTS] {
        if direction == Direction::In { self.bond.ours.claims() } else { self.bond.theirs.claims() }
    }

    fn has_let_go(&self) -> bool {
        self.bond.refresh();
        self.bond.has_ended()
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        self.bond.let_go();
    }
}

/// Bytes in the peer's arena, which it leaves alone while the lease word holds their transfer's id.
struct Borrowed {
    start: NonNull<u8>,
    len: usize,
    number: usize,
    neighbour: Arc<Neighbour>,
}

// SAFETY: it acts as a `&[u8]`, or within `Exclusive` as a `&mut [u8]`.
unsafe impl Send for Borrowed {}
// SAFETY: as above.
unsafe impl Sync for Borrowed {}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range was checked against the mapping, which `neighbour` keeps, and it is under lease.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // Release "lease".
        self.neighbour.bond.ours.leases()[self.number].store(0, Ordering::Release);
    }
}

/// Borrowed bytes that the peer has offered to this rank alone, and does not read either. Or else a part of a window,
/// which nobody touches yet, and which is never seen as a slice again.
struct Exclusive(Borrowed);

impl AsMut<[u8]> for Exclusive {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `Borrowed`. The mapping is writable, and nobody else touches the bytes until the lease ends.
        unsafe { slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len) }
    }
}

/// The lender's view of a [`Borrowed`].
struct Lent {
    bond: Arc<Bond>,
    number: usize,
    id: TransferId,
}

impl Lease for Lent {
    fn is_released(&self) -> bool {
        // Acquire "lease".
        self.bond.theirs.leases()[self.number].load(Ordering::Acquire) != self.id || self.bond.has_ended()
    }

    fn refresh(&self) {
        self.bond.refresh();
    }
}
