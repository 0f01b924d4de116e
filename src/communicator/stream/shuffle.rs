//! A streaming all-to-all: a pipe from every rank to every rank.

use std::{
    fmt,
    marker::PhantomData,
    ops::Range,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures::{
    Sink, Stream, StreamExt,
    stream::{FusedStream, SelectAll},
};

use super::{FEWEST_PARTS, Step, inlet::Inlet, monitor::Monitor, outlet::Outlet};
use crate::{
    Communicator, Data, Element, Error, ErrorKind, Rank, Result, communicator::key::Reserved, memory::Span,
    wire::Collective,
};

/// What a sender holds for all its destinations: enough that a receiver's pause of some ms stops no other.
const BUDGET: usize = 32 << 20;
/// Parts that wait behind more than this leave the cache. So a sender that holds it yields once to its receivers, and
/// again whenever it holds a step more.
const CACHED: usize = 2 << 20;
const STEP_BETWEEN_YIELDS: usize = 256 << 10;

impl Communicator {
    /// A collective: a streaming all-to-all, with credit of its own. Any rank sends any number of parts to any, itself
    /// too. Those from one rank to another arrive whole and in order.
    ///
    /// Drive both halves at once, since a sender waits for receivers that do not read.
    ///
    /// ```
    /// # async fn example(world: allhands::Communicator) -> allhands::Result<()> {
    /// use futures::{StreamExt, TryStreamExt, stream};
    ///
    /// let (sender, receiver) = world.shuffle::<u64>();
    /// let parts = (0..100).map(|key| Ok((key as usize % world.size(), vec![key].into())));
    /// let sending = stream::iter(parts).forward(sender);
    /// let ((), mine) = futures::future::try_join(sending, receiver.try_collect::<Vec<_>>()).await?;
    /// # Ok(()) }
    /// ```
    pub fn shuffle<T: Element>(&self) -> (ShuffleSender<T>, ShuffleReceiver<T>) {
        let (barrier, scope) = (self.start_barrier::<T>(Ok(Collective::Shuffle)), self.scope(Reserved("shuffle")));
        let ahead = FEWEST_PARTS.div_ceil(self.size());
        let (mut sending, mut receiving) =
            (Monitor::new(self, Some(barrier.clone())), Monitor::new(self, Some(barrier)));
        let inlets: Result<_> = (0..self.size()).map(|from| Inlet::open(&scope, from, 0, ahead)).collect();
        let outlets: Result<_> = (0..self.size()).map(|to| Outlet::open(&scope, to, 0)).collect();
        let inlets = inlets.map_err(|error| receiving.fail(error)).unwrap_or_default();
        let outlets = outlets.map_err(|error| sending.fail(error)).unwrap_or_default();
        (
            ShuffleSender {
                outlets,
                monitor: sending,
                weight: 0,
                yields_at: CACHED,
                last: 0,
                is_closed: false,
                element: PhantomData,
            },
            ShuffleReceiver { inlets, monitor: receiving, has_ended: false, element: PhantomData },
        )
    }
}

/// Takes each part with its destination. From [`Communicator::shuffle`].
///
/// It waits only while it holds 32 MiB for all destinations together. After `flush` every part goes on by
/// itself. `close` ends this rank's share; dropped unclosed, or after an error, every receiver gets
/// [`Cut`](ErrorKind::Cut). Parts for a receiver that was dropped are discarded.
#[must_use = "dropping it cuts the shuffle"]
pub struct ShuffleSender<T: Element = u8> {
    outlets: Vec<Outlet>,
    monitor: Monitor,
    /// Of all outlets.
    weight: usize,
    /// The weight at which it next yields to its receivers.
    yields_at: usize,
    /// The destination of the latest part.
    last: Rank,
    is_closed: bool,
    element: PhantomData<fn() -> T>,
}

impl<T: Element> ShuffleSender<T> {
    pub(crate) fn check_open(&self, to: Rank) -> Result<()> {
        self.monitor.world.in_job(to)?;
        (to < self.outlets.len() && !self.is_closed).then_some(()).ok_or_else(|| {
            Error::new(ErrorKind::InvalidArgument, "cannot send in a shuffle that has been closed, or has failed")
        })
    }

    /// Takes elements that may be scattered. If it has failed since it was [checked](Self::check_open), its polls say so.
    pub(crate) fn push(&mut self, to: Rank, part: Span) {
        let Some(outlet) = self.outlets.get_mut(to) else { return };
        self.weight -= outlet.weight;
        outlet.push(part);
        (self.weight, self.last) = (self.weight + outlet.weight, to);
    }

    fn poll_one(&mut self, to: Rank, cx: &mut Context, step: Step) -> Poll<Result<()>> {
        let outlet = &mut self.outlets[to];
        self.weight -= outlet.weight;
        let poll = step(outlet, cx);
        self.weight += outlet.weight;
        // A rank that has left has dropped its receiver.
        poll.map(|outcome| {
            outcome.or_else(|error| if error.kind() == ErrorKind::PeerLeft { Ok(()) } else { Err(error) })
        })
    }

    /// Until `step` is ready on all those outlets, or the sender holds less than `enough`.
    fn poll_each(&mut self, ranks: Range<Rank>, cx: &mut Context, step: Step, enough: usize) -> Poll<Result<()>> {
        ready!(self.monitor.poll_start(cx))?;
        let mut awaited = Vec::new();
        let poll = 'polling: {
            for to in ranks {
                match self.poll_one(to, cx, step) {
                    failed @ Poll::Ready(Err(_)) => break 'polling failed,
                    _ if self.weight < enough => break 'polling Poll::Ready(Ok(())),
                    Poll::Ready(Ok(())) => {}
                    Poll::Pending => awaited.push(to),
                }
            }
            if awaited.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
        };
        let poll = self.monitor.watch(poll, cx, self.weight, || awaited);
        if let Poll::Ready(Err(_)) = poll {
            self.outlets.clear();
        }
        poll
    }
}

impl<T: Element> Sink<(Rank, Data<T>)> for ShuffleSender<T> {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        let this = self.get_mut();
        this.yields_at = this.yields_at.min(CACHED.max(this.weight + STEP_BETWEEN_YIELDS));
        if (this.yields_at..BUDGET).contains(&this.weight) {
            let poll = this.poll_each(0..this.outlets.len(), cx, Outlet::poll_empty, CACHED);
            if poll.is_pending() {
                this.yields_at = this.weight + STEP_BETWEEN_YIELDS;
                cx.waker().wake_by_ref();
            }
            return poll;
        } else if this.weight < BUDGET {
            return this.poll_each(this.last..this.last + 1, cx, Outlet::poll_finished_sends, 0);
        }
        this.poll_each(0..this.outlets.len(), cx, Outlet::poll_empty, BUDGET)
    }

    fn start_send(self: Pin<&mut Self>, (to, part): (Rank, Data<T>)) -> Result<()> {
        self.check_open(to).map(|()| self.get_mut().push(to, part.into_span()))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        let this = self.get_mut();
        this.poll_each(0..this.outlets.len(), cx, Outlet::poll_flush, 0)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        let this = self.get_mut();
        this.is_closed = true;
        this.poll_each(0..this.outlets.len(), cx, Outlet::poll_close, 0)
    }
}

/// The parts for this rank, each with its sender. From [`Communicator::shuffle`].
///
/// It ends when every rank has closed its sender, or after its first error. Dropping it discards the rest.
#[must_use = "dropping it discards this rank's parts"]
pub struct ShuffleReceiver<T: Element = u8> {
    inlets: SelectAll<Inlet>,
    monitor: Monitor,
    has_ended: bool,
    element: PhantomData<fn() -> T>,
}

type Part<T> = (Rank, Data<T>);

impl<T: Element> ShuffleReceiver<T> {
    fn poll_part(&mut self, cx: &mut Context) -> Poll<Result<Option<Part<T>>>> {
        let Self { inlets, monitor, .. } = self;
        ready!(monitor.poll_start(cx))?;
        let poll = inlets.poll_next_unpin(cx).map(Option::transpose);
        let next = ready!(monitor.watch(poll, cx, inlets.len(), || inlets.iter().map(|inlet| inlet.from).collect()))?;
        Poll::Ready(next.map(|(from, part)| Ok((from, part.cast()?))).transpose())
    }
}

impl<T: Element> Stream for ShuffleReceiver<T> {
    type Item = Result<(Rank, Data<T>)>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let next = if this.has_ended { None } else { ready!(this.poll_part(cx)).transpose() };
        if !matches!(next, Some(Ok(_))) {
            this.has_ended = true;
            this.inlets.clear();
        }
        Poll::Ready(next)
    }
}

impl<T: Element> FusedStream for ShuffleReceiver<T> {
    fn is_terminated(&self) -> bool {
        self.has_ended
    }
}

impl<T: Element> fmt::Debug for ShuffleSender<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ShuffleSender").field("of", &self.monitor.world).finish_non_exhaustive()
    }
}

impl<T: Element> fmt::Debug for ShuffleReceiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ShuffleReceiver").field("of", &self.monitor.world).finish_non_exhaustive()
    }
}
