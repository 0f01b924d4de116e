//! Small collectives through one rank, for a host with more ranks than cores.
//!
//! There a step costs a turn on a core, which is ten times its message. In log P rounds each rank needs a turn for most
//! of them. Here it needs one: it leaves its share with the coordinator, and finds the result when it next runs.

use std::ops::Range;

use super::{Ring, Roster};
use crate::{
    Rank, Result,
    memory::Region,
    op::{Operator, Widening},
    protocol::{Fault, Round, Rounds},
};

const COORDINATOR: Rank = 0;

/// What each rank gives the coordinator. All get the coordinator's whole buffer back.
pub enum Share {
    /// Its own one of equal parts. For a barrier they are empty.
    Part,
    /// The whole buffer if it is this rank, and otherwise nothing.
    OnlyFrom(Rank),
    /// The whole buffer, to be combined in rank order. The operator is built in.
    Operand(Operator),
}

pub struct Star {
    ring: Ring,
    share: Share,
    stage: Stage,
    /// Those that the coordinator has so far, after its own.
    operands: Vec<Region>,
}

#[derive(Clone, Copy)]
enum Stage {
    Greet,
    /// Gives its share, and takes the greeting.
    Give,
    Await,
    /// These two are the coordinator's, with the rank whose turn it is.
    Collect(Rank),
    Release(Rank),
    Done,
}

impl Star {
    /// Whether it is the algorithm for a buffer of `len` bytes.
    #[inline]
    pub fn suits(roster: &Roster, len: usize) -> bool {
        roster.is_oversubscribed && len <= roster.cut_overs.small_part
    }

    pub fn new(ring: Ring, share: Share) -> Self {
        Self { ring, share, stage: Stage::Greet, operands: Vec::new() }
    }

    fn place(&self, rank: Rank, len: usize) -> Range<usize> {
        match self.share {
            Share::Part => len / self.ring.size * rank..len / self.ring.size * (rank + 1),
            Share::OnlyFrom(root) if root != rank => 0..0,
            Share::OnlyFrom(_) | Share::Operand(_) => 0..len,
        }
    }
}

/// In the order of [`SmallAllreduce`](super::SmallAllreduce), so that a sum of floats does not depend on the CPUs.
fn combine_as_doubling_does(operator: &Operator, first: &mut [u8], others: &mut [Region]) -> Result<()> {
    let mut operands = Vec::from_iter([first].into_iter().chain(others.iter_mut().map(|operand| &mut **operand)));
    while operands.len() > 1 {
        for left in 0..operands.len() - operands.len().next_power_of_two() / 2 {
            let right = operands.remove(left + 1);
            operator.combine(operands[left], right)?;
        }
    }
    Ok(())
}

impl Rounds for Star {
    fn next<'a>(&'a mut self, buffer: &'a mut [u8]) -> Option<Round<'a>> {
        let Ring { rank, size } = self.ring;
        let (send, from) = match self.stage {
            Stage::Greet => {
                self.stage = Stage::Give;
                (Some((self.ring.ahead(1), &[][..])), None)
            }
            Stage::Give => (
                (rank != COORDINATOR).then(|| (COORDINATOR, &buffer[self.place(rank, buffer.len())])),
                Some(self.ring.behind(1)),
            ),
            Stage::Await => (None, Some(COORDINATOR)),
            Stage::Collect(from) => (None, Some(from)),
            Stage::Release(to) => {
                self.stage = if to + 1 < size { Stage::Release(to + 1) } else { Stage::Done };
                (Some((to, &*buffer)), None)
            }
            Stage::Done => return None,
        };
        Some(Round { send, from })
    }

    fn absorb(&mut self, buffer: &mut [u8], message: &[u8]) -> Result<(), Fault> {
        let (place, next) = match self.stage {
            Stage::Give => (0..0, if self.ring.rank == COORDINATOR { Stage::Collect(1) } else { Stage::Await }),
            Stage::Collect(from) => {
                let is_last = from + 1 == self.ring.size;
                (self.place(from, buffer.len()), if is_last { Stage::Release(1) } else { Stage::Collect(from + 1) })
            }
            _ => (0..buffer.len(), Stage::Done),
        };
        Fault::unless_len(message, place.len())?;
        match (std::mem::replace(&mut self.stage, next), &self.share) {
            (Stage::Collect(from), Share::Operand(operator)) => {
                let widening = Widening::of(operator, self.ring.size);
                self.operands.push(match widening {
                    Some(widening) => Region::from_vec(widening.widened(message)),
                    None => Region::copy_of(message, operator.element_align()),
                });
                match widening {
                    _ if from + 1 < self.ring.size => {}
                    None => combine_as_doubling_does(operator, buffer, &mut self.operands)?,
                    Some(widening) => {
                        let mut total = widening.widened(buffer);
                        combine_as_doubling_does(&widening.wide_operator(), &mut total, &mut self.operands)?;
                        widening.round(&total, buffer);
                    }
                }
            }
            _ => buffer[place].copy_from_slice(message),
        }
        Ok(())
    }
}
