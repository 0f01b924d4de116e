//! Compiles a kernel once for each instruction set, and picks one at run time.

use super::operands::Operands;
use crate::memory::CACHE_LINE;

/// This many elements are done sooner than a vector loop is entered.
const FEW: usize = 4;
/// From this many bytes, stores that keep within cache lines save more than the second call costs.
const ALIGN_FROM: usize = 2048;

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
