//! All-to-all of equal parts, into the caller's buffer.
//!
//! - Small parts: Bruck's algorithm, in log P rounds. In round k, the parts whose journey has bit k set move 2^k on.
//! - Small parts across hosts share a [`route`], if some of those have several ranks.
//! - Large parts go straight into their places.

use std::ops::Range;

use super::{
    Call, Pairs, Ring, Roster, across,
    patterns::{Part, exchange},
    route,
};
use crate::{
    Result,
    memory::{Region, Span, View},
    protocol::{Fault, Round, Rounds},
};

/// `parts` is as long as the buffer, and both hold one part for each rank.
pub async fn alltoall_into(call: &Call, parts: Span, buffer: &mut Region) -> Result<()> {
    let team = call.everyone();
    let part_len = parts.len() / team.size();
    let part_for = |rank| parts.slice(rank * part_len..(rank + 1) * part_len);
    if part_len <= team.cut_overs().small_part {
        let parts = Box::pin(route(call, Pairs::All, (0..team.size()).map(|to| (to, part_for(to))).collect())).await?;
        return team.place_parts(&parts, buffer);
    }
    team.expect(parts.len(), 0);
    let fill = |mut region: Region| async move {
        let mut place = |rank| {
            let place = region.split_to(part_len);
            if rank != team.rank() {
                return Part::Into(place);
            }
            call.copy(&part_for(rank), place).leave();
            Part::default()
        };
        let mut places: Vec<_> = (0..team.size()).map(&mut place).collect();
        if call.across().is_none() {
            return exchange(team, |to| Some(part_for(to)), &mut places).await;
        }
        Box::pin(across::exchange(team, (0..team.size()).map(|to| Some(part_for(to))).collect(), &mut places)).await
    };
    call.divided(buffer, false, fill).await
}

/// A part on a journey of `n` places lies, on every rank that it passes, where the part from `n` places behind belongs.
pub struct SmallAlltoall {
    ring: Ring,
    part_len: usize,
    distance: usize,
    bundle: Vec<u8>,
}

impl SmallAlltoall {
    /// Lays `parts` out in `buffer`, which is as long, unless they are too large for this algorithm.
    #[inline]
    pub fn chosen(roster: &Roster, parts: &View, buffer: &mut Region) -> Option<Self> {
        let ring = roster.ring();
        let part_len = parts.len() / ring.size;
        if part_len > roster.cut_overs.small_part || roster.has_followers() {
            return None;
        }
        let parts = parts.packed();
        let this = Self { ring, part_len, distance: 1, bundle: Vec::new() };
        for journey in 0..ring.size {
            buffer[this.place(journey)].copy_from_slice(&parts[ring.ahead(journey) * part_len..][..part_len]);
        }
        Some(this)
    }

    fn place(&self, journey: usize) -> Range<usize> {
        let start = self.ring.behind(journey) * self.part_len;
        start..start + self.part_len
    }

    /// The journeys of the parts that move in this round.
    fn moving(&self) -> impl Iterator<Item = usize> + use<> {
        let distance = self.distance;
        (distance..self.ring.size).filter(move |journey| journey & distance != 0)
    }
}

impl Rounds for SmallAlltoall {
    fn next<'a>(&'a mut self, buffer: &'a mut [u8]) -> Option<Round<'a>> {
        if self.moving().count() == 1 {
            return self.ring.round(self.distance, &buffer[self.place(self.distance)]);
        }
        self.bundle.clear();
        for journey in self.moving() {
            self.bundle.extend_from_slice(&buffer[self.place(journey)]);
        }
        self.ring.round(self.distance, &self.bundle)
    }

    fn absorb(&mut self, buffer: &mut [u8], message: &[u8]) -> Result<(), Fault> {
        Fault::unless_len(message, self.moving().count() * self.part_len)?;
        for (index, journey) in self.moving().enumerate() {
            buffer[self.place(journey)].copy_from_slice(&message[index * self.part_len..][..self.part_len]);
        }
        self.distance *= 2;
        Ok(())
    }
}
