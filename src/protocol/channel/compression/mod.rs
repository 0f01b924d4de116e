//! Compression of long payloads, a piece at a time.
//!
//! A link's next piece is compressed outside the executor's lock, while the link carries the one before.

mod gauge;

use std::time::Instant;

use self::gauge::Gauge;
use crate::{
    memory::Span,
    wire::{Codec, Compression},
};

/// A shorter message is never compressed: it takes a round trip either way.
pub const SHORTEST_COMPRESSED: usize = 8 << 10;
/// The most that one frame may expand to. Compressing it takes about 0.3 ms.
pub const LONGEST_COMPRESSED: usize = 128 << 10;
/// After a piece that does not shrink, up to this many go untried. So noise costs a seventeenth of an attempt.
const MOST_SKIPPED: u32 = 16;

/// Some bytes of a message, before or after their compression.
pub struct Piece {
    pub plain: Span,
    level: i32,
    /// `None` if they did not shrink.
    pub compressed: Option<Span>,
}

impl Piece {
    pub fn compress(&mut self, codec: &mut Codec) {
        self.compressed = codec.compress(&self.plain.view().packed(), self.level).map(Span::from_owner);
    }
}

/// Which payloads to one peer are worth compressing.
#[derive(Default)]
pub struct Compressor {
    level: i32,
    /// `None` compresses whatever shrinks.
    gauge: Option<Gauge>,
    /// One piece at a time is with the executor.
    pub is_busy: bool,
    began: Option<Instant>,
    to_skip: u32,
    last_skipped: u32,
}

impl Compressor {
    pub fn new(compression: Compression) -> Option<Box<Self>> {
        let (level, gauge) = match compression {
            Compression::Level(level) => (level, None),
            Compression::Auto => (Compression::QUICK, Some(Gauge::new())),
            Compression::Off => return None,
        };
        Some(Box::new(Self { level, gauge, ..Self::default() }))
    }

    /// Whether it needs to see the long payloads that are sent now.
    pub fn is_active(&mut self, now: Instant) -> bool {
        self.gauge.as_mut().is_none_or(|gauge| gauge.is_measuring(now))
    }

    /// Whether the next long payload is to be compressed, or at least to wait for the one that is.
    pub fn claims_next(&self) -> bool {
        self.is_busy || self.to_skip == 0 && self.gauge.as_ref().is_none_or(Gauge::is_compressing)
    }

    pub fn begin(&mut self, plain: Span, now: Instant) -> Piece {
        debug_assert!(plain.len() <= LONGEST_COMPRESSED);
        (self.is_busy, self.began) = (true, Some(now));
        Piece { plain, level: self.level, compressed: None }
    }

    pub fn finish(&mut self, piece: &Piece) {
        let has_shrunk = piece.compressed.is_some();
        self.is_busy = false;
        self.last_skipped = if has_shrunk { 0 } else { (2 * self.last_skipped).clamp(1, MOST_SKIPPED) };
        // One more, for this very payload.
        self.to_skip = self.last_skipped + u32::from(!has_shrunk);
    }

    /// A payload of so many plain `bytes` goes to the link. Says whether an `RttProbe` is to follow it.
    pub fn sent(&mut self, bytes: usize, ends_message: bool, clock: fn() -> Instant) -> bool {
        self.to_skip = self.to_skip.saturating_sub(1);
        let began = if self.is_busy { None } else { self.began.take() };
        self.gauge.as_mut().is_some_and(|gauge| gauge.sent(bytes, began.unwrap_or_else(clock), ends_message))
    }

    /// `None` if no probe was out.
    pub fn answered(&mut self, now: Instant) -> Option<()> {
        self.gauge.as_mut()?.answered(now)
    }
}
