//! Reads and parses variables of the environment.

use std::{
    ffi::OsString,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::PathBuf,
};

use super::text::{bare, decoded};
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

    /// A shell leaves `~` as it is within quotes, and a file of variables has no shell.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        let path = OsString::from_vec(self.bytes(name)?);
        Some(shellexpand::path::tilde_with_context(&path, || self.0("HOME")).into_owned())
    }

    /// `None` if the name or the value is empty.
    pub fn bytes(&self, name: &str) -> Option<Vec<u8>> {
        let value = self.0(name).filter(|_| !name.is_empty())?;
        Some(bare(&decoded(value.as_bytes())).to_vec()).filter(|value| !value.is_empty())
    }

    pub fn parse<T>(&self, name: &str, Syntax { parse, expected }: Syntax<T>) -> Result<Option<T>> {
        let Some(value) = self.bytes(name) else { return Ok(None) };
        let text = String::from_utf8_lossy(&value);
        let malformed = || Error::config(format!("{name} is `{text}`, but must be {expected}"));
        parse(&text).map(Some).ok_or_else(malformed)
    }
}
