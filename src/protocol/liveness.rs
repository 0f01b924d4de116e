//! Telling a rank that has fallen silent from one that is merely busy.
//!
//! Any byte from a peer is a sign of life, so a link that is full of data needs no heartbeat to get through it. Time counts
//! only while this rank runs: a job that is suspended as a whole resumes with nobody overdue.
//!
//! A link ends alike when its peer exits and when that cuts this rank off, yet only an exit may shrink the majority.
//! So heartbeats echo each other, and show until when the peer could still hear this rank.

use std::{mem, time::Duration};

use rustc_hash::FxHashSet;

use super::{Protocol, leaving::Phase, peer::Connection};
use crate::{
    Rank,
    wire::{Departure, Frame},
};

/// How long news is given to cross the job, and a link to deliver what a dead rank wrote to it.
pub const SETTLING_TIME: Duration = Duration::from_millis(500);
const PULSES_PER_TIMEOUT: u32 = 10;

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub peer_timeout: Duration,
    pub stall_warning: Duration,
    /// Runs on while the process, or its host, is suspended.
    pub clock: fn() -> Duration,
}

impl Timing {
    /// The time between two calls of [`Protocol::tick`].
    pub fn tick(&self) -> Duration {
        let tick = (self.peer_timeout / (2 * PULSES_PER_TIMEOUT)).min(self.stall_warning / 8);
        tick.clamp(Duration::from_millis(1), Duration::from_millis(250))
    }

    fn pulse(&self) -> Duration {
        self.peer_timeout / PULSES_PER_TIMEOUT
    }

    /// After a silence this long, the other side may be about to cut this one off.
    fn faint(&self) -> Duration {
        self.peer_timeout / 2
    }

    /// How long after such a silence that may still come to light.
    pub(super) fn doubt(&self) -> Duration {
        self.peer_timeout / 4
    }
}

/// All times here but `last_tick` are on the clock of [`Protocol::now`].
pub struct Liveness {
    pub timing: Timing,
    last_tick: Duration,
    next_pulse: Duration,
    /// Until when some rank may be about to spread the word that this one is cut off.
    doubts_network: Duration,
    /// Until when a link that ends may have been cut while this rank was stopped.
    drowsy_until: Duration,
    /// A link did end so.
    pub overslept: bool,
    pub heartbeats: usize,
}

impl Liveness {
    pub fn new(timing: Timing) -> Self {
        let (next_pulse, doubts_network, drowsy_until, overslept, heartbeats) = Default::default();
        Self { timing, last_tick: (timing.clock)(), next_pulse, doubts_network, drowsy_until, overslept, heartbeats }
    }
}

#[derive(Default)]
pub struct Vitals {
    heard_at: Duration,
    /// Its latest stamp, and the latest of this rank's that it has echoed. Each is on its maker's `Timing::clock`.
    stamp: Duration,
    confirmed: Duration,
    /// Only a peer that is watched is sure to send something.
    is_watched: bool,
    doubted_until: Duration,
    /// Its payload bytes up to the last heartbeat.
    bytes_seen: u64,
}

/// Whether two ranks are at a distance of a power of two, either way round the ring.
pub fn are_neighbours(rank: Rank, other: Rank, size: usize) -> bool {
    let distance = rank.abs_diff(other);
    distance > 0 && (distance.is_power_of_two() || (size - distance).is_power_of_two())
}

impl Protocol {
    /// How long this rank has been running, to the last tick.
    pub(super) fn now(&self) -> Duration {
        self.operations.now
    }

    /// Lets time pass. `heard` are the ranks whose links have brought anything since the last tick.
    pub fn tick(&mut self, heard: impl Iterator<Item = Rank>) {
        let timing = self.liveness.timing;
        let clock = (timing.clock)();
        let gap = clock.saturating_sub(mem::replace(&mut self.liveness.last_tick, clock));
        self.operations.now += gap.min(2 * timing.tick());
        let now = self.now();
        if gap > timing.faint() {
            self.liveness.drowsy_until = now + timing.doubt();
        }
        if self.is_unheard_by_any() {
            self.doubt_network();
        }
        // A rank that does not read its links cannot tell who is silent.
        for rank in heard.chain(self.is_congested().then(|| self.peers.linked()).into_iter().flatten()) {
            self.peers.at(rank).vitals.heard_at = now;
        }
        if now >= self.liveness.next_pulse {
            self.liveness.next_pulse = now.saturating_add(timing.pulse() - timing.tick().min(timing.pulse()) / 2);
            self.send_pulses();
        }
        self.cut_off_the_silent();
        self.act_on_old_news();
        self.agreements.stir_the_waiting();
        self.look_for_stalls();
    }

    pub(super) fn note_new_link(&mut self, rank: Rank) {
        let (heard_at, confirmed) = (self.now(), (self.liveness.timing.clock)());
        self.peers.at(rank).vitals =
            Vitals { heard_at, confirmed, is_watched: are_neighbours(self.rank, rank, self.size), ..Vitals::default() };
    }

    /// Neighbours heartbeat each other unasked. Any other link is watched only while something waits on it.
    fn send_pulses(&mut self) {
        let mut needed: FxHashSet<Rank> = self.mailbox.posted().filter_map(|(pattern, _)| pattern.source()).collect();
        needed.extend(self.agreements.partners().chain([self.sentinel]));
        // A window's end outlasts a dial that failed.
        Vec::from_iter(self.agreements.partners()).into_iter().for_each(|rank| self.peers.connect(rank));
        // Then it does not see who asks.
        let is_congested = self.is_congested();
        let last_pulse = self.now().saturating_sub(self.liveness.timing.pulse());
        for rank in self.peers.linked() {
            let is_neighbour = are_neighbours(self.rank, rank, self.size);
            let peer = self.peers.at(rank);
            let is_needed = needed.contains(&rank) || !peer.is_idle() || peer.has_frames() || peer.rumour.is_some();
            let is_watched = is_neighbour || is_needed || self.phase == Phase::Parting;
            if !mem::replace(&mut peer.vitals.is_watched, is_watched) {
                peer.vitals.heard_at = peer.vitals.heard_at.max(last_pulse);
                peer.vitals.confirmed = self.liveness.last_tick;
            }
            // A sender's own asking may be stuck behind its data.
            let received = peer.stats.received.total();
            let is_sending = mem::replace(&mut peer.vitals.bytes_seen, received) != received;
            if is_watched || is_sending || is_congested {
                self.pulse(rank, is_watched && !is_neighbour);
            }
        }
    }

    /// At most one waits for a link that is full.
    fn pulse(&mut self, rank: Rank, asks: bool) {
        let peer = self.peers.at(rank);
        if !peer.control.iter().any(|frame| matches!(frame, Frame::Heartbeat { .. })) {
            let (stamp, echo) = (self.liveness.last_tick, peer.vitals.stamp);
            self.liveness.heartbeats += 1;
            self.peers.tell(rank, Frame::Heartbeat { asks, stamp, echo });
        }
    }

    pub(super) fn on_pulse(&mut self, rank: Rank, asks: bool, stamp: Duration, echo: Duration) {
        let vitals = &mut self.peers.at(rank).vitals;
        (vitals.stamp, vitals.confirmed) = (stamp, vitals.confirmed.max(echo));
        if asks {
            self.pulse(rank, false);
        }
    }

    fn cut_off_the_silent(&mut self) {
        let (now, timing) = (self.now(), self.liveness.timing);
        let watched =
            self.peers.iter().filter(|(_, peer)| peer.connection == Connection::Open && peer.vitals.is_watched);
        let silences = watched.map(|(rank, peer)| (rank, now - peer.vitals.heard_at));
        for (rank, silence) in Vec::from_iter(silences.filter(|&(_, silence)| silence > timing.faint())) {
            self.peers.at(rank).vitals.doubted_until = now + timing.doubt();
            if silence >= timing.peer_timeout {
                let timeout = humantime::format_duration(timing.peer_timeout);
                let reason = format!("it was silent for {timeout}, so it is stopped or cannot be reached");
                self.warnings.push(format!("rank {} cuts rank {rank} off: {reason}", self.rank));
                self.sever(rank, Departure::CutOff, self.failed(rank, reason));
            }
        }
    }

    /// Whether `rank` was faint a moment ago, so that it may be on the other side of a partition.
    pub(super) fn doubts(&self, rank: Rank) -> bool {
        self.peers.get(rank).is_some_and(|peer| self.now() < peer.vitals.doubted_until)
    }

    /// Whether `rank` may not have heard this one for long enough to cut it off.
    pub(super) fn is_unheard_by(&self, rank: Rank) -> bool {
        let timing = self.liveness.timing;
        let is_old = |vitals: &Vitals| (timing.clock)().saturating_sub(vitals.confirmed) > timing.faint();
        self.peers.get(rank).is_some_and(|peer| peer.vitals.is_watched && is_old(&peer.vitals))
    }

    /// Takes note if this rank has only just resumed, as a link ends without a reason.
    pub(super) fn check_for_oversleeping(&mut self) {
        let (now, liveness) = (self.now(), &mut self.liveness);
        let gap = (liveness.timing.clock)().saturating_sub(liveness.last_tick);
        liveness.overslept |= gap > liveness.timing.faint() || now < liveness.drowsy_until;
    }

    fn is_unheard_by_any(&self) -> bool {
        self.peers.iter().any(|(rank, peer)| peer.connection == Connection::Open && self.is_unheard_by(rank))
    }

    pub(super) fn doubt_network(&mut self) {
        self.liveness.doubts_network = self.now() + self.liveness.timing.doubt();
    }

    /// Whether any rank may have cut this one off on the word of a third.
    pub(super) fn may_be_denounced(&self) -> bool {
        self.now() < self.liveness.doubts_network || self.is_unheard_by_any()
    }
}
