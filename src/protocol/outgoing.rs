//! The sender's side of a transfer, from its offer to the receiver's last word.

use std::{mem, ops::Range};

use super::{
    Content, OpId, Protocol,
    claims::Portion,
    copies::Direct,
    intake::Violation,
    peer::Peer,
    scheduler::{Awaited, Stream},
    send::Queued,
};
use crate::{
    Error, ErrorKind, Rank, Result,
    memory::Span,
    transport::{BufferTag, CLAIM_SLOTS, Direction, Link, Submitted, Ticket},
    wire::{Envelope, Extent, Frame, Location, Refusal, TransferId},
};

pub struct Outgoing {
    pub op: OpId,
    pub envelope: Envelope,
    pub data: Span,
    /// Fragments and copies that still hold some of the data.
    pub in_use: usize,
    pub outcome: Option<Result<()>>,
    /// The kernel may read its data until the receiver is done, or after a failure, for longer. So the receiver trusts
    /// the bytes only once this rank has vouched for them.
    pub zero_copy: bool,
    /// The link has taken some of it that way.
    pub is_zero_copy: bool,
    /// The claim word, if the receiver has asked for a [relay](super::relay).
    pub relay_slot: Option<u8>,
}

impl Outgoing {
    pub fn new(op: OpId, envelope: Envelope, data: Span, zero_copy: bool) -> Self {
        Self { op, envelope, data, in_use: 0, outcome: None, zero_copy, is_zero_copy: false, relay_slot: None }
    }
}

const UNKNOWN_TRANSFER: Violation = "it named a transfer that is not under way";

impl Protocol {
    fn outgoing(&mut self, rank: Rank, id: TransferId) -> Result<&mut Outgoing, Violation> {
        self.peers.at(rank).outgoing.get_mut(&id).filter(|outgoing| outgoing.outcome.is_none()).ok_or(UNKNOWN_TRANSFER)
    }

    pub(super) fn on_request(
        &mut self,
        rank: Rank,
        id: TransferId,
        extent: Extent,
        destination: Option<Location>,
    ) -> Result<(), Violation> {
        let range = self.asked_for(rank, id, extent)?;
        match destination.filter(|&destination| self.can_write(rank, id, destination)) {
            Some(remote) => self.copies.add(Direct::new(rank, id, Direction::Out, remote, Portion::Range(range))),
            None => self.stream(rank, Stream { id, range, buffer: None }),
        }
        Ok(())
    }

    pub(super) fn on_ready(
        &mut self,
        rank: Rank,
        id: TransferId,
        extent: Extent,
        buffer: BufferTag,
    ) -> Result<(), Violation> {
        let range = self.asked_for(rank, id, extent)?;
        if self.peers.at(rank).berth_size.is_none_or(|size| range.len() > size) {
            return Err("it opened a posted buffer that the link cannot fill");
        }
        self.stream(rank, Stream { id, range, buffer: Some(buffer) });
        Ok(())
    }

    fn asked_for(&mut self, rank: Rank, id: TransferId, extent: Extent) -> Result<Range<usize>, Violation> {
        extent.within(self.outgoing(rank, id)?.data.len()).ok_or("it asked for bytes outside a message")
    }

    pub(super) fn stream(&mut self, rank: Rank, stream: Stream) {
        self.peers.at(rank).streams.push_back(stream);
        self.peers.make_due(rank);
    }

    pub(super) fn on_share(
        &mut self,
        rank: Rank,
        id: TransferId,
        slot: u8,
        remote: Location,
        relay: bool,
    ) -> Result<(), Violation> {
        self.outgoing(rank, id)?;
        if usize::from(slot) >= CLAIM_SLOTS {
            return Err("it named a claim word that does not exist");
        }
        if self.can_write(rank, id, remote) {
            self.help(rank, id, slot, remote, relay);
        }
        Ok(())
    }

    fn can_write(&mut self, rank: Rank, id: TransferId, destination: Location) -> bool {
        let peer = self.peers.at(rank);
        let reach = peer.memory.as_ref().and_then(|memory| memory.reach(destination, Direction::Out));
        reach.is_some_and(|reach| reach.suits(peer.outgoing[&id].data.run_len()))
    }

    pub(super) fn on_done(&mut self, rank: Rank, id: TransferId, lease: Option<u16>) -> Result<(), Violation> {
        self.note_way(rank, id);
        let lease = lease.map(|number| self.peers.at(rank).memory.as_ref()?.lease(number, id));
        let outgoing = self.outgoing(rank, id)?;
        match lease {
            Some(Some(lease)) if outgoing.data.is_lendable() => outgoing.data.lend(lease),
            Some(_) => return Err("it borrowed memory that was not on offer"),
            None => {}
        }
        match outgoing.zero_copy {
            true => self.peers.tell(rank, Frame::ZeroCopyAck { id }),
            false => self.delivered(rank, id),
        }
        Ok(())
    }

    fn delivered(&mut self, rank: Rank, id: TransferId) {
        let peer = self.peers.at(rank);
        if let Some(outgoing) = peer.outgoing.get_mut(&id).filter(|outgoing| outgoing.outcome.is_none()) {
            outgoing.outcome = Some(Ok(()));
            peer.stats.sent += outgoing.data.len() as u64;
            self.settle_outgoing(rank, id);
        }
    }

    /// Sends the `ZeroCopyAck` that is first among the control frames. Its send resolves once it is out of this rank's hands.
    pub(super) fn transmit_vouch(&mut self, rank: Rank, id: TransferId, link: &mut dyn Link) -> Option<usize> {
        let peer = self.peers.at(rank);
        match link.inject(&Frame::ZeroCopyAck { id }.header(), &[], Some(Ticket(peer.awaited.vacant_key() as u64))) {
            Submitted::Busy => return None,
            Submitted::Done => {}
            Submitted::Later => {
                peer.awaited.insert(Awaited::Fragment { id, len: 0 });
                peer.outgoing.entry(id).and_modify(|outgoing| outgoing.in_use += 1);
            }
        }
        peer.control.pop_front();
        self.delivered(rank, id);
        Some(0)
    }

    pub(super) fn on_refuse(&mut self, rank: Rank, id: TransferId, why: Refusal) -> Result<(), Violation> {
        let len = self.outgoing(rank, id)?.data.len();
        let error = match why {
            Refusal::Rejected => None,
            Refusal::Leaving => Some(self.left(rank)),
            Refusal::Broken { group } => {
                Some(self.calls.error(group).ok_or("it refused a collective for no cause")?.clone())
            }
            Refusal::Revoked { group } => Some(self.revocation(group).ok_or("it refused a message for no cause")?),
            Refusal::TooLarge => {
                let message =
                    format!("rank {rank} has no memory for {len} bytes from rank {}; send them in parts", self.rank);
                Some(Error::blaming(ErrorKind::TooLarge, [rank], message))
            }
        };
        self.outgoing(rank, id)?.outcome = Some(error.map_or(Ok(()), Err));
        self.settle_outgoing(rank, id);
        Ok(())
    }

    /// A fragment or a copy has let go of the data, having moved `bytes` of it.
    pub(super) fn release_outgoing(&mut self, rank: Rank, id: TransferId, bytes: usize) {
        if let Some(outgoing) = self.peers.at(rank).outgoing.get_mut(&id) {
            outgoing.in_use -= 1;
            self.operations.advance(outgoing.op, bytes);
            self.settle_outgoing(rank, id);
        }
    }

    fn settle_outgoing(&mut self, rank: Rank, id: TransferId) {
        let transfers = &mut self.peers.at(rank).outgoing;
        if transfers.get(&id).is_some_and(|outgoing| outgoing.in_use == 0 && outgoing.outcome.is_some())
            && let Some(Outgoing { op, data, outcome: Some(outcome), .. }) = transfers.remove(&id)
        {
            self.end(op, outcome.err(), Content::Data(data));
        }
    }

    /// Fails the queued sends to `rank` that `chosen` picks.
    pub(super) fn fail_queued(&mut self, rank: Rank, error: &Error, chosen: impl Fn(&Envelope) -> bool) {
        for queued in mem::take(&mut self.peers.at(rank).sends) {
            match chosen(&queued.envelope) {
                true => self.fail_unsent(rank, queued, error.clone()),
                false => self.peers.at(rank).sends.push_back(queued),
            }
        }
    }

    /// Fails a send that has been taken out of its queue, as soon as the compressor has let go of it.
    pub(super) fn fail_unsent(&mut self, rank: Rank, queued: Queued, error: Error) {
        let held = self.peers.at(rank).packer.as_mut().and_then(|packer| packer.message.as_mut());
        match held.filter(|held| held.op == queued.op) {
            Some(held) => held.failure = Some((error, queued.data)),
            None => self.fail(queued.op, error, Content::Data(queued.data)),
        }
    }

    pub fn sends_by_reference(&self, rank: Rank) -> bool {
        self.peers.get(rank).is_some_and(Peer::sends_by_reference)
    }

    /// Ends every send to a rank whose link is gone. If it is `still_reading`, what it was offered is never freed.
    pub(super) fn end_sends(&mut self, rank: Rank, error: &Error, still_reading: bool) {
        self.fail_queued(rank, error, |_| true);
        let peer = self.peers.at(rank);
        peer.streams.clear();
        for outgoing in peer.outgoing.values_mut().filter(|outgoing| outgoing.outcome.is_none()) {
            outgoing.outcome = Some(Err(error.clone()));
            if still_reading {
                mem::forget(outgoing.data.clone());
            }
        }
        let transfers: Vec<_> = peer.outgoing.keys().copied().collect();
        let unsent = peer.packer.as_mut().and_then(|packer| packer.piece.take());
        let unsent = unsent.map(|piece| Awaited::Fragment { id: piece.id, len: 0 });
        for awaited in mem::take(&mut peer.awaited).drain().chain(unsent) {
            match awaited {
                // It may have been received before its rank left, and a resolved send promises no more.
                Awaited::Message(op, content) if error.kind() == ErrorKind::PeerLeft => self.succeed(op, content),
                Awaited::Message(op, content) => self.fail(op, error.clone(), content),
                Awaited::Fragment { id, .. } => self.release_outgoing(rank, id, 0),
            }
        }
        transfers.into_iter().for_each(|id| self.settle_outgoing(rank, id));
    }
}
