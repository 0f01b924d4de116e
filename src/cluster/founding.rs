//! Founding a cluster: the seekers gather at the one that started first, and pledge themselves to its first epoch.
//!
//! A pledge keeps a process out of any other cluster until it knows what has become of this one. So two clusters never
//! count the same process towards their `min_size`, even if the founder dies or a partition begins halfway.

use std::{cell::RefCell, sync::Arc, time::Duration};

use futures::future::join_all;

use super::{Applicants, NoAnswer, Node};
use crate::{
    protocol::Floor,
    wire::cluster::{ClusterId, EpochRecord, MemberRecord, Position, ProcessId, Proposal, Question, Reply},
};

#[derive(Clone)]
struct Pledge {
    founder: ProcessId,
    epoch: Arc<EpochRecord>,
    /// The founder has gone, so this process can learn the outcome only from the others.
    is_orphaned: bool,
}

#[derive(Default)]
struct State {
    /// The earliest seeker that has called lately, and when.
    caller: Option<(Arc<MemberRecord>, Duration)>,
    /// Where this process gathers, once it has found no cluster. That may be itself.
    founder: Option<Arc<MemberRecord>>,
    pledge: Option<Pledge>,
}

#[derive(Default)]
pub struct Founding(RefCell<State>);

impl Founding {
    /// Takes note of a seeker that has called, and returns the earliest that this one knows.
    pub fn meet(&self, node: &Node, caller: Option<Arc<MemberRecord>>) -> Arc<MemberRecord> {
        let (mut state, now) = (self.0.borrow_mut(), node.network.now());
        state.caller.take_if(|(_, called)| now - *called > 3 * node.hold());
        if let Some(caller) =
            caller.filter(|it| state.caller.as_ref().is_none_or(|(known, _)| it.process <= known.process))
        {
            state.caller = Some((caller, now));
            node.wake();
        }
        let known = state.caller.iter().map(|(caller, _)| caller).chain(&state.founder).cloned();
        known.chain([node.own()]).min_by_key(|seeker| seeker.process).expect("it knows itself")
    }

    pub fn is_pledged(&self) -> bool {
        self.0.borrow().pledge.is_some()
    }

    /// A seed is in a cluster.
    pub fn stop(&self, node: &Node) {
        self.gather_at(node, None);
    }

    fn gather_at(&self, node: &Node, founder: Option<Arc<MemberRecord>>) {
        self.0.borrow_mut().founder = founder;
        node.wake();
    }

    /// For about one hold: gathers at the earliest seeker that answers, which may be this one. Fails if that refuses it.
    pub async fn take_part(
        &self,
        node: &Node<'_>,
        applicants: &Applicants,
        mut seekers: Vec<Arc<MemberRecord>>,
        tries: u32,
    ) -> Result<(), String> {
        let (own, mut gone) = (node.own(), Vec::new());
        seekers.push(self.meet(node, None));
        while let Some(first) =
            seekers.iter().filter(|it| !gone.contains(&it.process)).min_by_key(|it| it.process).cloned()
            && first.process < own.process
        {
            self.gather_at(node, Some(first.clone()));
            let question = Question::Join { from: own.clone(), cluster: None, is_returning: false };
            let has_earlier = || self.meet(node, None).process < first.process;
            let answer = tokio::select! {
                biased;
                answer = node.ask(&first, &question) => answer,
                () = node.until(has_earlier) => return Ok(()),
            };
            match answer {
                Ok(Reply::Seeking { first: earlier }) if earlier.process < first.process => {
                    seekers.push(earlier);
                    continue;
                }
                Ok(Reply::At { position }) => node.learn(position),
                Ok(Reply::Refused { why }) => return Err(why),
                Ok(Reply::Renew) => node.renew().await,
                Ok(_) => {}
                Err(_) => {
                    gone.push(first.process);
                    self.0.borrow_mut().caller.take_if(|(caller, _)| caller.process == first.process);
                    continue;
                }
            }
            return Ok(());
        }
        self.gather_at(node, Some(own.clone()));
        let is_enough = || applicants.all(node).len() + 1 >= node.config.min_size;
        let is_first = || self.meet(node, None).process == own.process;
        // At first the seeds are likely to be starting too, and are asked again soon.
        let patience = node.hold().min(Duration::from_millis(10 << tries.min(16)));
        node.within(patience, node.until(|| is_enough() || !is_first())).await;
        if is_enough() && is_first() && !self.is_pledged() {
            self.found(node, applicants).await;
        }
        Ok(())
    }

    async fn found(&self, node: &Node<'_>, applicants: &Applicants) {
        let (own, mut others) = (node.own(), applicants.all(node));
        others.truncate(Floor::MOST_MEMBERS - 1);
        let mut members = Vec::from_iter(others.iter().chain([&own]).cloned());
        // So `web-10` follows `web-9`.
        members.sort_by(|one, other| (one.name.len(), &one.name).cmp(&(other.name.len(), &other.name)));
        let (cluster, (departed, leavers)) = (ClusterId { number: node.network.random() }, Default::default());
        let group = Floor::FIRST;
        let epoch = Arc::new(EpochRecord {
            cluster,
            number: 1,
            group,
            committed: false,
            members,
            holders: 0,
            departed,
            leavers,
        });
        self.answer_pledge(node, own.process, epoch.clone());
        let question = Question::Pledge { founder: own.process, epoch: epoch.clone() };
        let answers = join_all(others.iter().map(|other| node.ask(other, &question))).await;
        let failed = others.iter().zip(answers).filter(|(_, answer)| !matches!(answer, Ok(Reply::Yes)));
        let failed = Vec::from_iter(failed.map(|(other, _)| other.rank));
        if failed.is_empty() {
            node.learn(Position { epoch, step: 0 });
        }
        applicants.remove(node, |rank| failed.is_empty() || failed.contains(&rank));
        self.release(node);
    }

    fn release(&self, node: &Node) {
        self.0.borrow_mut().pledge = None;
        node.wake();
    }

    /// Ends once this process has no pledge, or is a member by it.
    pub async fn await_outcome(&self, node: &Node<'_>) {
        for tries in 0.. {
            let pledge = self.0.borrow().pledge.clone().filter(|_| node.position().is_none());
            let Some(Pledge { founder, epoch, is_orphaned }) = pledge else { return };
            let (own, question) = (node.own(), &Question::IsFounded { cluster: epoch.cluster });
            let is_asked =
                |it: &&Arc<MemberRecord>| it.process != own.process && (it.process == founder) != is_orphaned;
            let answers =
                join_all(epoch.members.iter().filter(is_asked).map(|member| node.ask(member, question))).await;
            // The founder may have given that one up, and come with another.
            if self.0.borrow().pledge.as_ref().is_none_or(|pledge| pledge.epoch.cluster != epoch.cluster) {
                continue;
            }
            let is_open = answers.iter().any(|answer| matches!(answer, Ok(Reply::Wait) | Err(NoAnswer::Silent(_))));
            let has_lost_founder = !is_orphaned && answers.iter().any(Result::is_err);
            if let Some(position) = answers.into_iter().find_map(|answer| match answer {
                Ok(Reply::At { position }) => Some(position),
                _ => None,
            }) {
                node.learn(position);
            } else if is_open {
                node.back_off(tries).await;
                continue;
            } else if has_lost_founder {
                self.0.borrow_mut().pledge.iter_mut().for_each(|pledge| pledge.is_orphaned = true);
                node.wake();
                continue;
            }
            return self.release(node);
        }
    }

    pub async fn answer_join(&self, node: &Node<'_>, applicants: &Applicants, from: Arc<MemberRecord>) -> Reply {
        let own = node.own();
        let elsewhere = || match node.position() {
            Some(position) if position.epoch.member(from.process).is_some() => Some(Reply::At { position }),
            Some(_) => Some(Reply::No),
            None => Some(self.meet(node, None)).filter(|first| *first != own).map(|first| Reply::Seeking { first }),
        };
        if elsewhere().is_none() {
            if let Err(reply) = applicants.add(node, &from).await {
                return reply;
            }
            node.within(node.hold(), node.until(|| elsewhere().is_some() || !applicants.contains(&from))).await;
        }
        elsewhere().inspect(|_| applicants.remove(node, |rank| rank == from.rank)).unwrap_or(Reply::Wait)
    }

    pub fn answer_pledge(&self, node: &Node, founder: ProcessId, epoch: Arc<EpochRecord>) -> Reply {
        let mut state = self.0.borrow_mut();
        // A founder that makes a second epoch has given up its first.
        let is_free = state.pledge.as_ref().is_none_or(|pledge| pledge.founder == founder);
        let is_wanted =
            state.founder.as_ref().is_some_and(|it| it.process == founder) && epoch.members.contains(&node.own());
        if !is_free || !is_wanted || node.position().is_some() {
            return Reply::No;
        }
        // So that a member which learns of the founding first can link to this one at once.
        let proposal = Proposal { id: 0, by: 0, epoch: 0, members: epoch.members.clone(), arrivals: Vec::new() };
        state.pledge = Some(Pledge { founder, epoch, is_orphaned: false });
        node.change(|cluster| cluster.hold(Arc::new(proposal)));
        Reply::Yes
    }

    pub async fn answer_is_founded(&self, node: &Node<'_>, cluster: ClusterId) -> Reply {
        let reply = || match (node.position(), &self.0.borrow().pledge) {
            (Some(position), _) if position.epoch.cluster == cluster => Reply::At { position },
            (_, Some(pledge)) if pledge.epoch.cluster == cluster && !pledge.is_orphaned => Reply::Wait,
            _ => Reply::No,
        };
        node.within(node.hold(), node.until(|| reply() != Reply::Wait)).await;
        reply()
    }
}
