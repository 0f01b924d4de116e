//! Reads and parses variables of the environment.

use std::{
    ffi::OsString,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::PathBuf,
};

use crate::{Error, Result};

/// One way to write a value.
pub struct Syntax<T> {
    pub parse: fn(&str) -> Option<T>,
    pub expected: &'static str,
}

pub const NUMBER: Syntax<usize> = Syntax { parse: |text| text.parse().ok(), expected: "a whole number, such as `4`" };

pub struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    pub fn has(&self, name: &str) -> bool {
        self.bytes(name).is_some()
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.bytes(name).map(|bytes| OsString::from_vec(bytes).into())
    }

    /// `None` if the name or the value is empty.
    pub fn bytes(&self, name: &str) -> Option<Vec<u8>> {
        Some(self.0(name).filter(|_| !name.is_empty())?.as_bytes().trim_ascii().to_vec())
            .filter(|value| !value.is_empty())
    }

    pub fn parse<T>(&self, name: &str, Syntax { parse, expected }: Syntax<T>) -> Result<Option<T>> {
        let Some(value) = self.bytes(name) else { return Ok(None) };
        let text = String::from_utf8_lossy(&value);
        let malformed = || Error::config(format!("{name} is `{text}`, but must be {expected}"));
        parse(&text).map(Some).ok_or_else(malformed)
    }
}
