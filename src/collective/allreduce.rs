//! Allreduce, within the caller's buffer.
//!
//! - Small: recursive doubling, in at most log P + 1 rounds.
//! - Large, among ranks that are all linked: each [reduces one slice](reduce_slices) for all.
//! - Large, among more: a pipelined scan, whose last rank broadcasts.
//! - Across hosts: [whole](across::allreduce_whole), or [a slice for each host](across::allreduce).
//!
//! Each element is computed once and copied, or computed alike from the same operands. So all ranks get the same bits.

use std::borrow::Borrow;

use super::{
    Call, Reduction, Ring, Roster, Widened, across, broadcast_in_place,
    patterns::{Keepers, Operands, reduce_slices},
    scan::{Prefix, scan_by_chain},
};
use crate::{
    Rank, Result,
    memory::{Region, View},
    op::{Operator, Widening},
    protocol::{Fault, Round, Rounds},
};

pub async fn allreduce(call: &Call, buffer: &mut Region, operator: &Operator) -> Result<()> {
    let team = call.everyone();
    if team.size() == 1 {
        return Ok(());
    }
    if let Some(result) = reduce_if_short(call, buffer.view(), operator).await? {
        return call.commit_to(buffer, &result).await;
    }
    match call.across_for(operator) {
        Some(hosts) if hosts.are_all_linked() => return Box::pin(across::allreduce(hosts, buffer, operator)).await,
        None if team.size() <= team.cut_overs().linked_whole => {
            let reduce = |region| reduce_slices(team, Operands::InPlace(region), operator, Keepers::All);
            return call.divided(buffer, team.in_memory, reduce).await;
        }
        _ => {}
    }
    let factor = Widening::factor(Widening::of(operator, team.size()));
    team.expect(buffer.len() * (factor * usize::from(team.rank() > 0) + usize::from(team.rank() < team.last())), 0);
    let team = team.counted(false);
    scan_by_chain(team, buffer, operator, Prefix::Inclusive).await?;
    let hosts = call.across().map(|hosts| hosts.counted(false));
    Box::pin(broadcast_in_place::among(team, hosts, team.last(), buffer)).await
}

/// The reduction of all operands, if they are short enough to be sent whole in each round.
pub(super) async fn reduce_if_short(call: &Call, operand: View<'_>, operator: &Operator) -> Result<Option<Region>> {
    let (team, hosts) = (call.everyone(), call.across_for(operator));
    let is_short = match hosts {
        Some(hosts) => team.cut_overs().reduces_whole_across(operand.len(), hosts.hosts.size),
        None => team.cut_overs().reduces_whole(operand.len(), team.size()),
    };
    if !is_short {
        return Ok(None);
    }
    let mut copy = Region::packed(&operand, operator.element_align());
    match (hosts, Widening::of(operator, team.size())) {
        (Some(hosts), _) => Box::pin(across::allreduce_whole(hosts, &mut copy, operator)).await?,
        (None, None) => team.run(SmallAllreduce::new(team.ring, operator), &mut copy).await?,
        (None, Some(widening)) => {
            let rounds = Widened::new(widening, &copy, |_, operator| SmallAllreduce::new(team.ring, operator));
            team.run(rounds, &mut copy).await?;
        }
    }
    Ok(Some(copy))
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
        len <= roster.cut_overs.longest_doubled(roster.ring().size) && !roster.has_followers() && operator.is_builtin()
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
