//! Split: an allgather of every rank's colour and order, from which each works out its own group.
//!
//! Every rank also brings an id that it has never brought before, and a group takes that of its first member.

use std::sync::Arc;

use super::{Call, Roster, allgather::allgather_records};
use crate::{
    Result,
    wire::{GroupId, ScopeId, wire_struct},
};

/// A hash of what the ranks of one group have in common.
type Colour = ScopeId;

wire_struct! {
    struct Entry {
        pub colour: Colour,
        pub order: usize,
        pub fresh_id: GroupId,
    }
}

pub async fn split(call: &Call, colour: Colour, order: usize) -> Result<Roster> {
    let (team, parent) = (call.everyone(), &call.roster);
    let fresh_id = call.fresh_id()?;
    let entries = allgather_records(call, Entry { colour, order, fresh_id }).await?;

    let alike = entries.iter().enumerate().filter(|(_, entry)| entry.colour == colour);
    let mut joining: Vec<_> = alike.map(|(rank, entry)| (entry.order, rank, entry.fresh_id)).collect();
    joining.sort_unstable();
    let place =
        joining.iter().position(|&(_, rank, _)| rank == team.rank()).ok_or_else(|| team.garbled(team.rank()))?;
    let members = joining.iter().map(|&(_, rank, _)| parent.group.members[rank]).collect();
    let founders = joining.iter().map(|&(.., fresh_id)| fresh_id).collect();
    Ok(Roster::new(Arc::new(parent.group.split(founders, members, place)), parent.cut_overs))
}
