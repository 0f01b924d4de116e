//! One rank's side of every conversation: matching, credits, the fragmenting scheduler and membership.
//!
//! It makes no system call. The executor feeds it calls, frames and the time, and asks what is due: frames to
//! [transmit](Protocol::transmit), [copies](Protocol::next_copy) to run, links to open or close, tasks to wake.

mod agreement;
mod blame;
mod calls;
mod claims;
mod compression;
mod contest;
mod copies;
mod dash;
mod group;
mod incoming;
mod inquiry;
mod intake;
mod leaving;
mod lists;
mod liveness;
mod mailbox;
mod membership;
mod notices;
mod operations;
mod outgoing;
mod peer;
mod receive;
mod relay;
mod report;
mod revocation;
mod rounds;
mod scheduler;
mod scopes;
mod send;
mod service;
mod stalls;
mod stats;
mod tally;
mod windows;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
    time::Instant,
};

use rustc_hash::FxHashMap;

use self::{
    agreement::Agreements,
    calls::Calls,
    compression::Codecs,
    copies::Copies,
    inquiry::{Inquiry, RollCalls},
    leaving::Phase,
    liveness::Liveness,
    mailbox::Mailbox,
    notices::Hearsay,
    operations::Operations,
    peer::Peers,
    revocation::Revocation,
    scopes::ScopeNames,
    service::Served,
    stalls::Stalls,
    windows::Windows,
};
pub use self::{
    agreement::Survivors,
    group::Group,
    inquiry::Findings,
    liveness::{Timing, are_neighbours},
    mailbox::{Label, Pattern},
    membership::{Denial, Terms, Unreachable},
    operations::{Completion, Content, OpId, Waiter},
    peer::{cost, link_credit},
    receive::{Expects, Receive, Sink},
    rounds::{Fault, Links, Round, Rounds, Schedule},
    send::Sent,
    service::RequestId,
    stats::{LinkStats, Paths, Stats},
    tally::Progress,
    windows::{Exposure, WindowId, update_word},
};
use crate::{
    Rank,
    memory::Arena,
    wire::{GroupId, Location},
};

pub struct Protocol {
    rank: Rank,
    size: usize,
    arena: Arc<Arena>,
    /// The user's limit on eager messages. `None` sends none.
    eager_limit: Option<usize>,
    /// No other rank of its host needs the CPUs that this one runs on.
    has_own_core: bool,
    phase: Phase,
    /// The operations that wait for the last phase.
    shutdowns: Vec<OpId>,
    pub operations: Operations,
    mailbox: Mailbox,
    peers: Peers,
    /// How many other ranks can send no more messages.
    gone_ranks: usize,
    /// The next rank round the ring that can.
    sentinel: Rank,
    /// The ranks that have departed, in the order in which this one learnt of it.
    departures: Vec<Rank>,
    /// The operations that wait for the next.
    mourners: Vec<OpId>,
    hearsay: Vec<Hearsay>,
    /// The first rank to tell this one that it is cut off.
    expelled_by: Option<Rank>,
    pub liveness: Liveness,
    copies: Copies,
    codecs: Codecs,
    clock: fn() -> Instant,
    calls: Calls,
    agreements: Agreements,
    revoked: BTreeMap<GroupId, Revocation>,
    inquiries: Vec<Inquiry>,
    roll_calls: RollCalls,
    stalls: Stalls,
    scope_names: ScopeNames,
    /// The diagnoses that wait for the connector.
    surveys: Vec<OpId>,
    /// To be logged outside the executor's lock.
    pub warnings: Vec<String>,
    /// The groups in use that are not the whole job.
    groups: FxHashMap<GroupId, Arc<Group>>,
    group_ids_used: u32,
    windows: Windows,
    served: Served,
    /// How many of the executor's aides have yet to end.
    aides: usize,
    /// A request to a window has been answered since the executor last cleared this.
    pub has_served: bool,
    /// Set, for good, once this rank has begun to leave or another has departed. It can be read without the lock.
    pub has_met_trouble: Arc<AtomicBool>,
}

impl Protocol {
    pub fn new(
        rank: Rank,
        size: usize,
        arena: Arc<Arena>,
        eager_limit: Option<usize>,
        has_own_core: bool,
        timing: Timing,
        clock: fn() -> Instant,
    ) -> Self {
        Self {
            rank,
            size,
            arena,
            eager_limit: Some(eager_limit.unwrap_or(usize::MAX)).filter(|&limit| limit > 0),
            has_own_core,
            phase: Phase::Running,
            shutdowns: Vec::new(),
            operations: Operations::default(),
            mailbox: Mailbox::default(),
            peers: Peers::new(size),
            gone_ranks: 0,
            sentinel: (rank + 1) % size,
            departures: Vec::new(),
            mourners: Vec::new(),
            hearsay: Vec::new(),
            expelled_by: None,
            liveness: Liveness::new(timing),
            copies: Copies::default(),
            codecs: Codecs::default(),
            clock,
            calls: Calls::default(),
            agreements: Agreements::default(),
            revoked: BTreeMap::new(),
            inquiries: Vec::new(),
            roll_calls: RollCalls::default(),
            stalls: Stalls::default(),
            scope_names: ScopeNames::default(),
            surveys: Vec::new(),
            warnings: Vec::new(),
            groups: FxHashMap::default(),
            group_ids_used: 0,
            windows: Windows::default(),
            served: Served::default(),
            aides: 0,
            has_served: false,
            has_met_trouble: Arc::default(),
        }
    }

    /// Whether anything is to be [tended](Self::tend), transmitted, dialled or closed.
    #[inline]
    pub fn has_errands(&self) -> bool {
        let Peers { due, to_dial, to_close, .. } = &self.peers;
        self.calls.has_news()
            || self.agreements.has_news()
            || self.phase != Phase::Running
            || self.operations.for_responder.len() + due.len() + to_dial.len() + to_close.len() > 0
    }

    /// Does what had to wait until no other change was half made. Says whether that may have left more to do.
    pub fn tend(&mut self) -> bool {
        let requests = self.operations.for_responder.len();
        for _ in 0..requests {
            let op = self.operations.for_responder.pop_front().expect("it was counted");
            self.respond(op);
        }
        if self.calls.has_news() {
            self.announce_break();
        }
        self.advance_agreements();
        if self.phase != Phase::Running {
            self.advance_shutdown();
        }
        requests > 0 || self.agreements.has_news()
    }
}

fn locate(arena: &Arena, address: usize) -> Location {
    Location { address, arena_offset: arena.offset_of(address) }
}
