//! Bytes to one rank, or to all others.

use std::{
    fmt, io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::AsyncWrite;

use super::{StartBarrier, Step, monitor::Monitor, outlet::Outlet, relay};
use crate::{
    Communicator, Data, Error, ErrorKind, Rank, Result, Tag, communicator::key::Reserved, progress::step_aside,
    wire::Collective,
};

/// The most that one write takes. It takes some tens of µs to copy, and is long enough for a zero-copy send over TCP.
const LONGEST_PART: usize = 1 << 20;

impl Communicator {
    /// A stream of bytes to rank `to`, with credit of its own.
    ///
    /// It pairs with a [`reader`](Self::reader) by scope, tag and call order, never with `recv`. For both directions,
    /// join one of each with `tokio::io::join`.
    ///
    /// ```
    /// # async fn example(world: allhands::Communicator, mut file: &[u8]) -> std::io::Result<()> {
    /// use tokio::io::AsyncWriteExt;
    ///
    /// let mut writer = world.writer(1, 0);
    /// tokio::io::copy_buf(&mut file, &mut writer).await?;
    /// writer.shutdown().await
    /// # }
    /// ```
    pub fn writer(&self, to: Rank, tag: Tag) -> Writer {
        Writer::new(self, None, Outlet::open(&self.streams(), to, tag).map(|outlet| vec![outlet]))
    }

    /// A collective: a stream of bytes from this rank to all others, which call
    /// [`broadcast_reader`](Self::broadcast_reader).
    ///
    /// The slowest reader sets the pace. One that is dropped, or whose rank leaves or fails, is left behind.
    ///
    /// The bytes leave this host once, and the ranks of the other hosts pass them on. If one of those leaves or fails,
    /// this rank serves the next in its place. So a rank there takes the whole stream even if its reader was dropped.
    pub fn broadcast_writer(&self) -> Writer {
        let barrier = self.start_barrier::<u8>(Ok(Collective::BroadcastStream { root: self.rank() as u32 }));
        let (scope, others) = (self.broadcast_streams(), (0..self.size()).filter(|&rank| rank != self.rank()));
        let is_relayed = |to| self.roster().relay_of(self.rank(), to).is_some();
        let source = others.clone().any(is_relayed).then(|| relay::Source::new(self));
        let open = |to| match source.as_ref().filter(|_| is_relayed(to)) {
            Some(source) => Outlet::relayed(&scope, to, source),
            None => Outlet::open(&scope, to, 0),
        };
        let writer = Writer::new(self, Some(barrier), others.map(open).collect());
        Writer { source, ..writer }
    }

    pub(super) fn streams(&self) -> Self {
        self.scope(Reserved("stream"))
    }

    pub(super) fn broadcast_streams(&self) -> Self {
        self.scope(Reserved("broadcast stream"))
    }
}

/// The sending end of a stream. From [`Communicator::writer`] or [`Communicator::broadcast_writer`].
///
/// As with a socket, each write is on its way when it returns, so gather tiny ones with a `BufWriter`. `shutdown` is
/// the end of the stream. Dropped without that, its readers get what was written and then `UnexpectedEof`.
///
/// Writing to a reader that has gone is `BrokenPipe`, once that news has been read. Every error holds an [`Error`].
#[must_use = "dropping it cuts the stream"]
pub struct Writer {
    outlets: Vec<Outlet>,
    /// For the readers on other hosts, if they are several.
    source: Option<relay::Source>,
    monitor: Monitor,
    is_broadcast: bool,
    is_shut: bool,
}

impl Writer {
    fn new(world: &Communicator, barrier: Option<StartBarrier>, outlets: Result<Vec<Outlet>>) -> Self {
        let (is_broadcast, mut monitor) = (barrier.is_some(), Monitor::new(world, barrier));
        let outlets = outlets.map_err(|error| monitor.fail(error)).unwrap_or_default();
        Self { outlets, source: None, monitor, is_broadcast, is_shut: false }
    }

    /// Until `step` is ready on every outlet.
    fn poll_all(&mut self, cx: &mut Context, step: Step) -> Poll<io::Result<()>> {
        let Self { outlets, source, monitor, is_broadcast, .. } = self;
        ready!(monitor.poll_start(cx)).map_err(broken_pipe)?;
        let (mut awaited, mut failure) = (Vec::new(), None);
        for outlet in outlets.iter_mut() {
            match step(outlet, cx) {
                Poll::Pending => awaited.push(outlet.to),
                Poll::Ready(Err(error))
                    if !*is_broadcast || error.ranks() != [outlet.to] || error.kind() == ErrorKind::Revoked =>
                {
                    failure = Some(error);
                }
                Poll::Ready(_) if outlet.is_abandoned() && !*is_broadcast => {
                    let (rank, to) = (monitor.world.rank(), outlet.to);
                    let message = format!("rank {to} has dropped its reader of the stream from rank {rank}");
                    failure =
                        Some(Error::blaming(ErrorKind::Refused, Vec::from_iter((to != rank).then_some(to)), message));
                }
                Poll::Ready(_) => {}
            }
        }
        let poll = match failure {
            Some(error) => Poll::Ready(Err(error)),
            None if awaited.is_empty() => Poll::Ready(Ok(())),
            None => Poll::Pending,
        };
        let backlog = outlets.iter().map(|outlet| outlet.weight).chain(source.iter().map(relay::Source::progress));
        let poll = monitor.watch(poll, cx, backlog.sum(), || awaited);
        if let Poll::Ready(Err(_)) = poll {
            outlets.clear();
            *source = None;
        }
        poll.map_err(broken_pipe)
    }
}

fn broken_pipe(error: Error) -> io::Error {
    if error.kind() == ErrorKind::Refused { io::Error::new(io::ErrorKind::BrokenPipe, error) } else { error.into() }
}

impl AsyncWrite for Writer {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        if this.is_shut {
            let error = Error::new(ErrorKind::InvalidArgument, "cannot write to a stream after its `shutdown`");
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, error)));
        }
        // It never waits while there is credit, which lasts for megabytes.
        if this.monitor.world.engine().effort.add(0) {
            return step_aside(this.monitor.world.engine(), cx);
        }
        ready!(this.poll_all(cx, |outlet, cx| {
            ready!(outlet.poll_finished_sends(cx))?;
            outlet.poll_credit(cx)
        }))?;
        let part = &bytes[..bytes.len().min(if this.source.is_some() { relay::LONGEST_PART } else { LONGEST_PART })];
        match &mut this.outlets[..] {
            _ if part.is_empty() => {}
            [only] => only.send(part, part.len()),
            several => {
                // One copy, which all readers on this host read in place.
                let shared = this.monitor.world.keep(part)?;
                let taken = several.iter().filter_map(Outlet::first_needed).min();
                this.source.iter().for_each(|source| source.push(shared.clone(), taken.unwrap_or(u64::MAX)));
                let shared = Data::<u8>::from_span(shared)?;
                several.iter_mut().for_each(|outlet| outlet.send(&shared, part.len()));
            }
        }
        this.monitor.world.engine().effort.add(part.len());
        Poll::Ready(Ok(part.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.get_mut().poll_all(cx, Outlet::poll_finished_sends)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        this.is_shut = true;
        ready!(this.monitor.poll_start(cx)).map_err(broken_pipe)?;
        this.source.iter().for_each(relay::Source::close);
        this.poll_all(cx, Outlet::poll_close)
    }
}

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let readers = Vec::from_iter(self.outlets.iter().map(|outlet| outlet.to));
        f.debug_struct("Writer").field("to", &readers).finish_non_exhaustive()
    }
}
