//! Finding a cluster through the seeds, and asking to be let in.

use std::{cell::RefCell, convert::Infallible, sync::Arc};

use futures::{StreamExt, stream};
use tracing::Level;

use super::{Applicants, Founding, NoAnswer, Node, recovery};
use crate::{
    Error, ErrorKind,
    error::Seconds,
    protocol::Standing,
    wire::cluster::{ClusterId, MemberRecord, Question, Reply, Request},
};

/// A few seeds that are silent hold up none of the rest, and hundreds of seekers do not each call hundreds at once.
const ASKED_AT_ONCE: usize = 16;
/// An error lists no more seeds.
const MOST_LISTED: usize = 8;

/// What a member says of its cluster.
pub struct Sighting {
    pub cluster: ClusterId,
    pub epoch: u64,
    pub leader: Arc<MemberRecord>,
    trouble: Option<String>,
}

/// What the seeds have answered.
#[derive(Default)]
pub struct Survey {
    /// The one that is furthest on.
    pub cluster: Option<Sighting>,
    /// The earliest seeker that each knows.
    seekers: Vec<Arc<MemberRecord>>,
    /// A seed is pledged to a cluster that may have been founded by now.
    is_founding: bool,
    faults: Vec<String>,
    /// How many other seeds there are, and how many have turned this process away.
    seeds: usize,
    foreign: usize,
}

/// What has come of asking one seed. Of its addresses, the one that says most counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Absent,
    Itself,
    Foreign,
    Answered,
}

/// Asks the seeds, and the last members that this process knows of. With `is_hasty` it stops at a cluster that works.
pub async fn survey(node: &Node<'_>, is_hasty: bool) -> Survey {
    let (own, position, mut survey) = (node.own(), node.position(), Survey::default());
    let cluster = position.as_ref().map(|position| position.epoch.cluster);
    let seeds = node.network.seeds().await;
    let mut addresses = Vec::new();
    for (index, seed) in seeds.iter().enumerate() {
        match &seed.addresses {
            Ok(found) => addresses.extend(found.iter().map(|address| (Some(index), address.clone()))),
            Err(why) => survey.faults.push(format!("{}: {why}", seed.given)),
        }
    }
    if let Some(position) = position.filter(|_| node.standing() == Standing::Outside) {
        addresses.extend(position.epoch.members.iter().map(|member| (None, member.address.clone())));
    }
    addresses.extend(node.calling_member.borrow().clone().map(|address| (None, address)));
    // A seed that is only busy must not be taken for absent, or a second cluster would be founded.
    let patience = if cluster.is_some() { 3 } else { 5 } * node.hold();
    let request = &Request { to: None, question: Question::Find { from: own.clone(), cluster } };
    let ask = async |(seed, address): (Option<usize>, String)| {
        (seed, node.ask_at(&address, request, patience).await, address)
    };
    let mut answers = std::pin::pin!(stream::iter(addresses).map(ask).buffer_unordered(ASKED_AT_ONCE));
    let mut outcomes = vec![Outcome::Absent; seeds.len()];
    while let Some((seed, answer, address)) = answers.next().await {
        let outcome = match answer {
            Ok(Reply::Member { cluster: theirs, .. }) if let Some(ours) = cluster.filter(|&ours| ours != theirs) => {
                node.note_other_cluster(ours, theirs, &format!("the process at {address}"));
                Outcome::Answered
            }
            Ok(Reply::Member { cluster, epoch, leader, trouble }) => {
                let rank = |it: &Sighting| (it.epoch, it.trouble.is_none());
                let (is_working, sighting) = (trouble.is_none(), Sighting { cluster, epoch, leader, trouble });
                survey.cluster = survey.cluster.take().into_iter().chain([sighting]).max_by_key(rank);
                if is_hasty && is_working {
                    break;
                }
                Outcome::Answered
            }
            Ok(Reply::Seeking { first }) => {
                survey.seekers.push(first);
                Outcome::Answered
            }
            Ok(Reply::Wait) => {
                survey.is_founding = true;
                Outcome::Answered
            }
            Ok(Reply::Yes) => Outcome::Itself,
            Ok(_) => Outcome::Answered,
            Err(fault) => {
                survey.faults.push(format!("{address}: {fault}"));
                let NoAnswer::Foreign(_) = fault else { continue };
                Outcome::Foreign
            }
        };
        seed.into_iter().for_each(|seed| outcomes[seed] = outcome.max(outcomes[seed]));
    }
    survey.seeds = outcomes.iter().filter(|&&outcome| outcome != Outcome::Itself).count();
    survey.foreign = outcomes.iter().filter(|&&outcome| outcome == Outcome::Foreign).count();
    survey
}

/// Succeeds if that very process still runs within reach.
pub async fn answers(node: &Node<'_>, member: &MemberRecord) -> Result<(), NoAnswer> {
    node.ask(member, &Question::Ping).await.map(drop)
}

pub fn answer_find(node: &Node, founding: &Founding, from: Arc<MemberRecord>, theirs: Option<ClusterId>) -> Reply {
    let own = node.own();
    if from.process == own.process {
        return Reply::Yes;
    }
    let Some(position) = node.position() else {
        // Every seed may have restarted, while other members run on.
        theirs.is_some().then(|| node.calling_member.replace(Some(from.address.clone())));
        let first = founding.meet(node, theirs.is_none().then_some(from));
        return if founding.is_pledged() { Reply::Wait } else { Reply::Seeking { first } };
    };
    let (cluster, epoch) = (position.epoch.cluster, position.epoch.number);
    if let Some(theirs) = theirs.filter(|&theirs| theirs != cluster) {
        node.note_other_cluster(cluster, theirs, &format!("member `{}` at {}", from.name, from.address));
    }
    match (node.standing(), node.read(|epochs, membership| epochs.leader(membership).cloned())) {
        (_, Some(leader)) => Reply::Member { cluster, epoch, leader, trouble: recovery::trouble(node) },
        // It knows of members, but not whether they still run.
        (Standing::Outside, None) => Reply::Outside,
        (_, None) => Reply::Member { cluster, epoch, leader: own, trouble: None },
    }
}

/// The leader asks the seeds now and then, so that two clusters which share some do not go unnoticed.
pub async fn look_for_other_clusters(node: &Node<'_>) -> Infallible {
    loop {
        node.network.sleep(node.config.timing.peer_timeout / 2).await;
        if node.read(|epochs, membership| epochs.is_leader(membership)) {
            survey(node, false).await;
        }
    }
}

/// One attempt of a process to become a member, for the first time or again.
pub struct Seeker<'a> {
    node: &'a Node<'a>,
    applicants: &'a Applicants,
    founding: &'a Founding,
    /// What it waits for, and whether that is because a seed has turned it away.
    waiting: RefCell<(String, bool)>,
}

impl<'a> Seeker<'a> {
    pub fn new(node: &'a Node<'a>, applicants: &'a Applicants, founding: &'a Founding) -> Self {
        Self { node, applicants, founding, waiting: RefCell::new(("no seed has answered yet".into(), false)) }
    }

    /// Ends only if it is refused. Whoever runs this watches for it to become a member.
    pub async fn seek(&self) -> Error {
        let (node, mut tries, mut warned_at) = (self.node, 0u32, self.node.network.now());
        let refused =
            |why| Error::new(ErrorKind::Refused, format!("`{}` cannot join the cluster: {why}", node.own().name));
        loop {
            self.founding.await_outcome(node).await;
            let Survey { cluster, seekers, is_founding, mut faults, seeds, foreign } = survey(node, tries < 2).await;
            faults.sort_unstable();
            faults.truncate(MOST_LISTED);
            let faults = String::from_iter(faults.iter().map(|fault| format!("; {fault}")));
            let outcome = match cluster {
                // A founder has come to it meanwhile.
                _ if self.founding.is_pledged() && node.position().is_none() => continue,
                Some(sighting) => {
                    self.founding.stop(node);
                    self.apply(sighting).await
                }
                None if node.position().is_some_and(|at| at.epoch.members.is_empty()) => {
                    Err("all its members have left".into())
                }
                None if node.position().is_some() => {
                    self.waiting.replace((format!("no member of its cluster answers{faults}"), false));
                    Ok(())
                }
                None if is_founding => Ok(()),
                None if 2 * foreign > seeds => Err(format!("its seeds turn it away{faults}")),
                None => {
                    let min_size = node.config.min_size;
                    let waiting = format!(
                        "no seed is in a cluster, and fewer than min_size = {min_size} have met to found one{faults}. \
                         Each member at a seed needs that seed's port as its ALLHANDS_PORT"
                    );
                    self.waiting.replace((waiting, foreign > 0));
                    self.founding.take_part(node, self.applicants, seekers, tries).await
                }
            };
            if let Err(why) = outcome {
                return refused(why);
            }
            if node.network.now() - warned_at >= node.config.timing.peer_timeout {
                warned_at = node.network.now();
                node.network
                    .log(Level::WARN, format!("`{}` waits to join: {}", node.own().name, self.waiting.borrow().0));
            }
            node.back_off(tries).await;
            tries = tries.saturating_add(1);
        }
    }

    /// Asks for as long as that leader can be counted on.
    async fn apply(&self, Sighting { cluster, leader, trouble, .. }: Sighting) -> Result<(), String> {
        let (node, MemberRecord { name, address, .. }) = (self.node, &*leader);
        let waiting = trouble.as_ref().map_or_else(
            || format!("{cluster} has yet to admit it, which it does when its members call `advance`"),
            |trouble| format!("{cluster} {trouble}"),
        );
        self.waiting.replace((waiting, false));
        loop {
            let question =
                Question::Join { from: node.own(), cluster: Some(cluster), is_returning: node.position().is_some() };
            match node.ask(&leader, &question).await {
                Ok(Reply::Wait) if trouble.is_none() => continue,
                Ok(Reply::At { position }) => node.learn(position),
                Ok(Reply::Renew) => {
                    let what = "it could not open links to the members; check that no firewall is in between";
                    self.waiting.replace((what.into(), false));
                    node.renew().await;
                }
                Ok(Reply::Refused { why }) => return Err(why),
                Ok(_) => {}
                Err(fault) => drop(self.waiting.replace((format!("member `{name}` at {address}: {fault}"), false))),
            }
            return Ok(());
        }
    }

    pub fn timeout(&self) -> Error {
        let ((waiting, is_refused), limit) = (self.waiting.take(), Seconds(self.node.config.join_timeout));
        let kind = if is_refused { ErrorKind::Refused } else { ErrorKind::Timeout };
        let name = &self.node.own().name;
        Error::new(kind, format!("`{name}` has not joined a cluster in {limit} (ALLHANDS_JOIN_TIMEOUT): {waiting}"))
    }
}
