//! Which ranks are still there, and what becomes of operations that need one that is not.

use std::{io, mem, sync::atomic::Ordering};

use super::{
    Content, OpId, Protocol,
    group::WHOLE_JOB,
    intake::Violation,
    leaving::Phase,
    mailbox::Class,
    operations::State,
    peer::{Connection, Peer},
    scheduler::Awaited,
};
use crate::{
    Error, Rank,
    transport::Link,
    wire::{Compression, CompressionPolicy, Departure, Frame, GroupId, Role},
};

/// How many ranks are dialled, at once and at most, in search of where a partition ends.
const SEARCH_STEP: usize = 64;
const MOST_DIALS: usize = 256;

/// Why a rank that dials is turned away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    /// This rank has shut down.
    Leaving,
    /// This rank knows the dialler to have departed, and it cannot come back.
    Departed,
    /// This rank has been cut off itself.
    Expelled,
}

/// Why a rank could not be dialled.
pub enum Unreachable {
    /// It answered that it has shut down.
    Left,
    /// Its host answered that it is not there, in this way.
    Gone(String),
    /// It may still run, but gave no link, for this reason.
    Silent(String),
    /// It answered that it counts this rank as failed.
    Dismissed,
    /// Neither rank has failed, but one is short of something, such as descriptors.
    Local(Error),
}

/// What the settings of a link's two ranks come to.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The lower of their limits.
    pub max_msg_size: usize,
    /// This rank's setting, and what the other has said of its own.
    pub compression: Compression,
    pub peer_policy: CompressionPolicy,
}

impl Peer {
    /// Whether a peer whose link is gone could still read or write this rank's memory. One that left has finished.
    pub(super) fn may_touch_memory(&self) -> bool {
        !matches!(self.departure, Some((Departure::Left, _)))
            && self.memory.as_ref().is_some_and(|memory| !memory.has_let_go())
    }

    /// Lets go of a departed peer's memory, unless a transfer has yet to ask whether the peer has let go of this rank's.
    pub(super) fn release_memory(&mut self) {
        self.memory.take_if(|_| self.connection == Connection::Closed && self.incoming.is_empty());
    }

    pub(super) fn has_failed(&self) -> bool {
        self.departure.as_ref().is_some_and(|(how, _)| *how != Departure::Left)
    }

    /// Whether it can send no more messages.
    pub(super) fn is_gone(&self) -> bool {
        self.leaving || self.departure.is_some()
    }
}

impl Protocol {
    /// The ranks that need a link, and those whose link is to be closed and reported to [`Self::link_closed`].
    pub fn take_link_changes(&mut self) -> Option<(Vec<Rank>, Vec<Rank>)> {
        let peers = &mut self.peers;
        (!peers.to_dial.is_empty() || !peers.to_close.is_empty())
            .then(|| (mem::take(&mut peers.to_dial), mem::take(&mut peers.to_close)))
    }

    /// The ranks that may have exited. If one has, tell [`Self::on_rumour`].
    pub fn take_probes(&mut self) -> Vec<Rank> {
        mem::take(&mut self.peers.to_probe)
    }

    /// Lets `rank` set up a link.
    pub fn admit(&mut self, rank: Rank) -> Result<(), Denial> {
        let peer = self.peers.at(rank);
        if self.expelled_by.is_some() {
            return Err(Denial::Expelled);
        }
        if peer.has_failed() {
            return Err(Denial::Departed);
        }
        if self.phase >= Phase::Parting || peer.departure.is_some() {
            return Err(Denial::Leaving);
        }
        peer.admitted += 1;
        Ok(())
    }

    pub fn link_abandoned(&mut self, rank: Rank) {
        let peer = self.peers.at(rank);
        peer.admitted = peer.admitted.saturating_sub(1);
        if let Some((how, _)) = peer.rumour {
            self.on_rumour(rank, how);
        }
    }

    /// Returns false if the link is not wanted, as one of its ends has departed.
    pub fn link_opened(&mut self, rank: Rank, link: &dyn Link, backend: &'static str, terms: Terms) -> bool {
        let peer = self.peers.at(rank);
        peer.admitted = 0;
        if self.phase >= Phase::Parting || !matches!(peer.connection, Connection::Absent | Connection::Requested) {
            return false;
        }
        peer.connection = Connection::Open;

        peer.memory = link.peer_memory();
        peer.announce_leaving = self.phase == Phase::Leaving;
        (peer.stats.peer, peer.stats.backend) = (rank, backend);
        self.note_new_link(rank);
        self.fit_frames(rank, link.capabilities(), terms);
        let departed = self
            .peers
            .iter()
            .filter_map(|(rank, peer)| Some(Frame::Departed { rank, how: peer.departure.as_ref()?.0 }));
        for notice in self.calls.notices().chain(departed).chain(self.revocations()).collect::<Vec<_>>() {
            self.peers.tell(rank, notice);
        }
        self.peers.make_due(rank);
        true
    }

    pub fn dial_failed(&mut self, rank: Rank, why: Unreachable) {
        let peer = self.peers.at(rank);
        if peer.connection != Connection::Requested {
            return;
        }
        let rumour = peer.rumour.map(|(how, _)| how);
        // While a large job ends, a notice can lag far behind its rank.
        let is_ending = self.peers.iter().any(|(_, peer)| peer.is_gone() && !peer.has_failed());
        match (why, rumour) {
            (Unreachable::Local(error), _) => self.give_up_dialling(rank, &error),
            (Unreachable::Dismissed, _) => self.dismissed_by(rank),
            (Unreachable::Left, _) | (_, Some(Departure::Left)) => self.depart(rank, Departure::Left, self.left(rank)),
            (Unreachable::Gone(_), None) if is_ending => self.depart(rank, Departure::Left, self.left(rank)),
            (Unreachable::Gone(reason), _) | (Unreachable::Silent(reason), Some(Departure::Failed)) => {
                self.depart(rank, Departure::Failed, self.failed(rank, reason));
            }
            (Unreachable::Silent(reason), _) => {
                self.depart(rank, Departure::CutOff, self.failed(rank, reason));
                self.search_beyond(rank);
            }
        }
    }

    /// Dialling failed through no fault of `rank`. What waited for the link fails, and the next operation tries again.
    fn give_up_dialling(&mut self, rank: Rank, error: &Error) {
        self.peers.at(rank).connection = Connection::Absent;
        self.fail_queued(rank, error, |_| true);
        let watched = (rank == self.sentinel).then_some(rank);
        self.fail_receives(error, |pattern| pattern.source().or(watched) == Some(rank));
        self.give_up_agreements_with(rank);
    }

    /// Nobody within reach was watching `rank`, so more may be lost with it. Finding one in each timeout would take hours.
    fn search_beyond(&mut self, rank: Rank) {
        let under_way = self.peers.iter().filter(|(_, peer)| peer.connection == Connection::Requested).count();
        let is_unknown = |&other: &Rank| {
            other != self.rank && self.peers.get(other).is_none_or(|peer| peer.connection == Connection::Absent)
        };
        let room = if self.phase == Phase::Running { MOST_DIALS.saturating_sub(under_way) } else { 0 };
        for other in Vec::from_iter((rank..self.size).chain(0..rank).filter(is_unknown).take(room.min(SEARCH_STEP))) {
            self.peers.connect(other);
        }
    }

    pub fn link_failed(&mut self, rank: Rank, error: &io::Error) {
        if self.peers.at(rank).connection != Connection::Open {
            return;
        }
        use io::ErrorKind::{HostUnreachable, InvalidData, NetworkUnreachable, TimedOut};
        let may_run = matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable);
        if self.peers.at(rank).heard_goodbye {
            self.cut(rank, Departure::Left, self.left(rank));
        } else if error.kind() == InvalidData {
            self.cut(rank, Departure::CutOff, self.broke_protocol(rank, error));
        } else if may_run || self.is_unheard_by(rank) {
            self.check_for_oversleeping();
            let reason = format!("{error}, after a time in which one of the two may have seemed silent");
            self.cut(rank, Departure::CutOff, self.failed(rank, reason));
        } else if self.may_be_denounced() {
            self.cut(rank, Departure::CutOff, self.failed(rank, error));
            self.peers.to_probe.push(rank);
        } else {
            self.cut(rank, Departure::Failed, self.failed(rank, error));
        }
    }

    /// Answers a goodbye, once the link has let go of the fragments that the peer has received. It may otherwise keep
    /// them for good, and an operation that has succeeded could not hand its buffer back.
    pub(super) fn close_if_parted(&mut self, rank: Rank) {
        let peer = self.peers.at(rank);
        if peer.heard_goodbye && !peer.awaited.iter().any(|(_, awaited)| matches!(awaited, Awaited::Fragment { .. })) {
            self.cut(rank, Departure::Left, self.left(rank));
        }
    }

    pub(super) fn reject(&mut self, rank: Rank, violation: Violation) {
        self.cut(rank, Departure::CutOff, self.broke_protocol(rank, violation));
    }

    /// Has `rank` depart, whatever the state of its link.
    pub(super) fn sever(&mut self, rank: Rank, how: Departure, error: Error) {
        let peer = self.peers.at(rank);
        match peer.connection {
            Connection::Open if peer.heard_goodbye => self.cut(rank, Departure::Left, self.left(rank)),
            Connection::Open => self.cut(rank, how, error),
            Connection::Absent | Connection::Requested => self.depart(rank, how, error),
            Connection::Closing | Connection::Closed => {}
        }
    }

    /// Has the executor close an open link. The first reason given stands.
    pub(super) fn cut(&mut self, rank: Rank, how: Departure, error: Error) {
        let peer = self.peers.at(rank);
        if peer.connection == Connection::Open {
            self.gone_ranks += usize::from(!peer.is_gone());
            peer.connection = Connection::Closing;
            peer.departure = Some((how, error));
            self.peers.to_close.push(rank);
            self.forget_requests(rank);
            self.note_trouble();
        }
    }

    pub(super) fn note_trouble(&self) {
        // Relaxed: whoever must see this has heard of the cause through the executor's lock.
        self.has_met_trouble.store(true, Ordering::Relaxed);
    }

    /// The link is gone, and holds no memory any more.
    pub fn link_closed(&mut self, rank: Rank) {
        if let Some((how, error)) = self.peers.at(rank).departure.clone() {
            self.depart(rank, how, error);
        }
    }

    fn depart(&mut self, rank: Rank, how: Departure, error: Error) {
        let peer = self.peers.at(rank);
        self.gone_ranks += usize::from(!peer.is_gone());
        peer.connection = Connection::Closed;
        peer.departure = Some((how, error.clone()));
        (peer.announce_leaving, peer.admitted) = (false, 0);
        peer.control.clear();
        let still_reading = peer.may_touch_memory();
        self.note_trouble();
        self.end_sends(rank, &error, still_reading);
        self.end_transfers_from(rank);
        self.peers.at(rank).release_memory();
        self.fail_receives(&error, |pattern| pattern.source() == Some(rank));
        self.cancel_requests(|caller, _| caller == rank);
        self.close_ranks();
        if how == Departure::CutOff {
            self.doubt_network();
        }
        // Once this rank has said goodbye, its peers answer by closing their links.
        if self.phase < Phase::Parting {
            self.departures.push(rank);
        }
        self.agreements.stir();
        self.wake_mourners();
        // Every rank tells its neighbours once, so the news reaches those that had no link.
        if self.expelled_by.is_none() {
            self.peers.tell_all(Frame::Departed { rank, how });
        }
    }

    /// The first rank that has failed among the departures from number `*seen` on, which it advances. If there is none
    /// yet, an operation that completes when there may be, and `None` once this rank has begun to leave.
    pub fn next_failure(&mut self, seen: &mut usize) -> Option<Result<Rank, OpId>> {
        while let Some(&rank) = self.departures.get(*seen) {
            *seen += 1;
            if self.peers.at(rank).has_failed() {
                return Some(Ok(rank));
            }
        }
        self.next_departure().map(Err)
    }

    /// An operation that completes when any rank departs or this one begins to leave, unless it has.
    pub fn next_departure(&mut self) -> Option<OpId> {
        (self.phase == Phase::Running).then(|| {
            let op = self.operations.begin(State::Running, None, 0, 0);
            self.mourners.push(op);
            op
        })
    }

    pub(super) fn wake_mourners(&mut self) {
        mem::take(&mut self.mourners).into_iter().for_each(|op| self.succeed(op, Content::Nothing));
    }

    pub(super) fn on_leaving(&mut self, rank: Rank) {
        let peer = self.peers.at(rank);
        self.gone_ranks += usize::from(!peer.is_gone());
        peer.leaving = true;
        let error = self.left(rank);
        self.fail_queued(rank, &error, |envelope| envelope.role == Role::Message);
        self.fail_receives(&error, |pattern| pattern.source() == Some(rank) && pattern.class == Class::Message);
        self.close_ranks();
    }

    /// Fails the receives from any rank that have nobody left to hear from.
    fn close_ranks(&mut self) {
        if self.phase != Phase::Running {
            return;
        }
        self.watch_sentinel();
        if self.mailbox.has_receives_from_anyone() {
            for group in self.groups.keys().copied().chain([WHOLE_JOB]).collect::<Vec<_>>() {
                if let Some(error) = self.obstacle_to_anyone(group) {
                    self.fail_receives(&error, |pattern| pattern.source().is_none() && pattern.scope.group() == group);
                }
            }
        }
    }

    /// Why no other member of `group` can send this rank a message, if so.
    #[inline(never)]
    pub(super) fn obstacle_to_anyone(&mut self, group: GroupId) -> Option<Error> {
        self.watch_sentinel();
        self.obstacle(self.rank, group, false).or_else(|| match self.groups.get(&group) {
            Some(group) => self.everyone_gone(group.others()),
            None if self.gone_ranks < self.size - 1 => None,
            None => self.everyone_gone((0..self.size).filter(|&rank| rank != self.rank)),
        })
    }

    /// Keeps a link to the next rank that can still send, so that notices go round however many ranks depart.
    fn watch_sentinel(&mut self) {
        if self.phase == Phase::Running && self.expelled_by.is_none() && self.gone_ranks < self.size - 1 {
            while self.sentinel == self.rank || self.peers.at(self.sentinel).is_gone() {
                self.sentinel = (self.sentinel + 1) % self.size;
            }
            self.peers.connect(self.sentinel);
        }
    }
}
