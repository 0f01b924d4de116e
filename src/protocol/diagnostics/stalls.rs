//! One warning for each collective or send that has stopped moving.

use std::{collections::BTreeMap, mem, time::Duration};

use rustc_hash::FxHashMap;

use super::{Findings, Inquiries, ScopeNames, View, report::pending};
use crate::{
    Rank,
    error::{Ranks, Seconds},
    protocol::{
        membership::Phase,
        ops::{Event, OpId, Ops},
    },
    wire::{ScopeId, report::Work},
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
    /// For each warning that waits for an inquiry: that, the stalled call's serial, its start, and until when it waits.
    inquiring: Vec<(OpId, u64, String, Duration)>,
}

impl Stalls {
    pub fn look(&mut self, ops: &mut Ops, view: View, inquiries: &mut Inquiries, names: &ScopeNames) {
        let (now, limit) = (ops.now, view.membership.detector.timing.stall_warning);
        if now < self.next_look || view.membership.phase() >= Phase::Parting {
            return;
        }
        self.next_look = now + (limit / 8).min(Duration::from_secs(1));
        let (mut before, mut stalled) = (mem::take(&mut self.watched), Vec::new());
        for pending in pending(ops, view) {
            if pending.age >= limit / 2 && matches!(pending.work, Work::Send { .. } | Work::Collective { .. }) {
                let first = Watch { done: pending.done, moved_at: now - pending.age, is_reported: false };
                let mut watch = before.remove(&pending.serial).unwrap_or(first);
                if mem::replace(&mut watch.done, pending.done) != pending.done {
                    watch.moved_at = now;
                }
                if now - watch.moved_at >= limit && !mem::replace(&mut watch.is_reported, true) {
                    stalled.push(pending);
                }
                self.watched.insert(pending.serial, watch);
            }
        }
        stalled.sort_unstable_by_key(|pending| pending.serial);

        // Sends that queue up for one rank have one cause.
        let mut sends = BTreeMap::<Rank, usize>::new();
        stalled.retain(|pending| match pending.work {
            Work::Send { to, .. } => *sends.entry(to).and_modify(|later| *later += 1).or_default() == 0,
            _ => true,
        });
        for pending in stalled.iter().take(MOST_AT_ONCE) {
            let (rank, age, scope) = (view.rank, Seconds(pending.age), describe(view, names, pending.scope));
            match (pending.work, pending.call()) {
                (Work::Send { to, tag }, _) => {
                    let (done, total) = (pending.done, pending.total.unwrap_or(0));
                    let later =
                        if sends[&to] > 0 { format!(", and for {} later ones", sends[&to]) } else { String::new() };
                    ops.raise(Event::Warning(format!(
                        "rank {rank} has waited {age} for rank {to} to receive its send with tag {tag} in {scope} \
                         ({done} of {total} bytes have gone){later}. {ADVICE}"
                    )));
                }
                (Work::Collective { signature, .. }, Some(call)) => {
                    let start =
                        format!("rank {rank} has waited {age} for {signature}, call {} in {scope}", call.number());
                    // For a communicator that has been dropped, all that is known is the whole job.
                    let group = view.groups.known().get(&call.scope.group()).cloned();
                    let group = group.unwrap_or_else(|| view.membership.group().clone());
                    self.inquiring.push((
                        inquiries.begin(ops, view, call, &group),
                        pending.serial,
                        start,
                        now + INQUIRY_TIME,
                    ));
                }
                _ => {}
            }
        }
        if let Some(more @ 1..) = stalled.len().checked_sub(MOST_AT_ONCE) {
            ops.raise(Event::Warning(format!("rank {} has {more} more operations that have stalled", view.rank)));
        }
    }

    /// Warns of the collectives whose inquiries have ended or are overdue, unless they have ended meanwhile.
    pub fn end_inquiries(&mut self, ops: &mut Ops, view: View, inquiries: &mut Inquiries) {
        for (op, serial, start, due) in mem::take(&mut self.inquiring) {
            if due <= ops.now {
                inquiries.conclude(ops, |open| open == op);
            }
            match ops.take(op).and_then(|done| done.content.into_value::<Findings>()) {
                Some(_) if !pending(ops, view).any(|pending| pending.serial == serial) => {}
                Some(findings) => ops.raise(Event::Warning(format!("{start}{findings}. {ADVICE}"))),
                None => self.inquiring.push((op, serial, start, due)),
            }
        }
    }

    /// This rank has left, and its inquiries have been concluded.
    pub fn stop(&mut self, ops: &mut Ops) {
        self.inquiring.drain(..).for_each(|(op, ..)| drop(ops.remove(op)));
    }
}

fn describe(view: View, names: &ScopeNames, scope: ScopeId) -> String {
    let name = names.get(scope).map_or("the root scope".into(), |name| format!("scope {name}"));
    let Some(group) = view.groups.known().get(&scope.group()) else { return name };
    let mut members = group.members.clone();
    members.sort_unstable();
    format!("{name} of the job's {}", Ranks(&members))
}
