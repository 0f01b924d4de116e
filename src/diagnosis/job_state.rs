//! The reports side by side: what is stuck, whom it waits for, and the words for that.

use std::collections::{BTreeMap, BTreeSet};

use super::{fold::Phrase, names::Names};
use crate::{
    Rank, Tag,
    error::Ranks,
    wire::{
        CallId, GroupId, ScopeId,
        cluster::StepId,
        report::{Answer, Pending, Report, Seat, Survey, Work},
    },
};

pub struct JobState<'a> {
    pub answers: &'a [Answer],
    pub names: Names<'a>,
    scopes: BTreeMap<ScopeId, &'a str>,
    /// The group of each epoch that some member is in, with that epoch.
    epochs: BTreeMap<GroupId, u64>,
    /// The members of each subgroup, in ascending order.
    groups: BTreeMap<GroupId, Vec<Rank>>,
    /// For each call in which some rank is stuck, the members that may not have made it.
    pub absent: BTreeMap<CallId, Vec<Rank>>,
}

impl<'a> JobState<'a> {
    pub fn new(Survey { answers, roll }: &'a Survey) -> Self {
        let (names, (scopes, epochs, groups, absent)) =
            (Names { size: answers.len(), roll: roll.as_ref() }, Default::default());
        let mut job = Self { answers, names, scopes, epochs, groups, absent };
        let (mut live, mut ended) = (BTreeSet::new(), BTreeSet::new());
        for (rank, report) in job.reports() {
            if let Some(Seat::Member { at, group, .. }) = report.seat {
                job.epochs.insert(group, at.epoch);
            }
            job.scopes.extend(report.scopes.iter().map(|scope| (scope.scope, &*scope.name)));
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
                    !has_made && !job.is_past(other, call) && !matches!(answers[other], Answer::Departed { .. })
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

    /// The group of all.
    pub fn root(&self) -> GroupId {
        self.names.roll.map_or(0, |roll| roll.group)
    }

    pub fn seat(&self, rank: Rank) -> Option<&'a Seat> {
        match &self.answers[rank] {
            Answer::Reported { report, .. } => report.seat.as_ref(),
            _ => None,
        }
    }

    /// Whether a member is done with a call, though it lists none. One that leaves has voted with no `advance`.
    fn is_past(&self, rank: Rank, call: CallId) -> bool {
        let Some(epoch) = self.names.roll.and_then(|roll| roll.epoch) else { return false };
        match self.seat(rank) {
            Some(&Seat::Member { at, has_voted, .. }) if call.is_advance() => {
                (at, has_voted) > (StepId { epoch, step: call.number() }, false)
            }
            Some(Seat::Member { at, .. }) => at.epoch > epoch,
            seat => seat == Some(&Seat::Left),
        }
    }

    /// Empty for a subgroup that no rank knows any more.
    pub fn members(&self, group: GroupId) -> Vec<Rank> {
        if group == self.root() {
            (0..self.size()).collect()
        } else {
            self.groups.get(&group).cloned().unwrap_or_default()
        }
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
        pending.peer().filter(|&peer| peer < self.size())
    }

    /// `None` for the root scope of a group.
    pub fn scope_name(&self, scope: ScopeId) -> Option<String> {
        let unnamed = || (scope != ScopeId::default().within(scope.group())).then(|| format!("#{:016x}", scope.low));
        self.scopes.get(&scope).map(|&name| name.into()).or_else(unnamed)
    }

    pub fn scope(&self, scope: ScopeId) -> String {
        let name = self.scope_name(scope).map_or("the root scope".into(), |name| format!("scope {name}"));
        let is_cluster = self.names.roll.is_some();
        match (self.groups.get(&scope.group()), self.epochs.get(&scope.group())) {
            (Some(members), _) if is_cluster => format!("{name} of the group of {}", self.names.some(members)),
            (Some(members), _) => format!("{name} of the group of {}", Ranks(members)),
            _ if scope.group() == 0 && is_cluster => format!("{name} of the requests by name"),
            _ if scope.group() == self.root() => name,
            (_, Some(epoch)) => format!("{name} of epoch {epoch}"),
            _ => format!("{name} of a subgroup"),
        }
    }

    /// To follow an operation or a message. The root scope of the job or the epoch goes without saying.
    pub fn within(&self, scope: ScopeId) -> String {
        let is_root = scope == ScopeId::default().within(self.root());
        if is_root { String::new() } else { format!(" in {}", self.scope(scope)) }
    }

    pub fn describe(&self, pending: &Pending) -> Phrase {
        let (names, scope) = (self.names, self.within(pending.scope));
        let peer = if names.roll.is_some() { pending.peer() } else { self.peer(pending) };
        let message = |verb: &str, tag: Option<Tag>| {
            let verb = if peer.is_some() { format!("{verb} ") } else { format!("{verb} any {}", names.noun()) };
            names.around(&verb, peer, format!(" with {}{scope}", a_tag(tag)))
        };
        let plain = |text: String| Phrase { summary: text.clone(), ..names.around("", None, text) };
        match pending.work {
            Work::Send { tag, .. } => message("send to", Some(tag)),
            Work::Receive { tag, .. } => message("recv from", tag),
            Work::Probe { tag, .. } => message("probe of", tag),
            Work::Arrival { tag, .. } => message("matched recv from", Some(tag)),
            Work::Access { .. } => names.around("access to the window of ", peer, String::new()),
            Work::Collective { order, signature } => {
                let call = CallId { scope: pending.scope, order };
                let (unit, number) = (if call.is_advance() { "step" } else { "call" }, call.number());
                Phrase { after: format!("{signature} ({unit} {number}{scope})"), ..plain(signature.to_string()) }
            }
            Work::Release => plain("the release of a window".into()),
            Work::Shutdown => plain("shutdown".into()),
        }
    }
}

pub fn a_tag(tag: Option<Tag>) -> String {
    tag.map_or("any tag".into(), |tag| format!("tag {tag}"))
}
