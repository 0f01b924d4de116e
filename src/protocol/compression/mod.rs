//! Compression of long payloads, a piece at a time.
//!
//! A link's next piece is compressed outside the executor's lock, as a [`Copy`](super::copies::Copy), while the link
//! carries the one before. Fragments are decompressed there too, straight into place.

mod gauge;
mod packing;
mod unpacking;

pub use self::{
    packing::{Held, Pack, Packer, Piece},
    unpacking::Unpack,
};
use crate::wire::Codec;

/// A shorter message is never compressed: it takes a round trip either way.
pub const SHORTEST_PACKED: usize = 8 << 10;
/// The most that one frame may expand to. Compressing it takes about 0.3 ms.
pub const LONGEST_PACKED: usize = 128 << 10;

/// What all links of a rank share.
#[derive(Default)]
pub struct Codecs {
    /// As many as threads have ever worked at once.
    idle: Vec<Codec>,
    /// Where an eager message is decompressed.
    scratch: Vec<u8>,
    /// The plain bytes of the fragments that have yet to be decompressed.
    backlog: usize,
}

impl Codecs {
    pub fn take(&mut self) -> Codec {
        self.idle.pop().unwrap_or_default()
    }

    pub fn give_back(&mut self, codec: Codec) {
        self.idle.push(codec);
    }
}
