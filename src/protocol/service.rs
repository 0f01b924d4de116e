//! The program's requests and their answers.
//!
//! A request is a message whose tag is its id. Its answer has that tag in the reverse scope, and is refused unless its
//! receive is still posted. So neither end keeps anything for a request that has been given up.

use rustc_hash::FxHashMap;

use super::{Content, Expects, Label, OpId, Pattern, Protocol, Receive, Sink, Waiter, operations::State};
use crate::{
    Error, ErrorKind, Rank, Tag,
    memory::{ElementType, Span},
    wire::{Answer, Envelope, Frame, GroupId, Refusal, Role, ScopeId},
};

/// The requests that this rank has taken, and whose callers still wait.
pub type Served = FxHashMap<(Rank, Tag), Serving>;

pub struct Serving {
    group: GroupId,
    /// These complete when its caller no longer waits.
    watchers: Vec<OpId>,
}

/// A request, as its server knows it.
#[derive(Clone, Copy, Debug)]
pub struct RequestId {
    pub scope: ScopeId,
    pub caller: Rank,
    pub id: Tag,
}

impl Protocol {
    /// A number that this rank has not used before.
    pub fn fresh_number(&mut self) -> u64 {
        self.mailbox.tick()
    }

    /// Returns the receive of the answer, and the send of the request.
    pub fn ask(&mut self, to: Rank, mut envelope: Envelope, data: Span, answer: ElementType) -> [OpId; 2] {
        envelope.tag = self.fresh_number();
        let pattern = Pattern::new(envelope.scope.reverse(), Some(to), Some(envelope.tag));
        let receive = self.receive(Receive { pattern, expects: Expects::Answer(answer), sink: Sink::Data }, None);
        [receive, self.send(to, envelope, data, None)]
    }

    /// Tells the server, if `receive` is posted for an answer that nobody will take.
    pub(super) fn hang_up(&mut self, receive: OpId) {
        let entry = &self.operations[receive];
        let (pattern, send_serial) = (entry.wanted.pattern, entry.serial + 1);
        let (State::Posted(_), Expects::Answer(_), Some(to), Some(id)) =
            (entry.state, entry.wanted.expects, pattern.source(), pattern.tag())
        else {
            return;
        };
        let (scope, peer) = (pattern.scope.reverse(), self.peers.at(to));
        // The frame would overtake a request that is still queued.
        let place = peer.sends.binary_search_by_key(&send_serial, |queued| self.operations[queued.op].serial).ok();
        match place.and_then(|place| peer.sends.remove(place)) {
            Some(queued) => self.fail_unsent(to, queued, Error::new(ErrorKind::Closed, "the request was given up")),
            None if to == self.rank => self.on_hangup(RequestId { scope, caller: to, id }),
            None => self.peers.tell(to, Frame::CancelRequest { scope, id }),
        }
    }

    pub(super) fn on_hangup(&mut self, request: RequestId) {
        self.stop_serving(request);
        self.withdraw(request);
    }

    /// Takes a request out of the mailbox, if it is there.
    fn withdraw(&mut self, RequestId { scope, caller, id }: RequestId) -> bool {
        let Some(message) = self.mailbox.first_message(&Pattern::new(scope, Some(caller), Some(id))) else {
            return false;
        };
        let (label, body) = self.mailbox.take(message);
        self.turn_away(label, body, Refusal::Rejected);
        true
    }

    /// A receive has matched a request.
    #[inline(never)]
    pub(super) fn start_serving(&mut self, &Label { source, envelope, .. }: &Label) {
        let group = envelope.scope.group();
        if self.obstacle(source, group, false).is_none() {
            self.served.entry((source, envelope.tag)).or_insert(Serving { group, watchers: Vec::new() });
        }
    }

    /// Whether the caller of a request that has been matched still waits.
    pub(super) fn is_awaited(&self, request: &Label) -> bool {
        self.served.contains_key(&(request.source, request.envelope.tag))
    }

    /// Says whether its caller was still waiting.
    fn stop_serving(&mut self, request: RequestId) -> bool {
        let Some(serving) = self.served.remove(&(request.caller, request.id)) else { return false };
        serving.watchers.into_iter().for_each(|watcher| self.succeed(watcher, Content::Nothing));
        true
    }

    /// The callers that `chosen` picks, by rank and group, can no longer be answered.
    pub(super) fn cancel_requests(&mut self, chosen: impl Fn(Rank, GroupId) -> bool) {
        let cancelled = self.served.extract_if(|&(caller, _), serving| chosen(caller, serving.group));
        for watcher in Vec::from_iter(cancelled.flat_map(|(_, serving)| serving.watchers)) {
            self.succeed(watcher, Content::Nothing);
        }
    }

    /// An operation that completes when the caller no longer waits, unless that is so already.
    pub fn watch_request(&mut self, request: RequestId) -> Option<OpId> {
        let watchers = &mut self.served.get_mut(&(request.caller, request.id))?.watchers;
        // A `select!` in a loop drops one for each turn.
        let is_dropped = |watcher: &mut OpId| matches!(self.operations[*watcher].waiter, Waiter::Nobody);
        let dropped = Vec::from_iter(watchers.extract_if(.., is_dropped));
        let op = self.operations.begin(State::Running, None, 0, 0);
        watchers.push(op);
        dropped.into_iter().for_each(|watcher| self.succeed(watcher, Content::Nothing));
        Some(op)
    }

    /// Does nothing if the caller no longer waits.
    pub fn answer(&mut self, request: RequestId, verdict: Answer, element: ElementType, data: Span) {
        let is_due = match verdict {
            Answer::WrongElements => self.withdraw(request),
            Answer::Given | Answer::Withheld => self.stop_serving(request),
        };
        if !is_due {
            return self.operations.discard(Content::Data(data));
        }
        let envelope =
            Envelope { scope: request.scope.reverse(), tag: request.id, element, role: Role::Answer { verdict } };
        self.send_unwatched(request.caller, envelope, data);
    }

    /// The error for an answer that is not of `wanted` elements.
    pub(super) fn unwelcome_answer(&self, wanted: ElementType, &Label { source, envelope, .. }: &Label) -> Error {
        let (rank, element) = (self.rank, envelope.element);
        let (kind, message) = match envelope.role {
            Role::Answer { verdict: Answer::Withheld } => {
                (ErrorKind::Refused, format!("rank {source} dropped the request of rank {rank} without a reply"))
            }
            Role::Answer { verdict: Answer::WrongElements } => (
                ErrorKind::Mismatch,
                format!("rank {source} takes requests of {element} on this tag, and rank {rank} sent another type"),
            ),
            _ => (
                ErrorKind::Mismatch,
                format!("rank {source} replied with {element}, and rank {rank} asked for {wanted}"),
            ),
        };
        Error::blaming(kind, Vec::from_iter((source != rank).then_some(source)), message)
    }
}
