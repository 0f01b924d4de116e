//! Allgather of parts of any lengths.
//!
//! - Few ranks: each sends its part straight to every other.
//! - More: Bruck's algorithm takes all lengths, and the small parts with them, to every rank in log P rounds. Then the
//!   large parts [spread](super::patterns::spread).
//! - Across hosts: each host gathers its own parts, and its leader exchanges them with the other leaders.

use super::{
    Call, Team, Tiers, broadcast,
    patterns::{Bundle, Part, Unbundler, exchange, spread, spread_across_hosts},
};
use crate::{Result, memory::Span, wire::Wire};

pub async fn allgather(call: &Call, part: Span) -> Result<Vec<Span>> {
    match &call.roster.by_host {
        None => among(call.everyone(), part).await,
        Some(tiers) => Box::pin(across_hosts(call, tiers, part)).await,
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

async fn across_hosts(call: &Call, tiers: &Tiers, part: Span) -> Result<Vec<Span>> {
    let (everyone, locals) = (call.everyone(), call.locals(tiers));
    let limit = everyone.cut_overs().small_part;
    everyone.greet().await?;
    let local_parts: Vec<_> = among(locals, part).await?.into_iter().map(Part::Here).collect();

    // The leaders tell each other, and then their followers, of all lengths and of the small parts.
    let mut of_all_hosts = Bundle::new(limit);
    if let Some(leaders) = call.team(&tiers.leaders) {
        let mut of_this_host = Bundle::new(limit);
        local_parts.iter().for_each(|part| of_this_host.push(part));
        for (host, bundle) in among(leaders, Span::copy_of(&of_this_host.bytes)).await?.into_iter().enumerate() {
            let mut bundle = Unbundler::new(bundle, limit);
            for _ in &tiers.sets[host] {
                of_all_hosts.push(&bundle.part().ok_or_else(|| leaders.garbled(host))?);
            }
        }
    }
    let bundle = broadcast::among(locals, locals.last(), Span::copy_of(&of_all_hosts.bytes)).await?;
    let mut bundle = Unbundler::new(bundle, limit);
    let mut parts: Vec<_> = (0..everyone.size()).map(|_| Part::Awaited).collect();
    for &rank in tiers.sets.iter().flatten() {
        parts[rank] = bundle.part().ok_or_else(|| locals.garbled(locals.last()))?;
    }
    for (&rank, part) in tiers.sets[tiers.own_set].iter().zip(local_parts) {
        parts[rank] = part;
    }

    everyone.expect(Part::len_of_others(&parts, everyone.rank()), 0);
    spread_across_hosts(call, tiers, &mut parts).await?;
    Ok(parts.iter().map(Part::data).collect())
}
