//! Runs a user's operator on bytes: aligned, with its operands in order, and with its panic caught.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
};

use bytemuck::{cast_slice, cast_slice_mut, try_cast_slice, try_cast_slice_mut, zeroed_vec};

use super::{Reduce, operands::Operands};
use crate::{
    Element, Error, ErrorKind, Result,
    sync::{Contained, drop_panic},
};

/// Bytes copied at a time. A piece of each operand and of two scratches fit a level 1 cache of 32 KiB together.
const PIECE: usize = 4096;

/// In which order an operator that need not commute takes its operands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    AsGiven,
    /// `out = right ∘ out`
    Swapped,
}

/// The operands hold at least one element.
pub type Custom = Box<dyn Fn(Operands, Order) + Send + Sync>;

pub fn erase<T: Element, O: Reduce<T>>(operator: O) -> Custom {
    let operator = Contained::new(operator);
    Box::new(move |operands, order| run(&*operator, operands, order))
}

fn run<T: Element>(operator: &impl Reduce<T>, mut operands: Operands, order: Order) {
    if (operands.left, order) == (None, Order::AsGiven)
        && let (Ok(out), Ok(right)) = (try_cast_slice_mut(operands.out), try_cast_slice(operands.right))
    {
        return operator.combine(out, right);
    }
    let (mut for_left, mut for_right) = (Scratch(Vec::new()), Scratch(Vec::new()));
    while !operands.out.is_empty() {
        // A whole number of elements, even if one is larger than `PIECE`.
        let len = operands.out.len().min((PIECE / size_of::<T>()).max(1) * size_of::<T>());
        let (Operands { out, left, right }, rest) = operands.split_at(len);
        operands = rest;
        left.inspect(|left| out.copy_from_slice(left));
        if let (Order::AsGiven, Ok(out)) = (order, try_cast_slice_mut(out)) {
            operator.combine(out, for_right.view(right));
        } else {
            let (left, right) = if order == Order::Swapped { (right, &*out) } else { (&*out, right) };
            let result = for_left.copy(left);
            operator.combine(result, for_right.view(right));
            out.copy_from_slice(cast_slice(result));
        }
    }
}

/// Aligned room for a piece, allocated when first needed. An element may be too large for the stack.
struct Scratch<T>(Vec<T>);

impl<T: Element> Scratch<T> {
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
