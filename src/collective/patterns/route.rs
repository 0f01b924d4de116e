//! Parts of any lengths from any ranks to any ranks.
//!
//! Bruck's algorithm takes small parts, and the lengths of large ones, to their ranks in log P rounds: in round k,
//! those whose distance has bit k set move 2^k places on. Large parts then go straight.

use std::mem;

use super::{Bundle, Part, Unbundler, exchange};
use crate::{Rank, Result, collective::Team, memory::Span};

/// `outgoing` has a part for some ranks, perhaps this one. Returns the part from each rank, empty if there was none.
pub async fn route(team: Team<'_>, outgoing: Vec<(Rank, Span)>) -> Result<Vec<Span>> {
    let (ring, limit) = (team.ring, team.cut_overs().small_part);
    let mut large = vec![None; team.size()];
    // Each with the length of its whole journey.
    let mut in_transit = Vec::with_capacity(outgoing.len());
    for (to, part) in outgoing {
        large[to] = (part.len() > limit).then(|| part.clone());
        in_transit.push(((to + team.size() - team.rank()) % team.size(), Part::Here(part)));
    }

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

    let mut incoming: Vec<_> = (0..team.size()).map(|_| Part::default()).collect();
    for (journey, part) in in_transit {
        incoming[ring.behind(journey)] = part;
    }
    team.expect(Part::len_of_others(&incoming, team.rank()), 0);
    exchange(team, |to| mem::take(&mut large[to]), &mut incoming).await?;
    Ok(incoming.iter().map(Part::data).collect())
}
