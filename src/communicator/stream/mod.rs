//! Streams and shuffles, made of *pipes*: parts in order from one rank's [`Outlet`](outlet::Outlet) to another's
//! [`Inlet`](inlet::Inlet).
//!
//! A pipe begins with a message that names it, and that pairs its ends in call order as any message does. All else goes
//! in a scope made from that name: parts one way, and credit for them in its reverse. Each direction ends with
//! exactly one last message. An end that stops early leaves a background task to discard what comes before that, so
//! nothing of a pipe remains.

mod inlet;
mod monitor;
mod outlet;
mod reader;
mod shuffle;
mod writer;

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures::{FutureExt, future::Shared};

pub use self::{
    reader::Reader,
    shuffle::{ShuffleReceiver, ShuffleSender},
    writer::Writer,
};
use super::{Communicator, Operation, calls, key, operation};
use crate::{
    Element, Error, ErrorKind, Rank, Result, Tag,
    memory::Span,
    progress::Engine,
    protocol::{Content, Pattern, cost, link_credit},
    wire::{Collective, Envelope, ScopeId, Wire},
};

// The kinds of message within a pipe. They are part of the wire format.
/// A part, or in reverse some credit. Any other kind is the last of its direction.
const MORE: Tag = 0;
/// The stream is whole, or in reverse, its reader takes no more.
const END: Tag = 1;
const CUT: Tag = 2;
/// A tag is a kind, plus this times the number of parts before it. So a lost part shows.
const KINDS: Tag = 4;

/// A pipe starts with this share of its link's credit, so that some unread ones leave the link to the rest.
const PIPES_PER_LINK: usize = 4;
/// However long its parts are, a pipe has credit for this many.
const FEWEST_PARTS: usize = 8;

/// One direction between two ranks, as the layers below know it.
#[derive(Clone)]
struct Route {
    engine: Arc<Engine>,
    scope: ScopeId,
    /// A rank of the job.
    peer: Rank,
}

impl Route {
    /// The scope of the pipe that `writer` has opened in `parent`, and given this number.
    fn scope_of(parent: ScopeId, writer: Rank, number: u64) -> ScopeId {
        key::derive(parent, &(writer, number))
    }

    fn reverse(&self) -> Self {
        Self { scope: self.scope.reverse(), ..self.clone() }
    }

    fn pattern(&self) -> Pattern {
        Pattern::new(self.scope, Some(self.peer), None)
    }

    /// What the outlet starts with. Both ends count with it.
    fn whole_credit(&self) -> usize {
        link_credit(self.engine.size) / PIPES_PER_LINK
    }

    fn credit_for_part(&self, len: usize) -> usize {
        cost(len).min(self.whole_credit() / FEWEST_PARTS)
    }

    /// Ends the pipe after so many parts. If this fails the peer has gone.
    fn cut(&self, parts: u64) {
        let envelope = Envelope { scope: self.scope, tag: parts * KINDS + CUT, ..Envelope::default() };
        self.engine.begin(|protocol| protocol.send_unwatched(self.peer, envelope, Span::default()));
    }

    /// A writer reads feedback only when it needs some, so a send that awaited its receive could hold up `shutdown`.
    fn feed_back(&self, kind: Tag, credit: usize) {
        self.engine.begin(|protocol| protocol.send_note(self.peer, self.scope.reverse(), kind, credit as u64));
    }

    /// Discards what the peer sends, up to its last message. A rank that is leaving does that anyway.
    fn drain(&self) {
        let pattern = self.pattern();
        let task = self.engine.spawn(|task| async move {
            loop {
                let done = task.receive(pattern).await;
                if done.tag % KINDS != MORE || done.error.is_some_and(|error| error.kind() != ErrorKind::TooLarge) {
                    return Ok(Content::Nothing);
                }
            }
        });
        if let Ok(op) = task {
            self.engine.lock().protocol.give_up(op);
        }
    }
}

/// One of the ways to poll an outlet.
type Step = fn(&mut outlet::Outlet, &mut Context) -> Poll<Result<()>>;

/// The number that a message of a pipe holds.
fn number_in(bytes: &[u8], from: Rank) -> Result<u64> {
    u64::from_bytes(bytes).map_err(|_| Error::garbled(from, "a stream"))
}

/// The collective in which the ranks compare their calls, before any part goes. Both halves of a shuffle await it.
type StartBarrier = Shared<Operation<()>>;

impl Communicator {
    fn start_barrier<T: Element>(&self, collective: Result<Collective>) -> StartBarrier {
        match collective.and_then(calls::signature::<T>) {
            Ok(signature) => self.barrier_as(signature),
            Err(error) => self.refuse(error, None, operation::unit),
        }
        // Its pipes tell the other ranks of an end that is dropped, and stay in step by themselves.
        .finish_on_drop()
        .shared()
    }
}
