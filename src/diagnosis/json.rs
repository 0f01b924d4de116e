//! The whole diagnosis, for tools. `docs/diagnosis.md` lists the fields.

use serde_json::{Value, json};

use super::{conclusions, job_state::JobState};
use crate::{
    Rank,
    wire::{
        Departure, ScopeId,
        report::{Answer, Pending, Report, Seat, Work},
    },
};

pub fn of(job: &JobState) -> Value {
    let conclusions = conclusions::of(job).into_iter();
    let conclusions = conclusions.map(|found| {
        let conclusion = json!({ "kind": found.kind, "ranks": found.ranks, "text": found.text });
        in_cluster(job, conclusion, || json!({ "names": names(job, &found.ranks) }))
    });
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
    let ranks = ranks.enumerate().map(|(rank, state)| in_cluster(job, state, || of_member(job, rank)));
    let whole =
        json!({ "conclusions": Value::from_iter(conclusions), "size": job.size(), "ranks": Value::from_iter(ranks) });
    in_cluster(job, whole, || json!({ "epoch": job.names.roll.and_then(|roll| roll.epoch) }))
}

/// `object`, in which a cluster has these fields set.
fn in_cluster(job: &JobState, mut object: Value, fields: impl FnOnce() -> Value) -> Value {
    if let (Some(Value::Object(fields)), Value::Object(object)) = (job.names.roll.map(|_| fields()), &mut object) {
        object.extend(fields);
    }
    object
}

fn names(job: &JobState, ranks: &[Rank]) -> Value {
    ranks.iter().map(|&rank| job.names.bare(rank)).collect()
}

/// A process that is not in the epoch has no rank.
fn rank_in_epoch(job: &JobState, rank: Rank) -> Option<Rank> {
    (rank < job.size()).then_some(rank)
}

/// The group of all is 0, as in a job. Requests by name are in none.
fn group(job: &JobState, scope: ScopeId) -> Value {
    match scope.group() {
        0 if job.names.roll.is_some() => Value::Null,
        group if group == job.root() => 0.into(),
        group => group.into(),
    }
}

fn of_member(job: &JobState, rank: Rank) -> Value {
    let at = if let Some(Seat::Member { at, .. }) = job.seat(rank) { Some(at) } else { None };
    json!({
        "name": job.names.bare(rank),
        "newcomer": job.names.roll.is_some_and(|roll| rank >= roll.holders),
        "epoch": at.map(|at| at.epoch),
        "step": at.map(|at| at.step),
    })
}

fn of_report(job: &JobState, rank: Rank, report: &Report) -> Value {
    let pending = job.pending(rank).map(|(pending, is_stuck)| of_operation(job, pending, is_stuck));
    let unmatched = report.unmatched.iter().map(|message| {
        let (scope, group) = (job.scope_name(message.scope), group(job, message.scope));
        let (source, tag) = (message.source, message.tag);
        let message = json!({ "source": source, "tag": tag, "scope": scope, "group": group, "bytes": message.len });
        in_cluster(
            job,
            message,
            || json!({ "source": rank_in_epoch(job, source), "source_name": job.names.bare(source) }),
        )
    });
    let links = report.links.iter().map(|link| {
        let state = json!({
            "peer": link.peer,
            "backend": link.backend,
            "max_msg_size": link.max_msg_size,
            "eager_size": link.eager_size,
            "fragment_size": link.fragment_size,
            "credit": link.credit,
            "full_credit": report.window,
        });
        in_cluster(
            job,
            state,
            || json!({ "peer": rank_in_epoch(job, link.peer), "peer_name": job.names.bare(link.peer) }),
        )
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
    let operation = json!({
        "kind": kind,
        "text": job.describe(pending).to_string(),
        "peer": job.peer(pending),
        "tag": tag,
        "scope": job.scope_name(pending.scope),
        "group": group(job, pending.scope),
        "absent": absent,
        "bytes_done": pending.done,
        "bytes_total": pending.total,
        "age_seconds": pending.age.as_secs_f64(),
        "stuck": is_stuck,
    });
    in_cluster(job, operation, || {
        let peer = pending.peer().and_then(|peer| job.names.bare(peer));
        json!({ "peer_name": peer, "absent_names": absent.map(|absent| names(job, absent)) })
    })
}
