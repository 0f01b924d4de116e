//! The simulated ranks' executors, and the links between them as they are dialled, opened and lost.

use std::{
    cell::Cell,
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use fastrand::Rng;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::{
    Rank,
    memory::Arena,
    progress::{Denial, Engine, Hosts, NewLink, Pace, Seat, Switchboard, Unreachable},
    protocol::Terms,
    sync::lock,
    transport::{Link, simulated::Cable},
    wire::{Codec, Compression},
};

/// Moves on whenever it is read, so far that links seem slow, and what is measured replays.
fn clock() -> Instant {
    thread_local!(static NOW: Cell<Instant> = Cell::new(Instant::now()));
    NOW.replace(NOW.get() + Duration::from_millis(15))
}

enum Event {
    Dial {
        from: Rank,
        to: Rank,
    },
    /// Each end of a link learns of it in its own time.
    Open {
        at: Rank,
        to: Rank,
        link: Box<dyn Link>,
    },
}

pub struct Network {
    random: Rng,
    corruption: Option<usize>,
    compression: Vec<Compression>,
    pub engines: Vec<Arc<Engine>>,
    dials: Vec<UnboundedReceiver<Rank>>,
    events: Vec<Event>,
    /// Dials that have failed. The connector gives notices a moment to arrive before it reports one.
    failed_dials: Vec<(Rank, Rank, Unreachable)>,
    /// By rank and peer. The lower rank has end 0.
    cables: Vec<BTreeMap<Rank, Arc<Mutex<Cable>>>>,
    open: Vec<Vec<Rank>>,
    alive: Vec<bool>,
    /// Its background thread is between two turns.
    working: Vec<bool>,
}

impl Network {
    /// A job that has just formed, with its overlay open.
    pub fn new(hosts: &Hosts, mut random: Rng, corruption: Option<usize>) -> Self {
        let size = hosts.of_rank.len();
        let eager_limit = [None, None, Some(0), Some(100)][random.usize(..4)];
        let pace = Pace::simulated(random.usize(..3) * size);
        let arena = Arc::new(Arena::new(0));
        let start = |rank| {
            let (dials, requests) = unbounded_channel();
            let seat = Seat {
                rank,
                size,
                arena: arena.clone(),
                eager_limit,
                crowded: false,
                hosts: hosts.clone(),
                hub: None,
                dials,
            };
            (Arc::new(Engine::new(seat, pace, clock).unwrap()), requests)
        };
        let (engines, dials) = (0..size).map(start).unzip();
        let distances = (0..usize::BITS).map(|power| 1 << power).take_while(|&distance| distance < size);
        let overlay = distances
            .flat_map(|distance| (0..size).map(move |from| Event::Dial { from, to: (from + distance) % size }));
        let level = if Codec::IS_BUILT { Compression::Level(1) } else { Compression::Auto };
        let compression = (0..size).map(|_| [Compression::Off, Compression::Auto, level][random.usize(..3)]).collect();
        let mut network = Self {
            compression,
            random,
            corruption,
            engines,
            dials,
            events: overlay.collect(),
            failed_dials: Vec::new(),
            cables: vec![BTreeMap::new(); size],
            open: vec![Vec::new(); size],
            alive: vec![true; size],
            working: vec![false; size],
        };
        while network.is_connecting() {
            network.connect();
        }
        network
    }

    pub fn is_alive(&self, rank: Rank) -> bool {
        self.alive[rank]
    }

    fn listens(&self, rank: Rank) -> bool {
        self.alive[rank] && !self.engines[rank].lock().protocol.is_closed()
    }

    pub fn kill(&mut self, rank: Rank) {
        self.alive[rank] = false;
        for (&peer, cable) in &self.cables[rank] {
            lock(cable).close(usize::from(rank > peer));
        }
    }

    /// Whether the background thread of `rank` would be running.
    pub fn would_wake(&self, rank: Rank) -> bool {
        let is_ready = |&peer: &Rank| lock(&self.cables[rank][&peer]).is_ready(usize::from(rank > peer));
        let engine = &self.engines[rank];
        self.alive[rank]
            && (self.working[rank] || engine.has_alarm() || self.open[rank].iter().any(is_ready))
            && self.listens(rank)
    }

    pub fn work(&mut self, rank: Rank) {
        self.working[rank] = self.engines[rank].work_after_nap();
    }

    pub fn is_connecting(&mut self) -> bool {
        for (from, dials) in self.dials.iter_mut().enumerate() {
            self.events.extend(std::iter::from_fn(|| dials.try_recv().ok()).map(|to| Event::Dial { from, to }));
        }
        !self.events.is_empty()
    }

    /// Takes one connection one step further.
    pub fn connect(&mut self) {
        match self.events.swap_remove(self.random.usize(..self.events.len())) {
            Event::Open { at, .. } | Event::Dial { from: at, .. } if !self.alive[at] => {}
            Event::Open { at, to, link } => {
                self.open[at].push(to);
                let (compression, peer_wish) = (self.compression[at], self.compression[to].wish());
                let terms = Terms { max_msg_size: usize::MAX, compression, peer_wish };
                self.engines[at].opened(to, NewLink { link, backend: "simulated", terms });
            }
            Event::Dial { from, to } if self.cables[from].contains_key(&to) => {}
            Event::Dial { from, to } => match self.listens(to).then(|| self.engines[to].admit(from)) {
                Some(Ok(())) => self.lay_cable(from.min(to), from.max(to)),
                Some(Err(Denial::Leaving)) => self.failed_dials.push((from, to, Unreachable::Left)),
                _ => self.failed_dials.push((from, to, Unreachable::Gone("nobody answers".into()))),
            },
        }
    }

    /// Lets that moment pass. Says whether anything waited for it.
    pub fn let_time_pass(&mut self) -> bool {
        let waited = !self.failed_dials.is_empty();
        self.failed_dials.drain(..).for_each(|(from, to, why)| self.engines[from].unreachable(to, why));
        waited
    }

    fn lay_cable(&mut self, low: Rank, high: Rank) {
        let mut cable = Cable::new(self.random.fork());
        self.corruption.inspect(|&one_in| cable.corrupt(one_in));
        let cable = Arc::new(Mutex::new(cable));
        for ((at, to), link) in [(low, high), (high, low)].into_iter().zip(Cable::ends(&cable)) {
            self.cables[at].insert(to, cable.clone());
            self.events.push(Event::Open { at, to, link });
        }
    }

    pub fn trace(&self) -> u64 {
        self.cables.iter().flat_map(BTreeMap::values).fold(0, |trace, cable| trace.rotate_left(7) ^ lock(cable).trace)
    }
}
