//! Gauges of what waits on this rank.

use super::View;
use crate::{LinkStats, protocol::matching::Body};

/// One rank's links, queues and shared memory at one moment. From [`Communicator::stats`](crate::Communicator::stats).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// In a cluster, this member's name.
    pub name: Option<String>,
    /// Every link that has been opened, by peer.
    pub links: Vec<LinkStats>,
    /// Operations that are under way or not yet awaited, the steps of collectives and streams included.
    pub operations: usize,
    /// Receives that wait for a message.
    pub posted_receives: usize,
    /// Messages that wait for a receive.
    pub unmatched_messages: usize,
    /// The payload of those that this rank holds. A large one stays with its sender.
    pub unmatched_bytes: usize,
    /// The bytes of the arena that are allocated, or lent to neighbours.
    pub arena_used: usize,
    /// The most that the arena can hold. Zero if this rank has none.
    pub arena_size: usize,
}

pub fn links(view: View) -> Vec<LinkStats> {
    let name_of = |peer| view.epochs?.name_of(peer).map(String::from);
    view.channels.stats().into_iter().map(|link| LinkStats { name: name_of(link.peer), ..link }).collect()
}

impl Stats {
    pub(in crate::protocol) fn of(view: View, operations: usize) -> Self {
        let (arena_used, arena_size) = view.channels.local.arena.usage();
        let held = |body: &Body| if let Body::Here(data, _) = body { data.len() } else { 0 };
        Self {
            name: view.epochs.map(|epochs| epochs.own.name.clone()),
            links: links(view),
            operations,
            posted_receives: view.matching.mailbox.posted().count(),
            unmatched_messages: view.matching.mailbox.messages().count(),
            unmatched_bytes: view.matching.mailbox.messages().map(|(.., body)| held(body)).sum(),
            arena_used,
            arena_size,
        }
    }
}
