//! What an algorithm has to work with: its place among the ranks, and steps.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use crate::{
    Error, Rank, Result,
    memory::{Region, Span},
    progress::Engine,
    protocol::{Content, Expects, OpId, Pattern, Receive, Sent, Sink},
    wire::{CallId, Envelope, Signature},
};

/// One collective call on one rank. Its messages between two ranks match in the order of their steps.
pub struct Call {
    pub engine: Arc<Engine>,
    pub op: OpId,
    pub id: CallId,
    pub signature: Signature,
}

impl Call {
    pub fn rank(&self) -> Rank {
        self.engine.rank
    }

    pub fn size(&self) -> usize {
        self.engine.size
    }

    /// The rank `distance` places on, round the ring. The distance is at most the size.
    pub fn ahead(&self, distance: usize) -> Rank {
        let rank = self.rank() + distance;
        if rank < self.size() { rank } else { rank - self.size() }
    }

    pub fn behind(&self, distance: usize) -> Rank {
        self.ahead(self.size() - distance)
    }

    /// States how much this rank will receive: `bytes`, and whatever its next `messages` turn out to hold.
    pub fn expect(&self, bytes: usize, messages: usize) {
        self.engine.lock().protocol.operations[self.op].tally.expect(bytes, messages);
    }

    pub fn send(&self, to: Rank, data: &Span) -> Step<'_> {
        self.send_with(to, data, || data.clone())
    }

    /// Sends bytes that the algorithm goes on to change.
    pub fn send_copy(&self, to: Rank, bytes: &[u8]) -> Step<'_> {
        self.send_with(to, bytes, || self.engine.arena.copy_of(bytes))
    }

    fn send_with(&self, to: Rank, bytes: &[u8], keep: impl FnOnce() -> Span) -> Step<'_> {
        let envelope = Envelope::of_call(self.id, self.signature);
        let op = match self.engine.send_now(to, &envelope, bytes, Some(self.op)) {
            Some(Sent::Already) => None,
            Some(Sent::Underway(op)) => Some(op),
            None => Some(self.engine.send(to, envelope, keep(), Some(self.op))),
        };
        Step { engine: &self.engine, op }
    }

    pub fn receive(&self, from: Rank) -> Step<'_> {
        self.receive_with(from, Sink::Data)
    }

    /// Receives exactly as many bytes as `target` holds.
    pub fn receive_into(&self, from: Rank, target: Region) -> Step<'_> {
        self.receive_with(from, Sink::Target(target))
    }

    fn receive_with(&self, from: Rank, sink: Sink) -> Step<'_> {
        let pattern = Pattern::of_call(self.id, from);
        let receive = Receive { pattern, expects: Expects::Call(self.signature), sink };
        Step { engine: &self.engine, op: Some(self.engine.receive(receive, Some(self.op))) }
    }

    /// The error for a message that the algorithm cannot have sent.
    pub fn garbled(&self, from: Rank) -> Error {
        Error::garbled(from, self.signature)
    }
}

/// A send or receive that has begun. An algorithm awaits one at a time.
#[must_use]
pub struct Step<'a> {
    engine: &'a Engine,
    op: Option<OpId>,
}

impl Step<'_> {
    /// The message of a [`Call::receive`].
    pub async fn data(self) -> Result<Span> {
        Ok(if let Content::Data(data) = self.await? { data } else { Span::default() })
    }

    /// The target of a [`Call::receive_into`].
    pub async fn target(self) -> Result<Region> {
        Ok(if let Content::Target(target) = self.await? { target } else { Region::default() })
    }
}

/// Awaits every step, failed or not, so that none holds any memory afterwards. Returns the first error.
pub async fn finish<'a>(steps: impl IntoIterator<Item = Step<'a>>) -> Result<()> {
    let mut outcome = Ok(());
    for step in steps {
        outcome = outcome.and(step.await.map(drop));
    }
    outcome
}

impl Future for Step<'_> {
    type Output = Result<Content>;

    fn poll(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<Self::Output> {
        let Some(op) = self.op else { return Poll::Ready(Ok(Content::Nothing)) };
        let completion = ready!(self.engine.poll_step(op));
        self.op = None;
        Poll::Ready(completion.error.map_or(Ok(completion.content), Err))
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if let Some(op) = self.op {
            self.engine.intervene(|core| core.protocol.abandon(op));
        }
    }
}
