//! Making a window: an allgather of every part's length, the mapping of neighbours' parts, and a barrier.
//!
//! No rank has a handle before the barrier ends. By then every rank serves its part, and knows who maps it.

use super::{Call, Team, allgather::allgather_records};
use crate::{
    Rank, Result,
    memory::{Access, WindowSegment},
    op,
    protocol::{Exposure, Group, WindowId},
    wire::{Location, TransferId, Wire, wire_struct},
};

/// Mapping takes a link between each two ranks of a host. On a host with more, they serve each other instead.
const MOST_NEIGHBOURS: usize = 256;
/// Sets the id in a lease word apart from every transfer's.
const LEASE_OF_WINDOW: u64 = 1 << 63;

wire_struct! {
    struct Placement {
        pub fresh_id: WindowId,
        pub len: usize,
        pub is_mappable: bool,
    }
}

wire_struct! {
    /// Where a part lies. A placement may pass through other ranks, so this goes straight to each neighbour.
    struct Invitation {
        pub lease_id: TransferId,
        pub len: usize,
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
    let placements = gather_placements(call, &own).await?;
    open_as_placed(call, own, &placements).await
}

fn location_of(call: &Call, own: &WindowSegment) -> Option<Location> {
    let address = own.lendable_address()?;
    Some(Location { address, arena_offset: Some(call.engine.arena.offset_of(address)?) })
}

async fn gather_placements(call: &Call, own: &WindowSegment) -> Result<Vec<Placement>> {
    let is_mappable = location_of(call, own).is_some();
    allgather_records(call, Placement { fresh_id: call.fresh_id()?, len: own.len(), is_mappable }).await
}

async fn open_as_placed(
    call: &Call,
    own: WindowSegment,
    placements: &[Placement],
) -> Result<(WindowId, Vec<WindowPart>)> {
    let (team, engine) = (call.everyone(), &call.engine);
    let id = placements[0].fresh_id;

    let exposure = Exposure { segment: own.clone(), element: call.signature.element, combiner: op::combiner };
    engine.intervene(|protocol| {
        protocol.rma.expose(id, exposure);
        protocol.agreements.hold(&mut protocol.ops, id, None);
    });

    let agreed = async {
        let parts = map_parts(team, &own, placements).await?;
        team.synchronise().await.map(|()| parts)
    };
    let outcome = call.settle(agreed.await).await;
    engine.intervene(|protocol| {
        protocol.agreements.hold(&mut protocol.ops, id, Some(call.roster.group.clone()));
        if outcome.is_err() {
            // It may have opened on other ranks, which must not wait for this one to let go.
            protocol.agreements.release(&mut protocol.ops, id);
        }
    });
    let mut parts = outcome?;
    parts[team.rank()] = WindowPart { len: own.len(), segment: Some(own) };
    Ok((id, parts))
}

/// The part of each rank, with those of neighbours mapped.
async fn map_parts(team: Team<'_>, own: &WindowSegment, placements: &[Placement]) -> Result<Vec<WindowPart>> {
    let lease_id = LEASE_OF_WINDOW | placements[0].fresh_id;
    let mut parts = Vec::from_iter(placements.iter().map(|placement| WindowPart { len: placement.len, segment: None }));
    let (engine, Group { members, world, .. }) = (&team.call.engine, &*team.call.roster.group);
    let is_here = |&rank: &Rank| world.host_of(members[rank]) == world.host_of(members[team.rank()]);
    let mut neighbours: Vec<_> = team.ring.onwards().filter(is_here).collect();
    if !world.hosts.share_memory || neighbours.len() >= MOST_NEIGHBOURS {
        return Ok(parts);
    }
    neighbours.retain(|&rank| placements[rank].is_mappable || placements[team.rank()].is_mappable);

    let memory_of = |rank: Rank| engine.lock().protocol.channels.memory(members[rank]).cloned();

    // A message from each also shows that the link is open.
    let invitation = Invitation { lease_id, len: own.len(), location: location_of(team.call, own) }.to_bytes();
    neighbours.iter().for_each(|&rank| team.send_copy(rank, &invitation).leave());
    for &rank in &neighbours {
        let invitation = Invitation::from_bytes(&team.receive(rank).data().await?);
        let Invitation { lease_id, len, location } = invitation.map_err(|_| team.garbled(rank))?;
        parts[rank].len = len;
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

/// As [`open_window`], on a rank that has every placement from one that makes parts longer.
#[cfg(test)]
pub async fn open_misinformed(call: &Call, own: WindowSegment) -> Result<(WindowId, Vec<WindowPart>)> {
    let mut placements = gather_placements(call, &own).await?;
    placements.iter_mut().for_each(|placement| placement.len += 4096);
    open_as_placed(call, own, &placements).await
}
