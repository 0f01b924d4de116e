//! What each rank tells the others of itself, and what follows from a table of that.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    Error, ErrorKind, Rank, Result,
    error::{explain, is_out_of_descriptors},
    progress::Hosts,
    sys::{host, presence},
    transport::{self, Choice, Options, Transport},
    wire::wire_struct,
};

wire_struct! {
    /// Where one backend of a rank takes links.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Endpoint {
        pub backend: String,
        pub address: Vec<u8>,
    }
}

wire_struct! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct AddressRecord {
        pub endpoints: Vec<Endpoint>,
        /// The kernel's boot id, which containers on one host share, as they do its CPUs.
        pub host: String,
        /// The inode of its network namespace. Ranks in different ones count as on different hosts.
        pub network: u64,
        /// One bit for each CPU that the rank may run on.
        pub cpus: Vec<u64>,
        pub peer_timeout: Duration,
        /// By which the ranks of its host tell whether it has exited.
        pub presence: presence::Name,
        pub is_on_loopback: bool,
    }
}

impl AddressRecord {
    /// This rank's address record. What it cannot find out stays empty.
    pub fn new(backends: &[Arc<dyn Transport>], peer_timeout: Duration) -> Self {
        let endpoint =
            |backend: &Arc<dyn Transport>| Endpoint { backend: backend.name().into(), address: backend.address() };
        Self {
            endpoints: backends.iter().map(endpoint).collect(),
            host: host::boot_id(),
            network: host::network_namespace(),
            cpus: cpu_mask(),
            peer_timeout,
            ..Self::default()
        }
    }

    /// Where `/proc` cannot be read, a rank is taken to be alone on its host, unless its job is on loopback.
    pub fn shares_host_with(&self, other: &Self) -> bool {
        (&self.host, self.network) == (&other.host, other.network) && (!self.host.is_empty() || self.is_on_loopback)
    }

    pub fn address(&self, backend: &str) -> Option<&[u8]> {
        self.endpoints.iter().find(|endpoint| endpoint.backend == backend).map(|endpoint| &*endpoint.address)
    }

    /// Whether the ranks of `table` that may run on this record's CPUs, itself included, outnumber those.
    pub fn is_oversubscribed_in(&self, table: &[Self]) -> bool {
        let overlaps = |other: &Self| self.cpus.iter().zip(&other.cpus).any(|(ours, theirs)| ours & theirs != 0);
        let rivals = table.iter().filter(|other| other.host == self.host && overlaps(other)).count();
        rivals > self.cpus.iter().map(|word| word.count_ones() as usize).sum()
    }
}

/// Numbers each host by its first rank. A rank that does not know its host is taken to be alone there.
pub fn hosts_in(table: &[AddressRecord]) -> Hosts {
    let mut first_ranks = BTreeMap::new();
    let of_rank = table.iter().zip(0..).map(|(record, rank)| match &*record.host {
        "" => rank,
        host => *first_ranks.entry((host, record.network)).or_insert(rank),
    });
    let prefers_memory =
        |record: &AddressRecord| record.endpoints.first().is_some_and(|first| first.backend == transport::IN_MEMORY);
    let of_rank = of_rank.collect();
    // Ranks that run on the same CPUs are alike, and asking of each would take the square of their number.
    let kinds = BTreeMap::from_iter(table.iter().map(|record| ((&record.host, &record.cpus), record)));
    let are_oversubscribed = kinds.values().all(|record| record.is_oversubscribed_in(table));
    Hosts { of_rank, share_memory: table.iter().all(prefers_memory), are_oversubscribed }
}

fn cpu_mask() -> Vec<u64> {
    let mut mask = Vec::new();
    for cpu in host::allowed_cpus() {
        mask.resize(cpu / 64 + 1, 0);
        mask[cpu / 64] |= 1 << (cpu % 64);
    }
    mask
}

/// Starts those of the backends that work here.
pub fn open_backends(choices: &[Choice], options: &Options) -> Result<Vec<Arc<dyn Transport>>> {
    let (mut backends, mut faults) = (Vec::new(), Vec::new());
    for choice in choices {
        let name = choice.name();
        match choice.open(options) {
            Ok(backend) => backends.push(backend),
            Err(error) if is_out_of_descriptors(&error) => return Err(Error::io(format_args!("open {name}"), &error)),
            Err(error) => {
                tracing::warn!(backend = name, %error, "this backend cannot be used here");
                faults.push(format!("{name}: {}", explain(&error)));
            }
        }
    }
    if backends.is_empty() {
        let faults = faults.join("; ");
        let message =
            format!("no backend works here ({faults}); `allhands info` shows what ALLHANDS_TRANSPORTS may name");
        return Err(Error::new(ErrorKind::Io, message));
    }
    Ok(backends)
}

/// A rank sends heartbeats as often as its own timeout asks for, which a shorter one would find too seldom.
pub fn check_common_timeout(table: &[AddressRecord]) -> Result<()> {
    let Some(rank) = table.iter().position(|record| record.peer_timeout != table[0].peer_timeout) else {
        return Ok(());
    };
    let [first, other] = [0, rank].map(|rank| humantime::format_duration(table[rank].peer_timeout));
    let message = format!(
        "rank 0 has a peer_timeout of {first} and rank {rank} of {other}; give all the same ALLHANDS_PEER_TIMEOUT"
    );
    Err(Error::blaming(ErrorKind::Config, [0, rank], message))
}

/// Fails if some two ranks have no backend in common. Every rank names the same two.
pub fn check_common_backends(table: &[AddressRecord]) -> Result<()> {
    // Ranks are many, but the different lists of backends are few.
    let mut first_with: BTreeMap<Vec<&str>, Rank> = BTreeMap::new();
    for (rank, record) in table.iter().enumerate() {
        let ours: Vec<_> = record.endpoints.iter().map(|endpoint| &*endpoint.backend).collect();
        let disjoint = first_with.iter().find(|(theirs, _)| !theirs.iter().any(|name| ours.contains(name)));
        if let Some((theirs, &other)) = disjoint {
            let (theirs, ours) = (theirs.join(","), ours.join(","));
            let message = format!(
                "rank {other} has the backends `{theirs}` and rank {rank} has `{ours}`; \
                 give them one in common with ALLHANDS_TRANSPORTS"
            );
            return Err(Error::blaming(ErrorKind::Config, [other, rank], message));
        }
        first_with.entry(ours).or_insert(rank);
    }
    Ok(())
}
