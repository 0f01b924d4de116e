//! Parts that go straight from one rank to another.

use super::{Part, pipeline::running_ahead};
use crate::{Rank, Result, collective::Team, memory::Span};

/// A rank takes in this many parts at a time, so that hundreds of senders do not flood its one network port.
pub const PEERS_AT_ONCE: usize = 16;

/// Sends each other rank what `outgoing` has for it, and fetches each of `incoming` from the rank at its index.
pub async fn exchange(
    team: Team<'_>,
    mut outgoing: impl FnMut(Rank) -> Option<Span>,
    incoming: &mut [Part],
) -> Result<()> {
    for to in team.ring.onwards() {
        if let Some(part) = outgoing(to) {
            team.send(to, &part).leave();
        }
    }
    let mut fetched = Vec::new();
    let fetches = team.ring.backwards().filter_map(|from| Some((from, incoming[from].fetch(team, from)?)));
    for (from, fetch) in running_ahead(fetches, PEERS_AT_ONCE) {
        fetched.push((from, fetch.data().await?));
    }
    for (from, data) in fetched {
        incoming[from] = Part::Here(data);
    }
    Ok(())
}
