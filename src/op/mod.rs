//! Operators for reductions.
//!
//! | Operators | Elements |
//! |---|---|
//! | [`Sum`], [`Product`], [`Min`], [`Max`] | `u8` to `u64`, `usize`, `i8` to `i64`, `f32`, `f64` |
//! | [`BitAnd`], [`BitOr`], [`BitXor`] | the same integers |
//! | [`from_fn`], or your own [`Reduce`] | any |
//!
//! The feature `half` adds `half::f16` and `half::bf16` to the first row. A collective computes their sums and products
//! in `f32`, and rounds once at the end: to the nearest value, ties to even. A window's `accumulate` rounds each time.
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
mod dispatch;
#[cfg(feature = "half")]
mod half_fold;
#[cfg(feature = "half")]
mod half_precision;
mod operator;
mod reduce;
#[cfg(test)]
mod tests;
mod widening;

pub use self::builtin::{BitAnd, BitOr, BitXor, Builtin, Max, Min, Product, Sum};
pub use self::reduce::{FromFn, Reduce, from_fn};
pub(crate) use self::{builtin::combiner, dispatch::Out, operator::Operator, widening::Widening};
