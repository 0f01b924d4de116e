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
    /// Likewise.
    parting: Vec<(Arc<MemberRecord>, Duration)>,
}

impl Guests {
    pub fn hold(&mut self, proposal: Arc<Proposal>, until: Duration) {
        let guests = proposal.everyone().cloned().collect();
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
        self.parting.extend(records.map(|record| (record, until)));
    }

    /// A proposal may be for the epoch after this one, if that began earlier on its proposer.
    pub fn enter(&mut self, epoch: &EpochRecord) {
        let is_outside = |it: &Arc<MemberRecord>| epoch.member(it.process).is_none();
        if let Some(held) = self.held.as_mut().filter(|held| held.proposal.epoch <= epoch.number) {
            held.guests.retain(|guest| is_outside(guest) && held.proposal.arrivals.contains(guest));
            self.held.take_if(|held| !held.proposal.arrivals.iter().any(is_outside));
        }
    }

    /// Drops those that have departed, or whose time is up.
    pub fn prune(&mut self, membership: &Membership, now: Duration) {
        let is_there = |record: &MemberRecord| membership.members.how_departed(record.rank).is_none();
        self.parting.retain(|(it, until)| is_there(it) && (now < *until || membership.members.is_linked(it.rank)));
        if let Some(Held { proposal, guests, until, is_sound, .. }) = &mut self.held {
            for gone in guests.extract_if(.., |guest| !is_there(guest)) {
                *is_sound &= !proposal.arrivals.contains(&gone);
            }
            guests.retain(|guest| now < *until || membership.members.is_linked(guest.rank));
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<MemberRecord>> {
        self.held.iter().flat_map(|held| &held.guests).chain(self.parting.iter().map(|(record, _)| record))
    }
}
