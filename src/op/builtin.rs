//! The built-in operators, and their arithmetic on the primitive types.

use bytemuck::Pod;

use super::{
    Reduce,
    dispatch::{self, Kernel, Level, Operands},
};
use crate::{
    memory::{Combiner, ElementType},
    wire::OperatorName,
};

/// One of this module's named operators, which every rank can apply given only its name. Sealed.
pub trait Builtin<T>: Reduce<T> + Sealed<T> {}

pub trait Sealed<T> {}

macro_rules! operators {
    ($($(#[$doc:meta])* $name:ident,)*) => { $($(#[$doc])* #[derive(Clone, Copy, Debug)] pub struct $name;)* };
}

operators! {
    /// Adds. Integers wrap.
    Sum,
    /// Multiplies. Integers wrap.
    Product,
    /// The smaller operand, or NaN if either is NaN. `-0.0` is smaller than `0.0`.
    Min,
    /// The larger operand, or NaN if either is NaN. `0.0` is larger than `-0.0`.
    Max,
    /// The bits set in both operands.
    BitAnd,
    /// The bits set in either operand.
    BitOr,
    /// The bits set in exactly one operand.
    BitXor,
}

/// Implements each operator for `$type`, given its kernel. All is inline, so a program compiles only those it uses.
macro_rules! builtins {
    ($type:ty: $($operator:ident $(folding $fold:path)? => |$operands:ident $(, $level:ident)?| $kernel:expr;)*) => { $(
        impl $crate::op::dispatch::Kernel<$type> for $operator {
            #[inline(always)]
            fn run(_level: $crate::op::dispatch::Level, $operands: $crate::op::dispatch::Operands) {
                $(let $level = _level;)?
                $kernel;
            }
        }

        impl $crate::op::Reduce<$type> for $operator {
            #[inline]
            fn combine(&self, left: &mut [$type], right: &[$type]) {
                $crate::op::builtin::combine::<Self, $type>(left, right);
            }

            #[inline]
            fn as_builtin(&self) -> Option<$crate::op::reduce::Erased> {
                let run = $crate::op::dispatch::run::<Self, $type>;
                let fold = None$(.or(Some($fold as $crate::op::dispatch::FoldKernel)))?;
                Some($crate::op::reduce::Erased { name: $crate::wire::OperatorName::$operator, run, fold })
            }
        }

        impl $crate::op::builtin::Sealed<$type> for $operator {}
        impl $crate::op::Builtin<$type> for $operator {}
    )* };
}

#[cfg(feature = "half")]
pub(super) use builtins;

#[inline]
pub(super) fn combine<K: Kernel<T>, T: Pod>(left: &mut [T], right: &[T]) {
    let len = left.len().min(right.len());
    let (out, right) = (bytemuck::cast_slice_mut(&mut left[..len]), bytemuck::cast_slice(&right[..len]));
    dispatch::run::<K, T>(Level::best(), Operands { out, left: None, right });
}

macro_rules! integers {
    ($($type:ty)*) => { $(builtins! { $type:
        Sum => |operands| operands.each(<$type>::wrapping_add);
        Product => |operands| operands.each(<$type>::wrapping_mul);
        Min => |operands| operands.each(<$type>::min);
        Max => |operands| operands.each(<$type>::max);
        BitAnd => |operands| operands.each(|a: $type, b| a & b);
        BitOr => |operands| operands.each(|a: $type, b| a | b);
        BitXor => |operands| operands.each(|a: $type, b| a ^ b);
    })* };
}

integers!(u8 u16 u32 u64 usize i8 i16 i32 i64);

// Processors differ in which NaN they give, so the result is replaced with `$nan`. That is done on the bits: the
// compiler may take one floating-point NaN for another.
//
// Between equal operands, `if a < b { a } else { b }` picks the second. Asking both ways round and merging the bits
// settles the sign of zero, and changes nothing else.
macro_rules! floats {
    ($($type:ty: $bits:ty, $nan:literal;)*) => { $(builtins! { $type:
        Sum => |operands| operands.each(|a: $bits, b| {
            let sum = <$type>::from_bits(a) + <$type>::from_bits(b);
            if sum.is_nan() { $nan } else { sum.to_bits() }
        });
        Product => |operands| operands.each(|a: $bits, b| {
            let product = <$type>::from_bits(a) * <$type>::from_bits(b);
            if product.is_nan() { $nan } else { product.to_bits() }
        });
        Min => |operands| operands.each(|a: $bits, b| {
            let (a, b) = (<$type>::from_bits(a), <$type>::from_bits(b));
            let min = (if a < b { a } else { b }).to_bits() | (if b < a { b } else { a }).to_bits();
            if a.is_nan() | b.is_nan() { $nan } else { min }
        });
        Max => |operands| operands.each(|a: $bits, b| {
            let (a, b) = (<$type>::from_bits(a), <$type>::from_bits(b));
            let max = (if a > b { a } else { b }).to_bits() & (if b > a { b } else { a }).to_bits();
            if a.is_nan() | b.is_nan() { $nan } else { max }
        });
    })* };
}

floats! {
    f32: u32, 0x7fc0_0000;
    f64: u64, 0x7ff8_0000_0000_0000;
}

/// An operator by its name on the wire, one element at a time, for updates of a window.
pub fn combiner(element: ElementType, operator: OperatorName) -> Option<Combiner> {
    macro_rules! table {
        ($operators:tt: $($type:ty)*) => { $(table!(@ $operators $type);)* };
        (@ [$($operator:ident)*] $type:ty) => { $(
            if (element, operator) == (ElementType::of::<$type>(), OperatorName::$operator) {
                let run = |out: &mut [u8], right: &[u8]| {
                    <$operator as Kernel<$type>>::run(Level::Baseline, Operands { out, left: None, right })
                };
                return Some(Combiner { size: size_of::<$type>(), run });
            }
        )* };
    }
    table!([Sum Product Min Max BitAnd BitOr BitXor]: u8 u16 u32 u64 usize i8 i16 i32 i64);
    table!([Sum Product Min Max]: f32 f64);
    #[cfg(feature = "half")]
    table!([Sum Product Min Max]: half::f16 half::bf16);
    None
}
