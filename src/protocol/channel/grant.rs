//! The receiving side of a link's [credit](super::credit): how much the peer may send, and when it gets that back.
//!
//! A window that is shorter than the link's bandwidth times its delay leaves the link idle. So the receiver counts the
//! bytes that arrive in one round trip, from a `Window` frame to its `WindowAck`, and grants a multiple of that. What it
//! grants beyond the first window comes from a pool that all its links share.

use std::mem;

use super::credit::{LONGEST_WINDOW, RESERVE_SHARE, cost};
use crate::{protocol::ops::Violation, wire::Frame};

/// An offered message holds its place in a window for two round trips. Twice that lets a window that is the limit grow.
const ROUND_TRIPS: usize = 4;
/// A link is measured again after this much, or after half its window if that is less.
const MEASURED_AFTER: usize = 1 << 20;
/// Each measurement, and each tick without traffic, takes this share off the estimate.
const DECAY: usize = 8;

#[derive(Default)]
pub struct Grant {
    first: usize,
    window: usize,
    /// What the peer may take the window to be. It is higher than that until the peer has acknowledged a cut.
    limit: usize,
    /// What the peer has spent, and how much of that it is due back.
    charged: usize,
    refundable: usize,
    /// From the pool.
    borrowed: usize,
    /// The most that has lately arrived in a round trip, and what has arrived since the last `Window` frame.
    estimate: usize,
    arrived: usize,
    is_measuring: bool,
    is_in_use: bool,
}

impl Grant {
    pub fn new(window: usize) -> Self {
        Self { first: window, window, limit: window, ..Self::default() }
    }

    pub fn window(&self) -> usize {
        self.window
    }

    /// The bytes that must be under way to keep the link busy, as far as the window allows.
    pub fn need(&self) -> usize {
        self.estimate.saturating_mul(ROUND_TRIPS).min(self.window)
    }

    pub fn borrowed(&self) -> usize {
        self.borrowed
    }

    /// Counts an eager message from the peer.
    pub fn charge(&mut self, len: usize) -> Result<(), Violation> {
        self.charged += cost(len);
        if self.charged > self.limit { Err("it sent more than its credit") } else { Ok(()) }
    }

    /// That message has been received. Returns the credit to give back now: seldom enough to cost nothing, and soon
    /// enough that a steady sender never runs out.
    pub fn refund(&mut self, len: usize) -> Option<usize> {
        self.refundable += cost(len);
        let unheld = (self.window + self.refundable).saturating_sub(self.charged);
        (self.refundable >= (unheld / 4).max(self.window / RESERVE_SHARE / 4)).then(|| self.take_refund())
    }

    fn take_refund(&mut self) -> usize {
        self.charged -= self.refundable;
        mem::take(&mut self.refundable)
    }

    /// A payload has come over a network. Says whether it is time to [announce](Self::announce) the window.
    pub fn count(&mut self, len: usize) -> bool {
        (self.arrived, self.is_in_use) = (self.arrived.saturating_add(cost(len)), true);
        !self.is_measuring && self.arrived >= MEASURED_AFTER.min(self.window / 2)
    }

    /// The peer has answered. Says whether the window is to be announced again at once, to grow.
    pub fn acknowledged(&mut self, pool: &mut usize) -> Result<bool, Violation> {
        if !mem::take(&mut self.is_measuring) {
            return Err("it acknowledged a window that was not announced");
        }
        self.decay();
        (self.estimate, self.limit) = (self.estimate.max(self.arrived), self.window);
        self.settle(pool);
        Ok(self.wanted(*pool) > self.window)
    }

    /// Says whether the window is to be announced, to give back what an idle link has borrowed.
    pub fn tick(&mut self, pool: &mut usize) -> bool {
        self.settle(pool);
        if mem::take(&mut self.is_in_use) || self.is_measuring {
            return false;
        }
        self.decay();
        self.window > self.first && self.wanted(*pool) <= self.first.max(self.window / 2)
    }

    /// The frames that set the window anew, and begin a measurement. A refund that waited could exceed a cut window.
    pub fn announce(&mut self, pool: &mut usize) -> impl Iterator<Item = Frame> + use<> {
        self.window = self.wanted(*pool);
        (self.limit, self.arrived, self.is_measuring) = (self.limit.max(self.window), 0, true);
        self.settle(pool);
        let refund = Some(self.take_refund()).filter(|&bytes| bytes > 0).map(|bytes| Frame::Credit { bytes });
        refund.into_iter().chain([Frame::Window { bytes: self.window }])
    }

    /// The peer will send no more.
    pub fn close(&mut self) {
        (self.window, self.limit) = (self.first, self.first);
    }

    fn wanted(&self, pool: usize) -> usize {
        // More credit for messages that nobody receives would only empty the pool.
        let is_flooded = self.charged - self.refundable > self.window / 2;
        let most = if is_flooded { self.window } else { (self.first + self.borrowed + pool).min(LONGEST_WINDOW) };
        self.estimate.saturating_mul(ROUND_TRIPS).min(most).max(self.first)
    }

    fn decay(&mut self) {
        self.estimate -= self.estimate.div_ceil(DECAY);
    }

    /// Borrows for all that the peer may yet send, and for what it has left here under a longer window.
    fn settle(&mut self, pool: &mut usize) {
        let held = (self.charged - self.refundable).min(self.first + self.borrowed);
        let due = self.limit.max(held) - self.first;
        *pool = *pool + mem::replace(&mut self.borrowed, due) - due;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// One round trip, in which the peer sends what the link or the window allows, and all of it is received.
    fn round_trip(grant: &mut Grant, pool: &mut usize, link: usize) {
        grant.announce(pool).for_each(drop);
        grant.count(link.min(grant.window) - cost(0));
        grant.acknowledged(pool).unwrap();
    }

    #[test]
    fn a_window_follows_the_link_within_the_pool() {
        let (mut pool, mut long, mut other) = (32 * MIB, Grant::new(MIB), Grant::new(MIB));
        (0..4).for_each(|_| round_trip(&mut long, &mut pool, 6 * MIB));
        assert_eq!((long.window(), pool), (24 * MIB, 9 * MIB));
        (0..4).for_each(|_| round_trip(&mut other, &mut pool, 6 * MIB));
        assert_eq!((other.window(), pool), (10 * MIB, 0));
        (0..30).for_each(|_| round_trip(&mut long, &mut pool, MIB / 8));
        assert_eq!((long.window(), pool), (MIB, 23 * MIB));
    }

    #[test]
    fn an_idle_link_gives_its_loan_back_once_its_messages_are_received() {
        let (mut pool, mut grant) = (32 * MIB, Grant::new(MIB));
        (0..4).for_each(|_| round_trip(&mut grant, &mut pool, 6 * MIB));
        grant.charge(10 * MIB - cost(0)).unwrap();
        let mut cuts = 0;
        for _ in 0..100 {
            if grant.tick(&mut pool) {
                round_trip(&mut grant, &mut pool, cost(0));
                cuts += 1;
            }
        }
        assert_eq!((grant.window(), pool, cuts), (MIB, 23 * MIB, 4));
        grant.refund(10 * MIB - cost(0));
        grant.tick(&mut pool);
        assert_eq!(pool, 32 * MIB);
    }

    #[test]
    fn a_flood_that_nobody_receives_gets_no_more_credit() {
        let (mut pool, mut grant) = (32 * MIB, Grant::new(MIB));
        grant.charge(MIB - cost(0)).unwrap();
        (0..4).for_each(|_| round_trip(&mut grant, &mut pool, 6 * MIB));
        assert_eq!((grant.window(), pool), (MIB, 32 * MIB));
    }

    #[test]
    fn a_cut_binds_the_peer_only_once_it_has_heard_of_it() {
        let (mut pool, mut grant) = (32 * MIB, Grant::new(MIB));
        (0..4).for_each(|_| round_trip(&mut grant, &mut pool, 6 * MIB));
        while !grant.tick(&mut pool) {}
        grant.announce(&mut pool).for_each(drop);
        grant.charge(20 * MIB).unwrap();
        grant.acknowledged(&mut pool).unwrap();
        assert!(grant.charge(0).is_err() && grant.acknowledged(&mut pool).is_err());
    }
}
