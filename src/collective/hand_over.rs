//! Handing a state over from the ranks that hold it to those that do not.
//!
//! The state is cut into a slice for each holder, and into a part for each newcomer. Each holder sends its slice once, to
//! the newcomers whose parts that overlaps, and those then allgather their parts among
//! themselves. So all holders send at once, and together just one copy, however many newcomers there are.
//!
//! If the parts would be small, the first newcomer takes all, and broadcasts it.

use std::ops::Range;

use super::{Across, Call, Tiers, allgather::allgather_records, allgather_in_place::fill_places, broadcast};
use crate::{
    Error, ErrorKind, Result,
    memory::{Region, Span},
};

/// The bytes of piece `index` of `count` nearly equal ones.
fn piece(len: usize, count: usize, index: usize) -> Range<usize> {
    let start = |index: usize| (len as u128 * index as u128 / count as u128) as usize;
    start(index)..start(index + 1)
}

/// Each piece of `count` that overlaps `range`, with what they have in common.
fn overlaps(len: usize, count: usize, range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let common = move |piece: Range<usize>| piece.start.max(range.start)..piece.end.min(range.end);
    (0..count).map(move |index| (index, common(piece(len, count, index)))).filter(|(_, common)| !common.is_empty())
}

/// The first `holders` ranks have the state. `state` counts only there.
pub async fn hand_over(call: &Call, holders: usize, state: Span, align: usize) -> Result<Span> {
    let team = call.everyone();
    let lens = allgather_records(call, state.len()).await?;
    let (len, newcomers) = (lens[0], team.size() - holders);
    if let Some(other) = lens[..holders].iter().position(|&other| other != len) {
        let [first, second] = [0, other].map(|rank| call.roster.group.members[rank]);
        let message = format!(
            "rank {first} hands over {len} bytes and rank {second} {}; all that are no newcomers must hold the same state",
            lens[other]
        );
        return Err(Error::blaming(ErrorKind::Mismatch, [first, second], message));
    }
    let parts = if len / newcomers > team.cut_overs().small_part { newcomers } else { 1 };
    let Some(newcomer) = team.rank().checked_sub(holders) else {
        for (to, range) in overlaps(len, parts, piece(len, holders, team.rank())) {
            team.send(holders + to, &state.slice(range)).leave();
        }
        return Ok(state);
    };
    drop(state);
    team.expect(len, 0);
    let mut target = call.allocate(len, align)?;
    let own = if newcomer < parts { piece(len, parts, newcomer) } else { 0..0 };
    let from_holders = |mut region: Region| async move {
        drop(region.split_to(own.start));
        for (from, range) in overlaps(len, holders, own) {
            team.receive_into(from, region.split_to(range.len())).leave();
        }
        Ok(())
    };
    call.divided(&mut target, false, from_holders).await?;
    let members = &call.roster.group.members[holders..];
    let (newcomers, tiers) =
        (call.team(members).expect("this rank is a newcomer"), Tiers::by_host(&call.roster.group, members));
    let hosts = tiers.as_ref().map(|tiers| Across::new(newcomers, tiers));
    if parts == 1 {
        return broadcast::among(newcomers, hosts, 0, target.into()).await;
    }
    let share = |region| fill_places(newcomers, hosts, region, |index| piece(len, parts, index).len());
    call.divided(&mut target, false, share).await?;
    Ok(target.into())
}
