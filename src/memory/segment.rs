//! One rank's part of a window, as its owner or a neighbour reaches it.

use std::{ops::Range, ptr::NonNull, sync::atomic::AtomicU64};

use super::{
    Lease, Region, Span, View,
    concurrent::{self, Combiner, Touch},
};

/// Cheap to clone. Every range that it is given lies within it, or it panics.
#[derive(Clone, Default)]
pub struct WindowSegment {
    /// Keeps the memory. It is never read as a slice if the segment is writable.
    memory: Span,
    is_writable: bool,
    /// The size of a writable segment's elements.
    element: usize,
}

impl WindowSegment {
    /// Over contiguous bytes, which everyone touches through a segment from now on.
    pub fn writable(region: Region, element: usize) -> Self {
        assert!(region.is_contiguous());
        Self { memory: region.into(), is_writable: true, element }
    }

    pub fn read_only(memory: Span) -> Self {
        Self { memory, is_writable: false, element: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// A neighbour's part of the same window, over bytes that it has lent for that.
    pub fn sibling(&self, bytes: Span) -> Option<Self> {
        if !self.is_writable {
            return Some(Self::read_only(bytes));
        }
        // The neighbour named the place, and atomics need it aligned.
        let region = bytes.thaw().ok().filter(|region| region.address().is_multiple_of(align_of::<AtomicU64>()))?;
        Some(Self::writable(region, self.element))
    }

    #[inline]
    fn touch(&self, combiner: Option<Combiner>) -> Touch {
        Touch { element: self.element, combiner }
    }

    /// Its address, if it lies in an arena and so can be [lent](Self::lend).
    pub fn lendable_address(&self) -> Option<usize> {
        self.memory.is_lendable().then(|| self.memory.address())
    }

    pub fn lend(&self, lease: Box<dyn Lease>) {
        self.memory.lend(lease);
    }

    /// The bytes of `range`, as they are whenever the span is packed.
    pub fn source(&self, range: Range<usize>) -> Span {
        let span = self.memory.slice(range);
        if self.is_writable { span.concurrent(self.touch(None)) } else { span }
    }

    /// What is unpacked to the region is stored in `range`, or combined into it. The segment is writable.
    pub fn destination(&self, range: Range<usize>, combiner: Option<Combiner>) -> Region {
        assert!(self.is_writable);
        // SAFETY: the memory came from a region, and is touched only through segments.
        unsafe { self.memory.slice(range).into_concurrent_region(self.touch(combiner)) }
    }

    /// As copying from [`Self::source`], with no allocation.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let range = offset..offset + into.len();
        if self.is_writable {
            // SAFETY: the bytes are kept, and touched only through segments.
            unsafe { concurrent::read(self.start_of(range), into, self.element) };
        } else {
            self.memory.view().slice(range).pack_into(into);
        }
    }

    /// Likewise into bytes that may be scattered.
    pub fn read_into(&self, offset: usize, into: &mut Region) {
        if into.is_contiguous() {
            return self.read(offset, into);
        }
        into.copy_from(&self.source(offset..offset + into.len()).view());
    }

    /// The segment is writable.
    #[inline]
    fn start_of(&self, range: Range<usize>) -> NonNull<u8> {
        assert!(range.start <= range.end && range.end <= self.len());
        self.memory.place().bytes().cast().map_addr(|address| address.saturating_add(range.start))
    }

    /// As copying to [`Self::destination`], likewise. Every rank sees the bytes once it returns.
    #[inline]
    pub fn write(&self, offset: usize, from: &View, combiner: Option<Combiner>) {
        let range = offset..offset + from.len();
        match from.as_bytes().filter(|_| self.is_writable) {
            // SAFETY: as for `read`.
            Some(bytes) => unsafe { concurrent::write(self.start_of(range), bytes, self.touch(combiner)) },
            None => self.destination(range, combiner).copy_from(from),
        }
    }

    /// `None` unless the segment is writable, and has an element there that is an aligned word.
    #[inline]
    pub fn word(&self, offset: usize) -> Option<&AtomicU64> {
        let end = offset
            .checked_add(size_of::<u64>())
            .filter(|&end| self.element == size_of::<u64>() && end <= self.len())?;
        let word = self.start_of(offset..end).cast::<AtomicU64>();
        // SAFETY: as for `read`.
        Some(word).filter(|word| word.is_aligned()).map(|word| unsafe { word.as_ref() })
    }
}
