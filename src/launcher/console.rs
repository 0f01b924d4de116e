//! The launcher's own standard output and error, on which no two writers share a line.
//!
//! Text waits in one queue, so that it stays in order when both streams lead to one place, and so that a reader who
//! has stalled cannot keep the launcher from its signals.

use std::{
    collections::VecDeque,
    fmt,
    io::{self, Write},
    os::fd::BorrowedFd,
};

use bytes::{Buf, Bytes};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::fstat,
    io::Errno,
};

use crate::Rank;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub fn fd(self) -> BorrowedFd<'static> {
        match self {
            Self::Stdout => rustix::stdio::stdout(),
            Self::Stderr => rustix::stdio::stderr(),
        }
    }
}

/// One stream of one rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Writer {
    pub rank: Rank,
    pub stream: Stream,
}

/// A line that has been begun and not ended.
#[derive(Clone, Copy)]
struct OpenLine {
    writer: Writer,
    /// The cursor is back at the start, where the next text would overwrite the label.
    returned: bool,
}

pub struct Console {
    label: bool,
    /// Both streams lead to one terminal, pipe or file, and so share one open line.
    merged: bool,
    open_lines: [Option<OpenLine>; 2],
    broken: [bool; 2],
    queue: VecDeque<(Stream, Bytes)>,
}

impl Console {
    pub fn new(label: bool) -> Self {
        // What the caller has printed comes first.
        _ = io::stdout().flush();
        let identity = |stream: Stream| fstat(stream.fd()).map(|stat| (stat.st_dev, stat.st_ino));
        let merged = identity(Stream::Stdout) == identity(Stream::Stderr);
        Self { label, merged, open_lines: [None; 2], broken: [false; 2], queue: VecDeque::new() }
    }

    /// Queues a rank's text, which need not end at the end of a line.
    pub fn print(&mut self, writer: Writer, text: &[u8]) {
        let Some(&last) = text.last() else { return };
        let next = (last != b'\n').then_some(OpenLine { writer, returned: last == b'\r' });
        let open = std::mem::replace(self.open_line(writer.stream), next);
        let own = open.filter(|line| line.writer == writer);

        let mut bytes = Vec::with_capacity(text.len() + 1);
        if open.is_some() && own.is_none() {
            bytes.push(b'\n');
        }
        if self.label {
            let label = format!("[{}] ", writer.rank);
            let (mut new_line, mut returned) = (own.is_none(), own.is_some_and(|line| line.returned));
            for piece in text.split_inclusive(|byte| b"\r\n".contains(byte)) {
                if new_line || (returned && !matches!(piece, b"\r" | b"\n")) {
                    bytes.extend(label.as_bytes());
                }
                bytes.extend(piece);
                (new_line, returned) = (piece.ends_with(b"\n"), piece.ends_with(b"\r"));
            }
        } else {
            bytes.extend(text);
        }
        self.enqueue(writer.stream, bytes);
    }

    /// Queues a line of the launcher's own.
    pub fn say(&mut self, message: impl fmt::Display) {
        let separator = if self.open_line(Stream::Stderr).take().is_some() { "\n" } else { "" };
        self.enqueue(Stream::Stderr, format!("{separator}allhands: {message}\n").into_bytes());
    }

    /// What to wait for, if text is queued.
    pub fn interest(&self) -> Option<PollFd<'static>> {
        self.queue.front().map(|(stream, _)| PollFd::from_borrowed_fd(stream.fd(), PollFlags::OUT))
    }

    /// Writes what can be written without blocking. A stream fails once; its text is discarded from then on.
    pub fn flush(&mut self) -> io::Result<()> {
        while let Some((stream, bytes)) = self.queue.front_mut() {
            let stream = *stream;
            match write_some(stream.fd(), bytes) {
                Ok(written) if written < bytes.len() => bytes.advance(written),
                Ok(_) => _ = self.queue.pop_front(),
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(error) => {
                    self.broken[stream as usize] = true;
                    self.queue.retain(|(other, _)| *other != stream);
                    return Err(error.into());
                }
            }
        }
        Ok(())
    }

    fn open_line(&mut self, stream: Stream) -> &mut Option<OpenLine> {
        &mut self.open_lines[if self.merged { 0 } else { stream as usize }]
    }

    fn enqueue(&mut self, stream: Stream, bytes: Vec<u8>) {
        if !self.broken[stream as usize] {
            self.queue.push_back((stream, bytes.into()));
        }
    }
}

/// Other processes share the descriptor, so it cannot be made non-blocking. But a writable pipe takes `PIPE_BUF` bytes.
fn write_some(fd: BorrowedFd, bytes: &[u8]) -> rustix::io::Result<usize> {
    match poll(&mut [PollFd::from_borrowed_fd(fd, PollFlags::OUT)], Some(&Timespec::default()))? {
        0 => Err(Errno::AGAIN),
        _ => rustix::io::write(fd, &bytes[..bytes.len().min(libc::PIPE_BUF)]),
    }
}
