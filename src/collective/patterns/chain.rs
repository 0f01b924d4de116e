//! Pieces that flow from rank 0 to the last rank, and change on their way.

use std::ops::Range;

use super::pipeline::{Backlog, DEPTH, running_ahead};
use crate::{Rank, Result, collective::Team, memory::Span};

/// Gives `work` each piece's range, and what the rank before has made of it. Sends on what `work` returns.
/// What passes along is `factor` times as long as its piece.
pub async fn chain(
    team: Team<'_>,
    pieces: impl Iterator<Item = Range<usize>>,
    factor: usize,
    mut work: impl FnMut(Range<usize>, Option<Span>) -> Result<Option<(Rank, Span)>>,
) -> Result<()> {
    let before = team.rank().checked_sub(1);
    let mut sends = Backlog::new(DEPTH);
    let receives = pieces.map(|piece| (before.map(|from| team.receive_exactly(from, factor * piece.len())), piece));
    for (receive, piece) in running_ahead(receives, DEPTH) {
        let received = match receive {
            Some(receive) => Some(receive.data().await?),
            None => None,
        };
        if let Some((to, result)) = work(piece, received)? {
            sends.push(team.send(to, &result));
        }
        sends.catch_up().await?;
    }
    Ok(())
}
