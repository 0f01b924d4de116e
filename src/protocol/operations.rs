//! The table of operations under way, and who waits for each.

use std::{
    collections::VecDeque,
    mem,
    ops::{Index, IndexMut},
    task::Waker,
};

use slab::Slab;

use super::{Findings, Label, Protocol, mailbox::MessageId, receive::Receiving, tally::Tally};
use crate::{
    Error,
    memory::{Region, Span},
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
    Findings(Box<Findings>),
}

#[derive(Debug, Default)]
pub struct Completion {
    pub error: Option<Error>,
    /// Of the message received. Other operations set only its length, to their total.
    pub label: Label,
    pub content: Content,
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
    /// A dropped receive, which completes this message.
    Mailbox(MessageId),
    /// A dropped receive, whose message this later receive has matched.
    Heir(OpId),
}

pub(super) enum State {
    Running,
    Receiving(Receiving),
    Done(Completion),
    /// Done, with a message that returns to the mailbox unless the completion is taken.
    Received(Completion),
}

pub struct Entry {
    pub(super) state: State,
    pub(super) waiter: Waiter,
    pub(super) parent: Option<OpId>,
    pub tally: Tally,
}

/// What must happen outside the executor's lock, because it runs the user's code or takes long.
#[derive(Default)]
pub struct Deferred {
    wakers: Vec<Waker>,
    garbage: Vec<Content>,
}

impl Deferred {
    pub fn run(self) {
        self.wakers.into_iter().for_each(Waker::wake);
        drop(self.garbage);
    }
}

#[derive(Default)]
pub struct Operations {
    entries: Slab<Entry>,
    deferred: Deferred,
    /// Collectives that can go on.
    pub runnable: VecDeque<OpId>,
    /// Tasks ever woken, and payload bytes ever moved. Both wrap.
    pub woken: usize,
    pub moved: usize,
}

impl Operations {
    /// Adds an operation whose total is `bytes` plus the lengths of `messages`.
    #[inline]
    pub(super) fn begin(&mut self, state: State, parent: Option<OpId>, bytes: usize, messages: usize) -> OpId {
        let mut tally = Tally::default();
        tally.expect(bytes, messages);
        OpId(self.entries.insert(Entry { state, waiter: Waiter::Owner, parent, tally }))
    }

    #[inline]
    pub(super) fn remove(&mut self, op: OpId) -> Entry {
        self.entries.remove(op.0)
    }

    /// The completion, which stays in the table.
    #[inline]
    pub fn peek(&self, op: OpId) -> Option<&Completion> {
        match &self[op].state {
            State::Done(completion) | State::Received(completion) => Some(completion),
            State::Running | State::Receiving(_) => None,
        }
    }

    /// Ends the operation if it is complete.
    #[inline]
    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        self.peek(op)?;
        match self.remove(op).state {
            State::Done(completion) | State::Received(completion) => Some(completion),
            State::Running | State::Receiving(_) => None,
        }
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

    fn wake_later(&mut self, waker: Waker) {
        self.woken = self.woken.wrapping_add(1);
        self.deferred.wakers.push(waker);
    }

    /// A receive has learnt its length.
    #[inline]
    pub(super) fn size(&mut self, receive: OpId, len: usize) {
        for op in [Some(receive), self[receive].parent].into_iter().flatten() {
            self[op].tally.size(len);
        }
    }

    #[inline]
    pub(super) fn advance(&mut self, op: OpId, bytes: usize) {
        self.moved = self.moved.wrapping_add(bytes);
        let entry = &mut self[op];
        entry.tally.advance(bytes);
        if let (State::Receiving(_), Some(parent)) = (&entry.state, entry.parent) {
            self[parent].tally.advance(bytes);
        }
    }

    pub fn discard(&mut self, content: Content) {
        if !matches!(content, Content::Nothing) {
            self.deferred.garbage.push(content);
        }
    }

    #[inline]
    pub fn take_deferred(&mut self) -> Option<Deferred> {
        (!self.deferred.wakers.is_empty() || !self.deferred.garbage.is_empty()).then(|| mem::take(&mut self.deferred))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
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
    /// Completes an operation. `done` is the state that it waits in for its owner.
    #[inline]
    pub(super) fn complete(&mut self, op: OpId, mut completion: Completion, done: fn(Completion) -> State) {
        let entry = &mut self.operations[op];
        let parent = entry.parent;
        match &completion.error {
            None => {
                let (total, rest) = entry.tally.finish();
                completion.label.len = total;
                self.operations.advance(op, rest);
            }
            Some(error) if parent.is_some() => drop(self.break_for(error)),
            Some(_) => {}
        }
        let operations = &mut self.operations;
        match mem::take(&mut operations[op].waiter) {
            Waiter::Owner => {}
            Waiter::Task(waker) => operations.wake_later(waker),
            Waiter::Parent => operations.runnable.extend(parent),
            Waiter::Nobody | Waiter::Mailbox(_) | Waiter::Heir(_) => {
                operations.remove(op);
                return operations.discard(completion.content);
            }
        }
        operations[op].state = done(completion);
    }

    pub(super) fn succeed(&mut self, op: OpId, content: Content) {
        self.complete(op, Completion::of(content), State::Done);
    }

    pub(super) fn fail(&mut self, op: OpId, error: Error, content: Content) {
        self.complete(op, Completion::failed(error, content), State::Done);
    }

    /// Gives an operation up. A receive consumes nothing, and anything else finishes unwatched.
    /// Returns the memory that is free at once.
    pub fn abandon(&mut self, op: OpId) -> Content {
        self.conclude(op);
        let entry = &mut self.operations[op];
        entry.parent = None;
        match entry.state {
            State::Running => entry.waiter = Waiter::Nobody,
            State::Receiving(_) => return self.abandon_receive(op),
            State::Done(_) => return self.operations.take(op).unwrap_or_default().content,
            State::Received(_) => {
                let completion = self.operations.take(op).unwrap_or_default();
                return self.put_back(completion);
            }
        }
        Content::Nothing
    }
}
