//! Allgather of equal parts, within the caller's buffer.
//!
//! - Small parts: Bruck's algorithm, in log P rounds.
//! - Large parts [spread](super::patterns::spread), so that each byte moves once, into its place.
//! - Across hosts: within each host first, and then through the leaders.

use std::{mem, ops::Range};

use super::{
    Call, Ring, Roster, Tiers, allgather,
    patterns::{Part, spread, spread_across_hosts},
};
use crate::{
    Result,
    memory::{Region, Span},
    protocol::{Fault, Round, Rounds},
};

/// The buffer holds one part for each rank.
pub async fn allgather_in_place(call: &Call, buffer: &mut Region) -> Result<()> {
    let team = call.everyone();
    let part_len = buffer.len() / team.size();
    if part_len <= team.cut_overs().small_part {
        return Box::pin(by_copies(call, buffer, part_len)).await;
    }
    team.expect(buffer.len() - part_len, 0);
    let fill = |region| async move {
        let mut parts = Part::places(region, team.size(), team.rank());
        match &call.roster.by_host {
            None => spread(team, &mut parts).await,
            Some(tiers) => Box::pin(across_hosts(call, tiers, &mut parts)).await,
        }
    };
    call.divided(buffer, false, fill).await
}

/// For small parts across hosts.
async fn by_copies(call: &Call, buffer: &mut [u8], part_len: usize) -> Result<()> {
    let team = call.everyone();
    let place = |rank| rank * part_len..(rank + 1) * part_len;
    let parts = allgather(call, Span::copy_of(&buffer[place(team.rank())])).await?;
    for (rank, part) in parts.iter().enumerate() {
        if part.len() != part_len {
            return Err(team.garbled(rank));
        }
        buffer[place(rank)].copy_from_slice(part);
    }
    Ok(())
}

async fn across_hosts(call: &Call, tiers: &Tiers, parts: &mut [Part]) -> Result<()> {
    call.everyone().greet().await?;
    let locals = &tiers.sets[tiers.own_set];
    let mut local_parts: Vec<_> = locals.iter().map(|&rank| mem::take(&mut parts[rank])).collect();
    spread(call.locals(tiers), &mut local_parts).await?;
    for (&rank, part) in locals.iter().zip(local_parts) {
        parts[rank] = part;
    }
    spread_across_hosts(call, tiers, parts).await
}

/// After each round a rank has twice as many of the parts of the ranks behind it.
pub struct SmallAllgather {
    ring: Ring,
    part_len: usize,
    distance: usize,
    bundle: Vec<u8>,
}

impl SmallAllgather {
    /// `None` unless it suits a buffer this long.
    #[inline]
    pub fn chosen(roster: &Roster, len: usize) -> Option<Self> {
        let ring = roster.ring();
        let part_len = len / ring.size;
        let suits = part_len <= roster.cut_overs.small_part && roster.by_host.is_none();
        suits.then(|| Self { ring, part_len, distance: 1, bundle: Vec::new() })
    }

    fn place(&self, distance: usize) -> Range<usize> {
        let start = self.ring.behind(distance) * self.part_len;
        start..start + self.part_len
    }

    /// How many parts this round's messages hold.
    fn count(&self) -> usize {
        self.distance.min(self.ring.size.saturating_sub(self.distance))
    }
}

impl Rounds for SmallAllgather {
    fn next<'a>(&'a mut self, buffer: &'a mut [u8]) -> Option<Round<'a>> {
        let message = match self.count() {
            0 => return None,
            1 => &buffer[self.place(0)],
            count => {
                self.bundle.clear();
                for part in 0..count {
                    self.bundle.extend_from_slice(&buffer[self.place(part)]);
                }
                &self.bundle
            }
        };
        self.ring.round(self.distance, message)
    }

    fn absorb(&mut self, buffer: &mut [u8], message: &[u8]) -> Result<(), Fault> {
        Fault::unless_len(message, self.count() * self.part_len)?;
        for part in 0..self.count() {
            buffer[self.place(self.distance + part)].copy_from_slice(&message[part * self.part_len..][..self.part_len]);
        }
        self.distance *= 2;
        Ok(())
    }
}
