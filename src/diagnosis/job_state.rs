//! The reports side by side: what is stuck, whom it waits for, and the words for that.

use std::collections::{BTreeMap, BTreeSet};

use super::fold::Phrase;
use crate::{
    Rank, Tag,
    error::Ranks,
    wire::{
        CallId, GroupId, ScopeId,
        report::{Answer, Pending, Report, Work},
    },
};

pub struct JobState<'a> {
    pub answers: &'a [Answer],
    names: BTreeMap<ScopeId, &'a str>,
    /// The members of each subgroup, in ascending order.
    groups: BTreeMap<GroupId, Vec<Rank>>,
    /// For each call in which some rank is stuck, the members that may not have made it.
    pub absent: BTreeMap<CallId, Vec<Rank>>,
}

impl<'a> JobState<'a> {
    pub fn new(answers: &'a [Answer]) -> Self {
        let mut job = Self { answers, names: BTreeMap::new(), groups: BTreeMap::new(), absent: BTreeMap::new() };
        let (mut live, mut ended) = (BTreeSet::new(), BTreeSet::new());
        for (rank, report) in job.reports() {
            job.names.extend(report.scopes.iter().map(|scope| (scope.scope, &*scope.name)));
            for members in &report.groups {
                let in_job = members.ranks.iter().copied().filter(|&rank| rank < answers.len());
                job.groups.entry(members.group).or_insert_with(|| Vec::from_iter(BTreeSet::from_iter(in_job)));
            }
            live.extend(report.pending.iter().filter_map(Pending::call).map(|call| (call, rank)));
            ended.extend(report.ended.iter().map(|&call| (call, rank)));
        }
        for rank in 0..answers.len() {
            for call in job.stuck(rank).filter_map(Pending::call) {
                // Then a call that has ended may belong to the earlier use of the key.
                let is_repeat = ended.contains(&(call, rank));
                let is_absent = |&other: &Rank| {
                    let has_made = live.contains(&(call, other)) || !is_repeat && ended.contains(&(call, other));
                    !has_made && !matches!(answers[other], Answer::Departed { .. })
                };
                if !job.absent.contains_key(&call) {
                    let absent = job.members(call.scope.group()).into_iter().filter(is_absent).collect();
                    job.absent.insert(call, absent);
                }
            }
        }
        job
    }

    pub fn size(&self) -> usize {
        self.answers.len()
    }

    /// Empty for a subgroup that no rank knows any more.
    pub fn members(&self, group: GroupId) -> Vec<Rank> {
        if group == 0 { (0..self.size()).collect() } else { self.groups.get(&group).cloned().unwrap_or_default() }
    }

    pub fn reports(&self) -> impl Iterator<Item = (Rank, &'a Report)> + use<'a> {
        self.answers.iter().enumerate().filter_map(|(rank, answer)| match answer {
            Answer::Reported { report, .. } => Some((rank, report)),
            _ => None,
        })
    }

    /// Each operation of `rank`, with whether it has stood still.
    pub fn pending(&self, rank: Rank) -> impl Iterator<Item = (&'a Pending, bool)> + use<'a> {
        let (pending, stuck) = match &self.answers[rank] {
            Answer::Reported { report, stuck } => (&report.pending[..], &stuck[..]),
            _ => (&[][..], &[][..]),
        };
        pending.iter().map(|pending| (pending, stuck.contains(&pending.serial)))
    }

    /// The operations that hold `rank` up. A window that it has let go of does so only once it is shutting down.
    pub fn stuck(&self, rank: Rank) -> impl Iterator<Item = &'a Pending> + use<'a> {
        let is_leaving = self.pending(rank).any(|(pending, _)| pending.work == Work::Shutdown);
        self.pending(rank).filter_map(move |(pending, is_stuck)| {
            (is_stuck && (is_leaving || pending.work != Work::Release)).then_some(pending)
        })
    }

    /// The one rank that an operation is with, if there is one.
    pub fn peer(&self, pending: &Pending) -> Option<Rank> {
        let peer = match pending.work {
            Work::Send { to: peer, .. } | Work::Arrival { from: peer, .. } | Work::Access { owner: peer } => Some(peer),
            Work::Receive { from, .. } | Work::Probe { from, .. } => from,
            Work::Collective { .. } | Work::Release | Work::Shutdown => None,
        };
        peer.filter(|&peer| peer < self.size())
    }

    /// `None` for the root scope of a group.
    pub fn scope_name(&self, scope: ScopeId) -> Option<String> {
        let unnamed = || (scope != ScopeId::default().within(scope.group())).then(|| format!("#{:016x}", scope.low));
        self.names.get(&scope).map(|&name| name.into()).or_else(unnamed)
    }

    pub fn scope(&self, scope: ScopeId) -> String {
        let name = self.scope_name(scope).map_or("the root scope".into(), |name| format!("scope {name}"));
        match self.groups.get(&scope.group()) {
            Some(members) => format!("{name} of the group of {}", Ranks(members)),
            None if scope.group() == 0 => name,
            None => format!("{name} of a subgroup"),
        }
    }

    /// To follow an operation or a message. The job's own root scope goes without saying.
    pub fn within(&self, scope: ScopeId) -> String {
        if scope == ScopeId::default() { String::new() } else { format!(" in {}", self.scope(scope)) }
    }

    pub fn describe(&self, pending: &Pending) -> Phrase {
        let (peer, scope) = (self.peer(pending), self.within(pending.scope));
        let message = |verb: &str, tag: Option<Tag>| {
            let verb = if peer.is_some() { format!("{verb} ") } else { format!("{verb} any rank") };
            Phrase::around(verb, peer, format!(" with {}{scope}", a_tag(tag)))
        };
        let plain = |text: String| Phrase { summary: text.clone(), ..Phrase::around(String::new(), None, text) };
        match pending.work {
            Work::Send { tag, .. } => message("send to", Some(tag)),
            Work::Receive { tag, .. } => message("recv from", tag),
            Work::Probe { tag, .. } => message("probe of", tag),
            Work::Arrival { tag, .. } => message("matched recv from", Some(tag)),
            Work::Access { .. } => Phrase::around("access to the window of ".into(), peer, String::new()),
            Work::Collective { order, signature } => {
                let number = CallId { scope: pending.scope, order }.number();
                Phrase { after: format!("{signature} (call {number}{scope})"), ..plain(signature.to_string()) }
            }
            Work::Release => plain("the release of a window".into()),
            Work::Shutdown => plain("shutdown".into()),
        }
    }
}

pub fn a_tag(tag: Option<Tag>) -> String {
    tag.map_or("any tag".into(), |tag| format!("tag {tag}"))
}
