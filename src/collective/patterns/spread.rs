//! Every rank's large part to every other rank of one host. Each byte reaches each rank once.

use super::{Part, exchange};
use crate::{Result, collective::Team};

/// Straight to every rank while that takes few links, and round a ring beyond that. Small parts are here already.
pub async fn spread(team: Team<'_>, parts: &mut [Part]) -> Result<()> {
    let (ring, small) = (team.ring, team.cut_overs().small_part);
    if team.size() <= team.cut_overs().linked_whole {
        let own = Some(parts[team.rank()].data()).filter(|own| own.len() > small);
        let own = own.map(|own| team.mapped(own, team.size() - 1));
        return exchange(team, |_| own.clone(), parts).await;
    }
    for distance in 1..team.size() {
        let (passed_on, next) = (ring.behind(distance - 1), ring.behind(distance));
        if parts[passed_on].len() > small {
            team.send(ring.ahead(1), &parts[passed_on].data()).leave();
        }
        if let Some(fetch) = parts[next].fetch(team, ring.behind(1)) {
            parts[next] = Part::Here(fetch.data().await?);
        }
    }
    Ok(())
}
