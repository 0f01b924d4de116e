//! This rank's parts of windows: how long they are held, and asking other ranks for access to theirs.
//!
//! A request and its reply are messages in the window's own scope, with the same tag. So they fragment, and take every
//! path, as any message does. A window is held until an agreement in that scope ends, which each rank enters when it
//! drops its last handle or shuts down.

mod responder;

use std::{mem, sync::Arc};

use rustc_hash::FxHashMap;

pub use self::responder::{Requests, update_word};
use super::{
    Content, Expects, Group, Label, OpId, Pattern, Protocol, Sink, Waiter, copies::Local, leaving::Phase,
    mailbox::Class, operations::State,
};
use crate::{
    Error, ErrorKind, Rank, Result,
    memory::{Access, Combiner, ElementType, Region, Span, WindowSegment},
    wire::{Envelope, GroupId, Location, OperatorName, Rejection, Role},
};

/// Made as a group's id is, so that no communicator has the window's scope.
pub type WindowId = GroupId;

/// Sets the id in a lease word apart from every transfer's.
const LEASE_OF_WINDOW: u64 = 1 << 63;

pub struct Exposure {
    pub segment: WindowSegment,
    pub element: ElementType,
    pub combiner: fn(ElementType, OperatorName) -> Option<Combiner>,
    /// The ranks that share it, from when it has opened here until this rank lets go.
    pub holders: Option<Arc<Group>>,
}

pub type Windows = FxHashMap<WindowId, Exposure>;

impl Protocol {
    /// Serves requests for a window from now on.
    pub fn expose(&mut self, id: WindowId, exposure: Exposure) {
        self.windows.insert(id, exposure);
    }

    /// The window has opened, or failed to. Only now can it be released.
    pub fn hold_window(&mut self, id: WindowId, holders: Arc<Group>) {
        self.windows.entry(id).and_modify(|exposure| exposure.holders = Some(holders));
    }

    /// This rank will make no more requests.
    pub fn release_window(&mut self, id: WindowId) {
        if let Some(holders) = self.windows.get_mut(&id).and_then(|exposure| exposure.holders.take()) {
            self.agree_to_release(id, holders);
        }
    }

    /// For a rank that is leaving. Says whether it has released every window.
    pub(super) fn release_windows(&mut self) -> bool {
        let held = Vec::from_iter(self.windows.iter().filter(|(_, held)| held.holders.is_some()).map(|(&id, _)| id));
        let may_release =
            held.is_empty() || self.mailbox.receives_where(|pattern| pattern.class == Class::Reply).is_empty();
        held.into_iter().filter(|_| may_release).for_each(|id| self.release_window(id));
        may_release
    }

    /// Neighbours that map the memory keep it from reuse by their leases.
    pub(super) fn close_window(&mut self, id: WindowId) {
        if let Some(Exposure { segment, .. }) = self.windows.remove(&id) {
            self.operations.discard(Content::Value(Box::new(segment)));
        }
    }

    /// Maps a neighbour's part under a lease. Returns it with the number that the neighbour passes to `lend_segment`.
    pub fn borrow_segment(
        &self,
        rank: Rank,
        id: WindowId,
        at: Location,
        len: usize,
        own: &WindowSegment,
    ) -> Option<(WindowSegment, u16)> {
        let access = if own.is_writable() { Access::Write } else { Access::Read };
        let (bytes, lease) = self.peers.get(rank)?.memory.clone()?.borrow(at, len, LEASE_OF_WINDOW | id, access)?;
        Some((own.sibling(bytes)?, lease))
    }

    /// Keeps this rank's part from reuse until a neighbour has let go. Says whether that is a lease it can have.
    pub fn lend_segment(&self, rank: Rank, id: WindowId, segment: &WindowSegment, lease: u16) -> bool {
        let memory =
            self.peers.get(rank).and_then(|peer| peer.memory.as_ref()).filter(|_| segment.lendable_address().is_some());
        memory.and_then(|memory| memory.lease(lease, LEASE_OF_WINDOW | id)).map(|lease| segment.lend(lease)).is_some()
    }

    /// Why this rank cannot reach the windows of `rank`, if so. One that is leaving still serves them.
    pub fn obstacle_to_window(&self, rank: Rank) -> Result<()> {
        if self.phase != Phase::Running {
            return Err(self.closed());
        }
        self.peers.get(rank).and_then(|peer| peer.departure.as_ref()).map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    /// Returns the send of a request, and the receive of its reply of `len` bytes.
    pub fn request_access(&mut self, to: Rank, request: Envelope, operands: Span, sink: Sink, len: usize) -> [OpId; 2] {
        let reply = self.await_reply(Pattern::of_reply(request.scope, to, request.tag), Expects::Reply { len }, sink);
        [self.send_on_windows_behalf(to, request, operands), reply]
    }

    fn send_on_windows_behalf(&mut self, to: Rank, envelope: Envelope, data: Span) -> OpId {
        let op = self.operations.begin(State::Running, None, data.len(), 0);
        self.enqueue(op, to, envelope, data);
        op
    }

    /// Copies between a window segment that this rank maps and its own memory, a chunk at a time. It ends as a reply does.
    pub fn copy_for_window(&mut self, data: Span, target: Region) -> OpId {
        let receive = self.operations.begin(State::Moving, None, data.len(), 0);
        let envelope = Envelope { role: Role::Reply, ..Envelope::default() };
        self.operations[receive].label = Label { source: self.rank, envelope, ..Label::default() };
        self.copies.add_local(Local { receive, data, target, is_data: false, copied: 0 });
        receive
    }

    /// The error for a reply that is not the one awaited.
    pub(super) fn unwelcome_reply(&self, &Label { source, envelope, len, .. }: &Label) -> Error {
        let (kind, why) = match envelope.role {
            Role::Reject { why: Rejection::OutOfBounds { len } } => {
                (ErrorKind::OutOfBounds, format!("finds it outside its part of the window, which has {len} bytes"))
            }
            Role::Reject { why: Rejection::NoWindow } => (ErrorKind::Refused, "does not have that window".into()),
            Role::Reject { why: Rejection::Unsuitable } => {
                (ErrorKind::Refused, "has a window that does not allow it".into())
            }
            _ => (ErrorKind::Protocol, format!("has answered with {len} bytes, which were not asked for")),
        };
        Error::blaming(kind, [source], format!("rank {} has asked for an access, and rank {source} {why}", self.rank))
    }

    /// Requests from a rank whose link is gone have nobody to answer.
    pub(super) fn forget_requests(&mut self, rank: Rank) {
        mem::take(&mut self.peers.at(rank).requests.waiting);
    }

    fn leave_to_responder(&mut self, op: OpId) {
        self.operations[op].waiter = Waiter::Responder;
    }
}
