//! Reads the ranks' pipes, and holds each line back from the console until it is whole.

use std::{
    io::{self, IsTerminal},
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

use super::console::{Console, Stream, Writer};
use crate::Rank;

/// The default capacity of a pipe.
const READ_SIZE: usize = 64 << 10;
/// Reads enough to empty the largest pipe that an ordinary user can make, 1 MiB, and to find its end.
const DRAIN_READS: usize = 17;
/// A longer line is passed on in pieces. Roomy enough for a record of JSON.
const LONGEST_LINE: usize = 1 << 20;
/// How long a progress bar or a prompt is held, in case its line is about to end. Too short to notice.
const HOLD_TIME: Duration = Duration::from_millis(50);

pub struct Output {
    pub console: Console,
    pipes: Vec<Pipe>,
    scratch: Vec<u8>,
}

struct Pipe {
    /// `None` once it has ended.
    fd: Option<OwnedFd>,
    writer: Writer,
    /// Someone at a terminal may have to answer this writer before it ends its line.
    may_prompt: bool,
    /// The current line has had a carriage return, as a progress bar does.
    redraws: bool,
    held: Vec<u8>,
    /// When to show `held`, even unfinished.
    due: Option<Instant>,
}

impl Output {
    pub fn new(console: Console) -> Self {
        Self { console, pipes: Vec::new(), scratch: Vec::with_capacity(READ_SIZE) }
    }

    pub fn add(&mut self, rank: Rank, stdout: OwnedFd, stderr: OwnedFd) -> io::Result<()> {
        self.pipes.retain(|pipe| pipe.fd.is_some());
        for (stream, fd) in [(Stream::Stdout, stdout), (Stream::Stderr, stderr)] {
            rustix::io::ioctl_fionbio(&fd, true)?;
            let may_prompt = rank == 0 && stream.fd().is_terminal();
            let writer = Writer { rank, stream };
            self.pipes.push(Pipe { fd: Some(fd), writer, may_prompt, redraws: false, held: Vec::new(), due: None });
        }
        Ok(())
    }

    pub fn all_ended(&self) -> bool {
        self.pipes.iter().all(|pipe| pipe.fd.is_none())
    }

    /// Whether any process still holds a pipe. One that none holds has not ended until it has been read.
    pub fn has_writers(&self) -> bool {
        let mut fds = Vec::from_iter(self.interests().map(|(_, fd)| fd));
        _ = poll(&mut fds, Some(&Timespec::default()));
        fds.iter().any(|fd| !fd.revents().contains(PollFlags::HUP))
    }

    /// The open pipes, each with its index for [`read`](Self::read).
    pub fn interests(&self) -> impl Iterator<Item = (usize, PollFd<'_>)> {
        let pipes = self.pipes.iter().enumerate();
        pipes.filter_map(|(index, pipe)| Some((index, PollFd::new(pipe.fd.as_ref()?, PollFlags::IN))))
    }

    /// Returns whether there may be more to read.
    pub fn read(&mut self, index: usize) -> bool {
        let pipe = &mut self.pipes[index];
        let Some(fd) = &pipe.fd else { return false };
        self.scratch.clear();
        match rustix::io::read(fd, spare_capacity(&mut self.scratch)) {
            Ok(1..) => pipe.accept(&self.scratch, &mut self.console),
            Err(Errno::AGAIN | Errno::INTR) => return false,
            Ok(0) | Err(_) => {
                pipe.fd = None;
                pipe.release(&mut self.console);
            }
        }
        true
    }

    /// Passes on all that the chosen ranks have written so far, without waiting for an end that their children may
    /// put off.
    pub fn drain(&mut self, chosen: impl Fn(Rank) -> bool) {
        for index in 0..self.pipes.len() {
            if chosen(self.pipes[index].writer.rank) {
                _ = (0..DRAIN_READS).all(|_| self.read(index));
                self.pipes[index].release(&mut self.console);
            }
        }
    }

    /// Passes on what is left in the pipes, and reads no more.
    pub fn close(&mut self) {
        self.drain(|_| true);
        self.pipes.clear();
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.pipes.iter().filter_map(|pipe| pipe.due).min()
    }

    pub fn release_overdue(&mut self, now: Instant) {
        for pipe in self.pipes.iter_mut().filter(|pipe| pipe.due.is_some_and(|due| due <= now)) {
            pipe.release(&mut self.console);
        }
    }
}

impl Pipe {
    fn accept(&mut self, bytes: &[u8], console: &mut Console) {
        let (lines, rest) = bytes.split_at(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        if !lines.is_empty() {
            self.held.extend(lines);
            self.release(console);
            self.redraws = false;
        }
        self.held.extend(rest);
        self.redraws |= rest.contains(&b'\r');
        if self.held.len() > LONGEST_LINE {
            self.release(console);
        } else if !self.held.is_empty() && (self.redraws || self.may_prompt) {
            self.due.get_or_insert_with(|| Instant::now() + HOLD_TIME);
        }
    }

    fn release(&mut self, console: &mut Console) {
        console.print(self.writer, &std::mem::take(&mut self.held));
        self.due = None;
    }
}
