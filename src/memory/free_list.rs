//! Which ranges of an arena are free.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

/// Best fit, lowest address first, so that the same warm pages are used again and again.
#[derive(Default)]
pub(super) struct FreeList {
    ends: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
}

impl FreeList {
    pub fn take(&mut self, len: usize) -> Option<Range<usize>> {
        let &(found, start) = self.by_len.range((len, 0)..).next()?;
        self.remove(start..start + found);
        self.insert(start + len..start + found);
        Some(start..start + len)
    }

    /// Takes everything that is free within `bounds`.
    pub fn take_within(&mut self, bounds: Range<usize>) -> Vec<Range<usize>> {
        let before_end = self.ends.range(..bounds.end).rev().map(|(&start, &end)| start..end);
        let mut taken: Vec<_> = before_end.take_while(|range| range.end > bounds.start).collect();
        for range in &mut taken {
            self.remove(range.clone());
            self.insert(range.start..bounds.start);
            self.insert(bounds.end..range.end);
            *range = range.start.max(bounds.start)..range.end.min(bounds.end);
        }
        taken
    }

    pub fn put(&mut self, mut range: Range<usize>) {
        if let Some((&start, &end)) = self.ends.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(start..end);
            range.start = start;
        }
        if let Some(&end) = self.ends.get(&range.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        self.insert(range);
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_len.insert((range.len(), range.start));
        }
    }

    fn remove(&mut self, range: Range<usize>) {
        self.ends.remove(&range.start);
        self.by_len.remove(&(range.len(), range.start));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn ranges_never_overlap_and_merge_back_into_one(steps in prop::collection::vec((0..3u8, 1..40usize), 0..200)) {
            let mut list = FreeList::default();
            list.put(0..256);
            let mut taken: Vec<Range<usize>> = Vec::new();
            for (step, number) in steps {
                match step {
                    0 => taken.extend(list.take(number)),
                    1 if !taken.is_empty() => list.put(taken.swap_remove(number % taken.len())),
                    _ => taken.extend(list.take_within(number / 2 * 5..number * 5)),
                }
                taken.sort_by_key(|range| range.start);
                prop_assert!(taken.windows(2).all(|pair| pair[0].end <= pair[1].start));
            }
            taken.into_iter().for_each(|range| list.put(range));
            prop_assert_eq!(list.take(256), Some(0..256));
        }
    }
}
