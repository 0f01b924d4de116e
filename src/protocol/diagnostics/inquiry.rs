//! Finding out which ranks a collective is waiting for.
//!
//! In a small group each rank is asked. In a large one that would make a link for every pair, since all ranks wonder at
//! once. There a roll call goes round the open links, and only those who have not made the call answer it.

use std::{collections::BTreeSet, fmt, time::Duration};

use rustc_hash::FxHashMap;

use super::View;
use crate::{
    Rank,
    error::Ranks,
    protocol::{
        epochs::Epochs,
        membership::{Group, Phase, WHOLE_JOB},
        ops::{Content, Event, Kind, OpId, Ops},
    },
    wire::{CallId, Frame},
};

const LARGEST_GROUP_ASKED_WHOLE: usize = 64;
/// Each answer to a roll call crosses every link, so no more are passed on.
const MOST_MISSING: usize = 64;
/// A rank shares a roll call that is younger than the first, and forgets one that is older than the second.
const ROLL_CALL_SHARED: Duration = Duration::from_secs(1);
const ROLL_CALL_KEPT: Duration = Duration::from_secs(8);

struct Inquiry {
    op: OpId,
    own: Rank,
    call: CallId,
    silent: BTreeSet<Rank>,
    absent: BTreeSet<Rank>,
    has_roll_call: bool,
    /// Nothing shows when a roll call has been answered, so it is given all the time that there is.
    awaits_roll_call: bool,
}

struct RollCall {
    round: u64,
    began: Duration,
    missing: BTreeSet<Rank>,
}

#[derive(Default)]
pub struct Inquiries {
    open: Vec<Inquiry>,
    roll_calls: FxHashMap<CallId, RollCall>,
    last_round: u64,
}

#[derive(Debug, Default)]
pub struct Findings {
    /// The ranks that have not made the call, and those that did not answer.
    pub absent: Vec<Rank>,
    pub silent: Vec<Rank>,
}

/// To follow the name of the call.
impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (ranks, finding) in [(&self.absent, "not called by"), (&self.silent, "no answer from")] {
            if !ranks.is_empty() {
                write!(f, "; {finding} {}", Ranks(ranks))?;
            }
        }
        if self.absent.is_empty() && self.silent.is_empty() {
            f.write_str("; every rank that was asked has called it")?;
        }
        Ok(())
    }
}

impl Inquiries {
    /// Asks other ranks whether they have made `call`. The operation completes with the findings.
    pub fn begin(&mut self, ops: &mut Ops, view: View, call: CallId, group: &Group) -> OpId {
        let op = ops.begin(Kind::Plain, None, 0, 0);
        let is_repeat = view.groups.calls.ended().contains(&call);
        let has_roll_call =
            group.members.len() > LARGEST_GROUP_ASKED_WHOLE || view.membership.phase() != Phase::Running;
        let mut asked = if has_roll_call { view.channels.open_ranks() } else { group.others().collect() };
        asked.retain(|&rank| group.place_of(rank).is_some() && view.membership.departure_error(rank).is_none());
        for &rank in &asked {
            ops.raise(Event::Connect(rank));
            ops.raise(Event::Send(rank, Frame::Inquiry { call, is_repeat }));
        }
        let is_shared = |roll_call: &RollCall| ops.now - roll_call.began < ROLL_CALL_SHARED;
        if has_roll_call && !self.roll_calls.get(&call).is_some_and(is_shared) {
            self.pass_roll_call(ops, view, call, is_repeat, self.last_round.saturating_add(1));
        }
        let (silent, absent) = (asked.into_iter().collect(), BTreeSet::new());
        self.open.push(Inquiry {
            op,
            own: view.rank,
            call,
            silent,
            absent,
            has_roll_call,
            awaits_roll_call: has_roll_call,
        });
        // There may be nobody left to ask.
        self.conclude_answered(ops);
        op
    }

    /// News that left after the roll call has been round every rank, so its answers are in too.
    pub fn hurry(&mut self, ops: &mut Ops, op: OpId) {
        if let Some(inquiry) = self.open.iter_mut().find(|inquiry| inquiry.op == op) {
            inquiry.awaits_roll_call = false;
            inquiry.silent.is_empty().then(|| self.conclude(ops, |open| open == op));
        }
    }

    /// A rank that has departed will not answer.
    pub fn forget(&mut self, ops: &mut Ops, rank: Rank) {
        self.open.iter_mut().for_each(|inquiry| _ = inquiry.silent.remove(&rank));
        self.conclude_answered(ops);
    }

    fn conclude_answered(&mut self, ops: &mut Ops) {
        let answered = self.open.iter().filter(|inquiry| inquiry.silent.is_empty() && !inquiry.awaits_roll_call);
        let answered = Vec::from_iter(answered.map(|inquiry| inquiry.op));
        self.conclude(ops, |op| answered.contains(&op));
    }

    pub fn handle_frame(&mut self, ops: &mut Ops, view: View, from: Rank, frame: Frame) {
        match frame {
            Frame::Inquiry { call, is_repeat } => {
                ops.raise(Event::Send(from, Frame::InquiryReply { call, called: has_made(view, call, is_repeat) }));
            }
            Frame::InquiryReply { call, called } => {
                let awaits = |inquiry: &&mut Inquiry| inquiry.call == call && inquiry.silent.contains(&from);
                let Some(inquiry) = self.open.iter_mut().find(awaits) else { return };
                inquiry.silent.remove(&from);
                inquiry.absent.extend((!called).then_some(from));
                if let (op, true) = (inquiry.op, inquiry.silent.is_empty() && !inquiry.awaits_roll_call) {
                    self.conclude(ops, |open| open == op);
                }
            }
            Frame::RollCall { call, is_repeat, round } => self.pass_roll_call(ops, view, call, is_repeat, round),
            Frame::Missing { call, round, rank } => self.pass_missing(ops, call, round, rank),
            _ => unreachable!("it is for another part"),
        }
    }

    fn pass_roll_call(&mut self, ops: &mut Ops, view: View, call: CallId, is_repeat: bool, round: u64) {
        if self.roll_calls.get(&call).is_some_and(|known| known.round >= round) {
            return;
        }
        self.last_round = round.max(self.last_round);
        self.roll_calls.retain(|_, known| ops.now - known.began < ROLL_CALL_KEPT);
        self.roll_calls.insert(call, RollCall { round, began: ops.now, missing: BTreeSet::new() });
        ops.raise(Event::Broadcast(Frame::RollCall { call, is_repeat, round }));
        let group = call.scope.group();
        if (group == WHOLE_JOB || view.groups.known().contains_key(&group)) && !has_made(view, call, is_repeat) {
            self.pass_missing(ops, call, round, view.rank);
        }
    }

    fn pass_missing(&mut self, ops: &mut Ops, call: CallId, round: u64, rank: Rank) {
        if let Some(RollCall { missing, .. }) = self.roll_calls.get_mut(&call).filter(|known| known.round == round)
            && missing.len() < MOST_MISSING
            && missing.insert(rank)
        {
            ops.raise(Event::Broadcast(Frame::Missing { call, round, rank }));
        }
    }

    /// Completes the open inquiries that are `chosen`, with what has been found so far.
    pub fn conclude(&mut self, ops: &mut Ops, chosen: impl Fn(OpId) -> bool) {
        for Inquiry { op, call, mut absent, silent, has_roll_call, own, .. } in
            self.open.extract_if(.., |it| chosen(it.op))
        {
            if let Some(roll_call) = self.roll_calls.get(&call).filter(|_| has_roll_call) {
                absent.extend(roll_call.missing.iter().filter(|&&rank| rank != own));
            }
            let findings =
                Findings { silent: silent.difference(&absent).copied().collect(), absent: Vec::from_iter(absent) };
            ops.end(op, None, Content::Value(Box::new(findings)));
        }
    }
}

/// If the call is a repeat, one that has ended may belong to the earlier use of its key.
fn has_made(view: View, call: CallId, is_repeat: bool) -> bool {
    if call.is_advance() {
        let own = view.epochs.and_then(Epochs::voted_call);
        return view.groups.has_ended(call.scope.group())
            || own.is_some_and(|(own, has_voted)| {
                own.scope == call.scope && (own.order > call.order || own == call && has_voted)
            });
    } else if call.is_agreement() {
        return view.agreements.was_called(call);
    }
    view.groups.calls.is_live(call) || !is_repeat && view.groups.calls.ended().contains(&call)
}
