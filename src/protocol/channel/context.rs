//! What the two directions of a channel work with.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use super::{LinkStats, copy::Copies, credit::Credit, grant::Grant, path::Limits};
use crate::{
    Rank,
    memory::{Arena, ReusedBuffers},
    protocol::ops::Ops,
    transport::{PeerMemory, Ticket},
    wire::{Frame, Location},
};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum State {
    /// Sends wait for a link.
    #[default]
    Unlinked,
    Open,
    /// The peer has departed. Nothing more is sent or read, but its link may still hold memory.
    Closing,
    Closed,
}

/// What both directions of one channel use.
#[derive(Default)]
pub struct Common {
    pub peer: Rank,
    pub state: State,
    pub limits: Limits,
    pub credit: Credit,
    pub grant: Grant,
    /// While the channel is open, if the peer is on this host.
    pub memory: Option<Arc<dyn PeerMemory>>,
    pub stats: LinkStats,
    pub control: VecDeque<(Frame, Option<Ticket>)>,
    pub said_goodbye: bool,
}

impl Common {
    /// Queues a control frame, unless nobody would read it.
    pub fn tell(&mut self, frame: Frame) {
        if matches!(self.state, State::Unlinked | State::Open) && !self.said_goodbye {
            self.control.push_back((frame, None));
        }
    }

    pub fn announce_window(&mut self, pool: &mut usize) {
        self.grant.announce(pool).for_each(|frame| self.tell(frame));
    }
}

/// What all channels of a rank use.
pub struct Local {
    pub rank: Rank,
    pub arena: Arc<Arena>,
    pub clock: fn() -> Instant,
    /// The user's limit on eager messages. `None` sends none.
    pub eager_limit: Option<usize>,
    /// No other rank of its host needs the CPUs that this one runs on.
    pub has_own_core: bool,
    pub allows_huge_pages: bool,
}

impl Local {
    pub fn locate(&self, address: usize) -> Location {
        Location { address, arena_offset: self.arena.offset_of(address) }
    }
}

pub struct Context<'a> {
    pub ops: &'a mut Ops,
    pub local: &'a Local,
    pub copies: &'a mut Copies,
    pub reused: &'a mut ReusedBuffers,
    pub common: &'a mut Common,
}
