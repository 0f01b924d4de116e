//! Stores that happen only if a word is zero, even if the thread is stopped between its look and its store.
//!
//! Each is a restartable sequence (`rseq`): a range of instructions that the kernel does not resume. A thread that loses
//! its core there starts again from the look. So a sequence calls nothing, and is either one store or can be repeated.

use std::{
    arch::{asm, x86_64::_mm_sfence},
    ffi::CStr,
    sync::{LazyLock, atomic::AtomicU64},
};

use bytemuck::Pod;

use super::copy::{CACHE_LINE, LONG, minds_alignment};

/// Runs the instructions if `$word` is zero, and gives `None` unless they ran to their end. They may use labels 5 to 8.
macro_rules! sequence {
    ($restarts:expr, $word:expr, [$($instruction:expr),*], $($operands:tt)*) => {{
        let seen: u64;
        asm!(
            // The kernel's `struct rseq_cs`: no flags, the start, the length, and where to go instead of resuming.
            ".pushsection .data.rel.ro.allhands_sequences, \"aw\"",
            ".balign 32",
            "9: .quad 0, 3f, 4f - 3f, 2f",
            ".popsection",
            // A no-op that ends in glibc's signature, which the kernel wants to find before that place.
            ".byte 0x0f, 0x1f, 0x80, 0x53, 0x30, 0x05, 0x53",
            "2: lea {seen}, [rip + 9b]",
            // The range begins at the very next instruction, since the kernel forgets it anywhere outside.
            "mov qword ptr fs:[{slot}], {seen}",
            "3: mov {seen}, qword ptr [{word}]",
            "test {seen}, {seen}",
            "jnz 4f",
            $($instruction,)*
            // This code may be unloaded before the kernel next looks.
            "4: mov qword ptr fs:[{slot}], 0",
            seen = out(reg) seen,
            slot = in(reg) $restarts.slot,
            word = in(reg) $word.as_ptr(),
            $($operands)*
            options(nostack),
        );
        (seen == 0).then_some(())
    }};
}

/// Copies `$len` bytes in units of `$size`: the first, those that are aligned in `$to`, and the last. They may overlap.
/// `$move` gives the instructions for one, given its offset and the mnemonic of its store.
macro_rules! by_units {
    ($restarts:expr, $word:expr, $from:expr, $to:expr, $len:expr, $size:expr, $move:ident, $store:literal,
        $aligned_store:literal, $($registers:tt)*) => {
        sequence!(
            $restarts,
            $word,
            [
                $move!("0", $store),
                "cmp {at}, {last}",
                "jae 6f",
                ".p2align 5",
                "5:",
                $move!("{at}", $aligned_store),
                "add {at}, {size}",
                "cmp {at}, {last}",
                "jb 5b",
                "6:",
                $move!("{last}", $store)
            ],
            from = in(reg) $from,
            to = in(reg) $to,
            at = inout(reg) ($to.addr() + 1).next_multiple_of($size) - $to.addr() => _,
            last = in(reg) $len - $size,
            size = const $size,
            $($registers)*
        )
    };
}

macro_rules! one_register {
    ($at:literal, $store:literal) => {
        concat!($store, " {a}, [{from} + ", $at, "]\n", $store, " [{to} + ", $at, "], {a}")
    };
}

macro_rules! one_vector {
    ($at:literal, $store:literal) => {
        concat!("vmovups {a}, [{from} + ", $at, "]\n", $store, " [{to} + ", $at, "], {a}")
    };
}

macro_rules! two_vectors {
    ($at:literal, $store:literal) => {
        concat!(
            one_vector!($at, $store),
            concat!("\nvmovups {a}, [{from} + ", $at, " + 32]\n", $store, " [{to} + ", $at, " + 32], {a}")
        )
    };
}

/// Proof that the C library has registered every thread with the kernel, and that the processor has AVX.
#[derive(Clone, Copy)]
pub struct Restarts {
    /// From the thread pointer to where a thread names the sequence that it is in.
    slot: isize,
    has_wide_vectors: bool,
}

/// Every pointer that its methods take is good for the access.
impl Restarts {
    pub fn find() -> Option<Self> {
        /// By name, so that a program still links with a C library that lacks it.
        unsafe fn variable<T: Copy>(name: &CStr) -> Option<T> {
            // SAFETY: the caller knows the variable's type.
            unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast::<T>().as_ref().copied() }
        }
        /// The offset of `rseq_cs` in the kernel's `struct rseq`.
        const FIELD: isize = 8;
        static FOUND: LazyLock<Option<Restarts>> = LazyLock::new(|| {
            // SAFETY: these are the types that glibc gives them, and it sets them before `main`.
            let (size, offset) = unsafe { (variable::<u32>(c"__rseq_size")?, variable::<isize>(c"__rseq_offset")?) };
            // Processors from before VBMI slow their clocks for the widest vectors.
            let restarts = Restarts { slot: offset + FIELD, has_wide_vectors: is_x86_feature_detected!("avx512vbmi") };
            (size > 0 && is_x86_feature_detected!("avx")).then_some(restarts)
        });
        *FOUND
    }

    /// Stores an integer, atomically if it is aligned.
    #[inline(always)]
    pub unsafe fn store<T: Into<u64>>(self, word: &AtomicU64, to: *mut T, value: T) -> Option<()> {
        let value: u64 = value.into();
        macro_rules! store {
            ($instruction:literal) => {
                sequence!(self, word, [$instruction], to = in(reg) to, value = in(reg) value,)
            };
        }
        // SAFETY: as the caller says.
        unsafe {
            match size_of::<T>() {
                1 => store!("mov [{to}], {value:l}"),
                2 => store!("mov [{to}], {value:x}"),
                4 => store!("mov [{to}], {value:e}"),
                _ => store!("mov [{to}], {value:r}"),
            }
        }
    }

    /// Likewise if it is `expected`. Returns what it was.
    #[inline(always)]
    pub unsafe fn compare_and_swap<T: Into<u64> + Pod>(
        self,
        word: &AtomicU64,
        at: *mut T,
        expected: T,
        new: T,
    ) -> Option<T> {
        let (mut found, new): (u64, u64) = (expected.into(), new.into());
        macro_rules! swap {
            ($instruction:literal) => {
                sequence!(self, word, [$instruction], at = in(reg) at, new = in(reg) new, inout("rax") found,)
            };
        }
        // SAFETY: as the caller says.
        let has_run = unsafe {
            match size_of::<T>() {
                1 => swap!("lock cmpxchg [{at}], {new:l}"),
                2 => swap!("lock cmpxchg [{at}], {new:x}"),
                4 => swap!("lock cmpxchg [{at}], {new:e}"),
                _ => swap!("lock cmpxchg [{at}], {new:r}"),
            }
        };
        has_run.map(|()| bytemuck::pod_read_unaligned(&found.to_le_bytes()[..size_of::<T>()]))
    }

    #[inline(always)]
    pub fn fetch_add(self, word: &AtomicU64, at: &AtomicU64, mut value: u64) -> Option<u64> {
        let at = at.as_ptr();
        // SAFETY: it is an atomic instruction on an atomic.
        unsafe { sequence!(self, word, ["lock xadd [{at}], {value}"], at = in(reg) at, value = inout(reg) value,) }
            .map(|()| value)
    }

    /// As the copies of [`super::copy`], with their choice of instructions.
    #[inline]
    pub unsafe fn copy(self, word: &AtomicU64, from: *const u8, to: *mut u8, len: usize, streams: bool) -> Option<()> {
        // SAFETY: as the caller says. No unit is longer than `len`, and the processor has the instructions.
        unsafe {
            match len {
                0 => Some(()),
                1..4 => by_units!(self, word, from, to, len, 1, one_register, "mov", "mov", a = out(reg_byte) _,),
                4..16 => by_units!(self, word, from, to, len, 4, one_register, "vmovd", "vmovd", a = out(xmm_reg) _,),
                16..=128 => {
                    by_units!(self, word, from, to, len, 16, one_vector, "vmovups", "vmovups", a = out(xmm_reg) _,)
                }
                LONG.. if !streams && !minds_alignment() => sequence!(
                    self, word, ["rep movsb"], inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
                ),
                _ if self.has_wide_vectors => self.wide_lines(word, from, to, len, streams),
                _ => self.lines(word, from, to, len, streams),
            }
        }
    }
}

macro_rules! lines {
    ($($name:ident: $feature:literal, $move:ident, $class:ident;)*) => { impl Restarts { $(
        #[target_feature(enable = $feature)]
        unsafe fn $name(self, word: &AtomicU64, from: *const u8, to: *mut u8, len: usize, streams: bool) -> Option<()> {
            // SAFETY: as for `copy`.
            unsafe {
                if !streams {
                    return by_units!(self, word, from, to, len, CACHE_LINE, $move, "vmovups", "vmovaps", a = out($class) _,);
                }
                let has_run =
                    by_units!(self, word, from, to, len, CACHE_LINE, $move, "vmovups", "vmovntps", a = out($class) _,);
                // Such stores are not ordered by a later release.
                _mm_sfence();
                has_run
            }
        }
    )* } };
}

lines! {
    lines: "avx", two_vectors, ymm_reg;
    wide_lines: "avx512f", one_vector, zmm_reg;
}
