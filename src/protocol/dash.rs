//! A small collective that runs to its end within its call, when the other ranks are there already.
//!
//! Making an operation of it, posting each receive and matching each message cost several times what the messages do.
//! So the call first watches the one link that each round waits on, for the very header that it has just sent itself.
//! After a microsecond, or at anything else, it goes on as [rounds](super::rounds) do.

use super::{Fault, Links, Pattern, Protocol, Round, Rounds, Schedule, Sent, peer::Connection};
use crate::{
    Rank,
    memory::{Region, Span},
    transport::{Flow, Inbox, Ticket},
    wire::{Envelope, Frame},
};

/// Takes a round's message if that is the next frame, and passes all else on.
struct Catcher<'a> {
    protocol: &'a mut Protocol,
    from: Rank,
    /// `None` after the first frame.
    header: Option<&'a [u8]>,
    absorb: &'a mut dyn FnMut(&[u8]),
}

impl Inbox for Catcher<'_> {
    fn frame(&mut self, header: &[u8], payload: &[u8]) -> Flow {
        if self.header.take() != Some(header) {
            return self.protocol.intake(self.from).frame(header, payload);
        }
        match self.protocol.charge(self.from, payload.len()) {
            Ok(()) => {
                self.protocol.refund(self.from, payload.len());
                (self.absorb)(payload);
            }
            Err(violation) => self.protocol.reject(self.from, violation),
        }
        Flow::Pause
    }

    fn destination(&mut self, header: &[u8], len: usize) -> Option<Region> {
        self.protocol.intake(self.from).destination(header, len)
    }

    fn landed(&mut self, header: &[u8], payload: Region) {
        self.protocol.intake(self.from).landed(header, payload);
    }

    fn completed(&mut self, ticket: Ticket) {
        self.protocol.intake(self.from).completed(ticket);
    }
}

impl Protocol {
    /// Returns true if the collective has succeeded. Otherwise pass it to [`Self::begin_rounds`], as far as it has come.
    #[inline]
    pub fn dash<R: Rounds>(&mut self, schedule: &mut Schedule<R>, links: &mut impl Links, polls: usize) -> bool {
        if !self.is_untroubled() || !self.calls.is_empty() {
            return false;
        }
        let Schedule { call, signature, ref group, ref mut buffer, ref mut rounds, ref mut steps } = *schedule;
        let in_job = |rank: Rank| group.as_ref().map_or(rank, |group| group.members[rank]);
        let envelope = Envelope::of_call(call, signature);
        while let Some(Round { send, from }) = rounds.next(buffer) {
            if let Some((to, bytes)) = send.map(|(to, bytes)| (in_job(to), bytes)) {
                match links.link(to).and_then(|link| self.send_now(link, to, &envelope, bytes, None)) {
                    Some(Sent::Already) => {}
                    Some(Sent::Underway(send)) => steps.sends.push(send),
                    None => steps.sends.push(self.send(to, envelope, Span::copy_of(bytes), None)),
                }
            }
            steps.unposted = from.map(in_job);
            if let Some(from) = steps.unposted.filter(|_| steps.sends.is_empty()) {
                let mut absorb = |message: &[u8]| {
                    (steps.unposted, steps.dashed) = (None, steps.dashed + message.len());
                    let garbled = |fault: Fault| fault.into_error(from, signature);
                    steps.error = rounds.absorb(buffer, message).err().map(garbled);
                };
                if self.mailbox.first_message(&Pattern::of_call(call, from)).is_none() {
                    self.catch(from, &Frame::eager_header(&envelope), &mut absorb, links, polls);
                }
            }
            if steps.unposted.is_some() || steps.error.is_some() || !steps.sends.is_empty() {
                return false;
            }
        }
        self.operations.moved = self.operations.moved.wrapping_add(steps.dashed);
        self.calls.note_end(call);
        true
    }

    #[inline]
    fn catch(
        &mut self,
        from: Rank,
        header: &[u8],
        absorb: &mut dyn FnMut(&[u8]),
        links: &mut impl Links,
        polls: usize,
    ) {
        if self.peers.at(from).connection != Connection::Open || self.is_congested() {
            return;
        }
        let mut catcher = Catcher { protocol: self, from, header: Some(header), absorb };
        if let Err(error) = links.watch_one(from, &mut catcher, polls) {
            self.link_failed(from, &error);
        }
    }
}
