//! One warning for each collective or send that has stopped moving.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;

use super::{Findings, Group, OpId, Protocol, group::WHOLE_JOB, leaving::Phase};
use crate::{
    Rank,
    error::{Ranks, Seconds},
    wire::{
        ScopeId,
        report::{Pending, Work},
    },
};

/// How long the other ranks have to say whether they have made a call.
const INQUIRY_TIME: Duration = Duration::from_secs(1);
/// More warnings at one time would say nothing new, so the rest are counted.
const MOST_AT_ONCE: usize = 16;
const ADVICE: &str = "`allhands inspect` shows what every rank is waiting for";

/// An operation that has been pending for a while.
struct Watch {
    done: usize,
    moved_at: Duration,
    is_reported: bool,
}

#[derive(Default)]
pub struct Stalls {
    next_look: Duration,
    /// By serial.
    watched: FxHashMap<u64, Watch>,
    /// The start of each warning that waits for an inquiry, and until when it does.
    inquiring: Vec<(OpId, String, Duration)>,
}

impl Protocol {
    pub(super) fn look_for_stalls(&mut self) {
        let (now, limit) = (self.now(), self.liveness.timing.stall_warning);
        self.end_inquiries(|due| due <= now);
        if now < self.stalls.next_look || self.phase >= Phase::Parting {
            return;
        }
        self.stalls.next_look = now + (limit / 8).min(Duration::from_secs(1));
        let (mut before, mut watched, mut stalled) =
            (mem::take(&mut self.stalls.watched), FxHashMap::default(), Vec::new());
        for (_, pending) in self.pending() {
            if pending.age >= limit / 2 && matches!(pending.work, Work::Send { .. } | Work::Collective { .. }) {
                let first = Watch { done: pending.done, moved_at: now - pending.age, is_reported: false };
                let mut watch = before.remove(&pending.serial).unwrap_or(first);
                if mem::replace(&mut watch.done, pending.done) != pending.done {
                    watch.moved_at = now;
                }
                if now - watch.moved_at >= limit && !mem::replace(&mut watch.is_reported, true) {
                    stalled.push(pending);
                }
                watched.insert(pending.serial, watch);
            }
        }
        self.stalls.watched = watched;
        stalled.sort_unstable_by_key(|pending| pending.serial);
        self.warn_of(&stalled);
    }

    fn warn_of(&mut self, stalled: &[Pending]) {
        // Sends that queue up for one rank have one cause.
        let mut sends = BTreeMap::<Rank, usize>::new();
        let is_first = |pending: &&Pending| match pending.work {
            Work::Send { to, .. } => *sends.entry(to).and_modify(|later| *later += 1).or_default() == 0,
            _ => true,
        };
        let firsts = Vec::from_iter(stalled.iter().filter(is_first));
        for pending in firsts.iter().take(MOST_AT_ONCE) {
            let (rank, age, scope) = (self.rank, Seconds(pending.age), self.describe_scope(pending.scope));
            match (pending.work, pending.call()) {
                (Work::Send { to, tag }, _) => {
                    let (done, total) = (pending.done, pending.total.unwrap_or(0));
                    let later =
                        if sends[&to] > 0 { format!(", and for {} later ones", sends[&to]) } else { String::new() };
                    self.warnings.push(format!(
                        "rank {rank} has waited {age} for rank {to} to receive its send with tag {tag} in {scope} \
                         ({done} of {total} bytes have gone){later}. {ADVICE}"
                    ));
                }
                (Work::Collective { signature, .. }, Some(call)) => {
                    let start =
                        format!("rank {rank} has waited {age} for {signature}, call {} in {scope}", call.number());
                    let inquiry = self.inquire(call, &self.group_of(call.scope));
                    self.stalls.inquiring.push((inquiry, start, self.now() + INQUIRY_TIME));
                }
                _ => {}
            }
        }
        if let Some(more @ 1..) = firsts.len().checked_sub(MOST_AT_ONCE) {
            self.warnings.push(format!("rank {} has {more} more operations that have stalled", self.rank));
        }
    }

    /// Warns of the collectives whose inquiries have ended, or are overdue.
    pub(super) fn end_inquiries(&mut self, is_overdue: impl Fn(Duration) -> bool) {
        for (op, start, due) in mem::take(&mut self.stalls.inquiring) {
            if is_overdue(due) {
                self.conclude(op);
            }
            match self.operations.take(op).and_then(|done| done.content.into_value::<Findings>()) {
                Some(findings) => self.warnings.push(format!("{start}{findings}. {ADVICE}")),
                None => self.stalls.inquiring.push((op, start, due)),
            }
        }
    }

    /// For a communicator that has been dropped, all that is known is the whole job.
    fn group_of(&self, scope: ScopeId) -> Arc<Group> {
        self.groups.get(&scope.group()).cloned().unwrap_or_else(|| Arc::new(Group::whole_job(self.rank, self.size)))
    }

    fn describe_scope(&self, scope: ScopeId) -> String {
        let name = self.scope_name(scope).map_or("the root scope".into(), |name| format!("scope {name}"));
        let Some(group) = self.groups.get(&scope.group()).filter(|group| group.id != WHOLE_JOB) else { return name };
        let mut members = group.members.clone();
        members.sort_unstable();
        format!("{name} of the job's {}", Ranks(&members))
    }
}
