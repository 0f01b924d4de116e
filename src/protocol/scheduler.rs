//! The fragmenting scheduler: what goes onto a link next, and in pieces of what size.
//!
//! Control frames go first, then messages in call order, then one fragment of each transfer in turn. So a small message
//! waits behind at most what the link already holds.

use std::ops::Range;

use super::{
    Content, OpId, Protocol, Terms,
    compression::{Held, LONGEST_PACKED, Packer, Piece, SHORTEST_PACKED},
    locate,
    outgoing::Outgoing,
    peer::Connection,
    send::Queued,
};
use crate::{
    Rank,
    memory::{Access, Span},
    transport::{Bottleneck, BufferTag, Capabilities, Link, Submitted, Ticket},
    wire::{Compression, CompressionPolicy, Frame, MAX_HEADER, Role, TransferId},
};

/// How many bytes of messages, and again of fragments, one visit gives a link: some tens of µs of copying.
const BUDGET: usize = 128 << 10;
/// What a frame counts for beyond its payload, so that a visit's frames are bounded too.
const FRAME_COST: usize = 128;
/// Copying a shorter fragment costs less than the frame that names its posted buffer.
const SMALLEST_BERTH: usize = 2 << 10;
/// Shorter blocks of a layout are better unpacked from one long fragment than given a posted buffer each.
const SHORTEST_BERTHED_RUN: usize = 64 << 10;
/// Fragments are multiples of this, so that each can be combined into a window by itself.
const ALIGNMENT: usize = 8;

/// A frame that its link has taken and not completed.
pub enum Awaited {
    Message(OpId, Content),
    Fragment { id: TransferId, len: usize },
}

/// Bytes of a transfer that are to go as fragments, or as the one fragment of a posted buffer.
#[derive(Clone)]
pub struct Stream {
    pub id: TransferId,
    pub range: Range<usize>,
    pub buffer: Option<BufferTag>,
}

/// The length of the first fragment of `range`. It is short if that aligns the others as the link likes them.
fn fragment_len(data: &Span, range: &Range<usize>, longest: usize, link: &dyn Link) -> usize {
    let (longest, alignment) = (longest.min(link.longest_fragment(data.len())), link.alignment());
    if range.len() <= longest || !data.is_contiguous() || !longest.is_multiple_of(alignment) {
        return range.len().min(longest);
    }
    let lead = (data.address() + range.start).wrapping_neg() % alignment;
    if lead > 0 && lead.is_multiple_of(ALIGNMENT) { lead } else { longest }
}

impl Protocol {
    /// Chooses the sizes of frames to `rank`, none of which is ever longer than `max_msg_size`.
    pub(super) fn fit_frames(&mut self, rank: Rank, capabilities: Capabilities, terms: Terms) {
        let Capabilities { inline_size, heap_inline_size, fragment_size, framing, posted_buffers, bottleneck, .. } =
            capabilities;
        let max_msg_size = terms.max_msg_size.min(capabilities.max_msg_size);
        let room = |header| max_msg_size - framing - header;
        let peer = self.peers.at(rank);
        peer.stats.max_msg_size = max_msg_size;
        [peer.eager_size, peer.heap_eager_size] = [inline_size, heap_inline_size]
            .map(|size| self.eager_limit.map(|limit| size.min(limit).min(room(MAX_HEADER))));
        let longest_in_frame = if posted_buffers { inline_size.min(fragment_size) } else { fragment_size };
        peer.fragment_size =
            longest_in_frame.min(room(Frame::Fragment { id: 0, offset: 0 }.header().len())) / ALIGNMENT * ALIGNMENT;
        peer.berth_size = posted_buffers.then_some(fragment_size.min(max_msg_size));
        peer.shortest_zero_copy = capabilities.shortest_zero_copy;

        let is_agreed =
            terms.compression.policy() != CompressionPolicy::Never && terms.peer_policy != CompressionPolicy::Never;
        peer.may_compress = is_agreed && bottleneck != Bottleneck::Memory;
        peer.packer = Packer::new(if is_agreed { terms.compression } else { Compression::Off }, bottleneck);
        // What lands in a posted buffer cannot be compressed.
        let is_plain = !(is_agreed && terms.peer_policy == CompressionPolicy::Always);
        peer.opens_berths = is_plain && peer.berth_size.is_some_and(|size| size >= SMALLEST_BERTH);
    }

    /// Has the sender move `range` of a transfer through posted buffers, if that is the way on its link.
    pub(super) fn want_in_berths(&mut self, rank: Rank, id: TransferId, range: Range<usize>, run_len: usize) -> bool {
        let peer = self.peers.at(rank);
        let is_wanted = peer.opens_berths && range.len() >= SMALLEST_BERTH && run_len >= SHORTEST_BERTHED_RUN;
        if is_wanted {
            peer.wanted.push_back((id, range));
            self.peers.make_due(rank);
        }
        is_wanted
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
        for next in [Self::transmit_control, Self::post_buffer, Self::transmit_message, Self::transmit_fragment] {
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

    /// Clears the way for a message. Says whether the link took every control frame.
    #[cold]
    pub(super) fn transmit_all_control(&mut self, rank: Rank, link: &mut dyn Link) -> bool {
        while self.transmit_control(rank, link).is_some() {}
        self.peers.at(rank).control.is_empty()
    }

    // Each of these returns the payload of the frame that it sent, or `None` if it has none or the link is busy.

    fn transmit_control(&mut self, rank: Rank, link: &mut dyn Link) -> Option<usize> {
        let peer = self.peers.at(rank);
        if peer.announce_leaving && peer.sends.is_empty() {
            peer.announce_leaving = false;
            peer.control.push_back(Frame::Leaving);
        }
        if let Some(&Frame::ZeroCopyAck { id }) = peer.control.front() {
            return self.transmit_vouch(rank, id, link);
        }
        peer.control.pop_front_if(|frame| link.inject(&frame.header(), &[], None) != Submitted::Busy).map(|_| 0)
    }

    fn post_buffer(&mut self, rank: Rank, link: &mut dyn Link) -> Option<usize> {
        let peer = self.peers.at(rank);
        let (id, range) = peer.wanted.front()?.clone();
        let piece = range.start..range.end.min(range.start.saturating_add(peer.berth_size?));
        let Some(place) = peer.incoming.get_mut(&id).and_then(|incoming| incoming.landing.take_run(piece.clone()))
        else {
            self.reject(rank, "it sent bytes that were not yet asked for");
            return None;
        };
        let piece = piece.start..piece.start + place.len();
        match link.post_buffer(&Frame::Fragment { id, offset: piece.start }.header(), place) {
            Ok(buffer) => peer.control.push_back(Frame::Ready { id, extent: piece.clone().into(), buffer }),
            Err(place) => {
                peer.incoming.get_mut(&id)?.landing.give_back(piece.start, place);
                return None;
            }
        }
        peer.wanted.pop_front();
        if piece.end < range.end {
            peer.wanted.push_back((id, piece.end..range.end));
        }
        self.transmit_control(rank, link).or(Some(0))
    }

    fn transmit_message(&mut self, rank: Rank, link: &mut dyn Link) -> Option<usize> {
        let peer = self.peers.at(rank);
        // A link that was busy a moment ago may take a frame now, which would overtake the one that it refused.
        let queued = peer.sends.pop_front_if(|_| peer.control.is_empty())?;
        let Queued { op, envelope, ref data, .. } = queued;
        let len = data.len();
        if peer.takes_eagerly(len) {
            return self.transmit_eagerly(rank, link, queued);
        }
        let id = peer.last_transfer + 1;
        let source = (peer.memory.is_some() && data.is_contiguous()).then(|| locate(&self.arena, data.address()));
        // Memory of another job's arena in this process is no more to this peer than the heap.
        let is_mapped = source.is_some_and(|source| source.arena_offset.is_some());
        if !is_mapped && data.is_contiguous() && peer.takes_eagerly_from_heap(len) {
            return self.transmit_eagerly(rank, link, queued);
        }
        let access = if is_mapped { data.offer_in_place() } else { Access::Copy };
        // What lands in a window takes effect at once, before its sender could vouch for it.
        let zero_copy = peer.shortest_zero_copy.is_some_and(|shortest| len >= shortest)
            && !matches!(envelope.role, Role::Request { .. })
            && data.is_contiguous();
        let offer = Frame::Offer { envelope, id, len, source, access, zero_copy };
        if link.inject(&offer.header(), &[], None) == Submitted::Busy {
            peer.sends.push_front(queued);
            return None;
        }
        peer.last_transfer = id;
        peer.outgoing.insert(id, Outgoing::new(op, envelope, queued.data, zero_copy));
        Some(0)
    }

    fn transmit_eagerly(&mut self, rank: Rank, link: &mut dyn Link, queued: Queued) -> Option<usize> {
        let peer = self.peers.at(rank);
        let Queued { op, envelope, ref data, ref packed } = queued;
        let len = data.len();
        let is_long = (SHORTEST_PACKED..=LONGEST_PACKED).contains(&len);
        let submitted =
            match (packed, peer.packer.as_mut().filter(|packer| is_long && (packer.is_busy || packer.wants_next()))) {
                (Some(packed), _) => {
                    peer.inject_frame(link, &Frame::CompressedEager { envelope, len }.header(), packed, len)
                }
                (None, Some(packer)) => {
                    if !packer.is_busy {
                        self.copies.add_pack(packer.begin(rank, None, data.clone(), (self.clock)()));
                        packer.message = Some(Held { op, failure: None });
                    }
                    Submitted::Busy
                }
                (None, None) => peer.inject(link, &envelope, &data.view().packed()),
            };
        match submitted {
            Submitted::Busy => {
                peer.sends.push_front(queued);
                return None;
            }
            Submitted::Done => self.succeed(op, Content::Data(queued.data)),
            Submitted::Later => drop(peer.awaited.insert(Awaited::Message(op, Content::Data(queued.data)))),
        }
        if is_long {
            self.note_long_payload(rank, link, len, true);
        }
        Some(len)
    }

    fn transmit_fragment(&mut self, rank: Rank, link: &mut dyn Link) -> Option<usize> {
        let peer = self.peers.at(rank);
        if let Some(piece) = peer.packer.as_mut().and_then(|packer| packer.piece.take()) {
            return match self.submit_piece(rank, link, piece, None) {
                Ok(len) => Some(len),
                Err(piece) => {
                    self.peers.at(rank).packer.as_mut()?.piece = Some(piece);
                    None
                }
            };
        }
        let Stream { id, range, buffer } = peer.streams.front()?.clone();
        let Some(outgoing) = peer.outgoing.get_mut(&id).filter(|outgoing| outgoing.outcome.is_none()) else {
            return peer.streams.pop_front().map(|_| 0);
        };
        let may_pack = buffer.is_none() && outgoing.data.len() >= SHORTEST_PACKED;
        let packer = peer.packer.as_mut().filter(|packer| may_pack && (packer.is_busy || packer.wants_next()));
        let len = match (buffer, &packer) {
            (Some(_), _) => range.len(),
            (None, None) => fragment_len(&outgoing.data, &range, peer.fragment_size, link),
            (None, Some(packer)) if packer.is_busy => return None,
            (None, Some(_)) => range.len().min(peer.fragment_size).min(LONGEST_PACKED),
        };
        let (offset, plain) = (range.start, outgoing.data.slice(range.start..range.start + len));
        outgoing.in_use += 1;
        if let Some(packer) = packer {
            self.copies.add_pack(packer.begin(rank, Some((id, offset)), plain, (self.clock)()));
        } else if self.submit_piece(rank, link, Piece { id, offset, plain, packed: None }, buffer).is_err() {
            self.release_outgoing(rank, id, 0);
            return None;
        }
        let streams = &mut self.peers.at(rank).streams;
        streams.pop_front();
        if len < range.len() {
            streams.push_back(Stream { id, range: offset + len..range.end, buffer: None });
        } else {
            self.relay_next(rank, id);
        }
        Some(len)
    }

    /// Submits a piece that its transfer counts as in use. A busy link hands it back.
    fn submit_piece(
        &mut self,
        rank: Rank,
        link: &mut dyn Link,
        piece: Piece,
        buffer: Option<BufferTag>,
    ) -> Result<usize, Piece> {
        let peer = self.peers.at(rank);
        let Piece { id, offset, ref plain, ref packed } = piece;
        let (len, ticket) = (plain.len(), Ticket(peer.awaited.vacant_key() as u64));
        let (whole, zero_copy) = peer.outgoing.get_mut(&id).map_or((0, false), |outgoing| {
            outgoing.is_zero_copy = outgoing.zero_copy;
            (outgoing.data.len(), outgoing.zero_copy)
        });
        let submitted = match (buffer, packed) {
            (Some(buffer), _) => link.submit_to(buffer, plain.clone(), ticket),
            (None, None) if zero_copy => {
                link.submit_zero_copy(&Frame::Fragment { id, offset }.header(), plain.clone(), ticket)
            }
            (None, None) => link.submit(&Frame::Fragment { id, offset }.header(), plain.clone(), ticket),
            (None, Some(packed)) => {
                link.submit(&Frame::CompressedFragment { id, offset, len }.header(), packed.clone(), ticket)
            }
        };
        if submitted == Submitted::Busy {
            return Err(piece);
        }
        drop(piece);
        if submitted == Submitted::Later {
            peer.awaited.insert(Awaited::Fragment { id, len });
        } else {
            self.release_outgoing(rank, id, len);
        }
        if whole >= SHORTEST_PACKED && buffer.is_none() {
            self.note_long_payload(rank, link, len, offset + len == whole);
        }
        Ok(len)
    }

    pub(super) fn frame_completed(&mut self, rank: Rank, ticket: Ticket) {
        match self.peers.at(rank).awaited.try_remove(ticket.0 as usize) {
            Some(Awaited::Message(op, content)) => self.succeed(op, content),
            Some(Awaited::Fragment { id, len }) => {
                self.release_outgoing(rank, id, len);
                self.close_if_parted(rank);
            }
            None => {}
        }
    }
}
