//! Counters of what each link has carried, and gauges of what waits.

use super::{Protocol, mailbox::Body};
use crate::Rank;

/// One rank's links, queues and shared memory at one moment. From [`Communicator::stats`](crate::Communicator::stats).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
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

impl Protocol {
    pub fn links(&self) -> Vec<LinkStats> {
        let linked = self.peers.iter().map(|(_, peer)| peer).filter(|peer| !peer.stats.backend.is_empty());
        let mut links = Vec::from_iter(
            linked.map(|peer| LinkStats { queued_sends: peer.sends.len() + peer.outgoing.len(), ..peer.stats.clone() }),
        );
        links.sort_by_key(|stats| stats.peer);
        links
    }

    pub fn stats(&self) -> Stats {
        let (arena_used, arena_size) = self.arena.usage();
        let mut stats = Stats {
            links: self.links(),
            operations: self.operations.live(),
            posted_receives: self.mailbox.posted_count(),
            arena_used,
            arena_size,
            ..Stats::default()
        };
        for (_, message) in self.mailbox.messages() {
            stats.unmatched_messages += 1;
            stats.unmatched_bytes += if let Body::Here { data, .. } = &message.body { data.len() } else { 0 };
        }
        stats
    }
}

/// One link of this rank, and what it has carried. From [`Communicator::links`](crate::Communicator::links).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LinkStats {
    /// The rank at the other end.
    pub peer: Rank,
    /// The name of its backend, such as `shm`.
    pub backend: &'static str,
    /// The largest frame that it carries.
    pub max_msg_size: usize,
    /// Payload bytes received, by the way that they came.
    pub received: Paths,
    /// How many fragments have come.
    pub fragments: u64,
    /// Payload bytes that have gone to the peer.
    pub sent: u64,
    /// Sends that wait for the link, or for their receive.
    pub queued_sends: usize,
    /// How many received bytes came compressed.
    pub decompressed: u64,
    /// How many bytes they took on the link.
    pub compressed: u64,
}

/// Payload bytes by the way that they travelled. Each byte counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Paths {
    /// In small messages, sent before they were matched.
    pub eager: u64,
    /// In fragments, through the link.
    pub fragments: u64,
    /// Read in place in the sender's arena, and never copied.
    pub lent: u64,
    /// Copied by the receiver from the sender's arena.
    pub mapped_read: u64,
    /// Copied by the sender into the receiver's arena.
    pub mapped_written: u64,
    /// Copied by the receiver from the sender's heap, by cross-memory attach.
    pub cma_read: u64,
    /// Copied by the sender into the receiver's heap, by cross-memory attach.
    pub cma_written: u64,
}

impl Paths {
    /// The bytes of all paths together.
    pub fn total(&self) -> u64 {
        self.eager
            + self.fragments
            + self.lent
            + self.mapped_read
            + self.mapped_written
            + self.cma_read
            + self.cma_written
    }
}
