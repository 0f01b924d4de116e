//! A cluster's *agent*: the part of each process that finds the others, admits newcomers, and ends a step when a member
//! has gone or is leaving.
//!
//! It runs beside the connector, and asks other agents [questions](crate::wire::cluster::Question) over connections that
//! last only as long as they are used. So it works where links have been cut for good, and a cluster can go on after any
//! partition. A step in which nobody departs needs no agent.

mod admission;
mod applicants;
mod founding;
mod node;
mod recovery;
mod seeking;

use std::{convert::Infallible, future::pending, time::Duration};

use futures::future::join_all;
use tokio::select;

pub use self::node::{Config, Network, NoAnswer, Seed, new_rank};
use self::{admission::Admission, applicants::Applicants, founding::Founding, node::Node, seeking::Seeker};
use crate::{
    Result,
    progress::{Engine, LinkEvents},
    protocol::Standing,
    wire::cluster::{ClusterId, Position, Question, Reply, Request},
};

pub struct Agent<'a> {
    node: Node<'a>,
    applicants: Applicants,
    founding: Founding,
}

impl<'a> Agent<'a> {
    pub fn new(engine: &'a Engine, network: &'a dyn Network, config: Config) -> Self {
        Self {
            node: Node::new(engine, network, config),
            applicants: Applicants::default(),
            founding: Founding::default(),
        }
    }

    /// To be called on each [`News::Changed`](crate::protocol::News::Changed).
    pub fn wake(&self) {
        self.node.wake();
    }

    fn seeker(&self) -> Seeker<'_> {
        Seeker::new(&self.node, &self.applicants, &self.founding)
    }

    /// Resolves once this process is a member.
    pub async fn join(&self) -> Result<ClusterId> {
        let (node, seeker) = (&self.node, self.seeker());
        let joining = async {
            while !node.read(|epochs, _| epochs.has_been_member()) {
                let standing = node.standing();
                select! {
                    biased;
                    () = node.until(|| node.standing() != standing) => {}
                    () = self.relink(), if standing == Standing::Relinking => {}
                    refusal = seeker.seek(), if standing != Standing::Relinking => return Err(refusal),
                }
            }
            Ok(node.position().expect("it has been a member").epoch.cluster)
        };
        node.within(node.config.join_timeout, joining).await.unwrap_or_else(|| Err(seeker.timeout()))
    }

    /// Does a member's work, from when it has joined.
    pub async fn run(&self) -> Infallible {
        let node = &self.node;
        loop {
            let standing = node.standing();
            let work = async {
                match standing {
                    Standing::Member => self.serve().await,
                    Standing::Relinking => return self.relink().await,
                    Standing::Outside | Standing::Seeking => self.come_back().await,
                }
                node.engine.close();
                pending().await
            };
            select! {
                biased;
                () = node.until(|| node.standing() != standing) => {}
                () = work => {}
            }
        }
    }

    /// Ends only if this member is to leave, and cannot have the others' word for that.
    async fn serve(&self) {
        let node = &self.node;
        let is_stranded = || node.read(|epochs, membership| epochs.leaves && !epochs.has_majority(membership));
        let stranded = async {
            loop {
                node.until(is_stranded).await;
                // Even with no time to spare, a tie is given its chance.
                let patience = node.config.timing.shutdown_timeout.max(node.hold());
                if node.within(patience, node.until(|| !is_stranded())).await.is_none() {
                    return;
                }
            }
        };
        let admission = Admission::new(node, &self.applicants);
        select! {
            biased;
            never = recovery::run(node) => match never {},
            never = admission.run() => match never {},
            never = seeking::look_for_other_clusters(node) => match never {},
            () = stranded => {}
        }
    }

    async fn relink(&self) {
        let seat = self.node.read(|epochs, _| epochs.position.as_ref()?.epoch.member(epochs.own.process).cloned());
        self.node.rename(seat.expect("it is in the latest epoch")).await;
    }

    /// Asks to be admitted again, once the program shows that it does not hang. Ends if it is to leave instead.
    async fn come_back(&self) {
        let node = &self.node;
        let rejoin = async {
            node.until(|| node.read(|epochs, _| epochs.call.pending().is_some())).await;
            node.renew().await;
            let refusal = self.seeker().seek().await;
            node.change(|cluster| cluster.refuse(&refusal));
        };
        select! {
            biased;
            () = node.until(|| node.read(|epochs, _| epochs.leaves)) => {}
            () = rejoin => return,
        }
        let (own, position) = (node.own(), node.position());
        if let Some(position) = position.filter(|position| position.epoch.leavers.contains(&own.rank)) {
            node.within(node.config.timing.shutdown_timeout.max(node.hold()), self.drain(position)).await;
        }
    }

    /// Waits until the others know that this member has left, and none of their requests waits for it.
    async fn drain(&self, position: Position) {
        let (node, rank) = (&self.node, self.node.own().rank);
        let others = node.read(|epochs, membership| {
            let is_linked = |rank: &&usize| membership.members.is_linked(**rank);
            let leavers = position.epoch.leavers.iter().filter(is_linked).filter_map(|rank| epochs.directory.get(rank));
            Vec::from_iter(position.epoch.members.iter().chain(leavers).cloned())
        });
        let (question, news) = (&Question::Drain { step: position.id(), rank }, &Question::Learn { position });
        let drain = async |other| loop {
            match node.ask(other, question).await {
                Ok(Reply::Wait) => {}
                Ok(Reply::Behind) if node.ask(other, news).await.is_ok() => {}
                _ => return,
            }
        };
        join_all(others.iter().map(|other| drain(other))).await;
    }

    pub async fn answer(&self, Request { to, question }: Request) -> Reply {
        let Self { node, applicants, founding } = self;
        if to.is_some_and(|to| to != node.own().process) {
            return Reply::NotHere;
        }
        match question {
            Question::Find { from, cluster } => seeking::answer_find(node, founding, from, cluster),
            Question::Join { from, cluster: None, .. } => founding.answer_join(node, applicants, from).await,
            Question::Join { from, cluster: Some(cluster), is_returning } => {
                Admission::new(node, applicants).answer_join(from, cluster, is_returning).await
            }
            Question::Pledge { founder, epoch } => founding.answer_pledge(node, founder, epoch),
            Question::IsFounded { cluster } => founding.answer_is_founded(node, cluster).await,
            Question::Propose { cluster, proposal } => admission::answer_propose(node, cluster, proposal),
            Question::Link { proposal } => admission::answer_link(node, proposal).await,
            Question::Poll { .. } | Question::Prepare { .. } | Question::Accept { .. } => {
                recovery::answer(node, question).await
            }
            Question::Ping => Reply::Yes,
            Question::Learn { position } => {
                node.learn(position);
                Reply::Yes
            }
            Question::Drain { step, .. } if node.position().is_none_or(|known| known.id() < step) => Reply::Behind,
            Question::Drain { rank, .. } => {
                /// The end of a request is no news to an agent, and a rolling restart can afford this wait.
                const BETWEEN_LOOKS: Duration = Duration::from_millis(2);
                let drained = async {
                    while node.engine.lock().protocol.cluster().awaits(rank) {
                        node.network.sleep(BETWEEN_LOOKS).await;
                    }
                };
                node.within(node.hold(), drained).await.map_or(Reply::Wait, |()| Reply::Yes)
            }
        }
    }
}
