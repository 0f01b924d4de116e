//! Pieces that flow from rank 0 to the last rank, and change on their way.

use std::ops::Range;

use super::{Inflow, Outflow, Part};
use crate::{Rank, Result, collective::Team, memory::Span};

/// Gives `work` each piece's range, and what the rank before has made of it. Sends on what `work` returns.
/// What passes along is `factor` times as long as its piece.
pub async fn chain(
    team: Team<'_>,
    pieces: Vec<Range<usize>>,
    factor: usize,
    mut work: impl FnMut(Range<usize>, Option<Span>) -> Result<Option<(Rank, Span)>>,
) -> Result<()> {
    let announced = || pieces.iter().map(|piece| (0, Part::Announced(factor * piece.len()))).collect();
    let mut inflow = Inflow::new(team, team.rank().checked_sub(1).map(|before| (before, announced())));
    let mut outflow = Outflow::new(team);
    for piece in pieces {
        if let Some((to, result)) = work(piece, inflow.next().await?.map(|(_, before)| before))? {
            outflow.send(to, &result).await?;
        }
    }
    Ok(())
}
