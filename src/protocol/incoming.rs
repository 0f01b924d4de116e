//! The receiver's side of a transfer: it chooses the path, and counts the bytes in.

use std::{mem, ops::Range};

use super::{
    Content, Label, OpId, Protocol,
    claims::{self, LARGEST_CHUNK, Portion, SMALLEST_CHUNK},
    copies::Direct,
    intake::Violation,
    locate,
    mailbox::Offer,
    peer::{Connection, Peer},
    relay::{FIRST_GRACE, FRAGMENT_GRACE, SHORTEST_RELAYED},
};
use crate::{
    Error, ErrorKind, Rank,
    memory::{Access, Landing, Region},
    transport::{CLAIM_SLOTS, Direction},
    wire::{Extent, Frame, Location, Refusal, TransferId},
};

/// Anything shorter goes through the link, which then costs less than a system call or a lease.
const SMALLEST_DIRECT: usize = 8 << 10;

pub struct Incoming {
    pub receive: OpId,
    pub len: usize,
    pub landing: Landing,
    missing: usize,
    /// The mean length of the runs that the landing lies in.
    run_len: usize,
    /// Fragments begin and end at multiples of this.
    grain: usize,
    /// The landing is the receive's own target.
    in_target: bool,
    /// Where the landing is, for a sender that could write there.
    destination: Option<Location>,
    /// The sender has been told that.
    exposed: bool,
    claim_slot: Option<u8>,
    /// How many pieces of the landing are out with the executor.
    pub pieces_out: usize,
}

impl Peer {
    /// A claim word, if one is free and the sender is likely to help with `len` bytes.
    fn take_claim_slot(&mut self, len: usize, may_relay: bool) -> Option<u8> {
        let sender_is_receiving_too = !self.outgoing.is_empty() || !self.sends.is_empty();
        let is_relayed = sender_is_receiving_too && may_relay && len >= SHORTEST_RELAYED;
        if is_relayed {
            self.grace = self.grace.max(FIRST_GRACE);
        }
        let worth_sharing =
            is_relayed || len > if sender_is_receiving_too { 8 * LARGEST_CHUNK } else { SMALLEST_CHUNK };
        let slot = self.claim_slots.trailing_ones() as usize;
        (worth_sharing && slot < CLAIM_SLOTS).then(|| {
            self.claim_slots |= 1 << slot;
            slot as u8
        })
    }
}

impl Protocol {
    /// Moves an offered message that `receive` has matched, by the cheapest path there is.
    pub(super) fn accept(&mut self, receive: OpId, label: Label, Offer { id, source, access }: Offer) {
        let Label { source: rank, len, .. } = label;
        let target = self.operations[receive].take_target();
        let peer = self.peers.at(rank);
        let memory = peer.memory.clone().filter(|_| len >= SMALLEST_DIRECT);
        if let (None, Access::Read | Access::Write, Some(memory), Some(source)) = (&target, access, &memory, source)
            && let Some((data, lease)) = memory.clone().borrow(source, len, id, access)
        {
            peer.stats.received.lent += len as u64;
            self.peers.tell(rank, Frame::Done { id, lease: Some(lease) });
            return self.received(receive, Content::Data(data));
        }

        let in_target = target.is_some();
        let Some(region) = target.or_else(|| self.arena.allocate(len, 1)) else {
            self.peers.tell(rank, Frame::Refuse { id, why: Refusal::TooLarge });
            return self.fail_for_memory(receive, &label);
        };
        // A layout is known only to its own rank, so that is the one to copy.
        let destination = (memory.is_some() && region.is_contiguous()).then(|| locate(&self.arena, region.address()));
        let (run_len, grain) = (region.run_len(), region.grain());
        let readable = (memory.zip(source))
            .filter(|(memory, source)| memory.reach(*source, Direction::In).is_some_and(|reach| reach.suits(run_len)));
        let may_relay = self.has_own_core && source.is_some_and(|source| source.arena_offset.is_none());
        let claim_slot = readable.as_ref().and(destination).and_then(|_| peer.take_claim_slot(len, may_relay));
        let landing = Landing::new(region, len);
        let (missing, exposed, pieces_out) = (len, claim_slot.is_some(), 0);
        let incoming = Incoming {
            receive,
            len,
            landing,
            missing,
            in_target,
            destination,
            exposed,
            claim_slot,
            pieces_out,
            run_len,
            grain,
        };
        peer.incoming.insert(id, incoming);

        match (readable, claim_slot.zip(destination)) {
            (Some((memory, source)), Some((slot, destination))) => {
                claims::open(&memory.claims(Direction::In)[usize::from(slot)], id, len);
                self.peers.tell(rank, Frame::Share { id, slot, destination });
                self.copies.add(Direct::new(rank, id, Direction::In, source, Portion::Claims { slot }));
            }
            (Some((_, source)), None) => {
                self.copies.add(Direct::new(rank, id, Direction::In, source, Portion::Range(0..len)));
            }
            (None, _) if len == 0 => self.filled(rank, id, 0),
            (None, _) => self.request(rank, id, 0..len),
        }
    }

    #[cold]
    pub(super) fn fail_for_memory(&mut self, receive: OpId, &Label { source, len, .. }: &Label) {
        let message =
            format!("rank {} has no memory for {len} bytes from rank {source}; send them in parts", self.rank);
        let sender = Vec::from_iter((source != self.rank).then_some(source));
        self.fail_receive(receive, Error::blaming(ErrorKind::TooLarge, sender, message));
    }

    /// Asks the sender to move `range` by its own means.
    pub(super) fn request(&mut self, rank: Rank, id: TransferId, range: Range<usize>) {
        let peer = self.peers.at(rank);
        if let Some(incoming) = peer.incoming.get_mut(&id).filter(|_| peer.connection == Connection::Open) {
            let Incoming { destination, run_len, .. } = *incoming;
            incoming.exposed |= destination.is_some();
            if destination.is_some() || !self.want_in_berths(rank, id, range.clone(), run_len) {
                self.peers.tell(rank, Frame::Request { id, extent: range.into(), destination });
            }
        }
    }

    /// The place of `len` bytes of a transfer, unless they lie outside it, split an element or have come before.
    pub(super) fn place_of(&mut self, rank: Rank, id: TransferId, offset: usize, len: usize) -> Option<Region> {
        let incoming = self.peers.at(rank).incoming.get_mut(&id);
        incoming
            .filter(|incoming| (offset | len).is_multiple_of(incoming.grain))?
            .landing
            .take(offset..offset.checked_add(len)?)
    }

    pub(super) fn on_fragment(
        &mut self,
        rank: Rank,
        id: TransferId,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let mut place =
            self.place_of(rank, id, offset, bytes.len()).ok_or("it sent a fragment that belongs nowhere")?;
        place.copy_piece(0, &bytes.into(), self.peers.at(rank).incoming[&id].len);
        drop(place);
        self.fragment_landed(rank, id, bytes.len());
        Ok(())
    }

    pub(super) fn fragment_landed(&mut self, rank: Rank, id: TransferId, len: usize) {
        let Peer { stats, incoming, grace, .. } = self.peers.at(rank);
        if self.has_own_core && incoming.get(&id).is_some_and(|incoming| incoming.claim_slot.is_some()) {
            *grace = FRAGMENT_GRACE;
        }
        stats.fragments += 1;
        stats.received.fragments += len as u64;
        self.filled(rank, id, len);
    }

    pub(super) fn on_placed(
        &mut self,
        rank: Rank,
        id: TransferId,
        extent: Extent,
        mapped: bool,
    ) -> Result<(), Violation> {
        let peer = self.peers.at(rank);
        let incoming = peer.incoming.get_mut(&id).filter(|incoming| incoming.exposed);
        let piece = incoming.and_then(|incoming| incoming.landing.take(extent.within(incoming.len)?));
        let len = piece.ok_or("it placed bytes that belong nowhere")?.len();
        let paths = &mut peer.stats.received;
        *if mapped { &mut paths.mapped_written } else { &mut paths.cma_written } += len as u64;
        self.filled(rank, id, len);
        Ok(())
    }

    /// Counts bytes that are in place, and ends the transfer once it is whole or cannot become so.
    pub(super) fn filled(&mut self, rank: Rank, id: TransferId, bytes: usize) {
        let peer = self.peers.at(rank);
        let Some(incoming) = peer.incoming.get_mut(&id) else { return };
        incoming.missing -= bytes;
        self.operations.advance(incoming.receive, bytes);
        if incoming.pieces_out > 0 || incoming.missing > 0 && peer.connection != Connection::Closed {
            return;
        }
        let Some(Incoming { receive, landing, missing, in_target, exposed, claim_slot, .. }) =
            peer.incoming.remove(&id)
        else {
            return;
        };
        peer.claim_slots &= !claim_slot.map_or(0, |slot| 1 << slot);
        if peer.claim_slots == 0 {
            peer.grace = 0;
        }
        let region = if missing > 0 && exposed && peer.may_touch_memory() {
            // A rank that was cut off may only be stopped, and write here when it resumes.
            mem::forget(landing);
            None
        } else {
            landing.finish()
        };
        peer.release_memory();
        match region {
            Some(region) if missing == 0 => {
                self.peers.tell(rank, Frame::Done { id, lease: None });
                self.received(receive, if in_target { Content::Target(region) } else { Content::Data(region.into()) });
            }
            region => self.lose(receive, in_target.then_some(region)),
        }
    }

    /// Ends every transfer from a rank whose link is gone.
    pub(super) fn end_transfers_from(&mut self, rank: Rank) {
        self.peers.at(rank).wanted.clear();
        let transfers: Vec<_> = self.peers.at(rank).incoming.keys().copied().collect();
        transfers.into_iter().for_each(|id| self.filled(rank, id, 0));
    }
}
