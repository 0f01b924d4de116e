//! Borrowed bytes, which may be scattered.

use std::{borrow::Cow, fmt, marker::PhantomData, ops::Range, ptr::NonNull};

use super::{Layout, place::Place};
use crate::Result;

/// Acts as a `&[u8]`: its bytes stay allocated for `'a`, and nobody writes them unless they are a window's.
#[derive(Clone)]
pub struct View<'a> {
    place: Place,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> From<&'a [u8]> for View<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { place: Place::new(bytes.into()), borrow: PhantomData }
    }
}

impl<'a> View<'a> {
    /// # Safety
    /// The place is as this type promises.
    #[inline]
    pub(super) unsafe fn new(place: Place) -> Self {
        Self { place, borrow: PhantomData }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.place.len()
    }

    #[inline]
    pub(super) fn place(&self) -> &Place {
        &self.place
    }

    /// `None` if they are scattered.
    #[inline]
    pub fn as_bytes(&self) -> Option<&'a [u8]> {
        // SAFETY: contiguous bytes are no window's.
        self.place.is_contiguous().then(|| unsafe { self.place.bytes().as_ref() })
    }

    /// The bytes in one piece, copied if they are scattered.
    #[inline]
    pub fn packed(&self) -> Cow<'a, [u8]> {
        self.as_bytes().map_or_else(|| self.to_vec().into(), Cow::Borrowed)
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.pack_into(&mut bytes);
        bytes
    }

    /// Panics unless `packed` is as long.
    #[inline]
    pub fn pack_into(&self, packed: &mut [u8]) {
        // SAFETY: as this type promises.
        unsafe { self.place.pack_into(packed) };
    }

    /// As [`Self::pack_into`], but past the caches.
    pub fn stream_into(&self, packed: &mut [u8]) {
        // SAFETY: as this type promises, and `packed` is borrowed for writing.
        unsafe { Place::new(packed.into()).stream_from(&self.place) };
    }

    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { place: self.place.slice(range), borrow: PhantomData }
    }

    pub(super) fn select(&self, layout: &Layout, size: usize) -> Result<Self> {
        Ok(Self { place: self.place.select(layout, size)?, borrow: PhantomData })
    }

    /// Up to `most` runs, from byte `from` on.
    pub fn runs(&self, from: usize, most: usize) -> Vec<NonNull<[u8]>> {
        self.place.runs(from, most)
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "View({} bytes)", self.len())
    }
}
