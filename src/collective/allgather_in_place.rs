//! Allgather of equal parts, within the caller's buffer.
//!
//! - Small parts: Bruck's algorithm, in log P rounds.
//! - Large parts [spread](super::patterns::spread), so that each byte moves once, into its place.
//! - [Across hosts](across::allgather_in_place).

use std::ops::Range;

use super::{
    Across, Call, Ring, Roster, Team, across, allgather,
    patterns::{Part, spread},
};
use crate::{
    Rank, Result,
    memory::{Region, Span},
    protocol::{Fault, Round, Rounds},
};

/// The buffer holds one part for each rank.
pub async fn allgather_in_place(call: &Call, buffer: &mut Region) -> Result<()> {
    let team = call.everyone();
    let part_len = buffer.len() / team.size();
    if part_len <= team.cut_overs().small_part {
        let own = Span::copy_of(&buffer[team.rank() * part_len..][..part_len]);
        return team.place_parts(&Box::pin(allgather(call, own)).await?, buffer);
    }
    team.expect(buffer.len() - part_len, 0);
    call.divided(buffer, false, |region| fill_places(team, call.across(), region, |_| part_len)).await
}

/// `region` holds a large part for each rank, and this rank's is filled.
pub(super) async fn fill_places(
    team: Team<'_>,
    hosts: Option<Across<'_>>,
    mut region: Region,
    len_of: impl Fn(Rank) -> usize,
) -> Result<()> {
    let places = (0..team.size()).map(|rank| region.split_to(len_of(rank)));
    if let Some(hosts) = hosts {
        let places = places.collect();
        return Box::pin(across::allgather_in_place(hosts, places)).await;
    }
    let part =
        |(rank, place): (_, Region)| if rank == team.rank() { Part::Here(place.into()) } else { Part::Into(place) };
    let mut parts = Vec::from_iter(places.enumerate().map(part));
    spread(team, &mut parts).await
}

/// After each round a rank has twice as many of the parts of the ranks behind it.
pub struct SmallAllgather {
    ring: Ring,
    part_len: usize,
    distance: usize,
    bundle: Vec<u8>,
}

impl SmallAllgather {
    /// `None` unless it suits the buffer.
    #[inline]
    pub fn chosen(roster: &Roster, buffer: &Region) -> Option<Self> {
        let ring = roster.ring();
        let part_len = buffer.len() / ring.size;
        // The one round of two ranks has the very messages of `spread`, so each may choose by its own buffer.
        let is_swap = || ring.size == 2 && roster.in_memory && buffer.is_contiguous();
        let suits = part_len <= roster.cut_overs.small_part && !roster.has_followers()
            || part_len <= roster.cut_overs.longest_swapped() && is_swap();
        #[cfg(test)]
        (suits && part_len > roster.cut_overs.small_part).then(|| cov_mark::hit!(swap_as_round));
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
