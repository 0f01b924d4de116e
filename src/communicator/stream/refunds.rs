//! The credit of a pipe, as its reader gives it back.

use std::mem;

use super::{END, MORE, Route};
use crate::protocol::cost;

/// Credit goes back in this many portions: seldom, and yet before its outlet has run out. A window that has grown for a
/// long link has less to spare.
const PORTIONS: [usize; 2] = [4, 16];

/// What a window may grow by, for each byte that is taken. It then reaches any length within a few round trips.
const GROWTH: usize = 7;

/// Dropping it tells the writer that the reader takes no more.
pub struct Refunds {
    to: Route,
    /// How many parts have been taken.
    pub parts: u64,
    first_window: usize,
    window: usize,
    due: usize,
}

impl Refunds {
    pub fn new(to: Route, window: usize) -> Self {
        Self { to, parts: 0, first_window: window, window, due: 0 }
    }

    /// A part has been taken, from a link that has `need` of so many bytes under way. The window moves towards that
    /// only as parts are taken, so that of a pipe which nobody reads stays small.
    pub fn take(&mut self, len: usize, need: usize) {
        let (cost, before) = (cost(len), self.window);
        self.window = need
            .max(self.first_window)
            .clamp(before.saturating_sub(cost), before.saturating_add(GROWTH.saturating_mul(cost)));
        (self.parts, self.due) = (self.parts + 1, self.due + cost + self.window - before);
        if self.due >= (self.to.first_credit() / PORTIONS[0]).max(self.window / PORTIONS[1]) {
            self.to.feed_back(MORE, self.parts, mem::take(&mut self.due) as u64);
        }
    }
}

impl Drop for Refunds {
    fn drop(&mut self) {
        self.to.feed_back(END, self.parts, 0);
    }
}
