//! Every rank's large part to every other rank. Each byte reaches each rank once, and each host once.

use std::slice;

use super::{Part, exchange};
use crate::{
    Rank, Result,
    collective::{Call, Team, Tiers},
};

/// Straight to every rank while that takes few links, and round a ring beyond that. Small parts are here already.
pub async fn spread(team: Team<'_>, parts: &mut [Part]) -> Result<()> {
    if team.size() > team.cut_overs().linked_whole {
        let ranks: Vec<_> = (0..team.size()).collect();
        return ring(team, parts, |rank| slice::from_ref(&ranks[rank]), None).await;
    }
    let own = Some(parts[team.rank()].data()).filter(|own| own.len() > team.cut_overs().small_part);
    let own = own.map(|own| team.mapped(own, team.size() - 1));
    exchange(team, |_| own.clone(), parts).await
}

/// Each rank has the parts of its own host. The leaders pass them round a ring, and on to their followers.
pub async fn spread_across_hosts(call: &Call, tiers: &Tiers, parts: &mut [Part]) -> Result<()> {
    let locals = call.locals(tiers);
    if let Some(leaders) = call.team(&tiers.leaders) {
        return ring(leaders, parts, |host| &tiers.sets[host], Some(locals)).await;
    }
    let hosts = tiers.sets.len();
    for host in (1..hosts).map(|distance| (tiers.own_set + hosts - distance) % hosts) {
        fetch_all(locals, locals.last(), parts, &tiers.sets[host], None).await?;
    }
    Ok(())
}

/// `owners` gives the ranks whose parts a member of the ring begins with.
async fn ring<'a>(
    team: Team<'_>,
    parts: &mut [Part],
    owners: impl Fn(Rank) -> &'a [Rank],
    followers: Option<Team<'_>>,
) -> Result<()> {
    let ring = team.ring;
    for distance in 1..team.size() {
        for &owner in owners(ring.behind(distance - 1)) {
            if parts[owner].len() > team.cut_overs().small_part {
                team.send(ring.ahead(1), &parts[owner].data()).leave();
            }
        }
        fetch_all(team, ring.behind(1), parts, owners(ring.behind(distance)), followers).await?;
    }
    Ok(())
}

async fn fetch_all(
    team: Team<'_>,
    from: Rank,
    parts: &mut [Part],
    owners: &[Rank],
    followers: Option<Team<'_>>,
) -> Result<()> {
    let fetches: Vec<_> = owners.iter().filter_map(|&owner| Some((owner, parts[owner].fetch(team, from)?))).collect();
    for (owner, fetch) in fetches {
        let data = fetch.data().await?;
        if let Some(followers) = followers {
            followers.ring.onwards().for_each(|to| followers.send(to, &data).leave());
        }
        parts[owner] = Part::Here(data);
    }
    Ok(())
}
