//! The facts under the conclusion, folded to fit a screen.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

use bytesize::ByteSize;

use super::{
    fold::{Item, fold},
    job_state::JobState,
};
use crate::{
    Rank,
    error::Seconds,
    wire::{
        Departure,
        report::{Answer, Report},
    },
};

/// In each section.
const MOST_LINES: usize = 12;
/// In a job up to this size, each rank's process is named.
const FEW_RANKS: usize = 8;

pub fn of(job: &JobState) -> Vec<String> {
    let everyone = match job.names.roll.map(|roll| roll.epoch) {
        Some(Some(epoch)) => format!("Members of epoch {epoch}"),
        Some(None) => "Process".into(),
        None => "Ranks".into(),
    };
    let sections = [
        ("Pending operations", operations(job)),
        ("Unmatched messages", messages(job)),
        ("Links", links(job)),
        (&everyone, ranks(job)),
    ];
    let mut lines = Vec::new();
    for (title, section) in sections.into_iter().filter(|(_, section)| !section.is_empty()) {
        let unshown = section.len().saturating_sub(MOST_LINES);
        lines.extend([String::new(), format!("{title}:")]);
        lines.extend(section.into_iter().take(MOST_LINES).map(|line| format!("  {line}")));
        lines.extend((unshown > 0).then(|| format!("  and {unshown} more lines, which `allhands inspect --json` has")));
    }
    lines
}

fn bytes(count: usize) -> ByteSize {
    ByteSize(count as u64)
}

/// `3`, or `3 to 5`.
fn span<T: Ord + Copy + Display>(values: impl Iterator<Item = T> + Clone) -> String {
    match values.clone().min().zip(values.max()).map(|(least, most)| (least.to_string(), most.to_string())) {
        Some((least, most)) if least != most => format!("{least} to {most}"),
        found => found.unwrap_or_default().0,
    }
}

fn folded(job: &JobState, items: &[Item], unlisted: impl Fn(&Report) -> usize) -> Vec<String> {
    let (truncated, counts): (Vec<_>, Vec<_>) =
        job.reports().map(|(rank, report)| (rank, unlisted(report) as u128)).filter(|&(_, count)| count > 0).unzip();
    let lines = fold(items, job.names, MOST_LINES - 1).into_iter().map(|fold| {
        let count = if fold.items > fold.ranks.len() { format!(", {} in all", fold.items) } else { String::new() };
        let age = if fold.oldest.is_zero() { String::new() } else { format!(", for {}", Seconds(fold.oldest)) };
        format!("{}: {}{count}{age}", job.names.some(&fold.ranks), fold.text)
    });
    let rest = (!truncated.is_empty())
        .then(|| format!("{}: {} newer ones as well", job.names.some(&truncated), counts.iter().sum::<u128>()));
    lines.chain(rest).collect()
}

fn operations(job: &JobState) -> Vec<String> {
    let item = |rank| {
        job.pending(rank).map(move |(pending, is_stuck)| {
            let mut phrase = job.describe(pending);
            if let Some(total) = pending.total.filter(|&total| total > 0) {
                phrase.after += &format!(", {} of {} done", bytes(pending.done), bytes(total));
            }
            if !is_stuck {
                [&mut phrase.after, &mut phrase.summary].into_iter().for_each(|text| text.push_str(", under way"));
            }
            Item { rank, phrase, age: pending.age }
        })
    };
    let items = Vec::from_iter((0..job.size()).flat_map(item));
    let mut lines = folded(job, &items, |report| report.pending_count.saturating_sub(report.pending.len()));
    let idle = Vec::from_iter(job.reports().filter(|(_, report)| report.pending.is_empty()).map(|(rank, _)| rank));
    lines.splice(..0, (!idle.is_empty()).then(|| format!("{}: none", job.names.some(&idle))));
    lines
}

fn messages(job: &JobState) -> Vec<String> {
    let items = Vec::from_iter(job.reports().flat_map(|(rank, report)| {
        report.unmatched.iter().map(move |message| {
            let after = format!(" with tag {}{}, {}", message.tag, job.within(message.scope), bytes(message.len));
            Item { rank, phrase: job.names.around("from ", Some(message.source), after), age: Duration::ZERO }
        })
    }));
    folded(job, &items, |report| report.unmatched_count.saturating_sub(report.unmatched.len()))
}

fn links(job: &JobState) -> Vec<String> {
    let (mut alike, mut drained) = (BTreeMap::<_, Vec<(Rank, usize)>>::new(), Vec::new());
    for (rank, report) in job.reports() {
        for link in &report.links {
            let limits = (&link.backend, link.max_msg_size, link.eager_size, link.fragment_size, report.window);
            alike.entry(limits).or_default().push((rank, link.credit));
            // Its sends now wait for their receives, which is how a program that counts on buffering hangs.
            if link.credit < link.eager_size.unwrap_or(0).min(report.window / 4) {
                let phrase = job.names.around("little or no credit left with ", Some(link.peer), String::new());
                drained.push(Item { rank, phrase, age: Duration::ZERO });
            }
        }
    }
    let lines = alike.into_iter().map(|((backend, frame, eager, fragment, window), links)| {
        let by_rank = links.chunk_by(|one, next| one.0 == next.0);
        let ranks = Vec::from_iter(by_rank.clone().map(|links| links[0].0));
        let (count, credit) = (span(by_rank.map(<[_]>::len)), span(links.iter().map(|&(_, credit)| bytes(credit))));
        let [frame, eager, fragment, window] = [frame, eager.unwrap_or(0), fragment, window].map(bytes);
        format!(
            "{}: {count} over {backend}; max_msg_size {frame}, eager up to {eager}, fragments of {fragment}; credit {credit} of {window}",
            job.names.some(&ranks)
        )
    });
    lines.chain(folded(job, &drained, |_| 0)).collect()
}

fn ranks(job: &JobState) -> Vec<String> {
    let status = |answer: &Answer| match answer {
        Answer::Reported { report, .. } if job.size() <= FEW_RANKS => {
            format!("process {} on {}", report.pid, report.host)
        }
        Answer::Reported { report, .. } => format!("on {}", report.host),
        Answer::Departed { how: Departure::Left } => "left".into(),
        Answer::Departed { how: Departure::Failed } => "exited without a goodbye".into(),
        Answer::Departed { how: Departure::CutOff } => "cut off".into(),
        Answer::Departed { how: Departure::Lost } => "seems to have crashed".into(),
        Answer::Departed { how: Departure::ExitedLater } => "cut off, and exited later".into(),
        Answer::Silent { .. } => "no answer".into(),
    };
    let mut alike = BTreeMap::<String, Vec<Rank>>::new();
    for (rank, answer) in job.answers.iter().enumerate() {
        let mut status = status(answer);
        if let Some(roll) = job.names.roll.filter(|roll| roll.epoch.is_some()) {
            // The program knows its members by rank, as in the root of a broadcast.
            status = if job.size() <= FEW_RANKS { format!("rank {rank}, {status}") } else { status };
            status += if rank < roll.holders { "" } else { ", a newcomer" };
        }
        alike.entry(status).or_default().push(rank);
    }
    let mut alike = Vec::from_iter(alike);
    alike.sort_by_key(|(_, ranks)| ranks[0]);
    alike.into_iter().map(|(status, ranks)| format!("{}: {status}", job.names.some(&ranks))).collect()
}
