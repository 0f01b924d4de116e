//! Receives that wait for a message, and messages that wait for a receive.
//!
//! Both are filed by pattern, so a match takes the same time however many of either there are.

use slab::Slab;

use super::{
    OpId,
    lists::{Lists, Place},
};
use crate::{
    Rank, Tag,
    memory::{Access, Span},
    wire::{CallId, Envelope, GroupId, Location, Role, ScopeId, TransferId},
};

/// Which messages a receive takes. Compact, since it is compared for every message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pattern {
    pub scope: ScopeId,
    /// Zero where the shape leaves them open.
    tag: Tag,
    source: u32,
    shape: u8,
    pub class: Class,
}

/// Messages of different classes never match.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Class {
    #[default]
    Message,
    Step,
    /// No receive is posted for these.
    Request,
    Reply,
}

/// A pattern's shape says which of source and tag it leaves open. One pattern of each shape fits a given message.
const SHAPES: usize = 4;
const EXACT: usize = 0;
const ANY_SOURCE: usize = 1;
const ANY_TAG: usize = 2;

impl Pattern {
    /// For the user's messages. `None` is any.
    #[inline]
    pub fn new(scope: ScopeId, source: Option<Rank>, tag: Option<Tag>) -> Self {
        let shape = usize::from(source.is_none()) * ANY_SOURCE + usize::from(tag.is_none()) * ANY_TAG;
        Self {
            scope,
            tag: tag.unwrap_or(0),
            source: source.unwrap_or(0) as u32,
            shape: shape as u8,
            class: Class::Message,
        }
    }

    #[inline]
    pub fn of_call(call: CallId, source: Rank) -> Self {
        Self { class: Class::Step, ..Self::new(call.scope, Some(source), Some(call.order)) }
    }

    pub fn of_reply(scope: ScopeId, source: Rank, tag: Tag) -> Self {
        Self { class: Class::Reply, ..Self::new(scope, Some(source), Some(tag)) }
    }

    #[inline]
    pub fn source(&self) -> Option<Rank> {
        (self.shape() & ANY_SOURCE == 0).then_some(self.source as Rank)
    }

    pub fn tag(&self) -> Option<Tag> {
        (self.shape() & ANY_TAG == 0).then_some(self.tag)
    }

    /// The group whose collectives it belongs to, if any.
    #[inline]
    pub fn collective_group(&self) -> Option<GroupId> {
        (self.class == Class::Step).then(|| self.scope.group())
    }

    #[inline]
    fn shape(&self) -> usize {
        usize::from(self.shape) % SHAPES
    }

    #[inline]
    fn fitting(Label { source, envelope, .. }: &Label, shape: usize) -> Self {
        let (source, tag) =
            ((shape & ANY_SOURCE == 0).then_some(*source), (shape & ANY_TAG == 0).then_some(envelope.tag));
        let class = match envelope.role {
            Role::Message | Role::Answer { .. } => Class::Message,
            Role::Step { .. } => Class::Step,
            Role::Request { .. } => Class::Request,
            Role::Reply | Role::Reject { .. } => Class::Reply,
        };
        Self { class, ..Self::new(envelope.scope, source, tag) }
    }
}

/// All that is known of a message but its bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Label {
    pub source: Rank,
    pub envelope: Envelope,
    pub len: usize,
    /// Its place among this rank's messages, to which it returns if its receive is dropped.
    pub order: u64,
}

pub enum Body {
    Here {
        data: Span,
        debt: Debt,
    },
    /// Still with its sender.
    Offered(Offer),
    /// On its way into the memory of a receive that was dropped.
    Arriving {
        carrier: OpId,
    },
    /// Its sender departed first. It keeps its place, so that a receive does not take the next message for this one.
    Lost,
}

impl Body {
    /// Whether its send has resolved, or will without a receive.
    pub fn is_delivered(&self) -> bool {
        !matches!(self, Self::Offered(_) | Self::Here { debt: Debt::Send(_), .. })
    }
}

/// What is owed to the sender of a message once it has been received.
pub enum Debt {
    Nothing,
    Credit,
    /// This rank sent it to itself, and the send resolves only then.
    Send(OpId),
}

#[derive(Clone, Copy)]
pub struct Offer {
    pub id: TransferId,
    pub source: Option<Location>,
    pub access: Access,
    pub zero_copy: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct MessageId(usize);

pub struct Unmatched {
    pub label: Label,
    pub body: Body,
    places: [Option<Place>; SHAPES],
}

#[derive(Default)]
pub struct Mailbox {
    clock: u64,
    posted: Lists<Pattern, OpId>,
    posted_by_shape: [usize; SHAPES],
    messages: Slab<Unmatched>,
    index: Lists<Pattern, MessageId>,
    /// Messages are filed only under the shapes that the program has used.
    indexed: [bool; SHAPES],
}

impl Mailbox {
    /// The order of the next receive or message.
    #[inline]
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    #[inline]
    pub fn post(&mut self, pattern: Pattern, order: u64, receive: OpId) -> Place {
        self.posted_by_shape[pattern.shape()] += 1;
        self.posted.insert(pattern, order, receive)
    }

    #[inline]
    pub fn unpost(&mut self, place: Place) {
        self.posted_by_shape[self.posted.remove(place).0.shape()] -= 1;
    }

    /// The earliest receive that fits the message.
    #[inline(always)]
    pub fn first_receive(&self, label: &Label) -> Option<OpId> {
        if self.posted_by_shape[EXACT + 1..] == [0; SHAPES - 1] {
            return self.posted.front(&Pattern::fitting(label, EXACT)).map(|(_, receive)| receive);
        }
        self.first_receive_of_any_shape(label)
    }

    #[inline(never)]
    fn first_receive_of_any_shape(&self, label: &Label) -> Option<OpId> {
        let shapes = (0..SHAPES).filter(|&shape| self.posted_by_shape[shape] > 0);
        let fronts = shapes.filter_map(|shape| self.posted.front(&Pattern::fitting(label, shape)));
        fronts.min_by_key(|&(order, _)| order).map(|(_, receive)| receive)
    }

    #[inline]
    pub fn has_receives(&self) -> bool {
        !self.posted.is_empty()
    }

    pub fn posted_count(&self) -> usize {
        self.posted_by_shape.iter().sum()
    }

    pub fn has_receives_from_anyone(&self) -> bool {
        self.posted_by_shape[ANY_SOURCE] + self.posted_by_shape[ANY_SOURCE | ANY_TAG] > 0
    }

    pub fn posted(&self) -> impl Iterator<Item = (&Pattern, OpId)> {
        self.posted.iter()
    }

    pub fn receives_where(&self, chosen: impl Fn(&Pattern) -> bool) -> Vec<OpId> {
        self.posted.iter().filter(|(pattern, _)| chosen(pattern)).map(|(_, receive)| receive).collect()
    }

    pub fn store(&mut self, label: Label, body: Body) -> MessageId {
        let id = MessageId(self.messages.vacant_key());
        let mut file = |shape| self.index.insert(Pattern::fitting(&label, shape), label.order, id);
        let places = std::array::from_fn(|shape| self.indexed[shape].then(|| file(shape)));
        self.messages.insert(Unmatched { label, body, places });
        id
    }

    pub fn take(&mut self, id: MessageId) -> (Label, Body) {
        let Unmatched { label, body, places } = self.messages.remove(id.0);
        for place in places.into_iter().flatten() {
            self.index.remove(place);
        }
        (label, body)
    }

    pub fn message(&mut self, id: MessageId) -> &mut Unmatched {
        &mut self.messages[id.0]
    }

    /// The earliest message that fits the pattern.
    #[inline]
    pub fn first_message(&mut self, pattern: &Pattern) -> Option<MessageId> {
        if self.messages.is_empty() { None } else { self.look_up(pattern) }
    }

    #[inline(never)]
    fn look_up(&mut self, pattern: &Pattern) -> Option<MessageId> {
        if !self.indexed[pattern.shape()] {
            self.index_by(pattern.shape());
        }
        self.index.front(pattern).map(|(_, id)| id)
    }

    #[cold]
    fn index_by(&mut self, shape: usize) {
        self.indexed[shape] = true;
        let mut messages: Vec<_> = self.messages.iter_mut().collect();
        messages.sort_unstable_by_key(|(_, message)| message.label.order);
        for (id, Unmatched { label, places, .. }) in messages {
            places[shape] = Some(self.index.insert(Pattern::fitting(label, shape), label.order, MessageId(id)));
        }
    }

    pub fn messages(&self) -> impl Iterator<Item = (MessageId, &Unmatched)> {
        self.messages.iter().map(|(id, message)| (MessageId(id), message))
    }
}
