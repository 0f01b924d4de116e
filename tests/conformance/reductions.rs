//! The values that reductions give: at the limits of each type, and where the order of operands shows.

use std::fmt::Debug;

use allhands::{
    Communicator, Element, Rank, Result,
    op::{self, Reduce},
};
use futures::future::try_join_all;

use crate::harness::{KIB, Setup};

over_every_setup![
    extreme_integers_wrap_at_every_length_that_a_vector_splits_differently,
    a_nan_on_any_rank_reaches_every_rank,
    sums_that_depend_on_their_order_have_the_same_bits_on_every_rank_and_in_every_job,
];

const RANKS: usize = 3;

/// Allreduces each of `lengths`, and compares with folding the ranks' elements by `reference`.
async fn assert_reduces<T: Element + PartialEq + Debug>(
    world: &Communicator,
    lengths: impl Iterator<Item = usize>,
    element: impl Fn(Rank, usize) -> T,
    op: impl Reduce<T> + Copy,
    reference: fn(T, T) -> T,
) -> Result<()> {
    let operand = |len| Vec::from_iter((0..len).map(|position| element(world.rank(), position)));
    for result in try_join_all(lengths.map(|len| world.allreduce(operand(len), op))).await? {
        for (position, &found) in result.iter().enumerate() {
            let expected = (0..world.size()).map(|rank| element(rank, position)).reduce(reference);
            assert_eq!(Some(found), expected, "element {position} of {}", result.len());
        }
    }
    Ok(())
}

async fn extreme_integers_wrap_at_every_length_that_a_vector_splits_differently(setup: Setup) -> Result<()> {
    macro_rules! check {
        ($world:ident, $type:ty: $($op:expr => $reference:ident),*) => { $(
            let extremes = [<$type>::MAX, <$type>::MIN, <$type>::MAX - 1, 1, <$type>::MAX / 2 + 1, !0, 3];
            let element = |rank: Rank, position: usize| extremes[(position + rank * (position / 7)) % 7];
            assert_reduces($world, 1..=130, element, $op, <$type>::$reference).await?;
        )* };
    }
    let main = async |world: &Communicator| {
        check!(world, u8: op::Sum => wrapping_add, op::Max => max);
        check!(world, i16: op::Sum => wrapping_add, op::Product => wrapping_mul);
        check!(world, i64: op::Product => wrapping_mul, op::Min => min);
        Ok(())
    };
    setup.each_rank(RANKS, main).await
}

async fn a_nan_on_any_rank_reaches_every_rank(setup: Setup) -> Result<()> {
    let main = async |world: &Communicator| {
        for (culprit, len) in (0..RANKS).flat_map(|culprit| [(culprit, 37), (culprit, 9 * KIB)]) {
            let is_spoilt = |position: usize| position % 5 == culprit;
            let element = |position| if world.rank() == culprit && is_spoilt(position) { f32::NAN } else { 2.0 };
            let operand = || Vec::from_iter((0..len).map(element));
            for (result, clean) in [
                (world.allreduce(operand(), op::Min), 2.0),
                (world.allreduce(operand(), op::Max), 2.0),
                (world.allreduce(operand(), op::Sum), 6.0),
            ] {
                for (position, found) in result.await?.into_iter().enumerate() {
                    assert!(if is_spoilt(position) { found.is_nan() } else { found == clean }, "{found} at {position}");
                }
            }
        }
        Ok(())
    };
    setup.each_rank(RANKS, main).await
}

async fn sums_that_depend_on_their_order_have_the_same_bits_on_every_rank_and_in_every_job(setup: Setup) -> Result<()> {
    for (ranks, len) in [(3, 3), (6, 3), (3, 5 * KIB), (6, 7 * KIB)] {
        let mut results = Vec::new();
        for first in 0..3 {
            let mut job = setup.job_of(ranks).await?;
            // Another rank comes first each time.
            job.rotate_left(first);
            let operand = |rank| Vec::from_iter((0..len).map(|position| [1e16, 1.0, -1e16][(rank + position) % 3]));
            let sums = try_join_all(job.iter().map(|world| world.allreduce(operand(world.rank()), op::Sum))).await?;
            results.extend(sums.iter().map(|sums| Vec::from_iter(sums.iter().copied().map(f64::to_bits))));
        }
        assert!(results.iter().all(|bits| *bits == results[0]), "{ranks} ranks, {len} elements");
        assert!(results[0].iter().all(|&bits| (0.0..=2.0).contains(&f64::from_bits(bits))));
    }
    Ok(())
}

#[cfg(feature = "half")]
mod half_precision {
    use allhands::ErrorKind;
    use half::{bf16, f16};

    use super::*;
    use crate::harness::{fails, mentions};

    over_every_setup![
        both_types_are_reduced,
        a_sum_is_rounded_once_whichever_rank_has_the_large_operand,
        the_two_types_are_told_apart
    ];

    async fn both_types_are_reduced(setup: Setup) -> Result<()> {
        let main = async |world: &Communicator| {
            // Every sum of these is exact.
            let number = |rank: Rank, position: usize| ((position + 5 * rank) % 61) as f32 - 30.0;
            let lengths = || [1, 33, 20 * KIB + 1].into_iter();
            assert_reduces(world, lengths(), |r, p| f16::from_f32(number(r, p)), op::Sum, |a, b| a + b).await?;
            assert_reduces(world, lengths(), |r, p| bf16::from_f32(number(r, p)), op::Max, bf16::max).await?;
            Ok(())
        };
        setup.each_rank(RANKS, main).await
    }

    async fn a_sum_is_rounded_once_whichever_rank_has_the_large_operand(setup: Setup) -> Result<()> {
        let main = async |world: &Communicator| {
            // Through rank 0 where cores are few, by doubling, and by slices. 257 would be rounded to 256.
            for len in [RANKS, 3 * KIB, 9 * KIB + 1] {
                let element = |position| bf16::from_f32(if position % RANKS == world.rank() { 256.0 } else { 1.0 });
                let sums = world.allreduce(Vec::from_iter((0..len).map(element)), op::Sum).await?;
                assert!(sums == vec![bf16::from_f32(258.0); len], "{len} elements");
            }
            Ok(())
        };
        setup.each_rank(RANKS, main).await
    }

    /// In a job of its own, since a mismatch also ends the earlier collectives of a rank that lags.
    async fn the_two_types_are_told_apart(setup: Setup) -> Result<()> {
        let [first, second] = setup.job().await?;
        let (first, second) = (first.allreduce([f16::ONE], op::Sum), second.allreduce([bf16::ONE], op::Sum));
        for outcome in [first.await.map(drop), second.await.map(drop)] {
            mentions(&fails(outcome, ErrorKind::Mismatch), &["of f16", "of bf16"]);
        }
        Ok(())
    }
}
