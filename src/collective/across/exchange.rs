//! Large parts that go straight from one rank to another, in stripes.

use std::mem;

use futures::future::try_join;

use crate::{
    Rank, Result,
    collective::{
        Team,
        patterns::{Inflow, Outflow, PEERS_AT_ONCE, Part, side_by_side},
    },
    memory::Span,
};

/// Sends each other rank what `outgoing` has for it, and fetches each of `incoming` from the rank at its index. None is
/// empty or of unknown length.
pub async fn exchange(team: Team<'_>, mut outgoing: Vec<Option<Span>>, incoming: &mut [Part]) -> Result<()> {
    let distances = Vec::from_iter(1..team.size());
    let send = async {
        let mut outflow = Outflow::new(team);
        for group in distances.chunks(PEERS_AT_ONCE) {
            let ranks = group.iter().map(|&distance| team.ring.ahead(distance));
            let parts: Vec<(Rank, Span)> = ranks.filter_map(|to| Some((to, outgoing[to].take()?))).collect();
            outflow.send_parts(&parts, distances.len()).await?;
        }
        Ok(())
    };
    let receive = async {
        for group in distances.chunks(PEERS_AT_ONCE) {
            let mut sources = Vec::new();
            for from in group.iter().map(|&distance| team.ring.behind(distance)) {
                if !matches!(incoming[from], Part::Here(_)) {
                    sources.push((from, vec![(from, mem::take(&mut incoming[from]))]));
                }
            }
            let mut inflow = Inflow::of_parts(team, sources, distances.len())?;
            while let Some((from, part)) = inflow.next().await? {
                incoming[from] = Part::Here(part);
            }
        }
        Ok(())
    };
    side_by_side(team.call, try_join(send, receive)).await
}
