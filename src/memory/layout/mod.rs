//! Which elements of a buffer take part, and in what order.

mod overlap;
mod shape;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

pub(super) use self::shape::{Runs, Shape, Visit};
use crate::{Error, ErrorKind, Result};

/// A walk recurses once for each level.
const DEEPEST: u32 = 64;

/// Which elements of a buffer take part, and in what order. All figures are in elements. Cheap to clone.
///
/// [`over`](Self::over) makes a [`Payload`](crate::Payload) or a [`Target`](crate::Target) of it. Only the chosen
/// elements travel, in the layout's order, so the two ends may use different layouts, or none.
///
/// ```
/// use allhands::Layout;
///
/// // The middle column of a 3 × 3 matrix.
/// let column = Layout::vector(1, 3, 1, 3)?;
/// let mut matrix = [0; 9];
/// column.unpack(&[7, 8, 9], &mut matrix)?;
/// assert_eq!(matrix, [0, 7, 0, 0, 8, 0, 0, 9, 0]);
/// # Ok::<(), allhands::Error>(())
/// ```
///
/// A regular layout takes constant memory, however many blocks it has, and adjacent blocks merge.
///
/// # Errors
/// Making one is [`InvalidArgument`](ErrorKind::InvalidArgument) if a figure overflows 64 bits, or if it nests over 64
/// deep. Using one is [`OutOfBounds`](ErrorKind::OutOfBounds) if it overruns its buffer, and `InvalidArgument` if it is
/// a target's and chooses an element twice.
#[derive(Clone)]
pub struct Layout(Arc<Root>);

struct Root {
    shape: Shape,
    overlaps: OnceLock<bool>,
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

impl Layout {
    fn new(shape: Option<Shape>, call: fmt::Arguments) -> Result<Self> {
        let shape = shape.ok_or_else(|| invalid(format!("the layout {call} overflows 64 bits")))?;
        if shape.depth > DEEPEST {
            return Err(invalid(format!(
                "the layout {call} nests over {DEEPEST} deep; list its blocks with `indexed`"
            )));
        }
        Ok(Self(Arc::new(Root { shape, overlaps: OnceLock::new() })))
    }

    /// One block.
    pub fn contiguous(offset: usize, len: usize) -> Result<Self> {
        Self::new(Shape::block(offset, len), format_args!("contiguous({offset}, {len})"))
    }

    /// Equally long blocks, each beginning `stride` after the one before.
    pub fn vector(offset: usize, blocks: usize, block_len: usize, stride: usize) -> Result<Self> {
        let shape = Shape::block(offset, block_len).and_then(|block| block.repeat(blocks, stride));
        Self::new(shape, format_args!("vector({offset}, {blocks}, {block_len}, {stride})"))
    }

    /// `(offset, len)` blocks, in any order.
    pub fn indexed(blocks: impl IntoIterator<Item = (usize, usize)>) -> Result<Self> {
        let blocks = blocks.into_iter().map(|(offset, len)| Shape::block(offset, len));
        Self::new(Shape::sequence(blocks), format_args!("indexed(..)"))
    }

    /// A box within a row-major array of that `shape`: `extent` elements from `start` in each dimension.
    ///
    /// # Errors
    /// [`OutOfBounds`](ErrorKind::OutOfBounds) if the box sticks out of the array.
    pub fn subarray(shape: &[usize], start: &[usize], extent: &[usize]) -> Result<Self> {
        let call = format_args!("subarray({shape:?}, {start:?}, {extent:?})");
        if shape.is_empty() || start.len() != shape.len() || extent.len() != shape.len() {
            return Err(invalid(format!("the layout {call} needs three figures for each of one or more dimensions")));
        }
        let sticks_out = |&axis: &usize| start[axis].checked_add(extent[axis]).is_none_or(|end| end > shape[axis]);
        if let Some(axis) = (0..shape.len()).find(sticks_out) {
            let message = format!("the layout {call} sticks out of its array in dimension {axis}");
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        let make = || {
            let offset = (0..shape.len())
                .try_fold(0usize, |sum, axis| sum.checked_mul(shape[axis])?.checked_add(start[axis]))?;
            let widen = |(part, stride): (Shape, usize), axis: usize| {
                Some((part.repeat(extent[axis], stride)?, stride.checked_mul(shape[axis])?))
            };
            Some((0..shape.len()).rev().try_fold((Shape::block(offset, 1)?, 1), widen)?.0)
        };
        Self::new(make(), call)
    }

    /// One layout after another. Their offsets all count from the start of the buffer.
    pub fn concat(parts: impl IntoIterator<Item = Layout>) -> Result<Self> {
        let parts = parts.into_iter().map(|part| Some(part.shape().clone()));
        Self::new(Shape::sequence(parts), format_args!("concat(..)"))
    }

    /// This layout several times, each moved `stride` further on.
    pub fn repeat(&self, times: usize, stride: usize) -> Result<Self> {
        Self::new(self.shape().repeat(times, stride), format_args!("repeat({times}, {stride})"))
    }

    /// How many elements it chooses.
    pub fn len(&self) -> usize {
        self.shape().len
    }

    /// Whether it chooses none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// The length of its stream in bytes, if it suits a buffer of `bytes` with elements of `size`.
    pub(super) fn check(&self, size: usize, bytes: usize) -> Result<usize> {
        let Shape { len, ref extent, .. } = *self.shape();
        if extent.end.checked_mul(size).is_none_or(|end| end > bytes) {
            let (last, room) = (extent.end - 1, bytes / size);
            let message = format!("the layout reaches element {last}, and its buffer has only {room}");
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        let stream = len.checked_mul(size).filter(|&stream| isize::try_from(stream).is_ok());
        stream.ok_or_else(|| invalid(format!("a layout of {len} elements of {size} bytes is over 2^63 bytes")))
    }

    pub(super) fn check_target(&self, size: usize, bytes: usize) -> Result<()> {
        if self.check(size, bytes)? > 0 && *self.0.overlaps.get_or_init(|| overlap::overlaps(self.shape())) {
            return Err(invalid("the layout of a target chooses an element twice; only a payload's may"));
        }
        Ok(())
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Shape { len, extent, blocks, .. } = self.shape();
        f.debug_struct("Layout").field("len", len).field("blocks", blocks).field("extent", extent).finish()
    }
}
