//! Gather: small parts merge on their [`route`] to the root, and large ones go straight there.

use super::{Call, Pairs, route};
use crate::{Rank, Result, memory::Span};

/// `None` except at the root.
pub async fn gather(call: &Call, root: Rank, part: Span) -> Result<Option<Vec<Span>>> {
    let team = call.everyone();
    let parts = route(call, Pairs::WithRoot, vec![(root, part)]).await?;
    Ok((team.rank() == root).then_some(parts))
}
