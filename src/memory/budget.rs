//! How much memory a rank may still take.
//!
//! The kernel grants far more than a cgroup may fill, and kills the process that fills it. So under such a limit, an
//! allocation of new pages is refused unless the group has room for them.

use std::sync::{Mutex, Weak};

use super::{Region, pool::Holder};
use crate::{
    sync::lock,
    sys::{
        cgroup::{Cgroup, Memory},
        host,
    },
};

/// Anything smaller is always granted: the heap probably has it at hand.
const SMALLEST_REFUSED: usize = 64 << 10;
/// Asking the kernel takes about 100 µs, so up to this share of the limit is granted between two questions.
const UNASKED_SHARE: usize = 16;
/// The share of the limit that is left for page tables, socket buffers and small allocations.
const SPARE_SHARE: usize = 64;

pub(super) struct Budget {
    host: Memory,
    /// `None` unless it allows less than the host has.
    cgroup: Option<Cgroup>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What may be granted before the kernel is asked again.
    unasked: usize,
    /// Heap memory and its length. The kernel counts it only as it is filled.
    granted: Vec<(Weak<dyn Holder>, usize)>,
}

impl Budget {
    pub fn new(cgroup: Cgroup) -> Self {
        let host = host::memory();
        let is_limited = cgroup.limit(host) < host.ram + host.swap;
        Self { host, cgroup: is_limited.then_some(cgroup), state: Mutex::default() }
    }

    pub fn is_limited(&self) -> bool {
        self.cgroup.is_some()
    }

    /// Whether the host could, if it held nothing else.
    pub fn could_hold(&self, len: usize) -> bool {
        len <= self.host.ram + self.host.swap
    }

    /// Whether `len` new bytes can be filled, beside those that are in use `in_arena`.
    pub fn grants(&self, len: usize, in_arena: impl FnOnce() -> usize) -> bool {
        let Some(cgroup) = self.cgroup.as_ref().filter(|_| len >= SMALLEST_REFUSED) else {
            return self.could_hold(len);
        };
        let state = &mut *lock(&self.state);
        if let Some(left) = state.unasked.checked_sub(len) {
            state.unasked = left;
            return true;
        }
        state.granted.retain(|(holder, _)| holder.strong_count() > 0);
        let promised = in_arena() + state.granted.iter().map(|(_, len)| len).sum::<usize>();
        let limit = cgroup.limit(self.host);
        let left = cgroup.room(self.host, promised).min(limit).saturating_sub(limit / SPARE_SHARE).checked_sub(len);
        // Only half, since others in the group allocate too.
        state.unasked = left.map_or(0, |left| (left / 2).min(limit / UNASKED_SHARE));
        left.is_some()
    }

    /// Counts heap memory that was granted, for as long as it lives.
    pub fn count(&self, region: &Region) {
        if self.is_limited() && region.len() >= SMALLEST_REFUSED {
            lock(&self.state).granted.extend(region.watch().map(|holder| (holder, region.len())));
        }
    }
}
