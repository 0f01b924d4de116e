//! Allreduce, within the caller's buffer.
//!
//! - Small: recursive doubling, in at most log P + 1 rounds.
//! - Large, among ranks that are all linked: each [reduces one slice](reduce_slices) for all.
//! - Large, among more: a pipelined scan, whose last rank broadcasts.
//! - Across hosts: each host reduces to its leader, the leaders allreduce, and each broadcasts on its host.
//!
//! Each element is computed once and copied, or computed alike from the same operands. So all ranks get the same bits.

use std::borrow::Borrow;

use super::{
    Call, Reduction, Ring, Roster, Team, Tiers, Widened, broadcast_in_place,
    patterns::{Keepers, Operands, pieces, reduce_slices, whole_elements},
    scan::{Prefix, scan_by_chain},
};
use crate::{
    Rank, Result,
    memory::Region,
    op::{Operator, Out, Widening},
    protocol::{Fault, Round, Rounds},
};

pub async fn allreduce(call: &Call, buffer: &mut Region, operator: &Operator) -> Result<()> {
    let tiers = if operator.is_builtin() { &call.roster.by_host } else { &call.roster.by_run };
    let everyone = call.everyone();
    // A short one overwrites its operand before all ranks have come. A long one waits for them, and then commits.
    let operand = everyone.cut_overs().reduces_whole(buffer.len(), everyone.size()).then(|| buffer.to_vec());
    let outcome = match tiers {
        None => among(everyone, buffer, operator, Keepers::All).await,
        Some(tiers) => Box::pin(across_hosts(call, tiers, buffer, operator, operand.is_some())).await,
    };
    let Some(operand) = operand else { return outcome };
    call.commit_or_restore(outcome, buffer, &operand).await
}

/// The keepers are all ranks, or the last. Others are left with unspecified elements.
async fn among(team: Team<'_>, buffer: &mut Region, operator: &Operator, keepers: Keepers) -> Result<()> {
    if team.size() == 1 {
        return Ok(());
    }
    if team.cut_overs().reduces_whole(buffer.len(), team.size()) {
        return by_doubling(team, buffer, operator).await;
    }
    let for_all = keepers == Keepers::All;
    if team.size() <= team.cut_overs().linked_whole {
        let reduce = |region| reduce_slices(team, Operands::InPlace(region), operator, keepers);
        return team.call.divided(buffer, for_all && team.in_memory, reduce).await;
    }
    let factor = Widening::factor(Widening::of(operator, team.size()));
    team.expect(buffer.len() * (factor * usize::from(team.rank() > 0) + usize::from(team.rank() < team.last())), 0);
    let team = team.counted(false);
    scan_by_chain(team, buffer, operator, Prefix::Inclusive).await?;
    if for_all { Box::pin(broadcast_in_place::among(team, team.last(), buffer)).await } else { Ok(()) }
}

pub(super) async fn by_doubling(team: Team<'_>, buffer: &mut [u8], operator: &Operator) -> Result<()> {
    let Some(widening) = Widening::of(operator, team.size()) else {
        return team.run(SmallAllreduce::new(team.ring, operator), buffer).await;
    };
    team.run(Widened::new(widening, buffer, |_, operator| SmallAllreduce::new(team.ring, operator)), buffer).await
}

async fn across_hosts(
    call: &Call,
    tiers: &Tiers,
    buffer: &mut Region,
    operator: &Operator,
    is_short: bool,
) -> Result<()> {
    let locals = call.locals(tiers);
    if is_short {
        call.everyone().greet().await?;
    } else {
        call.everyone().synchronise().await?;
        call.commit().await?;
    }
    // An empty one has no segment, but must still hear from every rank.
    match Widening::of(operator, call.everyone().size()).filter(|_| !buffer.is_empty()) {
        Some(widening) => widened_to_leaders(call, tiers, buffer, widening).await?,
        None => to_leaders(call, tiers, buffer, operator).await?,
    }
    broadcast_in_place::among(locals, locals.last(), buffer).await
}

/// Leaves the result with the leader of each host.
async fn to_leaders(call: &Call, tiers: &Tiers, buffer: &mut Region, operator: &Operator) -> Result<()> {
    let locals = call.locals(tiers);
    among(locals, buffer, operator, Keepers::One(locals.last())).await?;
    let Some(leaders) = call.team(&tiers.leaders) else { return Ok(()) };
    among(leaders, buffer, operator, Keepers::All).await
}

/// Likewise on a wide copy, a segment at a time so that the copy stays small.
async fn widened_to_leaders(call: &Call, tiers: &Tiers, buffer: &mut Region, widening: Widening) -> Result<()> {
    let operator = widening.wide_operator();
    let longest = whole_elements(call.roster.cut_overs.widened_segment(), operator.element_size());
    for segment in pieces(0..buffer.len(), longest) {
        let mut wide = call.allocate(Widening::FACTOR * segment.len(), 1)?;
        widening.fold(None, &[&buffer.view().slice(segment.clone()).packed()], Out::Wide(&mut wide));
        to_leaders(call, tiers, &mut wide, &operator).await?;
        if call.team(&tiers.leaders).is_none() {
            continue;
        }
        if buffer.is_contiguous() {
            widening.round(&wide, &mut buffer[segment]);
        } else {
            let mut narrow = call.allocate(segment.len(), 1)?;
            widening.round(&wide, &mut narrow);
            buffer.unpack(segment.start, &narrow);
        }
    }
    Ok(())
}

/// Recursive doubling among a power of two of the ranks, the core.
///
/// The first ranks pair up beforehand, and the lower of each pair hands its operand to the higher and sits out. That
/// round is also the greeting between neighbours, so there is one even where all ranks would fit the core, unless they
/// are two.
pub struct SmallAllreduce<O> {
    ring: Ring,
    operator: O,
    core: usize,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Fold,
    /// With the rank at this distance within the core.
    Exchange(usize),
    SitOut,
    Done,
}

impl SmallAllreduce<Operator> {
    /// Hands the operator back unless this algorithm suits the call, and may run under the executor's lock.
    #[inline]
    pub fn chosen(roster: &Roster, len: usize, operator: Operator) -> Result<Self, Operator> {
        if Self::suits(roster, len, &operator) { Ok(Self::new(roster.ring(), operator)) } else { Err(operator) }
    }

    /// To be tried first: the same choice, for an operator that needs a wide copy.
    #[inline]
    pub fn widened(roster: &Roster, buffer: &Region, operator: &Operator) -> Option<Widened<Self>> {
        let widening =
            Widening::of(operator, roster.ring().size).filter(|_| Self::suits(roster, buffer.len(), operator))?;
        Some(Widened::new(widening, buffer, |_, operator| Self::new(roster.ring(), operator)))
    }

    #[inline]
    fn suits(roster: &Roster, len: usize, operator: &Operator) -> bool {
        len <= roster.cut_overs.small_message && roster.by_host.is_none() && operator.is_builtin()
    }
}

impl<O> SmallAllreduce<O> {
    #[inline]
    pub(super) fn new(ring: Ring, operator: O) -> Self {
        let (core, stage) = match ring.size {
            ..=2 => (ring.size, Stage::Exchange(1)),
            size => (size.next_power_of_two() / 2, Stage::Fold),
        };
        Self { ring, operator, core, stage }
    }

    fn pairs(&self) -> usize {
        self.ring.size - self.core
    }

    fn is_paired(&self) -> bool {
        self.ring.rank < 2 * self.pairs()
    }

    fn sits_out(&self) -> bool {
        self.is_paired() && self.ring.rank.is_multiple_of(2)
    }

    fn partner(&self, distance: usize) -> Rank {
        let place = if self.is_paired() { self.ring.rank / 2 } else { self.ring.rank - self.pairs() };
        let theirs = place ^ distance;
        if theirs < self.pairs() { 2 * theirs + 1 } else { theirs + self.pairs() }
    }
}

impl Reduction for SmallAllreduce<Operator> {
    fn has_result(&self) -> bool {
        matches!(self.stage, Stage::Done) || matches!(self.stage, Stage::Exchange(distance) if distance >= self.core)
    }
}

impl<O: Borrow<Operator> + Send> Rounds for SmallAllreduce<O> {
    fn next<'a>(&'a mut self, buffer: &'a mut [u8]) -> Option<Round<'a>> {
        match self.stage {
            Stage::Fold => self.ring.round(1, if self.sits_out() { buffer } else { &[] }),
            Stage::Exchange(distance) if distance < self.core => {
                let partner = self.partner(distance);
                Some(Round { send: Some((partner, buffer)), from: Some(partner) })
            }
            Stage::Exchange(_) => {
                self.stage = Stage::Done;
                self.is_paired().then(|| Round { send: Some((self.ring.rank - 1, buffer)), from: None })
            }
            Stage::SitOut => Some(Round { send: None, from: Some(self.ring.rank + 1) }),
            Stage::Done => None,
        }
    }

    fn absorb(&mut self, buffer: &mut [u8], message: &[u8]) -> Result<(), Fault> {
        let is_greeting = matches!(self.stage, Stage::Fold) && (self.sits_out() || !self.is_paired());
        Fault::unless_len(message, if is_greeting { 0 } else { buffer.len() })?;
        let operator = self.operator.borrow();
        self.stage = match self.stage {
            Stage::Fold if self.sits_out() => Stage::SitOut,
            Stage::Fold if is_greeting => Stage::Exchange(1),
            Stage::Fold => operator.combine_into_right(message, buffer).map(|()| Stage::Exchange(1))?,
            Stage::Exchange(distance) => {
                if self.partner(distance) < self.ring.rank {
                    operator.combine_into_right(message, buffer)?;
                } else {
                    operator.combine(buffer, message)?;
                }
                Stage::Exchange(2 * distance)
            }
            Stage::SitOut | Stage::Done => {
                buffer.copy_from_slice(message);
                Stage::Done
            }
        };
        Ok(())
    }
}
