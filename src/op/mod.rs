//! Operators for reductions.
//!
//! | Operators | Elements |
//! |---|---|
//! | [`Sum`], [`Product`], [`Min`], [`Max`] | `u8` to `u64`, `usize`, `i8` to `i64`, `f32`, `f64` |
//! | [`BitAnd`], [`BitOr`], [`BitXor`] | the same integers |
//! | [`from_fn`], or your own [`Reduce`] | any |
//!
//! The feature `half` adds `half::f16` and `half::bf16` to the first row. Each of their sums and products is computed
//! in `f32` and rounded to the nearest value, ties to even.
//!
//! The built-in operators use the widest vectors that the processor has (AVX-512, AVX2, SSE2 or NEON), with no build
//! flags. Their results have the same bits on each of these, and with the operands swapped. To that end every NaN
//! that they give is the positive quiet NaN without a payload.
//!
//! ```
//! use allhands::op::{self, Reduce};
//!
//! let mut totals = [1u8, 2, 250];
//! op::Sum.combine(&mut totals, &[10, 20, 10]);
//! assert_eq!(totals, [11, 22, 4]);
//!
//! // Pairs of a score and its owner. In a tie the left one, from the lower rank, wins.
//! let best = op::from_fn(|left: [u32; 2], right: [u32; 2]| if right[0] > left[0] { right } else { left });
//! let mut leaders = [[7, 0], [3, 0]];
//! best.combine(&mut leaders, &[[7, 1], [5, 1]]);
//! assert_eq!(leaders, [[7, 0], [5, 1]]);
//! ```

mod builtin;
mod by_name;
mod custom;
mod dispatch;
#[cfg(feature = "half")]
mod half_precision;
mod kernel;
mod operator;
#[cfg(test)]
mod tests;

use std::fmt;

pub use self::builtin::{BitAnd, BitOr, BitXor, Builtin, Max, Min, Product, Sum};
pub(crate) use self::{by_name::combiner, operator::Operator};

/// An associative operator on elements of type `T`. It need not commute.
///
/// A reduction calls it on pieces of any length, so it must treat each element on its own. If it panics there, the
/// reduction fails with [`InvalidArgument`](crate::ErrorKind::InvalidArgument).
pub trait Reduce<T>: Send + Sync + 'static {
    /// Replaces each element of `left` with its combination with the same element of `right`.
    ///
    /// In a reduction, `left` comes from lower ranks than `right`, and their lengths are equal. Given unequal lengths,
    /// the operators of this module combine the common prefix.
    fn combine(&self, left: &mut [T], right: &[T]);

    // No other crate can name the result's type, so none can override this.
    #[doc(hidden)]
    #[inline]
    fn as_builtin(&self) -> Option<builtin::Erased> {
        None
    }
}

/// The operator that [`from_fn`] makes.
#[derive(Clone, Copy)]
pub struct FromFn<F>(F);

/// Makes an operator of an associative function of two elements. The first comes from lower ranks than the second.
pub fn from_fn<T: Copy, F: Fn(T, T) -> T + Send + Sync + 'static>(f: F) -> FromFn<F> {
    FromFn(f)
}

impl<T: Copy, F: Fn(T, T) -> T + Send + Sync + 'static> Reduce<T> for FromFn<F> {
    #[inline]
    fn combine(&self, left: &mut [T], right: &[T]) {
        for (left, right) in left.iter_mut().zip(right) {
            *left = self.0(*left, *right);
        }
    }
}

// Deriving this would leave out closures.
impl<F> fmt::Debug for FromFn<F> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("FromFn").finish_non_exhaustive()
    }
}
