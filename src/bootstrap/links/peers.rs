//! The ranks that this one may link to, and what is known of each.

use std::{
    cell::{OnceCell, RefCell},
    rc::Rc,
    sync::Arc,
};

use rustc_hash::FxHashMap;
use tokio::sync::{Mutex, SetOnce};

use crate::{
    Rank,
    sys::presence::{NOBODY, Presence},
    transport::tcp::{self, Session},
    wire::AddressRecord,
};

pub struct Peer<'a> {
    pub rank: Rank,
    pub record: AddressRecord,
    pub is_remote: bool,
    /// Its crash is to be noticed at once, even if nothing waits for it.
    pub is_watched: bool,
    /// This rank's, if this host's kernel can tell it whether the peer has exited.
    witness: Option<&'a Presence>,
    pub setup: Mutex<()>,
    /// With the name of the link's backend.
    pub opened: SetOnce<&'static str>,
    pub session: OnceCell<Arc<Session>>,
    forgotten: SetOnce<()>,
}

impl Peer<'_> {
    /// That of its TCP link, unless the executor has closed that.
    pub fn open_session(&self) -> Option<&Session> {
        let is_open = |session: &&Session| self.opened.get() == Some(&tcp::NAME) && !session.is_closed();
        self.session.get().map(Arc::as_ref).filter(is_open)
    }

    pub fn is_in_sight(&self) -> bool {
        self.witness.is_some()
    }

    pub fn has_exited(&self) -> bool {
        self.witness.is_some_and(|witness| witness.misses(self.record.presence))
    }

    /// The executor may know another by its rank from then on, so it is told nothing more of this one.
    pub fn is_forgotten(&self) -> bool {
        self.forgotten.initialized()
    }

    pub async fn unless_forgotten<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = self.forgotten.wait() => None,
            output = work => Some(output),
        }
    }
}

pub struct Peers<'a> {
    own: AddressRecord,
    presence: Option<&'a Presence>,
    table: RefCell<FxHashMap<Rank, Rc<Peer<'a>>>>,
}

impl<'a> Peers<'a> {
    pub fn new(own: AddressRecord, presence: Option<&'a Presence>) -> Self {
        Self { own, presence, table: RefCell::default() }
    }

    /// Hosts that were cloned from one snapshot have one boot id. So a rank that has the same counts as in sight only if
    /// it can be seen here now, or if no other host could reach it.
    pub fn add(&self, rank: Rank, record: AddressRecord, is_watched: bool) {
        let is_remote = !record.shares_host_with(&self.own);
        let sees =
            |own: &&Presence| record.presence != NOBODY && (record.is_on_loopback || !own.misses(record.presence));
        let (witness, (setup, opened, session, forgotten)) =
            (self.presence.filter(|_| !is_remote).filter(sees), Default::default());
        let peer = Peer { rank, record, is_remote, is_watched, witness, setup, opened, session, forgotten };
        self.table.borrow_mut().insert(rank, Rc::new(peer));
    }

    pub fn forget(&self, rank: Rank) {
        self.table.borrow_mut().remove(&rank).into_iter().for_each(|peer| _ = peer.forgotten.set(()));
    }

    pub fn get(&self, rank: Rank) -> Option<Rc<Peer<'a>>> {
        self.table.borrow().get(&rank).cloned()
    }

    pub fn tick(&self) {
        self.table.borrow().values().filter_map(|peer| peer.session.get()).for_each(|session| session.tick());
    }
}
