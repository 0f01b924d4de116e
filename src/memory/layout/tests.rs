//! Layouts beside a naive packer, which lists every element.

use std::collections::BTreeSet;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;
use crate::memory::{Region, Span};

/// A layout, and the elements that it should choose.
type Model = (Layout, Vec<usize>);

fn repeated(indices: &[usize], times: usize, stride: usize) -> Vec<usize> {
    (0..times).flat_map(|time| indices.iter().map(move |index| index + time * stride)).collect()
}

fn subarray(axes: Vec<(usize, usize, usize)>) -> Model {
    let shape: Vec<_> = axes.iter().map(|(before, extent, after)| before + extent + after).collect();
    let (start, extent): (Vec<_>, Vec<_>) = axes.iter().map(|&(before, extent, _)| (before, extent)).unzip();
    let is_inside = |&index: &usize| {
        let mut rest = index;
        (0..shape.len()).rev().all(|axis| {
            let coordinate = rest % shape[axis];
            rest /= shape[axis];
            (start[axis]..start[axis] + extent[axis]).contains(&coordinate)
        })
    };
    (Layout::subarray(&shape, &start, &extent).unwrap(), (0..shape.iter().product()).filter(is_inside).collect())
}

fn model() -> impl Strategy<Value = Model> {
    let leaf = prop_oneof![
        (0..40usize, 0..9usize).prop_map(|(at, len)| (Layout::contiguous(at, len).unwrap(), (at..at + len).collect())),
        (0..40usize, 0..6usize, 0..18usize, 0..24usize).prop_map(|(at, blocks, len, stride)| {
            (Layout::vector(at, blocks, len, stride).unwrap(), repeated(&Vec::from_iter(at..at + len), blocks, stride))
        }),
        vec((0..200usize, 0..5usize), 0..6).prop_map(|blocks| {
            (Layout::indexed(blocks.clone()).unwrap(), blocks.iter().flat_map(|&(at, len)| at..at + len).collect())
        }),
        vec((0..2usize, 0..4usize, 0..2usize), 1..4).prop_map(subarray),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            (inner.clone(), 0..4usize, prop_oneof![0..8usize, 0..400usize]).prop_map(
                |((layout, indices), times, stride)| {
                    (layout.repeat(times, stride).unwrap(), repeated(&indices, times, stride))
                }
            ),
            vec(inner, 0..4).prop_map(|parts| {
                let (layouts, indices): (Vec<_>, Vec<Vec<_>>) = parts.into_iter().unzip();
                (Layout::concat(layouts).unwrap(), indices.concat())
            }),
        ]
    })
}

fn room(indices: &[usize]) -> usize {
    indices.iter().max().map_or(0, |last| last + 1)
}

fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn naively_packed(buffer: &[u8], indices: &[usize], size: usize) -> Vec<u8> {
    indices.iter().flat_map(|index| &buffer[index * size..][..size]).copied().collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4096,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn fragments_that_end_anywhere_pack_as_the_naive_packer_does((layout, indices) in model(), size in 1..9usize, step in 1..90usize) {
        let buffer = noise(room(&indices) * size, 1);
        let (span, due) = (Span::copy_of(&buffer).select(&layout, size).unwrap(), naively_packed(&buffer, &indices, size));
        prop_assert_eq!(span.len(), due.len());
        for (index, due) in due.chunks(step).enumerate() {
            let fragment = span.slice(index * step..index * step + due.len());
            prop_assert_eq!(fragment.view().to_vec(), due);
            prop_assert_eq!(fragment.view().runs(0, usize::MAX).iter().map(|run| run.len()).sum::<usize>(), due.len());
        }
    }

    #[test]
    fn a_target_is_refused_exactly_when_it_overlaps_and_else_only_its_places_change(
        (layout, indices) in model(), size in 1..9usize, step in 1..90usize,
    ) {
        let (mut due, packed) = (noise((room(&indices) + 2) * size, 1), noise(indices.len() * size, 2));
        let (mut region, checked) = Region::from_vec(due.clone()).select(layout, size);
        prop_assert_eq!(checked.is_ok(), BTreeSet::from_iter(&indices).len() == indices.len());
        if checked.is_ok() {
            let (whole, mut rest) = region.divide(false);
            let pieces: Vec<_> = packed.chunks(step).map(|bytes| (rest.split_to(bytes.len()), bytes)).collect();
            pieces.into_iter().rev().for_each(|(mut piece, bytes)| piece.unpack(0, bytes));
            drop(rest);
            region = whole.reclaim().unwrap();
            indices.iter().zip(packed.chunks(size)).for_each(|(index, bytes)| due[index * size..][..size].copy_from_slice(bytes));
        }
        prop_assert_eq!(&*region.unselect().unwrap().0, due);
    }

    #[test]
    fn a_layout_is_out_of_bounds_exactly_when_its_last_element_is((layout, indices) in model(), size in 1..9usize) {
        let bytes = room(&indices) * size;
        prop_assert_eq!(layout.check(size, bytes).ok(), Some(indices.len() * size));
        if bytes > 0 {
            prop_assert_eq!(layout.check(size, bytes - 1).unwrap_err().kind(), ErrorKind::OutOfBounds);
        }
    }

    #[test]
    fn a_layout_over_a_layout_chooses_among_what_that_chose((outer, picks) in model(), (inner, indices) in model()) {
        let times = room(&picks).div_ceil(indices.len().max(1));
        let (inner, indices) = (inner.repeat(times, 7).unwrap(), repeated(&indices, times, 7));
        let buffer = noise(room(&indices) * 3, 1);
        match Span::copy_of(&buffer).select(&inner, 3).unwrap().select(&outer, 3) {
            Ok(span) => {
                let chosen: Vec<_> = picks.iter().map(|&pick| indices[pick]).collect();
                prop_assert_eq!(span.view().to_vec(), naively_packed(&buffer, &chosen, 3));
            }
            Err(_) => prop_assert!(room(&picks) > indices.len()),
        }
    }
}

#[test]
fn adjacent_blocks_merge_at_any_size() {
    let halves = [Layout::contiguous(5, 1 << 31), Layout::contiguous(5 + (1 << 31), 100)].map(Result::unwrap);
    for (layout, blocks) in [
        (Layout::concat(halves), 1),
        (Layout::vector(3, 1 << 40, 8, 8), 1),
        (Layout::indexed([(0, 2), (2, 0), (2, 3), (9, 1), (10, 1)]), 2),
        (Layout::subarray(&[1 << 20, 1 << 20, 4], &[7, 0, 0], &[9, 1 << 20, 4]), 1),
        (Layout::subarray(&[1 << 20, 1 << 20, 4], &[7, 1, 0], &[9, 5, 4]), 9),
    ] {
        assert_eq!(layout.unwrap().shape().blocks, blocks);
    }
}

/// Listing or marking these elements would take terabytes.
#[test]
fn a_regular_layout_is_checked_and_entered_anywhere_in_constant_memory() {
    const SIDE: usize = 1 << 24;
    let transposed = Layout::vector(0, SIDE, 1, SIDE).unwrap().repeat(SIDE, 1).unwrap();
    transposed.check_target(8, 8 * SIDE * SIDE).unwrap();
    let (mut found, end) = (Vec::new(), 8 * SIDE * SIDE);
    let _ = transposed.shape().walk(end - 11..end, 8, 0, &mut |runs| {
        found.push((runs.offset, runs.len, runs.count));
        std::ops::ControlFlow::Continue(())
    });
    assert_eq!(found, [(end - 8 * SIDE - 3, 3, 1), (end - 8, 8, 1)]);
}

#[test]
fn a_layout_built_a_part_at_a_time_stays_shallow() {
    let block = |index: usize| Layout::contiguous(2 * index, 1).unwrap();
    let whole = (1..1000).fold(block(0), |whole, index| Layout::concat([whole, block(index)]).unwrap());
    assert_eq!((whole.len(), whole.shape().depth), (1000, 1));
}

#[test]
fn figures_that_overflow_or_do_not_fit_are_refused_and_named() {
    use ErrorKind::{InvalidArgument, OutOfBounds};
    const MAX: usize = usize::MAX;
    let long = Layout::vector(0, 1 << 63, 1, 0).unwrap();
    let nest = |layout: Layout, _| Layout::concat([layout.repeat(1, 0)?, Layout::contiguous(0, 1)?])?.repeat(2, 0);
    for (layout, kind, words) in [
        (Layout::contiguous(MAX, 1), InvalidArgument, "contiguous(18446744073709551615, 1) overflows"),
        (Layout::vector(0, 3, 1, MAX / 2 + 1), InvalidArgument, "overflows"),
        (Layout::vector(0, MAX, 2, 0), InvalidArgument, "overflows"),
        (Layout::indexed([(0, 1), (MAX, 1)]), InvalidArgument, "overflows"),
        (Layout::concat([long.clone(), long.clone()]), InvalidArgument, "overflows"),
        (long.repeat(2, 1), InvalidArgument, "overflows"),
        (Layout::subarray(&[MAX, 2], &[MAX - 1, 0], &[1, 1]), InvalidArgument, "overflows"),
        (Layout::subarray(&[4, 4], &[1], &[1, 1]), InvalidArgument, "three figures"),
        (Layout::subarray(&[4, 4], &[1, 2], &[1, 3]), OutOfBounds, "dimension 1"),
        (Layout::subarray(&[4], &[MAX], &[2]), OutOfBounds, "dimension 0"),
        ((0..40).try_fold(Layout::contiguous(0, 1).unwrap(), nest), InvalidArgument, "over 64 deep"),
    ] {
        let error = layout.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
    assert!(long.check(1, 1).unwrap_err().to_string().contains("over 2^63 bytes"));
    assert_eq!(Layout::contiguous(0, 2).unwrap().unpack(&[1], &mut [0; 2]).unwrap_err().kind(), InvalidArgument);
    assert_eq!(Layout::contiguous(0, 1).unwrap().unpack(&[()], &mut [()]).unwrap_err().kind(), InvalidArgument);
}
