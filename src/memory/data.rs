//! The immutable elements that receives and collectives return.

use std::{
    any::type_name,
    borrow::Borrow,
    marker::PhantomData,
    ops::{Bound, RangeBounds},
};

use bytes::Bytes;

use super::{
    Buffer, CACHE_LINE, Element, Region, Span,
    element::{acts_as_slice, elements},
};
use crate::{Error, ErrorKind, Result, sync::Contained};

/// Immutable elements, cheap to clone and slice. What receives and collectives return.
///
/// Data from a rank on the same host may be that rank's own memory, read in place. It stays valid for as long as it is
/// held, even if the sender leaves or dies.
#[derive(Clone)]
pub struct Data<T: Element = u8> {
    /// Aligned for `T`, and a whole number of them.
    span: Span,
    element: PhantomData<T>,
}

impl<T: Element> Data<T> {
    fn aligned(span: Span) -> Self {
        Self { span, element: PhantomData }
    }

    /// Fails unless `span` is a whole number of elements. Copies if it is misaligned or scattered.
    pub(crate) fn from_span(span: Span) -> Result<Self> {
        if !span.len().is_multiple_of(size_of::<T>()) {
            let (len, name, size) = (span.len(), type_name::<T>(), size_of::<T>());
            let message = format!("{len} bytes are not a whole number of {name}, which takes {size} bytes");
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        let fits = span.is_contiguous() && (span.is_empty() || span.address().is_multiple_of(align_of::<T>()));
        Ok(Self::aligned(if fits { span } else { Region::packed(&span.view(), align_of::<T>()).into() }))
    }

    pub(crate) fn into_span(self) -> Span {
        self.span
    }

    /// The elements of `range`, uncopied.
    ///
    /// # Panics
    /// If the range is out of bounds, as indexing does.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let len = self[(range.start_bound().cloned(), range.end_bound().cloned())].len();
        let first = match range.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(&before) => before + 1,
            Bound::Unbounded => 0,
        };
        Self::aligned(self.span.slice(first * size_of::<T>()..(first + len) * size_of::<T>()))
    }

    /// Reinterprets the bytes, whatever type was sent. Copies if they are misaligned for `U`.
    ///
    /// # Errors
    /// [`Mismatch`](ErrorKind::Mismatch) unless the bytes are a whole number of `U`.
    pub fn cast<U: Element>(self) -> Result<Data<U>> {
        Data::from_span(self.span)
    }

    /// The same memory as [`Bytes`], uncopied.
    pub fn into_bytes(self) -> Bytes {
        Bytes::from_owner(self.span)
    }

    /// Makes the elements writable. Copies only if another handle or rank still sees the memory, or if it belongs to
    /// a shared container such as [`Bytes`].
    pub fn into_buffer(self) -> Buffer<T> {
        Buffer::new(self.span.thaw().unwrap_or_else(|shared| Region::copy_of(&shared, align_of::<T>().max(CACHE_LINE))))
    }
}

impl<T: Element> Buffer<T> {
    /// Makes the elements immutable, so that they can be cloned and sent many times. Copies nothing.
    pub fn freeze(self) -> Data<T> {
        self.into()
    }
}

acts_as_slice!(Data, span);

impl<T: Element> From<Vec<T>> for Data<T> {
    fn from(elements: Vec<T>) -> Self {
        Self::aligned(Region::from_vec(elements).into())
    }
}

impl From<Bytes> for Data {
    fn from(bytes: Bytes) -> Self {
        Self::aligned(Span::from_owner(Contained::new(bytes)))
    }
}

impl From<String> for Data {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl<T: Element> From<Buffer<T>> for Data<T> {
    fn from(buffer: Buffer<T>) -> Self {
        Self::aligned(buffer.into_region().into())
    }
}

impl<T: Element> From<&[T]> for Data<T> {
    fn from(elements: &[T]) -> Self {
        elements.to_vec().into()
    }
}

/// Copies unless the data began as a `Vec` and nothing else sees it.
impl<T: Element> From<Data<T>> for Vec<T> {
    fn from(data: Data<T>) -> Self {
        data.span.thaw().map_or_else(|shared| elements(&shared).to_vec(), Region::into_vec)
    }
}

impl<T: Element> FromIterator<T> for Data<T> {
    fn from_iter<I: IntoIterator<Item = T>>(elements: I) -> Self {
        Vec::from_iter(elements).into()
    }
}

impl<T: Element> Default for Data<T> {
    fn default() -> Self {
        Self::aligned(Span::default())
    }
}

impl<T: Element> Borrow<[T]> for Data<T> {
    fn borrow(&self) -> &[T] {
        self
    }
}

impl<T: Element + PartialEq, R: AsRef<[T]> + ?Sized> PartialEq<R> for Data<T> {
    fn eq(&self, other: &R) -> bool {
        **self == *other.as_ref()
    }
}

impl<T: Element + Eq> Eq for Data<T> {}

impl<'a, T: Element> IntoIterator for &'a Data<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
