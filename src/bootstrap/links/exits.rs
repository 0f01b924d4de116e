//! Proof that a rank of this host has exited.

use crate::{
    Rank,
    bootstrap::address_record::AddressRecord,
    sys::presence::{NOBODY, Presence},
};

pub struct Exits<'a> {
    presence: Option<&'a Presence>,
    table: &'a [AddressRecord],
    /// The ranks whose absence means something.
    is_in_sight: Vec<bool>,
}

impl<'a> Exits<'a> {
    /// Hosts that were cloned from one snapshot have one boot id. So a rank that has the same counts as on this host only
    /// if it can be seen here now, or if no other host could reach it.
    pub fn new(presence: Option<&'a Presence>, table: &'a [AddressRecord], rank: Rank) -> Self {
        let is_in_sight = |other: &AddressRecord| {
            let is_here = |presence: &Presence| other.is_on_loopback || !presence.misses(other.presence);
            other.presence != NOBODY && other.shares_host_with(&table[rank]) && presence.is_some_and(is_here)
        };
        Self { presence, table, is_in_sight: table.iter().map(is_in_sight).collect() }
    }

    pub fn is_in_sight(&self, rank: Rank) -> bool {
        self.is_in_sight[rank]
    }

    pub fn has_exited(&self, rank: Rank) -> bool {
        self.is_in_sight[rank] && self.presence.is_some_and(|presence| presence.misses(self.table[rank].presence))
    }
}
