//! What operations ask of the allocator, and what they keep.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use allhands::{Builder, Operation};
use futures::{FutureExt, SinkExt, TryStreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    DEADLINE,
    job::{Job, block_on},
};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

static BYTES_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// A TCP link gives back what it keeps for replay within four ticks of its last traffic.
pub const UNTIL_LINKS_REST: Duration = Duration::from_secs(1);

/// In MiB. Unlike resident memory, it leaves out what the allocator keeps for later.
pub fn heap_in_use() -> f64 {
    BYTES_IN_USE.load(Relaxed) as f64 / f64::from(1 << 20)
}

/// Passes on what the system's allocator has answered.
fn counted(block: *mut u8, old_len: usize, len: usize) -> *mut u8 {
    ALLOCATIONS.set(ALLOCATIONS.get() + 1);
    if !block.is_null() {
        BYTES_IN_USE.fetch_add(len.wrapping_sub(old_len), Relaxed);
    }
    block
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        counted(unsafe { System.alloc(layout) }, 0, layout.size())
    }

    // Other tests count on zeros that take no memory.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        counted(unsafe { System.alloc_zeroed(layout) }, 0, layout.size())
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        // SAFETY: as above.
        counted(unsafe { System.realloc(start, layout, len) }, layout.size(), len)
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        BYTES_IN_USE.fetch_sub(layout.size(), Relaxed);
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

#[test]
fn short_streams_and_shuffles_in_a_named_scope_leave_the_heap_flat() {
    Job::of(1).run(async |world| {
        let scope = world.scope("uploads");
        let heap_after = async |rounds: usize| {
            for _ in 0..rounds {
                let (mut writer, mut reader, mut text) = (scope.writer(0, 0), scope.reader(0, 0), String::new());
                let write = async { writer.write_all(b"short").await.and(writer.shutdown().await) };
                futures::try_join!(write, reader.read_to_string(&mut text)).unwrap();
                assert_eq!(text, "short");

                let (mut sender, receiver) = scope.shuffle::<u8>();
                futures::try_join!(sender.close(), receiver.try_collect::<Vec<_>>()).unwrap();
            }
            heap_in_use()
        };
        let (early, late) = (heap_after(2_000).await, heap_after(30_000).await);
        eprintln!("heap after 2,000 of each: {early:.2} MiB; after 32,000: {late:.2} MiB");
        // Less than 10 bytes a pipe.
        assert!(late - early < 0.5);
    });
}
