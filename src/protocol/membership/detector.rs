//! Telling a rank that has fallen silent from one that is merely busy.
//!
//! Any byte from a peer is a sign of life, so a link that is full of data needs no heartbeat to get through it. Time
//! counts only while this rank runs: a job that is suspended as a whole resumes with nobody overdue.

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

/// The places of the neighbours of `rank`, in ascending order.
pub fn neighbours(rank: Rank, size: usize) -> impl Iterator<Item = Rank> {
    (0..size).filter(move |&other| are_neighbours(rank, other, size))
}

/// On which side a rank is of a partition that may be healing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Near,
    /// This rank had no link to it at the time.
    Unknown,
    Far,
}

#[derive(Default)]
struct Peer {
    is_linked: bool,
    is_neighbour: bool,
    /// Only a peer that is watched is sure to send something.
    is_watched: bool,
    resumes: bool,
    heard_at: Duration,
    suspect_until: Duration,
    /// Its link opened while the network was in doubt, until then.
    is_new_until: Duration,
    /// Its payload bytes up to the last heartbeat.
    bytes_seen: u64,
}

/// All times but `last_tick` are on the clock of [`Ops::now`].
#[derive(Default)]
pub struct Detector {
    pub timing: Timing,
    peers: PerRank<Peer>,
    last_tick: Duration,
    next_heartbeat: Duration,
    /// Until when a rank that this one had no link to may come from the other side of a partition.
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

    pub(super) fn link_opened(&mut self, rank: Rank, is_neighbour: bool, resumes: bool, heard_at: Duration) {
        let (is_watched, is_new_until, peer) = (is_neighbour, self.doubts_network_until, self.peers.at(rank));
        *peer = Peer { is_linked: true, is_neighbour, is_watched, resumes, heard_at, is_new_until, ..*peer };
    }

    pub(super) fn link_closing(&mut self, rank: Rank) {
        self.peers.at(rank).is_linked = false;
    }

    pub(super) fn forget(&mut self, rank: Rank) {
        self.peers.remove(rank);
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
            }
            // A sender's own asking may be stuck behind its data.
            if mem::replace(&mut peer.bytes_seen, received) != received || is_watched {
                self.send_heartbeat(ops, rank, asks);
            }
        }
    }

    fn send_heartbeat(&mut self, ops: &mut Ops, rank: Rank, asks: bool) {
        self.heartbeats_sent += 1;
        ops.raise(Event::Send(rank, Frame::Heartbeat { asks }));
    }

    pub(super) fn handle_heartbeat(&mut self, ops: &mut Ops, rank: Rank, asks: bool) {
        if asks {
            self.send_heartbeat(ops, rank, false);
        }
    }

    /// The ranks that have been silent for the whole timeout. Those that have for half of it become suspect.
    pub(super) fn find_silent(&mut self, now: Duration) -> Vec<Rank> {
        let timing = self.timing;
        let is_suspect = |peer: &Peer| peer.is_linked && peer.is_watched && now - peer.heard_at > timing.suspect();
        let mut ranks = self.peers.ranks_where(is_suspect);
        ranks.iter().for_each(|&rank| self.suspect(rank, now));
        ranks.retain(|&rank| {
            let peer = self.peers.at(rank);
            now - peer.heard_at >= if peer.resumes { timing.longest_break() } else { timing.peer_timeout }
        });
        ranks
    }

    /// `rank` is out of reach for now.
    pub fn suspect(&mut self, rank: Rank, now: Duration) {
        self.doubt_network(now);
        self.peers.at(rank).suspect_until = self.doubts_network_until;
    }

    pub(super) fn doubt_network(&mut self, now: Duration) {
        self.doubts_network_until = now.saturating_add(self.timing.suspect());
    }

    pub(super) fn reach(&self, rank: Rank, now: Duration) -> Reach {
        match self.peers.get(rank) {
            Some(peer) if now < peer.suspect_until => Reach::Far,
            Some(peer) if peer.is_linked && now >= peer.is_new_until => Reach::Near,
            _ if now < self.doubts_network_until && !self.has_just_resumed(now) => Reach::Unknown,
            _ => Reach::Near,
        }
    }

    /// Whether `rank`, which is watched, has missed no heartbeat.
    pub fn hears(&self, rank: Rank, now: Duration) -> bool {
        let longest_gap = self.timing.heartbeat().saturating_add(self.timing.tick());
        self.peers.get(rank).is_some_and(|peer| peer.is_linked && now - peer.heard_at <= longest_gap)
    }

    /// Whether a link that ends now may have been cut while this rank was suspended.
    pub(super) fn has_just_resumed(&self, now: Duration) -> bool {
        let gap = (self.timing.clock)().saturating_sub(self.last_tick);
        gap > self.timing.suspect() || now < self.just_resumed_until
    }
}
