//! Keeping a few steps under way, and no more.

use std::{collections::VecDeque, iter, ops::Range};

use crate::{Result, collective::Step};

/// The fewest pieces on their way over one link. On a short one, they cover the round trip that precedes each.
pub const DEPTH: usize = 4;

/// Cuts `range` into pieces. Only the last is shorter.
pub fn pieces(range: Range<usize>, piece: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(piece).map(move |start| start..range.end.min(start.saturating_add(piece)))
}

/// The most of `bytes` that is a whole number of elements, but at least one.
pub fn whole_elements(bytes: usize, element: usize) -> usize {
    (bytes / element).max(1) * element
}

/// Yields the same items, but makes each `lead` items early. Making one begins its steps.
pub fn running_ahead<I: Iterator>(mut items: I, lead: usize) -> impl Iterator<Item = I::Item> {
    let mut begun: VecDeque<_> = items.by_ref().take(lead).collect();
    iter::from_fn(move || {
        begun.extend(items.next());
        begun.pop_front()
    })
}

/// Steps whose results are of no interest, oldest first.
pub struct Backlog<'a> {
    steps: VecDeque<Step<'a>>,
    limit: usize,
}

impl<'a> Backlog<'a> {
    pub fn new(limit: usize) -> Self {
        Self { steps: VecDeque::new(), limit }
    }

    pub fn push(&mut self, step: Step<'a>) {
        self.steps.push_back(step);
    }

    /// Waits until it is within its limit.
    pub async fn catch_up(&mut self) -> Result<()> {
        while self.steps.len() > self.limit
            && let Some(oldest) = self.steps.pop_front()
        {
            oldest.await?;
        }
        Ok(())
    }
}
