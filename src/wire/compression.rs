//! zstd, a bounded piece at a time. A build without it never offers to take compressed bytes.

use std::ops::RangeInclusive;

use super::{Malformed, wire_enum};

/// Whether and how much a rank compresses. For [`Builder::compression`](crate::Builder::compression).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// Nothing to or from this rank is compressed.
    Off,
    /// Compresses on a link only while that is measurably faster there.
    #[default]
    Auto,
    /// Compresses whatever shrinks at this zstd level, on every link but shared memory.
    ///
    /// Levels run from 1, which is quick, to 22. Those from -1 to -100 are quicker still.
    Level(i32),
}

impl Compression {
    pub(crate) const LEVELS: [RangeInclusive<i32>; 2] = [-100..=-1, 1..=22];
    /// The level of `Auto`. On text it keeps a core ahead of 1 Gbit/s threefold.
    pub(crate) const QUICK: i32 = 1;

    pub(crate) fn policy(self) -> CompressionPolicy {
        match self {
            Self::Auto if Codec::IS_BUILT => CompressionPolicy::WhenFaster,
            Self::Level(_) => CompressionPolicy::Always,
            Self::Auto | Self::Off => CompressionPolicy::Never,
        }
    }
}

wire_enum! {
    /// What a rank says of compression in its handshakes. Only one that says `Never` is sent none.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub enum CompressionPolicy {
        #[default]
        0 => Never,
        1 => WhenFaster,
        2 => Always,
    }
}

/// zstd's working memory, made at its first use.
#[derive(Default)]
pub struct Codec {
    #[cfg(feature = "zstd")]
    contexts: (Option<zstd::zstd_safe::CCtx<'static>>, Option<zstd::zstd_safe::DCtx<'static>>),
}

#[cfg(feature = "zstd")]
impl Codec {
    pub const IS_BUILT: bool = true;

    /// `None` unless that saves an eighth of the bytes, and more than a frame's header grows by.
    pub fn compress(&mut self, plain: &[u8], level: i32) -> Option<Vec<u8>> {
        let longest = plain.len().checked_sub((plain.len() / 8).max(16))?;
        let mut compressed = Vec::with_capacity(longest);
        self.contexts.0.get_or_insert_default().compress(&mut compressed, plain, level).ok()?;
        (compressed.len() <= longest).then_some(compressed)
    }

    /// Fails unless the bytes fill `plain` exactly. It needs no other memory, whatever window they claim.
    pub fn decompress(&mut self, compressed: &[u8], plain: &mut [u8]) -> Result<(), Malformed> {
        let len = self.contexts.1.get_or_insert_default().decompress(plain, compressed);
        if len == Ok(plain.len()) { Ok(()) } else { Err(Malformed) }
    }
}

#[cfg(not(feature = "zstd"))]
impl Codec {
    pub const IS_BUILT: bool = false;

    pub fn compress(&mut self, _: &[u8], _: i32) -> Option<Vec<u8>> {
        None
    }

    pub fn decompress(&mut self, _: &[u8], _: &mut [u8]) -> Result<(), Malformed> {
        Err(Malformed)
    }
}

#[cfg(all(test, feature = "zstd"))]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_expand_to_more_or_less_than_was_declared_are_refused() {
        let mut codec = Codec::default();
        let compressed = codec.compress(&[7; 1000], 1).unwrap();
        let mut plain = [0; 1002];
        for declared in [0, 999, 1001] {
            assert_eq!(codec.decompress(&compressed, &mut plain[..declared]), Err(Malformed));
            assert!(plain[declared..].iter().all(|&byte| byte == 0), "it wrote past {declared} bytes");
        }
        assert_eq!(codec.decompress(&compressed[..compressed.len() - 1], &mut plain[..1000]), Err(Malformed));
        codec.decompress(&compressed, &mut plain[..1000]).unwrap();
        assert_eq!(plain[..1000], [7; 1000]);
    }

    #[test]
    fn noise_is_left_as_it_is() {
        let mut noise = [0; 10_000];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        assert_eq!(Codec::default().compress(&noise, 19), None);
        assert_eq!(Codec::default().compress(&[], 1), None);
    }
}
