//! Runs a user's operator on bytes: aligned, with its operands in order, and with its panic caught.

use std::{
    any::Any,
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
};

use bytemuck::{cast_slice, cast_slice_mut, try_cast_slice, try_cast_slice_mut, zeroed_vec};

use super::Reduce;
use crate::{
    Element, Error, ErrorKind, Result,
    sync::{Contained, drop_panic},
};

/// Bytes copied at a time. A piece of each operand and of two scratches fit a level 1 cache of 32 KiB together.
const PIECE: usize = 4096;

/// The slices are equally long, and hold a whole number of elements, at least one.
pub trait Custom: Send + Sync {
    fn combine(&self, left: &mut [u8], right: &[u8]);
    fn combine_into_right(&self, left: &[u8], right: &mut [u8]);
    fn combine_to(&self, out: &mut [u8], left: &[u8], right: &[u8]);
}

pub fn erase<T: Element, O: Reduce<T>>(operator: O) -> Box<dyn Custom> {
    Box::new(Typed(Contained::new(operator), PhantomData::<T>))
}

struct Typed<O, T>(Contained<O>, PhantomData<T>);

impl<T: Element, O: Reduce<T>> Typed<O, T> {
    /// A whole number of elements, even if one is larger than `PIECE`.
    fn piece() -> usize {
        (PIECE / size_of::<T>()).max(1) * size_of::<T>()
    }

    fn combine_piece(&self, left: &mut [u8], right: &[u8], scratch: &mut [Scratch<T>; 2]) {
        let [for_left, for_right] = scratch;
        let right = for_right.view(right);
        if let Ok(left) = try_cast_slice_mut(left) {
            return self.0.combine(left, right);
        }
        let copy = for_left.copy(left);
        self.0.combine(copy, right);
        left.copy_from_slice(cast_slice(copy));
    }
}

impl<T: Element, O: Reduce<T>> Custom for Typed<O, T> {
    fn combine(&self, left: &mut [u8], right: &[u8]) {
        if let (Ok(left), Ok(right)) = (try_cast_slice_mut(left), try_cast_slice(right)) {
            return self.0.combine(left, right);
        }
        let mut scratch = Scratch::pair();
        for (left, right) in left.chunks_mut(Self::piece()).zip(right.chunks(Self::piece())) {
            self.combine_piece(left, right, &mut scratch);
        }
    }

    fn combine_into_right(&self, left: &[u8], right: &mut [u8]) {
        let [mut for_left, mut for_right] = Scratch::pair();
        for (left, right) in left.chunks(Self::piece()).zip(right.chunks_mut(Self::piece())) {
            let copy = for_left.copy(left);
            self.0.combine(copy, for_right.view(right));
            right.copy_from_slice(cast_slice(copy));
        }
    }

    fn combine_to(&self, out: &mut [u8], left: &[u8], right: &[u8]) {
        let (piece, mut scratch) = (Self::piece(), Scratch::pair());
        for ((out, left), right) in out.chunks_mut(piece).zip(left.chunks(piece)).zip(right.chunks(piece)) {
            out.copy_from_slice(left);
            self.combine_piece(out, right, &mut scratch);
        }
    }
}

/// Aligned room for a piece, allocated when first needed. An element may be too large for the stack.
struct Scratch<T>(Vec<T>);

impl<T: Element> Scratch<T> {
    fn pair() -> [Self; 2] {
        [Self(Vec::new()), Self(Vec::new())]
    }

    fn copy(&mut self, bytes: &[u8]) -> &mut [T] {
        let len = bytes.len() / size_of::<T>();
        if self.0.len() < len {
            self.0 = zeroed_vec(len);
        }
        let elements = &mut self.0[..len];
        cast_slice_mut(elements).copy_from_slice(bytes);
        elements
    }

    /// Copies only bytes that are misaligned.
    fn view<'a>(&'a mut self, bytes: &'a [u8]) -> &'a [T] {
        try_cast_slice(bytes).unwrap_or_else(|_| self.copy(bytes))
    }
}

/// The reduction fails after a panic, so nobody relies on what the operator left half done.
pub fn catch_panic(combine: impl FnOnce()) -> Result<()> {
    catch_unwind(AssertUnwindSafe(combine)).map_err(panicked)
}

#[cold]
fn panicked(panic: Box<dyn Any + Send>) -> Error {
    let text = panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    let message = format!("the reduction's operator panicked: {}", text.unwrap_or("(no message)"));
    drop_panic(panic);
    Error::new(ErrorKind::InvalidArgument, message)
}
