//! Sets up links, so that each pair of ranks gets one at most, the same at both ends.
//!
//! After the handshake the acceptor sends a [`Verdict`]. The dialler confirms a welcome with one byte, so that a dial
//! which was given up never becomes a link.
//!
//! A connection becomes a link only while each end holds its [`Peer::setup`] lock for the other. The lower rank of a
//! pair holds it from the start of its dial, and the higher only from the welcome. So when dials cross, the lower
//! rank's goes through, while the higher rank's waits for its verdict and finds the pair linked.

mod accept;
mod dial;
pub mod query;

use std::{
    cell::{Cell, LazyCell},
    sync::mpsc::{SyncSender, sync_channel},
    thread,
};

use tokio::sync::{Mutex, SetOnce};

use super::{
    clock::{Deadline, sleep_awake},
    rendezvous::Job,
    settings::Settings,
};
use crate::{
    Rank,
    progress::{LinkEvents, NewLink},
    protocol::{Terms, are_neighbours},
    transport::{
        Link, MIN_MSG_SIZE,
        handshake::{Hello, Identity, JobId},
    },
    wire::wire_enum,
};

/// Behind a blocked subscriber, any more are dropped.
const MOST_LOG_EVENTS: usize = 1024;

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
    }
}

#[derive(Default)]
struct Peer {
    setup: Mutex<()>,
    opened: SetOnce<()>,
}

/// One rank's dials and accepts. They all run on its connector thread.
pub struct Links<'a> {
    settings: &'a Settings,
    job: &'a Job,
    events: &'a dyn LinkEvents,
    identity: Identity,
    peers: Vec<Peer>,
    /// It starts with the first event, and ends after the last.
    log_thread: LazyCell<SyncSender<LogEvent>>,
    /// `None` once this rank has joined.
    join_deadline: Cell<Option<Deadline<'a>>>,
}

impl<'a> Links<'a> {
    pub fn new(settings: &'a Settings, job: &'a Job, events: &'a dyn LinkEvents, join_deadline: Deadline<'a>) -> Self {
        Self {
            settings,
            job,
            events,
            identity: settings.identity(job.id),
            peers: job.table.iter().map(|_| Peer::default()).collect(),
            log_thread: LazyCell::new(start_log_thread),
            join_deadline: Cell::new(Some(join_deadline)),
        }
    }

    pub fn tick(&self) {
        let rank = self.settings.rank;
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
            None => sleep_awake(self.settings.peer_timeout).await,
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
        let _ = peer.opened.set(());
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
