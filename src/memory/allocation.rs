//! A block of the global allocator whose element type is forgotten.

use std::{
    alloc::{self, Layout},
    mem::ManuallyDrop,
    ptr::{self, NonNull},
};

use super::Element;

/// Owns a block, as a `Vec` would, but unlike a `Box` can be moved while pointers into it are in use.
pub(super) struct Allocation {
    start: NonNull<u8>,
    /// Nothing is allocated if its size is zero.
    layout: Layout,
}

// SAFETY: it owns plain bytes and gives no access to them.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub const EMPTY: Self = Self { start: NonNull::dangling(), layout: Layout::new::<()>() };

    /// `None` if the allocator refuses.
    pub fn zeroed(len: usize) -> Option<Self> {
        if len == 0 {
            return Some(Self::EMPTY);
        }
        let layout = Layout::array::<u8>(len).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        Some(Self { start, layout })
    }

    pub fn copy_of(bytes: &[u8], align: usize) -> Self {
        Self::try_copy_of(bytes, align).unwrap_or_else(|layout| alloc::handle_alloc_error(layout))
    }

    /// Fails with what the allocator has refused.
    pub fn try_copy_of(bytes: &[u8], align: usize) -> Result<Self, Layout> {
        if bytes.is_empty() {
            return Ok(Self::EMPTY);
        }
        let layout = Layout::for_value(bytes).align_to(align).expect("a type's alignment suits a slice that exists");
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(layout)?;
        // SAFETY: the block is new, and as long as `bytes`.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start.as_ptr(), bytes.len()) };
        Ok(Self { start, layout })
    }

    #[inline]
    pub fn from_vec<T: Element>(vec: Vec<T>) -> Self {
        let mut vec = ManuallyDrop::new(vec);
        // SAFETY: this is the layout that the vector allocated with, and its pointer is never null.
        unsafe {
            let layout = Layout::from_size_align_unchecked(vec.capacity() * size_of::<T>(), align_of::<T>());
            Self { start: NonNull::new_unchecked(vec.as_mut_ptr().cast()), layout }
        }
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Whether a `Vec<T>` could have allocated this block.
    #[inline]
    pub fn suits<T>(&self) -> bool {
        let size = self.layout.size();
        size != 0 && self.layout.align() == align_of::<T>() && size.is_multiple_of(size_of::<T>())
    }

    /// # Safety
    /// The block [suits](Self::suits) `T` or was a `Vec<T>`, and its first `len` bytes are initialised.
    #[inline]
    pub unsafe fn into_vec<T: Element>(self, len: usize) -> Vec<T> {
        let this = ManuallyDrop::new(self);
        let size = size_of::<T>().max(1);
        // SAFETY: the layouts agree, and any initialised bytes are a `T`.
        unsafe { Vec::from_raw_parts(this.start.as_ptr().cast(), len / size, this.layout.size() / size) }
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        if self.layout.size() != 0 {
            // SAFETY: the block came from the global allocator with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
        }
    }
}

/// The bytes that the C library's allocator has handed out.
#[cfg(test)]
pub fn heap_in_use() -> usize {
    // SAFETY: it only reads the allocator's counts, under that one's locks.
    let counts = unsafe { libc::mallinfo2() };
    counts.uordblks + counts.hblkhd
}
