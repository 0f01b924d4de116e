//! The processes that may have a link though they are not in this one's epoch: those about to join, and those leaving.

use std::{sync::Arc, time::Duration};

use crate::{
    Rank,
    protocol::membership::Membership,
    wire::cluster::{EpochRecord, MemberRecord, Proposal},
};

struct Held {
    proposal: Arc<Proposal>,
    /// Those in it that are still of interest. Each stays until it departs, or if it has no link, until that time.
    guests: Vec<Arc<MemberRecord>>,
    until: Duration,
    /// No arrival has departed, as far as this process knows.
    is_sound: bool,
    /// Its proposer has heard that all links are open. Only the proposer knows.
    is_ready: bool,
}

#[derive(Default)]
pub struct Guests {
    held: Option<Held>,
    /// Those that are leaving, or that an older proposal had. Likewise.
    others: Vec<(Arc<MemberRecord>, Duration)>,
}

impl Guests {
    pub fn hold(&mut self, proposal: Arc<Proposal>, until: Duration) {
        let guests: Vec<_> = proposal.everyone().cloned().collect();
        // The arrivals of the old one keep their links, since a step under way or a later proposal may yet admit them.
        if let Some(old) = self.held.take() {
            let arrivals = old.guests.into_iter().filter(|guest| old.proposal.arrivals.contains(guest));
            self.others.extend(arrivals.map(|arrival| (arrival, old.until)));
        }
        self.others.retain(|(other, _)| !guests.contains(other));
        self.held = Some(Held { proposal, guests, until, is_sound: true, is_ready: false });
    }

    pub fn proposal(&self) -> Option<&Arc<Proposal>> {
        self.held.as_ref().map(|held| &held.proposal)
    }

    pub fn is_sound(&self) -> bool {
        self.held.as_ref().is_some_and(|held| held.is_sound)
    }

    pub fn set_ready(&mut self, is_ready: bool) {
        self.held.iter_mut().for_each(|held| held.is_ready = is_ready);
    }

    /// The proposal for which member `own` votes, if `leader` made it.
    pub fn supported(&self, own: Rank, leader: Rank) -> Option<&Arc<Proposal>> {
        let is_supported =
            |held: &&Held| held.is_sound && held.proposal.by == leader && (held.is_ready || own != leader);
        self.held.as_ref().filter(is_supported).map(|held| &held.proposal)
    }

    pub fn add_parting(&mut self, records: impl Iterator<Item = Arc<MemberRecord>>, until: Duration) {
        self.others.extend(records.map(|record| (record, until)));
    }

    /// A proposal may be for the epoch after this one, if that began earlier on its proposer.
    pub fn enter(&mut self, epoch: &EpochRecord) {
        self.others.retain(|(other, _)| !epoch.members.contains(other));
        let is_outside = |it: &Arc<MemberRecord>| epoch.member(it.process).is_none();
        if let Some(held) = self.held.as_mut().filter(|held| held.proposal.epoch <= epoch.number) {
            held.guests.retain(|guest| is_outside(guest) && held.proposal.arrivals.contains(guest));
            self.held.take_if(|held| !held.proposal.arrivals.iter().any(is_outside));
        }
    }

    /// Drops those that have departed, or whose time is up.
    pub fn prune(&mut self, membership: &Membership, now: Duration) {
        let is_there = |record: &MemberRecord| membership.members.how_departed(record.rank).is_none();
        self.others.retain(|(it, until)| is_there(it) && (now < *until || membership.members.is_linked(it.rank)));
        if let Some(Held { proposal, guests, until, is_sound, .. }) = &mut self.held {
            for gone in guests.extract_if(.., |guest| !is_there(guest)) {
                *is_sound &= !proposal.arrivals.contains(&gone);
            }
            guests.retain(|guest| now < *until || membership.members.is_linked(guest.rank));
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<MemberRecord>> {
        self.held.iter().flat_map(|held| &held.guests).chain(self.others.iter().map(|(record, _)| record))
    }
}
