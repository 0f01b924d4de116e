//! The whole diagnosis, for tools. `docs/diagnosis.md` lists the fields.

use serde_json::{Value, json};

use super::{conclusions, job_state::JobState};
use crate::{
    Rank,
    wire::{
        Departure,
        report::{Answer, Pending, Report, Work},
    },
};

pub fn of(job: &JobState) -> Value {
    let conclusions = conclusions::of(job).into_iter();
    let conclusions = conclusions.map(|found| json!({ "kind": found.kind, "ranks": found.ranks, "text": found.text }));
    let ranks = job.answers.iter().enumerate().map(|(rank, answer)| match answer {
        Answer::Reported { report, .. } => of_report(job, rank, report),
        Answer::Departed { how: Departure::Left } => json!({ "rank": rank, "state": "left" }),
        Answer::Departed { how: Departure::Failed | Departure::ExitedLater } => {
            json!({ "rank": rank, "state": "failed" })
        }
        Answer::Departed { how: Departure::CutOff } => json!({ "rank": rank, "state": "cut_off" }),
        Answer::Departed { how: Departure::Lost } => json!({ "rank": rank, "state": "lost" }),
        Answer::Silent { why } => json!({ "rank": rank, "state": "no_answer", "why": why }),
    });
    json!({ "conclusions": Value::from_iter(conclusions), "size": job.size(), "ranks": Value::from_iter(ranks) })
}

fn of_report(job: &JobState, rank: Rank, report: &Report) -> Value {
    let pending = job.pending(rank).map(|(pending, is_stuck)| of_operation(job, pending, is_stuck));
    let unmatched = report.unmatched.iter().map(|message| {
        let (scope, group) = (job.scope_name(message.scope), message.scope.group());
        json!({ "source": message.source, "tag": message.tag, "scope": scope, "group": group, "bytes": message.len })
    });
    let links = report.links.iter().map(|link| {
        json!({
            "peer": link.peer,
            "backend": link.backend,
            "max_msg_size": link.max_msg_size,
            "eager_size": link.eager_size,
            "fragment_size": link.fragment_size,
            "credit": link.credit,
            "full_credit": report.window,
        })
    });
    json!({
        "rank": rank,
        "state": "running",
        "pid": report.pid,
        "host": report.host,
        "pending": Value::from_iter(pending),
        "pending_count": report.pending_count,
        "unmatched": Value::from_iter(unmatched),
        "unmatched_count": report.unmatched_count,
        "links": Value::from_iter(links),
    })
}

fn of_operation(job: &JobState, pending: &Pending, is_stuck: bool) -> Value {
    let (kind, tag) = match pending.work {
        Work::Send { tag, .. } => ("send", Some(tag)),
        Work::Receive { tag, .. } => ("recv", tag),
        Work::Arrival { tag, .. } => ("recv", Some(tag)),
        Work::Probe { tag, .. } => ("probe", tag),
        Work::Collective { .. } => ("collective", None),
        Work::Access { .. } => ("window_access", None),
        Work::Release => ("window_release", None),
        Work::Shutdown => ("shutdown", None),
    };
    let absent = pending.call().and_then(|call| job.absent.get(&call));
    json!({
        "kind": kind,
        "text": job.describe(pending).to_string(),
        "peer": job.peer(pending),
        "tag": tag,
        "scope": job.scope_name(pending.scope),
        "group": pending.scope.group(),
        "absent": absent,
        "bytes_done": pending.done,
        "bytes_total": pending.total,
        "age_seconds": pending.age.as_secs_f64(),
        "stuck": is_stuck,
    })
}
