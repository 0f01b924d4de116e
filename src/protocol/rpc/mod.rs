//! The program's requests and their answers.
//!
//! A request is a message whose tag is its id. Its answer has that tag in the reverse scope, and is refused unless its
//! receive is still posted. So neither end keeps anything for a request that has been given up.

use rustc_hash::FxHashMap;

use super::{
    channel::Channels,
    matching::{Expects, Label, Matching, Pattern},
    ops::{Event, OpId, Ops},
};
use crate::{
    Error, Rank, Tag,
    wire::{Frame, GroupId, Refusal, ScopeId},
};

/// A request, as its server knows it.
#[derive(Clone, Copy, Debug)]
pub struct RequestId {
    pub scope: ScopeId,
    pub caller: Rank,
    pub id: Tag,
}

struct Serving {
    group: GroupId,
    /// The program has its `Responder`.
    is_held: bool,
    /// These complete when its caller no longer waits.
    watches: Vec<OpId>,
}

#[derive(Default)]
pub struct Rpc {
    /// The requests that this rank has taken, and whose callers still wait.
    served: FxHashMap<(Rank, Tag), Serving>,
    last_number: u64,
}

impl Rpc {
    /// A number that this rank has not used before.
    pub fn fresh_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Tells the server, if `receive` is posted for an answer that nobody will take. A request that has yet to go
    /// fails with `error` instead.
    pub fn give_up(
        &mut self,
        ops: &mut Ops,
        matching: &mut Matching,
        channels: &mut Channels,
        receive: OpId,
        error: impl FnOnce() -> Error,
    ) {
        let pattern =
            matching.pattern_if_posted(receive).filter(|_| matches!(matching.expects(receive), Expects::Answer(_)));
        let Some((scope, (to, id))) = pattern.and_then(|it| Some((it.scope.reverse(), it.source().zip(it.tag())?)))
        else {
            return;
        };
        // The request's send began right after this receive. A frame would overtake it, if it is still queued.
        let send = ops.serial(receive) + 1;
        if to == channels.local.rank {
            self.cancel(ops, matching, RequestId { scope, caller: to, id });
        } else if !channels.withdraw(ops, to, send, error()) {
            ops.raise(Event::Send(to, Frame::CancelRequest { scope, id }));
        }
    }

    /// The caller no longer waits.
    pub fn cancel(&mut self, ops: &mut Ops, matching: &mut Matching, request: RequestId) {
        self.stop_serving(ops, request);
        withdraw(ops, matching, request);
    }

    /// The callers that `chosen` picks, by rank and group, can no longer be answered.
    pub fn cancel_where(&mut self, ops: &mut Ops, chosen: impl Fn(Rank, GroupId) -> bool) {
        let cancelled = self.served.extract_if(|&(caller, _), serving| chosen(caller, serving.group));
        cancelled.for_each(|(_, serving)| ops.end_watches(serving.watches));
    }

    /// A receive has matched a request.
    pub fn start_serving(&mut self, caller: Rank, id: Tag, group: GroupId) {
        self.served.entry((caller, id)).or_insert(Serving { group, is_held: false, watches: Vec::new() });
    }

    /// The program is given the means to answer a request.
    pub fn hand_out(&mut self, request: RequestId) {
        self.served.entry((request.caller, request.id)).and_modify(|serving| serving.is_held = true);
    }

    /// Whether the program holds a request whose caller still waits.
    pub fn owes_replies(&self) -> bool {
        self.served.values().any(|serving| serving.is_held)
    }

    /// Says whether its caller was still waiting.
    pub fn stop_serving(&mut self, ops: &mut Ops, request: RequestId) -> bool {
        self.served.remove(&(request.caller, request.id)).map(|serving| ops.end_watches(serving.watches)).is_some()
    }

    /// Whether the caller of a request that has been matched still waits.
    pub fn is_awaited(&self, request: &Label) -> bool {
        self.served.contains_key(&(request.source, request.envelope.tag))
    }

    /// An operation that completes when the caller no longer waits, unless that is so already.
    pub fn watch(&mut self, ops: &mut Ops, request: RequestId) -> Option<OpId> {
        Some(ops.watch(&mut self.served.get_mut(&(request.caller, request.id))?.watches))
    }
}

/// Takes a request out of the mailbox, and says whether it was there.
pub fn withdraw(ops: &mut Ops, matching: &mut Matching, RequestId { scope, caller, id }: RequestId) -> bool {
    let found = matching.mailbox.first_message(&Pattern::new(scope, Some(caller), Some(id)));
    let found = found.map(|message| matching.mailbox.take(message));
    found.map(|(label, body)| matching.turn_away(ops, &label, body, Refusal::Rejected)).is_some()
}
