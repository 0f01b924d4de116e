//! How values become bytes: one definition of each type gives both directions.

use std::{sync::Arc, time::Duration};

use crate::memory::{Access, ElementType};

/// Bytes that are not the encoding of what was expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed data")]
pub struct Malformed;

/// Where encoded bytes go.
pub trait Output {
    fn put(&mut self, bytes: &[u8]);
}

impl Output for Vec<u8> {
    fn put(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

pub trait Wire: Sized {
    fn write(&self, output: &mut impl Output);

    /// Reads one value from the front of `input`, and advances past it.
    fn read(input: &mut &[u8]) -> Result<Self, Malformed>;

    /// Any value, made without the decoder.
    #[cfg(test)]
    fn sample(random: &mut fastrand::Rng) -> Self;

    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes);
        bytes
    }

    /// Reads one value that fills `bytes` exactly.
    #[inline(always)]
    fn from_bytes(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let value = Self::read(&mut bytes)?;
        if bytes.is_empty() { Ok(value) } else { Err(Malformed) }
    }
}

impl<const N: usize> Wire for [u8; N] {
    #[inline(always)]
    fn write(&self, output: &mut impl Output) {
        output.put(self);
    }

    #[inline(always)]
    fn read(input: &mut &[u8]) -> Result<Self, Malformed> {
        let (value, rest) = input.split_first_chunk().ok_or(Malformed)?;
        *input = rest;
        Ok(*value)
    }

    #[cfg(test)]
    fn sample(random: &mut fastrand::Rng) -> Self {
        std::array::from_fn(|_| random.u8(..))
    }
}

/// Encodes each type as another that it converts to and from.
macro_rules! wire_via {
    ($($type:ty: $via:ty, $into:expr, $from:expr;)*) => { $(
        impl Wire for $type {
            #[inline(always)]
            fn write(&self, output: &mut impl Output) {
                ($into as fn(&Self) -> $via)(self).write(output);
            }

            #[inline(always)]
            fn read(input: &mut &[u8]) -> Result<Self, Malformed> {
                ($from as fn($via) -> Option<Self>)(Wire::read(input)?).ok_or(Malformed)
            }

            #[cfg(test)]
            fn sample(random: &mut fastrand::Rng) -> Self {
                std::iter::repeat_with(|| Wire::sample(random)).find_map($from as fn($via) -> Option<Self>).unwrap()
            }
        }
    )* };
}

wire_via! {
    u8: [u8; 1], |n| [*n], |[n]| Some(n);
    u16: [u8; 2], |n| n.to_le_bytes(), |bytes| Some(u16::from_le_bytes(bytes));
    u32: [u8; 4], |n| n.to_le_bytes(), |bytes| Some(u32::from_le_bytes(bytes));
    u64: [u8; 8], |n| n.to_le_bytes(), |bytes| Some(u64::from_le_bytes(bytes));
    usize: u64, |n| *n as u64, |n| n.try_into().ok();
    bool: u8, |flag| u8::from(*flag), |n| (n < 2).then_some(n == 1);
    Access: u8, |access| *access as u8, |n| [Access::Copy, Access::Read, Access::Write].get(usize::from(n)).copied();
    ElementType: u32, |element| element.0, |code| Some(ElementType(code));
    Duration: u64, |time| time.as_nanos().try_into().unwrap_or(u64::MAX), |nanos| Some(Duration::from_nanos(nanos));
    String: Vec<u8>, |text| text.clone().into_bytes(), |bytes| String::from_utf8(bytes).ok();
}

impl<T: Wire> Wire for Option<T> {
    #[inline(always)]
    fn write(&self, output: &mut impl Output) {
        self.is_some().write(output);
        if let Some(value) = self {
            value.write(output);
        }
    }

    #[inline(always)]
    fn read(input: &mut &[u8]) -> Result<Self, Malformed> {
        if bool::read(input)? { T::read(input).map(Some) } else { Ok(None) }
    }

    #[cfg(test)]
    fn sample(random: &mut fastrand::Rng) -> Self {
        random.bool().then(|| T::sample(random))
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn write(&self, output: &mut impl Output) {
        self.len().write(output);
        self.iter().for_each(|item| item.write(output));
    }

    /// Grows with the items read, so a false count allocates nothing.
    fn read(input: &mut &[u8]) -> Result<Self, Malformed> {
        (0..usize::read(input)?).map(|_| T::read(input)).collect()
    }

    #[cfg(test)]
    fn sample(random: &mut fastrand::Rng) -> Self {
        (0..random.usize(..4)).map(|_| T::sample(random)).collect()
    }
}

impl<T: Wire> Wire for Arc<T> {
    fn write(&self, output: &mut impl Output) {
        T::write(self, output);
    }

    fn read(input: &mut &[u8]) -> Result<Self, Malformed> {
        T::read(input).map(Self::new)
    }

    #[cfg(test)]
    fn sample(random: &mut fastrand::Rng) -> Self {
        Self::new(T::sample(random))
    }
}

/// Defines a struct that is encoded as its fields, in order.
macro_rules! wire_struct {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident { $($(#[$doc:meta])* pub $field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        $visibility struct $name { $($(#[$doc])* pub $field: $type,)* }

        impl $crate::wire::Wire for $name {
            #[inline(always)]
            fn write(&self, output: &mut impl $crate::wire::Output) {
                $($crate::wire::Wire::write(&self.$field, output);)*
            }

            #[inline(always)]
            fn read(input: &mut &[u8]) -> Result<Self, $crate::wire::Malformed> {
                Ok(Self { $($field: $crate::wire::Wire::read(input)?,)* })
            }

            #[cfg(test)]
            fn sample(random: &mut fastrand::Rng) -> Self {
                Self { $($field: $crate::wire::Wire::sample(random),)* }
            }
        }
    };
}

/// Defines an enum that is encoded as one byte for the variant, and then its fields.
macro_rules! wire_enum {
    ($(#[$meta:meta])* $visibility:vis enum $name:ident {
        $($(#[$doc:meta])* $number:literal => $variant:ident $({ $($field:ident: $type:ty),* })?,)*
    }) => {
        $(#[$meta])*
        $visibility enum $name { $($(#[$doc])* $variant $({ $($field: $type),* })?,)* }

        impl $crate::wire::Wire for $name {
            #[inline(always)]
            fn write(&self, output: &mut impl $crate::wire::Output) {
                match self {
                    $(Self::$variant $({ $($field),* })? => {
                        output.put(&[$number]);
                        $($($crate::wire::Wire::write($field, output);)*)?
                    })*
                }
            }

            #[inline(always)]
            fn read(input: &mut &[u8]) -> Result<Self, $crate::wire::Malformed> {
                match <u8 as $crate::wire::Wire>::read(input)? {
                    $($number => Ok(Self::$variant $({ $($field: $crate::wire::Wire::read(input)?),* })?),)*
                    _ => Err($crate::wire::Malformed),
                }
            }

            #[cfg(test)]
            fn sample(random: &mut fastrand::Rng) -> Self {
                match random.choice([$($number),*]) {
                    $(Some($number) => Self::$variant $({ $($field: $crate::wire::Wire::sample(random)),* })?,)*
                    _ => unreachable!("each number has a variant"),
                }
            }
        }
    };
}

pub(crate) use {wire_enum, wire_struct};
