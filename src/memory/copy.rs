//! Long copies, where the C library's is not the quickest.

use std::{
    hint::black_box,
    ptr,
    sync::LazyLock,
    time::{Duration, Instant},
};

/// The C library copies anything shorter with vectors itself.
pub(super) const LONG: usize = 2 << 10;
/// No ring or transfer copies more at once. Beyond a second-level cache, the C library knows best.
const LONGEST_STRING: usize = 512 << 10;
pub const CACHE_LINE: usize = 64;

/// The front of a destination this long has left the caches before its end is written, so it is best written past them.
pub const OUTGROWS_CACHES: usize = 8 << 20;

/// As `ptr::copy_nonoverlapping`.
#[inline]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise is the same.
    unsafe { if len < LONG { ptr::copy_nonoverlapping(from, to, len) } else { copy_long(from, to, len) } }
}

/// A large `Vec` and a page are always aligned differently.
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise is the same.
    unsafe {
        if !to.addr().wrapping_sub(from.addr()).is_multiple_of(CACHE_LINE) && minds_alignment() {
            by_lines::<false>(from, to, len);
        } else if len <= LONGEST_STRING {
            as_string(from, to, len);
        } else {
            ptr::copy_nonoverlapping(from, to, len);
        }
    }
}

/// As `ptr::copy_nonoverlapping`, with `rep movsb` where there is one. Unlike vectors, that need not fetch the lines
/// that it overwrites, which more than halves the time if a far core holds them. Not every C library uses it.
unsafe fn as_string(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise is the same, and the direction flag is clear.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rep movsb", inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
        #[cfg(not(target_arch = "x86_64"))]
        ptr::copy_nonoverlapping(from, to, len);
    }
}

/// Whether [`as_string`] is slow if its ends are aligned differently. That takes three times as long on a Zen 3, and at
/// most a third longer on a Zen 5. Finding out takes some µs, once.
pub(super) fn minds_alignment() -> bool {
    const SAMPLE: usize = 16 << 10;
    /// Half a page longer, since ends that lie alike in their pages slow each other.
    #[repr(align(64))]
    struct Lines([u8; SAMPLE + LONG]);
    static MINDS: LazyLock<bool> = LazyLock::new(|| {
        let mut ends = Box::new([1, 2].map(|byte| Lines([byte; _])));
        let [Lines(from), Lines(to)] = &mut *ends;
        let mut time = |offset: usize| {
            let (to, began) = (to[offset..][..SAMPLE].as_mut_ptr(), Instant::now());
            // SAFETY: they are different arrays, and both are long enough.
            (0..4).for_each(|_| unsafe { as_string(from.as_ptr(), black_box(to), SAMPLE) });
            began.elapsed()
        };
        // In turns and at their best, since an interrupt may spoil some.
        let best = |[aligned, shifted]: [Duration; 2], _| [aligned.min(time(0)), shifted.min(time(16))];
        let [aligned, shifted] = (0..8).fold([Duration::MAX; 2], best);
        shifted > 2 * aligned
    });
    *MINDS
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) unsafe fn by_lines<const STREAMS: bool>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise is the same.
    unsafe { ptr::copy_nonoverlapping(from, to, len) };
}

/// As `ptr::copy_nonoverlapping`. With `STREAMS` it writes past the caches.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn by_lines<const STREAMS: bool>(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::{asm, x86_64::_mm_sfence};

    // In assembly, because the compiler turns such a loop back into a call of the C library.
    macro_rules! lines {
        ($range:expr, $store:literal) => {
            // Processors from before VBMI slow their clocks for the widest vectors.
            if is_x86_feature_detected!("avx512vbmi") {
                lines!(@ $range, "vmovups zmm0, [rsi + rdx]", concat!($store, " [rdi + rdx], zmm0"))
            } else {
                lines!(@ $range, "vmovups ymm0, [rsi + rdx]", "vmovups ymm1, [rsi + rdx + 32]",
                    concat!($store, " [rdi + rdx], ymm0"), concat!($store, " [rdi + rdx + 32], ymm1"))
            }
        };
        (@ $range:expr, $($instruction:expr),*) => {
            asm!(
                "2:", $($instruction,)* "add rdx, 64", "cmp rdx, rcx", "jb 2b", "vzeroupper",
                in("rsi") from, in("rdi") to, inout("rdx") $range.start => _, in("rcx") $range.end,
                clobber_abi("C"), options(nostack),
            )
        };
    }
    let head = to.addr().wrapping_neg() % CACHE_LINE;
    let body = head..head + len.saturating_sub(head) / CACHE_LINE * CACHE_LINE;
    // SAFETY: the body is one or more whole, aligned lines of `to`, and the processor has the instructions.
    unsafe {
        if body.is_empty() || !is_x86_feature_detected!("avx") {
            return ptr::copy_nonoverlapping(from, to, len);
        }
        ptr::copy_nonoverlapping(from, to, head);
        if STREAMS {
            lines!(body, "vmovntps")
        } else {
            lines!(body, "vmovaps")
        }
        ptr::copy_nonoverlapping(from.add(body.end), to.add(body.end), len - body.end);
        if STREAMS {
            // Such stores are not ordered by a later release.
            _mm_sfence();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_of_both_ends_copies_just_its_bytes() {
        let source = Vec::from_iter((0..2 * LONG).map(|index| (index % 251) as u8));
        // SAFETY: they are equally long slices.
        let plain = |from: &[u8], to: &mut [u8]| unsafe { copy(from.as_ptr(), to.as_mut_ptr(), to.len()) };
        // SAFETY: as above.
        let lines = |from: &[u8], to: &mut [u8]| unsafe { by_lines::<false>(from.as_ptr(), to.as_mut_ptr(), to.len()) };
        // SAFETY: as above.
        let streams =
            |from: &[u8], to: &mut [u8]| unsafe { by_lines::<true>(from.as_ptr(), to.as_mut_ptr(), to.len()) };
        // SAFETY: as above.
        let string = |from: &[u8], to: &mut [u8]| unsafe { as_string(from.as_ptr(), to.as_mut_ptr(), to.len()) };
        for method in [plain, lines, streams, string] {
            for len in [0, 1, 63, 64, 65, 127, 128, LONG - 1, LONG, LONG + 77] {
                for (from, to) in [0, 1, 16].into_iter().flat_map(|from| (0..=CACHE_LINE).map(move |to| (from, to))) {
                    let (mut target, mut expected) = (vec![255; 2 * LONG], vec![255; 2 * LONG]);
                    method(&source[from..][..len], &mut target[to..][..len]);
                    expected[to..][..len].copy_from_slice(&source[from..][..len]);
                    assert!(target == expected, "{len} bytes from {from} to {to}");
                }
            }
        }
    }
}
