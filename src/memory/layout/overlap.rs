//! Whether a shape chooses any element twice.

use std::ops::{ControlFlow, Range};

use super::shape::{Form, Shape};

/// Exact. Unless the shape's structure settles it, this takes a bit for each element of the extent, which the caller
/// has found to lie within a buffer.
pub fn overlaps(shape: &Shape) -> bool {
    shape.len > shape.extent.len() || !is_plainly_disjoint(shape) && overlaps_by_marking(shape)
}

fn is_plainly_disjoint(shape: &Shape) -> bool {
    let (mut core, mut repeats) = (shape, Vec::new());
    while let Form::Repeat(repeat) = &core.form {
        repeats.push((repeat.stride, repeat.times));
        core = &repeat.part;
    }
    // The order of nested repeats does not change what they choose, so a transposition passes too.
    repeats.sort_unstable();
    let widen =
        |width: usize, &(stride, times): &(usize, usize)| (stride >= width).then(|| width + stride * (times - 1));
    if repeats.iter().try_fold(core.extent.len(), widen).is_none() {
        return false;
    }
    let Form::Sequence(parts) = &core.form else { return true };
    let mut extents: Vec<_> = parts.iter().map(|(part, _)| &part.extent).collect();
    extents.sort_unstable_by_key(|extent| extent.start);
    extents.windows(2).all(|pair| pair[0].end <= pair[1].start)
        && parts.iter().all(|(part, _)| is_plainly_disjoint(part))
}

fn overlaps_by_marking(shape: &Shape) -> bool {
    const BITS: usize = u64::BITS as usize;
    let mut marks = vec![0u64; shape.extent.len().div_ceil(BITS)];
    let mut mark = |Range { mut start, end }: Range<usize>| {
        while start < end {
            let count = (end - start).min(BITS - start % BITS);
            let (word, bits) = (&mut marks[start / BITS], u64::MAX >> (BITS - count) << (start % BITS));
            if *word & bits != 0 {
                return ControlFlow::Break(());
            }
            (*word, start) = (*word | bits, start + count);
        }
        ControlFlow::Continue(())
    };
    let walked = shape.walk(0..shape.len, 1, 0, &mut |runs| {
        runs.offsets().map(|offset| offset - shape.extent.start).try_for_each(|start| mark(start..start + runs.len))
    });
    walked.is_break()
}
