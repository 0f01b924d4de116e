//! The receiver's side. Nothing expands past the length that its header declares, and that length is bounded.

use std::mem;

use super::LONGEST_PACKED;
use crate::{
    Rank,
    memory::Region,
    protocol::{Protocol, intake::Violation},
    wire::{Codec, Envelope, TransferId},
};

/// Past this backlog the links are not read, so a sender that is far ahead waits: a few ms of work.
const MOST_BACKLOG: usize = 4 << 20;

const UNFAITHFUL: Violation = "it sent compressed bytes that do not expand to their declared length";

pub struct Unpack {
    rank: Rank,
    id: TransferId,
    packed: Vec<u8>,
    place: Region,
    is_faithful: bool,
}

impl Unpack {
    pub fn run(&mut self, codec: &mut Codec) {
        if self.place.is_contiguous() {
            self.is_faithful = codec.decompress(&self.packed, &mut self.place).is_ok();
            return;
        }
        let mut plain = vec![0; self.place.len()];
        self.is_faithful = codec.decompress(&self.packed, &mut plain).map(|()| self.place.unpack(0, &plain)).is_ok();
    }
}

impl Protocol {
    /// Whether fragments must be decompressed before any more are read.
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.codecs.backlog > MOST_BACKLOG
    }

    fn admit_packed(&mut self, rank: Rank, len: usize, packed: &[u8]) -> Result<(), Violation> {
        let peer = self.peers.at(rank);
        if !peer.may_compress {
            return Err("it sent compressed bytes that were not agreed on");
        }
        if len > LONGEST_PACKED || len <= packed.len() {
            return Err("it declared a length that compressed bytes may not have");
        }
        peer.stats.decompressed += len as u64;
        peer.stats.compressed += packed.len() as u64;
        Ok(())
    }

    /// Credit bounds this work, so it is done at once, and the message keeps its place.
    pub(in crate::protocol) fn on_packed_message(
        &mut self,
        rank: Rank,
        envelope: Envelope,
        len: usize,
        packed: &[u8],
    ) -> Result<(), Violation> {
        self.admit_packed(rank, len, packed)?;
        let (mut codec, mut scratch) = (self.codecs.take(), mem::take(&mut self.codecs.scratch));
        scratch.resize(LONGEST_PACKED, 0);
        let plain = &mut scratch[..len];
        let outcome = codec
            .decompress(packed, plain)
            .map_err(|_| UNFAITHFUL)
            .and_then(|()| self.on_message(rank, envelope, plain));
        self.codecs.give_back(codec);
        self.codecs.scratch = scratch;
        outcome
    }

    pub(in crate::protocol) fn on_packed_fragment(
        &mut self,
        rank: Rank,
        (id, offset, len): (TransferId, usize, usize),
        packed: &[u8],
    ) -> Result<(), Violation> {
        self.admit_packed(rank, len, packed)?;
        let place = self.place_of(rank, id, offset, len).ok_or("it sent a fragment that belongs nowhere")?;
        self.peers.at(rank).incoming.get_mut(&id).expect("it has that place").pieces_out += 1;
        self.codecs.backlog += len;
        self.copies.add_unpack(Unpack { rank, id, packed: packed.into(), place, is_faithful: false });
        Ok(())
    }

    pub(in crate::protocol) fn finish_unpack(&mut self, Unpack { rank, id, place, is_faithful, .. }: Unpack) {
        let len = place.len();
        drop(place);
        self.codecs.backlog -= len;
        self.peers.at(rank).incoming.get_mut(&id).expect("a transfer outlives its pieces").pieces_out -= 1;
        if !is_faithful {
            self.reject(rank, UNFAITHFUL);
        }
        self.fragment_landed(rank, id, if is_faithful { len } else { 0 });
    }
}
