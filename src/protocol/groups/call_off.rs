//! Calling a collective off on every rank, or finding that it is too late. See "Giving up" in `docs/architecture.md`.
//!
//! All of it passes round the ring of the call's group:
//!
//! 1. A rank that gives up *halts*: it promises not to finish the call, and has the next rank halt too.
//! 2. A rank that is past promising answers `Resume`, which goes back through all that have halted.
//! 3. Otherwise a token from the first rank goes round three times. Its first lap finds that all have halted. In the
//!    second, each stops the call, and has its messages discarded. In the third, each lets the next use of the id begin.

use std::{sync::Arc, task::Poll};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Groups,
    calls::{Stage, Turn},
    records::Records,
};
use crate::{
    Error, Rank, Result,
    protocol::{
        channel::Channels,
        matching::{Matching, Pattern},
        membership::{Agreements, Floor, Group, Membership, errors::cancelled},
        ops::{Event, OpId, Ops},
    },
    wire::{CallId, Collective, Departure, Frame, GroupId, Refusal, ScopeEnd, ScopeId},
};

/// The parts that a call is called off with.
pub struct Context<'a> {
    pub ops: &'a mut Ops,
    pub matching: &'a mut Matching,
    pub channels: &'a mut Channels,
    pub membership: &'a Membership,
    pub agreements: &'a Agreements,
    pub groups: &'a mut Groups,
}

/// A `Halt` from the rank before this one.
#[derive(Clone, Copy)]
struct Request {
    from: Rank,
    by: Rank,
    /// It is about the use after the one that runs here, and waits for that one's end.
    is_early: bool,
    /// The token, while it waits here, as the count of its hops.
    token: Option<usize>,
}

/// This rank's promise not to finish the use whose turn it is.
struct Halt {
    group: Arc<Group>,
    by: Rank,
    is_called_off: bool,
    /// How many ranks have yet to say that they have discarded this one's messages.
    unflushed: usize,
    /// The stopped call while it may hold another rank's memory, and while it waits for its own to come back.
    borrower: Option<OpId>,
    lender: Option<OpId>,
}

/// The dropped calls of a scope that may turn out to have been too late, and the later calls that wait to know.
#[derive(Default)]
struct Doubt {
    dropped: usize,
    waiting: Vec<CallId>,
}

#[derive(Default)]
pub struct CallOffs {
    requests: FxHashMap<CallId, Request>,
    halts: FxHashMap<CallId, Halt>,
    doubts: FxHashMap<ScopeId, Doubt>,
    pub records: Records,
    /// The number of each rank's latest `ScopeEnded`, so that each is passed on once.
    notices: FxHashMap<Rank, u64>,
}

impl CallOffs {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.halts.is_empty()
    }

    #[cfg(test)]
    pub fn has_ended(&self) -> bool {
        self.is_idle() && self.doubts.is_empty()
    }

    pub fn halts(&self) -> usize {
        self.halts.len()
    }

    /// The calls that are being called off.
    pub fn ids(&self) -> impl Iterator<Item = CallId> {
        self.requests.keys().chain(self.halts.keys()).copied()
    }

    fn is_busy_with(&self, id: CallId) -> bool {
        self.requests.contains_key(&id) || self.halts.contains_key(&id)
    }

    /// Whether a new call has anything to be [admitted](Self::admit) for.
    #[inline]
    pub fn concerns(&self, id: CallId) -> bool {
        !(self.is_idle() && self.records.is_empty()) && self.look_up(id)
    }

    #[inline(never)]
    fn look_up(&self, id: CallId) -> bool {
        self.is_busy_with(id) || self.records.contains(id.scope) || self.doubts.contains_key(&id.scope)
    }

    /// Fails a new call that has been called off, or whose scope has ended. Any other is to be queued, and reviewed.
    pub fn admit(&mut self, groups: &mut Groups, id: CallId) -> Result<()> {
        if let Some(why) = self.records.end_of(id.scope) {
            return Err(groups.error_of_scope(why));
        }
        let Some(by) = self.records.take_owed(id) else { return Ok(()) };
        groups.calls.note_end(id);
        Err(cancelled(by))
    }

    // This rank's calls.

    /// Has a call called off, unless it is too late. A call that `is_dropped` then leaves this rank out of step.
    pub fn give_up(&mut self, cx: &mut Context, op: OpId, is_dropped: bool) {
        let (own, call) = (cx.groups.rank, cx.groups.calls.at(op));
        let (id, stage) = (call.id, call.stage);
        if call.is_alone(own) || cx.groups.error(id.scope.group()).is_some() {
            return;
        }
        match stage {
            Stage::Queued => {
                cx.groups.calls.forfeit(op);
                let error = self.error_of(cx, id, own);
                self.stop(cx, op, error);
            }
            Stage::Running | Stage::Held => {
                let call = cx.groups.calls.at(op);
                call.is_given_up = true;
                if is_dropped && !std::mem::replace(&mut call.is_dropped, true) {
                    self.doubts.entry(id.scope).or_default().dropped += 1;
                }
            }
            Stage::Committed | Stage::Ended if is_dropped && cx.ops.succeeded(op) != Some(false) => {
                return self.end_scope(cx, id.scope, ScopeEnd::Dropped { rank: own });
            }
            Stage::Committed | Stage::Ended | Stage::Stopped => return,
        }
        self.review(cx, id);
    }

    /// Makes it too late to call `op` off. If it is pending, that becomes runnable when the ranks have decided.
    pub fn commit(&mut self, groups: &mut Groups, op: OpId) -> Poll<Result<()>> {
        groups.calls.obstacle(Some(op)).map_or(Ok(()), Err)?;
        let call = groups.calls.at(op);
        if self.halts.contains_key(&call.id) {
            return Poll::Pending;
        }
        call.stage = Stage::Committed;
        Poll::Ready(Ok(()))
    }

    /// A stopped call has let go of all that it borrowed. It is ready, and runnable, once every rank's has.
    pub fn poll_all_stopped(&mut self, cx: &mut Context, op: OpId) -> Poll<()> {
        let id = cx.groups.calls.at(op).id;
        if let Some(halt) = self.halts.get_mut(&id).filter(|halt| halt.borrower == Some(op)) {
            (halt.borrower, halt.lender) = (None, Some(op));
            self.review(cx, id);
        }
        if self.halts.get(&id).is_some_and(|halt| halt.lender == Some(op)) { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Completes a call whose algorithm has ended, unless this rank has promised not to.
    pub fn end_call(&mut self, cx: &mut Context, op: OpId, error: Option<Error>) {
        let call = cx.groups.calls.at(op);
        let id = call.id;
        match (call.stage, self.halts.get_mut(&id)) {
            (Stage::Running, Some(_)) if error.is_none() => return call.stage = Stage::Held,
            (Stage::Stopped, Some(halt)) => _ = halt.borrower.take_if(|borrower| *borrower == op),
            (Stage::Stopped, None) => {}
            _ => _ = self.requests.entry(id).and_modify(|request| request.is_early = false),
        }
        cx.groups.end_call(cx.ops, op, error);
        self.resolve_doubt(cx, op, id.scope);
        self.review(cx, id);
    }

    fn error_of(&self, cx: &Context, id: CallId, by: Rank) -> Error {
        self.records.end_of(id.scope).map_or_else(|| cancelled(by), |why| cx.groups.error_of_scope(why))
    }

    /// Ends a call with `error`, once its steps have. Returns how many ranks are asked to discard its messages.
    fn stop(&mut self, cx: &mut Context, op: OpId, error: Error) -> usize {
        let (id, group) = (cx.groups.calls.at(op).id, cx.groups.calls.group_of(op).clone());
        let (stage, mut linked) = (cx.groups.calls.stop(cx.ops, op, error.clone()), Vec::new());
        if stage != Stage::Queued {
            cx.matching.fail_posted(cx.ops, &error, |pattern| pattern.call() == Some(id));
            cx.channels.fail_queued(cx.ops, &error, |_, envelope| envelope.call() == Some(id));
            linked.extend(cx.channels.open_ranks().into_iter().filter(|&rank| group.place_of(rank).is_some()));
            linked.iter().for_each(|&rank| cx.ops.raise(Event::Send(rank, Frame::Flush { call: id })));
        }
        self.resolve_doubt(cx, op, id.scope);
        if stage == Stage::Held {
            cx.groups.end_call(cx.ops, op, None);
        } else {
            cx.ops.runnable.push_back(op);
        }
        linked.len()
    }

    /// If `op` was dropped, the later calls of its scope need not wait for it any more.
    fn resolve_doubt(&mut self, cx: &mut Context, op: OpId, scope: ScopeId) {
        let was_dropped = std::mem::take(&mut cx.groups.calls.at(op).is_dropped);
        let Some(doubt) = self.doubts.get_mut(&scope).filter(|_| was_dropped) else { return };
        doubt.dropped -= 1;
        if doubt.dropped == 0 {
            let waiting = self.doubts.remove(&scope).unwrap_or_default().waiting;
            waiting.into_iter().for_each(|id| cx.ops.raise(Event::CallDue(id)));
        }
    }

    // The ring.

    /// Does what is due for the use of `id` whose turn it is: halts it, starts it, or passes the token on.
    pub fn review(&mut self, cx: &mut Context, id: CallId) {
        if self.halts.contains_key(&id) {
            return self.pass_token(cx, id);
        }
        let (own, request) = (cx.groups.rank, self.requests.get(&id).copied().filter(|request| !request.is_early));
        let op = match (cx.groups.calls.turn(id), request) {
            (Some(Turn::Of(op)), _) => op,
            (_, Some(request)) => return self.halt(cx, id, request.by),
            (Some(Turn::Forfeited), None) => return self.halt(cx, id, own),
            (None, None) => return,
        };
        let call = cx.groups.calls.at(op);
        match (call.stage, request, self.doubts.get_mut(&id.scope)) {
            (Stage::Committed, ..) => self.decline(cx, id),
            (_, Some(request), _) => self.halt(cx, id, request.by),
            _ if call.is_given_up => self.halt(cx, id, own),
            (Stage::Queued, _, Some(doubt)) => doubt.waiting.push(id),
            (Stage::Queued, _, None) => {
                call.stage = Stage::Running;
                cx.ops.runnable.push_back(op);
            }
            _ => {}
        }
    }

    /// Reviews the requests about groups that this rank did not know when they came.
    pub fn review_requests(&mut self, cx: &mut Context) {
        Vec::from_iter(self.requests.keys().copied()).into_iter().for_each(|id| self.review(cx, id));
    }

    /// Tells the rank before, if that has asked about this use, that it is too late.
    fn decline(&mut self, cx: &mut Context, id: CallId) {
        if let Some(&Request { from, is_early: false, .. }) = self.requests.get(&id) {
            self.requests.remove(&id);
            cx.ops.raise(Event::Send(from, Frame::Resume { call: id }));
        }
    }

    fn halt(&mut self, cx: &mut Context, id: CallId, by: Rank) {
        let (own, running) = (cx.groups.rank, cx.running(id));
        if let Some(error) = cx.groups.error(id.scope.group()) {
            return self.stop_all(cx, &error, |other| other == id);
        }
        let group = running.map(|op| cx.groups.calls.group_of(op)).or_else(|| cx.groups.find(id.scope.group()));
        let Some(group) = group.cloned() else {
            if !cx.may_get(id.scope.group()) {
                self.end_scope(cx, id.scope, ScopeEnd::NoHandle { rank: own });
            }
            return;
        };
        if let Some(why) = cx.membership.first_departed(&group).map(|(rank, how)| ScopeEnd::Departed { rank, how }) {
            return self.end_scope(cx, id.scope, why);
        }
        // A control frame overtakes the messages that are queued, so those do not count.
        let [_, next] = group.neighbours();
        if next == own {
            // Only a rank that is no member can have asked.
            return self.release(cx, id);
        }
        let sent = running.map_or(0, |op| cx.groups.calls.at(op).count.sent - cx.channels.queued_steps(next, id));
        cx.ops.raise(Event::Connect(next));
        cx.ops.raise(Event::Send(next, Frame::Halt { call: id, by, sent }));
        if group.rank == 0 {
            cx.ops.raise(Event::Send(next, Frame::CallOff { call: id, hops: 1 }));
        }
        self.halts.insert(id, Halt { group, by, is_called_off: false, unflushed: 0, borrower: None, lender: None });
        self.pass_token(cx, id);
    }

    /// A key can be used again, so an id does not say which use is meant, and no rank counts uses. But every use sends
    /// to the next rank, and no rank is more than one use from another. So this rank is at the same use as the one
    /// before if it accounts for exactly the messages that that one has `sent` in it. With more it is still at the use
    /// before, and with fewer it has finished.
    fn handle_halt(&mut self, cx: &mut Context, from: Rank, id: CallId, by: Rank, sent: u64) {
        if let Some(why) = self.records.end_of(id.scope).filter(|why| !why.lets_calls_finish()) {
            return remind(cx, from, id.scope, why);
        } else if cx.groups.error(id.scope.group()).is_some() {
            return;
        }
        let (posted, unmatched) = cx.matching.mailbox.count(&Pattern::of_call(id, from));
        let taken = cx.running(id).map_or(0, |op| cx.groups.calls.at(op).count.asked.saturating_sub(posted));
        if taken + unmatched < sent {
            return cx.ops.raise(Event::Send(from, Frame::Resume { call: id }));
        }
        let is_early = taken + unmatched > sent && cx.running(id).is_some();
        self.requests.insert(id, Request { from, by, is_early, token: None });
        self.review(cx, id);
    }

    fn handle_resume(&mut self, cx: &mut Context, id: CallId) {
        let Some(op) = cx.running(id).filter(|_| self.halts.get(&id).is_some_and(|halt| !halt.is_called_off)) else {
            return;
        };
        self.halts.remove(&id);
        self.decline(cx, id);
        let call = cx.groups.calls.at(op);
        let (stage, is_dropped) = (std::mem::replace(&mut call.stage, Stage::Committed), call.is_dropped);
        if is_dropped {
            self.end_scope(cx, id.scope, ScopeEnd::Dropped { rank: cx.groups.rank });
            self.resolve_doubt(cx, op, id.scope);
        }
        if stage == Stage::Held { self.end_call(cx, op, None) } else { cx.ops.runnable.push_back(op) }
    }

    fn pass_token(&mut self, cx: &mut Context, id: CallId) {
        let request = self.requests.get(&id).filter(|request| !request.is_early);
        let (Some(hops), Some(halt)) = (request.and_then(|request| request.token), self.halts.get(&id)) else { return };
        // A lap begins at the rank where the one before has ended.
        let (lap, [_, next]) = (halt.group.members.len() - 1, halt.group.neighbours());
        if hops >= lap && !halt.is_called_off {
            self.call_off(cx, id, halt.by);
        }
        if self.halts.get(&id).is_none_or(|halt| halt.unflushed > 0 || halt.borrower.is_some()) {
            return;
        }
        self.requests.entry(id).and_modify(|request| request.token = None);
        if hops < 3 * lap {
            cx.ops.raise(Event::Send(next, Frame::CallOff { call: id, hops: hops as u32 + 1 }));
        }
        if hops >= 2 * lap {
            // Only after the token, so that the next rank is done with this use before it hears of another.
            self.release(cx, id);
            self.review(cx, id);
        }
    }

    fn call_off(&mut self, cx: &mut Context, id: CallId, by: Rank) {
        let (mut unflushed, mut borrower) = (0, None);
        match cx.groups.calls.turn(id) {
            Some(Turn::Of(op)) => {
                // A `split` that is called off has succeeded nowhere.
                cx.groups.calls.at(op).fresh_id = None;
                borrower = (cx.groups.calls.at(op).stage == Stage::Running).then_some(op);
                unflushed = self.stop(cx, op, self.error_of(cx, id, by));
            }
            Some(Turn::Forfeited) => cx.groups.calls.skip_turn(id),
            None => {
                self.records.owe(id, by);
                cx.ops.raise(Event::ScopeRecorded);
            }
        }
        self.halts
            .entry(id)
            .and_modify(|it| (it.is_called_off, it.unflushed, it.borrower) = (true, unflushed, borrower));
    }

    fn release(&mut self, cx: &mut Context, id: CallId) {
        self.requests.remove(&id);
        cx.ops.runnable.extend(self.halts.remove(&id).and_then(|halt| halt.lender));
    }

    pub fn handle_frame(&mut self, cx: &mut Context, from: Rank, frame: Frame) {
        match frame {
            Frame::Halt { call, by, sent } => self.handle_halt(cx, from, call, by, sent),
            Frame::Resume { call } => self.handle_resume(cx, call),
            Frame::CallOff { call, hops } => {
                self.requests.entry(call).and_modify(|request| request.token = Some(hops.min(u32::MAX - 1) as usize));
                self.pass_token(cx, call);
            }
            Frame::Flush { call } => {
                while let Some(message) = cx.matching.mailbox.first_message(&Pattern::of_call(call, from)) {
                    let (label, body) = cx.matching.mailbox.take(message);
                    cx.matching.turn_away(cx.ops, &label, body, Refusal::Withdrawn);
                }
                cx.ops.raise(Event::Send(from, Frame::Flushed { call }));
            }
            Frame::Flushed { call } => {
                self.halts.entry(call).and_modify(|halt| halt.unflushed = halt.unflushed.saturating_sub(1));
                self.pass_token(cx, call);
            }
            Frame::ScopeEnded { scope, why, origin, number } => {
                let latest = self.notices.entry(origin).or_default();
                if number > *latest && origin != cx.groups.rank {
                    *latest = number;
                    cx.ops.raise(Event::Broadcast(frame));
                }
                self.apply_end(cx, scope, why);
            }
            _ => unreachable!("it is for another part"),
        }
    }

    // The end of a scope.

    /// Ends the collectives of one scope on every rank.
    pub fn end_scope(&mut self, cx: &mut Context, scope: ScopeId, why: ScopeEnd) {
        if self.records.would_change(scope, why) {
            let (origin, number) = (cx.groups.rank, self.notices.entry(cx.groups.rank).or_default());
            *number += 1;
            // First, so that on each link it precedes every frame that it leads to.
            cx.ops.raise(Event::Broadcast(Frame::ScopeEnded { scope, why, origin, number: *number }));
        }
        self.apply_end(cx, scope, why);
    }

    fn apply_end(&mut self, cx: &mut Context, scope: ScopeId, why: ScopeEnd) {
        if !self.records.would_change(scope, why) {
            return;
        }
        self.records.end(scope, why);
        if why.lets_calls_finish() {
            let calls = cx.groups.calls.live().filter(|(_, call)| call.id.scope == scope);
            Vec::from_iter(calls.map(|(op, _)| op)).into_iter().for_each(|op| self.give_up(cx, op, false));
        } else {
            self.stop_all(cx, &cx.groups.error_of_scope(why), |id| id.scope == scope);
        }
        cx.ops.raise(Event::ScopeEnded);
        cx.ops.raise(Event::ScopeRecorded);
    }

    /// Stops every use of the `chosen` ids, with no word from the other ranks.
    fn stop_all(&mut self, cx: &mut Context, error: &Error, chosen: impl Fn(CallId) -> bool) {
        let ids = self.ids().chain(cx.groups.calls.live_ids());
        for id in Vec::from_iter(ids.filter(|&id| chosen(id))) {
            self.release(cx, id);
            while let Some(turn) = cx.groups.calls.turn(id) {
                match turn {
                    Turn::Of(op) => _ = self.stop(cx, op, error.clone()),
                    Turn::Forfeited => cx.groups.calls.skip_turn(id),
                }
            }
        }
    }

    /// The group's collectives have ended. A call that nobody has given up fails at its next step, if it has one.
    pub fn abort(&mut self, cx: &mut Context, group: GroupId, error: &Error) {
        let is_undisturbed =
            |op| cx.groups.calls.get(op).is_some_and(|it| it.stage != Stage::Queued && !it.is_given_up);
        let goes_on =
            |id| !self.is_busy_with(id) && matches!(cx.groups.calls.turn(id), Some(Turn::Of(op)) if is_undisturbed(op));
        let spared = FxHashSet::from_iter(cx.groups.calls.live_ids().filter(|&id| goes_on(id)));
        self.stop_all(cx, error, |id| id.scope.group() == group && !spared.contains(&id));
    }

    /// The groups below `floor` have ended, and no more frames about them are read.
    pub fn end_epoch(&mut self, cx: &mut Context, floor: Floor, error: &Error) {
        let groups = cx.groups.calls.live_ids().chain(self.ids()).map(|id| id.scope.group());
        for group in FxHashSet::from_iter(groups.filter(|&group| floor.has_ended(group))) {
            self.abort(cx, group, error);
        }
        self.records.forget_groups(|group| floor.has_ended(group));
    }

    pub fn forget(&mut self, rank: Rank) {
        self.notices.remove(&rank);
    }

    /// No token can pass `rank` any more, so the scopes whose ring it is on end.
    pub fn break_rings(&mut self, cx: &mut Context, rank: Rank, why: ScopeEnd) {
        // A rank that leaves has passed on each token that it has seen, or else has ended that scope itself.
        let has_left = matches!(why, ScopeEnd::Departed { how: Departure::Left, .. });
        let is_broken = |halt: &Halt| halt.group.place_of(rank).is_some() && !(has_left && halt.is_called_off);
        let broken = self.halts.iter().filter(|(_, halt)| is_broken(halt));
        Vec::from_iter(broken.map(|(id, _)| id.scope)).into_iter().for_each(|scope| self.end_scope(cx, scope, why));
    }

    /// Why no call will ever take a message of `id` from `source`, if that is so.
    pub fn refusal(&mut self, cx: &mut Context, id: CallId, source: Rank) -> Option<Refusal> {
        let (rank, is_known) = (cx.groups.rank, cx.groups.find(id.scope.group()).is_some());
        let is_running = cx.membership.is_running();
        if is_running && is_known && self.records.is_empty() || cx.groups.calls.is_live(id) || self.is_busy_with(id) {
            return None;
        }
        // Its sender would wait for a call that this rank will never make.
        if !is_running {
            self.end_scope(cx, id.scope, ScopeEnd::Departed { rank, how: Departure::Left });
        } else if !is_known && !cx.may_get(id.scope.group()) {
            self.end_scope(cx, id.scope, ScopeEnd::NoHandle { rank });
        }
        let why = self.records.end_of(id.scope)?;
        remind(cx, source, id.scope, why);
        (!why.lets_calls_finish()).then_some(Refusal::Withdrawn)
    }
}

/// Tells one rank of a scope's end. Its link may have opened after the notice, or it may have forgotten.
fn remind(cx: &mut Context, rank: Rank, scope: ScopeId, why: ScopeEnd) {
    cx.ops.raise(Event::Send(rank, Frame::ScopeEnded { scope, why, origin: cx.groups.rank, number: 0 }));
}

impl Context<'_> {
    /// The use of `id` that has started, if one has.
    fn running(&self, id: CallId) -> Option<OpId> {
        let Turn::Of(op) = self.groups.calls.turn(id)? else { return None };
        self.groups.calls.get(op).is_some_and(|call| call.stage != Stage::Queued).then_some(op)
    }

    /// Whether a `split`, a `shrink` or a step that has ended elsewhere may be about to give this rank a group that it lacks.
    fn may_get(&self, group: GroupId) -> bool {
        let calls = self.groups.calls.live().map(|(_, call)| call.signature.collective);
        let mut verbs = calls.chain(self.agreements.live().map(|(_, _, verb, _)| verb));
        let may_form = self.membership.group().world.is_in_cluster() || verbs.any(Collective::makes_group);
        may_form && !self.groups.forgotten.contains(&group)
    }
}
