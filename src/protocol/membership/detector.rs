//! Telling a rank that has fallen silent from one that is merely busy.
//!
//! Any byte from a peer is a sign of life, so a link that is full of data needs no heartbeat to get through it. Time
//! counts only while this rank runs: a job that is suspended as a whole resumes with nobody overdue.
//!
//! A link ends alike when its peer exits and when that cuts this rank off, yet only an exit may shrink the majority.
//! So heartbeats echo each other, and show until when the peer could still hear this rank.

use std::{mem, time::Duration};

use crate::{
    Rank,
    protocol::{
        ops::{Event, Ops},
        per_rank::PerRank,
    },
    wire::Frame,
};

const HEARTBEATS_PER_TIMEOUT: u32 = 10;

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub peer_timeout: Duration,
    pub stall_warning: Duration,
    pub shutdown_timeout: Duration,
    /// Runs on while the process, or its host, is suspended.
    pub clock: fn() -> Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            peer_timeout: Duration::MAX,
            stall_warning: Duration::MAX,
            shutdown_timeout: Duration::MAX,
            clock: Duration::default,
        }
    }
}

impl Timing {
    /// The time between two calls of `Protocol::tick`.
    pub fn tick(&self) -> Duration {
        let tick = (self.peer_timeout / (2 * HEARTBEATS_PER_TIMEOUT)).min(self.stall_warning / 8);
        tick.clamp(Duration::from_millis(1), Duration::from_millis(250))
    }

    /// How long a link that resumes may be silent. The last heartbeat may precede a break by a tenth of the timeout,
    /// and dialling again takes up to another tenth.
    pub fn longest_break(&self) -> Duration {
        self.peer_timeout.saturating_add(self.peer_timeout / 5)
    }

    fn heartbeat(&self) -> Duration {
        self.peer_timeout / HEARTBEATS_PER_TIMEOUT
    }

    /// After a silence this long, the other side may be about to cut this one off.
    fn suspect(&self) -> Duration {
        self.peer_timeout / 2
    }

    /// How long after such a silence that may still come to light.
    pub(super) fn doubt(&self) -> Duration {
        self.peer_timeout / 4
    }
}

/// Whether two ranks are at a distance of a power of two, either way round the ring.
pub fn are_neighbours(rank: Rank, other: Rank, size: usize) -> bool {
    let distance = rank.abs_diff(other);
    distance > 0 && (distance.is_power_of_two() || (size - distance).is_power_of_two())
}

#[derive(Default)]
struct Peer {
    is_linked: bool,
    is_neighbour: bool,
    /// Only a peer that is watched is sure to send something.
    is_watched: bool,
    heard_at: Duration,
    suspect_until: Duration,
    /// Its latest stamp, and the latest of this rank's that it has echoed. Each is on its maker's `Timing::clock`.
    stamp: Duration,
    confirmed: Duration,
    /// Its payload bytes up to the last heartbeat.
    bytes_seen: u64,
}

/// All times but `last_tick` and the stamps are on the clock of [`Ops::now`].
#[derive(Default)]
pub struct Detector {
    pub timing: Timing,
    peers: PerRank<Peer>,
    last_tick: Duration,
    next_heartbeat: Duration,
    /// Until when some rank may be about to spread the word that this one is cut off.
    doubts_network_until: Duration,
    /// Until when a link that ends may have been cut while this rank was suspended.
    just_resumed_until: Duration,
    /// A link did end so.
    pub was_suspended: bool,
    pub heartbeats_sent: usize,
}

impl Detector {
    pub(super) fn new(size: usize, timing: Timing) -> Self {
        Self { timing, peers: PerRank::new(size), last_tick: (timing.clock)(), ..Self::default() }
    }

    pub(super) fn link_opened(&mut self, rank: Rank, is_neighbour: bool, heard_at: Duration) {
        let (confirmed, is_watched) = ((self.timing.clock)(), is_neighbour);
        *self.peers.at(rank) =
            Peer { is_linked: true, is_neighbour, is_watched, heard_at, confirmed, ..Peer::default() };
    }

    pub(super) fn link_closing(&mut self, rank: Rank) {
        self.peers.at(rank).is_linked = false;
    }

    /// Lets time pass, in which the ranks `heard` have sent something. Says whether heartbeats are due.
    pub fn tick(&mut self, ops: &mut Ops, heard: impl Iterator<Item = Rank>) -> bool {
        let (timing, clock) = (self.timing, (self.timing.clock)());
        let gap = clock.saturating_sub(mem::replace(&mut self.last_tick, clock));
        ops.now += gap.min(2 * timing.tick());
        let now = ops.now;
        if gap > timing.suspect() {
            self.just_resumed_until = now + timing.doubt();
        }
        if self.is_unheard_by_any() {
            self.doubt_network(now);
        }
        heard.for_each(|rank| self.peers.at(rank).heard_at = now);
        let is_due = now >= self.next_heartbeat;
        if is_due {
            self.next_heartbeat = now.saturating_add(timing.heartbeat() - timing.tick().min(timing.heartbeat()) / 2);
        }
        is_due
    }

    /// Neighbours send each other heartbeats unasked. Any other link is watched only while it is needed.
    /// `activity` says whether it is, and how many payload bytes it has brought.
    pub(super) fn send_heartbeats(&mut self, ops: &mut Ops, activity: impl Fn(Rank) -> (bool, u64)) {
        for rank in self.peers.ranks_where(|peer| peer.is_linked) {
            let ((is_needed, received), peer) = (activity(rank), self.peers.at(rank));
            let (is_watched, asks) = (is_needed || peer.is_neighbour, is_needed && !peer.is_neighbour);
            if !mem::replace(&mut peer.is_watched, is_watched) {
                // Its silence so far means nothing, since it was not asked.
                peer.heard_at = peer.heard_at.max(ops.now.saturating_sub(self.timing.heartbeat()));
                peer.confirmed = self.last_tick;
            }
            // A sender's own asking may be stuck behind its data.
            if mem::replace(&mut peer.bytes_seen, received) != received || is_watched {
                self.send_heartbeat(ops, rank, asks);
            }
        }
    }

    fn send_heartbeat(&mut self, ops: &mut Ops, rank: Rank, asks: bool) {
        self.heartbeats_sent += 1;
        ops.raise(Event::Send(rank, Frame::Heartbeat { asks, stamp: self.last_tick, echo: self.peers.at(rank).stamp }));
    }

    pub(super) fn handle_heartbeat(&mut self, ops: &mut Ops, rank: Rank, asks: bool, stamp: Duration, echo: Duration) {
        let peer = self.peers.at(rank);
        (peer.stamp, peer.confirmed) = (stamp, peer.confirmed.max(echo));
        if asks {
            self.send_heartbeat(ops, rank, false);
        }
    }

    /// The ranks that have been silent for the whole timeout. Those that have for half of it become suspect.
    pub(super) fn find_silent(&mut self, now: Duration) -> Vec<Rank> {
        let timing = self.timing;
        let is_suspect = |peer: &Peer| peer.is_linked && peer.is_watched && now - peer.heard_at > timing.suspect();
        let mut ranks = self.peers.ranks_where(is_suspect);
        ranks.iter().for_each(|&rank| self.peers.at(rank).suspect_until = now + timing.doubt());
        ranks.retain(|&rank| now - self.peers.at(rank).heard_at >= timing.peer_timeout);
        ranks
    }

    /// Whether `rank` was nearly silent a moment ago, so that it may be on the other side of a partition.
    pub(super) fn suspects(&self, rank: Rank, now: Duration) -> bool {
        self.peers.get(rank).is_some_and(|peer| now < peer.suspect_until)
    }

    /// Whether `rank` may not have heard this one for long enough to cut it off.
    pub(super) fn is_unheard_by(&self, rank: Rank) -> bool {
        let is_old = |peer: &Peer| (self.timing.clock)().saturating_sub(peer.confirmed) > self.timing.suspect();
        self.peers.get(rank).is_some_and(|peer| peer.is_watched && is_old(peer))
    }

    fn is_unheard_by_any(&self) -> bool {
        self.peers.iter().any(|(rank, peer)| peer.is_linked && self.is_unheard_by(rank))
    }

    /// Whether a link that ends now may have been cut while this rank was suspended.
    pub(super) fn has_just_resumed(&self, now: Duration) -> bool {
        let gap = (self.timing.clock)().saturating_sub(self.last_tick);
        gap > self.timing.suspect() || now < self.just_resumed_until
    }

    pub(super) fn doubt_network(&mut self, now: Duration) {
        self.doubts_network_until = now + self.timing.doubt();
    }

    /// Whether any rank may have cut this one off on the word of a third.
    pub(super) fn doubts_network(&self, now: Duration) -> bool {
        now < self.doubts_network_until || self.is_unheard_by_any()
    }
}
