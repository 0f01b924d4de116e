//! The receiving direction of a channel: it starts each matched transfer on its path, and counts the bytes in.

use std::{collections::VecDeque, mem, ops::Range};

use rustc_hash::FxHashMap;

use super::{
    claims::{self, Portion},
    context::{Context, RmaPiece, State},
    copy::{Chunk, Direct, Work},
    path::{Matched, Path, Stage, select_path},
    sender::Sender,
    transmit::Transmit,
    tuner::{Kind, PathTuner, magnitude},
};
use crate::{
    memory::{Access, ReassemblyBuffer, Region},
    protocol::ops::{Content, Event, OpId, Salvage, Violation},
    transport::{CLAIM_SLOTS, Direction, Rma},
    wire::{Extent, Frame, Location, Offer, Refusal, RemoteAddress, Source, TransferId},
};

/// In turns of the executor: some µs, in which a sender that is there begins to push.
const FIRST_DELAY: u16 = 64;
/// Some tens of µs, in which a sender that is pushing takes a few turns of its own.
const FRAGMENT_DELAY: u16 = 1024;

struct Transfer {
    receive: OpId,
    len: usize,
    buffer: ReassemblyBuffer,
    missing: usize,
    /// The mean length of the runs that the buffer lies in.
    run_len: usize,
    /// Fragments begin and end at multiples of this.
    grain: usize,
    /// The buffer is the receive's own target.
    is_target: bool,
    /// Where the buffer is, for a sender that could write there, and whether the sender has been told.
    destination: Option<Location>,
    is_exposed: bool,
    /// Where the message lies, if the link is to read it.
    remote: Option<RemoteAddress>,
    /// The claim word, if the sender has been invited to copy too.
    slot: Option<u8>,
    is_pushed: bool,
    is_timed: bool,
    ack: Ack,
    /// Pieces of the buffer that the executor is reading into.
    reads: usize,
}

/// The bytes of a zero-copy transfer count only once the sender has said that its memory did not change meanwhile.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ack {
    NotNeeded,
    NotAskedFor,
    AskedFor,
    Received,
}

#[derive(Default)]
pub struct Receiver {
    last_offer: TransferId,
    transfers: FxHashMap<TransferId, Transfer>,
    /// Bytes for which no buffer, or no remote read, has been posted yet.
    unposted: VecDeque<(TransferId, Range<usize>)>,
    /// A bit for each claim word in use.
    slots: u64,
    /// For how many more turns this rank leaves the chunks of pushed transfers to the peer. After that it reads them
    /// itself, and so finishes even if the peer is busy elsewhere.
    read_delay: u16,
    tuner: PathTuner,
    /// The peer was cut off. It may only be stopped, and write to what it was told of when it resumes.
    may_be_written: bool,
}

impl Receiver {
    pub fn check_offer(&mut self, id: TransferId) -> Result<(), Violation> {
        self.last_offer += 1;
        if id == self.last_offer { Ok(()) } else { Err("it numbered a transfer out of turn") }
    }

    /// Starts to move an offered message that `receive` has matched.
    pub fn accept(&mut self, cx: &mut Context, sender: &Sender, receive: OpId, offer: Offer, target: Option<Region>) {
        let Offer { id, len, access, zero_copy, huge_pages, .. } = offer;
        let memory = cx.common.memory.clone().filter(|_| !zero_copy);
        let (location, remote) = match offer.source {
            Source::Private => (None, None),
            Source::OnHost { location } => (Some(location), None),
            Source::Exposed { start } => (None, Some(start)),
        };
        let source = memory.as_ref().zip(location);
        let (limits, reach) = (cx.common.limits, source.and_then(|(memory, at)| memory.reach(at, Direction::In)));
        let is_exchange = sender.count() > 0;
        let path = |matched| select_path(&limits, len, Stage::Matched(matched));
        let matched = Matched { source: reach, is_exchange, allows_zero_copy: zero_copy, ..Matched::default() };

        // Leases can run out, and then it is copied after all.
        if path(Matched { is_lendable: target.is_none() && access != Access::Copy, ..matched }) == Path::Lend
            && let Some((data, lease)) = source.and_then(|(memory, at)| memory.clone().borrow(at, len, id, access))
        {
            cx.common.stats.received.lent += len as u64;
            cx.common.tell(Frame::Done { id, lease: Some(lease) });
            return cx.ops.raise(Event::TransferArrived(receive, Content::Data(data)));
        }

        let is_target = target.is_some();
        let Some(region) = target.or_else(|| cx.local.arena.allocate(len, 1)) else {
            cx.common.tell(Frame::Refuse { id, why: Refusal::TooLarge });
            return cx.ops.raise(Event::TransferTooLarge(receive));
        };
        // A layout is known only to its own rank, so that is the one to copy.
        let destination = (memory.is_some() && region.is_contiguous()).then(|| cx.local.locate(region.address()));
        let (run_len, grain) = (region.run_len(), region.grain());
        let matched = Matched { is_writable: destination.is_some(), is_exposed: remote.is_some(), run_len, ..matched };
        let has_choice = path(Matched { avoids_kernel_copy: true, ..matched }).avoids_kernel_copy();
        // An exchange that goes a different way in each direction has the costs of both, so the lower rank chooses.
        let is_timed = has_choice && limits.pins_pages && !(is_exchange && cx.common.peer < cx.local.rank);
        let has_mapped_destination = destination.is_some_and(|destination| destination.arena_offset.is_some());
        let kind = Kind { is_exchange, has_mapped_destination, huge_pages, zero_copy, magnitude: magnitude(len) };
        let avoids_kernel_copy =
            if is_timed { self.tuner.begin(kind, (cx.local.clock)()) } else { sender.avoided_kernel_copy };
        let path = path(Matched { avoids_kernel_copy, ..matched });

        let is_shared = matches!(path, Path::ReadAndWrite | Path::Push);
        let slot = Some(self.slots.trailing_ones() as u8).filter(|&slot| is_shared && usize::from(slot) < CLAIM_SLOTS);
        let is_pushed = path == Path::Push && slot.is_some();
        let transfer = Transfer {
            receive,
            len,
            buffer: ReassemblyBuffer::new(region, len),
            missing: len,
            run_len,
            grain,
            is_target,
            destination,
            is_exposed: slot.is_some(),
            remote: remote.filter(|_| path == Path::RemoteRead),
            slot,
            is_pushed,
            is_timed,
            ack: if path == Path::ZeroCopy { Ack::NotAskedFor } else { Ack::NotNeeded },
            reads: 0,
        };
        self.transfers.insert(id, transfer);

        let Some((memory, remote)) = source.filter(|_| is_shared || path == Path::Read) else {
            return if len == 0 { self.filled(cx, id, 0) } else { self.request(cx, id, 0..len) };
        };
        let mut portion = Portion::Range(0..len);
        if let Some((slot, destination)) = slot.zip(destination) {
            // The word is set before the frame that names it goes.
            claims::open(&memory.claims(Direction::In)[usize::from(slot)], id, len);
            cx.common.tell(Frame::Share { id, slot, destination, push: is_pushed });
            self.slots |= 1 << slot;
            self.read_delay = self.read_delay.max(if is_pushed { FIRST_DELAY } else { 0 });
            portion = Portion::Claims(slot);
        }
        cx.copies.add(cx.common.peer, Direct { id, direction: Direction::In, remote, portion });
    }

    /// Asks the sender to move `range`, which this rank cannot read itself.
    fn request(&mut self, cx: &mut Context, id: TransferId, range: Range<usize>) {
        let Some(transfer) = self.transfers.get_mut(&id).filter(|_| cx.common.state == State::Open) else { return };
        let (is_writable, is_exposed) = (transfer.destination.is_some(), transfer.remote.is_some());
        let matched = Matched { is_writable, is_exposed, run_len: transfer.run_len, ..Matched::default() };
        match select_path(&cx.common.limits, range.len(), Stage::Matched(matched)) {
            Path::RemoteRead | Path::PostedBuffers => self.unposted.push_back((id, range)),
            path => {
                let destination = transfer.destination.filter(|_| path == Path::Write);
                transfer.is_exposed |= destination.is_some();
                let zero_copy = transfer.ack != Ack::NotNeeded;
                cx.common.tell(Frame::Fetch { id, extent: range.into(), destination, zero_copy });
            }
        }
    }

    pub fn next_post(&mut self, cx: &mut Context) -> Option<Transmit> {
        let (id, range) = self.unposted.pop_front()?;
        let (limits, remote) = (&cx.common.limits, self.transfers.get(&id).and_then(|transfer| transfer.remote));
        let size = if remote.is_some() { limits.rma_size } else { limits.posted_size? };
        let longest = range.start..range.end.min(range.start.saturating_add(size));
        let Some(destination) = self.transfers.get_mut(&id).and_then(|transfer| transfer.buffer.take_run(longest))
        else {
            cx.ops.raise(Event::Violation(cx.common.peer, "it sent bytes that were not yet asked for"));
            return None;
        };
        let end = range.start + destination.len();
        if end < range.end {
            self.unposted.push_back((id, end..range.end));
        }
        let Some(start) = remote else { return Some(Transmit::Post(id, range.start, destination)) };
        let ticket = cx.common.begin_rma(RmaPiece::OfTransfer { id, len: destination.len() });
        Some(Transmit::Rma(Rma::Read { from: start.advanced(range.start), into: destination }, ticket))
    }

    /// The link has read so many bytes of a transfer, and has dropped their place.
    pub fn remote_read_ended(&mut self, cx: &mut Context, id: TransferId, len: usize) {
        cx.common.stats.received.rma_read += len as u64;
        self.filled(cx, id, len);
    }

    /// The place of a fragment, unless that lies outside its transfer, splits an element or has come before. Also
    /// returns the length of the whole.
    pub fn place_of(&mut self, id: TransferId, offset: usize, len: usize) -> Option<(Region, usize)> {
        let transfer = self.transfers.get_mut(&id).filter(|transfer| (offset | len).is_multiple_of(transfer.grain))?;
        Some((transfer.buffer.take(offset..offset.checked_add(len)?)?, transfer.len))
    }

    /// The place of a fragment has been filled, and dropped.
    pub fn fragment_landed(&mut self, cx: &mut Context, id: TransferId, len: usize) {
        if self.transfers.get(&id).is_some_and(|transfer| transfer.is_pushed) {
            #[cfg(test)]
            cov_mark::hit!(sender_push);
            self.read_delay = FRAGMENT_DELAY;
        }
        cx.common.stats.fragments += 1;
        cx.common.stats.received.fragments += len as u64;
        self.filled(cx, id, len);
    }

    pub fn placed(&mut self, cx: &mut Context, id: TransferId, extent: Extent, mapped: bool) -> Result<(), Violation> {
        let transfer = self.transfers.get_mut(&id).filter(|transfer| transfer.is_exposed);
        let piece = transfer.and_then(|transfer| transfer.buffer.take(extent.within(transfer.len)?));
        let len = piece.ok_or("it placed bytes that belong nowhere")?.len();
        let paths = &mut cx.common.stats.received;
        *if mapped { &mut paths.mapped_written } else { &mut paths.cma_written } += len as u64;
        self.filled(cx, id, len);
        Ok(())
    }

    pub fn acknowledged(&mut self, cx: &mut Context, id: TransferId) -> Result<(), Violation> {
        let transfer = self.transfers.get_mut(&id).filter(|transfer| transfer.ack == Ack::AskedFor);
        transfer.ok_or("it acknowledged a transfer that was not done")?.ack = Ack::Received;
        self.filled(cx, id, 0);
        Ok(())
    }

    /// Whether the read of a transfer is to sit this turn out.
    pub fn delay_read(&mut self, id: TransferId) -> bool {
        let waits = self.read_delay > 0 && self.transfers.get(&id).is_some_and(|transfer| transfer.is_pushed);
        self.read_delay -= u16::from(waits);
        waits
    }

    /// If this rank `is_pushing` to the peer, that is likely to be pushing too.
    pub fn expect_push(&mut self, is_pushing: bool) {
        self.read_delay = self.read_delay.max(is_pushing.into());
    }

    pub fn next_read(&mut self, cx: &mut Context, direct: Direct) -> Option<Work> {
        let transfer = self.transfers.get_mut(&direct.id)?;
        let chunk = Chunk::next(direct, cx.common.memory.as_ref()?, transfer.len)?;
        let Some(into) = transfer.buffer.take(chunk.range.clone()) else {
            cx.ops.raise(Event::Violation(cx.common.peer, "it sent bytes that this rank was to read"));
            return None;
        };
        transfer.reads += 1;
        Some(Work::Read(chunk, into))
    }

    pub fn finish_read(&mut self, cx: &mut Context, mut chunk: Chunk, mut into: Region) {
        let (id, moved, missed) = (chunk.direct.id, chunk.moved, chunk.missed());
        let paths = &mut cx.common.stats.received;
        *if chunk.is_mapped() { &mut paths.mapped_read } else { &mut paths.cma_read } += moved as u64;
        let transfer = self.transfers.get_mut(&id).expect("a transfer outlives its reads");
        transfer.reads -= 1;
        if missed.is_empty() {
            cx.copies.add(cx.common.peer, chunk.direct);
        } else {
            // The path is lost. The sender carries on from the very next byte.
            transfer.buffer.give_back(missed.start, into.split_off(moved));
            [missed].into_iter().chain(chunk.take_rest()).for_each(|range| self.request(cx, id, range));
        }
        // The buffer can be put together again only once its pieces are gone.
        drop(into);
        self.filled(cx, id, moved);
    }

    /// Counts bytes that are in place, and ends the transfer once it is whole or cannot become so.
    fn filled(&mut self, cx: &mut Context, id: TransferId, bytes: usize) {
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        transfer.missing -= bytes;
        cx.ops.advance(transfer.receive, bytes);
        let is_closed = cx.common.state == State::Closed;
        if (transfer.missing, transfer.ack) == (0, Ack::NotAskedFor) && !is_closed {
            // A zero-copy transfer says that it is done early, to ask for the ack.
            transfer.ack = Ack::AskedFor;
            return cx.common.tell(Frame::Done { id, lease: None });
        }
        let is_whole = transfer.missing == 0 && matches!(transfer.ack, Ack::NotNeeded | Ack::Received);
        if transfer.reads == 0
            && (is_whole || is_closed)
            && let Some(transfer) = self.transfers.remove(&id)
        {
            self.end(cx, id, transfer, is_whole);
        }
    }

    fn end(&mut self, cx: &mut Context, id: TransferId, transfer: Transfer, is_whole: bool) {
        let Transfer { receive, buffer, is_target, .. } = transfer;
        self.slots &= !transfer.slot.map_or(0, |slot| 1 << slot);
        if self.slots == 0 {
            self.read_delay = 0;
        }
        if transfer.is_timed {
            self.tuner.end(transfer.len, (cx.local.clock)());
        }
        let region = if transfer.missing > 0 && transfer.is_exposed && self.may_be_written {
            mem::forget(buffer);
            None
        } else {
            buffer.finish()
        };
        let target = match region {
            Some(region) if is_whole => {
                if transfer.ack == Ack::NotNeeded {
                    cx.common.tell(Frame::Done { id, lease: None });
                }
                let content = if is_target { Content::Target(region) } else { Content::Data(region.into()) };
                return cx.ops.raise(Event::TransferArrived(receive, content));
            }
            Some(region) if is_target => Salvage::Returned(region),
            None if is_target => Salvage::Leaked,
            region => {
                cx.ops.discard(region.map_or(Content::Nothing, Content::Target));
                Salvage::Untouched
            }
        };
        cx.ops.raise(Event::TransferLost(receive, target));
    }

    /// Ends every transfer, as the link is gone.
    pub fn close(&mut self, cx: &mut Context, has_let_go: bool) {
        self.may_be_written = !has_let_go;
        self.unposted.clear();
        Vec::from_iter(self.transfers.keys().copied()).into_iter().for_each(|id| self.filled(cx, id, 0));
    }

    pub fn has_frames(&self) -> bool {
        !self.unposted.is_empty()
    }

    /// Those whose messages are on their way.
    pub fn receives(&self) -> impl ExactSizeIterator<Item = OpId> {
        self.transfers.values().map(|transfer| transfer.receive)
    }
}
