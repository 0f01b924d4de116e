//! The bound on eager messages that no receive has matched.

use std::mem;

use crate::protocol::ops::Violation;

/// The most unmatched payload that one peer may leave with this rank: some round trips' worth on a fast network.
const WINDOW: usize = 4 << 20;
/// The same for all peers together.
const BUDGET: usize = 64 << 20;
/// What a message costs beyond its payload, so that empty ones are bounded too: about its size in the mailbox.
const MESSAGE_COST: usize = 256;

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
}

impl Credit {
    pub fn new(window: usize) -> Self {
        Self { window, available: window, charged: 0, refundable: 0 }
    }

    pub fn covers(&self, len: usize) -> bool {
        cost(len) <= self.available
    }

    pub fn spend(&mut self, len: usize) {
        self.available -= cost(len);
    }

    pub fn restore(&mut self, bytes: usize) -> Result<(), Violation> {
        if bytes > self.window - self.available {
            return Err("it gave back credit that was not spent");
        }
        self.available += bytes;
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
        (self.refundable >= self.window / 4).then(|| {
            self.charged -= self.refundable;
            mem::take(&mut self.refundable)
        })
    }
}
