//! The receiving end of a pipe.

use std::{
    collections::VecDeque,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::{FutureExt, Stream};

use super::{Credit, END, KINDS, MORE, Way, number_in};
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
    from: Rank,
    state: State,
}

enum State {
    Opening(Operation<Intake>),
    /// The earliest receive is first, so as to be dropped first.
    Open(Option<Operation<Message>>, Intake),
    Ended,
}

/// A pipe whose name has come. It is made by a background task, so dropping it does the right thing whoever does that.
struct Intake {
    way: Way,
    _name: Option<Arc<str>>,
    /// Receives that bring parts while the program does something else.
    ahead: VecDeque<OpId>,
    /// How many parts the program has taken.
    parts: u64,
    /// For those.
    refund: usize,
    has_ended: bool,
}

impl Intake {
    fn post(&mut self) {
        let receive = Receive { pattern: self.way.pattern(), expects: Expects::Anything, sink: Sink::Data };
        self.ahead.push_back(self.way.engine.receive(receive, None));
    }

    fn take(&mut self, len: usize) {
        let rates = Credit::of(&self.way.engine);
        self.parts += 1;
        self.refund += rates.for_part(len);
        if self.refund >= rates.whole / REFUNDS {
            self.way.feed_back(MORE, mem::take(&mut self.refund));
        }
        self.post();
    }
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.way.engine.begin(|protocol| self.ahead.drain(..).rev().for_each(|receive| protocol.give_up(receive)));
        self.way.feed_back(END, 0);
        if !self.has_ended {
            self.way.drain();
        }
    }
}

impl Inlet {
    /// Pairs with the next outlet that `from` opens for this rank, with that tag in the scope of `meeting`.
    /// Up to `ahead` parts arrive before they are asked for.
    pub fn open(meeting: &Communicator, from: Rank, tag: Tag, ahead: usize) -> Result<Self> {
        let (scope, peer, name) = (meeting.scope, meeting.in_job(from)?, meeting.usage.name.clone());
        let op = meeting.engine().spawn(|task| async move {
            let opening = message::<u8>(task.receive(Pattern::new(scope, Some(peer), Some(tag))).await)?;
            let (engine, scope) = (task.engine, Way::scope_of(scope, peer, number_in(&opening.data, peer)?));
            let _name = name.map(|name| engine.lock().protocol.name_scope(scope, &name));
            let way = Way { engine, scope, peer };
            let mut intake = Intake { way, _name, ahead: VecDeque::new(), parts: 0, refund: 0, has_ended: false };
            (0..ahead).for_each(|_| intake.post());
            Ok(Content::Value(Box::new(intake)))
        })?;
        let state = State::Opening(meeting.wait_without_timeout(op, operation::value));
        Ok(Self { world: meeting.clone(), from, state })
    }

    pub fn sender(&self) -> Rank {
        self.from
    }

    fn poll_part(&mut self, cx: &mut Context) -> Poll<Result<Option<Data>>> {
        if let State::Opening(opening) = &mut self.state {
            self.state = State::Open(None, ready!(opening.poll_unpin(cx))?);
        }
        let State::Open(next, intake) = &mut self.state else { return Poll::Ready(Ok(None)) };
        let earliest =
            || self.world.wait_without_timeout(intake.ahead.pop_front().expect("one is always posted"), message);
        let Message { tag, data, .. } = ready!(next.get_or_insert_with(earliest).poll_unpin(cx))?;
        (*next, intake.has_ended) = (None, tag % KINDS != MORE);
        Poll::Ready(match tag % KINDS {
            // Revoking a group discards the parts that were still with their sender, and no others.
            _ if tag / KINDS != intake.parts => {
                let (way, world) = (&intake.way, &self.world);
                let revocation = way.engine.lock().protocol.groups.revocation(way.scope.group());
                Err(revocation
                    .map_or_else(|| Error::garbled(self.from, "a stream"), |error| world.group().renumber(&error)))
            }
            MORE => {
                intake.take(data.len());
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
