//! What an operator is, and making one of a function.

use std::fmt;

use super::dispatch::{FoldKernel, Level, Operands};
use crate::wire::OperatorName;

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
    fn as_builtin(&self) -> Option<Erased> {
        None
    }
}

/// A built-in operator on one element type, with both types forgotten.
#[derive(Clone, Copy, Debug)]
pub struct Erased {
    pub(super) name: OperatorName,
    pub(super) run: fn(Level, Operands),
    pub(super) fold: Option<FoldKernel>,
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
