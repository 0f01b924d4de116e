//! One direction between two ranks, as the layers below know it.

use std::sync::Arc;

use super::{CUT, KINDS, MORE, number_in};
use crate::{
    Communicator, ErrorKind, Operation, Rank, Result, Tag,
    communicator::{key, point_to_point::message},
    memory::Span,
    progress::{BackgroundTask, Engine},
    protocol::{Content, Expects, Pattern, Protocol, Receive, Sink, link_credit},
    wire::{Envelope, ScopeId, Wire},
};

/// A pipe starts with this share of its link's credit, so that some unread ones leave the link to the rest.
const PIPES_PER_LINK: usize = 4;

#[derive(Clone)]
pub struct Route {
    pub engine: Arc<Engine>,
    pub scope: ScopeId,
    /// A rank of the job.
    peer: Rank,
    expects: Expects,
}

impl Route {
    /// A new one from this rank, and the number from which its scope is made.
    pub fn unopened(parent: &Communicator, peer: Rank) -> (Self, u64) {
        let number = parent.engine().lock().protocol.rpc.fresh_number();
        let scope = key::derive(parent.scope, &(parent.group().own(), number));
        (Self { engine: parent.engine().clone(), scope, peer, expects: Expects::Anything }, number)
    }

    /// Pairs with the next that `to` accepts from this rank, with that tag in the scope of `parent`. Also returns the
    /// send that names it.
    pub fn open(parent: &Communicator, to: Rank, tag: Tag) -> Result<(Self, Operation<()>)> {
        let (route, number) = Self::unopened(parent, parent.in_job(to)?);
        Ok((route, Communicator { timeout: None, ..parent.clone() }.send(to, tag, number.to_bytes())))
    }

    pub async fn accept(task: &BackgroundTask, parent: ScopeId, peer: Rank, tag: Tag) -> Result<Self> {
        let (pattern, expects) = (Pattern::new(parent, Some(peer), Some(tag)), Expects::Anything);
        let opening = message::<u8>(task.receive(Receive { pattern, expects, sink: Sink::Data }).await)?;
        let scope = key::derive(parent, &(peer, number_in(&opening.data, peer)?));
        Ok(Self { engine: task.engine.clone(), scope, peer, expects })
    }

    pub fn reverse(&self) -> Self {
        Self { scope: self.scope.reverse(), ..self.clone() }
    }

    /// The same as a part of a relay. No program waits for its receives, unless that waits for a `root`.
    pub fn relayed(self, root: Option<Rank>) -> Self {
        Self { expects: Expects::Relayed(root), ..self }
    }

    pub fn receive(&self) -> Receive {
        Receive { pattern: Pattern::new(self.scope, Some(self.peer), None), expects: self.expects, sink: Sink::Data }
    }

    pub fn is_network(&self) -> bool {
        self.engine.lock().protocol.channels.receive_window(self.peer).0 > 0
    }

    /// What an outlet starts with. Both ends count with it.
    pub fn first_credit(&self) -> usize {
        link_credit(self.engine.size) / PIPES_PER_LINK
    }

    /// The bytes from the peer that must be under way to keep its link busy, as far as that has been measured.
    pub fn need(&self) -> usize {
        self.engine.lock().protocol.channels.receive_window(self.peer).1
    }

    /// Sends the message that follows so many parts. If this fails the peer has gone.
    pub fn send(&self, protocol: &mut Protocol, kind: Tag, parts: u64, data: Span) {
        let envelope = Envelope { scope: self.scope, tag: parts * KINDS + kind, ..Envelope::default() };
        match self.expects {
            // The root takes a part that has reached a relay to have arrived, so no `shrink` may discard it.
            Expects::Relayed(Some(_)) => protocol.deliver(envelope, data),
            _ => protocol.send_unwatched(self.peer, envelope, data),
        }
    }

    /// Ends the pipe after so many parts.
    pub fn cut(&self, parts: u64) {
        self.engine.begin(|protocol| self.send(protocol, CUT, parts, Span::default()));
    }

    /// A writer reads feedback only when it needs some, so a send that awaited its receive could hold up `shutdown`.
    pub fn feed_back(&self, kind: Tag, parts: u64, credit: u64) {
        self.engine.begin(|protocol| protocol.send_note(self.peer, self.scope.reverse(), parts * KINDS + kind, credit));
    }

    /// Discards what the peer sends, up to its last message, and tells `count` the length of each part. A rank that is
    /// leaving discards it anyway.
    pub fn drain(&self, mut count: impl FnMut(usize) + Send + 'static) {
        let route = if let Expects::Relayed(_) = self.expects { self.clone().relayed(None) } else { self.clone() };
        let task = self.engine.spawn(|task| async move {
            loop {
                let done = task.receive(route.receive()).await;
                if done.tag % KINDS != MORE || done.error.is_some_and(|error| error.kind() != ErrorKind::TooLarge) {
                    return Ok(Content::Nothing);
                }
                count(done.len);
            }
        });
        if let Ok(op) = task {
            self.engine.lock().protocol.give_up(op);
        }
    }
}
