//! The life of a receive: posted, matched, checked, filled, and perhaps dropped at any of those points.

use std::mem;

use super::{
    Content, Label, OpId, Pattern, Protocol, Waiter,
    copies::Local,
    mailbox::{Body, Class, Debt, MessageId},
    operations::State,
    peer::{Connection, cost},
};
use crate::{
    Error, ErrorKind, Rank,
    memory::{ElementType, Region, Span},
    wire::{Answer, Cause, Frame, Party, Refusal, Role, Signature},
};

/// Up to this much is copied under the executor's lock: a few µs.
const SMALL_COPY: usize = 128 << 10;

pub struct Receive {
    pub pattern: Pattern,
    pub expects: Expects,
    pub sink: Sink,
}

#[derive(Clone, Copy, Default)]
pub enum Expects {
    #[default]
    Anything,
    Elements(ElementType),
    Call(Signature),
    Reply {
        len: usize,
    },
    /// One of the program's requests, and the answer to one.
    Request(ElementType),
    Answer(ElementType),
}

pub enum Sink {
    /// The message comes as [`Content::Data`].
    Data,
    Target(Region),
    /// The message stays where it is.
    Probe,
}

/// What a receive's entry keeps of its [`Receive`].
#[derive(Default)]
pub(super) struct Wanted {
    pub pattern: Pattern,
    pub expects: Expects,
    pub is_probe: bool,
    /// Its place among this rank's receives.
    order: u64,
}

impl Protocol {
    #[inline(always)]
    pub fn receive(&mut self, receive: Receive, parent: Option<OpId>) -> OpId {
        let op = self.begin_receive(receive, parent);
        self.seek(op);
        op
    }

    #[inline(always)]
    fn begin_receive(&mut self, Receive { pattern, expects, sink }: Receive, parent: Option<OpId>) -> OpId {
        let op = self.operations.begin(State::Loose, parent, 0, 1);
        let entry = &mut self.operations[op];
        entry.wanted = Wanted { pattern, expects, is_probe: matches!(sink, Sink::Probe), order: self.mailbox.tick() };
        if let Sink::Target(target) = sink {
            entry.content = Content::Target(target);
        }
        op
    }

    /// Posts a receive for a message that cannot have come yet.
    pub(super) fn await_reply(&mut self, pattern: Pattern, expects: Expects, sink: Sink) -> OpId {
        let op = self.begin_receive(Receive { pattern, expects, sink }, None);
        self.operations[op].state = State::Posted(self.mailbox.post(pattern, self.operations[op].wanted.order, op));
        op
    }

    /// Begins a receive that is to be [paired](Self::pair) with this very message.
    pub(super) fn begin_matched(&mut self, label: Label, target: Option<Region>) -> OpId {
        let pattern = Pattern::new(label.envelope.scope, Some(label.source), None);
        let sink = target.map_or(Sink::Data, Sink::Target);
        let op = self.begin_receive(Receive { pattern, expects: Expects::Anything, sink }, None);
        self.operations[op].label = label;
        op
    }

    /// Matches a loose receive to the earliest message that fits, or posts it if one may yet come.
    #[inline(always)]
    fn seek(&mut self, op: OpId) {
        let Wanted { pattern, order, .. } = self.operations[op].wanted;
        while let Some(id) = self.mailbox.first_message(&pattern) {
            if self.meet(op, id) {
                return;
            }
        }
        let obstacle = match pattern.source() {
            Some(source) => self.obstacle(source, pattern.scope.group(), pattern.class == Class::Step),
            None => self.obstacle_to_anyone(pattern.scope.group()),
        };
        if let Some(error) = obstacle {
            return self.fail_receive(op, error);
        }
        // Without a link, this rank might never learn that the source has died.
        if let Some(source) = pattern.source().filter(|&source| source != self.rank) {
            self.peers.connect(source);
        }
        self.operations[op].state = State::Posted(self.mailbox.post(pattern, order, op));
    }

    /// Shows a loose receive a message that fits. Returns false if it is to look further.
    #[inline(never)]
    fn meet(&mut self, op: OpId, id: MessageId) -> bool {
        let message = self.mailbox.message(id);
        let label = message.label;
        let lost = match message.body {
            Body::Lost => true,
            Body::Offered(_) => self.peers.at(label.source).connection != Connection::Open,
            Body::Here { .. } | Body::Arriving { .. } => false,
        };
        let wanted = &self.operations[op].wanted;
        match (lost, wanted.pattern.source(), wanted.is_probe) {
            (false, ..) => {
                if self.takes(op, &label) {
                    let (_, body) = self.mailbox.take(id);
                    self.pair(op, body);
                }
            }
            (true, Some(source), true) => self.fail_receive(op, self.departure_of(source)),
            (true, Some(_), false) => {
                self.operations[op].label = self.mailbox.take(id).0;
                self.report_loss(op);
            }
            (true, None, _) => {
                self.mailbox.take(id);
                return false;
            }
        }
        true
    }

    /// The earliest posted receive that takes the message. Probes and unfit receives before it end on the way.
    #[inline(always)]
    fn claimant(&mut self, label: &Label) -> Option<OpId> {
        loop {
            let op = self.mailbox.first_receive(label)?;
            self.unpost(op);
            if self.takes(op, label) {
                return Some(op);
            }
        }
    }

    #[inline(always)]
    fn unpost(&mut self, op: OpId) {
        if let State::Posted(place) = mem::replace(&mut self.operations[op].state, State::Loose) {
            self.mailbox.unpost(place);
        }
    }

    /// Whether a receive takes the message that it matched. If not, the receive has ended and the message stays.
    #[inline(always)]
    fn takes(&mut self, op: OpId, label: &Label) -> bool {
        let entry = &mut self.operations[op];
        entry.label = *label;
        let room = if let Content::Target(target) = &entry.content { Some(target.len()) } else { None };
        let fits = match &entry.wanted.expects {
            Expects::Anything => true,
            Expects::Elements(element) => {
                *element == label.envelope.element && room.is_none_or(|room| label.len <= room)
            }
            Expects::Call(ours) => {
                label.envelope.signature() == Some(*ours) && room.is_none_or(|room| label.len == room)
            }
            Expects::Reply { len } => label.envelope.role == Role::Reply && label.len == *len,
            Expects::Answer(element) => {
                *element == label.envelope.element && label.envelope.role == Role::Answer { verdict: Answer::Given }
            }
            Expects::Request(element) => *element == label.envelope.element,
        };
        if !fits || entry.wanted.is_probe {
            self.end_without_taking(op, fits, room.unwrap_or(0));
            return false;
        }
        if let Expects::Request(_) = entry.wanted.expects {
            self.start_serving(label);
        }
        self.operations.size(op, label.len);
        true
    }

    #[cold]
    fn end_without_taking(&mut self, op: OpId, fits: bool, room: usize) {
        let (expects, label) = (self.operations[op].wanted.expects, self.operations[op].label);
        if fits {
            self.operations.size(op, label.len);
            return self.succeed(op, Content::Nothing);
        }
        let error = match expects {
            Expects::Reply { .. } => self.unwelcome_reply(&label),
            Expects::Answer(element) => self.unwelcome_answer(element, &label),
            _ => self.misfit(expects, room, &label),
        };
        self.fail_receive(op, error);
    }

    fn misfit(&mut self, expects: Expects, room: usize, &Label { source, envelope, len, .. }: &Label) -> Error {
        let message = format!("the message with tag {} from rank {source} to rank {}", envelope.tag, self.rank);
        let (kind, message) = match (expects, envelope.signature()) {
            (Expects::Call(ours), Some(theirs)) if ours != theirs => {
                let (first, second) =
                    (Party { rank: source, signature: theirs }, Party { rank: self.rank, signature: ours });
                return self.break_by(envelope.scope.group(), Cause::Mismatch { order: envelope.tag, first, second });
            }
            (Expects::Call(ours), _) => {
                (ErrorKind::Protocol, format!("rank {source} sent {len} bytes in {ours}, where {room} were due"))
            }
            (Expects::Elements(ours) | Expects::Request(ours), _) if ours != envelope.element => {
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
    pub(super) fn arrive_eagerly(&mut self, label: &Label, bytes: &[u8]) {
        let Some(op) = self.claimant(label) else {
            return self.keep(*label, Body::Here { data: Span::copy_of(bytes), debt: Debt::Credit });
        };
        self.refund(label.source, label.len);
        if let Some(call) = self.operations[op].parent.filter(|&call| self.operations[call].schedule.is_some()) {
            return self.end_round(call, bytes);
        }
        match &mut self.operations[op].content {
            Content::Target(target) => target.unpack(0, bytes),
            content => *content = Content::Data(Span::copy_of(bytes)),
        }
        self.complete(op, None, State::Received);
    }

    pub(super) fn arrive(&mut self, label: Label, body: Body) {
        match self.claimant(&label) {
            Some(op) => self.pair(op, body),
            None => self.keep(label, body),
        }
    }

    /// Keeps a message for a later receive, if there can be one.
    fn keep(&mut self, label: Label, body: Body) {
        if let Role::Request { .. } = label.envelope.role {
            return self.on_access_request(label, body);
        }
        if let Some(why) = self.refusal(&label, body.is_delivered()) {
            return self.turn_away(label, body, why);
        }
        let carrier = if let Body::Arriving { carrier } = body { Some(carrier) } else { None };
        let id = self.mailbox.store(label, body);
        if let Some(carrier) = carrier {
            self.operations[carrier].waiter = Waiter::Mailbox(id);
        }
    }

    /// Gives a receive the body of the message that it takes.
    pub(super) fn pair(&mut self, op: OpId, body: Body) {
        self.operations[op].state = State::Moving;
        let label = self.operations[op].label;
        match body {
            Body::Here { data, debt } => {
                self.repay(&label, debt);
                self.hand_over(op, data);
            }
            Body::Offered(offer) => self.accept(op, label, offer),
            Body::Arriving { carrier } => {
                self.operations[op].state = State::Following { carrier };
                self.operations[carrier].waiter = Waiter::Heir(op);
            }
            Body::Lost => self.lose(op, None),
        }
    }

    fn hand_over(&mut self, receive: OpId, data: Span) {
        self.operations[receive].state = State::Moving;
        let Some(mut target) = self.operations[receive].take_target() else {
            if data.is_contiguous() {
                return self.received(receive, Content::Data(data));
            }
            // This rank has sent itself a layout, which no link has packed.
            let Some(target) = self.arena.allocate(data.len(), 1) else {
                self.operations.discard(Content::Data(data));
                return self.fail_for_memory(receive, &self.operations[receive].label.clone());
            };
            return self.copies.add_local(Local { receive, data, target, is_data: true, copied: 0 });
        };
        if data.len() > SMALL_COPY {
            return self.copies.add_local(Local { receive, data, target, is_data: false, copied: 0 });
        }
        target.copy_at(0, &data.view());
        self.operations.discard(Content::Data(data));
        self.received(receive, Content::Target(target));
    }

    pub(super) fn repay(&mut self, label: &Label, debt: Debt) {
        match debt {
            Debt::Nothing => {}
            Debt::Send(op) => self.succeed(op, Content::Nothing),
            Debt::Credit if label.source == self.rank => self.peers.at(self.rank).credit += cost(label.len),
            Debt::Credit => self.refund(label.source, label.len),
        }
    }

    /// Gives another rank the credit for a message back.
    #[inline(always)]
    pub(super) fn refund(&mut self, rank: Rank, len: usize) {
        let window = self.peers.window;
        let peer = self.peers.at(rank);
        peer.refund += cost(len);
        // Seldom enough to cost nothing, and soon enough that a steady sender never runs out.
        if peer.refund >= window / 4 {
            let bytes = mem::take(&mut peer.refund);
            peer.spent -= bytes;
            self.peers.tell(rank, Frame::Credit { bytes });
        }
    }

    /// The whole message is in `content`.
    pub(super) fn received(&mut self, op: OpId, content: Content) {
        let entry = &mut self.operations[op];
        let len = entry.label.len;
        match entry.waiter {
            Waiter::Mailbox(id) => {
                self.operations.remove(op);
                self.mailbox.message(id).body = Body::Here { data: message_in(content, len), debt: Debt::Nothing };
            }
            Waiter::Heir(heir) => {
                self.operations.remove(op);
                self.hand_over(heir, message_in(content, len));
            }
            _ => {
                entry.content = content;
                self.complete(op, None, State::Received);
            }
        }
    }

    /// The sender of a matched message departed before it was whole. If it was reassembly buffer in the receive's own target,
    /// `target` holds that, or `None` where it cannot be had back.
    pub(super) fn lose(&mut self, op: OpId, target: Option<Option<Region>>) {
        let target_is_gone = matches!(target, Some(None));
        let entry = &mut self.operations[op];
        entry.state = State::Loose;
        if let Some(target) = target.flatten() {
            entry.content = Content::Target(target);
        }
        match entry.waiter {
            Waiter::Mailbox(id) => self.mailbox.message(id).body = Body::Lost,
            Waiter::Heir(heir) => self.lose(heir, None),
            Waiter::Owner | Waiter::Task(_) if entry.wanted.pattern.source().is_none() && !target_is_gone => {
                entry.tally.expect(0, 1);
                return self.seek(op);
            }
            _ => {}
        }
        self.report_loss(op);
    }

    /// Fails a receive in place of its lost message. If nobody sees that, the loss returns to the mailbox.
    fn report_loss(&mut self, op: OpId) {
        self.complete(op, Some(self.departure_of(self.operations[op].label.source)), State::Received);
    }

    /// Fails a receive that is posted or loose.
    #[cold]
    pub(super) fn fail_receive(&mut self, op: OpId, error: Error) {
        self.unpost(op);
        self.complete(op, Some(error), State::Done);
    }

    pub(super) fn fail_receives(&mut self, error: &Error, chosen: impl Fn(&Pattern) -> bool) {
        self.mailbox.receives_where(chosen).into_iter().for_each(|op| self.fail_receive(op, error.clone()));
    }

    pub(super) fn abandon_receive(&mut self, op: OpId) -> Content {
        let (state, label) = (self.operations[op].state, self.operations[op].label);
        let expects = self.operations[op].wanted.expects;
        if let State::Moving = state {
            self.arrive_again(expects, label, Body::Arriving { carrier: op });
            return Content::Nothing;
        }
        self.hang_up(op);
        self.unpost(op);
        let content = self.operations.remove(op).content;
        if let State::Following { carrier } = state {
            self.arrive_again(expects, label, Body::Arriving { carrier });
        }
        content
    }

    /// Returns a received message that nobody took to its place. Returns the memory that is free.
    pub(super) fn put_back(&mut self, op: OpId) -> Content {
        let (label, expects) = (self.operations[op].label, self.operations[op].wanted.expects);
        let done = self.operations.remove(op);
        if done.error.is_some() {
            self.keep(label, Body::Lost);
            return done.content;
        }
        self.arrive_again(
            expects,
            label,
            Body::Here { data: message_in(done.content, label.len), debt: Debt::Nothing },
        );
        Content::Nothing
    }

    /// The receive that matched this message has been dropped.
    fn arrive_again(&mut self, expects: Expects, label: Label, body: Body) {
        match expects {
            Expects::Request(_) if !self.is_awaited(&label) => self.turn_away(label, body, Refusal::Rejected),
            _ => self.arrive(label, body),
        }
    }
}

/// The `len` bytes that a receive has brought.
fn message_in(content: Content, len: usize) -> Span {
    match content {
        Content::Data(data) => data,
        // A small message should not hold on to a large target.
        Content::Target(target) if len <= SMALL_COPY => Span::copy_of(&target.view().slice(0..len).packed()),
        Content::Target(mut target) => {
            target.truncate(len);
            target.into()
        }
        _ => Span::default(),
    }
}
