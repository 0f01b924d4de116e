//! Allgather of parts of any lengths.
//!
//! - Few ranks: each sends its part straight to every other.
//! - More: Bruck's algorithm spreads all lengths, and the small parts with them, in log P rounds. Large parts follow,
//!   straight to every rank while that takes few links, and round a ring beyond that.

use super::{Call, call::finish, doubling};
use crate::{Rank, Result, memory::Span, wire::Wire};

/// Up to here, sending to every rank takes at most one message more than the rounds of Bruck's algorithm.
const FEW_RANKS: usize = 4;
/// Up to here, a rank can afford a link to every other.
pub(super) const RANKS_LINKED_WHOLE: usize = 16;
/// A part up to this long costs less to copy in each round than to send by itself.
pub(super) const SMALL_PART: usize = 2 << 10;
/// Small parts lie at multiples of this in a bundle, so that they are aligned for any primitive.
const ALIGN: usize = 16;

pub async fn allgather(call: &Call, part: Span) -> Result<Vec<Span>> {
    let mut parts = vec![Span::default(); call.size()];
    parts[call.rank()] = part;
    if call.size() <= FEW_RANKS {
        call.expect(0, call.size() - 1);
        direct(call, &mut parts, |_| true).await?;
        return Ok(parts);
    }
    let lens = bruck(call, &mut parts).await?;
    let is_large = |rank: Rank| lens[rank] > SMALL_PART;
    let awaited = (1..call.size()).map(|distance| call.behind(distance)).filter(|&rank| is_large(rank));
    if (0..call.size()).any(is_large) {
        call.expect(awaited.fold(0, |sum, rank| lens[rank].saturating_add(sum)), 0);
        if call.size() <= RANKS_LINKED_WHOLE {
            direct(call, &mut parts, is_large).await?;
        } else {
            ring(call, &mut parts, is_large).await?;
        }
    }
    Ok(parts)
}

/// Exchanges the parts of the ranks that are `chosen`.
async fn direct(call: &Call, parts: &mut [Span], chosen: impl Fn(Rank) -> bool) -> Result<()> {
    let distances = 1..call.size();
    let mut sends = Vec::new();
    if chosen(call.rank()) {
        let part = staged(call, &parts[call.rank()]);
        sends.extend(distances.clone().map(|distance| call.send(call.ahead(distance), &part)));
    }
    let sources = distances.map(|distance| call.behind(distance)).filter(|&rank| chosen(rank));
    let receives: Vec<_> = sources.map(|rank| (rank, call.receive(rank))).collect();
    for (rank, receive) in receives {
        parts[rank] = receive.data().await?;
    }
    finish(sends).await
}

/// The part, or a copy in the arena if several neighbours can then read it in place. One would copy it as fast itself.
fn staged(call: &Call, part: &Span) -> Span {
    // A copy is made in one go, inside a poll. This much takes about 100 µs.
    const LARGEST_STAGED: usize = 1 << 20;
    let pays = (SMALL_PART..=LARGEST_STAGED).contains(&part.len()) && !part.is_lendable();
    if pays && call.engine.lock().protocol.neighbours_in_memory() > 1 {
        call.engine.arena.copy_of(part)
    } else {
        part.clone()
    }
}

/// Passes each part that is `chosen` from rank to rank. On one host, each hop after the first copies once.
async fn ring(call: &Call, parts: &mut [Span], chosen: impl Fn(Rank) -> bool) -> Result<()> {
    let mut sends = Vec::new();
    for distance in 1..call.size() {
        let (passed, due) = (call.behind(distance - 1), call.behind(distance));
        sends.extend(chosen(passed).then(|| call.send(call.ahead(1), &parts[passed])));
        if chosen(due) {
            parts[due] = call.receive(call.behind(1)).data().await?;
        }
    }
    finish(sends).await
}

/// Fills in the small parts, and returns every part's length. After each round a rank knows twice as many of the ranks
/// behind it.
async fn bruck(call: &Call, parts: &mut [Span]) -> Result<Vec<usize>> {
    let mut lens = vec![0; call.size()];
    lens[call.rank()] = parts[call.rank()].len();
    for distance in doubling(call.size()) {
        let count = distance.min(call.size() - distance);
        let mut bundle = Vec::new();
        for rank in (0..count).map(|place| call.behind(place)) {
            lens[rank].write(&mut bundle);
            if lens[rank] <= SMALL_PART {
                bundle.resize(bundle.len().next_multiple_of(ALIGN), 0);
                bundle.extend_from_slice(&parts[rank]);
            }
        }
        let from = call.behind(distance);
        let send = call.send_copy(call.ahead(distance), &bundle);
        let bundle = call.receive(from).data().await?;
        let mut at = 0;
        for rank in (distance..distance + count).map(|place| call.behind(place)) {
            (lens[rank], parts[rank]) = unbundle(&bundle, &mut at).ok_or_else(|| call.garbled(from))?;
        }
        send.await?;
    }
    Ok(lens)
}

/// The length that stands `at` in a bundle, and the part if it is small. Advances past them.
fn unbundle(bundle: &Span, at: &mut usize) -> Option<(usize, Span)> {
    let len = usize::read(&mut bundle.get(*at..)?).ok()?;
    *at += size_of::<u64>();
    if len > SMALL_PART {
        return Some((len, Span::default()));
    }
    let start = at.next_multiple_of(ALIGN);
    *at = start + len;
    (*at <= bundle.len()).then(|| (len, bundle.slice(start..*at)))
}
