//! The bound on eager messages that no receive has matched, as their sender keeps to it. Its receiver
//! [grants](super::grant) it.
//!
//! A flood on one tag that nobody receives would spend it all, and make every other message an offer. So a part is
//! reserved for the tags on which the peer has been seen to receive.

use rustc_hash::FxHashSet;

use crate::{
    Tag,
    protocol::ops::Violation,
    wire::{Envelope, Role, ScopeId},
};

/// The unmatched payload that one peer may leave with this rank at first: some round trips' worth on a fast network.
const WINDOW: usize = 4 << 20;
/// What that may grow to: two round trips of 100 ms at 1 Gbit/s, and a margin.
pub const LONGEST_WINDOW: usize = 32 << 20;
/// What the first windows of all peers come to at most, and what they may grow by together.
const FIRST_WINDOWS: usize = 32 << 20;
pub const POOL: usize = 32 << 20;
/// What a message costs beyond its payload, so that empty ones are bounded too: about its size in the mailbox.
const MESSAGE_COST: usize = 256;

/// The reserve is this share of the window, and is for at most so many tags.
pub const RESERVE_SHARE: usize = 32;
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
    WINDOW.min(FIRST_WINDOWS / size)
}

#[derive(Default)]
pub struct Credit {
    window: usize,
    /// It exceeds the window only after that was cut.
    spent: usize,
    /// Those that may use the reserve.
    flows: FxHashSet<(ScopeId, Option<Tag>)>,
}

impl Credit {
    pub fn new(window: usize) -> Self {
        Self { window, ..Self::default() }
    }

    pub fn window(&self) -> usize {
        self.window
    }

    /// What this rank may still send.
    pub fn available(&self) -> usize {
        self.window.saturating_sub(self.spent)
    }

    pub fn resize(&mut self, window: usize) -> Result<(), Violation> {
        if window > LONGEST_WINDOW {
            return Err("it granted more credit than a link may have");
        }
        self.window = window;
        Ok(())
    }

    #[inline]
    pub fn covers(&self, envelope: &Envelope, len: usize) -> bool {
        let Some(left) = self.available().checked_sub(cost(len)) else { return false };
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
        self.spent += cost(len);
    }

    pub fn restore(&mut self, bytes: usize) -> Result<(), Violation> {
        self.spent = self.spent.checked_sub(bytes).ok_or("it gave back credit that was not spent")?;
        // The shortage is over, and the next flood may be on one of these.
        if self.spent < self.window / 2 && !self.flows.is_empty() {
            self.flows.clear();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{super::grant::Grant, *};

    #[test]
    fn beside_a_flood_a_tag_that_is_received_on_never_runs_out() {
        let (mut sender, mut receiver) = (Credit::new(WINDOW), Grant::new(WINDOW));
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
