//! What this rank is waiting for, for whoever asks.

use std::collections::BTreeSet;

use super::{
    Content, Expects, OpId, Protocol,
    leaving::Phase,
    mailbox::{Body, Class, Debt},
    operations::State,
    peer::Connection,
};
use crate::{
    Rank, Result,
    wire::{
        CallId, Departure, Envelope, Role, ScopeId,
        report::{LinkState, Members, Pending, Report, ScopeName, Survey, Unmatched, Work},
    },
};

/// How many operations, and how many messages, one report lists. The oldest tell the most.
const MOST_LISTED: usize = 256;

impl Protocol {
    /// The program's operations that have not finished. The steps of a collective are not among them.
    pub(super) fn pending(&self) -> impl Iterator<Item = (OpId, Pending)> {
        let send = |to: Rank, op: OpId, envelope: &Envelope| {
            (envelope.role == Role::Message).then_some((op, envelope.scope, Work::Send { to, tag: envelope.tag }))
        };
        let transfers = self.peers.iter().flat_map(move |(rank, peer)| {
            let queued = peer.sends.iter().filter_map(move |queued| send(rank, queued.op, &queued.envelope));
            let offered = peer.outgoing.values().filter_map(move |offered| send(rank, offered.op, &offered.envelope));
            let arriving = peer.incoming.values().filter_map(move |incoming| {
                let Envelope { scope, tag, role, .. } = self.operations[incoming.receive].label.envelope;
                match role {
                    Role::Message => Some((incoming.receive, scope, Work::Arrival { from: rank, tag })),
                    Role::Reply => Some((incoming.receive, scope, Work::Access { owner: rank })),
                    _ => None,
                }
            });
            queued.chain(offered).chain(arriving)
        });
        let to_itself = self.mailbox.messages().filter_map(move |(_, message)| match message.body {
            Body::Here { debt: Debt::Send(op), .. } => send(self.rank, op, &message.label.envelope),
            _ => None,
        });
        let receives = self.mailbox.posted().filter_map(|(pattern, op)| {
            let (from, tag) = (pattern.source(), pattern.tag());
            let work = match pattern.class {
                Class::Message if self.operations[op].wanted.is_probe => Work::Probe { from, tag },
                Class::Message => Work::Receive { from, tag },
                Class::Reply => Work::Access { owner: from? },
                Class::Step | Class::Request => return None,
            };
            Some((op, pattern.scope, work))
        });
        let calls = self.calls.live().map(|(&call, op)| (call, op));
        let calls = calls.chain(self.agreements.live().map(|(call, op, _)| (call, op)));
        let calls = calls.filter_map(|(CallId { scope, order }, op)| {
            let entry = &self.operations[op];
            let work = match (&entry.schedule, entry.wanted.expects) {
                _ if order == CallId::RELEASE => Work::Release,
                (Some(schedule), _) => Work::Collective { order, signature: schedule.signature },
                (None, Expects::Call(signature)) => Work::Collective { order, signature },
                (None, _) => return None,
            };
            Some((op, scope, work))
        });
        let shutdown = self.shutdowns.first().map(|&op| (op, ScopeId::default(), Work::Shutdown));
        calls.chain(transfers).chain(to_itself).chain(receives).chain(shutdown).map(|(op, scope, work)| {
            let entry = &self.operations[op];
            let (done, total) = entry.tally.figures();
            (op, Pending { work, scope, serial: entry.serial, done, total, age: self.now() - entry.born })
        })
    }

    /// All but the process and its host.
    pub fn report(&self) -> Report {
        let pending = self.pending().map(|(_, pending)| pending).collect();
        let (pending, pending_count) = first_few(pending, |pending| (pending.call().is_none(), pending.serial));
        let labels = self.mailbox.messages().map(|(_, message)| &message.label);
        let labels = labels.filter(|label| label.envelope.role == Role::Message).collect();
        let (labels, unmatched_count) = first_few(labels, |label| label.order);
        let unmatched = Vec::from_iter(labels.into_iter().map(|label| {
            let Envelope { scope, tag, .. } = label.envelope;
            Unmatched { source: label.source, tag, scope, len: label.len }
        }));

        let scopes = pending.iter().map(|pending| pending.scope).chain(unmatched.iter().map(|message| message.scope));
        let scopes = BTreeSet::from_iter(scopes);
        let members = |group| {
            let mut agreeing = self.agreements.live().filter(|(call, ..)| call.scope.group() == group);
            let known = self.groups.get(&group).or_else(|| agreeing.next().map(|(.., holders)| holders))?;
            (!known.is_whole_job()).then(|| Members { group, ranks: known.members.clone() })
        };
        let groups =
            BTreeSet::from_iter(scopes.iter().map(|scope| scope.group())).into_iter().filter_map(members).collect();
        let scopes =
            scopes.into_iter().filter_map(|scope| Some(ScopeName { scope, name: self.scope_name(scope)?.into() }));

        let linked = self.peers.iter().filter(|(_, peer)| peer.connection == Connection::Open);
        let mut links = Vec::from_iter(linked.map(|(rank, peer)| LinkState {
            peer: rank,
            backend: peer.stats.backend.into(),
            max_msg_size: peer.stats.max_msg_size,
            eager_size: peer.eager_size,
            fragment_size: peer.berth_size.unwrap_or(peer.fragment_size),
            credit: peer.credit,
        }));
        links.sort_unstable_by_key(|link| link.peer);
        let (scopes, ended, window) = (scopes.collect(), self.calls.ended.iter().copied().collect(), self.peers.window);
        Report {
            pending,
            pending_count,
            unmatched,
            unmatched_count,
            links,
            window,
            scopes,
            groups,
            ended,
            ..Report::default()
        }
    }

    /// A rank that is cut off itself knows nothing of the others, nor one of a peer that has answered its goodbye.
    pub fn departure(&self, rank: Rank) -> Option<Departure> {
        Some(
            self.peers.get(rank).filter(|peer| self.expelled_by.is_none() && !peer.said_goodbye)?.departure.as_ref()?.0,
        )
    }

    /// Begins an operation that [`Self::surveyed`] completes.
    pub fn begin_survey(&mut self) -> Result<OpId> {
        if self.phase == Phase::Closed {
            return Err(self.closed());
        }
        let op = self.operations.begin(State::Running, None, 0, 0);
        self.surveys.push(op);
        Ok(op)
    }

    pub fn surveyed(&mut self, op: OpId, survey: Survey) {
        if self.surveys.extract_if(.., |&mut open| open == op).count() > 0 {
            self.succeed(op, Content::Value(Box::new(survey)));
        }
    }

    /// The connector is about to stop.
    pub(super) fn end_surveys(&mut self) {
        while let Some(op) = self.surveys.pop() {
            self.fail(op, self.closed(), Content::Nothing);
        }
    }
}

/// The first of `items` by `key`, and how many there were.
fn first_few<T, K: Ord>(mut items: Vec<T>, key: impl Fn(&T) -> K) -> (Vec<T>, usize) {
    let count = items.len();
    if count > MOST_LISTED {
        items.select_nth_unstable_by_key(MOST_LISTED, &key);
        items.truncate(MOST_LISTED);
    }
    items.sort_unstable_by_key(key);
    (items, count)
}
