//! How this rank leaves the job, and turns away what it will never receive.

use super::{
    Content, Label, OpId, Protocol, Waiter,
    mailbox::{Body, Class, Debt},
    operations::State,
    peer::Connection,
};
use crate::{
    Error, ErrorKind,
    wire::{Cause, Departure, Frame, Refusal, Role},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Running,
    /// Starts nothing more, and finishes what it began.
    Leaving,
    /// Has said goodbye, and waits for each peer to close its link. Closing first could reset unread data.
    Parting,
    Closed,
}

impl Protocol {
    /// Begins to leave, if this rank has not yet. The operation completes once it has left.
    pub fn shutdown(&mut self) -> OpId {
        let op = self.operations.begin(State::Running, None, 0, 0);
        self.shutdowns.push(op);
        if self.phase == Phase::Running {
            self.phase = Phase::Leaving;
            self.note_trouble();
            self.wake_mourners();
            self.cancel_requests(|_, _| true);
            for receive in self.mailbox.receives_where(|pattern| pattern.class == Class::Message) {
                self.hang_up(receive);
            }
            self.fail_receives(&self.closed(), |pattern| pattern.class == Class::Message);
            self.turn_away_unwanted();
            for rank in self.peers.linked() {
                self.peers.at(rank).announce_leaving = true;
                self.peers.make_due(rank);
            }
        }
        op
    }

    pub fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    pub(super) fn advance_shutdown(&mut self) {
        let finished_here = self.release_windows()
            && self.calls.is_empty()
            && self.agreements.is_idle()
            && self.copies.locals + self.aides == 0;
        if self.phase == Phase::Leaving && finished_here && self.peers.iter().all(|(_, peer)| peer.is_idle()) {
            self.phase = Phase::Parting;
            for rank in self.peers.linked() {
                self.peers.tell(rank, Frame::Goodbye);
                let peer = self.peers.at(rank);
                (peer.announce_leaving, peer.said_goodbye) = (false, true);
            }
        }
        // No answer is read any more, and soon no thread is left to tell the time.
        while self.phase >= Phase::Parting
            && let Some(inquiry) = self.inquiries.last()
        {
            self.conclude(inquiry.op);
        }
        let linked = |connection| matches!(connection, Connection::Open | Connection::Closing);
        if self.phase == Phase::Parting && !self.peers.iter().any(|(_, peer)| linked(peer.connection)) {
            self.phase = Phase::Closed;
        }
        if self.phase == Phase::Closed {
            self.end_surveys();
            self.end_inquiries(|_| true);
        }
        while self.phase == Phase::Closed
            && let Some(op) = self.shutdowns.pop()
        {
            self.succeed(op, Content::Nothing);
        }
    }

    #[cold]
    pub fn closed(&self) -> Error {
        Error::new(ErrorKind::Closed, format!("rank {} has shut down", self.rank))
    }

    /// Why no receive will ever take this message, if that is so.
    #[inline]
    pub(super) fn refusal(&mut self, label: &Label, is_delivered: bool) -> Option<Refusal> {
        let Some(call) = label.envelope.call() else {
            let group = label.envelope.scope.group();
            if self.is_revoked_for(group, is_delivered) {
                return Some(Refusal::Revoked { group });
            }
            // The receive for a reply was there first, so it has been dropped.
            return (self.phase != Phase::Running || label.envelope.role != Role::Message).then_some(Refusal::Leaving);
        };
        let group = call.scope.group();
        if self.phase != Phase::Running && !self.calls.is_live(call) {
            // Its sender waits for a call that this rank will never make.
            self.break_by(group, Cause::Departed { rank: self.rank, how: Departure::Left });
        }
        self.calls.error(group).map(|_| Refusal::Broken { group })
    }

    pub(super) fn turn_away_unwanted(&mut self) {
        let messages: Vec<_> = self.mailbox.messages().map(|(id, message)| (id, message.label)).collect();
        for (id, label) in messages {
            let is_delivered = self.mailbox.message(id).body.is_delivered();
            if let Some(why) = self.refusal(&label, is_delivered) {
                let (_, body) = self.mailbox.take(id);
                self.turn_away(label, body, why);
            }
        }
    }

    pub(super) fn turn_away(&mut self, label: Label, body: Body, why: Refusal) {
        match body {
            Body::Here { data, debt: Debt::Send(op) } if why != Refusal::Rejected => {
                let error = self.revocation(label.envelope.scope.group()).unwrap_or_else(|| self.closed());
                self.fail(op, error, Content::Data(data));
            }
            Body::Here { data, debt } => {
                self.repay(&label, debt);
                self.operations.discard(Content::Data(data));
            }
            Body::Offered(offer) => self.peers.tell(label.source, Frame::Refuse { id: offer.id, why }),
            Body::Arriving { carrier } => self.operations[carrier].waiter = Waiter::Nobody,
            Body::Lost => {}
        }
    }
}
