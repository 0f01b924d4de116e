//! The settings of one rank, checked and with their defaults.

use std::{net::IpAddr, time::Duration};

use super::{
    Builder,
    address::wildcard,
    clock::{NEVER, since_boot},
};
use crate::{
    Error, ErrorKind, Rank, Result,
    memory::host_memory,
    protocol::Timing,
    transport::{
        Choice, HOW_TO_GET_OFI, MIN_MSG_SIZE, OFI, Tls,
        handshake::{Hello, Identity, JobId, Secret},
    },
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

#[derive(Clone, Debug)]
pub struct Settings {
    pub rank: Rank,
    pub size: usize,
    pub secret: Secret,
    pub tls: Option<Tls>,
    pub interface: Option<IpAddr>,
    pub advertise: Option<IpAddr>,
    pub transports: Vec<Choice>,
    pub compression: Compression,
    pub max_msg_size: usize,
    pub join_timeout: Duration,
    pub peer_timeout: Duration,
    pub stall_warning: Duration,
    /// The port of the rendezvous, by which `allhands inspect` finds a launched rank. Zero if it has none.
    pub inspected_as: Option<u16>,
    pub eager_limit: Option<usize>,
    pub cma: bool,
    pub arena_size: usize,
    pub socket_buffer: Option<usize>,
}

impl Settings {
    pub fn timing(&self) -> Timing {
        Timing { peer_timeout: self.peer_timeout, stall_warning: self.stall_warning, clock: since_boot }
    }

    /// Where this rank listens, given where it would if the user had not said.
    pub fn interface_or(&self, by_default: IpAddr) -> IpAddr {
        self.interface.or(self.advertise.map(|_| wildcard())).unwrap_or(by_default)
    }

    /// What this rank says of itself in handshakes.
    pub fn identity(&self, job: JobId) -> Identity {
        let Self { rank, size, max_msg_size, compression, .. } = *self;
        Identity::new(self.secret.clone(), Hello { job, rank, size, max_msg_size, compression: compression.policy() })
    }
}

impl Builder {
    /// The settings of `rank`, whatever this builder says of rank, size, addresses and secret.
    pub(super) fn for_rank(&self, rank: Rank, size: usize, secret: Secret) -> Result<Settings> {
        if !(1..=MAX_SIZE).contains(&size) {
            return Err(config(format!("the job's size is {size}, but must be from 1 to {MAX_SIZE}")));
        }
        if rank >= size {
            let last = size - 1;
            return Err(config(format!("the rank is {rank}, but a job of size {size} has only ranks 0 to {last}")));
        }
        let max_msg_size = self.max_msg_size.unwrap_or(usize::MAX);
        if max_msg_size < MIN_MSG_SIZE {
            return Err(config(format!(
                "max_msg_size (ALLHANDS_MAX_MSG_SIZE) is {max_msg_size}, but must be at least {MIN_MSG_SIZE} bytes"
            )));
        }
        let (tls, transports) = (self.tls.load()?, self.chosen_backends()?);
        if let Some(name) = transports.iter().find(|choice| tls.is_some() && choice.bypasses_tls()).map(Choice::name) {
            return Err(config(format!(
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
            join_timeout: positive("join_timeout (ALLHANDS_JOIN_TIMEOUT)", self.join_timeout.unwrap_or(JOIN_TIMEOUT))?,
            peer_timeout: positive("peer_timeout (ALLHANDS_PEER_TIMEOUT)", self.peer_timeout.unwrap_or(PEER_TIMEOUT))?,
            stall_warning: positive(
                "stall_warning (ALLHANDS_STALL_WARNING)",
                self.stall_warning.unwrap_or(STALL_WARNING),
            )?,
            inspected_as: None,
            eager_limit: self.eager_limit,
            cma: self.cma.unwrap_or(true),
            // A few ranks can fill their arenas before the host runs out.
            arena_size: self.arena_size.unwrap_or_else(|| host_memory() / 4),
            socket_buffer: self.socket_buffer,
        })
    }
}

impl Builder {
    fn chosen_backends(&self) -> Result<Vec<Choice>> {
        let mut known = Choice::BUILT_IN.to_vec();
        for custom in &self.custom_backends {
            let name = custom.name();
            if name.is_empty() || !name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_')) {
                return Err(config(format!(
                    "a backend is named `{name}`; use lower-case letters, digits, `-` and `_`"
                )));
            }
            if name == OFI || known.iter().any(|other| other.name() == name) {
                return Err(config(format!("two backends are named `{name}`; give yours another name")));
            }
            known.push(custom.clone());
        }
        let Some(names) = &self.transports else {
            return Ok(self.custom_backends.iter().cloned().chain([Choice::Shm, Choice::Tcp]).collect());
        };
        let wrong = |fault: &str| {
            let known: Vec<_> = known.iter().map(Choice::name).collect();
            config(format!("transports (ALLHANDS_TRANSPORTS) {fault}; choose from {}", known.join(", ")))
        };
        let mut chosen: Vec<Choice> = Vec::new();
        for name in names {
            match known.iter().find(|choice| choice.name() == name) {
                Some(_) if chosen.iter().any(|choice| choice.name() == name) => {}
                Some(choice) => chosen.push(choice.clone()),
                None if name == OFI => {
                    return Err(config(format!(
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
        Err(config(format!("compression (ALLHANDS_COMPRESSION) is {level}, but {remedy}")))
    }
}

fn positive(setting: &str, timeout: Duration) -> Result<Duration> {
    if timeout.is_zero() {
        return Err(config(format!("{setting} is 0, which no rank can meet; give a time such as `10s`")));
    }
    Ok(timeout.min(NEVER))
}

pub fn config(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}
