//! Reads settings from `ALLHANDS_*` variables.

use std::{ffi::OsString, os::unix::ffi::OsStrExt, time::Duration};

use bytesize::ByteSize;

use super::{Builder, address::Address};
use crate::{Error, ErrorKind, Result, wire::Compression};

/// One way to write a value.
struct Syntax<T> {
    parse: fn(&str) -> Option<T>,
    expected: &'static str,
}

const NUMBER: Syntax<usize> = Syntax { parse: |text| text.parse().ok(), expected: "a whole number, such as `4`" };

const BYTES: Syntax<usize> = Syntax {
    parse: |text| text.parse::<ByteSize>().ok()?.as_u64().try_into().ok(),
    expected: "a number of bytes, such as `4096` or `1 MiB`",
};

const DURATION: Syntax<Duration> = Syntax {
    parse: |text| humantime::parse_duration(text).ok(),
    expected: "a time with its unit, such as `2s` or `500ms`",
};

const SWITCH: Syntax<bool> = Syntax {
    parse: |text| match text.to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Some(true),
        "off" | "false" | "no" | "0" => Some(false),
        _ => None,
    },
    expected: "`on` or `off`",
};

const ADDRESS: Syntax<String> =
    Syntax { parse: |text| Address::parse(text).map(|_| text.to_owned()), expected: Address::EXPECTED };

/// The names are checked on joining, once the program has added its own backends.
const TRANSPORTS: Syntax<Vec<String>> = Syntax {
    parse: |text| {
        let names = text.split([',', ' ', '\t']).filter(|name| !name.is_empty()).map(str::to_ascii_lowercase);
        Some(Vec::from_iter(names)).filter(|names| !names.is_empty())
    },
    expected: "a list of backends, such as `shm,tcp`",
};

const COMPRESSION: Syntax<Compression> = Syntax {
    parse: |text| match (text.parse(), (SWITCH.parse)(text)) {
        (Ok(0), _) | (Err(_), Some(false)) => Some(Compression::Off),
        (Ok(level), _) => Some(Compression::Level(level)),
        (Err(_), switch) => (switch.is_some() || text.eq_ignore_ascii_case("auto")).then_some(Compression::Auto),
    },
    expected: "`off`, `auto` or a zstd level, such as `3`",
};

impl Builder {
    /// Reads the `ALLHANDS_*` variables. Each setter has a variable of its name, and overrides it if called later.
    ///
    /// Space around a value is ignored, and an empty variable counts as unset.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if a value is malformed. What is missing is reported on joining, since setters may
    /// still supply it.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var_os(name))
    }

    pub(super) fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variables = Variables(lookup);
        let builder = Self {
            rank: variables.parse("ALLHANDS_RANK", NUMBER)?,
            size: variables.parse("ALLHANDS_SIZE", NUMBER)?,
            rendezvous: variables.parse("ALLHANDS_RENDEZVOUS", ADDRESS)?,
            secret: None,
            no_secret: variables.parse("ALLHANDS_NO_SECRET", SWITCH)?.unwrap_or(false),
            transports: variables.parse("ALLHANDS_TRANSPORTS", TRANSPORTS)?,
            custom_backends: Vec::new(),
            compression: variables.parse("ALLHANDS_COMPRESSION", COMPRESSION)?.unwrap_or_default(),
            max_msg_size: variables.parse("ALLHANDS_MAX_MSG_SIZE", BYTES)?,
            join_timeout: variables.parse("ALLHANDS_JOIN_TIMEOUT", DURATION)?,
            peer_timeout: variables.parse("ALLHANDS_PEER_TIMEOUT", DURATION)?,
            stall_warning: variables.parse("ALLHANDS_STALL_WARNING", DURATION)?,
            eager_limit: variables.parse("ALLHANDS_EAGER_LIMIT", BYTES)?,
            cma: variables.parse("ALLHANDS_CMA", SWITCH)?,
            arena_size: variables.parse("ALLHANDS_ARENA_SIZE", BYTES)?,
            socket_buffer: variables.parse("ALLHANDS_SOCKET_BUFFER", BYTES)?,
        };
        Ok(builder.secret(variables.bytes("ALLHANDS_SECRET").unwrap_or_default()))
    }
}

struct Variables<F>(F);

impl<F: Fn(&str) -> Option<OsString>> Variables<F> {
    fn bytes(&self, name: &str) -> Option<Vec<u8>> {
        Some(self.0(name)?.as_bytes().trim_ascii().to_vec()).filter(|value| !value.is_empty())
    }

    fn parse<T>(&self, name: &str, Syntax { parse, expected }: Syntax<T>) -> Result<Option<T>> {
        let Some(value) = self.bytes(name) else { return Ok(None) };
        let text = String::from_utf8_lossy(&value);
        let malformed = || Error::new(ErrorKind::Config, format!("{name} is `{text}`, but must be {expected}"));
        parse(&text).map(Some).ok_or_else(malformed)
    }
}
