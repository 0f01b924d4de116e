//! What other ranks say of departures, this rank's own included.
//!
//! A rank that anyone counts as failed has failed for all, since survivors must come to one view. The exception is the
//! word of a rank that was itself nearly silent: after a partition, each side would otherwise bring down the other.

use std::time::Duration;

use super::{Protocol, liveness::SETTLING_TIME, peer::Connection};
use crate::{
    Error, ErrorKind, Rank,
    wire::{Departure, Frame},
};

/// A notice that `rank` is cut off, which counts from `due` on unless its sender has gone by then.
pub struct Hearsay {
    from: Rank,
    rank: Rank,
    due: Duration,
}

impl Protocol {
    pub(super) fn on_notice(&mut self, from: Rank, rank: Rank, how: Departure) {
        match how {
            Departure::Left if rank == self.rank => {}
            _ if rank == self.rank => self.dismissed_by(from),
            Departure::CutOff if self.doubts(from) => {
                let due = self.now().saturating_add(self.liveness.timing.doubt());
                self.hearsay.push(Hearsay { from, rank, due });
            }
            _ => self.on_rumour(rank, how),
        }
    }

    pub fn on_rumour(&mut self, rank: Rank, how: Departure) {
        let now = self.now();
        let peer = self.peers.at(rank);
        match &mut peer.departure {
            // That it has exited changes who has a majority.
            Some((known @ Departure::CutOff, _)) if how != Departure::CutOff => {
                *known = Departure::Failed;
                self.peers.tell_all(Frame::Departed { rank, how: Departure::Failed });
                self.agreements.stir();
            }
            Some(_) => {}
            None => {
                let (first, _) = *peer.rumour.get_or_insert((how, now));
                if how == Departure::CutOff {
                    let how = if first == Departure::Failed { first } else { how };
                    self.sever(rank, how, self.reported(rank, how));
                } else if peer.connection == Connection::Absent && peer.admitted == 0 {
                    self.sever(rank, how, self.reported(rank, how));
                }
            }
        }
    }

    /// Applies the notices that have waited long enough.
    pub(super) fn act_on_old_news(&mut self) {
        let now = self.now();
        for Hearsay { from, rank, .. } in Vec::from_iter(self.hearsay.extract_if(.., |hearsay| hearsay.due <= now)) {
            if self.peers.at(from).departure.is_none() {
                self.on_rumour(rank, Departure::CutOff);
            }
        }
        let is_drained = |(how, since)| how == Departure::Failed && now - since >= SETTLING_TIME;
        let drained =
            self.peers.iter().filter(|(_, peer)| peer.departure.is_none() && peer.rumour.is_some_and(is_drained));
        for rank in Vec::from_iter(drained.map(|(rank, _)| rank)) {
            self.sever(rank, Departure::Failed, self.reported(rank, Departure::Failed));
        }
    }

    /// The frame that tells `rank`, just before its link closes, that this is no exit. It may not get through.
    pub fn dismissal(&self, rank: Rank) -> Option<Frame> {
        let (how, _) = *self.peers.get(rank).filter(|peer| !peer.said_goodbye)?.departure.as_ref()?;
        (how != Departure::Left && self.expelled_by.is_none()).then_some(Frame::Departed { rank, how })
    }

    /// `by` counts this rank as failed. So does everyone who hears from it, and nothing more is said to any of them.
    pub fn dismissed_by(&mut self, by: Rank) {
        if self.peers.at(by).departure.is_some() {
            return;
        }
        if self.doubts(by) {
            let error = self.failed(by, "the two ranks could not hear each other, and it has cut this one off");
            return self.sever(by, Departure::CutOff, error);
        }
        self.expelled_by = Some(by);
        let (own, expulsion) = (self.rank, self.expulsion(by));
        self.warnings.push(expulsion.clone());
        for rank in (0..self.size).filter(|&rank| rank != own) {
            let message = format!("rank {own} needs rank {rank}, but {expulsion}");
            self.sever(rank, Departure::CutOff, Error::blaming(ErrorKind::PeerFailed, [rank], message));
        }
    }

    pub(super) fn expulsion(&self, by: Rank) -> String {
        format!(
            "rank {} has been cut off from the job for good, as rank {by} counts it as failed; \
             if it was only stopped for a while, raise ALLHANDS_PEER_TIMEOUT",
            self.rank
        )
    }
}
