//! What follows from the reports, the likeliest cause first.

use std::{collections::BTreeMap, fmt::Write};

use super::{
    fold::{Fold, Item, Phrase, fold},
    graph::Graph,
    job_state::{JobState, a_tag},
    names::capital,
    seats,
};
use crate::{
    Rank,
    wire::{
        Departure,
        report::{Answer, Pending, Unmatched, Work},
    },
};

/// Of conclusions of one kind, and of the steps of a cycle.
const MOST_OF_A_KIND: usize = 3;
const MOST_HOPS: usize = 6;

#[cfg_attr(not(feature = "cli"), allow(dead_code))]
pub struct Conclusion {
    /// Its name in JSON.
    pub kind: &'static str,
    /// Those to look at.
    pub ranks: Vec<Rank>,
    pub text: String,
}

pub fn of(job: &JobState) -> Vec<Conclusion> {
    let graph = Graph::new(job);
    let mut conclusions = seats::conclusions(job);
    conclusions.extend(unanswered(job, &graph));
    conclusions.extend(not_advanced(job));
    conclusions.extend(near_matches(job, false));
    conclusions.extend(cycle(job, &graph));
    conclusions.extend(blockers(job, &graph));
    // Receiving from each rank in turn looks like this too, so it comes last.
    conclusions.extend(near_matches(job, true));
    if conclusions.is_empty() {
        conclusions.push(no_cause(job));
    }
    conclusions.extend(failed(job));
    conclusions
}

fn unanswered(job: &JobState, graph: &Graph) -> Option<Conclusion> {
    let silent = job.answers.iter().enumerate().filter_map(|(rank, answer)| match answer {
        Answer::Silent { why } => Some((rank, why)),
        _ => None,
    });
    let (ranks, reasons): (Vec<_>, Vec<_>) = silent.unzip();
    let why = reasons.first()?;
    let mut text = format!("{} not answer ({why}): stopped, or out of reach.", job.names.subject(&ranks, "does", "do"));
    if let waiters @ [_, ..] = &graph.waiting_for(&ranks)[..] {
        let whom = if ranks.len() == 1 { "it" } else { "them" };
        let _ = write!(text, " {} for {whom}.", job.names.subject(waiters, "waits", "wait"));
    }
    Some(Conclusion { kind: "no_answer", ranks, text })
}

/// Receives that a message would fit but for its source, or else but for its tag or its scope.
fn near_matches(job: &JobState, by_source: bool) -> Vec<Conclusion> {
    let items = Vec::from_iter(job.reports().filter_map(|(rank, report)| {
        let near = |pending: &Pending, message: &Unmatched| {
            let (Work::Receive { from, tag } | Work::Probe { from, tag }) = pending.work else { return None };
            let differs = [
                from.is_some_and(|from| from != message.source),
                tag.is_some_and(|tag| tag != message.tag),
                pending.scope != message.scope,
            ];
            let (aspect, found) = match (by_source, differs) {
                (true, [true, false, false]) => ("source", format!("is from {}", job.names.one(message.source))),
                (false, [false, true, false]) => ("tag", format!("has {}", a_tag(Some(message.tag)))),
                (false, [false, false, true]) => ("scope", format!("is in {}", job.scope(message.scope))),
                _ => return None,
            };
            let phrase = job.describe(pending);
            let after = format!("{}. A message that nearly matches has come, but it {found}.", phrase.after);
            let summary = format!(". A message that nearly matches has come, but its {aspect} differs.");
            Some(Item { rank, phrase: Phrase { after, summary, ..phrase }, age: pending.age })
        };
        job.stuck(rank).find_map(|pending| report.unmatched.iter().find_map(|message| near(pending, message)))
    }));
    let folds = fold(&items, job.names, MOST_OF_A_KIND).into_iter().take(MOST_OF_A_KIND);
    let conclude = |fold: Fold| {
        let text = format!("{} in {}", job.names.subject(&fold.ranks, "waits", "wait"), fold.text);
        Conclusion { kind: "near_match", ranks: fold.ranks, text }
    };
    folds.map(conclude).collect()
}

fn cycle(job: &JobState, graph: &Graph) -> Option<Conclusion> {
    let hops = graph.cycle()?;
    let ranks = Vec::from_iter(hops.iter().map(|&(rank, _)| rank));
    let mut path = Vec::from_iter(ranks.iter().take(MOST_HOPS).map(|&rank| job.names.one(rank)));
    path.extend((ranks.len() > MOST_HOPS).then(|| format!("{} more", ranks.len() - MOST_HOPS)));
    let mut text = format!("There is a wait cycle: {} -> {}.", path.join(" -> "), path[0]);
    for (&(rank, pending), &next) in hops.iter().zip(ranks.iter().cycle().skip(1)).take(MOST_HOPS) {
        let _ = write!(text, "\n  {} waits in {}", capital(job.names.one(rank)), job.describe(pending));
        let _ = match pending.work {
            Work::Collective { .. } => write!(text, ", which {} has not called.", job.names.one(next)),
            Work::Release => write!(text, ", which {} still holds.", job.names.one(next)),
            _ => write!(text, "."),
        };
    }
    if let waiters @ [_, ..] = &graph.waiting_for(&ranks)[..] {
        let _ = write!(text, "\n  {} for these.", job.names.subject(waiters, "waits", "wait"));
    }
    Some(Conclusion { kind: "cycle", ranks, text })
}

/// Each member must vote or go before any `advance` ends, so this gives them all, whatever keeps them.
fn not_advanced(job: &JobState) -> Option<Conclusion> {
    let (&call, ranks) = job.absent.iter().find(|(call, absent)| call.is_advance() && !absent.is_empty())?;
    let waits = |&rank: &Rank| job.stuck(rank).any(|pending| pending.call() == Some(call));
    let waiters = job.names.subject(&Vec::from_iter((0..job.size()).filter(waits)), "waits", "wait");
    let (absent, have) = (job.names.some(ranks), if ranks.len() == 1 { "has" } else { "have" });
    let text = format!("{waiters} in advance, which {absent} {have} not called.");
    Some(Conclusion { kind: "not_advanced", ranks: ranks.clone(), text })
}

/// The ranks that others wait for, with what they are doing instead.
fn blockers(job: &JobState, graph: &Graph) -> Vec<Conclusion> {
    let mut alike = BTreeMap::<Option<String>, Vec<Rank>>::new();
    for rank in graph.roots().filter(|&rank| matches!(job.answers[rank], Answer::Reported { .. })) {
        let doing = job.pending(rank).find(|(pending, _)| pending.work != Work::Release);
        alike.entry(doing.map(|(pending, _)| job.describe(pending).to_string())).or_default().push(rank);
    }
    let mut found = Vec::from_iter(alike.into_iter().map(|(doing, ranks)| (graph.waiting_for(&ranks), doing, ranks)));
    found.sort_by_key(|(waiters, ..)| std::cmp::Reverse(waiters.len()));
    let conclude = |(waiters, doing, ranks): (Vec<Rank>, Option<String>, Vec<Rank>)| {
        let (waiter, wait) = graph.a_wait_for(ranks[0])?;
        let (first, what) = (ranks[0], job.describe(wait));
        let lacking = match wait.work {
            Work::Collective { .. } => format!("{} has not called {what}", job.names.one(first)),
            Work::Release => format!("{} still holds a window that the others have let go of", job.names.one(first)),
            _ => format!("{} is in {what}", job.names.one(waiter)),
        };
        let lacking = capital(lacking);
        let instead = match doing {
            Some(doing) => format!("{} in {doing} instead", job.names.subject(&ranks, "is", "are")),
            None => format!(
                "{} no operation pending: the program is busy or blocked elsewhere",
                job.names.subject(&ranks, "has", "have")
            ),
        };
        let text = format!(
            "{} for {}.\n  {lacking}.\n  {instead}.",
            job.names.subject(&waiters, "waits", "wait"),
            job.names.some(&ranks)
        );
        Some(Conclusion { kind: "waited_for", ranks, text })
    };
    found.into_iter().take(MOST_OF_A_KIND).filter_map(conclude).collect()
}

fn no_cause(job: &JobState) -> Conclusion {
    let ranks = Vec::from_iter((0..job.size()).filter(|&rank| job.stuck(rank).next().is_some()));
    let text = match &ranks[..] {
        [] => "No operation is stuck.".into(),
        _ => format!(
            "No {} waits for a particular other, but {} had an operation that did not move.",
            job.names.noun(),
            job.names.some(&ranks)
        ),
    };
    Conclusion { kind: "no_cause", ranks, text }
}

fn failed(job: &JobState) -> Option<Conclusion> {
    let has_failed = |&rank: &Rank| matches!(job.answers[rank], Answer::Departed { how } if how != Departure::Left);
    let ranks = Some(Vec::from_iter((0..job.size()).filter(has_failed))).filter(|ranks| !ranks.is_empty())?;
    // A cluster's member that has been cut off may be running yet, and come back.
    let may_run = |&rank: &Rank| matches!(job.answers[rank], Answer::Departed { how } if how.is_unproven());
    let how = if job.names.roll.is_some() && ranks.iter().any(may_run) { "failed, or been cut off" } else { "failed" };
    Some(Conclusion { kind: "failed", text: format!("{} {how}.", job.names.subject(&ranks, "has", "have")), ranks })
}
