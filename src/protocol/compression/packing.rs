//! The sender's side: which payloads to compress, and what becomes of them.

use std::time::Instant;

use super::{LONGEST_PACKED, gauge::Gauge};
use crate::{
    Error, Rank,
    memory::Span,
    protocol::{Content, OpId, Protocol, intake::Violation, peer::Connection},
    transport::{Bottleneck, Link, Submitted},
    wire::{Codec, Compression, Frame, TransferId},
};

/// After a piece that does not shrink, up to this many go untried. So noise costs a seventeenth of an attempt.
const MOST_SKIPPED: u32 = 16;

/// Some bytes of a transfer.
pub struct Piece {
    pub id: TransferId,
    pub offset: usize,
    pub plain: Span,
    /// `None` if they did not shrink.
    pub packed: Option<Span>,
}

/// The send whose bytes are being compressed. It stays first in its queue, and does not end before they are back.
pub struct Held {
    pub op: OpId,
    pub failure: Option<(Error, Span)>,
}

/// The compression of one direction of a link.
pub struct Packer {
    level: i32,
    /// `None` compresses whatever shrinks.
    gauge: Option<Gauge>,
    /// One payload at a time is with the executor.
    pub is_busy: bool,
    pub message: Option<Held>,
    began: Option<Instant>,
    to_skip: u32,
    last_skipped: u32,
    /// The next fragment for the link. Its transfer counts it as in use.
    pub piece: Option<Piece>,
}

impl Packer {
    pub fn new(compression: Compression, bottleneck: Bottleneck) -> Option<Box<Self>> {
        let (level, gauge) = match (compression, bottleneck) {
            (Compression::Level(level), Bottleneck::Processor | Bottleneck::Unknown) => (level, None),
            (Compression::Auto, Bottleneck::Unknown) => (Compression::QUICK, Some(Gauge::new())),
            _ => return None,
        };
        Some(Box::new(Self {
            level,
            gauge,
            is_busy: false,
            message: None,
            began: None,
            to_skip: 0,
            last_skipped: 0,
            piece: None,
        }))
    }

    /// Whether it needs to see the long payloads that are sent now.
    pub fn is_active(&mut self, now: Instant) -> bool {
        self.gauge.as_mut().is_none_or(|gauge| gauge.is_measuring(now))
    }

    pub fn wants_next(&self) -> bool {
        self.to_skip == 0 && self.gauge.as_ref().is_none_or(Gauge::is_packing)
    }

    /// `fragment` is `None` for the message at the front of the link's queue.
    pub fn begin(&mut self, rank: Rank, fragment: Option<(TransferId, usize)>, plain: Span, now: Instant) -> Pack {
        debug_assert!(plain.len() <= LONGEST_PACKED);
        (self.is_busy, self.began) = (true, Some(now));
        Pack { rank, fragment, plain, level: self.level, packed: None }
    }
}

pub struct Pack {
    rank: Rank,
    fragment: Option<(TransferId, usize)>,
    plain: Span,
    level: i32,
    packed: Option<Vec<u8>>,
}

impl Pack {
    pub fn run(&mut self, codec: &mut Codec) {
        self.packed = codec.compress(&self.plain.view().packed(), self.level);
    }
}

impl Protocol {
    pub(in crate::protocol) fn finish_pack(&mut self, Pack { rank, fragment, plain, packed, .. }: Pack) {
        let peer = self.peers.at(rank);
        let packer = peer.packer.as_mut().expect("it began this");
        packer.is_busy = false;
        packer.last_skipped = if packed.is_some() { 0 } else { (2 * packer.last_skipped).clamp(1, MOST_SKIPPED) };
        // One more, for this very payload.
        packer.to_skip = packer.last_skipped + u32::from(packed.is_none());
        let packed = packed.map(Span::from_owner);
        match fragment {
            Some((id, offset)) if peer.connection != Connection::Closed => {
                packer.piece = Some(Piece { id, offset, plain, packed });
            }
            Some((id, _)) => {
                drop(plain);
                self.release_outgoing(rank, id, 0);
            }
            None => {
                drop(plain);
                match packer.message.take() {
                    Some(Held { op, failure: Some((error, data)) }) => self.fail(op, error, Content::Data(data)),
                    _ => peer.sends.front_mut().expect("it has waited").packed = packed,
                }
            }
        }
        self.peers.make_due(rank);
    }

    /// The link has taken a payload of so many plain `bytes`, of a message that is long enough to compress.
    pub(in crate::protocol) fn note_long_payload(
        &mut self,
        rank: Rank,
        link: &mut dyn Link,
        bytes: usize,
        is_last: bool,
    ) {
        let peer = self.peers.at(rank);
        let Some(packer) = &mut peer.packer else { return };
        packer.to_skip = packer.to_skip.saturating_sub(1);
        let began = if packer.is_busy { None } else { packer.began.take() };
        let needs_mark =
            packer.gauge.as_mut().is_some_and(|gauge| gauge.sent(bytes, began.unwrap_or_else(self.clock), is_last));
        if needs_mark && link.inject(&Frame::RttProbe.header(), &[], None) == Submitted::Busy {
            peer.control.push_back(Frame::RttProbe);
        }
    }

    pub(in crate::protocol) fn on_echo(&mut self, rank: Rank) -> Result<(), Violation> {
        let gauge = self.peers.at(rank).packer.as_mut().and_then(|packer| packer.gauge.as_mut());
        gauge.and_then(|gauge| gauge.echoed((self.clock)())).ok_or("it echoed a mark that was not sent")
    }
}
