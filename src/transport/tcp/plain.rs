//! A link's way to its socket without TLS.
//!
//! In a zero-copy send, the kernel takes the pages through a pipe, and reads them only when it must.

use std::{
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr,
};

use rustix::{
    net::SendFlags,
    pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags},
};
use socket2::Socket;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Direct, FRAGMENT_SIZE, Pipe, reader::Reader, writer::Sink};
use crate::transport::Inbox;

/// Pipes cost the process descriptors, and its user a quota of pages. A link that finds none free copies.
static PIPES: Semaphore = Semaphore::const_new(4);

struct KernelPipe {
    outlet: OwnedFd,
    inlet: OwnedFd,
    /// The bytes in it, which the socket has yet to take.
    held: usize,
    _permit: SemaphorePermit<'static>,
}

impl KernelPipe {
    fn open(_permit: SemaphorePermit<'static>) -> io::Result<Self> {
        let (outlet, inlet) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // An unaligned fragment lies in one page more than its length.
        pipe::fcntl_setpipe_size(&inlet, 2 * FRAGMENT_SIZE)?;
        Ok(Self { outlet, inlet, held: 0, _permit })
    }
}

pub struct Plain {
    socket: Socket,
    kernel_pipe: Option<KernelPipe>,
    /// The host has refused a pipe or some pages, since the last [rest](Pipe::rest).
    is_refused: bool,
}

impl Plain {
    pub fn new(socket: Socket) -> Self {
        Self { socket, kernel_pipe: None, is_refused: false }
    }

    /// As [`Sink::write`]. `None` if these bytes must be copied instead.
    fn splice(&mut self, bytes: &[u8]) -> Option<io::Result<usize>> {
        if self.is_refused {
            return None;
        }
        if self.kernel_pipe.is_none() {
            self.kernel_pipe = KernelPipe::open(PIPES.try_acquire().ok()?).ok();
        }
        let written = self.kernel_pipe.as_mut().and_then(|kernel_pipe| pass_on(kernel_pipe, &self.socket, bytes));
        if written.is_none() {
            (self.kernel_pipe, self.is_refused) = (None, true);
        }
        written
    }
}

impl Pipe for Plain {
    fn has_zero_copy(&self) -> bool {
        true
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn deliver(&mut self, reader: &mut Reader, inbox: &mut dyn Inbox) -> io::Result<()> {
        reader.poll(&mut Direct(&self.socket), inbox).map(drop)
    }

    /// Frees the pipe, unless it holds anything.
    fn rest(&mut self) {
        if self.kernel_pipe.as_ref().is_none_or(|kernel_pipe| kernel_pipe.held == 0) {
            (self.kernel_pipe, self.is_refused) = (None, false);
        }
    }
}

impl Sink for Plain {
    fn write(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        Direct(&self.socket).send(slices, SendFlags::empty())
    }

    fn write_before_more(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        Direct(&self.socket).send(slices, SendFlags::MORE)
    }

    fn write_zero_copy(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.splice(bytes).unwrap_or_else(|| self.write(&[IoSlice::new(bytes)]))
    }
}

fn pass_on(kernel_pipe: &mut KernelPipe, socket: &Socket, bytes: &[u8]) -> Option<io::Result<usize>> {
    if kernel_pipe.held == 0 {
        // SAFETY: this is the end that is written to, so the kernel only reads the bytes. It keeps their pages alive.
        let taken =
            unsafe { pipe::vmsplice(&kernel_pipe.inlet, &[IoSliceRaw::from_slice(bytes)], SpliceFlags::NONBLOCK) };
        kernel_pipe.held = taken.ok()?;
    }
    match without_sigpipe(|| {
        pipe::splice(&kernel_pipe.outlet, None, socket, None, kernel_pipe.held, SpliceFlags::NONBLOCK)
    }) {
        Ok(written) => {
            kernel_pipe.held -= written;
            Some(Ok(written))
        }
        Err(rustix::io::Errno::AGAIN) => Some(Err(io::Error::from_raw_os_error(libc::EAGAIN))),
        // If it is the socket that has failed, so will the copy.
        Err(_) => None,
    }
}

/// Unlike `send`, `splice` has no flag against that signal, and may raise it even after writing some bytes.
fn without_sigpipe<T>(write: impl FnOnce() -> T) -> T {
    let [mut sigpipe, mut before, mut pending] = [MaybeUninit::zeroed(); 3];
    // SAFETY: zeros are an empty set, and only this thread's mask changes, until the end of the block.
    unsafe {
        libc::sigaddset(sigpipe.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, sigpipe.as_ptr(), before.as_mut_ptr());
        // A program that blocks it too may have one of its own waiting.
        if libc::sigismember(before.as_ptr(), libc::SIGPIPE) == 1 {
            libc::sigpending(pending.as_mut_ptr());
        }
        let result = write();
        if libc::sigismember(pending.as_ptr(), libc::SIGPIPE) == 0 {
            libc::sigtimedwait(sigpipe.as_ptr(), ptr::null_mut(), &libc::timespec::default());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        result
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Read,
        net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
        time::Duration,
    };

    use super::*;

    fn connected() -> (Socket, TcpStream, KernelPipe) {
        static OWN_PIPES: Semaphore = Semaphore::const_new(9);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let (near, far) = (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0);
        far.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        (near.into(), far, KernelPipe::open(OWN_PIPES.try_acquire().unwrap()).unwrap())
    }

    /// This is why a receiver waits for a `ZeroCopyAck`.
    #[test]
    fn the_receiver_reads_the_senders_own_pages() {
        let ((near, mut far, mut kernel_pipe), mut bytes, mut found) = (connected(), vec![1u8; 9000], [0; 9000]);
        assert_eq!(pass_on(&mut kernel_pipe, &near, &bytes).unwrap().unwrap(), bytes.len());
        std::hint::black_box(&mut bytes).fill(2);
        far.read_exact(&mut found).unwrap();
        assert!(found[..] == bytes);
    }

    #[test]
    fn a_dead_socket_leaves_no_sigpipe_behind() {
        let (near, _far, mut kernel_pipe) = connected();
        near.shutdown(Shutdown::Write).unwrap();
        // The outer call keeps the signal blocked, so that one left behind would show.
        let status = without_sigpipe(|| {
            assert!(pass_on(&mut kernel_pipe, &near, &[0; 100]).is_none());
            std::fs::read_to_string("/proc/thread-self/status").unwrap()
        });
        assert!(status.contains("SigPnd:\t0000000000000000"), "{status}");
    }
}
