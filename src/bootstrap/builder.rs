//! The settings as the user gives them.

use std::{sync::Arc, time::Duration};

use crate::{
    Rank,
    transport::{Choice, custom::Backend, handshake::Secret},
    wire::Compression,
};

/// The settings with which a process joins a job. They are checked when it joins.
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
    pub(super) rendezvous: Option<String>,
    pub(super) secret: Option<Secret>,
    pub(super) no_secret: bool,
    pub(super) transports: Option<Vec<String>>,
    pub(super) custom_backends: Vec<Choice>,
    pub(super) compression: Compression,
    pub(super) max_msg_size: Option<usize>,
    pub(super) join_timeout: Option<Duration>,
    pub(super) peer_timeout: Option<Duration>,
    pub(super) stall_warning: Option<Duration>,
    pub(super) eager_limit: Option<usize>,
    pub(super) cma: Option<bool>,
    pub(super) arena_size: Option<usize>,
    pub(super) socket_buffer: Option<usize>,
}

impl Builder {
    /// The defaults. Reads nothing from the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// This process's number in the job, from 0.
    pub fn rank(self, rank: Rank) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// How many ranks the job has. A job of one needs no other setting.
    pub fn size(self, size: usize) -> Self {
        Self { size: Some(size), ..self }
    }

    /// `host:port`, where rank 0 listens until the job has formed.
    ///
    /// Given an IP address or `localhost`, rank 0 listens there alone. Given a host name, it listens everywhere.
    pub fn rendezvous(self, address: impl Into<String>) -> Self {
        Self { rendezvous: Some(address.into()), ..self }
    }

    /// What every connection must prove that it knows. The same on every rank. An empty one counts as missing.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        let secret = secret.as_ref();
        Self { secret: (!secret.is_empty()).then(|| Secret::new(secret)), ..self }
    }

    /// Allows joining without a secret. Anyone who can reach the job can then join it and read its ranks' memory.
    ///
    /// A secret that is set is still used.
    pub fn no_secret(self, waived: bool) -> Self {
        Self { no_secret: waived, ..self }
    }

    /// The backends to use, in order of preference: `shm`, `tcp`, `ofi` with the feature of that name, and those from
    /// [`backend`](Self::backend). The default is those that were added, then `shm`, then `tcp`.
    pub fn transports(self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let names = names.into_iter().map(|name| name.as_ref().trim().to_ascii_lowercase());
        Self { transports: Some(names.collect()), ..self }
    }

    /// Adds a backend of your own, which other ranks must add under the same name. It has no variable.
    pub fn backend(mut self, backend: impl Backend) -> Self {
        self.custom_backends.push(Choice::Custom(Arc::new(backend)));
        self
    }

    /// When this rank compresses what it sends. The default is [`Compression::Auto`].
    ///
    /// A link is compressed only if both its ranks have the feature `zstd`, and neither has turned it off.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Lowers every link's advertised `max_msg_size`, to no less than 128. Larger messages travel in fragments.
    pub fn max_msg_size(self, bytes: usize) -> Self {
        Self { max_msg_size: Some(bytes), ..self }
    }

    /// How long to wait for the job to form. The default is 60 s.
    pub fn join_timeout(self, timeout: Duration) -> Self {
        Self { join_timeout: Some(timeout), ..self }
    }

    /// How long a silent peer is given before it counts as failed. The default is 10 s. The same on every rank.
    ///
    /// A rank is silent only if its process is stopped or cannot be reached, never because its program is busy.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Self { peer_timeout: Some(timeout), ..self }
    }

    /// How long a collective or a send may go without moving before it logs a warning. The default is 30 s.
    pub fn stall_warning(self, after: Duration) -> Self {
        Self { stall_warning: Some(after), ..self }
    }

    /// Lowers the size of the largest message that is sent before its receive is posted.
    ///
    /// With 0 every send waits for its receive, which exposes programs that count on buffering.
    pub fn eager_limit(self, bytes: usize) -> Self {
        Self { eager_limit: Some(bytes), ..self }
    }

    /// Whether ranks on one host may copy straight between their heaps, by cross-memory attach. On by default.
    pub fn cma(self, enabled: bool) -> Self {
        Self { cma: Some(enabled), ..self }
    }

    /// The most memory that this rank shares with others on its host. Past it, buffers come from the heap.
    ///
    /// The default is a quarter of the host's memory and swap. Only the pages in use take any.
    pub fn arena_size(self, bytes: usize) -> Self {
        Self { arena_size: Some(bytes), ..self }
    }

    /// Fixes the kernel's send and receive buffers of each TCP socket. By default the kernel tunes them.
    pub fn socket_buffer(self, bytes: usize) -> Self {
        Self { socket_buffer: Some(bytes), ..self }
    }
}
