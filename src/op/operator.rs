//! An operator as the collectives use it: on bytes, whatever its type.

use super::{
    Reduce,
    custom::{self, Custom, Order, catch_panic},
    dispatch::Level,
    operands::Operands,
    reduce::Erased,
};
use crate::{Element, Error, ErrorKind, Result, wire::OperatorName};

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
    Custom(Custom),
}

impl Operator {
    /// Allocates only for a custom operator that holds data.
    pub fn new<T: Element, O: Reduce<T>>(op: O) -> Self {
        let kind = op.as_builtin().map_or_else(|| Kind::Custom(custom::erase(op)), Kind::Builtin);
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
            Kind::Custom(custom) => catch_panic(|| custom(operands, order))?,
        }
        Ok(())
    }
}
