//! Mutable elements that can be sent without a copy.

use std::{marker::PhantomData, ops::DerefMut};

use super::{
    Element, Region,
    element::{acts_as_slice, elements},
};
use crate::{Error, ErrorKind, Result};

/// Mutable elements in memory that ranks on this host can map. From
/// [`Communicator::alloc`](crate::Communicator::alloc).
///
/// Sending one to a rank on the same host copies nothing if that rank receives it as [`Data`](crate::Data).
pub struct Buffer<T: Element = u8> {
    /// Aligned for `T`, and a whole number of them.
    region: Region,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    pub(crate) fn new(region: Region) -> Self {
        Self { region, element: PhantomData }
    }

    pub(crate) fn into_region(self) -> Region {
        self.region
    }

    /// Keeps the first `len` elements. Does nothing if there are no more than that.
    pub fn truncate(&mut self, len: usize) {
        self.region.truncate(len.saturating_mul(size_of::<T>()));
    }

    /// Keeps the elements before `at` and returns the rest: disjoint pieces of one allocation, for operations side by
    /// side. Copies nothing.
    ///
    /// # Errors
    /// [`OutOfBounds`](ErrorKind::OutOfBounds) if `at` is past the end.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        if at > self.len() {
            let message = format!("cannot split a buffer of {} elements at {at}", self.len());
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        Ok(Self::new(self.region.split_off(at * size_of::<T>())))
    }

    /// Appends `tail`. Copies nothing if it was split off this buffer's end.
    pub fn unsplit(&mut self, tail: Self) {
        if self.is_empty() {
            *self = tail;
        } else if let Err(tail) = self.region.unsplit(tail.region)
            && !tail.is_empty()
        {
            self.region = Region::from_vec([&**self, elements(&tail)].concat());
        }
    }
}

acts_as_slice!(Buffer, region);

impl<T: Element> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        if self.region.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(&mut self.region) }
    }
}

impl<T: Element> AsMut<[T]> for Buffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}
