//! A large reduction among ranks that are all linked: each owns one slice, and reduces it for all.
//!
//! The work goes a stripe at a time, which is one piece of every slice. A rank sends each owner its piece, combines
//! the pieces that it is sent, in rank order and while they are in its cache, and sends the result to those who keep it.
//! A piece that lies in an arena is read where it is.

use std::{cmp::Ordering, mem, ops::Range};

use super::pipeline::{Backlog, running_ahead, whole_elements};
use crate::{
    Rank, Result,
    collective::{Step, Team},
    memory::{Region, Span},
    op::Operator,
};

/// Who gets the result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keepers {
    All,
    One(Rank),
    /// Each rank its own slice.
    Owners,
}

impl Keepers {
    fn include(self, rank: Rank, owner: Rank) -> bool {
        match self {
            Self::All => true,
            Self::One(keeper) => rank == keeper,
            Self::Owners => rank == owner,
        }
    }
}

pub enum Operands {
    /// The result replaces the operand. It may be lendable only if all ranks keep the result.
    InPlace(Region),
    /// The output holds the slices that this rank keeps.
    Apart { input: Span, output: Region },
}

/// The bytes of `owner`'s slice of `len` bytes. The first slices have one element more than the rest.
pub fn slice_of(owner: Rank, ranks: usize, len: usize, element: usize) -> Range<usize> {
    let (each, longer) = (len / element / ranks, len / element % ranks);
    let start = |owner: Rank| (owner * each + owner.min(longer)) * element;
    start(owner)..start(owner + 1)
}

impl Operands {
    fn len(&self) -> usize {
        match self {
            Self::InPlace(region) => region.len(),
            Self::Apart { input, .. } => input.len(),
        }
    }

    /// Takes up to `len` bytes off the front.
    fn split_to(&mut self, len: usize, is_kept: bool) -> Self {
        let len = len.min(self.len());
        match self {
            Self::InPlace(region) => Self::InPlace(region.split_to(len)),
            Self::Apart { input, output } => {
                let front = input.slice(0..len);
                *input = input.slice(len..input.len());
                Self::Apart { input: front, output: output.split_to(if is_kept { len } else { 0 }) }
            }
        }
    }
}

/// A stripe whose pieces are on their way to their owners.
struct Stripe<'a> {
    own: Operands,
    /// The other ranks' pieces of this rank's slice, by rank.
    arrivals: Vec<Option<Step<'a>>>,
    departures: Vec<Departure<'a>>,
}

struct Departure<'a> {
    owner: Rank,
    send: Step<'a>,
    /// Where the result goes, if it is kept here.
    place: Place,
}

enum Place {
    Free(Region),
    /// It is the piece that was sent.
    Sent(Span),
}

#[derive(Clone, Copy)]
struct Reduction<'a> {
    team: Team<'a>,
    operator: &'a Operator,
    keepers: Keepers,
}

pub async fn reduce_slices(
    team: Team<'_>,
    mut operands: Operands,
    operator: &Operator,
    keepers: Keepers,
) -> Result<()> {
    let reduction = Reduction { team, operator, keepers };
    let (rank, size, len, element) = (team.rank(), team.size(), operands.len(), operator.element_size());
    if size > 2 {
        // Memory that is lent in a call that then turns out mismatched might not be back in time for its error.
        team.synchronise().await?;
    }
    let slice = |owner| operands.split_to(slice_of(owner, size, len, element).len(), keepers.include(rank, owner));
    let mut slices: Vec<_> = (0..size).map(slice).collect();
    let results = team.ring.onwards().filter(|&owner| keepers.include(rank, owner)).map(|owner| slices[owner].len());
    team.expect(slices[rank].len().saturating_mul(size - 1).saturating_add(results.sum()), 0);

    let piece = whole_elements(team.cut_overs().piece, element);
    let stripes = (0..slices[0].len().div_ceil(piece)).map(|_| reduction.begin(&mut slices, piece));
    // Each stripe adds up to three steps for each other rank.
    let mut backlog = Backlog::new(3 * (size - 1));
    for stripe in running_ahead(stripes, 1) {
        reduction.finish(stripe, &mut backlog).await?;
        backlog.catch_up().await?;
    }
    Ok(())
}

impl<'a> Reduction<'a> {
    fn begin(self, slices: &mut [Operands], piece: usize) -> Stripe<'a> {
        let Self { team, keepers, .. } = self;
        let mut next = |owner: Rank| slices[owner].split_to(piece, keepers.include(team.rank(), owner));
        let own = next(team.rank());
        let depart = |owner| {
            let (send, place) = match next(owner) {
                Operands::Apart { input, output } => (team.send(owner, &input), Place::Free(output)),
                Operands::InPlace(region) => {
                    let input = Span::from(region);
                    (team.send(owner, &input), Place::Sent(input))
                }
            };
            Departure { owner, send, place }
        };
        let departures = team.ring.onwards().map(depart).collect();
        let arrive = |from| (from != team.rank()).then(|| team.receive_exactly(from, own.len()));
        Stripe { arrivals: (0..team.size()).map(arrive).collect(), own, departures }
    }

    async fn finish(self, Stripe { own, arrivals, departures }: Stripe<'a>, backlog: &mut Backlog<'a>) -> Result<()> {
        let Self { team, keepers, .. } = self;
        let result = Span::from(self.combine(own, arrivals).await?);
        for to in team.ring.onwards().filter(|&to| keepers.include(to, team.rank())) {
            backlog.push(team.send(to, &result));
        }
        for Departure { owner, send, place } in departures {
            let place = match place {
                _ if !keepers.include(team.rank(), owner) => {
                    backlog.push(send);
                    continue;
                }
                Place::Free(place) => {
                    backlog.push(send);
                    place
                }
                Place::Sent(piece) => {
                    send.await?;
                    self.take_back(piece, owner).await?
                }
            };
            backlog.push(team.receive_into(owner, place));
        }
        Ok(())
    }

    /// Works outwards from this rank's own operand, which keeps the operands in rank order.
    async fn combine(self, own: Operands, mut arrivals: Vec<Option<Step<'a>>>) -> Result<Region> {
        let Self { team, operator, .. } = self;
        let (mut input, mut result) = match own {
            Operands::InPlace(region) => (None, region),
            Operands::Apart { input, output } if output.len() == input.len() => (Some(input), output),
            Operands::Apart { input, .. } => {
                let scratch = team.call.allocate(input.len(), operator.element_align())?;
                (Some(input), scratch)
            }
        };
        for from in (0..team.rank()).rev().chain(team.rank()..team.size()) {
            let Some(arrival) = mem::take(&mut arrivals[from]) else { continue };
            let theirs = arrival.data().await?;
            match (from.cmp(&team.rank()), input.take()) {
                (Ordering::Less, None) => operator.combine_into_right(&theirs, &mut result),
                (Ordering::Less, Some(ours)) => operator.combine_to(&mut result, &theirs, &ours),
                (_, None) => operator.combine(&mut result, &theirs),
                (_, Some(ours)) => operator.combine_to(&mut result, &ours, &theirs),
            }?;
        }
        Ok(result)
    }

    /// An owner that has borrowed a piece lets go of it before it offers the result.
    async fn take_back(self, piece: Span, owner: Rank) -> Result<Region> {
        let piece = match piece.thaw() {
            Ok(region) => return Ok(region),
            Err(lent) => lent,
        };
        self.team.probe(owner).await?;
        piece.thaw().map_err(|_| self.team.call.still_lent())
    }
}
