//! The built-in operators on `f16` and `bf16`.

use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{
    Max, Min, Product, Sum,
    builtin::builtins,
    dispatch::{Level, Operands},
    half_fold::{product, sum},
};

const F16_NAN: u16 = 0x7e00;
const BF16_NAN: u16 = 0x7fc0;
const MAGNITUDE: u16 = 0x7fff;

/// Elements that `half` converts in one call: enough to repay its check of the processor, and 1 KiB of stack.
const BLOCK: usize = 64;

builtins! { f16:
    Sum folding sum::<f16> => |operands, level| f16_arithmetic(level, operands, |a, b| a + b);
    Product folding product::<f16> => |operands, level| f16_arithmetic(level, operands, |a, b| a * b);
    Min => |operands| pick(operands, f16::INFINITY.to_bits(), F16_NAN, i16::min);
    Max => |operands| pick(operands, f16::INFINITY.to_bits(), F16_NAN, i16::max);
}

builtins! { bf16:
    Sum folding sum::<bf16> => |operands| bf16_arithmetic(operands, |a, b| a + b);
    Product folding product::<bf16> => |operands| bf16_arithmetic(operands, |a, b| a * b);
    Min => |operands| pick(operands, bf16::INFINITY.to_bits(), BF16_NAN, i16::min);
    Max => |operands| pick(operands, bf16::INFINITY.to_bits(), BF16_NAN, i16::max);
}

/// Picks an operand without converting either, by comparing integers that are ordered as the numbers are.
#[inline(always)]
fn pick(operands: Operands, infinity: u16, nan: u16, choose: impl Fn(i16, i16) -> i16) {
    // Flips the magnitude of a negative number, and so undoes itself.
    let order = |bits: i16| bits ^ ((bits >> 15) & MAGNITUDE as i16);
    operands.each(|a: u16, b| {
        let chosen = order(choose(order(a as i16), order(b as i16))) as u16;
        if (a & MAGNITUDE).max(b & MAGNITUDE) > infinity { nan } else { chosen }
    });
}

/// A `bf16` is the upper half of an `f32`. Taking two at a time from a `u32` needs no shuffles between lanes.
#[inline(always)]
fn bf16_arithmetic(operands: Operands, f: impl Fn(f32, f32) -> f32) {
    const UPPER: u32 = 0xffff_0000;
    let upper = |a: u32, b: u32| {
        let result = f(f32::from_bits(a & UPPER), f32::from_bits(b & UPPER));
        let bits = result.to_bits();
        // A tie carries only into an odd upper half.
        let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
        if result.is_nan() { u32::from(BF16_NAN) << 16 } else { rounded & UPPER }
    };
    let lower = |a: u32, b: u32| upper(a << 16, b << 16) >> 16;
    let last = operands.each(|a, b| upper(a, b) | lower(a, b));
    last.each(|a: u16, b: u16| lower(a.into(), b.into()) as u16);
}

#[inline(always)]
fn f16_arithmetic(level: Level, operands: Operands, f: impl Fn(f32, f32) -> f32) {
    let rest = match level {
        Level::Baseline => operands.each(|a, b| f16_block(a, b, &f)),
        #[cfg(target_arch = "x86_64")]
        #[allow(unsafe_code)]
        // SAFETY: both levels list F16C, and exist only on a processor that has all they list.
        Level::Avx2(_) | Level::Avx512(_) => unsafe { with_f16c(operands, &f) },
    };
    rest.each(|a: f16, b: f16| canonical(f16::from_f32(f(a.to_f32(), b.to_f32()))));
}

/// Several times faster than the slice conversions of `half`, which pass through memory. pulp does not wrap F16C.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "f16c")]
fn with_f16c(operands: Operands, f: impl Fn(f32, f32) -> f32) -> Operands {
    use std::arch::x86_64::*;

    operands.each(|a, b| {
        let [a, b]: [[f32; 8]; 2] = bytemuck::cast([_mm256_cvtph_ps(a), _mm256_cvtph_ps(b)]);
        let wide = bytemuck::cast(std::array::from_fn::<_, 8, _>(|i| f(a[i], b[i])));
        let narrow = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide);
        let magnitude = _mm_and_si128(narrow, _mm_set1_epi16(MAGNITUDE as i16));
        let is_nan = _mm_cmpgt_epi16(magnitude, _mm_set1_epi16(f16::INFINITY.to_bits() as i16));
        _mm_blendv_epi8(narrow, _mm_set1_epi16(F16_NAN as i16), is_nan)
    })
}

#[inline]
fn f16_block(left: [f16; BLOCK], right: [f16; BLOCK], f: impl Fn(f32, f32) -> f32) -> [f16; BLOCK] {
    let (mut a, mut b, mut out) = ([0.0; BLOCK], [0.0; BLOCK], [f16::ZERO; BLOCK]);
    left.convert_to_f32_slice(&mut a);
    right.convert_to_f32_slice(&mut b);
    a.iter_mut().zip(b).for_each(|(a, b)| *a = f(*a, b));
    out.convert_from_f32_slice(&a);
    out.map(canonical)
}

#[inline(always)]
fn canonical(value: f16) -> f16 {
    if value.is_nan() { f16::from_bits(F16_NAN) } else { value }
}
