//! What an agent works with: its own executor, the other agents, and the time.

use std::{cell::RefCell, collections::VecDeque, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::{select, sync::Notify};
use tracing::Level;

use crate::{
    Rank,
    progress::Engine,
    protocol::{Cluster, Epochs, Membership, Standing, Timing},
    wire::cluster::{ClusterId, MemberRecord, Position, Question, Reply, Request},
};

/// Above any job's ranks, and any count that an error gives after a comma.
const LOWEST_RANK: u32 = 1 << 24;
/// So many other clusters are remembered, so that each is logged once.
const OTHER_CLUSTERS_KEPT: usize = 16;

/// A rank for a member of a cluster.
pub fn new_rank(random: u64) -> Rank {
    (LOWEST_RANK + (random % u64::from(u32::MAX - LOWEST_RANK)) as u32) as Rank
}

pub struct Config {
    pub min_size: usize,
    pub join_timeout: Duration,
    pub timing: Timing,
}

/// One entry of the list of seeds, and the addresses that it stands for now.
pub struct Seed {
    pub given: String,
    pub addresses: Result<Vec<String>, String>,
}

/// Each has its reason.
#[derive(Clone, Debug, thiserror::Error)]
pub enum NoAnswer {
    /// Nothing listens there, or another process does.
    #[error("{0}")]
    Gone(String),
    #[error("{0}")]
    Silent(String),
    /// What answers has another secret, version or encryption.
    #[error("{0}")]
    Foreign(String),
}

/// All the I/O of an agent.
#[async_trait(?Send)]
pub trait Network {
    async fn seeds(&self) -> Vec<Seed>;

    /// It may wait for ever.
    async fn ask(&self, address: &str, request: &Request) -> Result<Reply, NoAnswer>;

    /// Only time in which this process runs counts, here and in `now`.
    async fn sleep(&self, time: Duration);

    fn now(&self) -> Duration;

    fn random(&self) -> u64;

    /// It does not block.
    fn log(&self, level: Level, message: String);
}

pub struct Node<'a> {
    pub engine: &'a Engine,
    pub network: &'a dyn Network,
    pub config: Config,
    /// The address of a member that has called while this process was in no cluster.
    pub calling_member: RefCell<Option<String>>,
    news: Notify,
    other_clusters: RefCell<VecDeque<ClusterId>>,
}

impl<'a> Node<'a> {
    pub fn new(engine: &'a Engine, network: &'a dyn Network, config: Config) -> Self {
        Self {
            engine,
            network,
            config,
            calling_member: RefCell::default(),
            news: Notify::new(),
            other_clusters: RefCell::default(),
        }
    }

    // The executor.

    pub fn read<T>(&self, look: impl FnOnce(&Epochs, &Membership) -> T) -> T {
        let protocol = &mut self.engine.lock().protocol;
        let mut cluster = protocol.cluster();
        let (epochs, membership) = cluster.state();
        look(epochs, membership)
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Cluster) -> T) -> T {
        let result = self.engine.intervene(|protocol| change(&mut protocol.cluster()));
        self.wake();
        result
    }

    pub fn own(&self) -> Arc<MemberRecord> {
        self.read(|epochs, _| epochs.own.clone())
    }

    pub fn standing(&self) -> Standing {
        self.read(|epochs, _| epochs.standing)
    }

    pub fn position(&self) -> Option<Position> {
        self.read(|epochs, _| epochs.position.clone())
    }

    pub fn learn(&self, position: Position) {
        if self.position().is_none_or(|known| known.id() < position.id()) {
            self.change(|cluster| cluster.learn(position));
        }
    }

    /// Cuts every link, and goes on under `record` once all have closed.
    pub async fn rename(&self, record: Arc<MemberRecord>) {
        // Links close just after the call that cuts them. One that another thread has in hand takes longer, and that
        // is no news.
        let rename = || self.engine.intervene(|protocol| protocol.cluster().rename(record.clone()));
        while !rename() && !rename() {
            self.network.sleep(Duration::from_millis(1)).await;
        }
        self.wake();
    }

    /// Becomes a process that no other has had a link to.
    pub async fn renew(&self) {
        let (rank, incarnation) = (new_rank(self.network.random()), self.network.random());
        self.rename(Arc::new(MemberRecord { rank, incarnation, ..MemberRecord::clone(&self.own()) })).await;
    }

    // Waiting.

    pub fn wake(&self) {
        self.news.notify_waiters();
    }

    pub async fn until(&self, condition: impl Fn() -> bool) {
        loop {
            let news = self.news.notified();
            if condition() {
                return;
            }
            news.await;
        }
    }

    /// The output of `work`, or `None` if it takes longer.
    pub async fn within<T>(&self, time: Duration, work: impl Future<Output = T>) -> Option<T> {
        select! {
            biased;
            output = work => Some(output),
            () = self.network.sleep(time) => None,
        }
    }

    /// The longest that a question waits for what it asks. Its asker then shows that it is still there by asking again.
    pub fn hold(&self) -> Duration {
        self.config.timing.peer_timeout / 10
    }

    /// Pauses before try number `tries`: 2 ms at first, and a quarter of a hold in the end.
    pub async fn back_off(&self, tries: u32) {
        self.network.sleep(Duration::from_millis(2 << tries.min(16)).min(self.hold() / 4)).await;
    }

    // Other agents.

    pub async fn ask(&self, member: &MemberRecord, question: &Question) -> Result<Reply, NoAnswer> {
        // A leader asks the holder of a name before it answers.
        let patience = if let Question::Join { .. } = question { 5 } else { 3 };
        let request = Request { to: Some(member.process), question: question.clone() };
        self.ask_at(&member.address, &request, patience * self.hold()).await
    }

    pub async fn ask_at(&self, address: &str, request: &Request, patience: Duration) -> Result<Reply, NoAnswer> {
        match self.within(patience, self.network.ask(address, request)).await {
            None => Err(NoAnswer::Silent("it did not answer in time".into())),
            Some(Ok(Reply::NotHere)) => Err(NoAnswer::Gone("another process answers".into())),
            Some(reply) => reply,
        }
    }

    /// `what` says how this process has met `other`.
    pub fn note_other_cluster(&self, own: ClusterId, other: ClusterId, what: &str) {
        let mut known = self.other_clusters.borrow_mut();
        if !known.contains(&other) {
            known.truncate(OTHER_CLUSTERS_KEPT - 1);
            known.push_front(other);
            let message = format!(
                "member `{}` is in {own}, but {what} is in {other}; two clusters never merge, so restart the members of \
                 one, and set ALLHANDS_MIN_SIZE to over half of the replicas",
                self.own().name
            );
            self.network.log(Level::ERROR, message);
        }
    }
}
