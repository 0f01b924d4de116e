//! A heap message that its sender moves alone, because the kernel's copy spends more on pinning pages than on their bytes.
//!
//! The receiver asks for that where it has [proved quicker](super::contest). The sender claims chunks as any helper does, and
//! writes them to a mapped destination, or else relays them through the link as fragments. Its receiver leaves the chunks
//! to it for a grace of some turns, and so still finishes alone if the sender is busy elsewhere.

use super::{
    Protocol,
    claims::{LARGEST_CHUNK, Portion, SMALLEST_CHUNK},
    contest::Kind,
    copies::Direct,
    scheduler::Stream,
};
use crate::{
    Rank,
    memory::Span,
    transport::{CLAIM_SLOTS, Direction, Reach},
    wire::{Location, TransferId},
};

/// Anything shorter is fetched in the time that the first grace and its frames would take.
const SHORTEST_RELAYED: usize = 64 << 10;
/// With shorter fragments, the frames cost more than the relay could save.
const SHORTEST_FRAGMENT: usize = 8 << 10;
/// Some µs, in which a sender that is there answers a `Share`.
const FIRST_GRACE: u16 = 64;
/// Some tens of µs, in which a sender that is relaying takes a few turns of its own.
pub const FRAGMENT_GRACE: u16 = 512;

/// How the two ends divide a transfer that its receiver could read alone.
#[derive(Clone, Copy, Default)]
pub struct Division {
    /// The claim word, if the sender is invited.
    pub slot: Option<u8>,
    pub is_relayed: bool,
    /// It has entered a contest.
    pub is_timed: bool,
}

impl Protocol {
    pub(super) fn divide(&mut self, rank: Rank, len: usize, source: Location, destination: Location) -> Division {
        let peer = self.peers.at(rank);
        let is_exchange = !peer.outgoing.is_empty() || !peer.sends.is_empty();
        // Ranks that share a core would take turns at every lap of the ring.
        let may_relay = self.has_own_core
            && source.arena_offset.is_none()
            && len >= SHORTEST_RELAYED
            && peer.fragment_size >= SHORTEST_FRAGMENT;
        // An exchange in which only one rank relays has the costs of both ways, so the lower rank chooses for both.
        let is_timed = may_relay && !(is_exchange && rank < self.rank);
        let is_relayed = match is_timed {
            true => {
                peer.contests.enter(Kind::new(len, is_exchange, destination.arena_offset.is_some()), (self.clock)())
            }
            false => may_relay && peer.asks_for_relays,
        };
        let is_worth_sharing = is_relayed || len > if is_exchange { 8 * LARGEST_CHUNK } else { SMALLEST_CHUNK };
        let slot = Some(peer.claim_slots.trailing_ones() as u8)
            .filter(|&slot| is_worth_sharing && usize::from(slot) < CLAIM_SLOTS)
            .inspect(|slot| peer.claim_slots |= 1 << slot);
        let is_relayed = is_relayed && slot.is_some();
        if is_relayed {
            peer.grace = peer.grace.max(FIRST_GRACE);
        }
        Division { slot, is_relayed, is_timed }
    }

    /// A transfer of `len` bytes from `rank` has ended.
    pub(super) fn end_division(&mut self, rank: Rank, len: usize, Division { slot, is_timed, .. }: Division) {
        let peer = self.peers.at(rank);
        peer.claim_slots &= !slot.map_or(0, |slot| 1 << slot);
        if peer.claim_slots == 0 {
            peer.grace = 0;
        }
        if is_timed {
            peer.contests.leave(len, (self.clock)());
        }
    }

    /// Takes up the invitation to help with a transfer, which this rank can write to `remote`.
    pub(super) fn help(&mut self, rank: Rank, id: TransferId, slot: u8, remote: Location, relays: bool) {
        let peer = self.peers.at(rank);
        let (Some(outgoing), Some(memory)) = (peer.outgoing.get_mut(&id), &peer.memory) else { return };
        outgoing.relay_slot = relays.then_some(slot);
        if relays && memory.reach(remote, Direction::Out) == Some(Reach::Cma) {
            return self.relay_next(rank, id);
        }
        self.copies.add(Direct::new(rank, id, Direction::Out, remote, Portion::Claims { slot }));
    }

    /// Claims the next chunk of a transfer, if that is being relayed.
    pub(super) fn relay_next(&mut self, rank: Rank, id: TransferId) {
        let peer = self.peers.at(rank);
        if let (Some(outgoing), Some(memory)) = (peer.outgoing.get(&id), &peer.memory)
            && let Some(slot) = outgoing.relay_slot.filter(|_| outgoing.outcome.is_none())
            && let Some(range) =
                (Portion::Claims { slot }).take(&**memory, Direction::Out, id, outgoing.data.len(), false)
        {
            self.stream(rank, Stream { id, range, buffer: None });
        }
    }

    /// Notes the way in which the peer has had a transfer of this rank's come.
    pub(super) fn note_way(&mut self, rank: Rank, id: TransferId) {
        let peer = self.peers.at(rank);
        let is_telling = |data: &Span| data.len() >= SHORTEST_RELAYED && !data.is_lendable();
        if let Some(outgoing) = peer.outgoing.get(&id).filter(|outgoing| is_telling(&outgoing.data)) {
            peer.asks_for_relays = outgoing.relay_slot.is_some();
        }
    }
}
