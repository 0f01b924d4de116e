//! What can be filled in place.

use bytes::BytesMut;

use super::{Buffer, Element, Region};
use crate::{Error, Result};

/// What can be filled in place: vectors, boxed slices, arrays, numbers, [`BytesMut`] and [`Buffer`], and any of
/// these under a [`Layout`](crate::Layout). Sealed.
///
/// Its length is the room that it offers, and never changes. The operation owns it, and hands it back; after a failure,
/// see [`Error::take_buffer`].
#[expect(private_bounds, reason = "it is sealed")]
pub trait Target: SealedTarget + Send + 'static {
    /// The type of its elements.
    type Item: Element;
}

impl Error {
    /// The failed operation's [`Target`], once, unless a peer may still write to it.
    ///
    /// Elements that the operation was to write are unspecified; the rest are as they were.
    /// Asking for the wrong type gives `None` and leaves the buffer in the error.
    pub fn take_buffer<B: Target>(&self) -> Option<B> {
        self.take_returned()
    }
}

pub(crate) trait SealedTarget {
    /// Even with an error, the region holds the target.
    fn into_region(target: Self) -> (Region, Result<()>);
    /// Undoes `into_region`.
    fn from_region(region: Region) -> Self;

    /// Its bytes, for an operation that ends within its call. `None` if they may be scattered.
    fn bytes(_target: &mut Self) -> Option<&mut [u8]> {
        None
    }
}

macro_rules! targets {
    ($([$($generics:tt)*] $type:ty => $item:ty, $elements:expr, $into:expr, $from:expr;)*) => { $(
        impl<$($generics)*> SealedTarget for $type {
            #[inline]
            fn bytes(target: &mut Self) -> Option<&mut [u8]> {
                bytemuck::try_cast_slice_mut::<$item, u8>($elements(target)).ok()
            }

            #[inline]
            fn into_region(target: Self) -> (Region, Result<()>) {
                ($into(target), Ok(()))
            }

            #[inline]
            fn from_region(region: Region) -> Self {
                $from(region)
            }
        }

        impl<$($generics)*> Target for $type {
            type Item = $item;
        }
    )* };
}

// A value that lives inline moves with its operation, so it is filled on the heap.
fn box_inline<V: Element>(value: V) -> Region {
    Region::from_vec(vec![value])
}

fn unbox_inline<V: Element>(region: Region) -> V {
    bytemuck::pod_read_unaligned(&region)
}

targets! {
    [T: Element] Vec<T> => T, AsMut::as_mut, Region::from_vec, Region::into_vec;
    [T: Element] Box<[T]> => T, AsMut::as_mut,
        |boxed: Self| Region::from_vec(boxed.into_vec()), |region: Region| region.into_vec().into();
    [T: Element] Buffer<T> => T, AsMut::as_mut, Buffer::into_region, Buffer::new;
    [T: Element, const N: usize] [T; N] => T, AsMut::as_mut, box_inline, unbox_inline;
    [] BytesMut => u8, AsMut::as_mut, Region::from_bytes, Region::into_bytes;
}

macro_rules! scalars {
    ($($type:ty)*) => { targets!($([] $type => $type, std::slice::from_mut, box_inline, unbox_inline;)*); };
}

scalars!(u8 u16 u32 u64 usize i8 i16 i32 i64 f32 f64);
#[cfg(feature = "half")]
scalars!(half::f16 half::bf16);
