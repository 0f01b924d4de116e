//! The names of scopes.

use std::fmt::Write;

use crate::wire::{Malformed, ScopeId, Wire};

/// What can name a [`scope`](crate::Communicator::scope): text, bytes, integers, and tuples of those. Sealed.
///
/// A key hashes alike on every rank, build and platform, by value: `7u32` is `7usize`, and `"a"` is `b"a"`.
#[expect(private_bounds, reason = "it is sealed")]
pub trait Key: sealed::Key {}

mod sealed {
    pub(crate) trait Key {
        /// Appends an encoding that is the prefix of no other key's.
        fn encode_as_key(&self, into: &mut Vec<u8>);
    }
}

// The first byte of an encoding. These are part of the wire format.
const BYTES: u8 = 0;
const NATURAL: u8 = 1;
const NEGATIVE: u8 = 2;
const TUPLE: u8 = 3;
const RESERVED: u8 = 4;

/// A key of the library's own, which equals none of the program's.
pub(super) struct Reserved(pub &'static str);

/// A key that is longer is cut short in a scope's name, and so is the name of the scope that it is within.
const LONGEST_NAME: usize = 100;

/// How a scope is shown, such as `"train"/("step", 7)`. It has no control characters, whatever the key holds.
pub(super) fn name<K: Key>(parent: Option<&str>, key: &K) -> String {
    let (mut encoding, mut name) = (Vec::new(), String::new());
    K::encode_as_key(key, &mut encoding);
    if let Some(parent) = parent {
        let start = parent.ceil_char_boundary(parent.len().saturating_sub(LONGEST_NAME));
        name.extend([if start > 0 { "…" } else { "" }, &parent[start..], "/"]);
    }
    describe(&mut &encoding[..], &mut name).expect("the key was just encoded");
    name
}

fn describe(encoding: &mut &[u8], name: &mut String) -> Result<(), Malformed> {
    match u8::read(encoding)? {
        BYTES => {
            let len = usize::read(encoding)?;
            let shown = &encoding.split_off(..len).ok_or(Malformed)?[..len.min(LONGEST_NAME)];
            let _ = write!(name, "{:?}{}", String::from_utf8_lossy(shown), if len > shown.len() { "…" } else { "" });
        }
        RESERVED => {
            let len = u8::read(encoding)?;
            name.push_str(&String::from_utf8_lossy(encoding.split_off(..len.into()).ok_or(Malformed)?));
        }
        TUPLE => {
            for index in 0..u8::read(encoding)? {
                name.push_str(if index == 0 { "(" } else { ", " });
                describe(encoding, name)?;
            }
            name.push(')');
        }
        NEGATIVE => _ = write!(name, "-{}", u128::from_le_bytes(Wire::read(encoding)?)),
        _ => _ = write!(name, "{}", u128::from_le_bytes(Wire::read(encoding)?)),
    }
    Ok(())
}

pub(super) fn derive<K: Key>(parent: ScopeId, key: &K) -> ScopeId {
    let mut bytes = parent.to_bytes();
    K::encode_as_key(key, &mut bytes);
    ScopeId::read(&mut blake3::hash(&bytes).as_slice()).expect("a hash is longer than an id").within(parent.group())
}

fn encode_bytes(bytes: &[u8], into: &mut Vec<u8>) {
    into.push(BYTES);
    bytes.len().write(into);
    into.extend_from_slice(bytes);
}

fn encode_integer(sign: u8, magnitude: u128, into: &mut Vec<u8>) {
    into.push(sign);
    into.extend(magnitude.to_le_bytes());
}

fn encode_signed(value: i64, into: &mut Vec<u8>) {
    encode_integer(if value < 0 { NEGATIVE } else { NATURAL }, value.unsigned_abs().into(), into);
}

macro_rules! keys {
    ($([$($generics:tt)*] $type:ty, |$key:pat_param, $into:ident| $encode:expr;)*) => { $(
        impl<$($generics)*> sealed::Key for $type {
            fn encode_as_key(&self, $into: &mut Vec<u8>) {
                let $key = self;
                $encode;
            }
        }

        impl<$($generics)*> Key for $type {}
    )* };
}

macro_rules! tuple {
    ($into:ident, $len:literal, $($item:ident)*) => {{
        $into.extend([TUPLE, $len]);
        $(sealed::Key::encode_as_key($item, $into);)*
    }};
}

keys! {
    [] str, |text, into| encode_bytes(text.as_bytes(), into);
    [] String, |text, into| encode_bytes(text.as_bytes(), into);
    [] [u8], |bytes, into| encode_bytes(bytes, into);
    [const N: usize] [u8; N], |bytes, into| encode_bytes(bytes, into);
    [K: Key + ?Sized] &K, |key, into| K::encode_as_key(key, into);
    [] Reserved, |key, into| into.extend([RESERVED, key.0.len() as u8].into_iter().chain(key.0.bytes()));
    [] u8, |&n, into| encode_integer(NATURAL, n.into(), into);
    [] u16, |&n, into| encode_integer(NATURAL, n.into(), into);
    [] u32, |&n, into| encode_integer(NATURAL, n.into(), into);
    [] u64, |&n, into| encode_integer(NATURAL, n.into(), into);
    [] u128, |&n, into| encode_integer(NATURAL, n, into);
    [] usize, |&n, into| encode_integer(NATURAL, n as u128, into);
    [] i32, |&n, into| encode_signed(n.into(), into);
    [] i64, |&n, into| encode_signed(n, into);
    [A: Key, B: Key] (A, B), |(a, b), into| tuple!(into, 2, a b);
    [A: Key, B: Key, C: Key] (A, B, C), |(a, b, c), into| tuple!(into, 3, a b c);
    [A: Key, B: Key, C: Key, D: Key] (A, B, C, D), |(a, b, c, d), into| tuple!(into, 4, a b c d);
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn id(key: impl Key) -> ScopeId {
        derive(ScopeId::default(), &key)
    }

    #[test]
    fn equal_values_name_one_scope_whatever_their_types() {
        assert_eq!([id(7u8), id(7u32), id(7usize), id(7u128), id(7i32)], [id(7i64); 5]);
        assert_eq!([id(String::from("a")), id(b"a"), id(&b"a"[..])], [id("a"); 3]);
        assert_eq!(id(("step", -1i32)), id((b"step", -1i64)));
        assert_eq!([&7u8 as &dyn Key, &"a"].map(id), [id(7), id("a")]);
    }

    #[test]
    fn a_name_shows_its_keys_on_one_short_line() {
        assert_eq!(name(Some("\"train\""), &("step", (-7, 8u8))), r#""train"/("step", (-7, 8))"#);
        assert_eq!(name(None, &"a\n\"\x1b"), r#""a\n\"\u{1b}""#);
        let long = name(Some(&"é".repeat(999)), &"é".repeat(999));
        assert!(long.len() < 3 * LONGEST_NAME && long.starts_with('…') && long.ends_with('…'), "{long}");
    }

    #[test]
    fn different_values_name_different_scopes() {
        let ids = [
            ScopeId::default(),
            id(""),
            id(0),
            id(1),
            id(-1),
            id(u64::MAX),
            id(u128::MAX),
            id(("a", "bc")),
            id(("ab", "c")),
            id(((1, 2), 3)),
            id((1, (2, 3))),
            id((1, 2, 3)),
            id((1, 2)),
            derive(id(1), &2),
        ];
        assert_eq!(HashSet::from(ids).len(), ids.len());
    }
}
