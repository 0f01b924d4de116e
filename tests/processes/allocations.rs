//! What a small message asks of the allocator.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use allhands::{Builder, Operation};
use futures::FutureExt;

use crate::{DEADLINE, job::block_on};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    // Other tests count on zeros that take no memory.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.realloc(start, layout, len) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

pub fn finish<T>(mut operation: Operation<T>) -> T {
    let start = std::time::Instant::now();
    loop {
        match (&mut operation).now_or_never() {
            Some(result) => return result.unwrap(),
            None => assert!(start.elapsed() < DEADLINE),
        }
    }
}

#[test]
fn small_sends_into_buffers_allocate_nothing_once_they_are_under_way() {
    let job = block_on(Builder::new().transports(["shm"]).local(2)).unwrap();
    let mut target = vec![0u64; 100];
    // Enough that credit goes back several times.
    let mut allocations_of_many = || {
        let before = ALLOCATIONS.get();
        for round in 0..20_000 {
            let (from, len) = (round % 2, 1 + round % 99);
            let receive = job[1 - from].recv_into(from, 0, std::mem::take(&mut target));
            finish(job[from].send(1 - from, 0, &[round as u64; 100][..len]));
            target = finish(receive).0;
            assert_eq!(target[len - 1], round as u64);
        }
        ALLOCATIONS.get() - before
    };
    allocations_of_many();
    assert_eq!(allocations_of_many(), 0);
}
