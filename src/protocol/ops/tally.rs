//! How far an operation has come.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

/// A live count of an operation's payload bytes on this rank. From [`Operation::progress`](crate::Operation::progress).
///
/// A send counts what it has sent. Every other operation counts what it has received.
#[derive(Clone, Debug)]
pub struct Progress(Arc<Meter>);

#[derive(Debug)]
struct Meter {
    done: AtomicU64,
    total: AtomicU64,
}

/// No message is this long.
const UNKNOWN: u64 = u64::MAX;

impl Progress {
    pub(crate) fn new(done: usize, total: Option<usize>) -> Self {
        let total = total.map_or(UNKNOWN, |total| total as u64);
        Self(Arc::new(Meter { done: (done as u64).into(), total: total.into() }))
    }

    /// The bytes moved so far. After a success it equals the total.
    pub fn done(&self) -> u64 {
        self.0.done.load(Ordering::Relaxed)
    }

    /// The bytes to be moved, or `None` until this rank knows.
    pub fn total(&self) -> Option<u64> {
        Some(self.0.total.load(Ordering::Relaxed)).filter(|&total| total != UNKNOWN)
    }
}

/// The figures behind a [`Progress`]. They cost no allocation until someone asks.
#[derive(Default)]
pub struct Tally {
    done: usize,
    total: usize,
    /// Messages whose lengths are yet to be added to the total.
    unsized_messages: usize,
    watcher: Option<Progress>,
}

impl Tally {
    /// Starts again, with a total of `bytes` plus the lengths of `messages`.
    pub fn expect(&mut self, bytes: usize, messages: usize) {
        (self.done, self.total, self.unsized_messages) = (0, bytes, messages);
        self.publish();
    }

    pub fn size(&mut self, len: usize) {
        if self.unsized_messages > 0 {
            self.unsized_messages -= 1;
            self.total = self.total.saturating_add(len);
            self.publish();
        }
    }

    pub fn advance(&mut self, bytes: usize) {
        self.done = self.done.saturating_add(bytes);
        self.publish();
    }

    pub fn total(&self) -> usize {
        self.total
    }

    /// The bytes done, and the total if it is known.
    pub fn figures(&self) -> (usize, Option<usize>) {
        (self.done, (self.unsized_messages == 0).then_some(self.total))
    }

    /// Returns how much of the total had not been counted.
    pub fn finish(&mut self) -> usize {
        let rest = self.total.saturating_sub(self.done);
        (self.done, self.unsized_messages) = (self.total, 0);
        self.publish();
        rest
    }

    pub fn watch(&mut self) -> Progress {
        let progress = self.watcher.get_or_insert_with(|| Progress::new(0, None)).clone();
        self.publish();
        progress
    }

    fn publish(&self) {
        if let Some(Progress(meter)) = &self.watcher {
            meter.total.store(if self.unsized_messages == 0 { self.total as u64 } else { UNKNOWN }, Ordering::Relaxed);
            meter.done.store(self.done.min(self.total) as u64, Ordering::Relaxed);
        }
    }
}
