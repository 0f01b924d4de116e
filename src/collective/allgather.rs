//! Allgather of parts of any lengths.
//!
//! - Few ranks: each sends its part straight to every other.
//! - More: Bruck's algorithm takes all lengths, and the small parts with them, to every rank in log P rounds. Then the
//!   large parts [spread](super::patterns::spread).
//! - [Across hosts](across::allgather).

use super::{
    Call, Team, across,
    patterns::{Bundle, Part, Unbundler, exchange, spread},
};
use crate::{Result, memory::Span, wire::Wire};

pub async fn allgather(call: &Call, part: Span) -> Result<Vec<Span>> {
    match call.across() {
        None => among(call.everyone(), part).await,
        Some(hosts) => Box::pin(across::allgather(hosts, part)).await,
    }
}

/// The record of every rank.
pub(super) async fn allgather_records<T: Wire>(call: &Call, own: T) -> Result<Vec<T>> {
    let records = allgather(call, Span::copy_of(&own.to_bytes())).await?;
    let decode = |(rank, bytes): (_, &Span)| T::from_bytes(bytes).map_err(|_| call.everyone().garbled(rank));
    records.iter().enumerate().map(decode).collect()
}

async fn among(team: Team<'_>, part: Span) -> Result<Vec<Span>> {
    let mut parts: Vec<_> = (0..team.size()).map(|_| Part::Awaited).collect();
    let is_linked_whole = team.size() <= team.cut_overs().linked_whole;
    let offered = team.staged(&part, if is_linked_whole { team.last() } else { 1 }).await?;
    parts[team.rank()] = Part::Here(offered.clone());
    if team.size() <= team.cut_overs().few_ranks {
        team.expect(0, team.last());
        exchange(team, |_| Some(offered.clone()), &mut parts).await?;
    } else {
        bruck(team, &mut parts).await?;
        team.expect(Part::len_of_others(&parts, team.rank()), 0);
        spread(team, &mut parts).await?;
    }
    Ok(parts.iter().map(Part::data).collect())
}

/// After each round a rank knows twice as many of the ranks behind it.
async fn bruck(team: Team<'_>, parts: &mut [Part]) -> Result<()> {
    let (ring, limit) = (team.ring, team.cut_overs().small_part);
    for distance in ring.doubling() {
        let count = distance.min(team.size() - distance);
        let mut bundle = Bundle::new(limit);
        (0..count).for_each(|place| bundle.push(&parts[ring.behind(place)]));
        team.send_copy(ring.ahead(distance), &bundle.bytes).leave();
        let from = ring.behind(distance);
        let mut bundle = Unbundler::new(team.receive(from).data().await?, limit);
        for place in distance..distance + count {
            parts[ring.behind(place)] = bundle.part().ok_or_else(|| team.garbled(from))?;
        }
    }
    Ok(())
}
