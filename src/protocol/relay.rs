//! An exchange of heap messages, in which each rank sends its own instead of fetching the other's.
//!
//! The kernel's copy spends more on pinning pages than on their bytes. A sender needs none: it claims chunks as any helper
//! does, and writes them to a mapped destination, or else relays them through the link as fragments. Its receiver leaves the
//! chunks to it for a grace of some turns, and so still finishes alone if the sender is busy elsewhere.

use super::{Protocol, claims::Portion, copies::Direct, scheduler::Stream};
use crate::{
    Rank,
    transport::{Direction, Link, Reach},
    wire::{Location, TransferId},
};

/// Anything shorter is fetched in the time that the first grace and its frames would take.
pub const SHORTEST_RELAYED: usize = 256 << 10;
/// Some µs, in which a sender that is there answers a `Share`.
pub const FIRST_GRACE: u16 = 64;
/// Some tens of µs, in which a sender that is relaying takes a few turns of its own.
pub const FRAGMENT_GRACE: u16 = 512;

/// The terms of the `Share` under which this rank sends a transfer itself.
#[derive(Clone, Copy)]
pub struct Relay {
    slot: u8,
    remote: Location,
}

impl Protocol {
    /// Takes up the invitation to help with a transfer, which this rank can write to `remote`.
    pub(super) fn help(&mut self, rank: Rank, id: TransferId, slot: u8, remote: Location) {
        let peer = self.peers.at(rank);
        let (Some(outgoing), Some(memory)) = (peer.outgoing.get_mut(&id), &peer.memory) else { return };
        // Ranks that share a core would take turns at every lap of the ring.
        if self.has_own_core && !peer.incoming.is_empty() && !outgoing.data.is_lendable() {
            outgoing.relay = Some(Relay { slot, remote });
            if memory.reach(remote, Direction::Out) == Some(Reach::Cma) {
                return self.stream(rank, Stream { id, range: 0..0, berth: None });
            }
        }
        self.copies.add(Direct::new(rank, id, Direction::Out, remote, Portion::Claims { slot }));
    }

    /// Claims the next chunk to be relayed, or goes back to the kernel's copy.
    pub(super) fn relay_next(&mut self, rank: Rank, id: TransferId, link: &mut dyn Link) {
        let peer = self.peers.at(rank);
        let (Some(outgoing), Some(memory)) = (peer.outgoing.get_mut(&id), &peer.memory) else { return };
        let Some(relay @ Relay { slot, remote }) = outgoing.relay.take() else { return };
        let (len, mut portion) = (outgoing.data.len(), Portion::Claims { slot });
        if !link.relays_quickly(len, peer.fragment_size) {
            // The peer's link has found the same.
            peer.grace = 0;
            self.copies.add(Direct::new(rank, id, Direction::Out, remote, portion));
        } else if let Some(range) = portion.take(&**memory, Direction::Out, id, len, false) {
            outgoing.relay = Some(relay);
            peer.streams.push_back(Stream { id, range, berth: None });
        }
    }
}
