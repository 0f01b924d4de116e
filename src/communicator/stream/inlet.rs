//! The receiving end of a pipe.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::{FutureExt, Stream};

use super::{END, KINDS, LOST, MORE, Route, refunds::Refunds, relay};
use crate::{
    Communicator, Data, Error, ErrorKind, Message, Operation, Rank, Result, Tag,
    communicator::{operation, point_to_point::message},
    protocol::{Content, OpId, cost},
};

/// Parts so short that more would be needed are eager, and wait for no receive.
const MOST_AHEAD: usize = 256;

/// The parts, each with its sender. It ends after its first error.
pub struct Inlet {
    world: Communicator,
    pub from: Rank,
    state: State,
    /// Knows why a relayed stream was lost.
    relay: Option<Operation<()>>,
}

enum State {
    Opening(Operation<OpenPipe>),
    /// The earliest receive is first, so as to be dropped first.
    Open(Option<Operation<Message>>, OpenPipe),
    Lost,
    Ended,
}

/// A pipe whose name has come. A background task makes it and may be the one to drop it, so its `Drop` ends the pipe.
struct OpenPipe {
    route: Route,
    _name: Option<Arc<str>>,
    /// Receives that bring parts while the program does something else.
    ahead: VecDeque<OpId>,
    fewest_ahead: usize,
    /// `None` once it is dropped.
    refunds: Option<Refunds>,
    is_relayed: bool,
    has_ended: bool,
}

impl OpenPipe {
    fn post(&mut self, count: usize) {
        while self.ahead.len() < self.fewest_ahead.max(count) {
            self.ahead.push_back(self.route.engine.receive(self.route.receive(), None));
        }
    }

    /// How many the program has taken.
    fn parts(&self) -> u64 {
        self.refunds.as_ref().map_or(0, |refunds| refunds.parts)
    }

    fn take(&mut self, len: usize) {
        let need = self.route.need();
        self.refunds.iter_mut().for_each(|refunds| refunds.take(len, need));
        self.post((need / cost(len)).min(MOST_AHEAD));
    }
}

impl Drop for OpenPipe {
    fn drop(&mut self) {
        self.route.engine.begin(|protocol| self.ahead.drain(..).rev().for_each(|receive| protocol.give_up(receive)));
        // The parts of a relay keep coming, and only credit bounds how many wait to be passed on.
        let mut refunds = self.refunds.take().filter(|_| self.is_relayed);
        if !self.has_ended {
            self.route.drain(move |len| refunds.iter_mut().for_each(|refunds| refunds.take(len, 0)));
        }
    }
}

impl Inlet {
    /// Pairs with the next outlet that `from` opens for this rank, with that tag in the scope of `parent`.
    /// At least `ahead` parts may arrive before they are asked for.
    pub fn open(parent: &Communicator, from: Rank, tag: Tag, ahead: usize) -> Result<Self> {
        Self::new(parent, from, tag, ahead, None)
    }

    /// Likewise for a broadcast from `root`, whose parts `relay` passes on to this rank.
    pub fn relayed(parent: &Communicator, root: Rank, relay: Rank) -> Result<Self> {
        let (arrivals, relay) = relay::begin(parent, root, relay)?;
        Ok(Self { relay: Some(relay), ..Self::new(parent, root, 0, 1, Some(arrivals))? })
    }

    fn new(parent: &Communicator, from: Rank, tag: Tag, fewest_ahead: usize, relayed: Option<Route>) -> Result<Self> {
        let (scope, peer, name) = (parent.scope, parent.in_job(from)?, parent.usage.name.clone());
        let op = parent.engine().spawn(|task| async move {
            let opening = Route::accept(&task, scope, peer, tag).await;
            let direct = opening.inspect_err(|_| relayed.iter().for_each(|route| route.drain(drop)))?;
            let is_relayed = relayed.is_some();
            let window = if is_relayed { relay::WINDOW } else { direct.first_credit() };
            let (refunds, route) = (Some(Refunds::new(direct.clone(), window)), relayed.unwrap_or(direct));
            let _name = name.map(|name| route.engine.lock().protocol.name_scope(route.scope, &name));
            let (ahead, has_ended) = Default::default();
            let mut pipe = OpenPipe { route, _name, ahead, fewest_ahead, refunds, is_relayed, has_ended };
            pipe.post(0);
            Ok(Content::Value(Box::new(pipe)))
        })?;
        let state = State::Opening(parent.wait_without_timeout(op, operation::value));
        Ok(Self { world: parent.clone(), from, state, relay: None })
    }

    fn poll_part(&mut self, cx: &mut Context) -> Poll<Result<Option<Data>>> {
        if let State::Opening(opening) = &mut self.state {
            self.state = State::Open(None, ready!(opening.poll_unpin(cx))?);
        }
        if let State::Lost = self.state {
            ready!(self.relay.as_mut().map_or(Poll::Ready(Ok(())), |relay| relay.poll_unpin(cx)))?;
            return Poll::Ready(Err(self.cut("lost a part")));
        }
        let State::Open(next, pipe) = &mut self.state else { return Poll::Ready(Ok(None)) };
        let earliest =
            || self.world.wait_without_timeout(pipe.ahead.pop_front().expect("one is always posted"), message);
        let Message { tag, data, .. } = ready!(next.get_or_insert_with(earliest).poll_unpin(cx))?;
        (*next, pipe.has_ended) = (None, tag % KINDS != MORE);
        Poll::Ready(match tag % KINDS {
            // Revoking a group discards the parts that were still with their sender, and no others.
            _ if tag / KINDS != pipe.parts() => {
                let (route, world) = (&pipe.route, &self.world);
                let revocation = route.engine.lock().protocol.groups.revocation(route.scope.group());
                Err(revocation
                    .map_or_else(|| Error::garbled(self.from, "a stream"), |error| world.group().renumber(&error)))
            }
            MORE => {
                pipe.take(data.len());
                Ok(Some(data))
            }
            END => Ok(None),
            LOST => {
                self.state = State::Lost;
                return self.poll_part(cx);
            }
            _ => Err(self.cut("dropped its sender")),
        })
    }

    fn cut(&self, how: &str) -> Error {
        let (rank, from) = (self.world.rank(), self.from);
        let message =
            format!("the stream from rank {from} to rank {rank} was cut short: rank {from} {how} before its end");
        Error::blaming(ErrorKind::Cut, Vec::from_iter((from != rank).then_some(from)), message)
    }
}

impl Stream for Inlet {
    type Item = Result<(Rank, Data)>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let outcome = match ready!(this.poll_part(cx)) {
            Ok(Some(part)) => return Poll::Ready(Some(Ok((this.from, part)))),
            Ok(None) => None,
            Err(error) if error.kind() == ErrorKind::PeerLeft => Some(Err(this.cut("left the job"))),
            Err(error) => Some(Err(error)),
        };
        this.state = State::Ended;
        Poll::Ready(outcome)
    }
}
