//! The errors that name a departed rank.

use std::fmt;

use super::{Protocol, peer::Peer};
use crate::{Error, ErrorKind, Rank, wire::Departure};

impl Protocol {
    #[cold]
    pub(super) fn left(&self, rank: Rank) -> Error {
        Error::blaming(
            ErrorKind::PeerLeft,
            [rank],
            format!("rank {} needs rank {rank}, which has left the job", self.rank),
        )
    }

    pub(super) fn failed(&self, rank: Rank, reason: impl fmt::Display) -> Error {
        let message = format!("rank {} needs rank {rank}, which has failed: {reason}", self.rank);
        Error::blaming(ErrorKind::PeerFailed, [rank], message)
    }

    pub(super) fn broke_protocol(&self, rank: Rank, violation: impl fmt::Display) -> Error {
        Error::blaming(ErrorKind::Protocol, [rank], format!("rank {} has cut rank {rank} off: {violation}", self.rank))
    }

    pub(super) fn reported(&self, rank: Rank, how: Departure) -> Error {
        match how {
            Departure::Left => self.left(rank),
            Departure::Failed => self.failed(rank, "another rank lost its connection to it"),
            Departure::CutOff => {
                self.failed(rank, "it fell silent, or could not be understood, and another rank cut it off")
            }
        }
    }

    pub(super) fn departure_of(&self, rank: Rank) -> Error {
        match self.peers.get(rank).and_then(|peer| peer.departure.as_ref()) {
            Some((_, error)) => error.clone(),
            None => self.failed(rank, "its link kept a part of the message"),
        }
    }

    /// The error if all `others` are gone. A rank with no others can only be waiting for itself.
    pub(super) fn everyone_gone(&self, others: impl Iterator<Item = Rank> + Clone) -> Option<Error> {
        others.clone().next()?;
        if !others.clone().all(|rank| self.peers.get(rank).is_some_and(Peer::is_gone)) {
            return None;
        }

        let mut failed: Vec<_> =
            others.clone().filter(|&rank| self.peers.get(rank).is_some_and(Peer::has_failed)).collect();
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
