//! Making a window: an allgather of every part's length and place, the mapping of neighbours' parts, and a barrier.
//!
//! No rank has a handle before the barrier ends. By then every rank serves its part, and knows who maps it.

use super::{Call, Team, allgather};
use crate::{
    Rank, Result,
    memory::{Span, WindowSegment},
    op,
    protocol::{Exposure, WindowId},
    wire::{Location, Wire, wire_struct},
};

/// Mapping takes a link between each two ranks of a host. On a host with more, they serve each other instead.
const MOST_NEIGHBOURS: usize = 256;

wire_struct! {
    struct Card {
        pub fresh_id: WindowId,
        pub len: usize,
        /// Where neighbours can map it.
        pub location: Option<Location>,
    }
}

/// One rank's part of a window, as this rank knows it.
pub struct WindowPart {
    pub len: usize,
    /// `None` if its owner must be asked.
    pub segment: Option<WindowSegment>,
}

pub async fn open_window(call: &Call, own: WindowSegment) -> Result<(WindowId, Vec<WindowPart>)> {
    let (team, engine) = (call.everyone(), &call.engine);
    let location =
        own.lendable_address().map(|address| Location { address, arena_offset: engine.arena.offset_of(address) });
    let location = location.filter(|location| location.arena_offset.is_some());
    let card = Card { fresh_id: call.fresh_id()?, len: own.len(), location };
    let cards = allgather(call, Span::copy_of(&card.to_bytes())).await?;
    let cards = cards.iter().enumerate().map(|(rank, card)| Card::from_bytes(card).map_err(|_| team.garbled(rank)));
    let cards = cards.collect::<Result<Vec<_>>>()?;

    let id = cards[0].fresh_id;

    let exposure =
        Exposure { segment: own.clone(), element: call.signature.element, combiner: op::combiner, holders: None };
    engine.intervene(|core| core.protocol.expose(id, exposure));

    let mut parts: Vec<_> = cards.iter().map(|card| WindowPart { len: card.len, segment: None }).collect();
    let agreed = async {
        map_neighbours(team, id, &own, &cards, &mut parts).await?;
        team.synchronise().await
    };
    let outcome = call.settle(agreed.await).await;
    engine.intervene(|core| {
        core.protocol.hold_window(id, call.roster.group.clone());
        if outcome.is_err() {
            // It may have opened on other ranks, which must not wait for this one to let go.
            core.protocol.release_window(id);
        }
    });
    outcome?;
    parts[team.rank()].segment = Some(own);
    Ok((id, parts))
}

async fn map_neighbours(
    team: Team<'_>,
    id: WindowId,
    own: &WindowSegment,
    cards: &[Card],
    parts: &mut [WindowPart],
) -> Result<()> {
    let (engine, members) = (&team.call.engine, &team.call.roster.group.members);
    let is_here = |&rank: &Rank| engine.hosts.of_rank[members[rank]] == engine.hosts.of_rank[engine.rank];
    let mut neighbours: Vec<_> = team.ring.onwards().filter(is_here).collect();
    if !engine.hosts.share_memory || neighbours.len() >= MOST_NEIGHBOURS {
        return Ok(());
    }
    neighbours.retain(|&rank| cards[rank].location.or(cards[team.rank()].location).is_some());

    // A message from each shows that the link is open.
    neighbours.iter().for_each(|&rank| team.send_copy(rank, &[]).leave());
    for &rank in &neighbours {
        team.receive_exactly(rank, 0).await?;
        let Card { len, location, .. } = cards[rank];
        let borrow = |location| engine.lock().protocol.borrow_segment(members[rank], id, location, len, own);
        let lease;
        (parts[rank].segment, lease) = location.and_then(borrow).unzip();
        team.send_copy(rank, &lease.to_bytes()).leave();
    }
    for &rank in &neighbours {
        let lease = Option::<u16>::from_bytes(&team.receive(rank).data().await?).map_err(|_| team.garbled(rank))?;
        if lease.is_some_and(|lease| !engine.lock().protocol.lend_segment(members[rank], id, own, lease)) {
            return Err(engine
                .lock()
                .protocol
                .obstacle_to_window(members[rank])
                .err()
                .unwrap_or_else(|| team.garbled(rank)));
        }
    }
    Ok(())
}
