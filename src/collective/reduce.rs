//! Reductions whose result is new data, kept whole by one rank or in slices by all.
//!
//! - Small: the recursive doubling of allreduce, on a copy.
//! - Large, among ranks that are all linked: each [reduces one slice](reduce_slices).
//! - Large, among more: pieces pass along a [`chain`], whose last rank sends each to its keeper.
//! - Large, across hosts: [each reduces one slice](across::reduce).

use std::ops::Range;

use super::{
    Call, across,
    allreduce::reduce_if_short,
    barrier,
    patterns::{Keepers, Operands, chain, pieces, reduce_slices, slice_of, whole_elements},
};
use crate::{
    Rank, Result,
    memory::{Region, Span},
    op::{Operator, Out, Widening},
};

/// `None` except at the root.
pub async fn reduce(call: &Call, root: Rank, input: Span, operator: &Operator) -> Result<Option<Span>> {
    let shares = [(root, 0..input.len())];
    let result = own_share(call, input, operator, Keepers::One(root), &shares).await?;
    Ok((call.everyone().rank() == root).then_some(result))
}

pub async fn reduce_scatter(call: &Call, input: Span, operator: &Operator) -> Result<Span> {
    let team = call.everyone();
    let share = |rank| (rank, slice_of(rank, team.size(), input.len(), operator.element_size()));
    let shares: Vec<_> = (0..team.size()).map(share).collect();
    own_share(call, input, operator, Keepers::Owners, &shares).await
}

/// A range of the result, and the rank that keeps it.
type Share = (Rank, Range<usize>);

/// Reduces all shares, and returns this rank's.
async fn own_share(call: &Call, input: Span, operator: &Operator, keepers: Keepers, shares: &[Share]) -> Result<Span> {
    let team = call.everyone();
    let own = shares.iter().find(|(keeper, _)| *keeper == team.rank()).map_or(0..0, |(_, range)| range.clone());
    if team.size() == 1 {
        return Ok(input);
    }
    if let Some(result) = reduce_if_short(call, input.view(), operator).await? {
        return Ok(Span::from(result).slice(own));
    }
    let mut output = call.allocate(own.len(), operator.element_align())?;
    let root = if let Keepers::One(root) = keepers { Some(root) } else { None };
    let reduce = |output| async move {
        match call.across_for(operator) {
            Some(hosts) if hosts.are_all_linked() => {
                Box::pin(across::reduce(hosts, root, input, output, operator)).await
            }
            None if team.size() <= team.cut_overs().linked_whole => {
                reduce_slices(team, Operands::Apart { input, output }, operator, keepers).await
            }
            _ => by_chain(call, input, output, operator, shares).await,
        }
    };
    call.divided(&mut output, false, reduce).await?;
    Ok(output.into())
}

async fn by_chain(call: &Call, input: Span, mut output: Region, operator: &Operator, shares: &[Share]) -> Result<()> {
    let team = call.everyone();
    barrier(call).await?;
    let (rank, last) = (team.rank(), team.last());
    let widening = Widening::of(operator, team.size());
    let factor = Widening::factor(widening);
    team.expect(if rank > 0 { factor * input.len() } else { 0 } + if rank < last { output.len() } else { 0 }, 0);
    let piece = whole_elements(call.chain_piece(input.len()) / factor, operator.element_size());
    if rank < last {
        // All at once: a keeper that waited for its results would hold up the chain that makes them.
        pieces(0..output.len(), piece).for_each(|piece| team.receive_into(last, output.split_to(piece.len())).leave());
    }
    let all = shares.iter().flat_map(|(_, range)| pieces(range.clone(), piece)).collect();
    chain(team, all, factor, |piece, before| {
        let ours = input.slice(piece.clone());
        if let Some(widening) = widening.filter(|_| rank < last) {
            let mut partial = call.allocate(factor * piece.len(), 1)?;
            widening.fold(before.as_deref(), &[&ours.packed()], Out::Wide(&mut partial));
            return Ok(Some((rank + 1, partial.into())));
        }
        let Some(before) = before else { return Ok(Some((rank + 1, ours))) };
        let ours = ours.packed();
        let keeper = shares[shares.partition_point(|(_, range)| range.end <= piece.start)].0;
        let to = if rank < last { rank + 1 } else { keeper };
        let mut result = if to == rank {
            output.split_to(piece.len())
        } else {
            call.allocate(piece.len(), operator.element_align())?
        };
        match widening {
            Some(widening) => widening.fold(Some(&before), &[&ours], Out::Narrow(&mut result)),
            None => operator.combine_to(&mut result, &before, &ours)?,
        }
        Ok((to != rank).then(|| (to, result.into())))
    })
    .await
}
