//! Whole jobs over [modelled links](super::modelled), to see how long they take where no machine is large enough.

use std::{
    sync::{Arc, Mutex, atomic::Ordering},
    task::{Context, Waker},
    time::Duration,
};

use futures::{FutureExt, future::LocalBoxFuture};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{
    Woken,
    modelled::{End, Fabric, Medium, News},
    network::{TIMING, clock},
};
use crate::{
    Communicator, Rank,
    collective::CutOvers,
    memory::{Arena, heap_in_use},
    progress::{ConnectorCommand, Engine, EngineConfig, Hosts, LinkEvents, NewLink, Pace, simulated},
    protocol::Terms,
    sync::lock,
    wire::{Compression, CompressionPolicy},
};

/// Its ranks are numbered host by host. A link opens the moment that it is needed.
pub struct TimedJob {
    fabric: Arc<Mutex<Fabric>>,
    pub engines: Vec<Arc<Engine>>,
    dials: Vec<UnboundedReceiver<ConnectorCommand>>,
    pub worlds: Vec<Communicator>,
    /// The most heap that the process has had in use, as seen now and then.
    pub peak_heap: usize,
}

impl TimedJob {
    pub fn new(hosts: usize, ranks_per_host: usize, network: Medium) -> Self {
        let size = hosts * ranks_per_host;
        let of_rank = Vec::from_iter((0..size).map(|rank| rank / ranks_per_host));
        let (fabric, arena) = (Fabric::new(network, of_rank.clone()), Arc::new(Arena::new(0)));
        let start = |rank| {
            let (dials, requests) = unbounded_channel();
            let config = EngineConfig {
                rank,
                size,
                arena: arena.clone(),
                eager_limit: None,
                oversubscribed: false,
                hosts: Hosts { of_rank: of_rank.clone(), ..Hosts::default() },
                member: None,
                timing: TIMING,
                shared_queue: Some(Arc::new(News(fabric.clone(), rank))),
                dials,
            };
            (Arc::new(Engine::new(config, [Pace::simulated(0); 2], clock).unwrap()), requests)
        };
        let (engines, dials): (Vec<_>, _) = (0..size).map(start).unzip();
        let worlds = engines.iter().map(|engine| Communicator::new(engine.clone(), CutOvers::default())).collect();
        Self { fabric, engines, dials, worlds, peak_heap: 0 }
    }

    /// Starts `program` on all ranks at once, and returns how long the last has taken.
    pub fn time(&mut self, program: impl AsyncFn(&Communicator)) -> Duration {
        let (worlds, began) = (self.worlds.clone(), lock(&self.fabric).now);
        let mut programs: Vec<Option<LocalBoxFuture<()>>> =
            worlds.iter().map(|it| Some(program(it).boxed_local())).collect();
        let woken = Vec::from_iter(worlds.iter().map(|_| Arc::new(Woken(true.into()))));
        let (mut ended, mut steps) = (began, 0);
        lock(&self.fabric).signalled.extend(0..worlds.len());
        loop {
            let Some(rank) = self.next_signalled() else {
                assert!(programs.iter().all(Option::is_none), "the job hangs");
                return ended - began;
            };
            steps += 1;
            if steps % (8 * worlds.len()).max(1000) == 0 {
                self.peak_heap = self.peak_heap.max(heap_in_use());
            }
            loop {
                while simulated::work_after_nap(&self.engines[rank]) {}
                self.connect(rank);
                let Some(program) = programs[rank].as_mut().filter(|_| woken[rank].0.swap(false, Ordering::Relaxed))
                else {
                    break;
                };
                if program.poll_unpin(&mut Context::from_waker(&Waker::from(woken[rank].clone()))).is_ready() {
                    (programs[rank], ended) = (None, lock(&self.fabric).now);
                }
            }
        }
    }

    fn next_signalled(&self) -> Option<Rank> {
        let fabric = &mut *lock(&self.fabric);
        while fabric.signalled.is_empty() && fabric.advance() {}
        fabric.signalled.pop()
    }

    fn connect(&mut self, rank: Rank) {
        while let Ok(command) = self.dials[rank].try_recv() {
            if let ConnectorCommand::Dial(peer) = command
                && lock(&self.fabric).lay(rank, peer)
            {
                self.engines[peer].admit(rank).expect("no rank leaves");
                for (at, to) in [(rank, peer), (peer, rank)] {
                    let terms = Terms {
                        max_msg_size: usize::MAX,
                        compression: Compression::Off,
                        peer_policy: CompressionPolicy::Never,
                    };
                    let link = Box::new(End(self.fabric.clone(), (at, to)));
                    self.engines[at].opened(to, NewLink { link, backend: "modelled", terms });
                    lock(&self.fabric).signalled.push(at);
                }
            }
        }
    }
}
