//! The simulated hosts and the network between them, and whose turn it is.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    sync::{Arc, Mutex, atomic::Ordering},
    task::Context,
    time::Duration,
};

use fastrand::Rng;
use futures::{
    FutureExt,
    channel::{mpsc::unbounded, oneshot},
    future::LocalBoxFuture,
};

use super::process::{Life, Process};
use crate::{
    Rank,
    cluster::new_rank,
    memory::Arena,
    progress::{Engine, EngineConfig, Hosts, LinkEvents, Pace, simulated},
    protocol::{Timing, Unreachable},
    simulator::{Woken, network::clock},
    sync::lock,
    transport::simulated::Cable,
    wire::{
        AddressRecord, Endpoint,
        cluster::{MemberRecord, ProcessId},
    },
};

thread_local!(static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) });

pub const TIMEOUT: Duration = Duration::from_secs(4);
pub const TIMING: Timing = Timing {
    peer_timeout: TIMEOUT,
    stall_warning: Duration::from_secs(30),
    shutdown_timeout: TIMEOUT,
    clock: || NOW.get(),
};
/// How long each move takes.
const MOVE: Duration = Duration::from_micros(10);

/// Where a call ends up.
pub enum Passage {
    To(Rc<Process>),
    Refused,
    Dropped,
}

#[derive(Clone, Debug, Default)]
pub struct Partition {
    /// A number for each host's side. Any host beyond is on side 0.
    pub sides: Vec<u8>,
    /// It is a firewall that answers with resets.
    pub refuses: bool,
}

/// A cable, and the process at each end.
type Laid = (Arc<Mutex<Cable>>, [Rc<Process>; 2]);

/// What the processes share.
pub struct Net {
    random: RefCell<Rng>,
    pub links_resume: bool,
    pub processes: RefCell<Vec<Rc<Process>>>,
    /// Each rank that a process has had.
    ranks: RefCell<BTreeMap<Rank, Rc<Process>>>,
    cables: RefCell<Vec<Laid>>,
    partition: RefCell<Partition>,
    /// The addresses that the seeds stand for. Without any, those of all processes.
    pub fixed_seeds: RefCell<Vec<String>>,
    pub log: RefCell<Vec<String>>,
}

impl Net {
    pub fn now(&self) -> Duration {
        NOW.get()
    }

    pub fn fork(&self) -> Rng {
        self.random.borrow_mut().fork()
    }

    pub fn latency(&self) -> Duration {
        let mut random = self.random.borrow_mut();
        let longest = [100, 100, 1000, 20_000][random.usize(..4)];
        Duration::from_micros(random.u64(..longest))
    }

    pub fn note(&self, message: String) {
        self.log.borrow_mut().push(format!("{:.4} {message}", self.now().as_secs_f64()));
    }

    pub fn alive(&self) -> Vec<Rc<Process>> {
        self.processes.borrow().iter().filter(|process| process.is_alive()).cloned().collect()
    }

    pub fn process_that_had(&self, rank: Rank) -> Option<Rc<Process>> {
        self.ranks.borrow().get(&rank).cloned()
    }

    /// In an order of each caller's own.
    pub fn seeds(&self, caller: &Process) -> Vec<String> {
        let all = || Vec::from_iter(self.alive().iter().map(|process| process.address.clone()));
        let mut seeds = Some(self.fixed_seeds.borrow().clone()).filter(|seeds| !seeds.is_empty()).unwrap_or_else(all);
        Rng::with_seed(caller.rank() as u64).shuffle(&mut seeds);
        seeds
    }

    pub fn are_apart(&self, host: usize, other: usize) -> bool {
        let side = |host: usize| self.partition.borrow().sides.get(host).copied().unwrap_or(0);
        side(host) != side(other)
    }

    pub fn passage(&self, from: &Process, address: &str) -> Passage {
        match self.processes.borrow().iter().rfind(|process| process.address == address) {
            Some(to) if self.are_apart(from.host, to.host) && !self.partition.borrow().refuses => Passage::Dropped,
            Some(to) if to.life.get() == Life::Vanished => Passage::Dropped,
            Some(to) if to.is_alive() && !self.are_apart(from.host, to.host) => Passage::To(to.clone()),
            _ => Passage::Refused,
        }
    }

    pub fn add_cable(&self, cable: Arc<Mutex<Cable>>, ends: [Rc<Process>; 2]) {
        self.cables.borrow_mut().push((cable, ends));
    }

    /// A firewall's resets end a link that does not resume, and make some others look as if their peer had crashed.
    pub fn divide(&self, partition: Partition) {
        let (refuses, mut random) = (partition.refuses, self.fork());
        self.note(format!("{partition:?}"));
        self.partition.replace(partition);
        self.sever_cables();
        for (cable, ends) in self.cables.borrow().iter().filter(|(_, [a, b])| refuses && self.are_apart(a.host, b.host))
        {
            for at in ends.iter().filter(|at| at.life.get() == Life::Running) {
                let is_it = |laid: &(Arc<_>, _)| Arc::ptr_eq(&laid.0, cable);
                let peer = at
                    .peers
                    .borrow()
                    .iter()
                    .find_map(|(&rank, peer)| peer.cable.as_ref().is_some_and(is_it).then_some(rank));
                match peer {
                    Some(rank) if !self.links_resume || random.u8(..4) == 0 => {
                        at.engine.lost(rank, Unreachable::Lost("reset".into()))
                    }
                    peer => peer.into_iter().for_each(|rank| at.engine.disturbed(rank)),
                }
            }
        }
    }

    fn sever_cables(&self) {
        self.cables.borrow_mut().retain(|(cable, [one, other])| {
            let mut cable = lock(cable);
            cable.is_severed =
                self.are_apart(one.host, other.host) || [one, other].iter().any(|it| it.life.get() == Life::Vanished);
            !cable.is_closed(0) || !cable.is_closed(1)
        });
    }
}

struct Task {
    process: Rc<Process>,
    future: LocalBoxFuture<'static, ()>,
    woken: Arc<Woken>,
}

/// The ends of a new process that its connector and its program take.
pub struct Started {
    pub process: Rc<Process>,
    pub commands: tokio::sync::mpsc::UnboundedReceiver<crate::progress::ConnectorCommand>,
    pub arrivals: futures::channel::mpsc::UnboundedReceiver<super::process::Arrival>,
    pub joined: (oneshot::Sender<crate::Result<()>>, oneshot::Receiver<crate::Result<()>>),
}

pub struct World {
    pub net: Rc<Net>,
    pub random: Rng,
    tasks: Vec<Task>,
    running: Vec<Rc<Process>>,
    arena: Arc<Arena>,
    pub moves: usize,
}

impl World {
    pub fn new(seed: u64) -> Self {
        NOW.set(Duration::ZERO);
        let (mut random, (processes, ranks, cables, partition, fixed_seeds, log)) =
            (Rng::with_seed(seed), Default::default());
        let links_resume = random.bool();
        let net =
            Net { random: random.fork().into(), links_resume, processes, ranks, cables, partition, fixed_seeds, log };
        Self {
            net: Rc::new(net),
            random,
            tasks: Vec::new(),
            running: Vec::new(),
            arena: Arc::new(Arena::new(0)),
            moves: 0,
        }
    }

    pub fn start(&mut self, name: &str, host: usize, port: usize) -> Started {
        let (address, random) = (format!("10.0.0.{host}:{port}"), &mut self.random);
        let endpoints = vec![Endpoint { backend: "simulated".into(), address: Vec::new() }];
        let links = AddressRecord {
            endpoints,
            host: format!("host {host}"),
            peer_timeout: TIMEOUT,
            ..AddressRecord::default()
        };
        // Clocks disagree a little.
        let process =
            ProcessId { started: self.net.now().as_nanos() as u64 + random.u64(..1 << 26), nonce: random.u64(..) };
        let (rank, incarnation) = (new_rank(random.u64(..)), random.u64(..));
        let member = MemberRecord { name: name.into(), process, incarnation, rank, address: address.clone(), links };
        let ((dials, commands), (sender, arrivals)) = (tokio::sync::mpsc::unbounded_channel(), unbounded());
        let config = EngineConfig {
            rank,
            size: 64,
            arena: self.arena.clone(),
            eager_limit: None,
            oversubscribed: false,
            hosts: Hosts::default(),
            member: Some(Arc::new(member)),
            timing: TIMING,
            shared_queue: None,
            dials,
        };
        let engine = Arc::new(Engine::new(config, [Pace::simulated(random.usize(..3) * 4); 2], clock).unwrap());
        let (peers, is_working, is_to_leave, hangs_for, clock) = Default::default();
        self.net.note(format!("{name} starts at {address}"));
        let (name, life) = (name.into(), Cell::new(Life::Running));
        let process = Process {
            name,
            address,
            host,
            engine,
            life,
            peers,
            arrivals: sender,
            is_working,
            is_to_leave,
            hangs_for,
            clock,
        };
        let process = Rc::new(process);
        self.net.processes.borrow_mut().push(process.clone());
        self.running.push(process.clone());
        Started { process, commands, arrivals, joined: oneshot::channel() }
    }

    pub fn spawn(&mut self, process: &Rc<Process>, future: impl Future<Output = ()> + 'static) {
        self.tasks.push(Task {
            process: process.clone(),
            future: future.boxed_local(),
            woken: Arc::new(Woken(true.into())),
        });
    }

    pub fn has_tasks(&self, process: &Rc<Process>) -> usize {
        self.tasks.iter().filter(|task| Rc::ptr_eq(&task.process, process)).count()
    }

    /// Nothing that it has not wholly written gets anywhere.
    pub fn kill(&mut self, process: &Rc<Process>, how: Life) {
        self.net.note(format!("{} at {} is {how:?}", process.name, process.address));
        process.life.set(how);
        for (cable, ends) in self.net.cables.borrow().iter() {
            (0..2).filter(|&end| Rc::ptr_eq(&ends[end], process)).for_each(|end| lock(cable).close(end));
        }
        self.net.sever_cables();
        self.running.retain(|other| !Rc::ptr_eq(other, process));
        self.tasks.retain(|task| !Rc::ptr_eq(&task.process, process));
        simulated::drop_tasks(&process.engine);
    }

    /// Makes a move, or if nothing can, lets time pass until a timer is due, but no longer than `at_most`.
    pub fn advance(&mut self, at_most: Duration) {
        let runs = |process: &Process| process.life.get() == Life::Running;
        let is_ready = |task: &Task| runs(&task.process) && task.woken.0.load(Ordering::Relaxed);
        let tasks = (0..self.tasks.len()).filter(|&index| is_ready(&self.tasks[index])).map(Ok);
        let backgrounds = self.running.iter().filter(|it| runs(it) && it.would_wake()).cloned().map(Err);
        let mut moves = Vec::from_iter(tasks.chain(backgrounds));
        // A bias that changes now and then lets some processes get far ahead of the others.
        let favoured = (self.moves / 64).wrapping_mul(0x9e37_79b9) % moves.len().max(1);
        let chosen =
            (!moves.is_empty()).then(|| if self.random.bool() { favoured } else { self.random.usize(..moves.len()) });
        let moved = chosen.map(|chosen| match moves.swap_remove(chosen) {
            Ok(index) => {
                let Task { process, future, woken } = &mut self.tasks[index];
                woken.0.store(false, Ordering::Relaxed);
                let (process, poll) =
                    (process.clone(), future.poll_unpin(&mut Context::from_waker(&woken.clone().into())));
                poll.is_ready().then(|| self.tasks.remove(index));
                process
            }
            Err(process) => {
                process.is_working.set(simulated::work_after_nap(&process.engine));
                process
            }
        });
        let running = || self.running.iter().filter(|process| runs(process));
        let idle = || running().filter_map(|it| it.clock.until_next_timer()).fold(at_most, Duration::min);
        let time = if moved.is_some() { MOVE } else { idle() };
        NOW.set(NOW.get() + time);
        running().for_each(|process| process.clock.advance(time));
        if let Some(process) = moved {
            self.moves += 1;
            self.net.ranks.borrow_mut().entry(process.rank()).or_insert_with(|| process.clone());
            // Its connector is its last task.
            if process.engine.lock().protocol.is_closed() && self.has_tasks(&process) == 1 {
                assert_eq!(process.engine.lock().protocol.ops.live(), 0, "{} leaks an operation", process.name);
                self.kill(&process, Life::Exited);
            }
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.net.log.borrow();
            log[log.len().saturating_sub(120)..].iter().for_each(|line| eprintln!("{line}"));
            // What has panicked may have left an executor in any state.
            std::mem::forget((std::mem::take(&mut self.tasks), self.net.clone()));
        } else {
            self.running.clone().iter().for_each(|process| self.kill(process, Life::Exited));
        }
    }
}
