//! Getting applicants ready, so that admitting them costs the members nothing but a number in their next vote.
//!
//! The *leader* is the first member that is still there. It sends a proposal to the members and the applicants, has each
//! open the links that it will need, and only then votes for it. An `advance` adopts the proposal for which all vote.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};

use super::{
    Applicants, NoAnswer, Node,
    applicants::{check_fit, name_taken},
    seeking,
};
use crate::{
    Rank,
    collective::CutOvers,
    protocol::{Floor, Standing, neighbours},
    wire::cluster::{ClusterId, MemberRecord, Position, Proposal, Question, Reply},
};

/// Each takes a descriptor, beside those of the applicants that wait.
const ASKED_AT_ONCE: usize = 64;
/// So many applicants are no burden on any host.
const FEWEST_PROPOSED: usize = 16;

pub struct Admission<'a> {
    node: &'a Node<'a>,
    applicants: &'a Applicants,
}

impl<'a> Admission<'a> {
    pub fn new(node: &'a Node<'a>, applicants: &'a Applicants) -> Self {
        Self { node, applicants }
    }

    /// The step under way and the members that are still there, if this one leads them.
    fn led(&self) -> Option<(Position, Vec<Arc<MemberRecord>>)> {
        self.node.read(|epochs, membership| {
            let at = epochs.current().filter(|_| epochs.is_leader(membership))?;
            let present = at.epoch.members.iter().filter(|member| !membership.members.is_gone(member.rank));
            Some((at.clone(), present.cloned().collect()))
        })
    }

    /// The applicants that are to be proposed.
    fn wanted(&self) -> Vec<Arc<MemberRecord>> {
        let mut wanted = self.applicants.all(self.node);
        self.node.read(|epochs, membership| match epochs.current() {
            Some(at) if !wanted.is_empty() && epochs.is_leader(membership) && epochs.has_majority(membership) => {
                wanted.retain(|applicant| at.epoch.member(applicant.process).is_none());
                wanted.truncate(Floor::MOST_MEMBERS - at.epoch.members.len().min(Floor::MOST_MEMBERS));
                wanted
            }
            _ => Vec::new(),
        })
    }

    fn ready(&self) -> Vec<Arc<MemberRecord>> {
        self.node.read(|epochs, _| epochs.ready_proposal().map_or(Vec::new(), |proposal| proposal.arrivals.clone()))
    }

    pub async fn run(&self) -> Infallible {
        // After a failure it proposes half as many, in case the hosts are too busy for so many links at once.
        let (node, mut failures, mut most, mut took) = (self.node, 0, Floor::MOST_MEMBERS, Duration::ZERO);
        loop {
            let wanted = || Vec::from_iter(self.wanted().into_iter().take(most));
            let is_stale = || wanted() != self.ready();
            if self.ready().is_empty() {
                node.until(is_stale).await;
            } else if node.within(node.hold(), node.until(is_stale)).await.is_some() {
                // A new proposal voids the old, so a stream of applicants could keep each from being adopted.
                node.within(took.max(node.hold() / 10), node.until(|| self.ready().is_empty())).await;
            }
            if !is_stale() {
                continue;
            }
            node.change(|cluster| cluster.set_ready(false));
            let (arrivals, began) = (wanted(), node.network.now());
            let Some((at, members)) = self.led().filter(|_| !arrivals.is_empty()) else { continue };
            let (id, by, epoch) = (node.network.random().max(1), node.own().rank, at.epoch.number);
            let proposal = Arc::new(Proposal { id, by, epoch, members, arrivals });
            let is_outdated = || self.led().is_none_or(|(_, members)| members != proposal.members);
            tokio::select! {
                biased;
                () = node.until(is_outdated) => {}
                is_ready = self.prepare(at.epoch.cluster, &proposal) => if is_ready {
                    (failures, most, took) = (0, Floor::MOST_MEMBERS.min(2 * most), node.network.now() - began);
                    node.change(|cluster| cluster.set_ready(true));
                } else {
                    node.back_off(failures).await;
                    (failures, most) = (failures + 1, FEWEST_PROPOSED.max(proposal.arrivals.len() / 2));
                },
            }
        }
    }

    /// Says whether all hold the proposal, and have their links. It drops the applicants that are in the way of that.
    async fn prepare(&self, cluster: ClusterId, proposal: &Arc<Proposal>) -> bool {
        let node = self.node;
        node.change(|cluster| cluster.hold(proposal.clone()));
        for question in
            [Question::Propose { cluster, proposal: proposal.clone() }, Question::Link { proposal: proposal.id }]
        {
            let ask = async |to: &Arc<MemberRecord>| {
                let (began, is_own) = (node.network.now(), to.rank == proposal.by);
                loop {
                    let answer = match question {
                        Question::Link { proposal } if is_own => Ok(answer_link(node, proposal).await),
                        _ if is_own => Ok(Reply::Yes),
                        _ => node.ask(to, &question).await,
                    };
                    match answer {
                        Ok(Reply::Yes) => return Ok(()),
                        Ok(Reply::Linked { failed }) if failed.is_empty() => return Ok(()),
                        Ok(Reply::Linked { failed }) if proposal.members.contains(to) => return Err(failed),
                        Ok(Reply::Wait) if node.network.now() - began < node.config.timing.longest_break() => {}
                        _ => return Err(vec![to.rank]),
                    }
                }
            };
            let answers = stream::iter(proposal.everyone()).map(ask).buffer_unordered(ASKED_AT_ONCE);
            if let Err(at_fault) = answers.try_collect::<()>().await {
                self.applicants.remove(node, |rank| at_fault.contains(&rank));
                return false;
            }
        }
        node.read(|epochs, _| epochs.guests.is_sound())
    }

    pub async fn answer_join(&self, from: Arc<MemberRecord>, cluster: ClusterId, is_returning: bool) -> Reply {
        let (node, applicants) = (self.node, self.applicants);
        let position = || node.position().filter(|position| position.epoch.cluster == cluster);
        // A member that was put out is still in the epoch of those that have not heard of it.
        let admitted = || {
            position().filter(|at| at.epoch.member(from.process).is_some_and(|it| it.incarnation == from.incarnation))
        };
        if let Some(position) = admitted() {
            return Reply::At { position };
        }
        let Some((at, _)) = self.led().filter(|(at, _)| at.epoch.cluster == cluster) else { return Reply::No };
        if let Err(reply) = self.check(&at, &from, is_returning).await {
            return reply;
        } else if let Err(reply) = applicants.add(node, &from).await {
            return reply;
        }
        let is_leading = || node.read(|epochs, membership| epochs.is_leader(membership));
        node.within(node.hold(), node.until(|| admitted().is_some() || !applicants.contains(&from) || !is_leading()))
            .await;
        let reply = match admitted() {
            Some(position) => Reply::At { position },
            None if !is_leading() => Reply::No,
            None if !applicants.contains(&from) => Reply::Renew,
            // It is to look for a side that has a majority.
            None if !node.read(|epochs, membership| epochs.has_majority(membership)) => return Reply::No,
            None => return Reply::Wait,
        };
        applicants.remove(node, |rank| rank == from.rank);
        reply
    }

    /// Fails with the reply, unless `from` fits the members and its name is free.
    async fn check(&self, at: &Position, from: &MemberRecord, is_returning: bool) -> Result<(), Reply> {
        let (node, members) = (self.node, &at.epoch.members);
        members.iter().try_for_each(|member| check_fit(from, member))?;
        if members.iter().any(|member| member.rank == from.rank) {
            return Err(Reply::Renew);
        } else if members.len() >= Floor::MOST_MEMBERS {
            return Err(Reply::Refused { why: format!("it has {} members, and can have no more", members.len()) });
        }
        let Some(holder) = at.epoch.member_named(&from.name).filter(|holder| holder.process != from.process) else {
            return Ok(());
        };
        let has_departed = || node.read(|_, membership| membership.members.is_gone(holder.rank));
        match seeking::answers(node, holder).await {
            // One that is shutting down will not answer for long.
            Ok(()) if has_departed() => return Err(Reply::No),
            Ok(()) => return Err(name_taken(holder)),
            // Of two that are not new, the one that has been put out is the earlier.
            Err(_) if is_returning => {}
            // A firewall refuses calls too.
            Err(NoAnswer::Gone(_)) if from.address != holder.address && node.change(|it| it.hears(holder.rank)) => {}
            Err(NoAnswer::Gone(_)) => node.change(|cluster| cluster.replaced(holder.rank)),
            Err(_) if has_departed() => node.change(|cluster| cluster.replaced(holder.rank)),
            Err(_) => {}
        }
        if has_departed() { Ok(()) } else { Err(Reply::No) }
    }
}

pub fn answer_propose(node: &Node, cluster: ClusterId, proposal: Arc<Proposal>) -> Reply {
    let (own, known) = (node.own(), node.position().map(|at| (at.epoch.cluster, at.epoch.number)));
    let is_current = known.is_none_or(|(ours, epoch)| ours == cluster && epoch <= proposal.epoch + 1);
    let is_expected = match node.standing() {
        Standing::Member => proposal.members.contains(&own),
        // It may have been admitted, and not have heard yet.
        Standing::Seeking | Standing::Outside => proposal.everyone().any(|it| *it == own),
        Standing::Relinking => false,
    };
    if !is_current || !is_expected {
        return Reply::No;
    }
    node.change(|cluster| cluster.hold(proposal));
    Reply::Yes
}

pub async fn answer_link(node: &Node<'_>, id: u64) -> Reply {
    let held = node.read(|epochs, _| epochs.guests.proposal().filter(|it| it.id == id).cloned());
    let (own, Some(proposal)) = (node.own(), held) else { return Reply::No };
    let ranks = Vec::from_iter(proposal.everyone().map(|member| member.rank));
    let Some(place) = ranks.iter().position(|&rank| rank == own.rank) else { return Reply::No };
    // Collectives among a few use every link.
    let partners: Vec<Rank> = match ranks.len() <= CutOvers::default().linked_whole {
        true => ranks.iter().copied().filter(|&rank| rank != own.rank).collect(),
        false => neighbours(place, ranks.len()).map(|place| ranks[place]).collect(),
    };
    node.change(|cluster| partners.iter().for_each(|&rank| cluster.connect(rank)));
    let is_dialling = || node.read(|_, membership| partners.iter().any(|&rank| membership.members.is_dialled(rank)));
    if node.within(node.hold(), node.until(|| !is_dialling())).await.is_none() {
        return Reply::Wait;
    }
    let failed = node.read(|_, it| partners.iter().copied().filter(|&rank| !it.members.is_linked(rank)).collect());
    Reply::Linked { failed }
}
