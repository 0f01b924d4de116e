//! What can be sent.

use std::{marker::PhantomData, sync::Arc};

use bytes::{Bytes, BytesMut};

use super::{Buffer, Data, Element, Region, Span, View};
use crate::Result;

/// What can be sent: vectors, slices, arrays, strings, numbers, [`Bytes`], [`Data`] and [`Buffer`], and any of these
/// under a [`Layout`](crate::Layout). Sealed.
///
/// An owned value is not copied; a borrowed one is, during the call. `&Data` and `&Bytes` are shared, not copied.
#[expect(private_bounds, reason = "it is sealed")]
pub trait Payload: SealedPayload {
    /// The type of its elements.
    type Item: Element;
}

pub(crate) trait SealedPayload: Sized {
    fn view(payload: &Self) -> Result<View<'_>>;

    /// The bytes in a form that can be kept, or the payload back if that would take a copy. `view` has succeeded.
    fn into_span(payload: Self) -> Result<Span, Self> {
        Err(payload)
    }
}

/// Elements behind a shared pointer, seen as bytes.
struct Shared<P>(P);

impl<P: SealedPayload> AsRef<[u8]> for Shared<P> {
    fn as_ref(&self) -> &[u8] {
        P::view(&self.0).ok().and_then(|view| view.as_bytes()).expect("a slice has no layout")
    }
}

/// Bytes that travel as elements of `T`. Unlike [`Data`], they may be scattered.
pub struct SpanOf<T>(Span, PhantomData<T>);

impl<T> From<Span> for SpanOf<T> {
    fn from(span: Span) -> Self {
        Self(span, PhantomData)
    }
}

impl<T: Element> Payload for SpanOf<T> {
    type Item = T;
}

impl<T> SealedPayload for SpanOf<T> {
    fn view(payload: &Self) -> Result<View<'_>> {
        Ok(payload.0.view())
    }

    fn into_span(payload: Self) -> Result<Span, Self> {
        Ok(payload.0)
    }
}

macro_rules! payloads {
    (|$this:ident| $elements:expr; $([$($generics:tt)*] $type:ty => $item:ty $(, |$owned:ident| $span:expr)?;)*) => { $(
        impl<$($generics)*> SealedPayload for $type {
            #[inline]
            fn view($this: &Self) -> Result<View<'_>> {
                let elements: &[$item] = $elements;
                Ok(bytemuck::cast_slice(elements).into())
            }

            $(fn into_span($owned: Self) -> Result<Span, Self> {
                Ok($span)
            })?
        }

        impl<$($generics)*> Payload for $type {
            type Item = $item;
        }
    )* };
}

payloads! {
    |payload| payload[..].as_ref();
    [T: Element] Vec<T> => T, |vec| Region::from_vec(vec).into();
    [T: Element] Box<[T]> => T, |boxed| Region::from_vec(boxed.into_vec()).into();
    [T: Element] Arc<[T]> => T, |shared| Span::from_owner(Shared(shared));
    [T: Element] Arc<Vec<T>> => T, |shared| Span::from_owner(Shared(shared));
    [T: Element] Data<T> => T, |data| data.into_span();
    [T: Element] &Data<T> => T, |data| data.clone().into_span();
    [T: Element] Buffer<T> => T, |buffer| buffer.into_region().into();
    [] Bytes => u8, |bytes| Data::from(bytes).into_span();
    [] &Bytes => u8, |bytes| Data::from(bytes.clone()).into_span();
    [] BytesMut => u8, |bytes| Region::from_bytes(bytes).into();
    [] String => u8, |text| Region::from_vec(text.into_bytes()).into();
    [T: Element, const N: usize] [T; N] => T;
    [T: Element, const N: usize] &[T; N] => T;
    [T: Element] &[T] => T;
    [T: Element] &mut [T] => T;
    [T: Element] &Vec<T> => T;
    [T: Element] &mut Vec<T> => T;
    [T: Element] &Buffer<T> => T;
    [] &str => u8;
    [] &String => u8;
}

macro_rules! scalars {
    ($($type:ty)*) => { payloads!(|number| std::slice::from_ref(number); $([] $type => $type;)*); };
}

scalars!(u8 u16 u32 u64 usize i8 i16 i32 i64 f32 f64);
#[cfg(feature = "half")]
scalars!(half::f16 half::bf16);
