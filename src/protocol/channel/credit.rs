//! The bound on eager messages that no receive has matched.
//!
//! A flood on one tag that nobody receives would spend it all, and make every other message an offer. So a part is
//! reserved for the tags on which the peer has been seen to receive.

use std::mem;

use rustc_hash::FxHashSet;

use crate::{
    Tag,
    protocol::ops::Violation,
    wire::{Envelope, Role, ScopeId},
};

/// The most unmatched payload that one peer may leave with this rank: some round trips' worth on a fast network.
const WINDOW: usize = 4 << 20;
/// The same for all peers together.
const BUDGET: usize = 64 << 20;
/// What a message costs beyond its payload, so that empty ones are bounded too: about its size in the mailbox.
const MESSAGE_COST: usize = 256;

/// The reserve is this share of the window, and is for at most so many tags.
const RESERVE_SHARE: usize = 32;
const MOST_FLOWS: usize = 64;

/// Messages that one loop is likely to receive. Steps and answers have a new tag each time. So have requests and the parts
/// of streams, which look like any message here, and so never get the reserve.
fn flow(envelope: &Envelope) -> (ScopeId, Option<Tag>) {
    (envelope.scope, (envelope.role == Role::Message).then_some(envelope.tag))
}

/// The credit that an eager message of `len` bytes uses.
pub fn cost(len: usize) -> usize {
    len.saturating_add(MESSAGE_COST)
}

/// The credit that each peer starts with, in a job of `size` ranks.
pub fn link_credit(size: usize) -> usize {
    WINDOW.min(BUDGET / size)
}

/// Both directions of one channel.
#[derive(Default)]
pub struct Credit {
    window: usize,
    /// What this rank may still send.
    pub available: usize,
    /// What the peer has spent, and how much of that it is due back.
    charged: usize,
    refundable: usize,
    /// Those that may use the reserve.
    flows: FxHashSet<(ScopeId, Option<Tag>)>,
}

impl Credit {
    pub fn new(window: usize) -> Self {
        Self { window, available: window, ..Self::default() }
    }

    #[inline]
    pub fn covers(&self, envelope: &Envelope, len: usize) -> bool {
        let Some(left) = self.available.checked_sub(cost(len)) else { return false };
        left >= self.window / RESERVE_SHARE || self.may_use_reserve(envelope)
    }

    #[cold]
    fn may_use_reserve(&self, envelope: &Envelope) -> bool {
        self.flows.contains(&flow(envelope))
    }

    /// The peer has received a message that would have been eager, but for a lack of credit.
    pub fn note_receipt(&mut self, envelope: &Envelope) {
        if self.flows.len() == MOST_FLOWS {
            self.flows.clear();
        }
        self.flows.insert(flow(envelope));
    }

    pub fn spend(&mut self, len: usize) {
        self.available -= cost(len);
    }

    pub fn restore(&mut self, bytes: usize) -> Result<(), Violation> {
        if bytes > self.window - self.available {
            return Err("it gave back credit that was not spent");
        }
        self.available += bytes;
        // The shortage is over, and the next flood may be on one of these.
        if self.available > self.window / 2 && !self.flows.is_empty() {
            self.flows.clear();
        }
        Ok(())
    }

    /// Counts a message from the peer.
    pub fn charge(&mut self, len: usize) -> Result<(), Violation> {
        self.charged += cost(len);
        if self.charged > self.window { Err("it sent more than its credit") } else { Ok(()) }
    }

    /// That message has been received. Returns the credit to give back now: seldom enough to cost nothing, and soon
    /// enough that a steady sender never runs out.
    pub fn refund(&mut self, len: usize) -> Option<usize> {
        self.refundable += cost(len);
        let unheld = (self.window + self.refundable).saturating_sub(self.charged);
        (self.refundable >= (unheld / 4).max(self.window / RESERVE_SHARE / 4)).then(|| {
            self.charged -= self.refundable;
            mem::take(&mut self.refundable)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beside_a_flood_a_tag_that_is_received_on_never_runs_out() {
        let (mut sender, mut receiver) = (Credit::new(WINDOW), Credit::new(WINDOW));
        let [flood, other] = [1, 2].map(|tag| Envelope { tag, ..Envelope::default() });
        while sender.covers(&flood, 8) {
            sender.spend(8);
            receiver.charge(8).unwrap();
        }
        assert!(!sender.covers(&other, 8));
        sender.note_receipt(&other);
        for _ in 0..100_000 {
            assert!(sender.covers(&other, 8) && !sender.covers(&flood, 8));
            sender.spend(8);
            receiver.charge(8).unwrap();
            receiver.refund(8).into_iter().for_each(|bytes| sender.restore(bytes).unwrap());
        }
    }
}
