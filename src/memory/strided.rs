//! A buffer with a layout, as a payload and as a target.

use super::{Layout, Payload, Region, Span, Target, View, payload, target};
use crate::Result;

/// The elements of a buffer that a [`Layout`] chooses. From [`Layout::over`].
///
/// It is a [`Payload`] or a [`Target`] if its buffer is. Elements outside the layout are neither read nor written.
#[derive(Clone, Debug)]
pub struct Strided<B> {
    pub(super) layout: Layout,
    pub(super) buffer: B,
}

impl<B> Strided<B> {
    /// The whole buffer.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl<P: Payload> Payload for Strided<P> {
    type Item = P::Item;
}

impl<P: Payload> payload::sealed::Payload for Strided<P> {
    fn view(payload: &Self) -> Result<View<'_>> {
        P::view(&payload.buffer)?.select(&payload.layout, size_of::<P::Item>())
    }

    fn into_span(Self { layout, buffer }: Self) -> Result<Span, Self> {
        match P::into_span(buffer) {
            Ok(span) => Ok(span.select(&layout, size_of::<P::Item>()).expect("it has been viewed")),
            Err(buffer) => Err(Self { layout, buffer }),
        }
    }
}

impl<B: Target> Target for Strided<B> {
    type Item = B::Item;
}

impl<B: Target> target::sealed::Target for Strided<B> {
    fn into_region(Self { layout, buffer }: Self) -> (Region, Result<()>) {
        let (whole, inner) = B::into_region(buffer);
        let (region, outer) = whole.select(layout, size_of::<B::Item>());
        (region, inner.and(outer))
    }

    fn from_region(region: Region) -> Self {
        let (whole, layout) = region.unselect().expect("an operation hands back the region that it was given");
        Self { layout, buffer: B::from_region(whole) }
    }
}
