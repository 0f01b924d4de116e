//! Touching memory that other threads and processes touch at the same time.
//!
//! No reference to it is ever made. One aligned element goes by an atomic access, and so is never torn. Anything else
//! goes through a function that the compiler cannot see into. Every update is a compare-and-swap or another atomic
//! instruction on the word itself, so no rank holds a lock, and all see one order.

use std::{
    ptr::{self, NonNull},
    sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering},
};

use super::ordering::{ELEMENT_LOAD, ELEMENT_STORE, after_read, after_write};

/// Updates elements of `size` bytes: 1, 2, 4 or 8.
#[derive(Clone, Copy)]
pub struct Combiner {
    pub size: usize,
    /// Combines the first element with the second.
    pub run: fn(&mut [u8], &[u8]),
}

/// How the bytes of one window are touched.
#[derive(Clone, Copy)]
pub struct Touch {
    /// The size of its elements. Atomic accesses of another width could race with theirs, which is undefined.
    pub element: usize,
    /// Writes go through this, if there is one.
    pub combiner: Option<Combiner>,
}

/// Runs `$body` with `$atomic` as the atomic type of `$size` bytes and `$plain` as its integer, or else `$other`.
macro_rules! with_word {
    ($size:expr, |$atomic:ident, $plain:ident| $body:expr, $other:expr) => {
        with_word!(@ $size, $atomic, $plain, $body, $other, 1 AtomicU8 u8, 2 AtomicU16 u16, 4 AtomicU32 u32, 8 AtomicU64 u64)
    };
    (@ $size:expr, $atomic:ident, $plain:ident, $body:expr, $other:expr, $($bytes:literal $a:ident $p:ident),*) => {
        match $size {
            $($bytes => {
                type $atomic = $a;
                type $plain = $p;
                $body
            })*
            _ => $other,
        }
    };
}

/// The length, if that is one element, and an atomic access to it is aligned at `start`.
#[inline]
fn aligned(start: NonNull<u8>, len: usize, element: usize) -> usize {
    if len == element && start.addr().get() & len.wrapping_sub(1) == 0 { len } else { 0 }
}

/// With `STREAMS` it copies past the caches.
///
/// # Safety
/// Both have `len` bytes, and only one is a window's. Each is the caller's own to read or write, or is as for [`read`].
#[inline]
unsafe fn copy<const STREAMS: bool>(from: *const u8, to: *mut u8, len: usize) {
    static COPIES: [unsafe fn(*const u8, *mut u8, usize); 2] = [super::copy::copy, super::copy::by_lines::<true>];
    // SAFETY: as the caller says. The volatile read hides which function this is.
    unsafe { ptr::read_volatile(&raw const COPIES[STREAMS as usize])(from, to, len) };
}

/// # Safety
/// As many bytes are allocated at `start`, and everyone who touches them does so through this module.
#[inline]
pub unsafe fn read(start: NonNull<u8>, into: &mut [u8], element: usize) {
    // SAFETY: as the caller says, and a word is aligned.
    unsafe {
        with_word!(
            aligned(start, into.len(), element),
            |Atomic, Plain| {
                let word: Plain = start.cast::<Atomic>().as_ref().load(ELEMENT_LOAD);
                into.copy_from_slice(&word.to_ne_bytes());
            },
            copy::<false>(start.as_ptr(), into.as_mut_ptr(), into.len())
        );
    }
    after_read();
}

/// Reads many elements, and writes them past the caches.
///
/// # Safety
/// As for [`read`].
pub unsafe fn read_streaming(start: NonNull<u8>, into: &mut [u8]) {
    // SAFETY: as the caller says.
    unsafe { copy::<true>(start.as_ptr(), into.as_mut_ptr(), into.len()) };
    after_read();
}

/// Stores `bytes`, or combines each of their elements into its place.
///
/// # Safety
/// As for [`read`].
#[inline]
pub unsafe fn write(start: NonNull<u8>, bytes: &[u8], Touch { element, combiner }: Touch) {
    // SAFETY: as the caller says, and a word is aligned.
    unsafe {
        match combiner {
            Some(combiner) => combine(start, bytes, combiner, element),
            None => with_word!(
                aligned(start, bytes.len(), element),
                |Atomic, Plain| {
                    let word = bytemuck::pod_read_unaligned::<Plain>(bytes);
                    start.cast::<Atomic>().as_ref().store(word, ELEMENT_STORE);
                },
                copy::<false>(bytes.as_ptr(), start.as_ptr(), bytes.len())
            ),
        }
    }
    after_write();
}

/// Stores many elements, past the caches.
///
/// # Safety
/// As for [`read`].
pub unsafe fn write_streaming(start: NonNull<u8>, bytes: &[u8]) {
    // SAFETY: as the caller says.
    unsafe { copy::<true>(bytes.as_ptr(), start.as_ptr(), bytes.len()) };
    after_write();
}

/// The operands are whole elements.
unsafe fn combine(start: NonNull<u8>, operands: &[u8], Combiner { size, run }: Combiner, element: usize) {
    with_word!(
        aligned(start, size, element),
        |Atomic, Plain| for (index, operand) in operands.chunks_exact(size).enumerate() {
            // SAFETY: as for `write`.
            let word = unsafe { start.cast::<Atomic>().add(index).as_ref() };
            let _ = word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |old| {
                let mut bytes = old.to_ne_bytes();
                run(&mut bytes, operand);
                Some(Plain::from_ne_bytes(bytes))
            });
        },
        ()
    );
}
