//! The life of a receive: posted, matched, checked, filled, and perhaps dropped at any of those points.

use std::mem;

use super::{
    Completion, Content, Label, OpId, Pattern, Protocol, Waiter,
    copies::Local,
    lists::Place,
    mailbox::{Body, Debt},
    operations::{Operations, State},
    peer::{Connection, cost},
};
use crate::{
    Error, ErrorKind,
    memory::{ElementType, Region, Span},
    wire::{Cause, Frame, Party, Signature},
};

/// Up to this much is copied under the executor's lock: a few µs.
const SMALL_COPY: usize = 128 << 10;

pub struct Receive {
    pub pattern: Pattern,
    pub expects: Expects,
    pub sink: Sink,
}

#[derive(Clone, Copy)]
pub enum Expects {
    Anything,
    Elements(ElementType),
    Call(Signature),
}

pub enum Sink {
    /// The message comes as [`Content::Data`].
    Data,
    Target(Region),
    /// The message stays where it is.
    Probe,
}

pub(super) struct Receiving {
    receive: Receive,
    order: u64,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Loose,
    Posted(Place),
    /// Its message is on its way into this receive's memory.
    Moving(Label),
    /// Its message is on its way into the memory of a dropped receive.
    Following {
        carrier: OpId,
        label: Label,
    },
}

impl Operations {
    #[inline]
    fn receiving(&mut self, op: OpId) -> &mut Receiving {
        match &mut self[op].state {
            State::Receiving(receiving) => receiving,
            _ => unreachable!("only an unfinished receive is posted or matched"),
        }
    }

    #[inline]
    pub(super) fn take_target(&mut self, op: OpId) -> Option<Region> {
        match mem::replace(&mut self.receiving(op).receive.sink, Sink::Data) {
            Sink::Target(target) => Some(target),
            Sink::Data | Sink::Probe => None,
        }
    }
}

impl Protocol {
    #[inline]
    pub fn receive(&mut self, receive: Receive, parent: Option<OpId>) -> OpId {
        let receiving = Receiving { receive, order: self.mailbox.tick(), stage: Stage::Loose };
        let op = self.operations.begin(State::Receiving(receiving), parent, 0, 1);
        self.seek(op);
        op
    }

    /// Matches a loose receive to the earliest message that fits, or posts it if one may yet come.
    fn seek(&mut self, op: OpId) {
        let Receiving { receive: Receive { pattern, .. }, order, .. } = *self.operations.receiving(op);
        while let Some(id) = self.mailbox.first_message(&pattern) {
            let message = self.mailbox.message(id);
            let label = message.label;
            let lost = match message.body {
                Body::Lost => true,
                Body::Offered(_) => self.peers.at(label.source).connection != Connection::Open,
                Body::Here { .. } | Body::Arriving { .. } => false,
            };
            if lost {
                let is_probe = matches!(self.operations.receiving(op).receive.sink, Sink::Probe);
                if is_probe && pattern.source.is_some() {
                    return self.fail_receive(op, self.departure_of(label.source));
                }
                self.mailbox.take(id);
                if pattern.source.is_some() {
                    return self.report_loss(op, label);
                }
            } else {
                if self.takes(op, &label) {
                    let (_, body) = self.mailbox.take(id);
                    self.pair(op, label, body);
                }
                return;
            }
        }
        let obstacle = match pattern.source {
            Some(source) => self.obstacle(source, pattern.collective),
            None => self.obstacle(self.rank, false).or_else(|| self.watch_sentinel().err()),
        };
        if let Some(error) = obstacle {
            return self.fail_receive(op, error);
        }
        // Without a link, this rank might never learn that the source has died.
        if let Some(source) = pattern.source.filter(|&source| source != self.rank) {
            self.peers.connect(source);
        }
        self.operations.receiving(op).stage = Stage::Posted(self.mailbox.post(pattern, order, op));
    }

    /// The earliest posted receive that takes the message. Probes and unfit receives before it end on the way.
    #[inline]
    fn claimant(&mut self, label: &Label) -> Option<OpId> {
        loop {
            let op = self.mailbox.first_receive(label)?;
            self.unpost(op);
            if self.takes(op, label) {
                return Some(op);
            }
        }
    }

    #[inline]
    fn unpost(&mut self, op: OpId) {
        if let Stage::Posted(place) = mem::replace(&mut self.operations.receiving(op).stage, Stage::Loose) {
            self.mailbox.unpost(place);
        }
    }

    /// Whether a receive takes the message that it matched. If not, the receive has ended and the message stays.
    #[inline]
    fn takes(&mut self, op: OpId, label: &Label) -> bool {
        let Receive { expects, ref sink, .. } = self.operations.receiving(op).receive;
        let (is_probe, room) =
            (matches!(sink, Sink::Probe), if let Sink::Target(target) = sink { Some(target.len()) } else { None });
        let fits = match expects {
            Expects::Anything => true,
            Expects::Elements(element) => {
                element == label.envelope.element && room.is_none_or(|room| label.len <= room)
            }
            Expects::Call(ours) => {
                label.envelope.signature() == Some(ours) && room.is_none_or(|room| label.len == room)
            }
        };
        if !fits {
            let error = self.misfit(expects, room.unwrap_or(0), label);
            self.fail_receive(op, error);
            return false;
        }
        self.operations.size(op, label.len);
        if is_probe {
            self.complete(op, Completion { label: *label, ..Completion::default() }, State::Done);
        }
        !is_probe
    }

    #[cold]
    fn misfit(&mut self, expects: Expects, room: usize, &Label { source, envelope, len, .. }: &Label) -> Error {
        let message = format!("the message with tag {} from rank {source} to rank {}", envelope.tag, self.rank);
        let (kind, message) = match (expects, envelope.signature()) {
            (Expects::Call(ours), Some(theirs)) if ours != theirs => {
                let (first, second) =
                    (Party { rank: source, signature: theirs }, Party { rank: self.rank, signature: ours });
                return self.break_by(Cause::Mismatch { order: envelope.tag, first, second });
            }
            (Expects::Call(ours), _) => {
                (ErrorKind::Protocol, format!("rank {source} sent {len} bytes in {ours}, where {room} were due"))
            }
            (Expects::Elements(ours), _) if ours != envelope.element => {
                let theirs = envelope.element;
                let remedy = "it is still there: receive it as that type, or as bytes with `recv`";
                (ErrorKind::Mismatch, format!("{message} holds {theirs}, not {ours}; {remedy}"))
            }
            _ => {
                let remedy = "it is still there: receive it into a larger target, or with `recv`";
                (ErrorKind::TooLarge, format!("{message} has {len} bytes, and the target only {room}; {remedy}"))
            }
        };
        Error::blaming(kind, Vec::from_iter((source != self.rank).then_some(source)), message)
    }

    /// Takes in an eager message. Its bytes go straight to a posted receive if there is one.
    #[inline]
    pub(super) fn arrive_eagerly(&mut self, label: Label, bytes: &[u8]) {
        let Some(op) = self.claimant(&label) else {
            return self.keep(label, Body::Here { data: Span::copy_of(bytes), debt: Debt::Credit });
        };
        self.repay(&label, Debt::Credit);
        let content = match self.operations.take_target(op) {
            Some(mut target) => {
                target[..bytes.len()].copy_from_slice(bytes);
                Content::Target(target)
            }
            None => Content::Data(Span::copy_of(bytes)),
        };
        self.received(op, label, content);
    }

    pub(super) fn arrive(&mut self, label: Label, body: Body) {
        match self.claimant(&label) {
            Some(op) => self.pair(op, label, body),
            None => self.keep(label, body),
        }
    }

    /// Keeps a message for a later receive, if there can be one.
    fn keep(&mut self, label: Label, body: Body) {
        if let Some(why) = self.refusal(&label) {
            return self.turn_away(label, body, why);
        }
        let carrier = if let Body::Arriving { carrier } = body { Some(carrier) } else { None };
        let id = self.mailbox.store(label, body);
        if let Some(carrier) = carrier {
            self.operations[carrier].waiter = Waiter::Mailbox(id);
        }
    }

    fn pair(&mut self, op: OpId, label: Label, body: Body) {
        self.operations.receiving(op).stage = Stage::Moving(label);
        match body {
            Body::Here { data, debt } => {
                self.repay(&label, debt);
                self.hand_over(op, label, data);
            }
            Body::Offered(offer) => self.accept(op, label, offer),
            Body::Arriving { carrier } => {
                self.operations.receiving(op).stage = Stage::Following { carrier, label };
                self.operations[carrier].waiter = Waiter::Heir(op);
            }
            Body::Lost => self.lose(op, label, None),
        }
    }

    fn hand_over(&mut self, receive: OpId, label: Label, data: Span) {
        self.operations.receiving(receive).stage = Stage::Moving(label);
        let Some(mut target) = self.operations.take_target(receive) else {
            return self.received(receive, label, Content::Data(data));
        };
        if data.len() > SMALL_COPY {
            return self.copies.add_local(Local { receive, label, data, target, copied: 0 });
        }
        target[..data.len()].copy_from_slice(&data);
        self.operations.discard(Content::Data(data));
        self.received(receive, label, Content::Target(target));
    }

    #[inline]
    pub(super) fn repay(&mut self, label: &Label, debt: Debt) {
        let window = self.peers.window;
        let peer = self.peers.at(label.source);
        match debt {
            Debt::Nothing => {}
            Debt::Send(op) => self.succeed(op, Content::Nothing),
            Debt::Credit if label.source == self.rank => peer.credit += cost(label.len),
            Debt::Credit => {
                peer.refund += cost(label.len);
                // Seldom enough to cost nothing, and soon enough that a steady sender never runs out.
                if peer.refund >= window / 4 {
                    let bytes = mem::take(&mut peer.refund);
                    peer.spent -= bytes;
                    self.peers.tell(label.source, Frame::Credit { bytes });
                }
            }
        }
    }

    /// The whole message is in `content`.
    #[inline]
    pub(super) fn received(&mut self, op: OpId, label: Label, content: Content) {
        match self.operations[op].waiter {
            Waiter::Mailbox(id) => {
                self.operations.remove(op);
                self.mailbox.message(id).body =
                    Body::Here { data: message_in(content, label.len), debt: Debt::Nothing };
            }
            Waiter::Heir(heir) => {
                self.operations.remove(op);
                self.hand_over(heir, label, message_in(content, label.len));
            }
            _ => self.complete(op, Completion { error: None, label, content }, State::Received),
        }
    }

    /// The sender of a matched message departed before it was whole. If it was landing in the receive's own target,
    /// `target` holds that, or `None` where it cannot be had back.
    pub(super) fn lose(&mut self, op: OpId, label: Label, target: Option<Option<Region>>) {
        let target_is_gone = matches!(target, Some(None));
        let receiving = self.operations.receiving(op);
        receiving.stage = Stage::Loose;
        if let Some(target) = target.flatten() {
            receiving.receive.sink = Sink::Target(target);
        }
        let from_anyone = receiving.receive.pattern.source.is_none();
        match self.operations[op].waiter {
            Waiter::Mailbox(id) => self.mailbox.message(id).body = Body::Lost,
            Waiter::Heir(heir) => self.lose(heir, label, None),
            Waiter::Owner | Waiter::Task(_) if from_anyone && !target_is_gone => {
                self.operations[op].tally.expect(0, 1);
                return self.seek(op);
            }
            _ => {}
        }
        self.report_loss(op, label);
    }

    /// Fails a receive in place of its lost message. If nobody sees that, the loss returns to the mailbox.
    fn report_loss(&mut self, op: OpId, label: Label) {
        let content = self.operations.take_target(op).map_or(Content::Nothing, Content::Target);
        self.complete(op, Completion { error: Some(self.departure_of(label.source)), label, content }, State::Received);
    }

    /// Fails a receive that is posted or loose.
    pub(super) fn fail_receive(&mut self, op: OpId, error: Error) {
        self.unpost(op);
        let content = self.operations.take_target(op).map_or(Content::Nothing, Content::Target);
        self.fail(op, error, content);
    }

    pub(super) fn fail_receives(&mut self, error: &Error, chosen: impl Fn(&Pattern) -> bool) {
        self.mailbox.receives_where(chosen).into_iter().for_each(|op| self.fail_receive(op, error.clone()));
    }

    pub(super) fn abandon_receive(&mut self, op: OpId) -> Content {
        let stage = self.operations.receiving(op).stage;
        if let Stage::Moving(label) = stage {
            self.arrive(label, Body::Arriving { carrier: op });
            return Content::Nothing;
        }
        self.unpost(op);
        let target = self.operations.take_target(op);
        self.operations.remove(op);
        if let Stage::Following { carrier, label } = stage {
            self.arrive(label, Body::Arriving { carrier });
        }
        target.map_or(Content::Nothing, Content::Target)
    }

    /// Returns a received message that nobody took to its place. Returns the memory that is free.
    pub(super) fn put_back(&mut self, Completion { error, label, content }: Completion) -> Content {
        if error.is_some() {
            self.keep(label, Body::Lost);
            return content;
        }
        self.arrive(label, Body::Here { data: message_in(content, label.len), debt: Debt::Nothing });
        Content::Nothing
    }
}

/// The `len` bytes that a receive has brought.
fn message_in(content: Content, len: usize) -> Span {
    match content {
        Content::Data(data) => data,
        // A small message should not hold on to a large target.
        Content::Target(target) if len <= SMALL_COPY => Span::copy_of(&target[..len]),
        Content::Target(mut target) => {
            target.truncate(len);
            target.into()
        }
        _ => Span::default(),
    }
}
