//! Cross-memory attach for the simulator, whose ranks share one heap. Permission may vanish at any byte.

use std::{
    ptr, slice,
    sync::{Arc, Mutex, atomic::AtomicU64},
};

use fastrand::Rng;

use super::Cable;
use crate::{
    Rank,
    memory::{Access, Gate, Lease, Region, Span, View},
    sync::lock,
    transport::{CLAIM_SLOTS, Direction, PeerMemory, Reach},
    wire::{Location, TransferId},
};

/// The claim words of each end.
pub type Words = [[AtomicU64; CLAIM_SLOTS]; 2];

pub struct Copier {
    cable: Arc<Mutex<Cable>>,
    end: usize,
    words: Arc<Words>,
    /// The bytes that may still move, by direction.
    allowance: Mutex<[usize; 2]>,
}

impl Copier {
    pub fn new(cable: Arc<Mutex<Cable>>, end: usize, words: Arc<Words>, random: &mut Rng) -> Self {
        let allowance = [(); 2].map(|()| [0, random.usize(..200_000), usize::MAX][random.usize(..3)]);
        Self { cable, end, words, allowance: Mutex::new(allowance) }
    }

    fn permit(&self, direction: Direction, len: usize) -> usize {
        let left = &mut lock(&self.allowance)[direction as usize];
        let permitted = if self.has_let_go() { 0 } else { len.min(*left) };
        *left -= permitted;
        permitted
    }
}

impl PeerMemory for Copier {
    fn reach(&self, _: Location, direction: Direction) -> Option<Reach> {
        (lock(&self.allowance)[direction as usize] > 0).then_some(Reach::Cma)
    }

    fn read(&self, from: Location, into: &mut Region) -> usize {
        let len = self.permit(Direction::In, into.len());
        // SAFETY: the peer's link is open, so its transfer still holds the source.
        into.unpack(0, unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(from.address), len) });
        len
    }

    fn write(&self, from: &View, to: Location) -> usize {
        let len = self.permit(Direction::Out, from.len());
        // SAFETY: the peer's link is open, so its transfer still holds the destination.
        from.slice(0..len)
            .pack_into(unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(to.address), len) });
        len
    }

    fn borrow(self: Arc<Self>, _: Location, _: usize, _: TransferId, _: Access) -> Option<(Span, u16)> {
        None
    }

    fn lease(&self, _: u16, _: TransferId) -> Option<Box<dyn Lease>> {
        None
    }

    fn gate(&self, _: Rank) -> Option<Gate> {
        None
    }

    fn close_gate(&self) {}

    fn claims(&self, direction: Direction) -> &[AtomicU64; CLAIM_SLOTS] {
        &self.words[if direction == Direction::In { self.end } else { 1 - self.end }]
    }

    fn has_let_go(&self) -> bool {
        lock(&self.cable).pipes[1 - self.end].closed
    }
}
