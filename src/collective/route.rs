//! Parts of any lengths from any ranks to any ranks.
//!
//! Small parts, and the lengths of large ones, go first: [through relays](across::route) across hosts, and otherwise
//! [in log P rounds](by_bruck). Large parts then go straight.

use super::{
    Across, Call,
    across::{self, Relays},
    patterns::{Part, by_bruck, exchange},
};
use crate::{Rank, Result, memory::Span};

/// Which ranks have parts for each other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pairs {
    All,
    WithRoot,
}

/// `outgoing` has a part for some ranks, perhaps this one. Returns the part from each rank, empty if there was none.
pub async fn route(call: &Call, pairs: Pairs, outgoing: Vec<(Rank, Span)>) -> Result<Vec<Span>> {
    let team = call.everyone();
    let mut large = vec![None; team.size()];
    for (to, part) in outgoing.iter().filter(|(_, part)| part.len() > team.cut_overs().small_part) {
        large[*to] = Some(part.clone());
    }
    let outgoing = outgoing.into_iter().map(|(to, part)| (to, Part::Here(part))).collect();
    // Every two hosts' relays exchange a message, and with a root nearly all of those are empty.
    let is_worth_relays = |across: &Across| pairs == Pairs::All || across.hosts.size <= team.cut_overs().few_hosts;
    let arrived = match call.across().filter(is_worth_relays).and_then(Relays::new) {
        Some(relays) => Box::pin(across::route(relays, outgoing)).await?,
        None => by_bruck(team, outgoing).await?,
    };
    let mut incoming: Vec<_> = (0..team.size()).map(|_| Part::default()).collect();
    arrived.into_iter().for_each(|(from, part)| incoming[from] = part);
    team.expect(Part::len_of_others(&incoming, team.rank()), 0);
    match call.across() {
        Some(_) => Box::pin(across::exchange(team, large, &mut incoming)).await?,
        None => exchange(team, |to| large[to].take(), &mut incoming).await?,
    }
    Ok(incoming.iter().map(Part::data).collect())
}
