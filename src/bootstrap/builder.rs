//! The settings as the user gives them.

use std::{
    net::{IpAddr, TcpListener},
    ops::RangeInclusive,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use super::{
    address::Address,
    encryption::EncryptionSettings,
    launch::Launchers,
    member::{ClusterSettings, parse_seeds},
    private_file::PrivateFile,
    rendezvous::Location,
};
use crate::{
    Rank, Result,
    transport::{Choice, custom::Backend, handshake::Secret},
    wire::Compression,
};

/// The settings with which a process joins a job or a cluster. They are checked when it joins.
///
/// Each setter has a variable of its name, such as `ALLHANDS_JOIN_TIMEOUT`, which [`Builder::from_env`] reads.
///
/// ```
/// use std::time::Duration;
///
/// let builder = allhands::Builder::from_env()?.transports(["tcp"]).join_timeout(Duration::from_secs(300));
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    pub(super) rank: Option<Rank>,
    pub(super) size: Option<usize>,
    /// A malformed address is reported on joining.
    pub(super) rendezvous: Option<Result<Location>>,
    pub(super) listener: Option<Arc<TcpListener>>,
    pub(super) launchers: Launchers,
    pub(super) cluster: ClusterSettings,
    /// The place in a job that the variables gave, before any setter.
    pub(super) inherited_place: Option<u64>,
    pub(super) interface: Option<String>,
    pub(super) ports: Option<RangeInclusive<u16>>,
    pub(super) advertise: Option<IpAddr>,
    pub(super) secret: Option<Secret>,
    pub(super) secret_file: Option<PrivateFile>,
    pub(super) encryption: EncryptionSettings,
    pub(super) no_secret: bool,
    pub(super) transports: Option<Vec<String>>,
    pub(super) custom_backends: Vec<Choice>,
    pub(super) compression: Compression,
    pub(super) max_msg_size: Option<usize>,
    pub(super) join_timeout: Option<Duration>,
    pub(super) peer_timeout: Option<Duration>,
    pub(super) stall_warning: Option<Duration>,
    pub(super) shutdown_timeout: Option<Duration>,
    pub(super) eager_limit: Option<usize>,
    pub(super) cma: Option<bool>,
    pub(super) rma: Option<bool>,
    pub(super) arena_size: Option<usize>,
    pub(super) socket_buffer: Option<usize>,
    /// Its peers are in this process.
    pub(crate) is_local: bool,
}

impl Builder {
    /// The defaults. Reads nothing from the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// In place of an address: a directory that all ranks see, and that no other job uses at the same time.
    ///
    /// Rank 0 takes any free port, and keeps its address in a file there until the job has formed.
    pub fn rendezvous_dir(self, directory: impl Into<PathBuf>) -> Self {
        Self { rendezvous: Some(Ok(Location::in_directory(directory.into()))), ..self }
    }

    /// Names this member of a cluster across restarts. By default the host's name, which in Kubernetes is the pod's.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.cluster.name = Some(name.into());
        self
    }

    /// `host:port` of some members of a cluster, this one perhaps among them. Those need that [`port`](Self::port).
    ///
    /// A host name stands for all its addresses, and is looked up on each try.
    pub fn seeds(mut self, seeds: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let lists: Result<Vec<_>> = seeds.into_iter().map(|list| parse_seeds(&list.into())).collect();
        self.cluster.seeds = Some(lists.map(|lists| lists.concat()));
        self
    }

    /// How many must meet to found a cluster. It has no default. Over half of the replicas keeps two from being founded.
    pub fn min_size(mut self, members: usize) -> Self {
        self.cluster.min_size = Some(members);
        self
    }

    /// A file that holds the secret. It is read on joining, and space or quotes around its contents are ignored.
    pub fn secret_file(self, path: impl Into<PathBuf>) -> Self {
        Self { secret: None, secret_file: Some(PrivateFile(path.into())), ..self }
    }

    /// The one TCP port at which this process takes links and `inspect`. By default, and with 0, the kernel picks it.
    ///
    /// It may be the port of the rendezvous. If it is taken, joining fails. A [`local`](Self::local) job ignores it.
    pub fn port(self, port: u16) -> Self {
        self.ports(port..=port)
    }

    /// Whether TCP connections between hosts are encrypted, with nothing but the secret. On by default.
    ///
    /// All ranks must agree. It does not cover the data of `ofi`, nor of a [`backend`](Self::backend) of your own.
    pub fn encryption(mut self, enabled: bool) -> Self {
        self.encryption.is_off = !enabled;
        self
    }

    /// Encrypts loopback as it would a network.
    #[cfg(test)]
    pub(crate) fn encrypting_loopback(mut self) -> Self {
        self.encryption.covers_loopback = true;
        self
    }

    /// Adds a backend of your own, which other ranks must add under the same name. It has no variable.
    pub fn backend(mut self, backend: impl Backend) -> Self {
        self.custom_backends.push(Choice::Custom(Arc::new(backend)));
        self
    }
}

/// Each sets the field of its name.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($argument:ident: $type:ty) = $value:expr;)*) => {
        impl Builder { $(
            $(#[$doc])*
            pub fn $name(self, $argument: $type) -> Self {
                Self { $name: $value, ..self }
            }
        )* }
    };
}

setters! {
    /// This process's number in the job, from 0.
    rank(rank: Rank) = Some(rank);

    /// How many ranks the job has. A job of one needs no other setting.
    size(size: usize) = Some(size);

    /// `host:port`, where rank 0 listens until the job has formed.
    ///
    /// Given an IP address or `localhost`, rank 0 listens there alone. Given a host name, it listens everywhere.
    rendezvous(address: impl Into<String>) =
        Some(Address::given_as("the rendezvous (ALLHANDS_RENDEZVOUS)", &address.into()).map(Location::Address));

    /// For rank 0: hosts the rendezvous on this listener, which is closed once the job has formed. It has no variable.
    ///
    /// The others need its address as their [`rendezvous`](Self::rendezvous), unless all have a
    /// [`rendezvous_dir`](Self::rendezvous_dir). A clone of this builder keeps the listener open.
    ///
    /// A member of a cluster takes it for its [`port`](Self::port).
    listener(listener: TcpListener) = Some(Arc::new(listener));

    /// Where this rank takes links: a list of interfaces' names, IP addresses and subnets, such as `ib0,10.1.0.0/16`.
    ///
    /// The first that this host has is used. The default is the address from which the rank reached the rendezvous.
    interface(list: impl Into<String>) = Some(list.into());

    /// As [`port`](Self::port), where a host has several ranks: each takes the first of these that is free.
    ///
    /// As a variable, it is `ALLHANDS_PORT=7400-7415`.
    ports(ports: RangeInclusive<u16>) = Some(ports);

    /// The address at which the others call this rank, if that is not its own, as behind a NAT that keeps ports.
    ///
    /// Unless an [`interface`](Self::interface) is set, the rank then listens on all.
    advertise(address: impl Into<IpAddr>) = Some(address.into());

    /// What every connection must prove that it knows. The same on every rank. An empty one counts as missing.
    secret(secret: impl AsRef<[u8]>) = Some(secret.as_ref()).filter(|secret| !secret.is_empty()).map(Secret::new);

    /// Allows joining without a secret. Anyone who can reach the job can then join it and read its ranks' memory.
    ///
    /// A secret that is set is still used.
    no_secret(waived: bool) = waived;

    /// The backends to use, in order of preference: `shm`, `tcp`, `ofi` with the feature of that name, and those from
    /// [`backend`](Self::backend). The default is those that were added, then `shm`, then `tcp`.
    transports(names: impl IntoIterator<Item = impl AsRef<str>>) =
        Some(names.into_iter().map(|name| name.as_ref().trim().to_ascii_lowercase()).collect());

    /// When this rank compresses what it sends. The default is [`Compression::Auto`].
    ///
    /// A link is compressed only if both its ranks have the feature `zstd`, and neither has turned it off.
    compression(compression: Compression) = compression;

    /// Lowers every link's advertised `max_msg_size`, to no less than 128. Larger messages travel in fragments.
    max_msg_size(bytes: usize) = Some(bytes);

    /// How long to wait for the job to form. The default is 60 s.
    join_timeout(timeout: Duration) = Some(timeout);

    /// How long a silent peer is given before it counts as failed. The default is 10 s. The same on every rank.
    ///
    /// A rank is silent only if its process is stopped or cannot be reached, never because its program is busy.
    peer_timeout(timeout: Duration) = Some(timeout);

    /// How long a collective or a send may go without moving before it logs a warning. The default is 30 s.
    stall_warning(after: Duration) = Some(after);

    /// How long [`shutdown`](crate::Communicator::shutdown) waits for other ranks' programs: to receive a send, to call
    /// a collective, to let go of a window; and for this rank's own [`Responder`](crate::Responder)s to reply.
    ///
    /// The default is 10 s. It may be zero, and may differ between ranks.
    shutdown_timeout(timeout: Duration) = Some(timeout);

    /// Lowers the size of the largest message that is sent before its receive is posted.
    ///
    /// With 0 every send waits for its receive, which exposes programs that count on buffering.
    eager_limit(bytes: usize) = Some(bytes);

    /// Whether ranks on one host may copy straight between their heaps, by cross-memory attach. On by default.
    cma(enabled: bool) = Some(enabled);

    /// Whether `ofi` moves long messages, gets and puts by remote reads and writes, wherever its provider has those.
    ///
    /// By default it does so for what that provider is quicker at. A link does only what both its ranks would.
    rma(enabled: bool) = Some(enabled);

    /// The most memory that this rank shares with others on its host. Past it, buffers come from the heap.
    ///
    /// The default is a quarter of the host's memory and swap. Only the pages in use take any.
    arena_size(bytes: usize) = Some(bytes);

    /// Fixes the kernel's send and receive buffers of each TCP socket. By default the kernel tunes them.
    socket_buffer(bytes: usize) = Some(bytes);
}

/// With the feature `tls`. Once any of these is set, every TCP connection of the rank is mutual TLS or is refused.
///
/// Files that are renewed while the job runs are used for its new connections.
#[cfg(feature = "tls")]
impl Builder {
    /// A PEM file of the authorities whose certificates this rank accepts.
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        (self.encryption.ca, self.encryption.configs) = (Some(PrivateFile(path.into())), None);
        self
    }

    /// A PEM file of this rank's certificate, followed by any intermediates. It serves as client and as server.
    pub fn tls_cert(mut self, path: impl Into<PathBuf>) -> Self {
        (self.encryption.cert, self.encryption.configs) = (Some(PrivateFile(path.into())), None);
        self
    }

    /// A PEM file of that certificate's private key.
    pub fn tls_key(mut self, path: impl Into<PathBuf>) -> Self {
        (self.encryption.key, self.encryption.configs) = (Some(PrivateFile(path.into())), None);
        self
    }

    /// The DNS name for which every rank's certificate is valid. It is never looked up. The default is `allhands`.
    pub fn tls_name(mut self, name: impl Into<String>) -> Self {
        self.encryption.name = Some(name.into());
        self
    }

    /// Your own rustls 0.23 configs, in place of the three files, as for another provider. It has no variable.
    ///
    /// `server` must ask for a certificate and `client` must offer one, or the connection is refused.
    pub fn tls_configs(mut self, client: Arc<rustls::ClientConfig>, server: Arc<rustls::ServerConfig>) -> Self {
        self.encryption.configs = Some(crate::transport::TlsConfigs { client, server });
        self
    }
}
