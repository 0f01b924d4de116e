//! Prefix reductions, within the caller's buffer.
//!
//! - Small: after round k, each rank has reduced the 2^k ranks up to itself.
//! - Large: pieces pass along a [`chain`], so that each rank receives and sends the message once.
//! - Small, [across hosts](across::scan_whole).

use std::borrow::Borrow;

use super::{
    Call, Reduction, Ring, Roster, Team, Widened, across, barrier,
    patterns::{chain, pieces, whole_elements},
};
use crate::{
    Result,
    memory::{Region, Span},
    op::{Operator, Out, Widening},
    protocol::{Fault, Round, Rounds},
};

/// Whether a rank's result includes its own operand. If not, rank 0 has none, and its buffer stays as it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prefix {
    Inclusive,
    Exclusive,
}

pub async fn scan(call: &Call, buffer: &mut Region, operator: &Operator, prefix: Prefix) -> Result<()> {
    let (team, runs) = (call.everyone(), call.across_runs());
    if team.size() == 1 {
        return Ok(());
    }
    if !team.cut_overs().reduces_whole(buffer.len(), runs.map_or(team.size(), |runs| runs.hosts.size)) {
        return scan_by_chain(team, buffer, operator, prefix).await;
    }
    let mut copy = Region::packed(&buffer.view(), operator.element_align());
    match (runs, Widening::of(operator, team.size())) {
        (Some(runs), _) => Box::pin(across::scan_whole(runs, &mut copy, operator, prefix)).await?,
        (None, Some(widening)) => {
            team.run(SmallScan::on_wide_copy(team.ring, &copy, widening, prefix), &mut copy).await?
        }
        (None, None) => team.run(SmallScan::new(team.ring, &copy, operator, prefix), &mut copy).await?,
    }
    call.commit_to(buffer, &copy).await
}

pub async fn scan_by_chain(team: Team<'_>, buffer: &mut Region, operator: &Operator, prefix: Prefix) -> Result<()> {
    barrier(team.call).await?;
    team.call.commit().await?;
    let len = buffer.len();
    let widening = Widening::of(operator, team.size());
    if team.rank() > 0 {
        team.expect(Widening::factor(widening) * len, 0);
    }
    let piece = whole_elements(team.call.chain_piece(len) / Widening::factor(widening), operator.element_size());
    let next = (team.rank() < team.last()).then(|| team.rank() + 1);
    let work = |mut rest: Region| {
        chain(team, pieces(0..len, piece).collect(), Widening::factor(widening), move |piece, before| {
            let mut ours = rest.split_to(piece.len());
            let home = ours.pack(operator.element_align());
            let mut inclusive = None;
            match (before, prefix) {
                (before, _) if let Some(widening) = widening => {
                    inclusive = next.map(|_| team.call.allocate(Widening::FACTOR * ours.len(), 1)).transpose()?;
                    widened_step(widening, prefix, before, &mut ours, inclusive.as_mut());
                }
                (None, _) => {}
                (Some(before), Prefix::Inclusive) => operator.combine_into_right(&before, &mut ours)?,
                (Some(before), Prefix::Exclusive) if next.is_none() => ours.copy_from_slice(&before),
                (Some(before), Prefix::Exclusive) => {
                    let inclusive = inclusive.insert(team.call.allocate(ours.len(), operator.element_align())?);
                    operator.combine_to(inclusive, &before, &ours)?;
                    ours.copy_from_slice(&before);
                }
            }
            home.into_iter().for_each(|mut home| home.unpack(0, &ours));
            Ok(next.map(|next| (next, inclusive.unwrap_or(ours).into())))
        })
    };
    team.call.divided(buffer, false, work).await
}

/// Makes the wide prefix to pass on, if there is a next rank, and this rank's result.
fn widened_step(
    widening: Widening,
    prefix: Prefix,
    before: Option<Span>,
    ours: &mut [u8],
    inclusive: Option<&mut Region>,
) {
    if let Some(inclusive) = inclusive {
        widening.fold(before.as_deref(), &[ours], Out::Wide(inclusive));
    }
    if let Some(before) = before {
        widening.fold(
            Some(&before),
            &[],
            if prefix == Prefix::Inclusive { Out::InPlace(ours) } else { Out::Narrow(ours) },
        );
    }
}

/// The rounds of a barrier. Those messages that do not wrap round the ring carry a prefix.
pub struct SmallScan<O> {
    ring: Ring,
    operator: O,
    distance: usize,
    /// What an exclusive scan passes on. An inclusive one has that in its buffer.
    inclusive: Option<Vec<u8>>,
}

impl SmallScan<Operator> {
    /// Hands the operator back unless this algorithm suits the call, and may run under the executor's lock.
    pub fn chosen(roster: &Roster, buffer: &Region, operator: Operator, prefix: Prefix) -> Result<Self, Operator> {
        let suits = buffer.len() <= roster.cut_overs.small_message && operator.is_builtin() && !roster.has_followers();
        if suits { Ok(Self::new(roster.ring(), buffer, operator, prefix)) } else { Err(operator) }
    }

    /// To be tried first: the same choice, for an operator that needs a wide copy.
    #[inline]
    pub fn widened(roster: &Roster, buffer: &Region, operator: &Operator, prefix: Prefix) -> Option<Widened<Self>> {
        let widening = Widening::of(operator, roster.ring().size)?;
        (buffer.len() <= roster.cut_overs.small_message && !roster.has_followers())
            .then(|| Self::on_wide_copy(roster.ring(), buffer, widening, prefix))
    }

    fn on_wide_copy(ring: Ring, buffer: &[u8], widening: Widening, prefix: Prefix) -> Widened<Self> {
        Widened::new(widening, buffer, |wide, operator| Self::new(ring, wide, operator, prefix))
    }
}

impl Reduction for SmallScan<Operator> {
    fn has_result(&self) -> bool {
        self.distance >= self.ring.size
    }
}

impl<O> SmallScan<O> {
    pub(super) fn new(ring: Ring, buffer: &[u8], operator: O, prefix: Prefix) -> Self {
        Self { ring, operator, distance: 1, inclusive: (prefix == Prefix::Exclusive).then(|| buffer.to_vec()) }
    }
}

impl<O: Borrow<Operator> + Send> Rounds for SmallScan<O> {
    fn next<'a>(&'a mut self, buffer: &'a mut [u8]) -> Option<Round<'a>> {
        let wraps = self.ring.rank + self.distance >= self.ring.size;
        self.ring.round(self.distance, if wraps { &[] } else { self.inclusive.as_deref().unwrap_or(buffer) })
    }

    fn absorb(&mut self, buffer: &mut [u8], message: &[u8]) -> Result<(), Fault> {
        let (distance, operator) = (self.distance, self.operator.borrow());
        self.distance *= 2;
        if self.ring.rank < distance {
            return Fault::unless_len(message, 0);
        }
        Fault::unless_len(message, buffer.len())?;
        if let Some(inclusive) = &mut self.inclusive {
            operator.combine_into_right(message, inclusive)?;
            if distance == 1 {
                buffer.copy_from_slice(message);
                return Ok(());
            }
        }
        Ok(operator.combine_into_right(message, buffer)?)
    }
}
