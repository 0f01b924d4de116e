//! A large reduction among ranks that are all linked: each owns one slice, and reduces it for all.
//!
//! The work goes a stripe at a time, which is one piece of every slice. A rank sends each owner its piece, combines
//! the pieces that it is sent, in rank order and while they are in its cache, and sends the result to those who keep
//! it. A piece that lies in an arena is read where it is.
//!
//! For an allreduce on one host, the owner also writes the result over each piece that it has read. A cache line then
//! has one user at a time, which between distant cores is three times as fast as sharing it. Heap data is copied into
//! the arena for that, and back.

use std::{cmp::Ordering, ops::Range};

use super::pipeline::{Backlog, running_ahead, whole_elements};
use crate::{
    Rank, Result,
    collective::{Step, Team},
    memory::{Region, Span, Surrendered},
    op::{Operator, Out, Widening},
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
    /// The result replaces the operand. It may be lendable only if all ranks keep the result, and share memory.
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

/// Something for some of a team's ranks.
type ByRank<T> = Vec<Option<T>>;

/// A stripe whose pieces are on their way to their owners.
struct Stripe<'a> {
    own: Operands,
    /// The other ranks' pieces of this rank's slice.
    arrivals: ByRank<Step<'a>>,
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
    /// The owner writes over what was sent, if it can. That is the piece itself, or a copy of `original`.
    Overwritten {
        sent: Surrendered,
        original: Option<Region>,
    },
}

#[derive(Clone, Copy)]
struct Reduction<'a> {
    team: Team<'a>,
    operator: &'a Operator,
    keepers: Keepers,
    overwrites: bool,
}

pub async fn reduce_slices(
    team: Team<'_>,
    mut operands: Operands,
    operator: &Operator,
    keepers: Keepers,
) -> Result<()> {
    let overwrites = team.in_memory && keepers == Keepers::All && matches!(operands, Operands::InPlace(_));
    let reduction = Reduction { team, operator, keepers, overwrites };
    let (rank, size, len, element) = (team.rank(), team.size(), operands.len(), operator.element_size());
    if size > 2 {
        // Memory that is lent in a call that then turns out mismatched might not be back in time for its error.
        team.synchronise().await?;
    }
    let slice = |owner| operands.split_to(slice_of(owner, size, len, element).len(), keepers.include(rank, owner));
    let mut slices: Vec<_> = (0..size).map(slice).collect();
    let results = team.ring.onwards().filter(|&owner| keepers.include(rank, owner)).map(|owner| slices[owner].len());
    team.expect(slices[rank].len().saturating_mul(size - 1).saturating_add(results.sum()), 0);

    let piece = whole_elements(team.cut_overs().slice_piece(team.in_memory), element);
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
                Operands::InPlace(region) if self.overwrites => self.surrender(owner, region),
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

    fn surrender(self, owner: Rank, piece: Region) -> (Step<'a>, Place) {
        let stage = (!piece.is_lendable()).then(|| self.team.call.engine.arena.allocate_shared(piece.len())).flatten();
        let (region, original) = match stage {
            Some(mut stage) => {
                stage.copy_from(&piece.view());
                (stage, Some(piece))
            }
            None => (piece, None),
        };
        let (send, sent) = self.team.surrender(owner, region);
        (send, Place::Overwritten { sent, original })
    }

    async fn finish(self, Stripe { own, arrivals, departures }: Stripe<'a>, backlog: &mut Backlog<'a>) -> Result<()> {
        let Self { team, keepers, .. } = self;
        let (result, mut borrowed) = self.combine(own, arrivals).await?;
        // A send of lent memory ends before its reader lets go, and the caller's buffer must be back by the end.
        let result = Span::from(if self.overwrites { result.unlendable() } else { result });
        for to in team.ring.onwards().filter(|&to| keepers.include(to, team.rank())) {
            // The lease ends before an empty message says that the result is there.
            let is_written = borrowed[to].take().map(|mut piece| piece.copy_from(&result.view())).is_some();
            backlog.push(if is_written { team.send_copy(to, &[]) } else { team.send(to, &result) });
        }
        for Departure { owner, send, place } in departures {
            match place {
                _ if !keepers.include(team.rank(), owner) => backlog.push(send),
                Place::Free(place) => {
                    backlog.push(send);
                    backlog.push(team.receive_into(owner, place));
                }
                Place::Sent(piece) => {
                    send.await?;
                    backlog.push(team.receive_into(owner, piece.thaw().map_err(|_| team.call.still_lent())?));
                }
                Place::Overwritten { sent, original } => self.take_back(owner, send, sent, original).await?,
            }
        }
        Ok(())
    }

    /// Works outwards from this rank's own operand, which keeps the operands in rank order.
    /// Also returns the pieces that it may write to.
    async fn combine(self, own: Operands, mut arrivals: ByRank<Step<'a>>) -> Result<(Region, ByRank<Region>)> {
        let Self { team, operator, .. } = self;
        let is_in_place = matches!(own, Operands::InPlace(_));
        let (mut input, mut result) = match own {
            Operands::InPlace(region) => (None, region),
            Operands::Apart { input, output } if output.len() == input.len() => (Some(input.packed()), output),
            Operands::Apart { input, .. } => {
                let scratch = team.call.allocate(input.len(), operator.element_align())?;
                (Some(input.packed()), scratch)
            }
        };
        let home = result.pack(operator.element_align());
        let mut borrowed: Vec<_> = (0..team.size()).map(|_| None).collect();
        // A wide partial result is quickest if it never leaves the registers, so that waits for all operands.
        let (widening, mut waiting) = (Widening::of(operator, team.size()), Vec::new());
        for from in (0..team.rank()).rev().chain(team.rank()..team.size()) {
            let Some(arrival) = arrivals[from].take() else { continue };
            let theirs = arrival.data().await?;
            if is_in_place {
                team.call.commit().await?;
            }
            if widening.is_some() {
                waiting.push((from, theirs));
                continue;
            }
            match (from.cmp(&team.rank()), input.take()) {
                (Ordering::Less, None) => operator.combine_into_right(&theirs, &mut result),
                (Ordering::Less, Some(ours)) => operator.combine_to(&mut result, &theirs, &ours),
                (_, None) => operator.combine(&mut result, &theirs),
                (_, Some(ours)) => operator.combine_to(&mut result, &ours, &theirs),
            }?;
            borrowed[from] = theirs.thaw().ok().filter(Region::is_borrowed);
        }
        if let Some(widening) = widening {
            let operands = Vec::from_iter(input.iter().chain(waiting.iter().map(|(_, theirs)| theirs)).map(|it| &**it));
            widening.fold(
                None,
                &operands,
                if input.is_some() { Out::Narrow(&mut result) } else { Out::InPlace(&mut result) },
            );
            for (from, theirs) in waiting {
                borrowed[from] = theirs.thaw().ok().filter(Region::is_borrowed);
            }
        }
        home.into_iter().for_each(|mut home| home.unpack(0, &result));
        Ok((result, borrowed))
    }

    async fn take_back(self, owner: Rank, send: Step<'a>, sent: Surrendered, original: Option<Region>) -> Result<()> {
        let reply = self.team.receive(owner).data().await?;
        send.await?;
        let mut sent = sent.reclaim().ok_or_else(|| self.team.call.still_lent())?;
        if !reply.is_empty() && reply.len() != sent.len() {
            return Err(self.team.garbled(owner));
        }
        if reply.is_empty() {
            self.team.call.count(sent.len());
        }
        match original {
            Some(mut original) => original.unpack(0, if reply.is_empty() { &sent } else { &reply }),
            None => sent.unpack(0, &reply),
        }
        Ok(())
    }
}
