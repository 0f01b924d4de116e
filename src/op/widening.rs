//! Sums and products of 16-bit floats, which are carried in `f32` and rounded once.
//!
//! Rounded after each operand, a `bf16` sum of 256 and fifteen ones is 256. Here *narrow* bytes are the program's
//! elements, and *wide* ones are a partial result: as many `f32`. Both may lie at any alignment.

use super::{
    Operator, Product, Sum,
    dispatch::{Fold, FoldKernel, Level, Out},
};
use crate::wire::OperatorName;

/// How an operator keeps a wide partial result.
#[derive(Clone, Copy)]
pub struct Widening {
    name: OperatorName,
    kernel: FoldKernel,
}

impl Widening {
    /// Wide bytes for each narrow one.
    pub const FACTOR: usize = 2;

    /// `None` unless `operator` needs one among that many `ranks`. Between two, it rounds only once anyway.
    #[inline]
    pub fn of(operator: &Operator, ranks: usize) -> Option<Self> {
        operator.fold_kernel().filter(|_| ranks > 2).map(|kernel| Self { name: operator.name(), kernel })
    }

    /// How many bytes of a partial result stand for each of an operand.
    pub fn factor(widening: Option<Self>) -> usize {
        widening.map_or(1, |_| Self::FACTOR)
    }

    /// The same operator on partial results.
    pub fn wide_operator(self) -> Operator {
        if self.name == OperatorName::Sum { Operator::new::<f32, _>(Sum) } else { Operator::new::<f32, _>(Product) }
    }

    /// All hold equally many elements.
    pub fn fold(self, partial: Option<&[u8]>, operands: &[&[u8]], out: Out) {
        (self.kernel)(Level::best(), Fold { partial, operands, out });
    }

    pub fn widened(self, narrow: &[u8]) -> Vec<u8> {
        let mut wide = vec![0; Self::FACTOR * narrow.len()];
        self.fold(None, &[narrow], Out::Wide(&mut wide));
        wide
    }

    pub fn round(self, wide: &[u8], narrow: &mut [u8]) {
        self.fold(Some(wide), &[], Out::Narrow(narrow));
    }
}
