//! Dissemination: in round k each rank signals the rank 2^k ahead, and waits for the one 2^k behind. Ranks that share
//! some of several hosts go [through their leaders](across::barrier).

use super::{Call, Ring, Roster, across};
use crate::{
    Result,
    protocol::{Fault, Round, Rounds},
};

/// Its first messages have the neighbours compare their calls.
pub async fn barrier(call: &Call) -> Result<()> {
    match call.across() {
        Some(hosts) => Box::pin(across::barrier(hosts)).await,
        None => call.everyone().synchronise().await,
    }
}

pub struct Barrier {
    ring: Ring,
    distance: usize,
}

impl Barrier {
    /// `None` unless it suits these ranks.
    #[inline]
    pub fn chosen(roster: &Roster) -> Option<Self> {
        (!roster.has_followers()).then(|| Self::new(roster.ring()))
    }

    pub(super) fn new(ring: Ring) -> Self {
        Self { ring, distance: 1 }
    }
}

impl Rounds for Barrier {
    fn next(&mut self, _: &mut [u8]) -> Option<Round<'_>> {
        self.ring.round(self.distance, &[])
    }

    fn absorb(&mut self, _: &mut [u8], message: &[u8]) -> Result<(), Fault> {
        self.distance *= 2;
        Fault::unless_len(message, 0)
    }
}
