//! The simulated ranks' executors, and the links between them as they are dialled, opened and lost.

use std::{
    cell::Cell,
    collections::BTreeMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use fastrand::Rng;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::faults::{Fault, TIMEOUT};
use crate::{
    Rank,
    memory::Arena,
    progress::{ConnectorCommand, Engine, EngineConfig, Hosts, LinkEvents, NewLink, Pace, simulated},
    protocol::{Denial, Terms, Timing, Unreachable},
    sync::lock,
    transport::{
        Link,
        simulated::{Cable, EveryRank},
    },
    wire::{Codec, Compression},
};

/// Moves on whenever it is read, so far that links seem slow, and what is measured replays.
fn clock() -> Instant {
    thread_local!(static NOW: Cell<Instant> = Cell::new(Instant::now()));
    NOW.replace(NOW.get() + Duration::from_millis(15))
}

thread_local! {
    /// The ticks of this thread's simulations. Unlike `clock`, it stands still while ranks move.
    static TICKS: Cell<usize> = const { Cell::new(0) };
}

const TICK: Duration = Duration::from_millis(250);
const TIMING: Timing = Timing {
    peer_timeout: TICK.saturating_mul(TIMEOUT as u32),
    stall_warning: Duration::from_secs(8),
    shutdown_timeout: Duration::MAX,
    clock: || TICK * TICKS.get() as u32,
};

/// A step of a connection. Each end of a link learns in its own time that it is open.
enum Event {
    Dial { from: Rank, to: Rank },
    Probe { from: Rank, to: Rank },
    Open { at: Rank, to: Rank, link: Box<dyn Link> },
}

pub struct Network {
    random: Rng,
    corruption: Option<usize>,
    compression: Vec<Compression>,
    pub engines: Vec<Arc<Engine>>,
    dials: Vec<UnboundedReceiver<ConnectorCommand>>,
    events: Vec<Event>,
    /// Dials that have failed. The connector gives notices a moment to arrive before it reports one.
    failed_dials: Vec<(Rank, Rank, Unreachable)>,
    /// What a stop or a partition holds up, each with the ticks for which a dial has waited.
    held: Vec<(Event, usize)>,
    /// By rank and peer. The lower rank has end 0.
    cables: Vec<BTreeMap<Rank, Arc<Mutex<Cable>>>>,
    open: Vec<Vec<Rank>>,
    alive: Vec<bool>,
    /// Until which tick each rank is stopped.
    stopped_until: Vec<usize>,
    /// The ranks on one side of each partition, and the tick at which it heals.
    partitions: Vec<(Vec<Rank>, usize)>,
    /// The links are in memory. Otherwise they stand for sockets, and may not be used under the executor's lock.
    is_in_memory: bool,
    backgrounds: Vec<Arc<Background>>,
}

/// The background thread of one rank.
struct Background {
    engine: Weak<Engine>,
    is_in_turn: AtomicBool,
    is_between_turns: AtomicBool,
}

impl Background {
    fn work(&self, engine: &Engine) {
        if !self.is_in_turn.swap(true, Ordering::Relaxed) {
            self.is_between_turns.store(simulated::work_after_nap(engine), Ordering::Relaxed);
            self.is_in_turn.store(false, Ordering::Relaxed);
        }
    }

    /// A thread is inside a link's system call. If it `interrupts`, this one takes a turn meanwhile.
    fn beside_call(&self, interrupts: bool) {
        if let Some(engine) = self.engine.upgrade() {
            assert!(!simulated::is_locked(&engine), "a link makes a system call under the executor's lock");
            interrupts.then(|| self.work(&engine));
        }
    }
}

impl Network {
    /// A job that has just formed, with its overlay open.
    pub fn new(hosts: &Hosts, mut random: Rng, corruption: Option<usize>, shutdown_timeout: Option<Duration>) -> Self {
        let size = hosts.of_rank.len();
        let eager_limit = [None, None, Some(0), Some(100)][random.usize(..4)];
        let pace = Pace::simulated(random.usize(..3) * size);
        let arena = Arc::new(Arena::new(0));
        let start = |rank| {
            let (dials, requests) = unbounded_channel();
            let config = EngineConfig {
                rank,
                size,
                arena: arena.clone(),
                eager_limit,
                oversubscribed: false,
                hosts: hosts.clone(),
                timing: Timing { shutdown_timeout: shutdown_timeout.unwrap_or(Duration::MAX), ..TIMING },
                shared_queue: Some(Arc::new(EveryRank(size))),
                dials,
            };
            (Arc::new(Engine::new(config, pace, clock).unwrap()), requests)
        };
        let (engines, dials): (Vec<_>, _) = (0..size).map(start).unzip();
        let distances = (0..usize::BITS).map(|power| 1 << power).take_while(|&distance| distance < size);
        let overlay = distances
            .flat_map(|distance| (0..size).map(move |from| Event::Dial { from, to: (from + distance) % size }));
        let level = if Codec::IS_BUILT { Compression::Level(1) } else { Compression::Auto };
        let compression = (0..size).map(|_| [Compression::Off, Compression::Auto, level][random.usize(..3)]).collect();
        let background =
            |engine| Arc::new(Background { engine, is_in_turn: false.into(), is_between_turns: false.into() });
        let mut network = Self {
            compression,
            is_in_memory: random.bool(),
            backgrounds: engines.iter().map(Arc::downgrade).map(background).collect(),
            random,
            corruption,
            engines,
            dials,
            events: overlay.collect(),
            failed_dials: Vec::new(),
            cables: vec![BTreeMap::new(); size],
            open: vec![Vec::new(); size],
            alive: vec![true; size],
            held: Vec::new(),
            stopped_until: vec![0; size],
            partitions: Vec::new(),
        };
        while network.is_connecting() {
            network.connect();
        }
        network
    }

    pub fn is_alive(&self, rank: Rank) -> bool {
        self.alive[rank]
    }

    pub fn is_running(&self, rank: Rank) -> bool {
        self.alive[rank] && self.stopped_until[rank] <= TICKS.get()
    }

    pub fn has_ended(&self) -> bool {
        !(0..self.engines.len()).any(|rank| self.listens(rank))
    }

    fn are_apart(&self, rank: Rank, other: Rank) -> bool {
        self.partitions.iter().any(|(side, _)| side.contains(&rank) != side.contains(&other))
    }

    pub fn suffer(&mut self, fault: &Fault) {
        match fault {
            Fault::Crash(rank) => self.kill(*rank),
            Fault::Stop(ranks, ticks) => ranks.iter().for_each(|&rank| self.stopped_until[rank] = TICKS.get() + ticks),
            Fault::Partition(side, ticks) => {
                self.partitions.push((side.clone(), TICKS.get() + ticks));
                self.sever_cables();
            }
        }
    }

    fn sever_cables(&mut self) {
        for (rank, cables) in self.cables.iter().enumerate() {
            cables.iter().for_each(|(&peer, cable)| lock(cable).is_severed = self.are_apart(rank, peer));
        }
    }

    /// Ranks that resume read their links before their next tick, or after it.
    pub fn tick(&mut self) {
        TICKS.set(TICKS.get() + 1);
        if self.partitions.extract_if(.., |(_, heals)| *heals <= TICKS.get()).count() > 0 {
            self.sever_cables();
        }
        for rank in 0..self.engines.len() {
            if self.is_running(rank) && (self.stopped_until[rank] < TICKS.get() || self.random.bool()) {
                self.engines[rank].tick();
            }
        }
        for (event, waited) in std::mem::take(&mut self.held) {
            match event {
                _ if !self.holds(&event) => self.events.push(event),
                Event::Dial { from, to } if waited == TIMEOUT => {
                    self.failed_dials.push((from, to, Unreachable::Silent("it did not answer in time".into())));
                }
                Event::Probe { .. } if waited == TIMEOUT / 2 => {}
                Event::Dial { from, .. } | Event::Probe { from, .. } if self.is_running(from) => {
                    self.held.push((event, waited + 1))
                }
                _ => self.held.push((event, waited)),
            }
        }
    }

    fn holds(&self, event: &Event) -> bool {
        let is_stopped = |rank: Rank| self.alive[rank] && !self.is_running(rank);
        match *event {
            Event::Open { at, .. } => is_stopped(at),
            Event::Dial { from, to } | Event::Probe { from, to } => {
                is_stopped(from) || is_stopped(to) || self.are_apart(from, to)
            }
        }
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
        let is_working = self.backgrounds[rank].is_between_turns.load(Ordering::Relaxed);
        self.is_running(rank)
            && (is_working || simulated::has_alarm(&self.engines[rank]) || self.open[rank].iter().any(is_ready))
            && self.listens(rank)
    }

    /// No background thread takes another turn, even beside a link's call.
    pub fn stop_backgrounds(&self) {
        self.backgrounds.iter().for_each(|background| background.is_in_turn.store(true, Ordering::Relaxed));
    }

    pub fn work(&mut self, rank: Rank) {
        self.backgrounds[rank].work(&self.engines[rank]);
    }

    pub fn is_connecting(&mut self) -> bool {
        for (from, dials) in self.dials.iter_mut().enumerate() {
            self.events.extend(std::iter::from_fn(|| dials.try_recv().ok()).map(|request| match request {
                ConnectorCommand::Dial(to) => Event::Dial { from, to },
                ConnectorCommand::Probe(to) => Event::Probe { from, to },
                ConnectorCommand::Survey(_) => unreachable!("surveys are tested over real sockets"),
            }));
        }
        !self.events.is_empty()
    }

    /// Takes one connection one step further.
    pub fn connect(&mut self) {
        match self.events.swap_remove(self.random.usize(..self.events.len())) {
            Event::Open { at, .. } | Event::Dial { from: at, .. } | Event::Probe { from: at, .. }
                if !self.alive[at] => {}
            Event::Dial { from, to } if self.cables[from].contains_key(&to) => {}
            event if self.holds(&event) => self.held.push((event, 0)),
            Event::Probe { to, .. } if self.listens(to) => {}
            Event::Probe { from, to } => self.engines[from].exited(to),
            Event::Open { at, to, link } => {
                self.open[at].push(to);
                let (compression, peer_policy) = (self.compression[at], self.compression[to].policy());
                let terms = Terms { max_msg_size: usize::MAX, compression, peer_policy };
                self.engines[at].opened(to, NewLink { link, backend: "simulated", terms });
            }
            Event::Dial { from, to } => match self.listens(to).then(|| self.engines[to].admit(from)) {
                Some(Ok(())) => self.lay_cable(from.min(to), from.max(to)),
                Some(Err(Denial::Leaving)) => self.failed_dials.push((from, to, Unreachable::Left)),
                Some(Err(Denial::Departed)) => self.failed_dials.push((from, to, Unreachable::Dismissed)),
                _ => self.failed_dials.push((from, to, Unreachable::Gone("nobody answers".into()))),
            },
        }
    }

    /// Lets that moment pass. Says whether anything waited for it.
    pub fn report_failed_dials(&mut self) -> bool {
        let failed = std::mem::take(&mut self.failed_dials).into_iter();
        let (due, held): (Vec<_>, _) = failed.partition(|&(from, ..)| self.is_running(from));
        self.failed_dials = held;
        due.into_iter().map(|(from, to, why)| self.engines[from].unreachable(to, why)).count() > 0
    }

    fn lay_cable(&mut self, low: Rank, high: Rank) {
        let cable = Arc::new(Mutex::new(Cable::new(self.random.fork(), self.corruption)));
        let hook = |rank: Rank| {
            let background = self.backgrounds[rank].clone();
            (!self.is_in_memory).then(|| Box::new(move |interrupts| background.beside_call(interrupts)) as _)
        };
        for ((at, to), link) in [(low, high), (high, low)].into_iter().zip(Cable::ends(&cable, [low, high].map(hook))) {
            self.cables[at].insert(to, cable.clone());
            self.events.push(Event::Open { at, to, link });
        }
    }

    pub fn trace(&self) -> u64 {
        self.cables.iter().flat_map(BTreeMap::values).fold(0, |trace, cable| trace.rotate_left(7) ^ lock(cable).trace)
    }
}
