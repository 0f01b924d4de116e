//! Serves other ranks' requests, whatever this rank's program is doing. It checks each again, and answers every one.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use super::Exposure;
use crate::{
    Rank,
    memory::{Region, Span},
    protocol::{Completion, Content, Label, OpId, Protocol, mailbox::Body},
    wire::{Envelope, Refusal, Rejection, Role, Verb},
};

/// How many requests of one peer are served at once. The rest wait as unmatched messages do, against its credit.
const SERVED_AT_ONCE: usize = 64;
const WORD: usize = size_of::<u64>();

/// Those of one peer.
#[derive(Default)]
pub struct Requests {
    pub waiting: VecDeque<(Label, Body)>,
    /// Each counts from when its operands are taken in until its reply is out of this rank's hands.
    pub serving: usize,
}

/// Applies an atomic verb, and returns the value that it found.
#[inline]
pub fn update_word(word: &AtomicU64, verb: Verb, [first, second]: [u64; 2]) -> u64 {
    match verb {
        Verb::FetchAdd => word.fetch_add(first, Ordering::SeqCst),
        _ => word.compare_exchange(first, second, Ordering::SeqCst, Ordering::SeqCst).unwrap_or_else(|found| found),
    }
}

impl Exposure {
    fn range(&self, offset: usize, len: usize) -> Result<Range<usize>, Rejection> {
        let end = offset.checked_add(len).filter(|&end| end <= self.segment.len());
        end.map(|end| offset..end).ok_or(Rejection::OutOfBounds { len: self.segment.len() })
    }

    /// Where `len` bytes of operands go, if into the window.
    fn destination(&self, verb: Verb, offset: usize, len: usize) -> Result<Option<Region>, Rejection> {
        let combiner = match (verb, len) {
            (Verb::Get | Verb::FetchAdd, WORD) | (Verb::CompareAndSwap, 16) => return Ok(None),
            (Verb::Put, _) => Some(None),
            (Verb::Accumulate { operator }, _) => (self.combiner)(self.element, operator)
                .filter(|combiner| (offset | len).is_multiple_of(combiner.size))
                .map(Some),
            _ => None,
        };
        let combiner = combiner.filter(|_| self.segment.is_writable()).ok_or(Rejection::Unsuitable)?;
        Ok(Some(self.segment.destination(self.range(offset, len)?, combiner)))
    }

    /// The payload of the reply, once the operands are in.
    fn answer(&self, verb: Verb, offset: usize, operands: &[u8]) -> Result<Span, Rejection> {
        let mut words = operands.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        let words = [(); 2].map(|()| words.next().unwrap_or(0));
        match verb {
            Verb::Put | Verb::Accumulate { .. } => Ok(Span::default()),
            Verb::Get => Ok(self.segment.source(self.range(offset, words[0] as usize)?)),
            Verb::FetchAdd | Verb::CompareAndSwap => {
                let word = self.segment.word(self.range(offset, WORD)?.start).ok_or(Rejection::Unsuitable)?;
                Ok(Span::copy_of(&update_word(word, verb, words).to_le_bytes()))
            }
        }
    }
}

impl Protocol {
    pub(in crate::protocol) fn on_access_request(&mut self, label: Label, body: Body) {
        self.peers.at(label.source).requests.waiting.push_back((label, body));
        self.serve(label.source);
    }

    /// The window that a request is for, with its verb and offset.
    fn addressee(&self, request: &Envelope) -> Result<(&Exposure, Verb, usize), Rejection> {
        let exposure = self.windows.get(&request.scope.group()).ok_or(Rejection::NoWindow)?;
        match request.role {
            Role::Request { verb, offset } if request.element == exposure.element => Ok((exposure, verb, offset)),
            _ => Err(Rejection::Unsuitable),
        }
    }

    fn serve(&mut self, rank: Rank) {
        while let requests = &mut self.peers.at(rank).requests
            && requests.serving < SERVED_AT_ONCE
            && let Some((label, body)) = requests.waiting.pop_front()
        {
            requests.serving += 1;
            let addressee = self.addressee(&label.envelope);
            match addressee.and_then(|(exposure, verb, offset)| exposure.destination(verb, offset, label.len)) {
                Ok(destination) => {
                    let op = self.begin_matched(label, destination);
                    self.leave_to_responder(op);
                    self.pair(op, body);
                }
                Err(why) => {
                    self.turn_away(label, body, Refusal::Rejected);
                    self.reply(label, Err(why));
                }
            }
        }
    }

    fn reply(&mut self, mut label: Label, answer: Result<Span, Rejection>) {
        if self.peers.at(label.source).departure.is_some() {
            self.peers.at(label.source).requests.serving -= 1;
            return;
        }
        label.envelope.role = answer.as_ref().map_or_else(|&why| Role::Reject { why }, |_| Role::Reply);
        let op = self.send_on_windows_behalf(label.source, label.envelope, answer.unwrap_or_default());
        self.operations[op].label = label;
        self.leave_to_responder(op);
    }

    /// Goes on with a request whose operands have come, or whose reply has gone.
    pub(in crate::protocol) fn respond(&mut self, op: OpId) {
        self.has_served = true;
        let label = self.operations[op].label;
        let Completion { error, content, .. } = self.operations.remove(op);
        if let (Role::Request { .. }, None) = (label.envelope.role, error) {
            let operands = if let Content::Data(operands) = &content { &**operands } else { &[] };
            let addressee = self.addressee(&label.envelope);
            self.reply(label, addressee.and_then(|(exposure, verb, offset)| exposure.answer(verb, offset, operands)));
        } else {
            self.peers.at(label.source).requests.serving -= 1;
        }
        self.operations.discard(content);
        self.serve(label.source);
    }
}
