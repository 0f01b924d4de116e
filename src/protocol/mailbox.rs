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
    memory::Span,
    wire::{Envelope, Location, ScopeId, TransferId},
};

/// Which messages a receive takes. `None` is any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    pub scope: ScopeId,
    pub collective: bool,
    pub source: Option<Rank>,
    pub tag: Option<Tag>,
}

/// A pattern's shape says which of source and tag it leaves open. One pattern of each shape fits a given message.
const SHAPES: usize = 4;
const ANY_SOURCE: usize = 1;
const ANY_TAG: usize = 2;

impl Pattern {
    #[inline]
    fn shape(&self) -> usize {
        usize::from(self.source.is_none()) * ANY_SOURCE + usize::from(self.tag.is_none()) * ANY_TAG
    }

    #[inline]
    fn fitting(label: &Label, shape: usize) -> Self {
        Self {
            scope: label.envelope.scope,
            collective: label.envelope.collective.is_some(),
            source: (shape & ANY_SOURCE == 0).then_some(label.source),
            tag: (shape & ANY_TAG == 0).then_some(label.envelope.tag),
        }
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
    pub lendable: bool,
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
        self.posted_by_shape[self.posted.remove(place).shape()] -= 1;
    }

    /// The earliest receive that fits the message.
    #[inline]
    pub fn first_receive(&self, label: &Label) -> Option<OpId> {
        let shapes = (0..SHAPES).filter(|&shape| self.posted_by_shape[shape] > 0);
        let fronts = shapes.filter_map(|shape| self.posted.front(&Pattern::fitting(label, shape)));
        fronts.min_by_key(|&(order, _)| order).map(|(_, receive)| receive)
    }

    pub fn has_receives(&self) -> bool {
        !self.posted.is_empty()
    }

    pub fn has_receives_from_anyone(&self) -> bool {
        self.posted_by_shape[ANY_SOURCE] + self.posted_by_shape[ANY_SOURCE | ANY_TAG] > 0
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
        if self.messages.is_empty() {
            return None;
        }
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

    pub fn messages(&self) -> impl Iterator<Item = (MessageId, &Label)> {
        self.messages.iter().map(|(id, message)| (MessageId(id), &message.label))
    }
}
