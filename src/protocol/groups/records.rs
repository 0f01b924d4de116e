//! What a rank remembers of a scope in which calls were given up: those that it has yet to make, and the scope's end.

use rustc_hash::FxHashMap;

use crate::{
    Rank,
    wire::{CallId, GroupId, ScopeEnd, ScopeId},
};

/// Of the scopes to which this rank holds no handle, the records of at least so many are kept, and at most twice that:
/// some 3 MiB. The guide states it.
const SCOPES_KEPT: usize = 8192;

/// A number for each order of a call. Neighbouring orders with the same number take no more room than one.
#[derive(Default)]
struct Counts {
    /// Each holds from its order up to the next. Before the first it is zero.
    steps: Vec<(u64, u64)>,
}

impl Counts {
    fn get(&self, order: u64) -> u64 {
        self.steps[..self.steps.partition_point(|&(start, _)| start <= order)].last().map_or(0, |&(_, count)| count)
    }

    fn set(&mut self, order: u64, count: u64) {
        let (next, place) = (order + 1, |order| self.steps.partition_point(|&(start, _)| start < order));
        let (replaced, after) = (place(order)..place(next + 1), self.get(next));
        self.steps.splice(replaced, [(order, count), (next, after)]);
        let mut before = 0;
        self.steps.retain(|&(_, count)| std::mem::replace(&mut before, count) != count);
    }
}

#[derive(Default)]
struct Record {
    /// How many uses of each call were called off before this rank made them.
    owed: Counts,
    /// Who gave up the latest of those.
    by: Rank,
    end: Option<ScopeEnd>,
    /// Greater for a record that changed later.
    stamp: u64,
}

#[derive(Default)]
pub struct Records {
    scopes: FxHashMap<ScopeId, Record>,
    clock: u64,
    /// How many were in use at the last sweep. They do not count against the limit.
    in_use: usize,
}

impl Records {
    fn change(&mut self, scope: ScopeId) -> &mut Record {
        self.clock += 1;
        let record = self.scopes.entry(scope).or_default();
        record.stamp = self.clock;
        record
    }

    /// This rank's next use of `call` has been called off already.
    pub fn owe(&mut self, call: CallId, by: Rank) {
        let record = self.change(call.scope);
        record.owed.set(call.order, record.owed.get(call.order) + 1);
        record.by = by;
    }

    /// This rank makes `call`. Returns who gave it up, if it has been called off.
    pub fn take_owed(&mut self, call: CallId) -> Option<Rank> {
        let record = self.scopes.get_mut(&call.scope)?;
        record.owed.set(call.order, record.owed.get(call.order).checked_sub(1)?);
        let by = record.by;
        if record.owed.steps.is_empty() && record.end.is_none() {
            self.scopes.remove(&call.scope);
        }
        Some(by)
    }

    /// The first cause of a scope's end stands, unless a later one stops calls that it would let finish.
    pub fn would_change(&self, scope: ScopeId, why: ScopeEnd) -> bool {
        self.end_of(scope).is_none_or(|known| known.lets_calls_finish() && !why.lets_calls_finish())
    }

    pub fn end(&mut self, scope: ScopeId, why: ScopeEnd) {
        self.change(scope).end = Some(why);
    }

    pub fn end_of(&self, scope: ScopeId) -> Option<ScopeEnd> {
        self.scopes.get(&scope)?.end
    }

    /// Whether the collectives of the group's own scope have ended.
    pub fn has_ended_root_of(&self, group: GroupId) -> bool {
        !self.is_empty() && self.end_of(ScopeId::default().within(group)).is_some()
    }

    pub fn forget_groups(&mut self, chosen: impl Fn(GroupId) -> bool) {
        self.scopes.retain(|scope, _| !chosen(scope.group()));
    }

    pub fn contains(&self, scope: ScopeId) -> bool {
        self.scopes.contains_key(&scope)
    }

    pub fn is_empty(&self) -> bool {
        self.scopes.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.scopes.len() >= 2 * (self.in_use + SCOPES_KEPT)
    }

    /// Forgets the oldest records of scopes that are not in use.
    pub fn sweep(&mut self, is_in_use: impl Fn(ScopeId) -> bool) {
        let unused = self.scopes.iter().filter(|(scope, _)| !is_in_use(**scope));
        let mut unused = Vec::from_iter(unused.map(|(&scope, record)| (record.stamp, scope)));
        self.in_use = self.scopes.len() - unused.len();
        unused.sort_unstable();
        for (_, scope) in unused.iter().rev().skip(SCOPES_KEPT) {
            self.scopes.remove(scope);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(scope: u64, order: u64) -> CallId {
        CallId { scope: ScopeId { low: scope, high: 0 }, order }
    }

    #[test]
    fn each_call_that_is_owed_is_taken_once_in_any_order() {
        let (mut random, mut records, mut model) = (fastrand::Rng::with_seed(1), Records::default(), [0; 6]);
        for _ in 0..10_000 {
            let order = random.usize(..model.len());
            if random.u8(..5) < 2 {
                records.owe(call(0, order as u64), 7);
                model[order] += 1;
            } else {
                assert_eq!(records.take_owed(call(0, order as u64)), (model[order] > 0).then_some(7));
                model[order] = i32::max(model[order] - 1, 0);
            }
            assert_eq!(records.is_empty(), model == [0; 6]);
        }
    }

    #[test]
    fn a_run_of_calls_takes_the_room_of_one() {
        let mut records = Records::default();
        (0..3).flat_map(|_| 0..1000).for_each(|order| records.owe(call(0, order), 1));
        assert_eq!(records.scopes[&call(0, 0).scope].owed.steps, [(0, 3), (1000, 0)]);
    }

    #[test]
    fn a_sweep_keeps_the_latest_scopes_and_those_in_use() {
        let (mut records, last) = (Records::default(), 10 * SCOPES_KEPT as u64);
        for scope in 0..=last {
            records.owe(call(scope, 0), 1);
            if records.is_full() {
                records.sweep(|scope| scope.low == 0);
            }
            assert!(records.scopes.len() <= 2 * SCOPES_KEPT + 2);
        }
        let kept = [0, 1, last + 1 - SCOPES_KEPT as u64].map(|scope| records.take_owed(call(scope, 0)).is_some());
        assert_eq!(kept, [true, false, true]);
    }
}
