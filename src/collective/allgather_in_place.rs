//! Allgather of equal parts, within the caller's buffer.
//!
//! - Small parts: Bruck's algorithm, in log P rounds.
//! - Large parts: straight from each rank to every other while that takes few links, and round a ring beyond that.
//!   Either way each byte moves once, into its place.

use std::{mem, ops::Range};

use super::{
    Call, Ring,
    allgather::{RANKS_LINKED_WHOLE, SMALL_PART},
    call::finish,
};
use crate::{
    Result,
    memory::{Region, Span},
    protocol::{Round, Rounds},
};

/// The buffer holds one part for each rank. It is left empty only if a peer may still touch it.
pub async fn allgather_in_place(call: &Call, buffer: &mut Option<Region>) -> Result<()> {
    let Some(mut region) = buffer.take() else { return Ok(()) };
    let part_len = region.len() / call.size();
    call.expect(region.len() - part_len, 0);
    let whole;
    (whole, region) = region.divide();
    let places: Vec<_> = (0..call.size()).map(|_| region.split_to(part_len)).collect();
    drop(region);
    let outcome = if call.size() <= RANKS_LINKED_WHOLE { direct(call, places).await } else { ring(call, places).await };
    *buffer = whole.reclaim();
    outcome
}

async fn direct(call: &Call, mut places: Vec<Region>) -> Result<()> {
    let own = Span::from(mem::take(&mut places[call.rank()]));
    let mut steps = Vec::with_capacity(2 * call.size());
    steps.extend((1..call.size()).map(|distance| call.send(call.ahead(distance), &own)));
    for from in (1..call.size()).map(|distance| call.behind(distance)) {
        steps.push(call.receive_into(from, mem::take(&mut places[from])));
    }
    finish(steps).await
}

async fn ring(call: &Call, mut places: Vec<Region>) -> Result<()> {
    let mut latest = mem::take(&mut places[call.rank()]);
    let mut sends = Vec::with_capacity(call.size());
    for due in (1..call.size()).map(|distance| call.behind(distance)) {
        sends.push(call.send(call.ahead(1), &latest.into()));
        match call.receive_into(call.behind(1), mem::take(&mut places[due])).target().await {
            Ok(part) => latest = part,
            Err(error) => return finish(sends).await.and(Err(error)),
        }
    }
    finish(sends).await
}

/// After each round a rank has twice as many of the parts of the ranks behind it.
pub struct SmallAllgather {
    ring: Ring,
    part_len: usize,
    distance: usize,
    bundle: Vec<u8>,
}

impl SmallAllgather {
    /// `None` unless the parts of a buffer this long are small.
    #[inline]
    pub fn new(ring: Ring, len: usize) -> Option<Self> {
        let part_len = len / ring.size;
        (part_len <= SMALL_PART).then(|| Self { ring, part_len, distance: 1, bundle: Vec::new() })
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
        Some(Round {
            send: Some((self.ring.ahead(self.distance), message)),
            from: Some(self.ring.behind(self.distance)),
        })
    }

    fn absorb(&mut self, buffer: &mut [u8], message: &[u8]) -> bool {
        if message.len() != self.count() * self.part_len {
            return false;
        }
        for part in 0..self.count() {
            buffer[self.place(self.distance + part)].copy_from_slice(&message[part * self.part_len..][..self.part_len]);
        }
        self.distance *= 2;
        true
    }
}
