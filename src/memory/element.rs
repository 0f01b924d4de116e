//! What messages are made of, and how ranks tell one such type from another.

use std::{any::TypeId, fmt};

use bytemuck::Pod;
#[cfg(feature = "half")]
use half::{bf16, f16};

/// A type whose values can travel as plain bytes: every [`Pod`] type. Zero-sized ones cannot be sent.
pub trait Element: Pod + Send + Sync {}
impl<T: Pod + Send + Sync> Element for T {}

/// An element type as the wire names it: a primitive by its number, any other by its size and alignment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ElementType(pub u32);

const COMPOUND: u32 = 1 << 31;
const SIZE_BITS: u32 = 26;
const LARGEST_SIZE: u32 = (1 << SIZE_BITS) - 1;

/// A type behind a feature is printed in every build, since a peer may have the feature.
macro_rules! primitives {
    ($($(#[$feature:meta])? $number:literal $name:ident)*) => {
        impl ElementType {
            #[inline]
            pub fn of<T: Element>() -> Self {
                $($(#[$feature])? if TypeId::of::<T>() == TypeId::of::<$name>() {
                    return Self($number);
                })*
                let size = size_of::<T>().min(LARGEST_SIZE as usize) as u32;
                Self(COMPOUND | align_of::<T>().ilog2() << SIZE_BITS | size)
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                match self.0 {
                    $($number => f.write_str(stringify!($name)),)*
                    code => {
                        let align = 1u64 << ((code & !COMPOUND) >> SIZE_BITS);
                        write!(f, "a type of {} bytes aligned to {align}", code & LARGEST_SIZE)
                    }
                }
            }
        }
    };
}

// These numbers are part of the wire format.
primitives! {
    0 u8 1 u16 2 u32 3 u64 4 u128 5 usize 6 i8 7 i16 8 i32 9 i64 10 i128 11 isize 12 f32 13 f64
    #[cfg(feature = "half")] 14 f16
    #[cfg(feature = "half")] 15 bf16
}

/// Views bytes as elements. Empty bytes need no alignment.
#[inline]
pub(super) fn elements<T: Element>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

/// Lets `$type<T>` act as the slice of `T` that its `$field` holds the bytes of.
macro_rules! acts_as_slice {
    ($type:ident, $field:ident) => {
        impl<T: Element> std::ops::Deref for $type<T> {
            type Target = [T];

            fn deref(&self) -> &[T] {
                elements(&self.$field)
            }
        }

        impl<T: Element> AsRef<[T]> for $type<T> {
            fn as_ref(&self) -> &[T] {
                self
            }
        }

        // The first elements only: these slices can hold gibibytes.
        impl<T: Element + std::fmt::Debug> std::fmt::Debug for $type<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                const SHOWN: usize = 32;
                let rest =
                    (self.len() > SHOWN).then_some(std::fmt::from_fn(|f| write!(f, "... {} in all", self.len())));
                f.debug_list().entries(self.iter().take(SHOWN)).entries(rest).finish()
            }
        }
    };
}
pub(super) use acts_as_slice;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_precision_types_are_named_in_every_build() {
        assert_eq!([14, 15].map(|number| ElementType(number).to_string()), ["f16", "bf16"]);
        #[cfg(feature = "half")]
        assert_eq!([ElementType::of::<f16>(), ElementType::of::<bf16>()], [14, 15].map(ElementType));
    }
}
