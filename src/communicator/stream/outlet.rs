//! The sending end of a pipe.

use std::{
    collections::VecDeque,
    task::{Context, Poll, ready},
};

use futures::FutureExt;

use super::{END, FEWEST_PARTS, KINDS, MORE, Route, number_in, relay};
use crate::{
    Any, Communicator, Message, Operation, Payload, Rank, Result, Tag,
    memory::{Span, SpanOf},
    protocol::{LONGEST_WINDOW, cost},
};

pub struct Outlet {
    /// In the pipe's own scope.
    pipe: Communicator,
    pub to: Rank,
    route: Route,
    /// In bytes. Below zero after parts that took more than was left.
    credit: isize,
    /// How many have been sent, and how many of those the reader is known to have taken.
    parts: u64,
    taken: u64,
    /// Parts that wait for credit.
    held: VecDeque<Span>,
    /// Each with its weight.
    sends: VecDeque<(Operation<()>, usize)>,
    /// Roughly the memory that those two hold.
    pub weight: usize,
    feedback: Option<Operation<Message>>,
    state: State,
    /// Its parts go by a relay, and it only counts them.
    is_relayed: bool,
    /// Ends when that has brought them all.
    arrival: Option<Operation<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// Its last message is on its way.
    Ended,
    /// Its inlet has gone, so parts are discarded.
    Abandoned,
}

impl Outlet {
    /// Pairs with the next inlet that `to` opens for this rank, with that tag in the scope of `parent`.
    pub fn open(parent: &Communicator, to: Rank, tag: Tag) -> Result<Self> {
        let (route, opening) = Route::open(parent, to, tag)?;
        let name = parent.usage.name.as_deref().map(|name| route.engine.lock().protocol.name_scope(route.scope, name));
        Ok(Self {
            pipe: Communicator { timeout: None, ..parent.in_scope(route.scope, name) },
            to,
            credit: route.first_credit() as isize,
            route,
            parts: 0,
            taken: 0,
            held: VecDeque::new(),
            sends: [(opening, 0)].into(),
            weight: 0,
            feedback: None,
            state: State::Open,
            is_relayed: false,
            arrival: None,
        })
    }

    /// Likewise, to a reader that gets its parts from `source`.
    pub fn relayed(parent: &Communicator, to: Rank, source: &relay::Source) -> Result<Self> {
        let mut this = Self::open(parent, to, 0)?;
        (this.is_relayed, this.credit) = (true, relay::WINDOW as isize);
        this.arrival = Some(source.serve(parent, to)?);
        Ok(this)
    }

    /// The first part that its reader may yet ask a relay's source for.
    pub fn first_needed(&self) -> Option<u64> {
        (self.is_relayed && !self.is_abandoned()).then_some(self.taken)
    }

    fn has_credit(&self) -> bool {
        self.credit > 0 || self.parts - self.taken < FEWEST_PARTS as u64
    }

    pub fn is_abandoned(&self) -> bool {
        self.state == State::Abandoned
    }

    /// Sends a part whether or not there is credit. None may be held.
    pub fn send(&mut self, part: impl Payload, len: usize) {
        if self.state == State::Open {
            self.credit = self.credit.saturating_sub_unsigned(cost(len));
            if !self.is_relayed {
                self.weight += cost(len);
                self.sends.push_back((self.pipe.send(self.to, self.parts * KINDS + MORE, part), cost(len)));
            }
            self.parts += 1;
        }
    }

    /// Sends a part as soon as there is credit.
    pub fn push(&mut self, part: Span) {
        if self.state == State::Open {
            self.weight += cost(part.len());
            self.held.push_back(part);
            self.release();
        }
    }

    fn release(&mut self) {
        while self.has_credit()
            && let Some(part) = self.held.pop_front()
        {
            let len = part.len();
            self.weight -= cost(len);
            self.send(SpanOf::<u8>::from(part), len);
        }
    }

    /// Forgets the sends that have ended, and spends any credit that has come. It is pending only to yield.
    pub fn poll_finished_sends(&mut self, cx: &mut Context) -> Poll<Result<()>> {
        while self.sends.front().is_some_and(|(send, _)| send.is_finished()) {
            ready!(self.poll_send(cx))?;
        }
        while !self.held.is_empty() && self.feedback().is_finished() {
            ready!(self.poll_feedback(cx))?;
        }
        Poll::Ready(Ok(()))
    }

    /// Until another part can go at once.
    pub fn poll_credit(&mut self, cx: &mut Context) -> Poll<Result<()>> {
        while self.state == State::Open && !self.has_credit() {
            ready!(self.poll_feedback(cx))?;
        }
        Poll::Ready(Ok(()))
    }

    /// Until every part goes on by itself.
    pub fn poll_flush(&mut self, cx: &mut Context) -> Poll<Result<()>> {
        while !self.held.is_empty() {
            ready!(self.poll_feedback(cx))?;
        }
        Poll::Ready(Ok(()))
    }

    /// Until every part is out of this rank's hands.
    pub fn poll_empty(&mut self, cx: &mut Context) -> Poll<Result<()>> {
        let flushed = self.poll_flush(cx)?;
        while !self.sends.is_empty() {
            ready!(self.poll_send(cx))?;
        }
        flushed.map(Ok)
    }

    /// Likewise, with the end after them.
    pub fn poll_close(&mut self, cx: &mut Context) -> Poll<Result<()>> {
        ready!(self.poll_flush(cx))?;
        if self.state == State::Open {
            let end = self.arrival.take().unwrap_or_else(|| self.pipe.send(self.to, self.parts * KINDS + END, ""));
            self.sends.push_back((end, 0));
            self.stop_listening();
        }
        self.poll_empty(cx)
    }

    fn poll_send(&mut self, cx: &mut Context) -> Poll<Result<()>> {
        let outcome = ready!(self.sends[0].0.poll_unpin(cx));
        self.weight -= self.sends.pop_front().map_or(0, |(_, weight)| weight);
        Poll::Ready(outcome.inspect_err(|_| self.abandon()))
    }

    fn feedback(&mut self) -> &mut Operation<Message> {
        let Self { pipe, to, feedback, .. } = self;
        feedback.get_or_insert_with(|| Communicator { scope: pipe.scope.reverse(), ..pipe.clone() }.recv(*to, Any))
    }

    fn poll_feedback(&mut self, cx: &mut Context) -> Poll<Result<()>> {
        let outcome = ready!(self.feedback().poll_unpin(cx));
        self.feedback = None;
        let read = |message: Message| Ok((message.tag, number_in(&message.data, self.to)?));
        match outcome.and_then(read).inspect_err(|_| self.abandon())? {
            (tag, credit) if tag % KINDS == MORE => {
                self.credit = self.credit.saturating_add_unsigned(credit as usize).min(LONGEST_WINDOW as isize);
                self.taken = (tag / KINDS).min(self.parts);
                self.release();
            }
            _ => {
                self.cut();
                self.state = State::Ended;
                self.abandon();
            }
        }
        Poll::Ready(Ok(()))
    }

    fn stop_listening(&mut self) {
        (self.feedback, self.state) = (None, State::Ended);
        self.route.reverse().drain(drop);
    }

    fn cut(&self) {
        if !self.is_relayed {
            self.route.cut(self.parts);
        }
    }

    /// Cuts the pipe, unless it has ended.
    fn abandon(&mut self) {
        if self.state == State::Open {
            self.cut();
            self.stop_listening();
        }
        self.held.clear();
        self.sends.clear();
        (self.weight, self.state) = (0, State::Abandoned);
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.abandon();
    }
}
