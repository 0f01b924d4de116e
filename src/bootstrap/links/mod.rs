//! Sets up links, so that each pair of ranks gets one at most, the same at both ends.
//!
//! After the handshake the acceptor sends a [`Verdict`]. The dialler confirms a welcome, so that a dial which was
//! given up never becomes a link. A TCP link gets its first connection [as it does any later one](resume).
//!
//! A connection becomes a link only while each end holds its [`Peer::setup`] lock for the other. The lower rank of a
//! pair holds it from the start of its dial, and the higher only from the welcome. So when dials cross, the lower
//! rank's goes through, while the higher rank's waits for its verdict and finds the pair linked.

pub mod accept;
mod call;
pub mod commands;
pub mod dial;
mod peers;
pub mod query;
pub mod resume;

use std::{cell::Cell, sync::Arc, time::Duration};

use tokio::sync::{Semaphore, mpsc::UnboundedSender};

use self::peers::Peer;
pub use self::peers::Peers;
use super::{
    clock::{Deadline, sleep_awake},
    log::Log,
    settings::Settings,
};
use crate::{
    Rank,
    cluster::Agent,
    progress::{LinkEvents, NewLink},
    protocol::Terms,
    sys::host,
    transport::{
        Link, MIN_MSG_SIZE, Transport,
        handshake::{Hello, Identity, JobId},
        tcp,
    },
    wire::wire_enum,
};

/// The most descriptors that a rank spends on bulk connections, and the part of its limit that it does not exceed.
const MOST_BULK_CONNECTIONS: u64 = 256;
const BULK_SHARE_OF_DESCRIPTORS: u64 = 8;

wire_enum! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Verdict {
        0 => Welcome,
        /// The acceptor has a link to the dialler already.
        1 => Crossed,
        /// The acceptor has shut down.
        2 => Left,
        /// The acceptor knows the dialler to have departed.
        3 => CutOff,
        /// The acceptor has been cut off itself.
        4 => Expelled,
        /// The acceptor is out of descriptors for now.
        5 => Exhausted,
        /// The acceptor has a TCP link to the dialler, for which it takes this connection.
        6 => Resuming,
        /// The acceptor is in a cluster, and has not heard of the dialler.
        7 => Unknown,
    }
}

/// Whom a rank's links are for.
pub struct Party<'a> {
    pub job: JobId,
    /// This rank's, in its order of preference.
    pub backends: &'a [Arc<dyn Transport>],
    pub peers: Peers<'a>,
    /// Until a job has formed.
    pub join_deadline: Option<Deadline<'a>>,
    /// Only in a cluster.
    pub agent: Option<&'a Agent<'a>>,
}

/// What one rank's dials and accepts share. They all run on its connector thread.
pub struct Links<'a> {
    settings: &'a Settings,
    backends: &'a [Arc<dyn Transport>],
    events: &'a dyn LinkEvents,
    agent: Option<&'a Agent<'a>>,
    log: &'a Log,
    job: JobId,
    /// A member of a cluster takes another when its links have been cut.
    rank: Cell<Rank>,
    peers: Peers<'a>,
    /// Where links name the peers and streams that want a connection.
    wanted: UnboundedSender<(Rank, usize)>,
    bulk_links: Arc<Semaphore>,
    join_deadline: Cell<Option<Deadline<'a>>>,
}

impl<'a> Links<'a> {
    pub fn new(
        settings: &'a Settings,
        Party { job, backends, peers, join_deadline, agent }: Party<'a>,
        events: &'a dyn LinkEvents,
        log: &'a Log,
        wanted: UnboundedSender<(Rank, usize)>,
    ) -> Self {
        let spare = host::descriptor_limit().map_or(u64::MAX, |limit| limit / BULK_SHARE_OF_DESCRIPTORS);
        let bulk_links = Arc::new(Semaphore::new(spare.min(MOST_BULK_CONNECTIONS) as usize / tcp::BULK_CONNECTIONS));
        let (rank, join_deadline) = (Cell::new(settings.rank), Cell::new(join_deadline));
        Self { settings, backends, events, agent, log, job, rank, peers, wanted, bulk_links, join_deadline }
    }

    pub fn tick(&self) {
        // A cluster's warnings name the member.
        let rank = self.agent.is_none().then(|| self.rank());
        self.peers.tick();
        self.events.tick().into_iter().for_each(|warning| self.log.add(move || tracing::warn!(rank, "{warning}")));
    }

    fn rank(&self) -> Rank {
        self.rank.get()
    }

    fn rename(&self, rank: Rank) {
        self.rank.set(rank);
    }

    fn identity(&self) -> Identity {
        let mut identity = self.settings.identity(self.job);
        identity.hello.rank = self.rank();
        identity
    }

    /// Resolves after `time`, or while the job forms, at its deadline.
    async fn expiry(&self, time: Duration) {
        match self.join_deadline.get() {
            Some(deadline) => deadline.passed().await,
            None => sleep_awake(time).await,
        }
    }

    /// A connection that is quiet for this long is replaced, which leaves time for a few tries.
    fn quiet_time(&self) -> Duration {
        self.settings.peer_timeout / 4
    }

    /// The longest time from the end of a break to the next dial. The kernel would try again only after 1, 3 and 7 s.
    fn between_dials(&self) -> Duration {
        self.settings.peer_timeout / 20
    }

    /// Looks once a tick.
    async fn until(&self, condition: impl Fn() -> bool) {
        loop {
            tokio::time::sleep(self.settings.timing().tick()).await;
            if condition() {
                return;
            }
        }
    }

    /// Why `theirs` is from no peer, if so.
    fn check(&self, theirs: &Hello) -> Result<(), String> {
        let Hello { job, size, max_msg_size, .. } = *theirs;
        if job != self.job {
            let [theirs, ours] = [job, self.job].map(|id: JobId| u128::from_be_bytes(id));
            Err(format!("it belongs to job {theirs:032x}, not to job {ours:032x}"))
        } else if size != self.settings.size {
            Err(format!("it has size {size}, not {}", self.settings.size))
        } else if max_msg_size < MIN_MSG_SIZE {
            Err(format!("its max_msg_size is {max_msg_size}, below {MIN_MSG_SIZE}"))
        } else {
            Ok(())
        }
    }

    /// Hands a link to the executor. The caller holds the peer's `setup` lock.
    fn open(&self, peer: &Peer, theirs: &Hello, backend: &'static str, link: Box<dyn Link>) {
        let max_msg_size = theirs.max_msg_size.min(self.settings.max_msg_size);
        let terms = Terms { max_msg_size, compression: self.settings.compression, peer_policy: theirs.compression };
        if tracing::enabled!(tracing::Level::DEBUG) {
            let (rank, peer) = (self.rank(), theirs.rank);
            self.log.add(move || tracing::debug!(rank, peer, backend, "linked"));
        }
        let _ = peer.opened.set(backend);
        self.events.opened(theirs.rank, NewLink { link, backend, terms });
    }
}
