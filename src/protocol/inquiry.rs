//! Finding out which ranks a collective is waiting for.

use std::collections::BTreeSet;

use super::{Content, Group, OpId, Protocol, leaving::Phase, operations::State};
use crate::{
    Rank,
    wire::{CallId, Frame},
};

/// In a larger group only linked ranks are asked: all ranks time out together, and would make a link for every pair.
const LARGEST_GROUP_ASKED_WHOLE: usize = 64;

pub struct Inquiry {
    pub op: OpId,
    call: CallId,
    silent: BTreeSet<Rank>,
    absent: Vec<Rank>,
}

#[derive(Debug, Default)]
pub struct Findings {
    /// The ranks that have not made the call, and those that did not answer.
    pub absent: Vec<Rank>,
    pub silent: Vec<Rank>,
}

impl Protocol {
    /// Asks other ranks whether they have made `call`. The operation completes with the findings.
    pub fn inquire(&mut self, call: CallId, group: &Group) -> OpId {
        let op = self.operations.begin(State::Running, None, 0, 0);
        let asked: Vec<_> = if group.members.len() <= LARGEST_GROUP_ASKED_WHOLE && self.phase == Phase::Running {
            group.others().collect()
        } else {
            self.peers.linked().into_iter().filter(|&rank| group.place_of(rank).is_some()).collect()
        };
        for &rank in &asked {
            self.peers.connect(rank);
            self.peers.tell(rank, Frame::Ask { call });
        }
        self.inquiries.push(Inquiry { op, call, silent: asked.into_iter().collect(), absent: Vec::new() });
        op
    }

    pub(super) fn on_answer(&mut self, rank: Rank, call: CallId, called: bool) {
        let awaits = |inquiry: &&mut Inquiry| inquiry.call == call && inquiry.silent.contains(&rank);
        let Some(inquiry) = self.inquiries.iter_mut().find(awaits) else { return };
        inquiry.silent.remove(&rank);
        inquiry.absent.extend((!called).then_some(rank));
        if inquiry.silent.is_empty() {
            let op = inquiry.op;
            self.conclude(op);
        }
    }

    /// Completes `op` with what has been found so far, if it is an inquiry that is still open.
    pub fn conclude(&mut self, op: OpId) {
        let inquiry = self.inquiries.extract_if(.., |inquiry| inquiry.op == op).next();
        if let Some(Inquiry { mut absent, silent, .. }) = inquiry {
            absent.sort_unstable();
            self.succeed(op, Content::Value(Box::new(Findings { absent, silent: Vec::from_iter(silent) })));
        }
    }
}
