//! Ending a step when not all members take part: one has departed, or is leaving.
//!
//! It is Paxos, with one instance for each step. One member has a majority promise, and learns their votes with that. It
//! proposes what any has accepted before, or else a next epoch of its own making. Every member of that must accept it,
//! so that what is decided outlives the exit of all the others.

use std::{convert::Infallible, sync::Arc};

use futures::future::{join_all, try_join_all};
use rustc_hash::FxHashMap;
use tokio::{join, select};
use tracing::Level;

use super::{Node, new_rank, seeking};
use crate::{
    Rank,
    protocol::{Change, Standing, has_majority},
    wire::{
        Departure,
        cluster::{Absence, Accepted, Attempt, MemberRecord, Position, Question, Reply, Status, Vote},
    },
};

/// A member that has deferred to another for so many rounds, for each that is before it, tries by itself. The other may
/// reach fewer.
const ROUNDS_DEFERRED: usize = 4;

/// A member, and where it stands.
type Voter = (Arc<MemberRecord>, Status);

/// Works on each step that needs it, once this member has voted.
pub async fn run(node: &Node<'_>) -> Infallible {
    let case = || {
        node.read(|epochs, membership| {
            let at = epochs.current().filter(|_| epochs.step.vote.is_some() && epochs.needs_agent(membership))?;
            Some((at.clone(), epochs.absent(membership)))
        })
    };
    let mut warned = None;
    loop {
        node.until(|| case().is_some()).await;
        let Some((at, absent)) = case() else { continue };
        let (recovery, began) = (Recovery { node, at: &at, own: node.own() }, node.network.now());
        let rounds = async {
            for round in 0.. {
                let is_stuck = !recovery.round(round).await;
                let (now, timing) = (node.network.now(), node.config.timing);
                let is_news = warned.is_none_or(|(step, then)| step != at.id() || now - then >= timing.stall_warning);
                // Proof of a crash on this host takes a moment.
                if let Some(trouble) = trouble(node).filter(|_| is_stuck && is_news && now - began >= node.hold()) {
                    warned = Some((at.id(), now));
                    node.network
                        .log(Level::WARN, format!("member `{}` waits, as its side {trouble}", recovery.own.name));
                }
                node.back_off(round as u32).await;
            }
        };
        select! {
            biased;
            () = node.until(|| case().is_none_or(|now| now.0.id() != at.id() || now.1 != absent)) => {}
            () = rounds => {}
        }
    }
}

/// Why this member and those that it has links to have no majority, if they have none.
pub fn trouble(node: &Node) -> Option<String> {
    node.read(|epochs, membership| {
        let at = epochs.current().filter(|_| !epochs.has_majority(membership))?;
        let absent = epochs.absent(membership).into_iter().filter(|absence| absence.how.is_unproven());
        let names = Vec::from_iter(absent.filter_map(|it| epochs.name_of(it.rank)).map(|name| format!("`{name}`")));
        Some(format!(
            "has no majority of the {} members of epoch {} without {}, which may still run beyond a partition; it goes \
             on when they answer, are started again under their names, or are given to `declare_exited`",
            at.epoch.members.len(),
            at.epoch.number,
            if names.is_empty() { "some that have exited".into() } else { names.join(", ") }
        ))
    })
}

struct Recovery<'a> {
    node: &'a Node<'a>,
    at: &'a Position,
    own: Arc<MemberRecord>,
}

impl Recovery<'_> {
    fn status(&self) -> Status {
        self.node.read(|epochs, membership| epochs.status(membership))
    }

    /// Says whether a majority was within reach.
    async fn round(&self, round: usize) -> bool {
        let (Self { node, at, own }, status) = (self, self.status());
        let is_absent = |member: &MemberRecord| status.absent.iter().any(|absence| absence.rank == member.rank);
        if status.has_majority {
            let present = Vec::from_iter(at.epoch.members.iter().filter(|member| !is_absent(member)).cloned());
            if present[0] == *own {
                self.lead(&present, false).await
            } else {
                self.follow(&present, round).await
            }
            return true;
        }

        // The links that were cut stay so, but the agents at their ends may be within reach again.
        let poll = &self.poll(false);
        let ask = async |member: &Arc<MemberRecord>| Some((member.clone(), self.ask(member, poll).await?));
        let (voters, ()) = join!(join_all(at.epoch.members.iter().map(ask)), async {
            // Every member that this one knows may have been replaced.
            if let Some(later) = seeking::survey(node, false).await.cluster.filter(|it| it.epoch > at.epoch.number) {
                self.ask(&later.leader, poll).await;
            }
        });
        let voters = Vec::from_iter(voters.into_iter().flatten());
        if voters.iter().any(|(_, status)| status.has_majority) {
            return true;
        } else if !self.is_majority(&voters) {
            return false;
        }
        let is_candidate = |(member, _): &&Voter| !is_evicted(&voters, member.rank);
        let before = voters.iter().filter(is_candidate).position(|(member, _)| member == own);
        if before.is_some_and(|before| round >= before * ROUNDS_DEFERRED) {
            self.lead(&Vec::from_iter(voters.iter().map(|(member, _)| member.clone())), true).await;
        } else if let Some((first, _)) = voters.iter().find(is_candidate).filter(|(first, _)| first != own) {
            self.ask(first, &self.poll(true)).await;
        }
        true
    }

    fn poll(&self, awaits_decision: bool) -> Question {
        Question::Poll { cluster: self.at.epoch.cluster, step: self.at.id(), awaits_decision }
    }

    /// Waits for the first of `present` to decide. Others may know that one to be gone and decide without it, so this also
    /// asks whoever it has made a promise to, and each of the rest in turn.
    async fn follow(&self, present: &[Arc<MemberRecord>], round: usize) {
        let others = Vec::from_iter(present.iter().filter(|member| **member != self.own));
        let (waiting, asking) = (self.poll(true), self.poll(false));
        for turn in round.. {
            let promised = self.status().promised.by;
            let leader = others.iter().find(|member| member.rank == promised).unwrap_or(&others[0]);
            let other = async {
                if turn > 0 {
                    self.ask(others[self.own.rank.wrapping_add(turn) % others.len()], &asking).await;
                }
            };
            if join!(self.ask(leader, &waiting), other).0.is_none() {
                return;
            }
        }
    }

    /// `None` if that member does not answer, or the step has been decided.
    async fn ask(&self, member: &MemberRecord, question: &Question) -> Option<Status> {
        let node = self.node;
        for _ in 0..2 {
            let is_own = member.process == self.own.process;
            match if is_own { answer(node, question.clone()).await } else { node.ask(member, question).await.ok()? } {
                Reply::Status { status } => return Some(Arc::unwrap_or_clone(status)),
                Reply::At { position } => {
                    node.learn(position);
                    break;
                }
                Reply::Behind => drop(node.ask(member, &Question::Learn { position: self.at.clone() }).await),
                _ => break,
            }
        }
        None
    }

    /// Whether these members are a majority of those that none of them knows to have exited.
    fn is_majority(&self, voters: &[Voter]) -> bool {
        let absences =
            voters.iter().flat_map(|(_, status)| &status.absent).filter(|absence| !absence.how.is_unproven());
        let mut exits = FxHashMap::default();
        for &Absence { rank, how } in absences {
            exits
                .entry(rank)
                .and_modify(|known| *known = if how == Departure::ExitedLater { how } else { *known })
                .or_insert(how);
        }
        let is_voter = |rank| voters.iter().any(|(member, _)| member.rank == rank);
        has_majority(self.at, |rank| (!is_voter(rank)).then(|| exits.get(&rank).copied().unwrap_or(Departure::CutOff)))
    }

    /// One attempt among `members`. Unless they `may_be_unlinked`, this one has seen none of them depart.
    async fn lead(&self, members: &[Arc<MemberRecord>], may_be_unlinked: bool) {
        let Self { node, at, own } = self;
        let (cluster, step) = (at.epoch.cluster, at.id());
        let attempt = Attempt { number: self.status().promised.number + 1, by: own.rank };
        let prepare = async |member: &Arc<MemberRecord>, awaits_vote| loop {
            let status = self.ask(member, &Question::Prepare { cluster, step, attempt, awaits_vote }).await;
            let status = self.unless_outbid(attempt, status)?;
            if status.vote.is_some() || !awaits_vote {
                return Ok::<_, ()>((member.clone(), status));
            }
        };
        let Ok(mut voters) = try_join_all(members.iter().map(|member| prepare(member, !may_be_unlinked))).await else {
            return;
        };
        // The program of one that has been evicted never votes, though its agent answers.
        let evicted = Vec::from_iter(members.iter().map(|member| is_evicted(&voters, member.rank)));
        let late =
            voters.iter_mut().zip(&evicted).filter(|((_, status), is_evicted)| status.vote.is_none() && !**is_evicted);
        let await_vote = async |(voter, _): (&mut Voter, _)| prepare(&voter.0, true).await.map(|voted| *voter = voted);
        if try_join_all(late.map(await_vote)).await.is_err() || !self.is_majority(&voters) {
            return;
        }
        let earlier = voters.iter().filter_map(|(_, status)| status.accepted.as_ref()).max_by_key(|it| it.attempt);
        let next = earlier.map(|earlier| earlier.next.clone()).or_else(|| self.compose(&voters, may_be_unlinked));
        let Some(next) = next else { return };
        let question = &Question::Accept { cluster, step, accepted: Accepted { attempt, next: next.clone() } };
        let accept = async |member: &Arc<MemberRecord>| self.unless_outbid(attempt, self.ask(member, question).await);
        if try_join_all(members.iter().map(accept)).await.is_ok() {
            node.learn(next);
        }
    }

    /// Fails without an answer, or if that has promised a later attempt. This member's next is then later still.
    fn unless_outbid(&self, attempt: Attempt, status: Option<Status>) -> Result<Status, ()> {
        let status = status.ok_or(())?;
        if status.promised <= attempt {
            return Ok(status);
        }
        self.node.change(|cluster| cluster.epochs().step.promise(status.promised));
        Err(())
    }

    fn compose(&self, voters: &[Voter], may_be_unlinked: bool) -> Option<Position> {
        let (node, voters) = (self.node, Vec::from_iter(voters.iter().filter(|(it, _)| !is_evicted(voters, it.rank))));
        let vote = voters.iter().filter_map(|(_, status)| status.vote).reduce(Vote::merge)?;
        let (leavers, stayers): (Vec<&Voter>, Vec<&Voter>) = voters.into_iter().partition(|(_, status)| status.leaves);
        let stays = |rank| stayers.iter().any(|(member, _)| member.rank == rank);
        let has_cut_link = |(_, status): &&Voter| status.is_put_out || status.absent.iter().any(|it| stays(it.rank));
        // A link that was cut never opens again, so all take new ranks.
        let relinks = may_be_unlinked && stayers.iter().any(has_cut_link);
        let mut members: Vec<Arc<MemberRecord>> = Vec::new();
        for (member, _) in &stayers {
            let taken = |rank: &Rank| self.at.epoch.members.iter().chain(&members).any(|other| other.rank == *rank);
            let rank =
                relinks.then(|| std::iter::repeat_with(|| new_rank(node.network.random())).find(|it| !taken(it)));
            members.push(
                rank.flatten().map_or(member.clone(), |rank| Arc::new(MemberRecord { rank, ..(**member).clone() })),
            );
        }
        let proposal = node.read(|epochs, _| epochs.ready_proposal().filter(|_| !relinks).cloned());
        let arrivals = proposal.as_ref().map_or(&[][..], |proposal| &proposal.arrivals);
        let leavers = leavers.iter().map(|(member, _)| member.rank).collect();
        Some(Change { vote, stayers: members, leavers, arrivals }.after(self.at))
    }
}

/// Whether any of `voters` has evicted that member. Two may have evicted each other, and then the first stays.
fn is_evicted(voters: &[Voter], rank: Rank) -> bool {
    let mut evicted = Vec::new();
    for (member, status) in voters.iter().filter(|(_, status)| !status.evicted.is_empty()) {
        if !evicted.contains(&member.rank) {
            evicted.extend(&status.evicted);
        }
    }
    evicted.contains(&rank)
}

/// Answers a `Poll`, a `Prepare` or an `Accept`.
pub async fn answer(node: &Node<'_>, question: Question) -> Reply {
    let (Question::Poll { cluster, step, .. }
    | Question::Prepare { cluster, step, .. }
    | Question::Accept { cluster, step, .. }) = question
    else {
        return Reply::No;
    };
    // Under one hold of the lock with any promise, since the first attempt goes on in other threads.
    let elsewhere = |position: &Option<Position>, standing| match position {
        Some(at) if at.epoch.cluster != cluster => Some(Reply::NotHere),
        Some(at) if at.id() > step => Some(Reply::At { position: at.clone() }),
        Some(at) if at.id() == step => (standing != Standing::Member).then_some(Reply::Wait),
        _ => Some(Reply::Behind),
    };
    let awaited = node.change(|cluster| {
        let epochs = cluster.epochs();
        let is_here = elsewhere(&epochs.position, epochs.standing).is_none();
        match question {
            Question::Poll { awaits_decision, .. } if is_here => epochs.step.needs_agent |= awaits_decision,
            Question::Prepare { attempt, .. } if is_here => epochs.step.promise(attempt),
            Question::Accept { ref accepted, .. } if is_here => epochs.step.accept(accepted.clone()),
            _ => return None,
        }
        cluster.note_trouble();
        Some(&question)
    });
    let is_settled = || {
        node.read(|epochs, _| match awaited {
            _ if elsewhere(&epochs.position, epochs.standing).is_some() => true,
            Some(Question::Poll { awaits_decision: true, .. }) => false,
            Some(Question::Prepare { awaits_vote: true, .. }) => epochs.step.vote.is_some(),
            _ => true,
        })
    };
    node.within(node.hold(), node.until(is_settled)).await;
    node.read(|epochs, membership| match elsewhere(&epochs.position, epochs.standing) {
        // It has come to that step only since, and has promised nothing.
        None if awaited.is_none() => Reply::Behind,
        reply => reply.unwrap_or_else(|| Reply::Status { status: epochs.status(membership).into() }),
    })
}
