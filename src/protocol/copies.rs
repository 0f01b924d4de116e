//! Bulk copies and compression, handed to the executor a chunk at a time so that they run outside its lock.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use super::{
    Content, OpId, Protocol,
    claims::{LARGEST_CHUNK, Portion},
    compression::{Pack, Unpack},
    peer::{Connection, Peer},
    scheduler::Stream,
};
use crate::{
    Rank,
    memory::{Region, Span},
    transport::{Direction, PeerMemory, Reach},
    wire::{Codec, Frame, Location, TransferId},
};

/// This rank's share of a transfer that goes straight from one rank's memory to another's.
pub struct Direct {
    rank: Rank,
    id: TransferId,
    direction: Direction,
    /// The peer's end of the transfer.
    remote: Location,
    portion: Portion,
}

impl Direct {
    pub fn new(rank: Rank, id: TransferId, direction: Direction, remote: Location, portion: Portion) -> Self {
        Self { rank, id, direction, remote, portion }
    }
}

/// A message that is already here, on its way into a receive's target.
pub struct Local {
    pub receive: OpId,
    pub data: Span,
    pub target: Region,
    /// The receive has no target of its own, and takes this one as data.
    pub is_data: bool,
    pub copied: usize,
}

enum Task {
    Direct(Direct),
    Local(Local),
    Pack(Pack),
    Unpack(Unpack),
}

/// Tasks take turns. One whose chunk is out is in neither queue.
#[derive(Default)]
pub struct Copies {
    own: VecDeque<Task>,
    /// Work that the receiver would do anyway, so it comes last.
    help: VecDeque<Task>,
    /// Local copies that have yet to end.
    pub locals: usize,
}

impl Copies {
    pub fn add(&mut self, direct: Direct) {
        let helps = direct.direction == Direction::Out && matches!(direct.portion, Portion::Claims { .. });
        if helps { &mut self.help } else { &mut self.own }.push_back(Task::Direct(direct));
    }

    pub fn add_local(&mut self, local: Local) {
        self.locals += 1;
        self.own.push_back(Task::Local(local));
    }

    pub fn add_pack(&mut self, pack: Pack) {
        self.own.push_back(Task::Pack(pack));
    }

    pub fn add_unpack(&mut self, unpack: Unpack) {
        self.own.push_back(Task::Unpack(unpack));
    }
}

/// One bounded copy: [`run`](Self::run) it, then pass it to [`Protocol::finish_copy`].
pub struct Copy {
    work: Work,
    moved: usize,
}

enum Work {
    Read { chunk: Chunk, into: Region },
    Write { chunk: Chunk, from: Span },
    Local(Local),
    Pack(Pack, Codec),
    Unpack(Unpack, Codec),
}

struct Chunk {
    direct: Direct,
    memory: Arc<dyn PeerMemory>,
    /// The length of the whole transfer.
    len: usize,
    range: Range<usize>,
}

impl Chunk {
    fn remote(&self) -> Location {
        self.direct.remote.advanced(self.range.start)
    }

    fn is_mapped(&self) -> bool {
        self.memory.reach(self.direct.remote, self.direct.direction) == Some(Reach::Mapped)
    }

    fn take_rest(&mut self) -> Option<Range<usize>> {
        self.direct.portion.take(&*self.memory, self.direct.direction, self.direct.id, self.len, true)
    }
}

impl Copy {
    pub fn run(&mut self) {
        self.moved = match &mut self.work {
            Work::Read { chunk, into } => chunk.memory.read(chunk.remote(), into),
            Work::Write { chunk, from } => chunk.memory.write(&from.view(), chunk.remote()),
            Work::Local(Local { data, target, copied, .. }) => {
                let range = *copied..data.len().min(*copied + LARGEST_CHUNK);
                target.copy_piece(range.start, &data.view().slice(range.clone()), data.len());
                range.len()
            }
            Work::Pack(pack, codec) => return pack.run(codec),
            Work::Unpack(unpack, codec) => return unpack.run(codec),
        };
    }
}

impl Protocol {
    #[inline]
    pub fn has_copies(&self) -> bool {
        !self.copies.own.is_empty() || !self.copies.help.is_empty()
    }

    pub fn next_copy(&mut self) -> Option<Copy> {
        loop {
            let own = match self.copies.own.pop_front() {
                Some(Task::Direct(direct)) if self.use_grace(&direct) => {
                    self.copies.add(direct);
                    None
                }
                own => own,
            };
            let work = match own.or_else(|| self.copies.help.pop_front())? {
                Task::Local(local) => Some(Work::Local(local)),
                Task::Direct(direct) => self.next_chunk(direct),
                Task::Pack(pack) => Some(Work::Pack(pack, self.codecs.take())),
                Task::Unpack(unpack) => Some(Work::Unpack(unpack, self.codecs.take())),
            };
            if let Some(work) = work {
                return Some(Copy { work, moved: 0 });
            }
        }
    }

    /// Whether a read is to sit this turn out.
    fn use_grace(&mut self, direct: &Direct) -> bool {
        let Peer { grace, incoming, .. } = self.peers.at(direct.rank);
        let waits = *grace > 0
            && direct.direction == Direction::In
            && incoming.get(&direct.id).is_some_and(|incoming| incoming.division.is_relayed);
        *grace -= u16::from(waits);
        waits
    }

    fn next_chunk(&mut self, mut direct: Direct) -> Option<Work> {
        let Direct { rank, id, direction, .. } = direct;
        let peer = self.peers.at(rank);
        let memory = peer.memory.clone().filter(|_| peer.connection == Connection::Open)?;
        if direction == Direction::Out {
            let outgoing = peer.outgoing.get_mut(&id).filter(|outgoing| outgoing.outcome.is_none())?;
            let len = outgoing.data.len();
            let range = direct.portion.take(&*memory, direction, id, len, false)?;
            outgoing.in_use += 1;
            peer.grace = peer.grace.max(outgoing.relay_slot.is_some().into());
            return Some(Work::Write {
                from: outgoing.data.slice(range.clone()),
                chunk: Chunk { direct, memory, len, range },
            });
        }
        let incoming = peer.incoming.get_mut(&id)?;
        let len = incoming.len;
        let range = direct.portion.take(&*memory, direction, id, len, false)?;
        let Some(into) = incoming.landing.take(range.clone()) else {
            self.reject(rank, "it sent bytes that this rank was to read");
            return None;
        };
        incoming.pieces_out += 1;
        Some(Work::Read { into, chunk: Chunk { direct, memory, len, range } })
    }

    pub fn finish_copy(&mut self, Copy { work, moved }: Copy) {
        match work {
            Work::Read { chunk, into } => self.finish_read(chunk, into, moved),
            Work::Write { chunk, from } => {
                drop(from);
                self.finish_write(chunk, moved);
            }
            Work::Pack(pack, codec) => {
                self.codecs.give_back(codec);
                self.finish_pack(pack);
            }
            Work::Unpack(unpack, codec) => {
                self.codecs.give_back(codec);
                self.finish_unpack(unpack);
            }
            Work::Local(mut local) => {
                self.copies.locals -= 1;
                local.copied += moved;
                self.operations.advance(local.receive, moved);
                if local.copied < local.data.len() {
                    return self.copies.add_local(local);
                }
                self.operations.discard(Content::Data(local.data));
                let Local { receive, target, is_data, .. } = local;
                self.received(receive, if is_data { Content::Data(target.into()) } else { Content::Target(target) });
            }
        }
    }

    fn finish_read(&mut self, mut chunk: Chunk, mut into: Region, moved: usize) {
        let Direct { rank, id, .. } = chunk.direct;
        let peer = self.peers.at(rank);
        let paths = &mut peer.stats.received;
        *if chunk.is_mapped() { &mut paths.mapped_read } else { &mut paths.cma_read } += moved as u64;
        let incoming = peer.incoming.get_mut(&id).expect("a transfer outlives its read");
        incoming.pieces_out -= 1;
        if moved == into.len() {
            self.copies.add(chunk.direct);
        } else {
            // The path is lost. The sender carries on from the very next byte.
            let missed = chunk.range.start + moved..chunk.range.end;
            incoming.landing.give_back(missed.start, into.split_off(moved));
            for range in [Some(missed), chunk.take_rest()].into_iter().flatten() {
                self.request(rank, id, range);
            }
        }
        drop(into);
        self.filled(rank, id, moved);
    }

    fn finish_write(&mut self, mut chunk: Chunk, moved: usize) {
        let Direct { rank, id, .. } = chunk.direct;
        let missed = chunk.range.start + moved..chunk.range.end;
        if moved > 0 {
            let extent = (chunk.range.start..missed.start).into();
            self.peers.tell(rank, Frame::Placed { id, extent, mapped: chunk.is_mapped() });
        }
        if missed.is_empty() {
            self.copies.add(chunk.direct);
        } else {
            // The path is lost. Unclaimed chunks are left to the receiver, and the rest goes as fragments.
            let rest = matches!(chunk.direct.portion, Portion::Range(_)).then(|| chunk.take_rest()).flatten();
            for range in [Some(missed), rest].into_iter().flatten() {
                self.stream(rank, Stream { id, range, buffer: None });
            }
        }
        self.release_outgoing(rank, id, moved);
    }
}
