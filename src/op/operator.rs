//! An operator as the collectives use it: on bytes, whatever its type.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
};

use bytemuck::{cast_slice, cast_slice_mut, try_cast_slice, try_cast_slice_mut, zeroed_vec};

use super::{
    Reduce,
    dispatch::{FoldKernel, Level, Operands},
    reduce::Erased,
};
use crate::{
    Element, Error, ErrorKind, Result,
    sync::{Contained, drop_panic},
    wire::OperatorName,
};

/// Bytes copied at a time. A piece of each operand and of two scratches fit a level 1 cache of 32 KiB together.
const PIECE: usize = 4096;

/// In which order an operator that need not commute takes its operands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    AsGiven,
    /// `out = right ∘ out`
    Swapped,
}

/// The slices of one call must be equally long and hold whole elements, at any alignment.
///
/// A call fails if they are not, or if a custom operator panics, which leaves the output unspecified.
pub struct Operator {
    kind: Kind,
    element_size: usize,
    element_align: usize,
}

enum Kind {
    Builtin(Erased),
    /// Its operands hold at least one element.
    Custom(Box<dyn Fn(Operands, Order) + Send + Sync>),
}

impl Operator {
    /// Allocates only for a custom operator that holds data.
    pub fn new<T: Element, O: Reduce<T>>(op: O) -> Self {
        let kind = op.as_builtin().map(Kind::Builtin).unwrap_or_else(|| {
            let op = Contained::new(op);
            Kind::Custom(Box::new(move |operands, order| run_custom(&*op, operands, order)))
        });
        Self { kind, element_size: size_of::<T>(), element_align: align_of::<T>() }
    }

    pub fn name(&self) -> OperatorName {
        match &self.kind {
            Kind::Builtin(builtin) => builtin.name,
            Kind::Custom(_) => OperatorName::Custom,
        }
    }

    /// A built-in operator is quick, and gives the same bits with its operands swapped.
    pub fn is_builtin(&self) -> bool {
        matches!(self.kind, Kind::Builtin(_))
    }

    #[inline]
    pub(super) fn fold_kernel(&self) -> Option<FoldKernel> {
        if let Kind::Builtin(builtin) = &self.kind { builtin.fold } else { None }
    }

    pub fn element_size(&self) -> usize {
        self.element_size
    }

    pub fn element_align(&self) -> usize {
        self.element_align
    }

    /// `left = left ∘ right`
    pub fn combine(&self, left: &mut [u8], right: &[u8]) -> Result<()> {
        self.apply(Operands { out: left, left: None, right }, Order::AsGiven)
    }

    /// `right = left ∘ right`
    pub fn combine_into_right(&self, left: &[u8], right: &mut [u8]) -> Result<()> {
        self.apply(Operands { out: right, left: None, right: left }, Order::Swapped)
    }

    /// `out = left ∘ right`
    pub fn combine_to(&self, out: &mut [u8], left: &[u8], right: &[u8]) -> Result<()> {
        self.apply(Operands { out, left: Some(left), right }, Order::AsGiven)
    }

    /// A built-in operator commutes, so only a custom one is told the `order`.
    #[inline]
    fn apply(&self, operands: Operands, order: Order) -> Result<()> {
        let len = operands.out.len();
        let equal = operands.right.len() == len && operands.left.is_none_or(|left| left.len() == len);
        // The size of a built-in's element is a power of two, and a division would cost more than a short kernel.
        let size = self.element_size;
        let whole = if size.is_power_of_two() { len & (size - 1) == 0 } else { len.is_multiple_of(size) };
        if !(equal && whole) {
            let message = format!("the operands of a reduction are not equally many elements of {size} bytes");
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        match &self.kind {
            _ if len == 0 => {}
            Kind::Builtin(builtin) => (builtin.run)(Level::best(), operands),
            // The reduction fails after a panic, so nobody relies on what the operator left half done.
            Kind::Custom(custom) => catch_unwind(AssertUnwindSafe(|| custom(operands, order))).map_err(panicked)?,
        }
        Ok(())
    }
}

/// Runs a user's operator on bytes: aligned, and with its operands in order.
fn run_custom<T: Element>(operator: &impl Reduce<T>, mut operands: Operands, order: Order) {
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

#[cold]
fn panicked(panic: Box<dyn Any + Send>) -> Error {
    let text = panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    let message = format!("the reduction's operator panicked: {}", text.unwrap_or("(no message)"));
    drop_panic(panic);
    Error::new(ErrorKind::InvalidArgument, message)
}
