//! What puts one access to a window before the next, on processors that would reorder them.
//!
//! A long access goes a piece at a time, on whichever threads drive the executor. Its lock orders the pieces before the
//! completion only for this process. So each piece ends with a fence of its own, as a short access does.

use std::sync::atomic::{self, Ordering};

/// One element may be a flag for earlier writes, which other threads have made on the caller's behalf.
pub const ELEMENT_STORE: Ordering = Ordering::Release;
pub const ELEMENT_LOAD: Ordering = Ordering::SeqCst;

/// Every rank sees the write before anything that follows it, reads too.
#[inline]
pub fn after_write() {
    fence(Ordering::SeqCst);
}

/// The read sees nothing that follows it.
#[inline]
pub fn after_read() {
    fence(Ordering::Acquire);
}

#[inline(always)]
fn fence(order: Ordering) {
    #[cfg(test)]
    LAST_FENCE.set(Some(order));
    atomic::fence(order);
}

#[cfg(test)]
thread_local! {
    pub static LAST_FENCE: std::cell::Cell<Option<Ordering>> = const { std::cell::Cell::new(None) };
}
