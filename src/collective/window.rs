//! Making a window: an allgather of every part's length and place, the mapping of neighbours' parts, and a barrier.
//!
//! No rank has a handle before the barrier ends. By then every rank serves its part, and knows who maps it.

use super::{Call, Team, allgather::allgather_records};
use crate::{
    Rank, Result,
    memory::{Access, WindowSegment},
    op,
    protocol::{Exposure, WindowId},
    wire::{Location, Wire, wire_struct},
};

/// Mapping takes a link between each two ranks of a host. On a host with more, they serve each other instead.
const MOST_NEIGHBOURS: usize = 256;
/// Sets the id in a lease word apart from every transfer's.
const LEASE_OF_WINDOW: u64 = 1 << 63;

wire_struct! {
    struct Placement {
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
    let placement = Placement { fresh_id: call.fresh_id()?, len: own.len(), location };
    let placements = allgather_records(call, placement).await?;
    let id = placements[0].fresh_id;

    let exposure = Exposure { segment: own.clone(), element: call.signature.element, combiner: op::combiner };
    engine.intervene(|protocol| {
        protocol.rma.expose(id, exposure);
        protocol.agreements.hold(id, None);
    });

    let agreed = async {
        let parts = map_parts(team, &own, &placements).await?;
        team.synchronise().await.map(|()| parts)
    };
    let outcome = call.settle(agreed.await).await;
    engine.intervene(|protocol| {
        protocol.agreements.hold(id, Some(call.roster.group.clone()));
        if outcome.is_err() {
            // It may have opened on other ranks, which must not wait for this one to let go.
            protocol.agreements.release(&mut protocol.ops, id);
        }
    });
    let mut parts = outcome?;
    parts[team.rank()].segment = Some(own);
    Ok((id, parts))
}

/// The part of each rank, with those of neighbours mapped.
async fn map_parts(team: Team<'_>, own: &WindowSegment, placements: &[Placement]) -> Result<Vec<WindowPart>> {
    let lease_id = LEASE_OF_WINDOW | placements[0].fresh_id;
    let mut parts = Vec::from_iter(placements.iter().map(|placement| WindowPart { len: placement.len, segment: None }));
    let (engine, members) = (&team.call.engine, &team.call.roster.group.members);
    let is_here = |&rank: &Rank| engine.hosts.of_rank[members[rank]] == engine.hosts.of_rank[engine.rank];
    let mut neighbours: Vec<_> = team.ring.onwards().filter(is_here).collect();
    if !engine.hosts.share_memory || neighbours.len() >= MOST_NEIGHBOURS {
        return Ok(parts);
    }
    neighbours.retain(|&rank| placements[rank].location.or(placements[team.rank()].location).is_some());

    let memory_of = |rank: Rank| engine.lock().protocol.channels.memory(members[rank]).cloned();

    // A message from each shows that the link is open.
    neighbours.iter().for_each(|&rank| team.send_copy(rank, &[]).leave());
    for &rank in &neighbours {
        team.receive_exactly(rank, 0).await?;
        let Placement { len, location, .. } = placements[rank];
        let borrow = |location| {
            let access = if own.is_writable() { Access::Write } else { Access::Read };
            let memory = memory_of(rank)?;
            let (gate, (bytes, lease)) = (memory.gate(rank)?, memory.borrow(location, len, lease_id, access)?);
            Some((own.sibling(bytes, gate)?, lease))
        };
        let lease;
        (parts[rank].segment, lease) = location.and_then(borrow).unzip();
        team.send_copy(rank, &lease.to_bytes()).leave();
    }
    for &rank in &neighbours {
        let lease = Option::<u16>::from_bytes(&team.receive(rank).data().await?).map_err(|_| team.garbled(rank))?;
        let Some(lease) = lease else { continue };
        // It keeps this rank's part from reuse until that neighbour has let go.
        match own.lendable_address().and_then(|_| memory_of(rank)?.lease(lease, lease_id)) {
            Some(lease) => own.lend(lease),
            None => return engine.lock().protocol.membership.check_present(members[rank]).and(Err(team.garbled(rank))),
        }
    }
    Ok(parts)
}
