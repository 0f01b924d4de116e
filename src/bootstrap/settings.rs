//! The settings of one rank, checked and with their defaults.

use std::{net::IpAddr, sync::Arc, time::Duration};

use super::address::wildcard;
use crate::{
    Rank,
    memory::Arena,
    protocol::Timing,
    sys::clock::since_boot,
    transport::{
        Choice, Options, Tls,
        handshake::{Hello, Identity, JobId, Secret},
    },
    wire::Compression,
};

#[derive(Clone, Debug)]
pub struct Settings {
    pub rank: Rank,
    pub size: usize,
    /// What the launcher that gave the rank calls this job, or nothing. Ranks meet only those that have the same.
    pub launch_id: String,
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
    pub shutdown_timeout: Duration,
    /// The port of the rendezvous, by which `allhands inspect` finds a launched rank. Zero if it has none.
    pub inspected_as: Option<u16>,
    pub eager_limit: Option<usize>,
    pub cma: bool,
    pub arena_size: usize,
    pub socket_buffer: Option<usize>,
}

impl Settings {
    /// Where this rank listens, given where it would if the user had not said.
    pub fn interface_or(&self, by_default: IpAddr) -> IpAddr {
        self.interface.or(self.advertise.map(|_| wildcard())).unwrap_or(by_default)
    }

    /// For a rank that has reached the rendezvous at that address from `interface`.
    pub fn backend_options(&self, arena: Arc<Arena>, interface: IpAddr, rendezvous: IpAddr) -> Options {
        let Self { rank, cma, socket_buffer, max_msg_size, peer_timeout, advertise, .. } = *self;
        let (interface, tls) = (self.interface_or(interface), self.tls.clone());
        Options { rank, arena, cma, socket_buffer, max_msg_size, peer_timeout, interface, rendezvous, advertise, tls }
    }

    pub fn timing(&self) -> Timing {
        let Self { peer_timeout, stall_warning, shutdown_timeout, .. } = *self;
        Timing { peer_timeout, stall_warning, shutdown_timeout, clock: since_boot }
    }

    /// What this rank says of itself in handshakes.
    pub fn identity(&self, job: JobId) -> Identity {
        let Self { rank, size, max_msg_size, compression, .. } = *self;
        Identity::new(self.secret.clone(), Hello { job, rank, size, max_msg_size, compression: compression.policy() })
    }
}
