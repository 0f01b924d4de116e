//! Tests of the ring: its real two ends over a model of their memory under loom, and over a real [`Segment`].
//!
//! Loom runs one thread at a time, and panics before any access that is not ordered after a conflicting one.

use std::{cell::UnsafeCell, collections::BTreeMap, io::ErrorKind, rc::Rc, slice, sync::atomic::Ordering};

use loom::{
    sync::{Condvar, Mutex, atomic::AtomicU64},
    thread,
};

use super::{
    ring::{Consumer, Memory, Producer, SLOT},
    segment::{Lap, Segment},
};
use crate::transport::Flow;

/// The unit in which races are seen. No two frames share one.
const LINE: usize = 64;

#[derive(Clone)]
struct Model(Rc<Cells>);

struct Cells {
    words: BTreeMap<usize, AtomicU64>,
    /// The ring takes slices, so the bytes lie together, and each line has a loom cell that is touched along with it.
    bytes: UnsafeCell<[u8; Model::LEN]>,
    lines: Vec<loom::cell::UnsafeCell<()>>,
}

impl Model {
    const WINDOW: usize = 4 * LINE;
    const LEN: usize = Self::SPILL_AT + Self::WINDOW;

    fn new() -> Self {
        // The second counter is the only word that does not begin a slot's worth of bytes.
        let offsets = (0..Self::SPILL_AT).step_by(SLOT).chain([size_of::<u64>()]);
        Self(Rc::new(Cells {
            words: offsets.map(|offset| (offset, AtomicU64::new(0))).collect(),
            bytes: UnsafeCell::new([0; Self::LEN]),
            lines: (0..Self::LEN / LINE).map(|_| loom::cell::UnsafeCell::new(())).collect(),
        }))
    }

    /// Panics if the bytes are out of bounds.
    fn lines(&self, offset: usize, len: usize) -> &[loom::cell::UnsafeCell<()>] {
        if len == 0 { &[] } else { &self.0.lines[offset / LINE..(offset + len).div_ceil(LINE)] }
    }

    fn pointer(&self, offset: usize) -> *mut u8 {
        self.0.bytes.get().cast::<u8>().wrapping_add(offset)
    }
}

impl Memory for Model {
    const SLOTS: usize = 2;

    fn window(&self) -> usize {
        Self::WINDOW
    }

    fn spill_len(&self) -> usize {
        Self::WINDOW
    }

    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.0.words[&offset].load(order)
    }

    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.0.words[&offset].store(value, order);
    }

    fn swap(&self, offset: usize, value: u64) -> u64 {
        self.0.words[&offset].swap(value, Ordering::Relaxed)
    }

    fn full_fence() {
        loom::sync::atomic::fence(Ordering::SeqCst);
    }

    unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        self.lines(offset, len).iter().for_each(|line| line.with(|_| ()));
        // SAFETY: in bounds, and the caller's alone.
        unsafe { slice::from_raw_parts(self.pointer(offset), len) }
    }

    unsafe fn bytes_mut(&self, offset: usize, len: usize) -> &mut [u8] {
        self.lines(offset, len).iter().for_each(|line| line.with_mut(|_| ()));
        // SAFETY: in bounds, and the caller's alone.
        unsafe { slice::from_raw_parts_mut(self.pointer(offset), len) }
    }
}

/// The lengths of a frame's header and payload.
type Shape = (usize, usize);

/// The third frame needs the first one's slot.
const SMALL: &[Shape] = &[(9, 0), (20, 100), (1, 8), (30, 3)];
/// The third payload skips the end of the spill area, and needs the bytes of both payloads before it.
const SPILLED: &[Shape] = &[(64, 64), (9, 128), (9, 120), (64, 60)];

fn contents(number: usize, (header, payload): Shape) -> (Vec<u8>, Vec<u8>) {
    let mut random = fastrand::Rng::with_seed(number as u64);
    let mut frame = (vec![0; header], vec![0; payload]);
    random.fill(&mut frame.0);
    random.fill(&mut frame.1);
    frame
}

/// One end of a ring, and how far it has come through a list of frames.
struct End<'a, E> {
    end: E,
    shapes: &'a [Shape],
    done: usize,
}

type Sender<'a, M> = End<'a, Producer<M>>;
type Receiver<'a, M> = End<'a, Consumer<M>>;

fn ends<M: Memory + Clone>(memory: M, shapes: &[Shape]) -> (Sender<'_, M>, Receiver<'_, M>) {
    (End { end: Producer::new(memory.clone()), shapes, done: 0 }, End { end: Consumer::new(memory), shapes, done: 0 })
}

impl<E> End<'_, E> {
    fn is_finished(&self) -> bool {
        self.done == self.shapes.len()
    }
}

impl<M: Memory> Sender<'_, M> {
    /// Says whether there was a next frame, and room for it.
    fn push(&mut self) -> bool {
        let Some(&shape) = self.shapes.get(self.done) else { return false };
        let (header, payload) = contents(self.done, shape);
        let pushed = self.end.push(&header, payload.len(), |place| place.copy_from_slice(&payload));
        self.done += usize::from(pushed);
        pushed
    }

    fn fill(&mut self) {
        while self.push() {}
    }
}

impl<M: Memory> Receiver<'_, M> {
    /// Checks each frame that it takes, and says whether there was any.
    fn drain(&mut self, budget: usize) -> bool {
        let check = |header: &[u8], payload: &[u8]| {
            let expected = contents(self.done, self.shapes[self.done]);
            assert!(header == expected.0 && payload == expected.1, "frame {} differs", self.done);
            self.done += 1;
            Flow::Continue
        };
        self.end.drain(budget, check).unwrap() > 0
    }
}

/// Lets both ends go as far as they can side by side, from a ring that is empty and from one that is full.
///
/// Nobody looks for sleepers here: the fences of that would hide a missing acquire or release.
fn race(shapes: &'static [Shape]) {
    for full in [false, true] {
        loom::model(move || {
            let (mut sender, mut receiver) = ends(Model::new(), shapes);
            if full {
                sender.fill();
            }
            let receiving = thread::spawn(move || {
                receiver.drain(usize::MAX);
                receiver
            });
            let sending = thread::spawn(move || {
                sender.fill();
                sender
            });
            let (mut sender, mut receiver) = (sending.join().unwrap(), receiving.join().unwrap());
            while receiver.drain(usize::MAX) | sender.push() {}
            assert!(receiver.is_finished());
        });
    }
}

#[test]
fn small_frames_arrive_whole_and_in_order_as_slots_are_reused() {
    race(SMALL);
}

#[test]
fn spilled_frames_arrive_whole_and_in_order_as_the_spill_area_wraps() {
    race(SPILLED);
}

#[test]
fn a_consumer_that_falls_asleep_as_a_frame_comes_is_woken() {
    loom::model(|| {
        let (mut sender, receiver) = ends(Model::new(), SMALL);
        let asleep = thread::spawn(move || receiver.end.try_sleep());
        assert!(sender.push());
        let woken = sender.end.must_wake();
        assert!(!asleep.join().unwrap() || woken);
    });
}

#[test]
fn a_producer_that_falls_asleep_as_room_is_made_is_woken() {
    for shapes in [SMALL, SPILLED] {
        loom::model(move || {
            let (mut sender, mut receiver) = ends(Model::new(), shapes);
            sender.fill();
            let asleep = thread::spawn(move || sender.end.try_sleep());
            assert!(receiver.drain(usize::MAX));
            let woken = receiver.end.must_wake();
            assert!(!asleep.join().unwrap() || woken);
        });
    }
}

/// Stays rung until it is heard, as a socket stays readable. Loom reports a wait that never ends as a deadlock.
#[derive(Default)]
struct Doorbell {
    rung: Mutex<bool>,
    changed: Condvar,
}

impl Doorbell {
    fn ring(&self) {
        *self.rung.lock().unwrap() = true;
        self.changed.notify_one();
    }

    fn wait(&self) {
        let mut rung = self.rung.lock().unwrap();
        while !*rung {
            rung = self.changed.wait(rung).unwrap();
        }
        *rung = false;
    }
}

#[test]
fn ends_that_sleep_whenever_they_can_still_pass_every_frame() {
    let mut model = loom::model::Builder::new();
    // Each further preemption multiplies the time that this takes.
    model.preemption_bound = Some(2);
    model.check(|| {
        let (mut sender, mut receiver) = ends(Model::new(), &SPILLED[..3]);
        let (data, room) = (Rc::new(Doorbell::default()), Rc::new(Doorbell::default()));
        let bells = (data.clone(), room.clone());
        let sending = thread::spawn(move || {
            let (data, room) = bells;
            while !sender.is_finished() {
                if !sender.push() {
                    if sender.end.try_sleep() {
                        room.wait();
                    }
                    sender.end.stay_awake();
                } else if sender.end.must_wake() {
                    data.ring();
                }
            }
        });
        while !receiver.is_finished() {
            if !receiver.drain(usize::MAX) {
                if receiver.end.try_sleep() {
                    data.wait();
                }
                receiver.end.stay_awake();
            } else if receiver.end.must_wake() {
                room.ring();
            }
        }
        sending.join().unwrap();
        assert!(receiver.end.is_empty());
    });
}

fn segment(lap: Lap) -> Segment {
    Segment::create(lap).unwrap().0
}

#[test]
fn a_producer_is_woken_for_a_refused_frame_though_a_smaller_one_got_in_since() {
    let (mut sender, mut receiver) = ends(segment(Lap::Long), &const { [(9, Lap::Long.window() / 2); 3] });
    sender.fill();
    assert!(!sender.is_finished() && sender.end.push(&[0], 0, |_| ()));
    assert!(sender.end.try_sleep());
    assert!(receiver.drain(1));
    assert!(receiver.end.must_wake());
}

#[test]
fn a_stamp_with_impossible_lengths_is_an_error() {
    let first_slot = Segment::SPILL_AT - Segment::SLOTS * SLOT;
    for (header, payload) in [(121, 0), (0xff, 0), (1, Lap::Short.window() as u64 / 2 + 1), (1, 0xff_ffff)] {
        let segment = segment(Lap::Short);
        segment.store(first_slot, 1 << 32 | header << 24 | payload, Ordering::Release);
        let outcome = Consumer::new(segment).drain(usize::MAX, |_, _| panic!("a corrupt frame was delivered"));
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::InvalidData);
    }
}

#[test]
fn frames_of_random_sizes_arrive_whole_and_in_order_over_many_laps() {
    let mut random = fastrand::Rng::with_seed(1);
    // From runs that fill the slots first to runs that fill the spill area first.
    let runs = |lap: Lap| [SLOT, 4 << 10, lap.window() / 2].map(|longest| (lap, longest));
    for (lap, longest) in [Lap::Short, Lap::Long].into_iter().flat_map(runs) {
        let mut shape = || (random.usize(0..=120), random.usize(0..=longest + longest / 8).min(longest));
        let shapes = Vec::from_iter((0..(10 * Segment::SLOTS).min((64 << 20) / longest)).map(|_| shape()));
        let (mut sender, mut receiver) = ends(segment(lap), &shapes);
        while !receiver.is_finished() {
            sender.fill();
            assert!(receiver.drain(random.usize(1..=64 * longest)), "an empty ring refused frame {}", sender.done);
        }
        assert!(receiver.end.is_empty());
    }
}
