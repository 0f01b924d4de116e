//! Bytes from one rank.

use std::{
    fmt, io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures::StreamExt;
use tokio::io::{AsyncBufRead, AsyncRead, ReadBuf};

use super::{StartBarrier, inlet::Inlet, monitor::Monitor};
use crate::{Communicator, Data, Error, ErrorKind, Rank, Result, Tag, wire::Collective};

/// Enough that a short link stays busy while the program works on one. A long one gets more.
const PARTS_AHEAD: usize = 4;

impl Communicator {
    /// The bytes of the next [`writer`](Self::writer) that rank `from` makes for this one with `tag`.
    ///
    /// The call claims that stream, even one that is yet to be made. To wait again after a pause, keep the reader.
    pub fn reader(&self, from: Rank, tag: Tag) -> Reader {
        Reader::new(self, from, None, Inlet::open(&self.streams(), from, tag, PARTS_AHEAD))
    }

    /// A collective: the bytes of the root's [`broadcast_writer`](Self::broadcast_writer).
    pub fn broadcast_reader(&self, root: Rank) -> Reader {
        let is_root =
            || Error::new(ErrorKind::InvalidArgument, "the root of a broadcast stream calls `broadcast_writer`");
        let checked = if root == self.rank() { Err(is_root()) } else { self.check_root(root) };
        let barrier = self.start_barrier::<u8>(checked.clone().map(|root| Collective::BroadcastStream { root }));
        let inlet = checked.and_then(|_| match self.roster().relay_of(root, self.rank()) {
            Some(relay) => Inlet::relayed(&self.broadcast_streams(), root, relay),
            None => Inlet::open(&self.broadcast_streams(), root, 0, PARTS_AHEAD),
        });
        Reader::new(self, root, Some(barrier), inlet)
    }
}

/// The receiving end of a stream. From [`Communicator::reader`] or [`Communicator::broadcast_reader`].
///
/// As an `AsyncBufRead` it shows the bytes where they lie, which saves a copy. A stream whose writer was dropped, or
/// left the job, ends in `UnexpectedEof`. Every error holds an [`Error`]. Dropping it discards the rest, and tells the
/// writer.
#[must_use = "dropping it discards the stream"]
pub struct Reader {
    from: Rank,
    inlet: Option<Inlet>,
    monitor: Monitor,
    part: Data,
    consumed: usize,
}

impl Reader {
    fn new(world: &Communicator, from: Rank, barrier: Option<StartBarrier>, inlet: Result<Inlet>) -> Self {
        let mut monitor = Monitor::new(world, barrier);
        let inlet = inlet.map_err(|error| monitor.fail(error)).ok();
        Self { from, inlet, monitor, part: Data::default(), consumed: 0 }
    }
}

impl AsyncBufRead for Reader {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<&[u8]>> {
        let Self { from, inlet, monitor, part, consumed } = self.get_mut();
        while *consumed == part.len() {
            (*part, *consumed) = Default::default();
            ready!(monitor.poll_start(cx))?;
            let Some(open) = inlet else { break };
            let poll = open.poll_next_unpin(cx).map(Option::transpose);
            match ready!(monitor.watch(poll, cx, 0, || vec![*from])) {
                Ok(Some((_, next))) => *part = next,
                Ok(None) | Err(_) => *inlet = None,
            }
        }
        Poll::Ready(Ok(&part[*consumed..]))
    }

    fn consume(mut self: Pin<&mut Self>, len: usize) {
        self.consumed = self.consumed.saturating_add(len).min(self.part.len());
    }
}

impl AsyncRead for Reader {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let bytes = ready!(self.as_mut().poll_fill_buf(cx))?;
        let len = bytes.len().min(buffer.remaining());
        buffer.put_slice(&bytes[..len]);
        self.consume(len);
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Reader").field("from", &self.from).finish_non_exhaustive()
    }
}
