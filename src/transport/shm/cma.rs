//! Cross-memory attach: the kernel copies straight between two processes.
//!
//! A PID means nothing in another namespace, and after reuse or `exec` it names another program. So each rank keeps a
//! [`Guard`] for each peer, a page at a random address with a random value in it, and revokes it before it frees
//! anything that the peer was told of. Every write goes to that page first, so that a wrong target fails with nothing
//! written. Every read ends with that value, so that bytes from a wrong or freed source are never taken for good.
//!
//! A write cannot check that value, so it is safe only if no other program has memory at that address. That takes a
//! stretch of addresses that the kernel never uses. Where they are too narrow to have one, a peer only reads.

use std::{
    io,
    ops::Range,
    ptr::{self, NonNull},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use libc::{iovec, pid_t};
use rustix::mm::{Advice, MapFlags, ProtFlags};

use crate::{
    memory::{Region, View},
    sys::host,
    transport::{Direction, random},
    wire::wire_struct,
};

const WORD: usize = size_of::<u64>();
/// The kernel takes 1,024 vectors a call, and one is the guard's.
const MOST_RUNS: usize = libc::UIO_MAXIOV as usize - 1;
/// With 47 bits or more, this is far from where the kernel puts a program, its heap and its mappings, in any layout.
const REMOTE: Range<u64> = 32 << 40..40 << 40;

wire_struct! {
    /// What a peer needs in order to tell this process from any other.
    #[derive(Clone, Copy, Default)]
    pub struct Fingerprint {
        /// Zero if this rank does not allow cross-memory attach.
        pub address: usize,
        pub nonce: u64,
        /// Whether its address sets it apart too, so that it may be written to.
        pub is_remote: bool,
    }
}

/// A private page. Its first word holds the nonce, and the peer may overwrite the second.
pub struct Guard {
    page: NonNull<u64>,
    nonce: u64,
    /// It lies where the kernel would put nothing else.
    is_remote: bool,
}

// SAFETY: this process does not touch the page after making it.
unsafe impl Send for Guard {}

impl Guard {
    pub fn new() -> io::Result<Self> {
        let hint = REMOTE.start + u64::from_le_bytes(random()?) % (REMOTE.end - REMOTE.start);
        Self::near(hint as usize, host::address_bits())
    }

    /// A kernel that cannot take the hint picks the very place that it would use next.
    fn near(hint: usize, address_bits: u32) -> io::Result<Self> {
        let nonce = u64::from_le_bytes(random()?);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: without `FIXED`, nothing is replaced.
        let page = unsafe {
            rustix::mm::mmap_anonymous(ptr::without_provenance_mut(hint), 2 * WORD, access, MapFlags::PRIVATE)
        }?;
        let is_remote = address_bits >= 47 && page.addr().abs_diff(hint) < host::page_size();
        let guard = Self { page: NonNull::new(page.cast()).ok_or(io::ErrorKind::OutOfMemory)?, nonce, is_remote };
        // SAFETY: the page is new and writable, and the advice only keeps it from a forked child.
        unsafe {
            guard.page.write_volatile(nonce);
            rustix::mm::madvise(page, 2 * WORD, Advice::LinuxDontFork)?;
        }
        Ok(guard)
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint { address: self.page.as_ptr().expose_provenance(), nonce: self.nonce, is_remote: self.is_remote }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // SAFETY: nothing in this process points into the page.
        let _ = unsafe { rustix::mm::munmap(self.page.as_ptr().cast(), 2 * WORD) };
    }
}

/// `process_vm_readv` or `process_vm_writev`, with the local vectors first. Tests put in one that stops short.
type SystemCall = unsafe fn(Direction, pid_t, &[iovec], &[iovec; 2]) -> io::Result<usize>;

/// # Safety
/// Whichever vectors are written name memory that nothing else is using.
unsafe fn kernel(direction: Direction, pid: pid_t, local: &[iovec], remote: &[iovec; 2]) -> io::Result<usize> {
    let call = if direction == Direction::In { libc::process_vm_readv } else { libc::process_vm_writev };
    // SAFETY: the counts are those of the arrays, and the kernel checks every address in them.
    usize::try_from(unsafe { call(pid, local.as_ptr(), local.len() as _, remote.as_ptr(), 2, 0) })
        .map_err(|_| io::Error::last_os_error())
}

fn vector(address: usize, len: usize) -> iovec {
    iovec { iov_base: ptr::with_exposed_provenance_mut(address), iov_len: len }
}

/// The runs as vectors, and their length together.
fn vectors(runs: Vec<NonNull<[u8]>>) -> (Vec<iovec>, usize) {
    let len = runs.iter().map(|run| run.len()).sum();
    (runs.into_iter().map(|run| vector(run.as_ptr().expose_provenance(), run.len())).collect(), len)
}

/// Access to one peer's address space.
pub struct Cma {
    pid: pid_t,
    peer: Fingerprint,
    call: SystemCall,
    can_read: AtomicBool,
    can_write: AtomicBool,
    /// Shared by a rank's links, so that a host that forbids this is reported once.
    reported: Arc<AtomicBool>,
}

impl Cma {
    /// Allows nothing unless `pid` can be read and proves to be the process that `peer` came from.
    pub fn attach(pid: pid_t, peer: Fingerprint, reported: Arc<AtomicBool>) -> Self {
        let cma = Self { pid, peer, call: kernel, can_read: true.into(), can_write: true.into(), reported };
        cma.read(peer.address, &mut Region::default());
        cma.can_write.store(peer.is_remote && cma.allows(Direction::In), Ordering::Relaxed);
        cma
    }

    fn permission(&self, direction: Direction) -> &AtomicBool {
        if direction == Direction::In { &self.can_read } else { &self.can_write }
    }

    pub fn allows(&self, direction: Direction) -> bool {
        self.permission(direction).load(Ordering::Relaxed)
    }

    fn give_up(&self, direction: Direction, error: &io::Error) {
        self.permission(direction).store(false, Ordering::Relaxed);
        if !self.reported.swap(true, Ordering::Relaxed) {
            tracing::info!(
                %error,
                "cross-memory attach does not work here; heap data goes through shared rings instead"
            );
        }
    }

    /// Returns how many bytes were read. If that is some but not all, the peer confirms them by sending the rest.
    pub fn read(&self, address: usize, into: &mut Region) -> usize {
        let (len, mut done) = (into.len(), 0);
        loop {
            let ((mut local, rest), mut nonce) = (vectors(into.runs(done, MOST_RUNS)), 0u64);
            local.push(vector((&raw mut nonce).expose_provenance(), WORD));
            let remote = [vector(address.wrapping_add(done), rest), vector(self.peer.address, WORD)];
            // SAFETY: the local vectors name `into` and `nonce`, which this call has to itself.
            let error = match unsafe { (self.call)(Direction::In, self.pid, &local, &remote) } {
                Ok(moved) if moved == rest + WORD && nonce == self.peer.nonce => {
                    done += rest;
                    if done == len {
                        return len;
                    }
                    continue;
                }
                Ok(moved) if moved < rest + WORD && moved.min(rest) > 0 => {
                    done += moved.min(rest);
                    continue;
                }
                Ok(_) => {
                    done = 0;
                    io::Error::other("the PID names another process")
                }
                Err(error) => error,
            };
            self.give_up(Direction::In, &error);
            return if done < len { done } else { 0 };
        }
    }

    /// Returns how many bytes were written.
    ///
    /// # Safety
    /// The peer gave `address` as the destination of these bytes. It may be a rank in this same process.
    pub unsafe fn write(&self, from: &View, address: usize) -> usize {
        let (filler, mut done) = (0u64, 0);
        while done < from.len() && self.allows(Direction::Out) {
            let (mut local, rest) = vectors(from.runs(done, MOST_RUNS));
            local.insert(0, vector((&raw const filler).expose_provenance(), WORD));
            let remote = [vector(self.peer.address.wrapping_add(WORD), WORD), vector(address.wrapping_add(done), rest)];
            // SAFETY: the remote vectors name the guard's spare word, and the destination that the caller has promised.
            match unsafe { (self.call)(Direction::Out, self.pid, &local, &remote) } {
                Ok(moved) if moved > WORD => done += moved - WORD,
                outcome => {
                    self.give_up(Direction::Out, &outcome.err().unwrap_or(io::ErrorKind::WriteZero.into()));
                    break;
                }
            }
        }
        done
    }
}

/// Access to this very process, which works unless the host forbids the system calls.
pub fn attach_to_self(guard: &Guard) -> Cma {
    Cma::attach(std::process::id() as pid_t, guard.fingerprint(), Arc::new(true.into()))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::{Layout, Target};

    thread_local! {
        /// The bytes that `short_copy` will still move before it is forbidden.
        static ALLOWANCE: Cell<usize> = const { Cell::new(0) };
    }

    /// Moves at most 1,000 bytes a call, as the kernel moves at most 0x7ffff000.
    unsafe fn short_copy(direction: Direction, pid: pid_t, local: &[iovec], remote: &[iovec; 2]) -> io::Result<usize> {
        let mut left = ALLOWANCE.get().min(1000);
        if left == 0 {
            return Err(io::Error::from_raw_os_error(libc::EPERM));
        }
        let shorten = |&vector: &iovec| {
            let iov_len = vector.iov_len.min(left);
            left -= iov_len;
            iovec { iov_len, ..vector }
        };
        let local: Vec<_> = local.iter().map(shorten).collect();
        // SAFETY: the caller's vectors, shortened.
        let moved = unsafe { kernel(direction, pid, &local, remote) }?;
        ALLOWANCE.set(ALLOWANCE.get() - moved);
        Ok(moved)
    }

    fn pattern(len: usize) -> Vec<u8> {
        (0..len).map(|index| (index % 251) as u8).collect()
    }

    fn zeros(len: usize) -> Region {
        Region::from_vec(vec![0u8; len])
    }

    fn write(cma: &Cma, from: &[u8], into: &mut [u8]) -> usize {
        // SAFETY: `into` is borrowed exclusively, and long enough.
        unsafe { cma.write(&from.into(), into[..from.len()].as_mut_ptr().expose_provenance()) }
    }

    #[test]
    fn short_counts_are_continued_and_no_byte_moves_twice() {
        let guard = Guard::new().unwrap();
        let cma = Cma { call: short_copy, ..attach_to_self(&guard) };
        for len in [1, 992, 993, 999, 1000, 1001, 10_000, 10_995] {
            let (source, mut read, mut written) = (pattern(len), zeros(len), vec![0; len]);
            ALLOWANCE.set(len + 2 * WORD);
            assert_eq!(cma.read(source.as_ptr().expose_provenance(), &mut read), len);
            ALLOWANCE.set(len + len.div_ceil(1000 - WORD) * WORD);
            assert_eq!(write(&cma, &source, &mut written), len);
            assert!(*read == source && written == source, "{len} bytes");
        }
    }

    #[test]
    fn more_vectors_than_one_call_takes_are_continued_with_or_without_short_counts() {
        fn both_ways<B: Target<Item = u8>>(cma: &Cma, source: &[u8], target: B) -> B {
            let (mut region, mut back) = (B::into_region(target).0, vec![0; source.len()]);
            assert_eq!(cma.read(source.as_ptr().expose_provenance(), &mut region), source.len());
            // SAFETY: `back` is borrowed exclusively, and long enough.
            assert_eq!(unsafe { cma.write(&region.view(), back.as_mut_ptr().expose_provenance()) }, source.len());
            assert!(back == source);
            B::from_region(region)
        }
        let (guard, source, layout) =
            (Guard::new().unwrap(), pattern(3 * 2500), Layout::vector(1, 2500, 3, 4).unwrap());
        ALLOWANCE.set(usize::MAX);
        for call in [kernel as SystemCall, short_copy] {
            let filled = both_ways(&Cma { call, ..attach_to_self(&guard) }, &source, layout.over(vec![255; 10_000]));
            assert!(filled.into_inner() == Vec::from_iter(source.chunks(3).flat_map(|block| [&[255], block].concat())));
        }
    }

    #[test]
    fn permission_lost_midway_reports_the_bytes_that_moved_and_spares_the_other_direction() {
        let guard = Guard::new().unwrap();
        let cma = Cma { call: short_copy, ..attach_to_self(&guard) };
        let (source, mut read) = (pattern(5000), zeros(5000));
        ALLOWANCE.set(2500);
        assert_eq!(cma.read(source.as_ptr().expose_provenance(), &mut read), 2500);
        assert_eq!(read[..2500], source[..2500]);
        assert!(!cma.allows(Direction::In) && cma.allows(Direction::Out));
    }

    #[test]
    fn a_process_with_another_nonce_is_not_the_peer() {
        let guard = Guard::new().unwrap();
        let other = Fingerprint { nonce: !guard.nonce, ..guard.fingerprint() };
        let cma = Cma::attach(std::process::id() as pid_t, other, Arc::default());
        assert!(!cma.allows(Direction::In) && !cma.allows(Direction::Out));
    }

    #[test]
    fn once_the_guard_is_gone_nothing_is_written_and_nothing_read_counts() {
        for make in [Guard::new, || Guard::near(0, 39)] {
            let guard = make().unwrap();
            let cma = attach_to_self(&guard);
            drop(guard);
            let _successor = make().unwrap();
            let (source, mut into) = (pattern(100), zeros(100));
            assert_eq!(write(&cma, &source, &mut into), 0);
            assert_eq!(*into, [0; 100]);
            assert_eq!(cma.read(source.as_ptr().expose_provenance(), &mut into), 0);
        }
    }

    #[test]
    fn where_addresses_are_narrow_a_peer_is_read_but_never_written() {
        // The last is a hint that the kernel cannot take.
        for (hint, bits) in [(REMOTE.start, 39), (REMOTE.start, 42), (REMOTE.start, 46), (1 << 62, 47)] {
            let guard = Guard::near(hint as usize, bits).unwrap();
            let cma = attach_to_self(&guard);
            let (source, mut into) = (pattern(100), zeros(100));
            assert_eq!(cma.read(source.as_ptr().expose_provenance(), &mut into), 100);
            // SAFETY: the page is the guard's. It now looks as if another program had its own memory there.
            unsafe { guard.page.write_volatile(!guard.nonce) };
            assert_eq!(write(&cma, &[255; 100], &mut into), 0);
            assert!(*into == source && !cma.allows(Direction::Out));
        }
    }

    #[test]
    #[ignore = "needs 4 GiB of memory"]
    fn a_copy_past_the_kernels_own_limit_is_continued() {
        let guard = Guard::new().unwrap();
        let cma = attach_to_self(&guard);
        let source = pattern((1 << 31) + 100);
        let mut into = zeros(source.len());
        assert_eq!(cma.read(source.as_ptr().expose_provenance(), &mut into), source.len());
        assert!(*into == source);
        into.fill(0);
        assert_eq!(write(&cma, &source, &mut into), source.len());
        assert!(*into == source);
    }
}
