//! Sets up links, so that each pair of ranks gets one at most, the same at both ends.
//!
//! After the handshake the acceptor sends a [`Verdict`]. The dialler confirms a welcome, so that a dial which was
//! given up never becomes a link. A TCP link gets its first connection [as it does any later one](resume).
//!
//! A connection becomes a link only while each end holds its [`Peer::setup`] lock for the other. The lower rank of a
//! pair holds it from the start of its dial, and the higher only from the welcome. So when dials cross, the lower
//! rank's goes through, while the higher rank's waits for its verdict and finds the pair linked.

mod accept;
mod dial;
mod exits;
pub mod query;
pub mod resume;

use std::{
    cell::{Cell, LazyCell, OnceCell},
    sync::{
        Arc,
        mpsc::{SyncSender, sync_channel},
    },
    thread,
};

use tokio::sync::{Mutex, Semaphore, SetOnce, mpsc::UnboundedSender};

use self::exits::Exits;
use super::{
    clock::{Deadline, sleep_awake},
    rendezvous::Job,
    settings::Settings,
};
use crate::{
    Rank,
    progress::{LinkEvents, NewLink},
    protocol::{Terms, are_neighbours},
    sys::{host, presence::Presence},
    transport::{
        Link, MIN_MSG_SIZE,
        handshake::{Hello, Identity, JobId},
        tcp::{self, Session},
    },
    wire::wire_enum,
};

/// Behind a blocked subscriber, any more are dropped.
const MOST_LOG_EVENTS: usize = 1024;

/// The most descriptors that a rank spends on bulk connections, and the part of its limit that it does not exceed.
const MOST_BULK_CONNECTIONS: u64 = 256;
const BULK_SHARE_OF_DESCRIPTORS: u64 = 8;

type LogEvent = Box<dyn FnOnce() + Send>;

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
    }
}

#[derive(Default)]
struct Peer {
    setup: Mutex<()>,
    /// With the name of the link's backend.
    opened: SetOnce<&'static str>,
    session: OnceCell<Arc<Session>>,
}

impl Peer {
    /// That of its TCP link, unless the executor has closed that.
    fn open_session(&self) -> Option<&Session> {
        let is_open = |session: &&Session| self.opened.get() == Some(&tcp::NAME) && !session.is_closed();
        self.session.get().map(Arc::as_ref).filter(is_open)
    }
}

/// One rank's dials and accepts. They all run on its connector thread.
pub struct Links<'a> {
    settings: &'a Settings,
    job: &'a Job,
    events: &'a dyn LinkEvents,
    identity: Identity,
    peers: Vec<Peer>,
    exits: Exits<'a>,
    /// Where links name the peers and streams that want a connection.
    wanted: UnboundedSender<(Rank, usize)>,
    bulk_links: Arc<Semaphore>,
    /// It starts with the first event, and ends after the last.
    log_thread: LazyCell<SyncSender<LogEvent>>,
    /// `None` once this rank has joined.
    join_deadline: Cell<Option<Deadline<'a>>>,
}

impl<'a> Links<'a> {
    pub fn new(
        settings: &'a Settings,
        job: &'a Job,
        events: &'a dyn LinkEvents,
        presence: Option<&'a Presence>,
        wanted: UnboundedSender<(Rank, usize)>,
        join_deadline: Deadline<'a>,
    ) -> Self {
        let spare = host::descriptor_limit().map_or(u64::MAX, |limit| limit / BULK_SHARE_OF_DESCRIPTORS);
        Self {
            settings,
            job,
            events,
            identity: settings.identity(job.id),
            peers: job.table.iter().map(|_| Peer::default()).collect(),
            exits: Exits::new(presence, &job.table, settings.rank),
            wanted,
            bulk_links: Arc::new(Semaphore::new(spare.min(MOST_BULK_CONNECTIONS) as usize / tcp::BULK_CONNECTIONS)),
            log_thread: LazyCell::new(start_log_thread),
            join_deadline: Cell::new(Some(join_deadline)),
        }
    }

    pub fn tick(&self) {
        let rank = self.settings.rank;
        self.peers.iter().filter_map(|peer| peer.session.get()).for_each(|session| session.tick());
        self.events.tick().into_iter().for_each(|warning| self.log(move || tracing::warn!(rank, "{warning}")));
    }

    /// Logs on another thread. A subscriber may block, as on a full pipe, which would stop the rank's heartbeats.
    fn log(&self, event: impl FnOnce() + Send + 'static) {
        let _ = self.log_thread.try_send(Box::new(event));
    }

    /// Resolves when a link that is begun now has to be ready.
    async fn expiry(&self) {
        match self.join_deadline.get() {
            Some(deadline) => deadline.passed().await,
            None => sleep_awake(self.settings.timing().longest_break()).await,
        }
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

    fn peer(&self, rank: Rank) -> Option<&Peer> {
        self.peers.get(rank).filter(|_| rank != self.settings.rank)
    }

    /// The peer that `theirs` is from, or why it is no peer.
    fn recognise(&self, theirs: &Hello) -> Result<&Peer, String> {
        let (ours, Hello { job, rank, size, max_msg_size, .. }) = (&self.identity.hello, *theirs);
        if job != ours.job {
            let [theirs, ours] = [job, ours.job].map(|id: JobId| u128::from_be_bytes(id));
            Err(format!("it belongs to job {theirs:032x}, not to job {ours:032x}"))
        } else if size != ours.size {
            Err(format!("it has size {size}, not {}", ours.size))
        } else if max_msg_size < MIN_MSG_SIZE {
            Err(format!("its max_msg_size is {max_msg_size}, below {MIN_MSG_SIZE}"))
        } else {
            self.peer(rank).ok_or_else(|| format!("it claims to be rank {rank}"))
        }
    }

    /// Hands a link to the executor. The caller holds the peer's `setup` lock.
    fn open(&self, peer: &Peer, theirs: &Hello, backend: &'static str, link: Box<dyn Link>) {
        let max_msg_size = theirs.max_msg_size.min(self.identity.hello.max_msg_size);
        let terms = Terms { max_msg_size, compression: self.settings.compression, peer_policy: theirs.compression };
        if tracing::enabled!(tracing::Level::DEBUG) {
            let (rank, peer) = (self.settings.rank, theirs.rank);
            self.log(move || tracing::debug!(rank, peer, backend, "linked"));
        }
        let _ = peer.opened.set(backend);
        self.events.opened(theirs.rank, NewLink { link, backend, terms });
    }
}

fn start_log_thread() -> SyncSender<LogEvent> {
    let (sender, events) = sync_channel::<LogEvent>(MOST_LOG_EVENTS);
    let _ = thread::Builder::new().name("allhands-log".into()).spawn(|| events.into_iter().for_each(|log| log()));
    sender
}

/// The ranks that `rank` is linked to from the start, in ascending order.
pub fn overlay(rank: Rank, size: usize) -> Vec<Rank> {
    (0..size).filter(|&other| are_neighbours(rank, other, size)).collect()
}
