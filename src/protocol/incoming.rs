//! The receiver's side of a transfer: it chooses the path, and counts the bytes in.

use std::{mem, ops::Range};

use super::{
    Content, Label, OpId, Protocol,
    claims::{self, Portion},
    copies::Direct,
    intake::Violation,
    locate,
    mailbox::Offer,
    peer::{Connection, Peer},
    relay::{Division, FRAGMENT_GRACE},
};
use crate::{
    Error, ErrorKind, Rank,
    memory::{Access, ReassemblyBuffer, Region},
    transport::Direction,
    wire::{Extent, Frame, Location, Refusal, TransferId},
};

/// Anything shorter goes through the link, which then costs less than a system call or a lease.
const SMALLEST_DIRECT: usize = 8 << 10;

pub struct Incoming {
    pub receive: OpId,
    pub len: usize,
    pub landing: ReassemblyBuffer,
    missing: usize,
    /// The mean length of the runs that the reassembly buffer lies in.
    run_len: usize,
    /// Fragments begin and end at multiples of this.
    grain: usize,
    /// The reassembly buffer is the receive's own target.
    in_target: bool,
    /// Where the reassembly buffer is, for a sender that could write there.
    destination: Option<Location>,
    /// The sender has been told that.
    exposed: bool,
    pub division: Division,
    trust: Trust,
    /// How many pieces of the reassembly buffer are out with the executor.
    pub pieces_out: usize,
}

/// Whether the bytes of a transfer are known to be those that were sent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trust {
    OnArrival,
    /// These three are the stages of a transfer by reference.
    Unasked,
    Asked,
    Vouched,
}

impl Protocol {
    /// Moves an offered message that `receive` has matched, by the cheapest path there is.
    pub(super) fn accept(&mut self, receive: OpId, label: Label, Offer { id, source, access, zero_copy }: Offer) {
        let Label { source: rank, len, .. } = label;
        let target = self.operations[receive].take_target();
        let peer = self.peers.at(rank);
        let memory = peer.memory.clone().filter(|_| len >= SMALLEST_DIRECT && !zero_copy);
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
        let division = match (&readable, destination) {
            (Some((_, source)), Some(destination)) => self.divide(rank, len, *source, destination),
            _ => Division::default(),
        };
        let landing = ReassemblyBuffer::new(region, len);
        let (missing, exposed, pieces_out) = (len, division.slot.is_some(), 0);
        let incoming = Incoming {
            receive,
            len,
            landing,
            missing,
            in_target,
            destination,
            exposed,
            division,
            trust: if zero_copy { Trust::Unasked } else { Trust::OnArrival },
            pieces_out,
            run_len,
            grain,
        };
        self.peers.at(rank).incoming.insert(id, incoming);

        match (readable, division.slot.zip(destination)) {
            (Some((memory, source)), Some((slot, destination))) => {
                claims::open(&memory.claims(Direction::In)[usize::from(slot)], id, len);
                self.peers.tell(rank, Frame::Share { id, slot, destination, push: division.is_relayed });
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
        if incoming.get(&id).is_some_and(|incoming| incoming.division.is_relayed) {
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

    pub(super) fn on_vouch(&mut self, rank: Rank, id: TransferId) -> Result<(), Violation> {
        let incoming = self.peers.at(rank).incoming.get_mut(&id).filter(|incoming| incoming.trust == Trust::Asked);
        incoming.ok_or("it vouched for a transfer that was not done")?.trust = Trust::Vouched;
        self.filled(rank, id, 0);
        Ok(())
    }

    /// Counts bytes that are in place, and ends the transfer once it is whole or cannot become so.
    pub(super) fn filled(&mut self, rank: Rank, id: TransferId, bytes: usize) {
        let peer = self.peers.at(rank);
        let Some(incoming) = peer.incoming.get_mut(&id) else { return };
        incoming.missing -= bytes;
        self.operations.advance(incoming.receive, bytes);
        if (incoming.missing, incoming.trust) == (0, Trust::Unasked) && peer.connection != Connection::Closed {
            incoming.trust = Trust::Asked;
            return self.peers.tell(rank, Frame::Done { id, lease: None });
        }
        let is_whole = incoming.missing == 0 && matches!(incoming.trust, Trust::OnArrival | Trust::Vouched);
        if incoming.pieces_out > 0 || !is_whole && peer.connection != Connection::Closed {
            return;
        }
        let Some(Incoming { receive, len, landing, missing, in_target, exposed, division, trust, .. }) =
            peer.incoming.remove(&id)
        else {
            return;
        };
        self.end_division(rank, len, division);
        let peer = self.peers.at(rank);
        let region = if missing > 0 && exposed && peer.may_touch_memory() {
            // A rank that was cut off may only be stopped, and write here when it resumes.
            mem::forget(landing);
            None
        } else {
            landing.finish()
        };
        peer.release_memory();
        match region {
            Some(region) if is_whole => {
                if trust == Trust::OnArrival {
                    self.peers.tell(rank, Frame::Done { id, lease: None });
                }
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
