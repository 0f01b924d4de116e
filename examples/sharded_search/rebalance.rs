//! Keeps each shard on two members, as they come and go.
//!
//! A step copies shards to their new owners. Only once it has committed do searches go there, and old owners let go. So a
//! step that fails halfway loses nothing.

use std::{pin::pin, sync::Arc};

use allhands::{Data, Epoch, Result};
use serde::{Deserialize, Serialize};

use crate::{
    catalogue::{self, Product, SHARDS, ShardId},
    member::{Member, Placement},
};

/// One less than this many members may crash at once. If more do, their shards are loaded again.
const COPIES: usize = 2;

/// What each member tells all at the start of a step.
#[derive(Serialize, Deserialize)]
struct Report {
    is_leaving: bool,
    shards: Vec<ShardId>,
}

/// Follows the cluster's changes until `stop` resolves. Then it passes this member's shards on, and leaves.
pub async fn run(member: &Member, stop: impl Future) -> Result<()> {
    let (cluster, mut stop, mut is_leaving) = (&member.cluster, pin!(stop), false);
    let mut epoch = cluster.epoch();
    loop {
        let outcome = copy_shards(member, &epoch, is_leaving).await;
        match &outcome {
            Ok(_) if is_leaving => return cluster.leave().await,
            // Every shard is where it belongs, so there is no hurry to end this step.
            Ok(placement) if member.state().placement.as_ref() == Some(placement) => tokio::select! {
                changed = cluster.changed() => changed?,
                _ = &mut stop => is_leaving = true,
            },
            Ok(_) => {}
            Err(error) => eprintln!("{} will rebalance again: {error}", cluster.name()),
        }
        let (committed, next) = cluster.advance(outcome.is_ok()).await?;
        if committed {
            adopt(member, outcome?);
        }
        epoch = next;
    }
}

/// Gives each shard to all of its owners, and returns who those are.
async fn copy_shards(member: &Member, epoch: &Epoch, is_leaving: bool) -> Result<Placement> {
    let (world, held) = (&epoch.world, member.state().shards.clone());
    let reports =
        world.allgather(Data::encode(&Report { is_leaving, shards: held.keys().copied().collect() })?).await?;
    let reports = reports.iter().map(Data::decode).collect::<Result<Vec<Report>>>()?;
    let stayers = epoch.members.iter().zip(&reports).filter(|(_, report)| !report.is_leaving);
    let placement = place(stayers.map(|(it, _)| it.name.clone()).collect());

    // All members work out the same moves, and the first that holds a shard sends it.
    let mut parcels = vec![Vec::new(); world.size()];
    for (shard, owners) in placement.iter().enumerate() {
        let holds = |rank: &usize| reports[*rank].shards.contains(&shard);
        let sender = (0..world.size()).find(holds);
        for rank in (0..world.size()).filter(|rank| owners.contains(&epoch.members[*rank].name) && !holds(rank)) {
            if sender == Some(world.rank()) {
                parcels[rank].push((shard, &held[&shard][..]));
            } else if sender.is_none() && rank == world.rank() {
                let products = Arc::new(catalogue::load(shard));
                let mut state = member.state();
                state.shards.insert(shard, products);
                state.loaded += 1;
            }
        }
    }
    for parcel in world.alltoall(parcels.iter().map(Data::encode).collect::<Result<Vec<_>>>()?).await? {
        let shards: Vec<(ShardId, Vec<Product>)> = parcel.decode()?;
        member.state().shards.extend(shards.into_iter().map(|(shard, products)| (shard, Arc::new(products))));
    }
    Ok(placement)
}

/// Rendezvous hashing, so that a member which comes or goes moves only its own shards.
fn place(mut names: Vec<Arc<str>>) -> Placement {
    let owners = |shard| {
        // The standard library's hash may differ between the builds that meet in a rolling upgrade.
        names.sort_by_cached_key(|name| *blake3::hash(format!("{shard} {name}").as_bytes()).as_bytes());
        names.iter().take(COPIES).cloned().collect()
    };
    (0..SHARDS).map(owners).collect()
}

fn adopt(member: &Member, placement: Placement) {
    let (name, mut state) = (member.cluster.name(), member.state());
    if state.placement.as_ref() != Some(&placement) {
        state.shards.retain(|&shard, _| placement[shard].iter().any(|owner| **owner == *name));
        state.placement = Some(placement);
        println!("{name} holds shards {:?}", state.shards.keys());
    }
}
