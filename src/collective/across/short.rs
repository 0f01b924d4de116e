//! Reductions of a short operand, which is sent whole: within each host, among the leaders, and within each host again.

use super::Across;
use crate::{
    Result,
    collective::{Prefix, SmallAllreduce, SmallBroadcast, SmallScan},
    op::{Operator, Widening},
};

pub async fn allreduce_whole(across: Across<'_>, buffer: &mut [u8], operator: &Operator) -> Result<()> {
    reduce_whole(across, buffer, operator, None).await
}

/// The hosts of `across` are runs of ranks.
pub async fn scan_whole(across: Across<'_>, buffer: &mut [u8], operator: &Operator, prefix: Prefix) -> Result<()> {
    reduce_whole(across, buffer, operator, Some(prefix)).await
}

/// Works on a wide copy if the operator needs one.
async fn reduce_whole(
    across: Across<'_>,
    buffer: &mut [u8],
    operator: &Operator,
    prefix: Option<Prefix>,
) -> Result<()> {
    across.greet();
    let mut wide = Widening::of(operator, across.team.size()).map(|it| (it, it.widened(buffer), it.wide_operator()));
    let (operand, operator) = wide.as_mut().map_or((&mut *buffer, operator), |(_, copy, operator)| (copy, operator));
    match prefix {
        None => allreduce(across, operand, operator).await?,
        Some(prefix) => scan(across, operand, operator, prefix).await?,
    }
    wide.into_iter().for_each(|(widening, copy, _)| widening.round(&copy, buffer));
    Ok(())
}

async fn allreduce(across: Across<'_>, buffer: &mut [u8], operator: &Operator) -> Result<()> {
    let locals = across.local_team();
    locals.run(SmallAllreduce::new(locals.ring, operator), buffer).await?;
    if let Some(leaders) = across.leaders() {
        leaders.run(SmallAllreduce::new(leaders.ring, operator), buffer).await?;
    }
    locals.run(SmallBroadcast::new(locals.ring, locals.last()), buffer).await
}

async fn scan(across: Across<'_>, buffer: &mut [u8], operator: &Operator, prefix: Prefix) -> Result<()> {
    let locals = across.local_team();
    let is_empty = prefix == Prefix::Exclusive && locals.rank() == 0;
    // On a leader it becomes the total of its host, and then on all ranks that of the hosts before.
    let mut total = buffer.to_vec();
    locals.run(SmallScan::new(locals.ring, buffer, operator, prefix), buffer).await?;
    if let Some(leaders) = across.leaders() {
        match prefix {
            Prefix::Inclusive => total.copy_from_slice(buffer),
            Prefix::Exclusive if is_empty => {}
            Prefix::Exclusive => operator.combine_into_right(buffer, &mut total)?,
        }
        leaders.run(SmallScan::new(leaders.ring, &total, operator, Prefix::Exclusive), &mut total).await?;
    }
    locals.run(SmallBroadcast::new(locals.ring, locals.last()), &mut total).await?;
    match across.hosts.rank {
        0 => {}
        _ if is_empty => buffer.copy_from_slice(&total),
        _ => operator.combine_into_right(&total, buffer)?,
    }
    Ok(())
}
