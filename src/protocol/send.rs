//! The start of a send: straight onto the link, into its peer's queue, or into this rank's own mailbox.

use super::{
    Content, Label, OpId, Protocol,
    compression::SHORTEST_PACKED,
    leaving::Phase,
    mailbox::{Body, Debt},
    operations::State,
    peer::{Connection, Peer, cost},
    scheduler::Awaited,
};
use crate::{
    Error, Rank, Tag,
    memory::Span,
    transport::{Link, Submitted, Ticket},
    wire::{Envelope, Frame, GroupId, ScopeId},
};

/// A send that waits for its link.
pub struct Queued {
    pub op: OpId,
    pub envelope: Envelope,
    pub data: Span,
    /// The same, compressed.
    pub packed: Option<Span>,
}

pub enum Sent {
    /// It is out of this rank's hands, and needed no operation.
    Already,
    Underway(OpId),
}

impl Peer {
    #[inline]
    pub(super) fn takes_eagerly(&self, len: usize) -> bool {
        self.has_room(len, self.eager_size)
    }

    pub(super) fn takes_eagerly_from_heap(&self, len: usize) -> bool {
        self.has_room(len, self.heap_eager_size)
    }

    #[inline]
    fn has_room(&self, len: usize, limit: Option<usize>) -> bool {
        limit.is_some_and(|limit| len <= limit) && cost(len) <= self.credit
    }

    /// Sends a whole message against credit. If it completes later, its ticket is the next of `awaited`.
    #[inline(always)]
    pub(super) fn inject(&mut self, link: &mut dyn Link, envelope: &Envelope, bytes: &[u8]) -> Submitted {
        self.inject_frame(link, &Frame::eager_header(envelope), bytes, bytes.len())
    }

    /// Likewise, where the payload stands for a message of `len` bytes.
    #[inline(always)]
    pub(super) fn inject_frame(&mut self, link: &mut dyn Link, header: &[u8], payload: &[u8], len: usize) -> Submitted {
        let submitted = link.inject(header, payload, Some(Ticket(self.awaited.vacant_key() as u64)));
        if submitted != Submitted::Busy {
            self.credit -= cost(len);
            self.stats.sent += len as u64;
        }
        submitted
    }
}

impl Protocol {
    /// Sends a small message without keeping its bytes, if nothing stands in its way. Otherwise use [`Self::send`].
    #[inline(always)]
    pub fn send_now(
        &mut self,
        link: &mut dyn Link,
        to: Rank,
        envelope: &Envelope,
        bytes: &[u8],
        parent: Option<OpId>,
    ) -> Option<Sent> {
        let allowed = self.obstacle_to_sending(to, envelope).is_none();
        let peer = self.peers.at(to);
        if !allowed || peer.connection != Connection::Open || !peer.sends.is_empty() || !peer.takes_eagerly(bytes.len())
        {
            return None;
        }
        if bytes.len() >= SHORTEST_PACKED && peer.packer.as_mut().is_some_and(|packer| packer.is_active((self.clock)()))
        {
            return None;
        }
        if !peer.control.is_empty() && !self.transmit_all_control(to, link) {
            return None;
        }
        let peer = self.peers.at(to);
        match peer.inject(link, envelope, bytes) {
            Submitted::Busy => None,
            Submitted::Done => {
                self.operations.moved = self.operations.moved.wrapping_add(bytes.len());
                Some(Sent::Already)
            }
            Submitted::Later => {
                let op = self.operations.begin(State::Running, parent, bytes.len(), 0);
                peer.awaited.insert(Awaited::Message(op, Content::Nothing));
                self.peers.make_due(to);
                Some(Sent::Underway(op))
            }
        }
    }

    /// Whether only a lack of credit keeps a message of `len` bytes from going at once.
    pub fn lacks_credit(&mut self, to: Rank, len: usize) -> bool {
        let peer = self.peers.at(to);
        peer.eager_size.is_some_and(|limit| len <= limit) && cost(len) > peer.credit
    }

    /// Begins a send. Its completion hands `data` back, so that its owner knows when nothing else holds it.
    pub fn send(&mut self, to: Rank, envelope: Envelope, data: Span, parent: Option<OpId>) -> OpId {
        let op = self.operations.begin(State::Running, parent, data.len(), 0);
        if let Some(error) = self.obstacle_to_sending(to, &envelope) {
            self.fail(op, error, Content::Data(data));
        } else if to == self.rank {
            self.send_to_self(op, envelope, data);
        } else {
            self.enqueue(op, to, envelope, data);
        }
        op
    }

    /// A send whose outcome matters to nobody.
    pub fn send_unwatched(&mut self, to: Rank, envelope: Envelope, data: Span) {
        let op = self.send(to, envelope, data, None);
        self.give_up(op);
    }

    /// A message of one number that needs neither credit nor a receive, and may overtake others. Its callers keep them few.
    pub fn send_note(&mut self, to: Rank, scope: ScopeId, tag: Tag, number: u64) {
        match self.obstacle(to, scope.group(), false) {
            Some(_) => {}
            None if to == self.rank => self.on_note(to, scope, tag, number),
            None => self.peers.tell(to, Frame::Note { scope, tag, number }),
        }
    }

    pub(super) fn on_note(&mut self, source: Rank, scope: ScopeId, tag: Tag, number: u64) {
        let (envelope, data) = (Envelope { scope, tag, ..Envelope::default() }, Span::copy_of(&number.to_le_bytes()));
        let label = Label { source, envelope, len: data.len(), order: self.mailbox.tick() };
        self.arrive(label, Body::Here { data, debt: Debt::Nothing });
    }

    pub(super) fn enqueue(&mut self, op: OpId, to: Rank, envelope: Envelope, data: Span) {
        self.peers.at(to).sends.push_back(Queued { op, envelope, data, packed: None });
        self.peers.connect(to);
        self.peers.make_due(to);
    }

    fn send_to_self(&mut self, op: OpId, envelope: Envelope, data: Span) {
        let label = Label { source: self.rank, envelope, len: data.len(), order: self.mailbox.tick() };
        let own = self.peers.at(self.rank);
        let mut debt = Debt::Send(op);
        if own.has_room(label.len, self.eager_limit) {
            own.credit -= cost(label.len);
            debt = Debt::Credit;
            self.succeed(op, Content::Nothing);
        }
        self.arrive(label, Body::Here { data, debt });
    }

    #[inline]
    fn obstacle_to_sending(&self, to: Rank, envelope: &Envelope) -> Option<Error> {
        self.obstacle(to, envelope.scope.group(), envelope.collective_group().is_some())
    }

    /// Why no new message can pass between this rank and `other`, if so. Collectives go on while a rank is leaving.
    #[inline]
    pub(super) fn obstacle(&self, other: Rank, group: GroupId, is_collective: bool) -> Option<Error> {
        if self.is_untroubled() { None } else { self.trouble(other, group, is_collective) }
    }

    /// Whether no rank has begun to leave or failed, and no collective has.
    #[inline]
    pub(super) fn is_untroubled(&self) -> bool {
        self.phase == Phase::Running && self.gone_ranks == 0 && !self.calls.any_broken()
    }

    #[inline(never)]
    fn trouble(&self, other: Rank, group: GroupId, is_collective: bool) -> Option<Error> {
        if is_collective {
            if let Some(error) = self.calls.error(group) {
                return Some(error.clone());
            }
        } else if self.phase != Phase::Running {
            return Some(self.closed());
        }
        let departure = self.peers.get(other).and_then(|peer| match &peer.departure {
            Some((_, error)) => Some(error.clone()),
            None => (peer.leaving && !is_collective).then(|| self.left(other)),
        });
        departure.or_else(|| self.revocation(group))
    }
}
