//! Anonymous files that cannot shrink, and mappings of them.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    ptr::{self, NonNull},
};

use rustix::{
    fs::{MemfdFlags, SealFlags},
    mm::{Advice, MapFlags, MprotectFlags, ProtFlags},
    process::{Resource, getrlimit},
};

/// The largest file that this process may make. Asking for more is answered with SIGXFSZ.
pub(super) fn file_size_limit() -> usize {
    getrlimit(Resource::Fsize).current.map_or(usize::MAX, |limit| limit as usize)
}

/// A file of `len` zeros in memory. It has no name to leave behind, and takes memory only where it is touched.
pub fn sealed_memfd(purpose: &str, len: usize) -> io::Result<OwnedFd> {
    if len > file_size_limit() {
        let limit = file_size_limit();
        return Err(io::Error::other(format!("{purpose} needs {len} bytes, and the file size limit is {limit}")));
    }
    let file = rustix::fs::memfd_create(purpose, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, len as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// A whole sealed file, mapped shared. It gives out a pointer: who may touch which bytes is its user's business.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and this type never touches its bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: impl AsFd) -> io::Result<Self> {
        // Touching a page that was cut from the file would raise SIGBUS.
        if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("shared memory is not sealed against shrinking"));
        }
        let len = rustix::fs::fstat(&file)?.st_size as usize;
        // Without access at first: after `mlockall` the kernel would allocate every page of a sparse arena at once.
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { rustix::mm::mmap(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::SHARED, file, 0) }?;
        let mapping = Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len };
        // SAFETY: the mapping is new, and none of these changes its contents.
        unsafe {
            // It fails only where locking is forbidden, and then nothing is locked.
            let _ = rustix::mm::munlock(start, len);
            rustix::mm::mprotect(start, len, MprotectFlags::READ | MprotectFlags::WRITE)?;
            // A core dump would allocate every page too.
            rustix::mm::madvise(start, len, Advice::LinuxDontDump)?;
            // A forked child that dropped its copy of a block or a lease would free the parent's.
            rustix::mm::madvise(start, len, Advice::LinuxDontFork)?;
        }
        Ok(mapping)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// A pointer to `len` bytes at `offset`, if they lie within the mapping.
    pub fn at(&self, offset: usize, len: usize) -> Option<NonNull<u8>> {
        // SAFETY: the offset is within the mapping, or one past its end.
        (offset.checked_add(len)? <= self.len).then(|| unsafe { self.start.add(offset) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // Through libc, where libfabric watches for pages that a network card must no longer use.
        // SAFETY: every user of the pointer holds the mapping.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
