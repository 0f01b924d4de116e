//! The settings of one rank, checked and with their defaults.

use std::{net::IpAddr, time::Duration};

use super::address::wildcard;
use crate::{
    Rank,
    protocol::Timing,
    sys::clock::since_boot,
    transport::{
        Choice, Tls,
        handshake::{Hello, Identity, JobId, Secret},
    },
    wire::Compression,
};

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
