//! What this rank keeps for each rank that it deals with.

use std::{collections::VecDeque, mem, ops::Range, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::{
    LinkStats,
    compression::Packer,
    contest::Contests,
    incoming::Incoming,
    liveness::Vitals,
    outgoing::Outgoing,
    scheduler::{Awaited, Stream},
    send::Queued,
    windows::Requests,
};
use crate::{
    Error, Rank,
    transport::PeerMemory,
    wire::{Departure, Frame, TransferId},
};

/// The most unmatched payload that one peer may leave with this rank: some round trips' worth on a fast network.
const WINDOW: usize = 4 << 20;
/// The same for all peers together.
const BUDGET: usize = 64 << 20;
/// What a message costs beyond its payload, so that empty ones are bounded too: about its size in the mailbox.
const MESSAGE_COST: usize = 256;

/// The credit that an eager message of `len` bytes uses.
#[inline]
pub fn cost(len: usize) -> usize {
    len.saturating_add(MESSAGE_COST)
}

/// The credit that each peer starts with, in a job of `size` ranks.
pub fn link_credit(size: usize) -> usize {
    WINDOW.min(BUDGET / size)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Connection {
    #[default]
    Absent,
    Requested,
    Open,
    /// Its frames are ignored until the executor has closed it.
    Closing,
    Closed,
}

#[derive(Default)]
pub struct Peer {
    pub connection: Connection,
    /// How many connections from it are being turned into a link.
    pub admitted: usize,
    /// It has announced that it starts nothing more.
    pub leaving: bool,
    pub departure: Option<(Departure, Error)>,
    /// What others say became of it, and since when. A link of this rank's own may still hold its last messages.
    pub rumour: Option<(Departure, Duration)>,
    pub vitals: Vitals,
    pub memory: Option<Arc<dyn PeerMemory>>,
    pub stats: LinkStats,

    /// The largest payloads of an eager message, of one from outside the arena, and of a fragment. `None` allows none.
    pub eager_size: Option<usize>,
    pub heap_eager_size: Option<usize>,
    pub fragment_size: usize,
    /// The largest fragment for a posted buffer, if the link has those, and whether this rank asks for fragments that way.
    pub berth_size: Option<usize>,
    pub opens_berths: bool,
    pub shortest_zero_copy: Option<usize>,
    /// Whether the peer may send compressed bytes, and what compresses those that go to it.
    pub may_compress: bool,
    pub packer: Option<Box<Packer>>,
    /// What this rank may still send eagerly.
    pub credit: usize,
    /// What the peer has spent, and how much of that it is due back.
    pub spent: usize,
    pub refund: usize,

    /// These four queues are served in this order.
    pub control: VecDeque<Frame>,
    /// Bytes from the peer that have no posted buffer yet.
    pub wanted: VecDeque<(TransferId, Range<usize>)>,
    pub sends: VecDeque<Queued>,
    pub streams: VecDeque<Stream>,
    /// `Leaving` is to follow the last of `sends`.
    pub announce_leaving: bool,
    pub said_goodbye: bool,
    pub heard_goodbye: bool,
    /// Frames that the link has yet to complete, by ticket.
    pub awaited: Slab<Awaited>,
    due: bool,

    /// The ids of the latest transfers to and from it.
    pub last_transfer: TransferId,
    pub last_offer: TransferId,
    pub outgoing: FxHashMap<TransferId, Outgoing>,
    pub incoming: FxHashMap<TransferId, Incoming>,
    pub requests: Requests,
    /// A bit for each claim word in use.
    pub claim_slots: u64,
    /// For how many more turns this rank claims nothing of what it receives, so that the peer can [send](super::relay) it.
    pub grace: u16,
    pub contests: Contests,
    /// It had the latest long heap message relayed to it.
    pub asks_for_relays: bool,
}

impl Peer {
    pub fn has_frames(&self) -> bool {
        let queued = self.control.len() + self.wanted.len() + self.sends.len() + self.streams.len();
        queued > 0 || self.announce_leaving || self.packer.as_ref().is_some_and(|packer| packer.piece.is_some())
    }

    pub fn sends_by_reference(&self) -> bool {
        self.outgoing.values().any(|outgoing| outgoing.is_zero_copy)
    }

    /// Whether nothing that has begun involves this peer.
    pub fn is_idle(&self) -> bool {
        let connecting = self.admitted > 0 || self.connection == Connection::Requested;
        let transferring = self.requests.serving > 0 || !self.outgoing.is_empty() || !self.incoming.is_empty();
        let compressing = self.packer.as_ref().is_some_and(|packer| packer.is_busy);
        !connecting && !transferring && !compressing && self.sends.is_empty() && self.awaited.is_empty()
    }
}

/// A rank costs one pointer until this one first deals with it.
pub struct Peers {
    table: Vec<Option<Box<Peer>>>,
    known: Vec<Rank>,
    /// The credit that each peer starts with.
    pub window: usize,
    /// What the executor is to do: transmit to, dial, and close the links of these ranks.
    pub due: VecDeque<Rank>,
    pub to_dial: Vec<Rank>,
    pub to_close: Vec<Rank>,
    /// Those of them to be called at, to see whether they are still there.
    pub to_probe: Vec<Rank>,
}

/// Only a panic in the executor leaves a transfer unfinished here. Its peer must not read or write freed memory.
impl Drop for Peers {
    fn drop(&mut self) {
        for peer in self.table.iter_mut().flatten() {
            if peer.incoming.len() + peer.outgoing.len() > 0 && peer.may_touch_memory() || peer.sends_by_reference() {
                mem::forget((mem::take(&mut peer.incoming), mem::take(&mut peer.outgoing)));
            }
        }
    }
}

impl Peers {
    pub fn new(size: usize) -> Self {
        Self {
            table: (0..size).map(|_| None).collect(),
            known: Vec::new(),
            window: link_credit(size),
            due: VecDeque::new(),
            to_dial: Vec::new(),
            to_close: Vec::new(),
            to_probe: Vec::new(),
        }
    }

    #[inline]
    pub fn get(&self, rank: Rank) -> Option<&Peer> {
        self.table[rank].as_deref()
    }

    #[inline]
    pub fn at(&mut self, rank: Rank) -> &mut Peer {
        #[cold]
        #[inline(never)]
        fn meet(known: &mut Vec<Rank>, rank: Rank, credit: usize) -> Box<Peer> {
            known.push(rank);
            Box::new(Peer { credit, ..Peer::default() })
        }
        match &mut self.table[rank] {
            Some(peer) => peer,
            unknown => unknown.insert(meet(&mut self.known, rank, self.window)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Rank, &Peer)> {
        self.known.iter().filter_map(|&rank| Some((rank, self.get(rank)?)))
    }

    pub fn linked(&self) -> Vec<Rank> {
        self.iter().filter(|(_, peer)| peer.connection == Connection::Open).map(|(rank, _)| rank).collect()
    }

    /// Asks for a link, unless there is or was one.
    #[inline]
    pub fn connect(&mut self, rank: Rank) {
        if self.at(rank).connection == Connection::Absent {
            self.at(rank).connection = Connection::Requested;
            self.to_dial.push(rank);
        }
    }

    /// Notes that there is something to transmit to `rank`, once it has a link.
    #[inline]
    pub fn make_due(&mut self, rank: Rank) {
        let peer = self.at(rank);
        if peer.connection == Connection::Open && !peer.due {
            peer.due = true;
            self.due.push_back(rank);
        }
    }

    #[inline]
    pub fn next_due(&mut self) -> Option<Rank> {
        let rank = self.due.pop_front()?;
        self.at(rank).due = false;
        Some(rank)
    }

    /// Passes a notice on over every open link.
    pub fn tell_all(&mut self, frame: Frame) {
        self.linked().into_iter().for_each(|rank| self.tell(rank, frame));
    }

    /// Queues a control frame, unless nobody would read it.
    pub fn tell(&mut self, rank: Rank, frame: Frame) {
        let peer = self.at(rank);
        if peer.departure.is_none() && !peer.said_goodbye {
            peer.control.push_back(frame);
            self.make_due(rank);
        }
    }
}
