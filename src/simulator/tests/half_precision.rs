//! Sums and products of 16-bit floats are rounded once, by every algorithm.

use half::{bf16, f16};

use super::{collectives::layouts, *};
use crate::{
    Element, Layout,
    op::{Product, Reduce, Sum},
};

/// Runs every reducing collective. Each result is exact in `f32`, in any order, so only one answer is right.
async fn check<T: Element + PartialEq + std::fmt::Debug>(
    world: &Communicator,
    len: usize,
    round: fn(f32) -> T,
    (op, reference): (impl Reduce<T> + Copy, fn(f32, f32) -> f32),
    // Of a rank, given how far behind the position's first rank it is.
    number: fn(usize) -> f32,
) {
    let (rank, size) = (world.rank(), world.size());
    let of_ranks = |ranks: Range<Rank>| {
        let at = |position| ranks.clone().map(|rank| number((rank + position) % size)).reduce(reference).map(round);
        Vec::from_iter((0..len).filter_map(at))
    };
    let (own, all) = (of_ranks(rank..rank + 1), of_ranks(0..size));
    assert_eq!(world.allreduce(own.clone(), op).await.unwrap(), all);
    assert_eq!(world.scan(own.clone(), op).await.unwrap(), of_ranks(0..rank + 1));
    assert_eq!(world.exclusive_scan(own.clone(), op).await.unwrap().unwrap_or_default(), of_ranks(0..rank));
    let at_root = world.reduce(1, own.clone(), op).await.unwrap();
    assert_eq!(at_root.as_deref(), (rank == 1).then_some(&all[..]));
    let start = |rank: Rank| rank * (len / size) + rank.min(len % size);
    assert_eq!(world.reduce_scatter(own.clone(), op).await.unwrap(), all[start(rank)..start(rank + 1)]);

    let spread = |elements: &[T]| Vec::from_iter(elements.iter().flat_map(|&element| [element, round(7.0)]));
    let strided = || Layout::vector(0, len, 1, 2).unwrap().over(spread(&own));
    assert_eq!(world.allreduce(strided(), op).await.unwrap().into_inner(), spread(&all));
    assert_eq!(world.scan(strided(), op).await.unwrap().into_inner(), spread(&of_ranks(0..rank + 1)));
}

/// Each layout takes another type and operator at each length and size.
fn rounds_once(size: usize, lens: &[usize]) {
    let mut layouts = layouts(size);
    layouts.push((CutOvers::default(), Hosts { are_oversubscribed: true, ..layouts[0].1.clone() }));
    for_seeds(0..layouts.len() as u64, |seed| {
        let (cut_overs, hosts) = layouts[seed as usize % layouts.len()].clone();
        let simulation = Simulation { cut_overs: Some(cut_overs), hosts: Some(hosts), ..Simulation::new(seed, size) };
        simulation.run(&async |world| {
            let (sum, product) = ((Sum, (|a, b| a + b) as _), (Product, (|a, b| a * b) as _));
            // Partial products overflow `f16`, and have more digits than `bf16`.
            let large_and_small = |place| [1024.0, 1024.0, 1.0 / 1024.0].get(place).copied().unwrap_or(1.0);
            let long = |place| [1.0625, 1.09375, 1.21875, 1.15625].get(place).copied().unwrap_or(1.0);
            for (turn, &len) in lens.iter().enumerate() {
                match (turn + seed as usize + size) % 4 {
                    0 => check(&world, len, bf16::from_f32, sum, |place| if place == 0 { 256.0 } else { 1.0 }).await,
                    1 => check(&world, len, f16::from_f32, product, large_and_small).await,
                    2 => check(&world, len, f16::from_f32, sum, |place| if place == 0 { 2048.0 } else { 1.0 }).await,
                    _ => check(&world, len, bf16::from_f32, product, long).await,
                }
            }
        });
    });
}

#[test]
fn among_few_ranks() {
    (2..=5).for_each(|size| rounds_once(size, &[0, 7, 8, 70]));
}

#[test]
fn among_sixteen_ranks() {
    rounds_once(16, &[16, 131]);
}

#[test]
fn in_several_segments_across_hosts() {
    rounds_once(3, &[830]);
}

#[test]
fn a_call_that_is_cancelled_at_any_step_hands_its_operand_back_unchanged() {
    const SIZE: usize = 4;
    let called_off = std::cell::Cell::new(false);
    for_seeds(0..72, |seed| {
        let (cut_overs, hosts) = layouts(SIZE).swap_remove(seed as usize % 6);
        let (len, is_scan) = ([8, 70][seed as usize / 6 % 2], seed / 12 % 2 == 0);
        let simulation = Simulation { cut_overs: Some(cut_overs), hosts: Some(hosts), ..Simulation::new(seed, SIZE) };
        simulation.run(&async |world| {
            let ones = vec![bf16::ONE; len];
            let call = if is_scan { world.scan(ones.clone(), Sum) } else { world.allreduce(ones.clone(), Sum) };
            let cancels = world.rank() == seed as usize % SIZE;
            for _ in 0..Rng::with_seed(seed).usize(..30) {
                tokio::task::yield_now().await;
            }
            match if cancels { call.cancel().await } else { call.await } {
                Ok(sums) => {
                    let operands = if is_scan { world.rank() + 1 } else { SIZE };
                    assert_eq!(sums, vec![bf16::from_f32(operands as f32); len]);
                }
                Err(error) => {
                    assert_eq!((error.kind(), error.take_buffer()), (ErrorKind::Cancelled, Some(ones)), "{error}");
                    called_off.set(true);
                }
            }
            world.scope("end").barrier().await.unwrap();
        });
    });
    assert!(called_off.get() || std::env::var_os("ALLHANDS_TEST_SEED").is_some());
}
