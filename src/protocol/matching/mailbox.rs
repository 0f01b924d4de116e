//! Receives that wait for a message, and messages that wait for a receive.
//!
//! Both are filed by pattern, so a match takes the same time however many of either there are.

use slab::Slab;

use super::pattern::{ANY_SOURCE, ANY_TAG, EXACT, Label, Pattern, SHAPES};
use crate::{
    Error, Rank,
    memory::Span,
    protocol::{
        lists::{Lists, Place},
        ops::OpId,
    },
    wire::{Envelope, Offer, TransferId},
};

/// Where the bytes of a message are.
pub enum Body {
    Here(Span, OnReceipt),
    /// Still with its sender.
    Offered(Offer),
    /// On its way into the memory of this receive, its carrier, which was dropped.
    Arriving(OpId),
    /// Its sender departed first. It keeps its place, so that a receive does not take the next message for this one.
    Lost(Error),
}

impl Body {
    /// Whether its send has resolved, or will without a receive.
    pub fn is_delivered(&self) -> bool {
        !matches!(self, Self::Offered(_) | Self::Here(_, OnReceipt::CompleteSend(_)))
    }
}

/// What the sender of a message is due once that has been received.
pub enum OnReceipt {
    Nothing,
    RefundCredit,
    /// This rank sent it to itself, and had no credit for it.
    CompleteSend(OpId),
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
    pub(super) fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    #[inline(always)]
    pub(super) fn post(&mut self, pattern: Pattern, order: u64, receive: OpId) -> Place {
        self.posted_by_shape[pattern.shape()] += 1;
        self.posted.insert(pattern, order, receive)
    }

    #[inline(always)]
    pub(super) fn unpost(&mut self, place: Place) {
        self.posted_by_shape[self.posted.remove(place).0.shape()] -= 1;
    }

    /// The earliest receive that fits the message.
    #[inline(always)]
    pub(super) fn first_receive(&self, label: &Label) -> Option<OpId> {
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

    pub fn has_receives(&self) -> bool {
        !self.posted.is_empty()
    }

    pub fn has_receives_from_anyone(&self) -> bool {
        self.posted_by_shape[ANY_SOURCE] + self.posted_by_shape[ANY_SOURCE | ANY_TAG] > 0
    }

    pub fn posted(&self) -> impl Iterator<Item = (Pattern, OpId)> {
        self.posted.iter().map(|(pattern, receive)| (*pattern, receive))
    }

    pub(super) fn store(&mut self, label: Label, body: Body) -> MessageId {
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

    pub(super) fn message(&mut self, id: MessageId) -> &mut Unmatched {
        &mut self.messages[id.0]
    }

    /// The earliest message that fits the pattern.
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

    /// The messages that fit the pattern, earliest first.
    fn fitting(&mut self, pattern: &Pattern) -> impl Iterator<Item = (MessageId, &Body)> {
        self.first_message(pattern);
        self.index.queue(pattern).map(|id| (id, &self.messages[id.0].body))
    }

    /// How many receives are posted with this very pattern, and how many messages fit it.
    pub fn count(&mut self, pattern: &Pattern) -> (u64, u64) {
        (self.posted.queue(pattern).count() as u64, self.fitting(pattern).count() as u64)
    }

    /// Takes out the offer with that id, if no receive has matched it.
    pub fn take_offer(&mut self, source: Rank, envelope: Envelope, id: TransferId) -> Option<(Label, Body)> {
        let pattern = Pattern::fitting(&Label { source, envelope, ..Label::default() }, EXACT);
        let (found, _) = self.fitting(&pattern).find(|(_, body)| matches!(body, Body::Offered(it) if it.id == id))?;
        Some(self.take(found))
    }

    /// Takes out the message that this rank's `send` has for itself, likewise.
    pub fn take_own(&mut self, send: OpId) -> Option<(Label, Body)> {
        let is_it = |body: &Body| matches!(body, Body::Here(_, OnReceipt::CompleteSend(op)) if *op == send);
        let (found, ..) = self.messages().find(|(.., body)| is_it(body))?;
        Some(self.take(found))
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

    pub(super) fn bodies_from(&mut self, source: Rank) -> impl Iterator<Item = &mut Body> {
        self.messages.iter_mut().filter_map(move |(_, it)| (it.label.source == source).then_some(&mut it.body))
    }

    pub fn messages(&self) -> impl Iterator<Item = (MessageId, &Label, &Body)> {
        self.messages.iter().map(|(id, message)| (MessageId(id), &message.label, &message.body))
    }
}
