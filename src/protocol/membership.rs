//! Which ranks are still there, and what becomes of operations that need one that is not.

use std::{fmt, io, mem, sync::atomic::Ordering};

use super::{
    LinkStats, Protocol,
    group::WHOLE_JOB,
    intake::Violation,
    leaving::Phase,
    mailbox::Class,
    peer::{Connection, Peer},
    scheduler::Awaited,
};
use crate::{
    Error, ErrorKind, Rank,
    transport::Link,
    wire::{Compression, Departure, Frame, GroupId, Role, Wish},
};

/// What the settings of a link's two ranks come to.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The lower of their limits.
    pub max_msg_size: usize,
    /// This rank's setting, and what the other has said of its own.
    pub compression: Compression,
    pub peer_wish: Wish,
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

    fn is_silent(&self) -> bool {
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

    /// Lets `rank` set up a link. If not, says how that rank departed, or `None` if this one has.
    pub fn admit(&mut self, rank: Rank) -> Result<(), Option<Departure>> {
        let peer = self.peers.at(rank);
        if self.phase >= Phase::Parting {
            return Err(None);
        }
        if let Some((how, _)) = peer.departure {
            return Err(Some(how));
        }
        peer.admitted += 1;
        Ok(())
    }

    pub fn link_abandoned(&mut self, rank: Rank) {
        let peer = self.peers.at(rank);
        peer.admitted = peer.admitted.saturating_sub(1);
        if let Some(how) = peer.rumour {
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
        self.fit_frames(rank, link.capabilities(), terms);
        let departed = self
            .peers
            .iter()
            .filter_map(|(rank, peer)| Some(Frame::Departed { rank, how: peer.departure.as_ref()?.0 }));
        for notice in self.calls.notices().chain(departed).collect::<Vec<_>>() {
            self.peers.tell(rank, notice);
        }
        self.peers.make_due(rank);
        true
    }

    /// Dialling showed that `rank` has left, or else failed for `reason`.
    pub fn dial_found_departure(&mut self, rank: Rank, reason: Option<String>) {
        let peer = self.peers.at(rank);
        if peer.connection == Connection::Requested {
            match reason.filter(|_| peer.rumour != Some(Departure::Left)) {
                Some(reason) => self.depart(rank, Departure::Failed, self.failed(rank, reason)),
                None => self.depart(rank, Departure::Left, self.left(rank)),
            }
        }
    }

    /// Dialling failed through no fault of `rank`. What waited for the link fails, and the next operation tries again.
    pub fn dial_failed(&mut self, rank: Rank, error: &Error) {
        let peer = self.peers.at(rank);
        if peer.connection == Connection::Requested {
            peer.connection = Connection::Absent;
            self.fail_queued(rank, error, |_| true);
            let watched = (rank == self.sentinel).then_some(rank);
            self.fail_receives(error, |pattern| pattern.source().or(watched) == Some(rank));
        }
    }

    pub fn link_failed(&mut self, rank: Rank, error: &io::Error) {
        if self.peers.at(rank).heard_goodbye {
            self.cut(rank, Departure::Left, self.left(rank));
        } else if error.kind() == io::ErrorKind::InvalidData {
            self.cut(rank, Departure::Failed, self.broke_protocol(rank, error));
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
        self.cut(rank, Departure::Failed, self.broke_protocol(rank, violation));
    }

    /// Has the executor close an open link. The first reason given stands.
    pub(super) fn cut(&mut self, rank: Rank, how: Departure, error: Error) {
        let peer = self.peers.at(rank);
        if peer.connection == Connection::Open {
            self.silent_ranks += usize::from(!peer.is_silent());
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

    pub(super) fn on_rumour(&mut self, rank: Rank, how: Departure) {
        let peer = self.peers.at(rank);
        peer.rumour.get_or_insert(how);
        if rank != self.rank && peer.connection == Connection::Absent && peer.admitted == 0 {
            self.depart(rank, how, self.reported(rank, how));
        }
    }

    fn depart(&mut self, rank: Rank, how: Departure, error: Error) {
        let peer = self.peers.at(rank);
        self.silent_ranks += usize::from(!peer.is_silent());
        peer.connection = Connection::Closed;
        peer.departure = Some((how, error.clone()));
        peer.announce_leaving = false;
        peer.control.clear();
        let still_reading = peer.may_touch_memory();
        self.note_trouble();
        self.end_sends(rank, &error, still_reading);
        self.end_transfers_from(rank);
        self.peers.at(rank).release_memory();
        self.fail_receives(&error, |pattern| pattern.source() == Some(rank));
        self.close_ranks();
        // Every rank tells its neighbours once, so the news reaches those that had no link.
        for neighbour in self.peers.linked() {
            self.peers.tell(neighbour, Frame::Departed { rank, how });
        }
    }

    pub(super) fn on_leaving(&mut self, rank: Rank) {
        let peer = self.peers.at(rank);
        self.silent_ranks += usize::from(!peer.is_silent());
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
        self.obstacle(self.rank, None).or_else(|| match self.groups.get(&group) {
            Some(group) => self.everyone_gone(group.others()),
            None if self.silent_ranks < self.size - 1 => None,
            None => self.everyone_gone((0..self.size).filter(|&rank| rank != self.rank)),
        })
    }

    /// Keeps a link to the next rank that can still send, so that notices go round however many ranks depart.
    fn watch_sentinel(&mut self) {
        if self.phase == Phase::Running && self.silent_ranks < self.size - 1 {
            while self.sentinel == self.rank || self.peers.at(self.sentinel).is_silent() {
                self.sentinel = (self.sentinel + 1) % self.size;
            }
            self.peers.connect(self.sentinel);
        }
    }

    pub fn links(&self) -> Vec<LinkStats> {
        let linked = self.peers.iter().map(|(_, peer)| &peer.stats).filter(|stats| !stats.backend.is_empty());
        let mut links: Vec<_> = linked.cloned().collect();
        links.sort_by_key(|stats| stats.peer);
        links
    }
}

/// The errors that name a departed rank.
impl Protocol {
    #[cold]
    pub(super) fn left(&self, rank: Rank) -> Error {
        Error::blaming(
            ErrorKind::PeerLeft,
            [rank],
            format!("rank {} needs rank {rank}, which has left the job", self.rank),
        )
    }

    fn failed(&self, rank: Rank, reason: impl fmt::Display) -> Error {
        let message = format!("rank {} needs rank {rank}, which has failed: {reason}", self.rank);
        Error::blaming(ErrorKind::PeerFailed, [rank], message)
    }

    fn broke_protocol(&self, rank: Rank, violation: impl fmt::Display) -> Error {
        Error::blaming(ErrorKind::Protocol, [rank], format!("rank {} has cut rank {rank} off: {violation}", self.rank))
    }

    pub(super) fn reported(&self, rank: Rank, how: Departure) -> Error {
        match how {
            Departure::Left => self.left(rank),
            Departure::Failed => self.failed(rank, "another rank lost its connection to it"),
        }
    }

    pub(super) fn departure_of(&self, rank: Rank) -> Error {
        match self.peers.get(rank).and_then(|peer| peer.departure.as_ref()) {
            Some((_, error)) => error.clone(),
            None => self.failed(rank, "its link kept a part of the message"),
        }
    }

    /// The error if all `others` are gone. A rank with no others can only be waiting for itself.
    fn everyone_gone(&self, others: impl Iterator<Item = Rank> + Clone) -> Option<Error> {
        others.clone().next()?;
        if !others.clone().all(|rank| self.peers.get(rank).is_some_and(Peer::is_silent)) {
            return None;
        }
        let has_failed = |peer: &Peer| matches!(peer.departure, Some((Departure::Failed, _)));
        let mut failed: Vec<_> = others.clone().filter(|&rank| self.peers.get(rank).is_some_and(has_failed)).collect();
        failed.sort_unstable();
        let message = format!("rank {} waits for a message from any rank, but every other is gone", self.rank);
        Some(if failed.is_empty() {
            Error::blaming(ErrorKind::PeerLeft, Vec::from_iter(others), message)
        } else {
            let message = format!("{message}; {} failed", crate::error::Ranks(&failed));
            Error::blaming(ErrorKind::PeerFailed, failed, message)
        })
    }
}
