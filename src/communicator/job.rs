//! The program's hold on an executor, and a way to refer to one that costs nothing to make.

use std::{
    collections::BTreeMap,
    num::NonZeroU64,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use super::epoch::Shared;
use crate::{
    progress::{Engine, LinkEvents},
    sync::lock,
};

/// The jobs of this process to which there is a handle.
static JOBS: Mutex<BTreeMap<JobId, Weak<Engine>>> = Mutex::new(BTreeMap::new());

/// Spares a small collective a count of references, since its result seldom needs its executor again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId(NonZeroU64);

impl JobId {
    /// `None` once the job's last handle is dropped.
    pub fn engine(self) -> Option<Arc<Engine>> {
        lock(&JOBS).get(&self)?.upgrade()
    }
}

/// Dropping it has the rank leave.
pub struct Job {
    pub engine: Arc<Engine>,
    pub id: JobId,
    /// Of a cluster's latest epoch.
    pub epoch: Mutex<Option<Shared>>,
}

impl Job {
    pub fn new(engine: Arc<Engine>) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let id = JobId(NonZeroU64::MIN.saturating_add(MADE.fetch_add(1, Ordering::Relaxed)));
        lock(&JOBS).insert(id, Arc::downgrade(&engine));
        Self { engine, id, epoch: Mutex::default() }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        lock(&JOBS).remove(&self.id);
        self.engine.close();
    }
}
