//! Checks a builder's settings, and fills in the defaults.

use std::time::Duration;

use super::{Builder, clock::NEVER, settings::Settings};
use crate::{
    Error, Rank, Result,
    sys::host,
    transport::{Choice, HOW_TO_GET_OFI, MIN_MSG_SIZE, OFI, handshake::Secret},
    wire::{Codec, Compression},
};

/// Long enough for a scheduler to start every rank, short enough that someone still watches when it fails.
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);
/// Outlasts three TCP retransmissions of a connection request, at 1, 3 and 7 s.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than a healthy job keeps a rank waiting, as a rule.
const STALL_WARNING: Duration = Duration::from_secs(30);
/// Rank 0 sends every rank a table of all ranks: about 10 MB each at this size. Anything larger is a typing error.
const MAX_SIZE: usize = 1 << 16;

impl Builder {
    /// The settings of `rank`, whatever this builder says of rank, size, addresses and secret.
    pub(super) fn for_rank(&self, rank: Rank, size: usize, secret: Secret) -> Result<Settings> {
        if !(1..=MAX_SIZE).contains(&size) {
            return Err(Error::config(format!("the job's size is {size}, but must be from 1 to {MAX_SIZE}")));
        }
        if rank >= size {
            let last = size - 1;
            return Err(Error::config(format!(
                "the rank is {rank}, but a job of size {size} has only ranks 0 to {last}"
            )));
        }
        let max_msg_size = self.max_msg_size.unwrap_or(usize::MAX);
        if max_msg_size < MIN_MSG_SIZE {
            return Err(Error::config(format!(
                "max_msg_size (ALLHANDS_MAX_MSG_SIZE) is {max_msg_size}, but must be at least {MIN_MSG_SIZE} bytes"
            )));
        }
        let (tls, transports) = (self.tls.load()?, self.chosen_backends()?);
        if let Some(name) = transports.iter().find(|choice| tls.is_some() && choice.bypasses_tls()).map(Choice::name) {
            return Err(Error::config(format!(
                "TLS is set up, but does not cover the backend `{name}`; \
                 name only `shm` and `tcp` in ALLHANDS_TRANSPORTS, or do without TLS"
            )));
        }
        Ok(Settings {
            rank,
            size,
            secret,
            tls,
            interface: None,
            advertise: None,
            transports,
            compression: self.checked_compression()?,
            max_msg_size,
            join_timeout: positive("join_timeout", self.join_timeout.unwrap_or(JOIN_TIMEOUT))?,
            peer_timeout: positive("peer_timeout", self.peer_timeout.unwrap_or(PEER_TIMEOUT))?,
            stall_warning: positive("stall_warning", self.stall_warning.unwrap_or(STALL_WARNING))?,
            inspected_as: None,
            eager_limit: self.eager_limit,
            cma: self.cma.unwrap_or(true),
            // A few ranks can fill their arenas before the host runs out.
            arena_size: self.arena_size.unwrap_or_else(|| host::memory_size() / 4),
            socket_buffer: self.socket_buffer,
        })
    }

    fn chosen_backends(&self) -> Result<Vec<Choice>> {
        let mut known = Choice::BUILT_IN.to_vec();
        for custom in &self.custom_backends {
            let name = custom.name();
            if name.is_empty() || !name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_')) {
                return Err(Error::config(format!(
                    "a backend is named `{name}`; use lower-case letters, digits, `-` and `_`"
                )));
            }
            if name == OFI || known.iter().any(|other| other.name() == name) {
                return Err(Error::config(format!("two backends are named `{name}`; give yours another name")));
            }
            known.push(custom.clone());
        }
        let Some(names) = &self.transports else {
            return Ok(self.custom_backends.iter().cloned().chain([Choice::Shm, Choice::Tcp]).collect());
        };
        let wrong = |fault: &str| {
            let known: Vec<_> = known.iter().map(Choice::name).collect();
            Error::config(format!("transports (ALLHANDS_TRANSPORTS) {fault}; choose from {}", known.join(", ")))
        };
        let mut chosen: Vec<Choice> = Vec::new();
        for name in names {
            match known.iter().find(|choice| choice.name() == name) {
                Some(_) if chosen.iter().any(|choice| choice.name() == name) => {}
                Some(choice) => chosen.push(choice.clone()),
                None if name == OFI => {
                    return Err(Error::config(format!(
                        "transports (ALLHANDS_TRANSPORTS) names `{OFI}`, but {HOW_TO_GET_OFI}"
                    )));
                }
                None => return Err(wrong(&format!("names `{name}`, which is no backend"))),
            }
        }
        if chosen.is_empty() { Err(wrong("is empty")) } else { Ok(chosen) }
    }

    fn checked_compression(&self) -> Result<Compression> {
        let Compression::Level(level) = self.compression else { return Ok(self.compression) };
        let remedy = if !Compression::LEVELS.iter().any(|levels| levels.contains(&level)) {
            "a level is from 1 to 22, or from -1 to -100 for more speed"
        } else if !Codec::IS_BUILT {
            "this build cannot compress; build allhands with `--features zstd`"
        } else {
            return Ok(self.compression);
        };
        Err(Error::config(format!("compression (ALLHANDS_COMPRESSION) is {level}, but {remedy}")))
    }
}

fn positive(setting: &str, timeout: Duration) -> Result<Duration> {
    if timeout.is_zero() {
        let setting = format!("{setting} (ALLHANDS_{})", setting.to_ascii_uppercase());
        return Err(Error::config(format!("{setting} is 0, which no rank can meet; give a time such as `10s`")));
    }
    Ok(timeout.min(NEVER))
}
