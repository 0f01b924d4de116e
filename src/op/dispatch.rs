//! Compiles a kernel once for each instruction set, and picks one at run time.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

use crate::memory::CACHE_LINE;

/// This many elements are done sooner than a vector loop is entered.
const FEW: usize = 4;
/// From this many bytes, stores that keep within cache lines save more than the second call costs.
const ALIGN_FROM: usize = 2048;

/// The bytes of `out = left ∘ right`: equally long, whole elements, at any alignment.
#[derive(Debug)]
pub struct Operands<'a> {
    pub out: &'a mut [u8],
    /// `None` if `out` holds the left operand.
    pub left: Option<&'a [u8]>,
    pub right: &'a [u8],
}

/// Written for the compiler to vectorise. All of it must be inlined into a [`Level`], to use that instruction set.
impl Operands<'_> {
    #[inline(always)]
    pub fn split_at(self, bytes: usize) -> (Self, Self) {
        let out = self.out.split_at_mut(bytes);
        let left = self.left.map(|left| left.split_at(bytes)).unzip();
        let right = self.right.split_at(bytes);
        (Self { out: out.0, left: left.0, right: right.0 }, Self { out: out.1, left: left.1, right: right.1 })
    }

    /// Applies `f` to each pair of values of type `V`. Returns what is too short for another pair.
    #[inline(always)]
    pub fn each<V: Pod>(self, f: impl Fn(V, V) -> V) -> Self {
        let (size, len) = (size_of::<V>(), self.out.len());
        let (whole, rest) = self.split_at(len - len % size);
        let pairs = whole.out.chunks_exact_mut(size).zip(whole.right.chunks_exact(size));
        match whole.left {
            None => {
                for (out, right) in pairs {
                    let value = f(pod_read_unaligned(out), pod_read_unaligned(right));
                    out.copy_from_slice(bytes_of(&value));
                }
            }
            Some(left) => {
                for ((out, right), left) in pairs.zip(left.chunks_exact(size)) {
                    let value = f(pod_read_unaligned(left), pod_read_unaligned(right));
                    out.copy_from_slice(bytes_of(&value));
                }
            }
        }
        rest
    }
}

/// What a [widening](super::widening) kernel combines, in this order.
#[derive(Debug)]
#[cfg_attr(not(feature = "half"), allow(dead_code))]
pub struct Fold<'a> {
    pub partial: Option<&'a [u8]>,
    /// Narrow.
    pub operands: &'a [&'a [u8]],
    pub out: Out<'a>,
}

#[derive(Debug)]
#[cfg_attr(not(feature = "half"), allow(dead_code))]
pub enum Out<'a> {
    Wide(&'a mut [u8]),
    Narrow(&'a mut [u8]),
    /// Narrow, and what it holds is the operand before all others.
    InPlace(&'a mut [u8]),
}

pub type FoldKernel = fn(Level, Fold);

/// The arithmetic of an operator on `T`. It must commute bit for bit.
pub trait Kernel<T> {
    fn run(level: Level, operands: Operands);
}

// pulp's own levels leave out F16C.
#[cfg(target_arch = "x86_64")]
pulp::simd_type! {
    pub struct Avx2 {
        avx2: "avx2",
        f16c: "f16c",
    }

    pub struct Avx512 {
        avx512f: "avx512f",
        avx512bw: "avx512bw",
        avx512dq: "avx512dq",
        avx512vl: "avx512vl",
        f16c: "f16c",
    }
}

/// An instruction set, with the proof that this processor has it.
#[derive(Clone, Copy, Debug)]
pub enum Level {
    /// What the whole program is built for, which includes SSE2 on x86-64 and NEON on AArch64.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

impl Level {
    #[inline]
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(level) = Avx512::try_new().map(Self::Avx512).or_else(|| Avx2::try_new().map(Self::Avx2)) {
            return level;
        }
        Self::Baseline
    }

    #[cfg(test)]
    pub fn available() -> impl Iterator<Item = Self> {
        let levels = [Self::Baseline].into_iter();
        #[cfg(target_arch = "x86_64")]
        let levels = levels.chain(Avx2::try_new().map(Self::Avx2)).chain(Avx512::try_new().map(Self::Avx512));
        levels
    }

    /// Runs `work`, which must be inlined, compiled for this level. It is given the level as a constant.
    #[cfg(feature = "half")]
    #[inline(always)]
    pub fn vectorize(self, work: impl FnOnce(Self)) {
        match self {
            Self::Baseline => work(Self::Baseline),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(avx2) => avx2.vectorize(
                #[inline(always)]
                move || work(Self::Avx2(avx2)),
            ),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(avx512) => avx512.vectorize(
                #[inline(always)]
                move || work(Self::Avx512(avx512)),
            ),
        }
    }

    #[inline(always)]
    fn run<K: Kernel<T>, T>(self, operands: Operands) {
        match self {
            Self::Baseline => baseline::<K, T>(operands),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(avx2) => avx2.vectorize(
                #[inline(always)]
                move || K::run(Self::Avx2(avx2), operands),
            ),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(avx512) => avx512.vectorize(
                #[inline(always)]
                move || K::run(Self::Avx512(avx512), operands),
            ),
        }
    }
}

/// Out of line like the other levels, so that callers stay small.
#[inline(never)]
fn baseline<K: Kernel<T>, T>(operands: Operands) {
    K::run(Level::Baseline, operands);
}

#[inline]
pub fn run<K: Kernel<T>, T>(level: Level, operands: Operands) {
    match operands.out.len() {
        len if len <= FEW * size_of::<T>() => K::run(Level::Baseline, operands),
        ..ALIGN_FROM => level.run::<K, T>(operands),
        _ => run_aligned::<K, T>(level, operands),
    }
}

/// The allocator aligns to 16 bytes, at which every store of 64 would straddle two cache lines.
#[inline(never)]
fn run_aligned<K: Kernel<T>, T>(level: Level, operands: Operands) {
    let gap = operands.out.as_ptr().addr().wrapping_neg() % CACHE_LINE;
    let (head, body) = operands.split_at(gap - gap % size_of::<T>());
    level.run::<K, T>(head);
    level.run::<K, T>(body);
}
