//! The kernels of [widening](super::widening). A block of the result stays in registers while every operand passes.

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast, pod_read_unaligned};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::dispatch::{Fold, Level, Out};

/// A cache line of narrow elements.
const BLOCK: usize = 32;
type Narrow = [u16; BLOCK];
type Wide = [f32; BLOCK];

/// The bits of the positive quiet NaN without a payload, which stays so when it is rounded.
const NAN: u32 = 0x7fc0_0000;

pub trait Half {
    /// Quicker, if need be by shuffling a block, which does no harm unless a wide one is read or written.
    type Shuffling: Half;

    fn widen(level: Level, block: Narrow) -> Wide;
    /// To the nearest value, ties to even. The only NaN in it is [`NAN`].
    fn round(level: Level, block: Wide) -> Narrow;
}

impl Half for bf16 {
    type Shuffling = PairedBf16;

    #[inline(always)]
    fn widen(_: Level, block: Narrow) -> Wide {
        let mut wide = [0.0; BLOCK];
        for (wide, bits) in wide.iter_mut().zip(block) {
            *wide = f32::from_bits(u32::from(bits) << 16);
        }
        wide
    }

    #[inline(always)]
    fn round(_: Level, block: Wide) -> Narrow {
        let mut narrow = [0; BLOCK];
        for (narrow, bits) in narrow.iter_mut().zip(cast::<_, [u32; BLOCK]>(block)) {
            *narrow = (rounded(bits) >> 16) as u16;
        }
        narrow
    }
}

const UPPER: u32 = 0xffff_0000;

/// An `f32` whose upper half is the nearest `bf16`. A tie carries only into an odd one.
#[inline(always)]
fn rounded(bits: u32) -> u32 {
    bits.wrapping_add(0x7fff + ((bits >> 16) & 1))
}

/// Takes two at a time from a `u32`, and so moves nothing between lanes.
pub struct PairedBf16;

impl Half for PairedBf16 {
    type Shuffling = Self;

    #[inline(always)]
    fn widen(_: Level, block: Narrow) -> Wide {
        let [mut lower, mut upper] = [cast::<_, [u32; BLOCK / 2]>(block); 2];
        for (lower, upper) in lower.iter_mut().zip(&mut upper) {
            (*lower, *upper) = (*lower << 16, *upper & UPPER);
        }
        cast([lower, upper])
    }

    #[inline(always)]
    fn round(_: Level, block: Wide) -> Narrow {
        let [mut pairs, upper]: [[u32; BLOCK / 2]; 2] = cast(block);
        for (pair, upper) in pairs.iter_mut().zip(upper) {
            *pair = rounded(*pair) >> 16 | rounded(upper) & UPPER;
        }
        cast(pairs)
    }
}

#[cfg_attr(target_arch = "x86_64", allow(unsafe_code))]
impl Half for f16 {
    type Shuffling = Self;

    #[inline(always)]
    fn widen(level: Level, block: Narrow) -> Wide {
        match level {
            Level::Baseline => {
                let mut wide = [0.0; BLOCK];
                cast::<_, [f16; BLOCK]>(block).convert_to_f32_slice(&mut wide);
                wide
            }
            #[cfg(target_arch = "x86_64")]
            // SAFETY: both levels list F16C, and exist only on a processor that has all they list.
            Level::Avx2(_) | Level::Avx512(_) => unsafe {
                use std::arch::x86_64::_mm256_cvtph_ps as widen;
                let [a, b, c, d] = cast(block);
                cast([widen(a), widen(b), widen(c), widen(d)])
            },
        }
    }

    #[inline(always)]
    fn round(level: Level, block: Wide) -> Narrow {
        match level {
            Level::Baseline => {
                let mut narrow = [f16::ZERO; BLOCK];
                narrow.convert_from_f32_slice(&block);
                cast(narrow)
            }
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            Level::Avx2(_) | Level::Avx512(_) => unsafe {
                use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT as NEAREST, _mm256_cvtps_ph as round};
                let [a, b, c, d] = cast(block);
                cast([round::<NEAREST>(a), round::<NEAREST>(b), round::<NEAREST>(c), round::<NEAREST>(d)])
            },
        }
    }
}

pub fn sum<H: Half>(level: Level, fold: Fold) {
    level.vectorize(
        #[inline(always)]
        |level| run::<H>(level, fold, -0.0, |a, b| a + b),
    );
}

pub fn product<H: Half>(level: Level, fold: Fold) {
    level.vectorize(
        #[inline(always)]
        |level| run::<H>(level, fold, 1.0, |a, b| a * b),
    );
}

#[inline(always)]
fn run<H: Half>(level: Level, fold: Fold, identity: f32, f: impl Fn(f32, f32) -> f32) {
    if fold.partial.is_some() || matches!(fold.out, Out::Wide(_)) {
        by_blocks::<H>(level, fold, identity, f);
    } else {
        by_blocks::<H::Shuffling>(level, fold, identity, f);
    }
}

#[inline(always)]
fn by_blocks<H: Half>(level: Level, Fold { partial, operands, out }: Fold, identity: f32, f: impl Fn(f32, f32) -> f32) {
    let (is_wide, is_operand) = (matches!(out, Out::Wide(_)), matches!(out, Out::InPlace(_)));
    let (Out::Wide(out) | Out::Narrow(out) | Out::InPlace(out)) = out;
    for (index, out) in out.chunks_mut(if is_wide { size_of::<Wide>() } else { size_of::<Narrow>() }).enumerate() {
        let mut total: Wide = match partial {
            Some(partial) => load(&partial[index * size_of::<Wide>()..]),
            None => [identity; BLOCK],
        };
        if is_operand {
            combine(&mut total, H::widen(level, load(out)), &f);
        }
        for operand in operands {
            combine(&mut total, H::widen(level, load(&operand[index * size_of::<Narrow>()..])), &f);
        }
        if is_wide {
            store(total, out);
            continue;
        }
        // On the bits, since the compiler may take one floating-point NaN for another.
        let mut bits = [0; BLOCK];
        for (bits, value) in bits.iter_mut().zip(total) {
            *bits = if value.is_nan() { NAN } else { value.to_bits() };
        }
        store(H::round(level, cast(bits)), out);
    }
}

#[inline(always)]
fn combine(total: &mut Wide, operand: Wide, f: impl Fn(f32, f32) -> f32) {
    for (total, operand) in total.iter_mut().zip(operand) {
        *total = f(*total, operand);
    }
}

/// The block at the front, filled up with zeros if it is the last.
#[inline(always)]
fn load<V: Pod>(bytes: &[u8]) -> V {
    if let Some(whole) = bytes.get(..size_of::<V>()) {
        return pod_read_unaligned(whole);
    }
    let mut block = V::zeroed();
    bytes_of_mut(&mut block)[..bytes.len()].copy_from_slice(bytes);
    block
}

#[inline(always)]
fn store<V: Pod>(block: V, out: &mut [u8]) {
    if out.len() == size_of::<V>() {
        out.copy_from_slice(bytes_of(&block));
    } else {
        let last = block;
        out.copy_from_slice(&bytes_of(&last)[..out.len()]);
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::{cast_slice, cast_slice_mut};

    use super::*;
    use crate::op::dispatch::FoldKernel;

    /// Random bits, so that NaNs, infinities and subnormals occur. The last block is short.
    fn check(kernel: FoldKernel, f: fn(f32, f32) -> f32, widen: fn(u16) -> f32, round: fn(f32) -> u16) {
        let mut random = fastrand::Rng::with_seed(1);
        let mut operand = || Vec::from_iter([0x8000].into_iter().chain((0..100 * BLOCK + 4).map(|_| random.u16(..))));
        let [a, b, c] = [(); 3].map(|()| operand());
        let exact = (0..a.len()).map(|at| f(f(widen(a[at]), widen(b[at])), widen(c[at])));
        let expected = Vec::from_iter(exact.map(|it| round(if it.is_nan() { f32::from_bits(NAN) } else { it })));
        let operands: [&[u8]; 3] = [cast_slice(&a), cast_slice(&b), cast_slice(&c)];
        for level in Level::available() {
            let (mut in_place, mut wide, mut apart) = (a.clone(), vec![0; 4 * a.len() + 1], vec![0u16; a.len()]);
            let fold =
                |partial: Option<&[u8]>, operands: &[&[u8]], out: Out| kernel(level, Fold { partial, operands, out });
            fold(None, &operands[1..], Out::InPlace(cast_slice_mut(&mut in_place)));
            fold(None, &operands[..2], Out::Wide(&mut wide[1..]));
            fold(Some(&wide[1..]), &operands[2..], Out::Narrow(cast_slice_mut(&mut apart)));
            assert!(in_place == expected && apart == expected, "{level:?}");
        }
    }

    #[test]
    fn every_level_rounds_once_to_the_same_bits() {
        let (widen, round) = (|bits| f16::from_bits(bits).to_f32(), |wide| f16::from_f32(wide).to_bits());
        check(sum::<f16>, |a, b| a + b, widen, round);
        check(product::<f16>, |a, b| a * b, widen, round);
        let (widen, round) = (|bits| bf16::from_bits(bits).to_f32(), |wide| bf16::from_f32(wide).to_bits());
        check(sum::<bf16>, |a, b| a + b, widen, round);
        check(product::<bf16>, |a, b| a * b, widen, round);
    }
}
