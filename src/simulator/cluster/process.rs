//! One simulated process: its executor, its tasks, and a clock that stops while it is paused.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    future::poll_fn,
    sync::{Arc, Mutex},
    task::{Poll, Waker},
    time::Duration,
};

use futures::channel::{mpsc::UnboundedSender, oneshot};

use crate::{
    Rank,
    progress::{Engine, simulated},
    protocol::Standing,
    sync::lock,
    transport::{Link, simulated::Cable},
    wire::cluster::{Reply, Request},
};

/// What reaches a connector from the network.
pub enum Arrival {
    Request(Request, oneshot::Sender<Reply>),
    /// A link to that rank, for the peer that had that number.
    Link(Rank, u64, Box<dyn Link>),
}

/// A rank that a process's executor has introduced, until it is forgotten.
pub struct Peer {
    pub number: u64,
    pub address: String,
    /// With this process's end of it.
    pub cable: Option<(Arc<Mutex<Cable>>, usize)>,
    pub is_open: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Running,
    Paused,
    Exited,
    /// Its host has gone with it, and refuses nothing.
    Vanished,
}

pub struct Process {
    pub name: String,
    pub address: String,
    pub host: usize,
    pub engine: Arc<Engine>,
    pub life: Cell<Life>,
    pub peers: RefCell<BTreeMap<Rank, Peer>>,
    pub arrivals: UnboundedSender<Arrival>,
    /// Its background thread is between two turns.
    pub is_working: Cell<bool>,
    /// What its program is to do at the end of its step.
    pub is_to_leave: Cell<bool>,
    pub hangs_for: Cell<Duration>,
    pub clock: Clock,
}

impl Process {
    pub fn is_alive(&self) -> bool {
        matches!(self.life.get(), Life::Running | Life::Paused)
    }

    pub fn rank(&self) -> Rank {
        self.engine.lock().protocol.rank
    }

    pub fn standing(&self) -> Standing {
        self.engine.lock().protocol.cluster().epochs().standing
    }

    /// Whether its background thread would be running.
    pub fn would_wake(&self) -> bool {
        let is_ready =
            |peer: &Peer| peer.is_open && peer.cable.as_ref().is_some_and(|(it, end)| lock(it).is_ready(*end));
        self.is_working.get() || simulated::has_alarm(&self.engine) || self.peers.borrow().values().any(is_ready)
    }
}

#[derive(Default)]
pub struct Clock {
    now: Cell<Duration>,
    /// By deadline, and then by the order in which they were set.
    timers: RefCell<BTreeMap<(Duration, u64), Waker>>,
    timers_set: Cell<u64>,
}

impl Clock {
    pub fn now(&self) -> Duration {
        self.now.get()
    }

    pub fn until_next_timer(&self) -> Option<Duration> {
        self.timers.borrow().first_key_value().map(|((deadline, _), _)| deadline.saturating_sub(self.now()))
    }

    pub fn advance(&self, time: Duration) {
        self.now.update(|now| now + time);
        while self.until_next_timer() == Some(Duration::ZERO) {
            self.timers.borrow_mut().pop_first().into_iter().for_each(|(_, waker)| waker.wake());
        }
    }

    pub async fn sleep(&self, time: Duration) {
        /// A timer that outlived its sleep would wake its task, and hide a wake-up that was lost.
        struct Timer<'a>(&'a Clock, (Duration, u64));
        impl Drop for Timer<'_> {
            fn drop(&mut self) {
                self.0.timers.borrow_mut().remove(&self.1);
            }
        }
        let timer = Timer(self, (self.now().saturating_add(time), self.timers_set.replace(self.timers_set.get() + 1)));
        poll_fn(|cx| {
            if self.now() >= timer.1.0 {
                return Poll::Ready(());
            }
            self.timers.borrow_mut().insert(timer.1, cx.waker().clone());
            Poll::Pending
        })
        .await;
    }
}
