//! The program of a simulated member, and the cluster of them that a test plays with.

use std::{cell::RefCell, hash::BuildHasher, rc::Rc, time::Duration};

use futures::{StreamExt, future::join};
use rustc_hash::FxBuildHasher;

use super::{
    connector::Connector,
    history::{History, State},
    process::{Life, Process},
    world::{Net, Started, TIMEOUT, TIMING, World},
};
use crate::{
    Builder, Cluster, Data, Epoch, ErrorKind, Result,
    cluster::Config,
    collective::CutOvers,
    protocol::{Floor, Standing},
    simulator::random_cut_overs,
};

/// For all to be back in step once nothing more befalls them.
const PATIENCE: Duration = TIMEOUT.saturating_mul(12);
/// The words of a state. Under low cut-overs it is handed over in parts.
const WORDS: usize = 40;

#[derive(Clone, Copy)]
pub struct Habits {
    cut_overs: CutOvers,
    /// The longest that a member computes in a step.
    pub step_time: Duration,
    /// One vote in so many is against.
    pub votes_against: usize,
}

struct Program {
    net: Rc<Net>,
    own: Rc<Process>,
    history: Rc<RefCell<History>>,
    habits: Habits,
}

impl Program {
    async fn run(&self, cluster: Cluster) {
        let mut requests = cluster.requests::<u64>(0);
        let serve = async {
            while let Some((request, responder)) = requests.next().await {
                self.own.clock.sleep(self.net.latency()).await;
                responder.reply([!request.data[0]]);
            }
        };
        join(self.take_steps(&cluster), serve).await;
    }

    async fn take_steps(&self, cluster: &Cluster) {
        let (mut epoch, mut state, mut random) = (cluster.epoch(), State::default(), self.net.fork());
        loop {
            self.history.borrow_mut().enter(&self.net, &self.own, &epoch);
            let outcome = self.step(&epoch, state).await;
            if let Err(error) = &outcome {
                self.net.note(format!("{}: {error}", self.own.name));
                self.history.borrow_mut().failed_steps += 1;
            }
            let time = self.habits.step_time.mul_f64(random.f64().powi(4)) + self.own.hangs_for.take();
            self.own.clock.sleep(time).await;
            let (to, number) = (&epoch.members[random.usize(..epoch.members.len())].name, random.u64(..));
            let request = cluster.request::<u64>(to, 0, [number]);
            let check = |reply: Result<Data<u64>>| match reply {
                Ok(reply) => assert_eq!(reply, [!number]),
                Err(_) => self.history.borrow_mut().failed_requests += 1,
            };
            if self.own.is_to_leave.get() && outcome.is_ok() {
                check(request.await);
                self.net.note(format!("{} leaves", self.own.name));
                return cluster.leave().await.unwrap();
            }
            let ok = outcome.is_ok() && random.usize(..self.habits.votes_against) > 0;
            let (advanced, reply) = join(cluster.advance(ok), request).await;
            let (committed, next) = advanced.unwrap();
            check(reply);
            if next.number != epoch.number {
                let names = Vec::from_iter(next.members.iter().map(|member| &*member.name));
                let (name, number, newcomers) = (&self.own.name, next.number, &next.newcomers);
                self.net.note(format!("{name}: {committed}, epoch {number} of {names:?}, new {newcomers:?}"));
            }
            assert!(ok || !committed, "a step has committed against this member's vote");
            assert!(next.number >= epoch.number + u64::from(!committed));
            if committed {
                state = outcome.unwrap();
                self.history.borrow_mut().commit(&self.own, state);
            }
            // What a member held before it was put out is of no more use.
            if next.newcomers.contains(&next.world.rank()) {
                state = State::default();
            }
            epoch = next;
        }
    }

    async fn step(&self, epoch: &Epoch, State { steps, hash }: State) -> Result<State> {
        let words = epoch.hand_over(Vec::from_iter([steps, hash].repeat(WORDS / 2))).await?;
        assert_eq!(words[..], words[..2].repeat(WORDS / 2));
        let all = epoch.world.allgather([words[0], words[1], epoch.number]).await?;
        assert!(all.iter().all(|theirs| *theirs == all[0]), "the members of one epoch hold {all:?}");
        Ok(State { steps: words[0] + 1, hash: FxBuildHasher.hash_one((words[1], epoch.number, &epoch.members)) })
    }
}

pub struct Simulation {
    pub world: World,
    pub history: Rc<RefCell<History>>,
    pub habits: Habits,
    /// The error of each process that has failed to join.
    pub refusals: Rc<RefCell<Vec<(String, ErrorKind)>>>,
    ports_used: usize,
}

impl Simulation {
    pub fn new(seed: u64) -> Self {
        let mut world = World::new(seed);
        let (cut_overs, step_time) = (random_cut_overs(&mut world.random), TIMEOUT / 4);
        let (habits, (history, refusals)) = (Habits { cut_overs, step_time, votes_against: 30 }, Default::default());
        Self { world, history, habits, refusals, ports_used: 0 }
    }

    /// A process that joins, but never founds.
    pub fn add(&mut self, name: &str, host: usize) -> Rc<Process> {
        self.start(name, host, None, Floor::MOST_MEMBERS)
    }

    pub fn start(&mut self, name: &str, host: usize, port: Option<usize>, min_size: usize) -> Rc<Process> {
        self.ports_used += 1;
        let Started { process: own, commands, arrivals, joined: (report, joined) } =
            self.world.start(name, host, port.unwrap_or(self.ports_used));
        let (net, refusals) = (self.world.net.clone(), self.refusals.clone());
        let connector = Connector { net: net.clone(), own: own.clone(), introductions: 0.into() };
        let config = Config { min_size, join_timeout: Duration::MAX, timing: TIMING };
        self.world.spawn(&own, connector.run(config, commands, arrivals, report));
        let program = Program { net, own: own.clone(), history: self.history.clone(), habits: self.habits };
        self.world.spawn(&own, async move {
            let own = &program.own;
            match joined.await.unwrap() {
                Ok(()) => program.run(Cluster::new(own.engine.clone(), program.habits.cut_overs, Builder::new())).await,
                Err(error) => refusals.borrow_mut().push((own.address.clone(), error.kind())),
            }
        });
        own
    }

    /// Says whether `condition` came to hold in that time.
    pub fn run_until(&mut self, time: Duration, condition: impl Fn(&Self) -> bool) -> bool {
        let end = self.world.net.now() + time;
        while !condition(self) {
            match end.checked_sub(self.world.net.now()).filter(|left| !left.is_zero()) {
                Some(left) => self.world.advance(left),
                None => return false,
            }
        }
        true
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    /// For up to so many moves, which is how a fault comes to fall in the middle of things.
    pub fn run_some_moves(&mut self, most: usize) {
        let end = self.world.moves + self.world.random.usize(..most);
        self.run_until(TIMEOUT, |it| it.world.moves >= end);
    }

    pub fn members(&self) -> Vec<Rc<Process>> {
        self.world.net.alive().into_iter().filter(|process| process.standing() == Standing::Member).collect()
    }

    pub fn steps(&self) -> usize {
        self.history.borrow().steps()
    }

    /// Says whether all processes come to be in one epoch, and commit steps there.
    pub fn settles_within(&mut self, time: Duration) -> bool {
        let (mut since, end) = (None, self.world.net.now() + time);
        while self.world.net.now() < end {
            self.run_for(TIMEOUT / 16);
            let (alive, history) = (self.world.net.alive(), self.history.borrow());
            let is_whole = alive.len() == history.latest_epoch().1.len() && self.members().len() == alive.len();
            let is_calm = |it: &Rc<Process>| !it.is_to_leave.get() && it.engine.lock().protocol.membership.is_whole();
            match since.filter(|&(_, losses)| is_whole && alive.iter().all(is_calm) && losses == history.losses) {
                Some((steps, _)) if history.steps() >= steps + 2 => return true,
                Some(_) => {}
                None => since = Some((history.steps(), history.losses)),
            }
        }
        false
    }

    pub fn settle(&mut self) {
        assert!(self.settles_within(PATIENCE), "the cluster does not come to rest: {}", self.describe());
    }

    pub fn describe(&self) -> String {
        let of = |process: &Rc<Process>| {
            let protocol = &mut process.engine.lock().protocol;
            let (rank, mut cluster) = (protocol.rank, protocol.cluster());
            let (epochs, membership) = cluster.state();
            let (at, mut status) = (epochs.position.as_ref().map(|at| at.id()), epochs.status(membership));
            status.accepted = None;
            format!("\n{} is {rank}, {:?} at {at:?}: {status:?}", process.name, epochs.standing)
        };
        self.world.net.alive().iter().map(of).collect()
    }

    /// Checks that nothing is kept of those that have gone. Then all leave.
    pub fn end(mut self) {
        self.run_for(TIMING.longest_break() + TIMEOUT / 8);
        let alive = self.world.net.alive();
        for process in &alive {
            let protocol = &mut process.engine.lock().protocol;
            let kept = [protocol.channels.ranks().len(), protocol.membership.members.ranks().len() + 1];
            assert!(kept.iter().all(|&kept| kept <= alive.len()), "{} keeps {kept:?} of {}", process.name, alive.len());
            process.is_to_leave.set(true);
        }
        let have_left = |_: &Self| alive.iter().all(|process| process.life.get() == Life::Exited);
        assert!(self.run_until(PATIENCE, have_left), "not all have left: {}", self.describe());
    }
}
