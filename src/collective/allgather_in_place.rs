//! Allgather of equal parts, within the caller's buffer.
//!
//! - Small parts: Bruck's algorithm, in log P rounds.
//! - Large parts: straight from each rank to every other while that takes few links, and round a ring beyond that.
//!   Either way each byte moves once, into its place.

use std::mem;

use super::{
    Call,
    allgather::{RANKS_LINKED_WHOLE, SMALL_PART},
    call::finish,
    doubling,
};
use crate::{
    Result,
    memory::{Region, Span},
};

/// The buffer holds one part for each rank. It is left empty only if a peer may still touch it.
pub async fn allgather_in_place(call: &Call, buffer: &mut Option<Region>) -> Result<()> {
    let Some(mut region) = buffer.take() else { return Ok(()) };
    let part_len = region.len() / call.size();
    if part_len <= SMALL_PART {
        return bruck(call, buffer.insert(region), part_len).await;
    }
    call.expect(region.len() - part_len, 0);
    let whole;
    (whole, region) = region.divide();
    let places: Vec<_> = (0..call.size()).map(|_| region.split_to(part_len)).collect();
    drop(region);
    let outcome = if call.size() <= RANKS_LINKED_WHOLE { direct(call, places).await } else { ring(call, places).await };
    *buffer = whole.reclaim();
    outcome
}

async fn direct(call: &Call, mut places: Vec<Region>) -> Result<()> {
    let own = Span::from(mem::take(&mut places[call.rank()]));
    let mut steps = Vec::with_capacity(2 * call.size());
    steps.extend((1..call.size()).map(|distance| call.send(call.ahead(distance), &own)));
    for from in (1..call.size()).map(|distance| call.behind(distance)) {
        steps.push(call.receive_into(from, mem::take(&mut places[from])));
    }
    finish(steps).await
}

async fn ring(call: &Call, mut places: Vec<Region>) -> Result<()> {
    let mut latest = mem::take(&mut places[call.rank()]);
    let mut sends = Vec::with_capacity(call.size());
    for due in (1..call.size()).map(|distance| call.behind(distance)) {
        sends.push(call.send(call.ahead(1), &latest.into()));
        match call.receive_into(call.behind(1), mem::take(&mut places[due])).target().await {
            Ok(part) => latest = part,
            Err(error) => return finish(sends).await.and(Err(error)),
        }
    }
    finish(sends).await
}

/// After each round a rank has twice as many of the parts of the ranks behind it.
async fn bruck(call: &Call, buffer: &mut [u8], part_len: usize) -> Result<()> {
    let place = |distance| call.behind(distance) * part_len..(call.behind(distance) + 1) * part_len;
    let mut bundle = Vec::new();
    for distance in doubling(call.size()) {
        let count = distance.min(call.size() - distance);
        let send = if count == 1 {
            call.send_copy(call.ahead(distance), &buffer[place(0)])
        } else {
            bundle.clear();
            (0..count).for_each(|part| bundle.extend_from_slice(&buffer[place(part)]));
            call.send_copy(call.ahead(distance), &bundle)
        };
        let from = call.behind(distance);
        let parts = call.receive(from).data().await?;
        if parts.len() != count * part_len {
            return Err(call.garbled(from));
        }
        for part in 0..count {
            buffer[place(distance + part)].copy_from_slice(&parts[part * part_len..][..part_len]);
        }
        send.await?;
    }
    Ok(())
}
