//! Finding out which ranks a collective is waiting for.
//!
//! In a small group each rank is asked. In a large one that would make a link for every pair, since all ranks wonder at
//! once. There a roll call goes round the open links, and only those who have not made the call answer it.

use std::{collections::BTreeSet, fmt, time::Duration};

use rustc_hash::FxHashMap;

use super::{Content, Group, OpId, Protocol, group::WHOLE_JOB, leaving::Phase, operations::State};
use crate::{
    Rank,
    error::Ranks,
    wire::{CallId, Frame},
};

const LARGEST_GROUP_ASKED_WHOLE: usize = 64;
/// Each answer to a roll call crosses every link, so no more are passed on.
const MOST_MISSING: usize = 64;
/// A rank shares a roll call that is younger than the first, and forgets one that is older than the second.
const ROLL_CALL_SHARED: Duration = Duration::from_secs(1);
const ROLL_CALL_KEPT: Duration = Duration::from_secs(8);

pub struct Inquiry {
    pub op: OpId,
    call: CallId,
    silent: BTreeSet<Rank>,
    absent: BTreeSet<Rank>,
    has_roll_call: bool,
}

struct RollCall {
    round: u64,
    began: Duration,
    missing: BTreeSet<Rank>,
}

#[derive(Default)]
pub struct RollCalls {
    recent: FxHashMap<CallId, RollCall>,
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

impl Protocol {
    /// Asks other ranks whether they have made `call`. The operation completes with the findings.
    pub fn inquire(&mut self, call: CallId, group: &Group) -> OpId {
        let op = self.operations.begin(State::Running, None, 0, 0);
        let is_repeat = self.calls.ended.contains(&call);
        let has_roll_call = group.members.len() > LARGEST_GROUP_ASKED_WHOLE || self.phase != Phase::Running;
        let mut asked = if has_roll_call { self.peers.linked() } else { group.others().collect() };
        asked.retain(|&rank| group.place_of(rank).is_some() && self.peers.at(rank).departure.is_none());
        for &rank in &asked {
            self.peers.connect(rank);
            self.peers.tell(rank, Frame::Ask { call, is_repeat });
        }
        let is_shared = |roll_call: &RollCall| self.now() - roll_call.began < ROLL_CALL_SHARED;
        if has_roll_call && !self.roll_calls.recent.get(&call).is_some_and(is_shared) {
            self.on_roll_call(call, is_repeat, self.roll_calls.last_round.saturating_add(1));
        }
        self.inquiries.push(Inquiry {
            op,
            call,
            silent: asked.into_iter().collect(),
            absent: BTreeSet::new(),
            has_roll_call,
        });
        op
    }

    /// If the call is a repeat, one that has ended may belong to the earlier use of its key.
    pub(super) fn has_made(&self, call: CallId, is_repeat: bool) -> bool {
        if call.is_agreement() {
            return self.agreements.was_called(call);
        }
        self.calls.is_live(call) || !is_repeat && self.calls.ended.contains(&call)
    }

    pub(super) fn on_answer(&mut self, rank: Rank, call: CallId, called: bool) {
        let awaits = |inquiry: &&mut Inquiry| inquiry.call == call && inquiry.silent.contains(&rank);
        let Some(inquiry) = self.inquiries.iter_mut().find(awaits) else { return };
        inquiry.silent.remove(&rank);
        inquiry.absent.extend((!called).then_some(rank));
        if inquiry.silent.is_empty() && !inquiry.has_roll_call {
            let op = inquiry.op;
            self.conclude(op);
        }
    }

    pub(super) fn on_roll_call(&mut self, call: CallId, is_repeat: bool, round: u64) {
        let now = self.now();
        let RollCalls { recent, last_round } = &mut self.roll_calls;
        if recent.get(&call).is_some_and(|known| known.round >= round) {
            return;
        }
        *last_round = round.max(*last_round);
        recent.retain(|_, known| now - known.began < ROLL_CALL_KEPT);
        recent.insert(call, RollCall { round, began: now, missing: BTreeSet::new() });
        self.peers.tell_all(Frame::RollCall { call, is_repeat, round });
        let group = call.scope.group();
        if (group == WHOLE_JOB || self.groups.contains_key(&group)) && !self.has_made(call, is_repeat) {
            self.on_missing(call, round, self.rank);
        }
    }

    pub(super) fn on_missing(&mut self, call: CallId, round: u64, rank: Rank) {
        if let Some(RollCall { missing, .. }) =
            self.roll_calls.recent.get_mut(&call).filter(|known| known.round == round)
            && missing.len() < MOST_MISSING
            && missing.insert(rank)
        {
            self.peers.tell_all(Frame::Missing { call, round, rank });
        }
    }

    /// Completes `op` with what has been found so far, if it is an inquiry that is still open.
    pub fn conclude(&mut self, op: OpId) {
        let inquiry = self.inquiries.extract_if(.., |inquiry| inquiry.op == op).next();
        let Some(Inquiry { call, mut absent, silent, has_roll_call, .. }) = inquiry else { return };
        if let Some(roll_call) = self.roll_calls.recent.get(&call).filter(|_| has_roll_call) {
            absent.extend(roll_call.missing.iter().filter(|&&rank| rank != self.rank));
        }
        let findings =
            Findings { silent: silent.difference(&absent).copied().collect(), absent: Vec::from_iter(absent) };
        self.succeed(op, Content::Value(Box::new(findings)));
    }
}
