//! The operands of one host, combined piece by piece on their way along its ranks to its leader.

use super::Across;
use crate::{
    Result,
    collective::patterns::{Inflow, Outflow, Part},
    memory::{Region, Span},
    op::{Operator, Out, Widening},
};

/// How partial results are made and combined.
#[derive(Clone, Copy)]
pub struct Combiner<'a> {
    across: Across<'a>,
    operator: &'a Operator,
    widening: Option<Widening>,
}

impl<'a> Combiner<'a> {
    pub fn new(across: Across<'a>, operator: &'a Operator) -> Self {
        Self { across, operator, widening: Widening::of(operator, across.team.size()) }
    }

    /// Where every host has one rank, its operand stands for its partial result, and so need not be wide.
    fn wide(self) -> Option<Widening> {
        self.widening.filter(|_| self.across.has_followers())
    }

    /// The bytes of a partial result for `len` of an operand.
    pub fn partial_len(self, len: usize) -> usize {
        Widening::factor(self.wide()) * len
    }

    fn allocate(self, len: usize) -> Result<Region> {
        self.across.team.call.allocate(len, self.operator.element_align())
    }

    fn extend(self, before: Option<Span>, ours: Span) -> Result<Span> {
        if before.is_none() && self.wide().is_none() {
            return Ok(ours);
        }
        let (mut partial, ours) = (self.allocate(self.partial_len(ours.len()))?, ours.packed());
        match (self.wide(), before) {
            (None, Some(before)) => self.operator.combine_to(&mut partial, &before, &ours)?,
            (wide, before) => wide.iter().for_each(|it| it.fold(before.as_deref(), &[&ours], Out::Wide(&mut partial))),
        }
        Ok(partial.into())
    }

    /// The result, from the partial results of all hosts in their order.
    pub fn total(self, partials: Vec<Span>, len: usize) -> Result<Region> {
        let partials = Vec::from_iter(partials.into_iter().map(Span::packed));
        let fold = |operator: &Operator, total: &mut Region| {
            operator.combine_to(total, &partials[0], &partials[1])?;
            partials[2..].iter().try_for_each(|partial| operator.combine(total, partial))
        };
        let mut total = self.allocate(len)?;
        match (self.wide(), self.widening) {
            (Some(widening), _) => {
                let mut wide = self.allocate(self.partial_len(len))?;
                fold(&widening.wide_operator(), &mut wide)?;
                widening.round(&wide, &mut total);
            }
            (None, Some(widening)) => {
                widening.fold(None, &Vec::from_iter(partials.iter().map(|it| &**it)), Out::Narrow(&mut total));
            }
            (None, None) => fold(self.operator, &mut total)?,
        }
        Ok(total)
    }
}

/// The partial results of this host's ranks up to this one.
pub struct Partials<'a> {
    combiner: Combiner<'a>,
    operands: std::vec::IntoIter<Span>,
    before: Inflow<'a>,
}

impl<'a> Partials<'a> {
    /// All ranks of a host give their pieces in one order.
    pub fn new(combiner: Combiner<'a>, operands: Vec<Span>) -> Self {
        let Across { team, .. } = combiner.across;
        let announced = || operands.iter().map(|it| (0, Part::Announced(combiner.partial_len(it.len())))).collect();
        let previous = combiner.across.locals().iter().rfind(|&&rank| rank < team.rank());
        let before = Inflow::new(team, previous.map(|&from| (from, announced())));
        Self { combiner, operands: operands.into_iter(), before }
    }

    pub async fn next(&mut self) -> Result<Option<Span>> {
        let Some(ours) = self.operands.next() else { return Ok(None) };
        self.combiner.extend(self.before.next().await?.map(|(_, before)| before), ours).map(Some)
    }

    /// A follower's share of the work.
    pub async fn pass_on(mut self) -> Result<()> {
        let across = self.combiner.across;
        let next = *across.locals().iter().find(|&&rank| rank > across.team.rank()).expect("the leader is last");
        let mut outflow = Outflow::new(across.team);
        while let Some(partial) = self.next().await? {
            outflow.send(next, &partial).await?;
        }
        Ok(())
    }
}
