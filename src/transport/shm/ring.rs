//! A queue of frames from one process to another, with a doorbell each way.
//!
//! There is one [`Producer`] and one [`Consumer`]. Frame `n` lies in slot `n % slots`, whose first word is its stamp:
//! the frame's number and lengths. So a small frame and the news of it share one cache line. A payload that does not
//! fit its slot lies in the spill area, at a position that both ends work out alike.
//!
//! A slot, and the spill bytes of its frame, belong to the producer until it stores the stamp, then to the consumer
//! until it stores its counters. Only stamps, counters and flags are touched by both.

use std::{io, sync::atomic::Ordering};

use crate::{
    memory::CACHE_LINE,
    transport::{Flow, corrupt},
};

/// Two cache lines, because processors fetch them in pairs. Each control word has that much to itself.
pub const SLOT: usize = 128;
const STAMP: usize = 8;

/// How much of a payload is prefetched. The processor finds the rest by itself.
const PREFETCHED: usize = 2 << 10;

/// The consumer's processor fetches some slots ahead too, and so would take back one that was claimed earlier.
const SLOTS_AHEAD: u64 = 2;

const CONSUMED_FRAMES: usize = 0;
const CONSUMED_SPILL: usize = 8;
const CONSUMER_ASLEEP: usize = SLOT;
const PRODUCER_ASLEEP: usize = 2 * SLOT;
const FIRST_SLOT: usize = 3 * SLOT;

/// The memory of a ring, addressed by offset and zeroed at first. Tests put a model of it under loom.
pub trait Memory {
    /// A power of two.
    const SLOTS: usize;

    const SPILL_AT: usize = FIRST_SLOT + Self::SLOTS * SLOT;

    /// The length of the spill area: a power of two, and at least the window.
    fn spill_len(&self) -> usize;
    /// The most spill bytes that are under way, and so ahead of a new frame.
    fn window(&self) -> usize;
    /// Half of the window fits an empty ring wherever its position stands.
    fn max_payload(&self) -> usize {
        self.window() / 2
    }

    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
    fn swap(&self, offset: usize, value: u64) -> u64;
    fn full_fence();

    /// Starts to bring a cache line to this core. Only a hint.
    fn prefetch(&self, _offset: usize, _for_writing: bool) {}

    /// # Safety
    /// The bytes belong to the caller for as long as it uses the slice.
    unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8];

    /// # Safety
    /// As for `bytes`.
    #[expect(clippy::mut_from_ref, reason = "the ring hands out each byte to one end at a time")]
    unsafe fn bytes_mut(&self, offset: usize, len: usize) -> &mut [u8];
}

/// How far one end has come.
#[derive(Clone, Copy, Default)]
struct Position {
    frames: u64,
    spill: u64,
}

impl Position {
    fn slot<M: Memory>(self) -> usize {
        FIRST_SLOT + self.frames as usize % M::SLOTS * SLOT
    }

    /// Never zero in the first lap, and never the same in two laps in a row.
    fn mark(self) -> u32 {
        (self.frames + 1) as u32
    }

    /// The offset of the payload of the frame at this position, and the position after that frame.
    fn place<M: Memory>(self, memory: &M, header: usize, payload: usize) -> (usize, Self) {
        let next = Self { frames: self.frames + 1, ..self };
        if STAMP + header + payload <= SLOT {
            return (self.slot::<M>() + STAMP + header, next);
        }
        let area = memory.spill_len() as u64;
        let within = |position: u64| position & (area - 1);
        let wraps = within(self.spill) + payload as u64 > area;
        let start = if wraps { self.spill.next_multiple_of(area) } else { self.spill };
        let spill = start + payload.next_multiple_of(CACHE_LINE) as u64;
        (M::SPILL_AT + within(start) as usize, Self { spill, ..next })
    }
}

fn prefetch_payload<M: Memory>(memory: &M, offset: usize, len: usize, for_writing: bool) {
    for line in (offset..offset + len.min(PREFETCHED)).step_by(CACHE_LINE) {
        memory.prefetch(line, for_writing);
    }
}

/// Clears the other end's flag, and says whether it was asleep and so must be woken.
fn take_sleeper<M: Memory>(memory: &M, flag: usize) -> bool {
    // Fence "doorbell", publisher's half: either the sleeper sees what was published, or this sees its flag.
    M::full_fence();
    memory.load(flag, Ordering::Relaxed) != 0 && memory.swap(flag, 0) != 0
}

fn announce_sleep<M: Memory>(memory: &M, flag: usize) {
    memory.swap(flag, 1);
    // Fence "doorbell", sleeper's half.
    M::full_fence();
}

pub struct Producer<M> {
    memory: M,
    at: Position,
    /// The consumer's position when last read. Reading it costs a cache miss, so only a full ring does.
    consumed: Position,
    /// Where the last frame that did not fit would have ended. It may still be waiting after a smaller one got in.
    refused: Option<Position>,
}

impl<M: Memory> Producer<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, at: Position::default(), consumed: Position::default(), refused: None }
    }

    /// Has `fill` write a payload of `len` bytes. Returns false if the ring is full. Follow it with [`Self::must_wake`].
    #[inline(always)]
    pub fn push(&mut self, header: &[u8], len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        assert!(header.len() <= SLOT - STAMP && len <= self.memory.max_payload());
        let (offset, next) = self.at.place(&self.memory, header.len(), len);
        if !self.reaches(next) {
            self.refused = Some(next);
            return false;
        }
        let slot = self.at.slot::<M>();
        // SAFETY: the consumer is done with everything before `next`, less one lap, and sees nothing before the stamp.
        unsafe {
            fill(self.memory.bytes_mut(offset, len));
            self.memory.bytes_mut(slot + STAMP, header.len()).copy_from_slice(header);
        }
        let stamp = u64::from(self.at.mark()) << 32 | (header.len() as u64) << 24 | len as u64;
        // Release "frame".
        self.memory.store(slot, stamp, Ordering::Release);
        self.at = next;
        true
    }

    /// Takes the place of another such frame out of the consumer's cache now, so that its push need not wait for that.
    pub fn expect_more(&self, header: usize, payload: usize) {
        // The consumer is watching the very next slot, and would take that straight back.
        self.memory.prefetch(Position { frames: self.at.frames + SLOTS_AHEAD, ..self.at }.slot::<M>(), true);
        if STAMP + header + payload > SLOT {
            prefetch_payload(&self.memory, self.at.place(&self.memory, header, payload).0, payload, true);
        }
    }

    /// Whether the consumer has left room up to `end`.
    fn reaches(&mut self, end: Position) -> bool {
        let window = self.memory.window() as u64;
        let fits = |consumed: Position| {
            end.frames.wrapping_sub(consumed.frames) <= M::SLOTS as u64
                && end.spill.wrapping_sub(consumed.spill) <= window
        };
        if !fits(self.consumed) {
            // Acquire "room".
            let [frames, spill] = [CONSUMED_FRAMES, CONSUMED_SPILL].map(|at| self.memory.load(at, Ordering::Acquire));
            self.consumed = Position { frames, spill };
        }
        fits(self.consumed)
    }

    /// Whether the consumer sleeps, and this end has the duty to wake it.
    pub fn must_wake(&self) -> bool {
        take_sleeper(&self.memory, CONSUMER_ASLEEP)
    }

    /// Asks to be woken when there is room, if a push has found none. Returns false if there is room already.
    pub fn try_sleep(&mut self) -> bool {
        let Some(end) = self.refused else { return true };
        announce_sleep(&self.memory, PRODUCER_ASLEEP);
        self.refused = (!self.reaches(end)).then_some(end);
        self.refused.is_some()
    }

    pub fn stay_awake(&self) {
        self.memory.swap(PRODUCER_ASLEEP, 0);
    }
}

pub struct Consumer<M> {
    memory: M,
    at: Position,
}

impl<M: Memory> Consumer<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, at: Position::default() }
    }

    /// The lengths of the next frame's header and payload, if it has come.
    fn peek(&self) -> Option<(usize, usize)> {
        // Acquire "frame".
        let stamp = self.memory.load(self.at.slot::<M>(), Ordering::Acquire);
        ((stamp >> 32) as u32 == self.at.mark())
            .then_some((usize::from((stamp >> 24) as u8), stamp as usize & 0xff_ffff))
    }

    /// Shows frames to `deliver` until it pauses or about `budget` bytes have passed, and returns how many did.
    /// If any, follow it with [`Self::must_wake`].
    pub fn drain(&mut self, budget: usize, mut deliver: impl FnMut(&[u8], &[u8]) -> Flow) -> io::Result<usize> {
        let mut moved = 0;
        while let Some((header, payload)) = self.peek() {
            if header > SLOT - STAMP || payload > self.memory.max_payload() {
                return Err(corrupt("it wrote a frame longer than its ring allows"));
            }
            let (offset, next) = self.at.place(&self.memory, header, payload);
            let slot = self.at.slot::<M>();
            // It arrives while the header is matched.
            prefetch_payload(&self.memory, offset, payload, false);
            // SAFETY: the stamp gave these bytes to the consumer, and the counters below give them back.
            let flow = unsafe { deliver(self.memory.bytes(slot + STAMP, header), self.memory.bytes(offset, payload)) };
            self.at = next;
            // Release "room".
            self.memory.store(CONSUMED_SPILL, next.spill, Ordering::Release);
            self.memory.store(CONSUMED_FRAMES, next.frames, Ordering::Release);
            moved += SLOT + payload;
            if flow == Flow::Pause || moved >= budget {
                break;
            }
        }
        Ok(moved)
    }

    /// As `drain`, for the next frame alone, and only if it has that header. Says whether it had.
    pub fn take_if(&mut self, header: &[u8], mut take: impl FnMut(&[u8])) -> bool {
        let fits = self.peek().is_some_and(|(len, _)| len == header.len() && len <= SLOT - STAMP);
        let take = |_: &[u8], payload: &[u8]| {
            take(payload);
            Flow::Pause
        };
        // SAFETY: the stamp has given the slot to the consumer.
        fits && unsafe { self.memory.bytes(self.at.slot::<M>() + STAMP, header.len()) } == header
            && self.drain(0, take).is_ok()
    }

    /// Starts to fetch the next frame, in case it has come.
    pub fn expect_more(&self) {
        self.memory.prefetch(self.at.slot::<M>(), false);
    }

    pub fn is_empty(&self) -> bool {
        self.peek().is_none()
    }

    /// Whether the producer sleeps, and this end has the duty to wake it.
    pub fn must_wake(&self) -> bool {
        take_sleeper(&self.memory, PRODUCER_ASLEEP)
    }

    /// Asks to be woken by the next frame. Returns false if one is here already.
    pub fn try_sleep(&self) -> bool {
        announce_sleep(&self.memory, CONSUMER_ASLEEP);
        self.is_empty()
    }

    pub fn stay_awake(&self) {
        self.memory.swap(CONSUMER_ASLEEP, 0);
    }
}
