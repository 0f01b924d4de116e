//! Moving memory that is sent again and again onto huge pages.
//!
//! Before the kernel copies from a process or sends its memory, it pins each page, which takes longer than the copy.
//! It pins a huge page at once. But making one costs what first touching its memory did: as much as four sends save, or
//! fifty in a virtual machine whose host has to supply the memory. So that cost is measured, and is paid for a buffer only
//! once its sends would have saved as much.

use std::{
    collections::VecDeque,
    fs::File,
    io, mem,
    ops::Range,
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use super::Span;
use crate::sys::host::{HUGE_PAGE, page_size};

/// About what a send saves on each huge page.
const SAVING: Duration = Duration::from_micros(100);
/// A program that sends a buffer only a few times would pay and never gain, and a service loses little by the wait.
const FEWEST_USES: usize = 16;
/// A step that was preempted does not put off the next for longer than this. After as many uses a buffer is also looked
/// at again, since its address may be another's by then.
const MOST_USES: usize = 256;
/// The longest that one send waits, but for its last page. Those after it go on from there.
const LONGEST_WAIT: Duration = Duration::from_millis(10);
const MOST_BUFFERS: usize = 64;

#[derive(Default)]
struct Buffer {
    /// The addresses of the huge pages that would lie within it, and how many bytes of those have been tried.
    pages: Range<usize>,
    tried: usize,
    /// All have been, at least once.
    is_collapsed: bool,
    /// Its sends under way and its collapse, and the bytes that have arrived since it last had none.
    users: usize,
    unsettled: usize,
    /// A use is as many bytes as it has. Sends that overlap count as one use at most.
    sent: usize,
}

/// The long buffers that were last sent from. It knows only their addresses.
#[derive(Default)]
pub struct ReusedBuffers {
    /// The latest first.
    buffers: VecDeque<Buffer>,
    /// How many uses pay for a huge page, as last measured.
    price: usize,
}

fn pages_within(data: &Span) -> Option<Range<usize>> {
    let start = data.is_contiguous().then(|| data.address())?;
    Some(start.next_multiple_of(HUGE_PAGE)..(start + data.len()) / HUGE_PAGE * HUGE_PAGE).filter(|it| !it.is_empty())
}

impl ReusedBuffers {
    /// A send of `data` begins. Says whether huge pages have been asked for there.
    pub fn begin_send(&mut self, data: &Span) -> bool {
        let (Some(pages), buffers) = (pages_within(&data.whole()), &mut self.buffers) else { return false };
        let known = buffers.iter().position(|buffer| buffer.pages == pages).and_then(|place| buffers.remove(place));
        let buffer = known.unwrap_or(Buffer { pages, ..Buffer::default() });
        buffers.truncate(MOST_BUFFERS - 1);
        buffers.push_front(Buffer { users: buffer.users + 1, ..buffer });
        buffers[0].is_collapsed
    }

    /// That send has ended. A collapse begins only now, since the kernel does not move a page that is pinned.
    pub fn end_send(&mut self, data: &Span, has_arrived: bool) -> Option<Collapse> {
        let whole = data.whole();
        let pages = pages_within(&whole)?;
        let buffer = self.buffers.iter_mut().find(|buffer| buffer.pages == pages)?;
        buffer.users = buffer.users.saturating_sub(1);
        buffer.unsettled = whole.len().min(buffer.unsettled + if has_arrived { data.len() } else { 0 });
        if buffer.users > 0 || !has_arrived {
            return None;
        }
        buffer.sent += mem::take(&mut buffer.unsettled);
        let uses = buffer.sent / whole.len();
        if uses < if buffer.is_collapsed { MOST_USES } else { self.price.max(FEWEST_USES) } {
            return None;
        }
        buffer.users += 1;
        let (start, len) = (pages.start + buffer.tried - whole.address(), pages.len() - buffer.tried);
        // Twice, so that a page which is a little dearer than the last does not end it.
        Some(Collapse {
            rest: whole.slice(start..start + len),
            pages,
            tried: buffer.tried,
            budget: 2 * uses,
            price: 0,
            spent: Duration::ZERO,
        })
    }

    pub fn end_collapse(&mut self, Collapse { pages, tried, price, .. }: Collapse) {
        // A page that was huge already, or could not become so, says nothing of the price.
        if price > 0 {
            self.price = price.min(MOST_USES);
        }
        let Some(buffer) = self.buffers.iter_mut().find(|buffer| buffer.pages == pages) else { return };
        (buffer.users, buffer.tried) = (buffer.users.saturating_sub(1), tried);
        if tried == pages.len() {
            (buffer.is_collapsed, buffer.tried, buffer.sent) = (true, 0, 0);
        }
    }
}

/// Memory that is to become huge pages, one at each step. Its bytes and addresses stay as they are.
pub struct Collapse {
    rest: Span,
    /// As in its [`Buffer`].
    pages: Range<usize>,
    tried: usize,
    /// The most that a page may cost, and what the last one did, in uses.
    budget: usize,
    price: usize,
    spent: Duration,
}

impl Collapse {
    pub fn is_finished(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn step(&mut self) {
        let began = Instant::now();
        let outcome = collapse(&self.rest[..HUGE_PAGE]);
        self.record(outcome, began.elapsed());
    }

    fn record(&mut self, outcome: io::Result<()>, took: Duration) {
        (self.tried, self.price) = (self.tried + HUGE_PAGE, took.div_duration_f32(SAVING) as usize);
        self.spent += took;
        // Only a page that is busy says nothing about the next.
        if outcome.is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
            self.tried = self.pages.len();
        }
        let goes_on = self.tried < self.pages.len() && self.price <= self.budget && self.spent < LONGEST_WAIT;
        self.rest = if goes_on { self.rest.slice(HUGE_PAGE..self.rest.len()) } else { Span::default() };
    }
}

fn collapse(page: &[u8]) -> io::Result<()> {
    /// `MADV_COLLAPSE`, from Linux 6.1. It leaves no setting behind.
    const COLLAPSE: libc::c_int = 25;
    if !is_private_and_resident(page)? {
        return Err(io::ErrorKind::Unsupported.into());
    }
    // SAFETY: the bytes are allocated, and no thread can see a change in them.
    let outcome = unsafe { libc::madvise(page.as_ptr().cast_mut().cast(), page.len(), COLLAPSE) };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Anything else would take more memory as a huge page: what is untouched, a file's, or shared with a forked child.
fn is_private_and_resident(bytes: &[u8]) -> io::Result<bool> {
    const PRESENT: u64 = 1 << 63;
    const FILE_OR_SHARED: u64 = 1 << 61;
    const EXCLUSIVE: u64 = 1 << 56;
    let mut entries = vec![0u64; bytes.len() / page_size()];
    let offset = bytes.as_ptr().addr() / page_size() * size_of::<u64>();
    File::open("/proc/self/pagemap")?.read_exact_at(bytemuck::cast_slice_mut(&mut entries), offset as u64)?;
    Ok(entries.iter().all(|entry| entry & (PRESENT | FILE_OR_SHARED | EXCLUSIVE) == PRESENT | EXCLUSIVE))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Region;

    /// Long enough that the allocator maps it afresh.
    const LEN: usize = 64 << 20;

    /// Sends `data` so many times, on a host where a huge page takes so many µs. Returns the numbers of the sends that
    /// made any, with how many, and the number of the first that was told of them.
    fn sends(
        buffers: &mut ReusedBuffers,
        data: &Span,
        count: usize,
        micros: u64,
    ) -> (Vec<(usize, usize)>, Option<usize>) {
        let (mut made, mut first_told) = (Vec::new(), None);
        for number in 1..=count {
            first_told = first_told.or(buffers.begin_send(data).then_some(number));
            let (Some(mut collapse), mut pages) = (buffers.end_send(data, true), 0) else { continue };
            while !collapse.is_finished() {
                collapse.record(Ok(()), Duration::from_micros(micros));
                pages += 1;
            }
            buffers.end_collapse(collapse);
            made.push((number, pages));
        }
        (made, first_told)
    }

    fn aligned(len: usize) -> Region {
        Region::zeroed(len, HUGE_PAGE).unwrap()
    }

    #[test]
    fn where_huge_pages_are_cheap_a_buffer_gets_them_at_its_sixteenth_send_in_bounded_parts() {
        let data = Span::from(aligned(66 * HUGE_PAGE).split_off(1));
        let seen = sends(&mut ReusedBuffers::default(), &data, 300, 250);
        assert_eq!(seen, (vec![(16, 40), (17, 25), (273, 40), (274, 25)], Some(18)));
    }

    #[test]
    fn where_they_are_dear_one_is_tried_and_the_rest_wait_until_they_would_have_paid() {
        let (buffers, [first, second]) = (&mut ReusedBuffers::default(), [0; 2].map(|_| aligned(8 * HUGE_PAGE).into()));
        assert_eq!(sends(buffers, &first, 100, 4550), (vec![(16, 1), (45, 3), (46, 3), (47, 1)], Some(48)));
        assert_eq!(sends(buffers, &second, 100, 4550), (vec![(45, 3), (46, 3), (47, 2)], Some(48)));
    }

    #[test]
    fn the_slices_of_a_buffer_add_up_to_its_uses() {
        let quarter = Span::from(aligned(2 * HUGE_PAGE)).slice(0..HUGE_PAGE / 2);
        assert_eq!(sends(&mut ReusedBuffers::default(), &quarter, 70, 250), (vec![(64, 2)], Some(65)));
    }

    #[test]
    fn sends_that_overlap_or_fail_are_no_reuse_and_old_buffers_are_forgotten() {
        let (buffers, data) = (&mut ReusedBuffers::default(), Span::from(aligned(HUGE_PAGE)));
        (0..20).for_each(|_| assert!(!buffers.begin_send(&data)));
        (0..20).for_each(|_| assert!(buffers.end_send(&data, true).is_none()));
        (0..20).for_each(|_| assert!(!buffers.begin_send(&data) && buffers.end_send(&data, false).is_none()));
        let others = [(); 2 * MOST_BUFFERS].map(|()| aligned(HUGE_PAGE).into());
        others.iter().for_each(|other| drop(sends(buffers, other, 1, 0)));
        assert_eq!(buffers.buffers.len(), MOST_BUFFERS);
    }

    #[test]
    fn memory_that_was_only_read_is_left_alone() {
        let mut region = aligned(LEN);
        assert!(region.iter().step_by(page_size()).all(|&byte| byte == 0));
        region[..HUGE_PAGE].fill(1);
        assert!(is_private_and_resident(&region[..HUGE_PAGE]).unwrap());
        assert_eq!(collapse(&region[HUGE_PAGE..][..HUGE_PAGE]).unwrap_err().kind(), io::ErrorKind::Unsupported);
    }
}
