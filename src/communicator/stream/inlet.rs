//! The receiving end of a pipe.

use std::{
    collections::VecDeque,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::{FutureExt, Stream};

use super::{END, KINDS, MORE, Route, number_in};
use crate::{
    Communicator, Data, Error, ErrorKind, Message, Operation, Rank, Result, Tag,
    communicator::{operation, point_to_point::message},
    protocol::{Content, Expects, OpId, Pattern, Receive, Sink},
};

/// Credit goes back in this many portions: seldom, and yet before its outlet has run out.
const REFUNDS: usize = 4;

/// The parts, each with its sender. It ends after its first error.
pub struct Inlet {
    world: Communicator,
    pub from: Rank,
    state: State,
}

enum State {
    Opening(Operation<OpenPipe>),
    /// The earliest receive is first, so as to be dropped first.
    Open(Option<Operation<Message>>, OpenPipe),
    Ended,
}

/// A pipe whose name has come. A background task makes it and may be the one to drop it, so its `Drop` ends the pipe.
struct OpenPipe {
    route: Route,
    _name: Option<Arc<str>>,
    /// Receives that bring parts while the program does something else.
    ahead: VecDeque<OpId>,
    /// How many parts the program has taken.
    parts: u64,
    /// For those.
    refund: usize,
    has_ended: bool,
}

impl OpenPipe {
    fn post(&mut self) {
        let receive = Receive { pattern: self.route.pattern(), expects: Expects::Anything, sink: Sink::Data };
        self.ahead.push_back(self.route.engine.receive(receive, None));
    }

    fn take(&mut self, len: usize) {
        self.parts += 1;
        self.refund += self.route.credit_for_part(len);
        if self.refund >= self.route.whole_credit() / REFUNDS {
            self.route.feed_back(MORE, mem::take(&mut self.refund));
        }
        self.post();
    }
}

impl Drop for OpenPipe {
    fn drop(&mut self) {
        self.route.engine.begin(|protocol| self.ahead.drain(..).rev().for_each(|receive| protocol.give_up(receive)));
        self.route.feed_back(END, 0);
        if !self.has_ended {
            self.route.drain();
        }
    }
}

impl Inlet {
    /// Pairs with the next outlet that `from` opens for this rank, with that tag in the scope of `parent`.
    /// Up to `ahead` parts arrive before they are asked for.
    pub fn open(parent: &Communicator, from: Rank, tag: Tag, ahead: usize) -> Result<Self> {
        let (scope, peer, name) = (parent.scope, parent.in_job(from)?, parent.usage.name.clone());
        let op = parent.engine().spawn(|task| async move {
            let opening = message::<u8>(task.receive(Pattern::new(scope, Some(peer), Some(tag))).await)?;
            let (engine, scope) = (task.engine, Route::scope_of(scope, peer, number_in(&opening.data, peer)?));
            let _name = name.map(|name| engine.lock().protocol.name_scope(scope, &name));
            let route = Route { engine, scope, peer };
            let mut pipe = OpenPipe { route, _name, ahead: VecDeque::new(), parts: 0, refund: 0, has_ended: false };
            (0..ahead).for_each(|_| pipe.post());
            Ok(Content::Value(Box::new(pipe)))
        })?;
        let state = State::Opening(parent.wait_without_timeout(op, operation::value));
        Ok(Self { world: parent.clone(), from, state })
    }

    fn poll_part(&mut self, cx: &mut Context) -> Poll<Result<Option<Data>>> {
        if let State::Opening(opening) = &mut self.state {
            self.state = State::Open(None, ready!(opening.poll_unpin(cx))?);
        }
        let State::Open(next, pipe) = &mut self.state else { return Poll::Ready(Ok(None)) };
        let earliest =
            || self.world.wait_without_timeout(pipe.ahead.pop_front().expect("one is always posted"), message);
        let Message { tag, data, .. } = ready!(next.get_or_insert_with(earliest).poll_unpin(cx))?;
        (*next, pipe.has_ended) = (None, tag % KINDS != MORE);
        Poll::Ready(match tag % KINDS {
            // Revoking a group discards the parts that were still with their sender, and no others.
            _ if tag / KINDS != pipe.parts => {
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
