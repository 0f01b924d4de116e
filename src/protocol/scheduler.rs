//! The fragmenting scheduler: what goes onto a link next, and in pieces of what size.
//!
//! Control frames go first, then messages in call order, then one fragment of each transfer in turn. So a small message
//! waits behind at most what the link already holds.

use super::{Content, OpId, Protocol, locate, outgoing::Outgoing, peer::Connection, send::Queued};
use crate::{
    Rank,
    memory::Access,
    transport::{Capabilities, Link, Submitted, Ticket},
    wire::{Frame, MAX_HEADER, TransferId},
};

/// How many bytes of messages, and again of fragments, one visit gives a link: some tens of µs of copying.
const BUDGET: usize = 128 << 10;
/// What a frame counts for beyond its payload, so that a visit's frames are bounded too.
const FRAME_COST: usize = 128;

/// A frame that its link has taken and not completed.
pub enum Awaited {
    Message(OpId, Content),
    Fragment { id: TransferId, len: usize },
}

impl Protocol {
    /// Chooses the sizes of frames to `rank`, none of which is ever longer than `max_msg_size`.
    pub(super) fn fit_frames(&mut self, rank: Rank, capabilities: Capabilities, max_msg_size: usize) {
        let peer = self.peers.at(rank);
        peer.stats.max_msg_size = max_msg_size.min(capabilities.max_msg_size);
        let room = |header| peer.stats.max_msg_size - header;
        peer.longest_eager = self.eager_limit.map(|limit| limit.min(room(MAX_HEADER)));
        peer.eager_size = peer.longest_eager.map(|longest| longest.min(capabilities.inline_size));
        peer.fragment_size = capabilities.fragment_size.min(room(Frame::Fragment { id: 0, offset: 0 }.header().len()));
    }

    /// How many ranks have something to be transmitted.
    #[inline]
    pub fn due(&self) -> usize {
        self.peers.due.len()
    }

    #[inline]
    pub fn next_due(&mut self) -> Option<Rank> {
        self.peers.next_due()
    }

    /// Gives the link of a due rank a bounded amount of work. Returns zero if it took none.
    pub fn transmit(&mut self, rank: Rank, link: &mut dyn Link) -> usize {
        let mut moved = 0;
        if self.peers.at(rank).connection != Connection::Open {
            return moved;
        }
        for next in [Self::transmit_control, Self::transmit_message, Self::transmit_fragment] {
            let limit = moved + BUDGET;
            while moved < limit
                && let Some(payload) = next(self, rank, link)
            {
                moved += FRAME_COST + payload;
            }
        }
        moved += link.flush(&mut self.intake(rank));
        if self.peers.at(rank).has_frames() || !link.is_flushed() {
            self.peers.make_due(rank);
        }
        moved
    }

    // Each of these returns the payload of the frame that it sent, or `None` if it has none or the link is busy.

    fn transmit_control(&mut self, rank: Rank, link: &mut dyn Link) -> Option<usize> {
        let peer = self.peers.at(rank);
        if peer.announce_leaving && peer.sends.is_empty() {
            peer.announce_leaving = false;
            peer.control.push_back(Frame::Leaving);
        }
        peer.control.pop_front_if(|frame| link.inject(&frame.header(), &[], None) != Submitted::Busy).map(|_| 0)
    }

    fn transmit_message(&mut self, rank: Rank, link: &mut dyn Link) -> Option<usize> {
        let peer = self.peers.at(rank);
        let queued = peer.sends.pop_front()?;
        let Queued { op, envelope, ref data } = queued;
        let len = data.len();
        if peer.takes_eagerly(len) {
            match peer.inject(link, &envelope, data) {
                Submitted::Busy => {
                    peer.sends.push_front(queued);
                    return None;
                }
                Submitted::Done => self.succeed(op, Content::Data(queued.data)),
                Submitted::Later => {
                    peer.awaited.insert(Awaited::Message(op, Content::Data(queued.data)));
                }
            }
            return Some(len);
        }
        let id = peer.last_transfer + 1;
        let source = peer.memory.is_some().then(|| locate(&self.arena, data.address()));
        // Memory of another job's arena in this process is no more to this peer than the heap.
        let is_mapped = source.is_some_and(|source| source.arena_offset.is_some());
        if !is_mapped && peer.inject_if_quicker(link, &envelope, data) {
            self.succeed(op, Content::Data(queued.data));
            return Some(len);
        }
        let access = if is_mapped { data.offer_in_place() } else { Access::Copy };
        if link.inject(&Frame::Offer { envelope, id, len, source, access }.header(), &[], None) == Submitted::Busy {
            peer.sends.push_front(queued);
            return None;
        }
        peer.last_transfer = id;
        peer.outgoing.insert(id, Outgoing::new(op, queued.data));
        Some(0)
    }

    fn transmit_fragment(&mut self, rank: Rank, link: &mut dyn Link) -> Option<usize> {
        let peer = self.peers.at(rank);
        let (id, range) = peer.streams.front()?.clone();
        let Some(outgoing) = peer.outgoing.get_mut(&id).filter(|outgoing| outgoing.outcome.is_none()) else {
            return peer.streams.pop_front().map(|_| 0);
        };
        let len = range.len().min(peer.fragment_size);
        let payload = outgoing.data.slice(range.start..range.start + len);
        let ticket = Ticket(peer.awaited.vacant_key() as u64);
        match link.submit(&Frame::Fragment { id, offset: range.start }.header(), payload, ticket) {
            Submitted::Busy => return None,
            Submitted::Done => self.operations.advance(outgoing.op, len),
            Submitted::Later => {
                outgoing.in_use += 1;
                peer.awaited.insert(Awaited::Fragment { id, len });
            }
        }
        peer.streams.pop_front();
        if len < range.len() {
            peer.streams.push_back((id, range.start + len..range.end));
        }
        Some(len)
    }

    pub(super) fn frame_completed(&mut self, rank: Rank, ticket: Ticket) {
        match self.peers.at(rank).awaited.try_remove(ticket.0 as usize) {
            Some(Awaited::Message(op, content)) => self.succeed(op, content),
            Some(Awaited::Fragment { id, len }) => self.release_outgoing(rank, id, len),
            None => {}
        }
    }
}
