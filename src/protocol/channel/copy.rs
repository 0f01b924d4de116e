//! A transfer's long work, which the executor runs outside its lock, a chunk at a time.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use super::{claims::Portion, compression::Piece};
use crate::{
    Rank,
    memory::{Collapse, Region, Span},
    transport::{Direction, PeerMemory, Reach},
    wire::{Codec, Location, TransferId},
};

/// This rank's share of a transfer that goes straight from one rank's memory to another's.
pub struct Direct {
    pub id: TransferId,
    pub direction: Direction,
    /// The peer's end of the transfer.
    pub remote: Location,
    pub portion: Portion,
}

/// A transfer, and an offset into it.
pub type Place = (TransferId, usize);

pub enum Pending {
    Direct(Direct),
    /// With its place in a transfer, or `None` for the message at the front of the queue.
    Compress(Piece, Option<Place>),
    /// Of the memory that this transfer has been sent from.
    Collapse(Collapse, TransferId),
}

/// They take turns. One whose chunk is with the executor is in neither queue.
#[derive(Default)]
pub struct Copies {
    pub own: VecDeque<(Rank, Pending)>,
    /// Work that the receiver would do anyway, so it comes last.
    pub help: VecDeque<(Rank, Pending)>,
}

impl Copies {
    pub fn add(&mut self, peer: Rank, direct: Direct) {
        let helps = direct.direction == Direction::Out && matches!(direct.portion, Portion::Claims(_));
        if helps { &mut self.help } else { &mut self.own }.push_back((peer, Pending::Direct(direct)));
    }
}

/// One bounded piece of work: [`run`](Self::run) it, then pass it to `Channels::finish_copy`.
pub struct Copy {
    pub(super) peer: Rank,
    pub(super) work: Work,
}

pub enum Work {
    Read(Chunk, Region),
    Write(Chunk, Span),
    Compress(Piece, Option<Place>, Codec),
    Collapse(Collapse, TransferId),
}

impl Copy {
    pub fn run(&mut self) {
        match &mut self.work {
            Work::Read(chunk, into) => chunk.moved = chunk.memory.read(chunk.remote(), into),
            Work::Write(chunk, from) => chunk.moved = chunk.memory.write(&from.view(), chunk.remote()),
            Work::Compress(piece, _, codec) => piece.compress(codec),
            Work::Collapse(collapse, _) => collapse.step(),
        }
    }
}

pub struct Chunk {
    pub direct: Direct,
    pub memory: Arc<dyn PeerMemory>,
    /// The length of the whole transfer.
    len: usize,
    pub range: Range<usize>,
    pub moved: usize,
}

impl Chunk {
    /// The next chunk of a transfer of `len` bytes, unless this rank's share is done.
    pub fn next(mut direct: Direct, memory: &Arc<dyn PeerMemory>, len: usize) -> Option<Self> {
        let range = direct.portion.take(memory.claims(direct.direction), direct.direction, direct.id, len, 1)?;
        Some(Self { direct, memory: memory.clone(), len, range, moved: 0 })
    }

    fn remote(&self) -> Location {
        self.direct.remote.advanced(self.range.start)
    }

    pub fn is_mapped(&self) -> bool {
        self.memory.reach(self.direct.remote, self.direct.direction) == Some(Reach::Mapped)
    }

    /// What a copy that came up short has left of it.
    pub fn missed(&self) -> Range<usize> {
        self.range.start + self.moved..self.range.end
    }

    /// All that is left of this rank's share.
    pub fn take_rest(&mut self) -> Option<Range<usize>> {
        let Direct { id, direction, ref mut portion, .. } = self.direct;
        portion.take(self.memory.claims(direction), direction, id, self.len, u16::MAX)
    }
}
