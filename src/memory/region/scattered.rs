//! Regions whose bytes may be scattered.

use std::{mem, ptr::NonNull, sync::Arc};

use super::{Backing, Keeper, Region};
use crate::{
    Result,
    memory::{Layout, View, copy::OUTGROWS_CACHES, place::Place},
};

impl Region {
    /// The elements of `size` bytes that `layout` chooses, or none if it does not suit. Either can be unselected.
    pub(in crate::memory) fn select(self, layout: Layout, size: usize) -> (Self, Result<()>) {
        // With no element chosen twice, pieces of the stream do not overlap.
        let selected = layout.check_target(size, self.len()).and_then(|()| self.place.select(&layout, size));
        let place = selected.as_ref().map_or(Place::EMPTY, Place::clone);
        (Self::shared(place, Backing::Selected { whole: self, layout }), selected.map(drop))
    }

    /// Undoes `select`, and `staged` too. `None` while a piece lives.
    pub(in crate::memory) fn unselect(self) -> Option<(Self, Layout)> {
        let Keeper::Shared(backing) = self.keeper else { return None };
        match Arc::into_inner(backing)? {
            Backing::Selected { whole, layout } => Some((whole, layout)),
            Backing::Staged { copy, mut home } => {
                home.unpack(0, &copy);
                home.unselect()
            }
            _ => None,
        }
    }

    /// A contiguous stand-in for the whole of a scattered target, if that has at most `longest` bytes.
    #[inline]
    pub fn staged(self, longest: usize) -> Self {
        if self.is_contiguous() || self.len() > longest { self } else { self.stage() }
    }

    #[cold]
    fn stage(self) -> Self {
        let copy = Self::packed(&self.view(), align_of::<u128>());
        Self::shared(copy.place.clone(), Backing::Staged { copy, home: self })
    }

    /// # Safety
    /// The bytes are concurrent, are kept by `owner`, may be written, and are touched only as concurrent ones.
    pub(in crate::memory) unsafe fn of_window(place: Place, owner: Option<Arc<dyn Send + Sync>>) -> Self {
        Self::shared(place, Backing::WindowSegment(owner))
    }

    /// A contiguous copy on the heap.
    pub fn packed(view: &View, align: usize) -> Self {
        if let Some(bytes) = view.as_bytes() {
            return Self::copy_of(bytes, align);
        }
        let mut copy = Self::zeroed(view.len(), align).expect("the host has memory for a copy");
        view.pack_into(&mut copy);
        copy
    }

    /// It may be written only in multiples of this.
    pub fn grain(&self) -> usize {
        self.place.combiner().map_or(1, |combiner| combiner.size)
    }

    /// Whether writing to it runs a reduction, as for a remote accumulate, rather than a plain copy.
    pub fn combines(&self) -> bool {
        self.place.combiner().is_some()
    }

    /// The rank whose window this is, if its gate has refused a write to the region.
    pub fn refused_by(&self) -> Option<usize> {
        self.place.refused_by()
    }

    /// How many bytes from `offset` on lie in one run.
    pub fn run_len_at(&self, offset: usize) -> usize {
        self.place.slice(offset.min(self.len())..self.len()).first_run().map_or(0, |run| run.len())
    }

    /// Up to `most` runs from byte `from` on, which may be written while the region is borrowed.
    pub fn runs(&mut self, from: usize, most: usize) -> Vec<NonNull<[u8]>> {
        self.place.runs(from, most)
    }

    /// Writes `packed` from byte `offset` on.
    #[inline]
    pub fn unpack(&mut self, offset: usize, packed: &[u8]) {
        // SAFETY: the bytes are this region's, which is borrowed exclusively.
        unsafe { self.place.slice(offset..offset + packed.len()).unpack(packed) };
    }

    /// Panics unless `source` is as long.
    #[inline]
    pub fn copy_from(&mut self, source: &View) {
        self.copy_at(0, source);
        assert_eq!(source.len(), self.len());
    }

    /// Writes `source` from byte `offset` on.
    #[inline]
    pub fn copy_at(&mut self, offset: usize, source: &View) {
        // SAFETY: as for `unpack`.
        unsafe { self.place.slice(offset..offset + source.len()).copy_from(source.place()) };
    }

    /// As [`Self::copy_at`], for one piece of a copy of `whole` bytes.
    pub fn copy_piece(&mut self, offset: usize, source: &View, whole: usize) {
        if whole < OUTGROWS_CACHES {
            return self.copy_at(offset, source);
        }
        // SAFETY: as for `unpack`.
        unsafe { self.place.slice(offset..offset + source.len()).stream_from(source.place()) };
    }

    /// Swaps scattered bytes for a packed copy, and returns them.
    pub fn pack(&mut self, align: usize) -> Option<Self> {
        (!self.is_contiguous()).then(|| Self::packed(&self.view(), align)).map(|copy| mem::replace(self, copy))
    }
}
