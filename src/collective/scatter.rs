//! Scatter: small parts fan out on their [`route`] from the root, and large ones go straight.

use super::{Call, Pairs, route};
use crate::{Rank, Result, memory::Span};

/// `parts` has one for each rank at the root, and is empty elsewhere.
pub async fn scatter(call: &Call, root: Rank, parts: Vec<Span>) -> Result<Span> {
    Ok(route(call, Pairs::WithRoot, parts.into_iter().enumerate().collect()).await?.swap_remove(root))
}
