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

    /// Takes everything that is free below `limit`.
    pub fn take_below(&mut self, limit: usize) -> Vec<Range<usize>> {
        let mut taken: Vec<_> = self.ends.range(..limit).map(|(&start, &end)| start..end).collect();
        for range in &mut taken {
            self.remove(range.clone());
            self.insert(limit..range.end);
            range.end = range.end.min(limit);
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
                    _ => taken.extend(list.take_below(number)),
                }
                taken.sort_by_key(|range| range.start);
                prop_assert!(taken.windows(2).all(|pair| pair[0].end <= pair[1].start));
            }
            taken.into_iter().for_each(|range| list.put(range));
            prop_assert_eq!(list.take(256), Some(0..256));
        }
    }
}
