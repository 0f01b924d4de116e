//! All-to-all of parts of any lengths.
//!
//! - Few ranks on one host: each part goes straight to its rank.
//! - Otherwise: small parts share a [`route`], and only large ones go straight.

use std::mem;

use super::{
    Call, Pairs,
    patterns::{Part, exchange},
    route,
};
use crate::{Result, memory::Span};

/// `parts` has one for each rank.
pub async fn alltoall(call: &Call, mut parts: Vec<Span>) -> Result<Vec<Span>> {
    let team = call.everyone();
    if team.size() > team.cut_overs().few_ranks || call.across().is_some() {
        return route(call, Pairs::All, parts.into_iter().enumerate().collect()).await;
    }
    let mut incoming: Vec<_> = (0..team.size()).map(|_| Part::Awaited).collect();
    incoming[team.rank()] = Part::Here(mem::take(&mut parts[team.rank()]));
    team.expect(0, team.last());
    exchange(team, |to| Some(mem::take(&mut parts[to])), &mut incoming).await?;
    Ok(incoming.iter().map(Part::data).collect())
}
