//! Frames from a link: each is checked, then passed to the part that it concerns.

use super::{
    Label, Protocol, RequestId,
    agreement::AgreeStep,
    leaving::Phase,
    mailbox::{Body, Offer},
    peer::{Connection, cost},
};
use crate::{
    Rank,
    memory::Region,
    transport::{Flow, Inbox, Ticket},
    wire::{Envelope, Frame, Wire},
};

/// What a peer did that the wire format does not allow.
pub type Violation = &'static str;

/// The inbox for one link.
pub struct Intake<'a> {
    protocol: &'a mut Protocol,
    rank: Rank,
}

impl Protocol {
    #[inline]
    pub fn intake(&mut self, rank: Rank) -> Intake<'_> {
        Intake { protocol: self, rank }
    }

    /// Counts an eager message of `len` bytes against its sender's credit.
    #[inline(always)]
    pub(super) fn charge(&mut self, rank: Rank, len: usize) -> Result<(), Violation> {
        let window = self.peers.window;
        let peer = self.peers.at(rank);
        peer.spent += cost(len);
        if peer.spent > window {
            return Err("it sent more than its credit");
        }
        peer.stats.received.eager += len as u64;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn on_message(&mut self, rank: Rank, envelope: Envelope, payload: &[u8]) -> Result<(), Violation> {
        self.charge(rank, payload.len())?;
        let label = Label { source: rank, envelope, len: payload.len(), order: self.mailbox.tick() };
        self.arrive_eagerly(&label, payload);
        Ok(())
    }

    #[inline(never)]
    fn on_frame(&mut self, rank: Rank, header: &[u8], payload: &[u8]) -> Result<(), Violation> {
        let frame = Frame::from_bytes(header).map_err(|_| "it sent a malformed frame")?;
        let window = self.peers.window;
        let peer = self.peers.at(rank);
        match frame {
            Frame::Goodbye => {
                peer.heard_goodbye = true;
                self.close_if_parted(rank);
            }
            _ if self.phase >= Phase::Parting => {}
            Frame::Eager { .. } => unreachable!("taken as a message"),
            Frame::Fragment { id, offset } => self.on_fragment(rank, id, offset, payload)?,
            Frame::CompressedEager { envelope, len } => self.on_packed_message(rank, envelope, len, payload)?,
            Frame::CompressedFragment { id, offset, len } => {
                self.on_packed_fragment(rank, (id, offset, len), payload)?
            }
            _ if !payload.is_empty() => return Err("it sent a payload with a frame that has none"),
            Frame::Offer { envelope, id, len, source, access, zero_copy } => {
                if id.checked_sub(1) != Some(peer.last_offer) {
                    return Err("it numbered a transfer out of turn");
                }
                peer.last_offer = id;
                let label = Label { source: rank, envelope, len, order: self.mailbox.tick() };
                self.arrive(label, Body::Offered(Offer { id, source, access, zero_copy }));
            }
            Frame::Request { id, extent, destination } => self.on_request(rank, id, extent, destination)?,
            Frame::Ready { id, extent, buffer } => self.on_ready(rank, id, extent, buffer)?,
            Frame::RttProbe => self.peers.tell(rank, Frame::RttReply),
            Frame::RttReply => self.on_echo(rank)?,
            Frame::Share { id, slot, destination, push: relay } => self.on_share(rank, id, slot, destination, relay)?,
            Frame::Placed { id, extent, mapped } => self.on_placed(rank, id, extent, mapped)?,
            Frame::Done { id, lease } => self.on_done(rank, id, lease)?,
            Frame::ZeroCopyAck { id } => self.on_vouch(rank, id)?,
            Frame::Refuse { id, why } => self.on_refuse(rank, id, why)?,
            Frame::Credit { bytes } if bytes > window - peer.credit => {
                return Err("it gave back credit that was not spent");
            }
            Frame::Credit { bytes } => peer.credit += bytes,
            Frame::Leaving => self.on_leaving(rank),
            Frame::Departed { rank, .. } | Frame::Missing { rank, .. } if rank >= self.size => {
                return Err("it named a rank that the job does not have");
            }
            Frame::Departed { rank: departed, how } => self.on_notice(rank, departed, how),
            Frame::Broken { group, cause } => drop(self.break_by(group, cause)),
            Frame::Ask { call, is_repeat } => {
                self.peers.tell(rank, Frame::Answer { call, called: self.has_made(call, is_repeat) });
            }
            Frame::RollCall { call, is_repeat, round } => self.on_roll_call(call, is_repeat, round),
            Frame::Missing { call, round, rank } => self.on_missing(call, round, rank),
            Frame::Heartbeat { asks, stamp, echo } => self.on_pulse(rank, asks, stamp, echo),
            Frame::AgreeStep { call, view, step, ballot } => {
                self.on_accord(call, AgreeStep { from: rank, view, step, ballot })
            }
            Frame::Await { call } => self.on_await(rank, call),
            Frame::AgreeDone { call, outcome } => self.on_adjourned(call, outcome),
            Frame::Revoke { group, by } => self.revoke(group, by),
            Frame::CancelRequest { scope, id } => self.on_hangup(RequestId { scope, caller: rank, id }),
            Frame::Note { scope, tag, number } => self.on_note(rank, scope, tag, number),
            Frame::Answer { call, called } => self.on_answer(rank, call, called),
        }
        Ok(())
    }
}

impl Intake<'_> {
    #[inline]
    fn is_open(&mut self) -> bool {
        self.protocol.peers.at(self.rank).connection == Connection::Open
    }
}

impl Inbox for Intake<'_> {
    fn frame(&mut self, header: &[u8], payload: &[u8]) -> Flow {
        if !self.is_open() {
            return Flow::Pause;
        }
        let protocol = &mut *self.protocol;
        let had_receives = protocol.mailbox.has_receives();
        let outcome = match Frame::read_eager(header) {
            Some(envelope) if protocol.phase < Phase::Parting => protocol.on_message(self.rank, envelope, payload),
            _ => protocol.on_frame(self.rank, header, payload),
        };
        if let Err(violation) = outcome {
            protocol.reject(self.rank, violation);
        }
        // The program is about to post its next receive, which saves the next message a copy into the mailbox.
        if had_receives && !protocol.mailbox.has_receives() { Flow::Pause } else { Flow::Continue }
    }

    fn destination(&mut self, header: &[u8], len: usize) -> Option<Region> {
        match Frame::from_bytes(header) {
            Ok(Frame::Fragment { id, offset }) if self.is_open() => self.protocol.place_of(self.rank, id, offset, len),
            _ => None,
        }
    }

    fn landed(&mut self, header: &[u8], payload: Region) {
        let len = payload.len();
        drop(payload);
        if let Ok(Frame::Fragment { id, .. }) = Frame::from_bytes(header) {
            self.protocol.fragment_landed(self.rank, id, len);
        }
    }

    fn completed(&mut self, ticket: Ticket) {
        self.protocol.frame_completed(self.rank, ticket);
    }
}
