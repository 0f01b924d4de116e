//! The order of long accesses to a window, under loom.
//!
//! Loom cannot watch a `memcpy`. So each test runs a real piece of a copy to learn which fence it ends with, and then
//! has a relaxed access and that fence stand for the piece.

use std::sync::atomic::Ordering::{self, Relaxed};

use loom::{
    sync::{
        Arc,
        atomic::{AtomicU64, fence},
    },
    thread,
};

use super::{
    Region, WindowSegment,
    copy::OUTGROWS_CACHES,
    ordering::{ELEMENT_LOAD, ELEMENT_STORE, LAST_FENCE},
};

const PIECE: usize = 4096;

/// For a piece of a copy that goes through the caches, and of one that goes past them.
fn fences_after(piece: impl Fn(&WindowSegment, Region, usize)) -> [Option<Ordering>; 2] {
    let zeros = || Region::zeroed(PIECE, 8).unwrap();
    [2 * PIECE, OUTGROWS_CACHES].map(|whole| {
        LAST_FENCE.set(None);
        piece(&WindowSegment::writable(zeros(), 8), zeros(), whole);
        LAST_FENCE.get()
    })
}

fn fences_after_put() -> [Option<Ordering>; 2] {
    fences_after(|segment, own, whole| segment.destination(0..PIECE, None).copy_piece(0, &own.view(), whole))
}

fn fences_after_get() -> [Option<Ordering>; 2] {
    fences_after(|segment, mut own, whole| own.copy_piece(0, &segment.source(0..PIECE).view(), whole))
}

/// Runs a piece on another thread, and waits for its completion.
fn in_executor<T: 'static>(word: &Arc<AtomicU64>, access: fn(&AtomicU64) -> T, order: Option<Ordering>) -> T {
    let word = word.clone();
    let piece = move || (access(&word), order.map(fence)).0;
    thread::spawn(piece).join().unwrap()
}

fn put(word: &Arc<AtomicU64>, order: Option<Ordering>) {
    in_executor(word, |word| word.store(1, Relaxed), order);
}

fn two_words() -> [Arc<AtomicU64>; 2] {
    [(); 2].map(|()| Arc::new(AtomicU64::new(0)))
}

#[test]
fn whoever_sees_a_flag_that_follows_a_long_put_sees_the_put() {
    for order in fences_after_put() {
        loom::model(move || {
            let [data, flag] = two_words();
            let (seen_data, seen_flag) = (data.clone(), flag.clone());
            let reader = thread::spawn(move || seen_flag.load(ELEMENT_LOAD) <= seen_data.load(Relaxed));
            put(&data, order);
            flag.store(1, ELEMENT_STORE);
            assert!(reader.join().unwrap());
        });
    }
}

#[test]
fn of_two_ranks_that_make_a_long_put_and_then_get_one_sees_the_others() {
    for order in fences_after_put() {
        loom::model(move || {
            let [first, second] = two_words();
            let put_then_get = move |own: &Arc<AtomicU64>, other: &AtomicU64| {
                put(own, order);
                other.load(Relaxed)
            };
            let (own, other) = (second.clone(), first.clone());
            let neighbour = thread::spawn(move || put_then_get(&own, &other));
            assert_ne!(put_then_get(&first, &second) + neighbour.join().unwrap(), 0);
        });
    }
}

#[test]
fn what_follows_a_long_get_that_saw_a_flag_sees_the_data_before_the_flag() {
    for order in fences_after_get() {
        loom::model(move || {
            let [data, flag] = two_words();
            let (written_data, written_flag) = (data.clone(), flag.clone());
            let writer = thread::spawn(move || {
                written_data.store(1, Relaxed);
                written_flag.store(1, ELEMENT_STORE);
            });
            assert!(in_executor(&flag, |flag| flag.load(Relaxed), order) <= data.load(Relaxed));
            writer.join().unwrap();
        });
    }
}
