//! The table of operations under way, and who waits for each.

use std::{
    any::Any,
    collections::VecDeque,
    mem,
    ops::{Index, IndexMut},
    task::Waker,
    time::Duration,
};

use super::{Label, Protocol, lists::Place, mailbox::MessageId, receive::Wanted, rounds::Schedule, tally::Tally};
use crate::{
    Error, Rank, Tag,
    memory::{Region, Span},
    sync::contain,
    wire::GroupId,
};

/// Good until the operation's completion is taken, or it is abandoned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OpId(usize);

/// The memory that an operation hands back, whether or not it succeeded.
#[derive(Debug, Default)]
pub enum Content {
    #[default]
    Nothing,
    Data(Span),
    Target(Region),
    Parts(Vec<Span>),
    Word(u64),
    /// What is not payload, such as a new communicator.
    Value(Box<dyn Any + Send + Sync>),
}

impl Content {
    pub fn into_value<V: Any>(self) -> Option<V> {
        if let Self::Value(value) = self { value.downcast().ok().map(|value| *value) } else { None }
    }
}

#[derive(Debug, Default)]
pub struct Completion {
    pub error: Option<Error>,
    pub content: Content,
    /// The payload bytes of the whole operation.
    pub len: usize,
    /// These two mean something only for a receive.
    pub source: Rank,
    pub tag: Tag,
}

impl Completion {
    #[inline]
    pub fn of(content: Content) -> Self {
        Self { content, ..Self::default() }
    }

    pub fn failed(error: Error, content: Content) -> Self {
        Self { error: Some(error), ..Self::of(content) }
    }
}

#[derive(Default)]
pub enum Waiter {
    /// Its owner will look again.
    #[default]
    Owner,
    Task(Waker),
    /// The collective that it is a step of.
    Parent,
    Nobody,
    /// It is a part of serving an access to a window.
    Responder,
    /// A dropped receive, which completes this message.
    Mailbox(MessageId),
    /// A dropped receive, whose message this later receive has matched.
    Heir(OpId),
}

#[derive(Clone, Copy, Default)]
pub(super) enum State {
    #[default]
    Running,
    /// A collective, with its place among the live ones.
    Calling(Place),
    /// A future of the executor's whose steps fail no collective.
    Aiding,
    /// A receive that is neither posted nor matched.
    Loose,
    Posted(Place),
    /// Its message is on its way into this receive's memory.
    Moving,
    /// Its message is on its way into the memory of a dropped receive.
    Following {
        carrier: OpId,
    },
    Done,
    /// Done, with a message that returns to the mailbox unless the completion is taken.
    Received,
}

/// Flat, and changed in place: moving its parts about would be most of the cost of a small message.
#[derive(Default)]
pub struct Entry {
    pub(super) state: State,
    pub(super) waiter: Waiter,
    pub(super) parent: Option<OpId>,
    pub tally: Tally,
    /// Its place among all that this rank has begun, and when that was.
    pub(super) serial: u64,
    pub(super) born: Duration,
    pub(super) error: Option<Error>,
    /// A target is here from the start, unless a transfer has it.
    pub(super) content: Content,
    /// For a receive: what it takes, and the message that it has matched.
    pub(super) wanted: Wanted,
    pub(super) label: Label,
    /// For a collective: its group, and its state if it runs as rounds.
    pub(super) group: GroupId,
    pub(super) schedule: Option<Box<Schedule>>,
}

impl Entry {
    #[inline]
    pub(super) fn take_target(&mut self) -> Option<Region> {
        if let Content::Target(target) = mem::take(&mut self.content) { Some(target) } else { None }
    }
}

/// What must happen outside the executor's lock, because it runs the user's code or takes long.
#[derive(Default)]
pub struct Deferred {
    wakers: Vec<Waker>,
    garbage: Vec<Content>,
}

impl Deferred {
    pub fn run(self) {
        self.wakers.into_iter().for_each(|waker| contain(|| waker.wake()));
        drop(self.garbage);
    }
}

#[derive(Default)]
pub struct Operations {
    entries: Vec<Entry>,
    /// Entries that hold no error, content or schedule, and are not in use.
    free: Vec<OpId>,
    deferred: Option<Deferred>,
    /// Collectives that can go on.
    pub runnable: VecDeque<OpId>,
    pub(super) for_responder: VecDeque<OpId>,
    /// Tasks ever woken, and payload bytes ever moved. Both wrap.
    pub woken: usize,
    pub moved: usize,
    begun: u64,
    /// How long this rank has been running, to the last tick.
    pub(super) now: Duration,
}

impl Operations {
    /// Adds an operation whose total is `bytes` plus the lengths of `messages`.
    #[inline(always)]
    pub(super) fn begin(&mut self, state: State, parent: Option<OpId>, bytes: usize, messages: usize) -> OpId {
        let op = self.free.pop().unwrap_or_else(|| self.grow());
        self.begun += 1;
        let entry = &mut self.entries[op.0];
        (entry.serial, entry.born) = (self.begun, self.now);
        (entry.state, entry.waiter, entry.parent) = (state, Waiter::Owner, parent);
        entry.tally = Tally::default();
        entry.tally.expect(bytes, messages);
        op
    }

    #[cold]
    fn grow(&mut self) -> OpId {
        self.entries.push(Entry::default());
        OpId(self.entries.len() - 1)
    }

    pub(super) fn live(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// The most that have been under way at once.
    pub(super) fn capacity(&self) -> usize {
        self.entries.len()
    }

    /// Ends an operation, complete or not.
    #[inline(always)]
    pub(super) fn remove(&mut self, op: OpId) -> Completion {
        self.free.push(op);
        let Entry { error, content, tally, label, .. } = &mut self[op];
        let (source, tag) = (label.source, label.envelope.tag);
        Completion { error: error.take(), content: mem::take(content), len: tally.total(), source, tag }
    }

    /// Whether the operation has succeeded, once it is complete.
    #[inline]
    pub fn succeeded(&self, op: OpId) -> Option<bool> {
        let entry = &self[op];
        matches!(entry.state, State::Done | State::Received).then_some(entry.error.is_none())
    }

    /// Ends the operation if it is complete.
    #[inline(always)]
    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        self.succeeded(op).map(|_| self.remove(op))
    }

    /// Likewise, into a completion that is empty.
    #[inline(always)]
    pub fn take_into(&mut self, op: OpId, done: &mut Completion) -> bool {
        if self.succeeded(op).is_none() {
            return false;
        }
        self.free.push(op);
        let Entry { error, content, tally, label, .. } = &mut self[op];
        mem::swap(error, &mut done.error);
        mem::swap(content, &mut done.content);
        (done.len, done.source, done.tag) = (tally.total(), label.source, label.envelope.tag);
        true
    }

    /// Ends a step of a collective if it is complete. If not, the collective becomes runnable when it is.
    #[inline]
    pub fn take_step(&mut self, step: OpId) -> Option<Completion> {
        if self.succeeded(step).is_some() {
            return Some(self.remove(step));
        }
        self[step].waiter = Waiter::Parent;
        None
    }

    /// Returns the waker that waited before, to be dropped outside the lock.
    #[inline]
    pub fn set_waiter(&mut self, op: OpId, waiter: Waiter) -> Option<Waker> {
        match mem::replace(&mut self[op].waiter, waiter) {
            Waiter::Task(waker) => Some(waker),
            _ => None,
        }
    }

    /// Has the task that waits for `op`, if any, look at it again.
    pub fn wake(&mut self, op: OpId) {
        if let Some(waker) = self.set_waiter(op, Waiter::Owner) {
            self.wake_later(waker);
        }
    }

    /// Tells whoever waits for `op` that it is complete.
    fn notify(&mut self, op: OpId) {
        let entry = &mut self[op];
        let parent = entry.parent;
        match mem::take(&mut entry.waiter) {
            Waiter::Owner => {}
            Waiter::Task(waker) => self.wake_later(waker),
            Waiter::Parent => self.runnable.extend(parent),
            Waiter::Responder => self.for_responder.push_back(op),
            Waiter::Nobody | Waiter::Mailbox(_) | Waiter::Heir(_) => {
                let content = self.remove(op).content;
                self.discard(content);
            }
        }
    }

    fn wake_later(&mut self, waker: Waker) {
        self.woken = self.woken.wrapping_add(1);
        self.deferred.get_or_insert_default().wakers.push(waker);
    }

    /// A receive has learnt its length.
    #[inline]
    pub(super) fn size(&mut self, receive: OpId, len: usize) {
        let entry = &mut self[receive];
        entry.tally.size(len);
        if let Some(parent) = entry.parent {
            self[parent].tally.size(len);
        }
    }

    #[inline]
    pub fn advance(&mut self, op: OpId, bytes: usize) {
        self.moved = self.moved.wrapping_add(bytes);
        let entry = &mut self[op];
        entry.tally.advance(bytes);
        if let (State::Loose | State::Moving, Some(parent)) = (entry.state, entry.parent) {
            self[parent].tally.advance(bytes);
        }
    }

    pub fn discard(&mut self, content: Content) {
        if !matches!(content, Content::Nothing) {
            self.deferred.get_or_insert_default().garbage.push(content);
        }
    }

    #[inline]
    pub fn has_deferred(&self) -> bool {
        self.deferred.is_some()
    }

    pub fn take_deferred(&mut self) -> Deferred {
        self.deferred.take().unwrap_or_default()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.entries.len() == self.free.len()
    }
}

impl Index<OpId> for Operations {
    type Output = Entry;

    #[inline]
    fn index(&self, op: OpId) -> &Entry {
        &self.entries[op.0]
    }
}

impl IndexMut<OpId> for Operations {
    #[inline]
    fn index_mut(&mut self, op: OpId) -> &mut Entry {
        &mut self.entries[op.0]
    }
}

impl Protocol {
    /// Completes an operation whose content is in place. `done` is the state that it waits in for its owner.
    #[inline(always)]
    pub(super) fn complete(&mut self, op: OpId, error: Option<Error>, done: State) {
        match error {
            None => {
                let rest = self.operations[op].tally.finish();
                self.operations.advance(op, rest);
            }
            Some(error) => self.note_failure(op, error),
        }
        let entry = &mut self.operations[op];
        entry.state = done;
        if !matches!(entry.waiter, Waiter::Owner) {
            self.operations.notify(op);
        }
    }

    #[cold]
    fn note_failure(&mut self, op: OpId, error: Error) {
        let is_call = |&parent: &OpId| !matches!(self.operations[parent].state, State::Aiding);
        if let Some(call) = self.operations[op].parent.filter(is_call) {
            self.break_for(self.operations[call].group, &error);
        }
        self.operations[op].error = Some(error);
    }

    pub(super) fn end(&mut self, op: OpId, error: Option<Error>, content: Content) {
        self.operations[op].content = content;
        self.complete(op, error, State::Done);
    }

    pub(super) fn succeed(&mut self, op: OpId, content: Content) {
        self.end(op, None, content);
    }

    pub(super) fn fail(&mut self, op: OpId, error: Error, content: Content) {
        self.end(op, Some(error), content);
    }

    /// As [`Self::abandon`], for an operation whose memory is not wanted.
    pub fn give_up(&mut self, op: OpId) {
        let content = self.abandon(op);
        self.operations.discard(content);
    }

    /// Gives an operation up. A receive consumes nothing, and anything else finishes unwatched.
    /// Returns the memory that is free at once.
    pub fn abandon(&mut self, op: OpId) -> Content {
        self.conclude(op);
        if !self.mourners.is_empty() && self.mourners.extract_if(.., |&mut mourner| mourner == op).count() > 0 {
            self.succeed(op, Content::Nothing);
        }
        let entry = &mut self.operations[op];
        entry.parent = None;
        match entry.state {
            State::Running | State::Calling(_) | State::Aiding => {
                entry.waiter = Waiter::Nobody;
                Content::Nothing
            }
            State::Loose | State::Posted(_) | State::Moving | State::Following { .. } => self.abandon_receive(op),
            State::Done => self.operations.remove(op).content,
            State::Received => self.put_back(op),
        }
    }
}
