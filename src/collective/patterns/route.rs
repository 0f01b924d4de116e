//! Bruck's algorithm for small parts, and the lengths of large ones, from any ranks to any ranks. In round k, those whose
//! distance has bit k set move 2^k places on.

use super::{Bundle, Part, Unbundler};
use crate::{Rank, Result, collective::Team};

/// Returns the parts for this rank, each with the rank that it is from.
pub async fn by_bruck(team: Team<'_>, outgoing: Vec<(Rank, Part)>) -> Result<Vec<(Rank, Part)>> {
    let (ring, limit) = (team.ring, team.cut_overs().small_part);
    // Each with the length of its whole journey.
    let mut in_transit =
        Vec::from_iter(outgoing.into_iter().map(|(to, part)| ((to + team.size() - team.rank()) % team.size(), part)));
    for distance in ring.doubling() {
        let mut bundle = Bundle::new(limit);
        for (journey, part) in in_transit.extract_if(.., |(journey, _)| *journey & distance != 0) {
            bundle.push_number(journey);
            bundle.push(&part);
        }
        team.send_copy(ring.ahead(distance), &bundle.bytes).leave();
        let from = ring.behind(distance);
        let mut bundle = Unbundler::new(team.receive(from).data().await?, limit);
        while !bundle.is_finished() {
            let journey = bundle.number().filter(|&journey| journey < team.size());
            in_transit.push(journey.zip(bundle.part()).ok_or_else(|| team.garbled(from))?);
        }
    }
    Ok(in_transit.into_iter().map(|(journey, part)| (ring.behind(journey), part)).collect())
}
