//! What this rank exchanges with each peer: limits, credit, queues and transfers.
//!
//! [`select_path`] chooses how a message travels, and each channel's [`Sender`] and [`Receiver`] carry that out.

mod claims;
mod compression;
mod context;
mod copy;
mod credit;
mod grant;
mod path;
mod receiver;
mod remote;
mod sender;
mod stats;
mod transmit;
mod tuner;

use std::{collections::VecDeque, mem, ops::Range, sync::Arc};

use self::{
    compression::{Compressor, LONGEST_COMPRESSED},
    context::{Common, Context, RmaPiece, State},
    copy::{Copies, Pending, Work},
    credit::{Credit, POOL},
    grant::Grant,
    path::{Limits, Path, Stage, Unsent, select_path},
    receiver::Receiver,
    remote::Remote,
    sender::Sender,
};
pub use self::{
    context::Local,
    copy::Copy,
    credit::{LONGEST_WINDOW, cost, link_credit},
    path::Terms,
    remote::{Delivered, LocalBytes},
    stats::{LinkStats, Paths},
    transmit::{Queue, Transmit},
};
use super::{
    ops::{Content, Event, OpId, Ops, Violation},
    per_rank::PerRank,
};
use crate::{
    Error, Rank, Result,
    memory::{Region, ReusedBuffers, Span, WindowSegment},
    sys::host::HUGE_PAGE,
    transport::{Capabilities, Direction, PeerMemory, Ticket},
    wire::{CallId, Codec, Envelope, Frame, GroupId, Offer, RemoteAddress, ScopeId, TransferId, report::LinkState},
};

/// What the protocol knows of a link that has just opened.
pub struct LinkFacts {
    pub backend: &'static str,
    pub device: Option<String>,
    pub capabilities: Capabilities,
    pub terms: Terms,
    pub memory: Option<Arc<dyn PeerMemory>>,
}

#[derive(Default)]
struct Channel {
    common: Common,
    sender: Sender,
    receiver: Receiver,
    remote: Remote,
    /// The last turn of the queue of buffers was for an access.
    had_access: bool,
    is_due: bool,
    heard_goodbye: bool,
}

impl Channel {
    fn has_frames(&self) -> bool {
        !self.common.control.is_empty()
            || self.sender.has_frames()
            || self.receiver.has_frames()
            || self.remote.has_frames()
    }

    fn is_idle(&self) -> bool {
        self.sender.is_idle() && self.receiver.receives().len() == 0 && self.remote.accesses().len() == 0
    }
}

/// Only a panic in the executor leaves a transfer unfinished here. Its peer must not read or write freed memory.
impl Drop for Channel {
    fn drop(&mut self) {
        let Common { state, memory, .. } = &self.common;
        let is_in_reach = || *state == State::Closing || memory.as_ref().is_some_and(|memory| !memory.has_let_go());
        if !self.is_idle() && is_in_reach() || self.sender.kernel_holds_pages() {
            mem::forget((mem::take(&mut self.sender), mem::take(&mut self.receiver)));
        }
    }
}

pub struct Channels {
    table: PerRank<Channel>,
    pub local: Local,
    /// The credit that each peer starts with.
    initial_credit: usize,
    /// What is left for links that need more.
    pool: usize,
    /// Some link is, or was, a network.
    pub has_network: bool,
    copies: Copies,
    reused: ReusedBuffers,
    /// The ranks whose links are to be given frames, or flushed.
    due: VecDeque<Rank>,
    /// As many as threads have ever worked at once.
    codecs: Vec<Codec>,
}

impl Channels {
    pub fn new(local: Local, size: usize) -> Self {
        let (copies, reused, due, codecs) = Default::default();
        let (table, initial_credit) = (PerRank::new(size), link_credit(size));
        Self { table, local, initial_credit, pool: POOL, has_network: false, copies, reused, due, codecs }
    }

    #[inline]
    fn at(&mut self, peer: Rank) -> &mut Channel {
        Self::entry(&mut self.table, peer, self.initial_credit)
    }

    fn entry(table: &mut PerRank<Channel>, peer: Rank, initial_credit: usize) -> &mut Channel {
        table.get_or_insert_with(peer, move || {
            let mut channel = Channel::default();
            let Common { credit, grant, .. } = &mut channel.common;
            (*credit, *grant, channel.common.peer) = (Credit::new(initial_credit), Grant::new(initial_credit), peer);
            channel
        })
    }

    /// Changes a channel, and makes it due if that has left it something to send.
    fn with<T>(
        &mut self,
        ops: &mut Ops,
        peer: Rank,
        change: impl FnOnce(&mut Sender, &mut Receiver, &mut Context) -> T,
    ) -> T {
        self.with_all(ops, peer, |sender, receiver, _, cx| change(sender, receiver, cx))
    }

    fn with_remote<T>(&mut self, ops: &mut Ops, peer: Rank, change: impl FnOnce(&mut Remote, &mut Context) -> T) -> T {
        self.with_all(ops, peer, |_, _, remote, cx| change(remote, cx))
    }

    fn with_all<T>(
        &mut self,
        ops: &mut Ops,
        peer: Rank,
        change: impl FnOnce(&mut Sender, &mut Receiver, &mut Remote, &mut Context) -> T,
    ) -> T {
        let Channel { common, sender, receiver, remote, .. } = Self::entry(&mut self.table, peer, self.initial_credit);
        let (local, copies, reused) = (&self.local, &mut self.copies, &mut self.reused);
        let result = change(sender, receiver, remote, &mut Context { ops, local, copies, reused, common });
        self.at(peer).has_frames().then(|| self.make_due(peer));
        result
    }

    pub fn open(&mut self, peer: Rank, LinkFacts { backend, device, capabilities, terms, memory }: LinkFacts) {
        let limits = Limits::new(capabilities, terms, self.local.eager_limit, self.local.has_own_core);
        self.has_network |= limits.is_network;
        let Channel { common, sender, .. } = self.at(peer);
        (common.state, common.limits, common.memory) = (State::Open, limits, memory);
        common.stats = LinkStats { peer, backend, device, max_msg_size: limits.max_msg_size, ..LinkStats::default() };
        sender.compressor = Compressor::new(limits.compression);
        self.make_due(peer);
    }

    /// The peer has departed. Transfers end only at [`Self::close`], since its link may hold their memory until then.
    pub fn stop(&mut self, ops: &mut Ops, peer: Rank) {
        let common = &mut self.at(peer).common;
        common.state = State::Closing;
        common.memory.iter().for_each(|memory| memory.close_gate());
        ops.discard(Content::Value(Box::new(common.memory.take())));
    }

    pub fn close(&mut self, ops: &mut Ops, peer: Rank, error: &Error, has_let_go: bool) {
        self.with_all(ops, peer, |sender, receiver, remote, cx| {
            cx.common.state = State::Closed;
            cx.common.grant.close();
            sender.close(cx, error, has_let_go);
            receiver.close(cx, has_let_go);
            remote.close(cx, error);
        });
    }

    /// Drops a channel that is closed and idle. One to the same peer then starts afresh.
    pub fn forget(&mut self, ops: &mut Ops, peer: Rank) {
        self.due.retain(|&due| due != peer);
        self.pool += self.table.get(peer).map_or(0, |channel| channel.common.grant.borrowed());
        ops.discard(Content::Value(Box::new(self.table.remove(peer).and_then(|mut it| it.common.memory.take()))));
    }

    pub fn ranks(&self) -> Vec<Rank> {
        self.table.ranks_where(|_| true)
    }

    pub fn is_idle(&self, peer: Rank) -> bool {
        self.table.get(peer).is_none_or(Channel::is_idle)
    }

    pub fn is_open(&self, peer: Rank) -> bool {
        self.table.get(peer).is_some_and(|channel| channel.common.state == State::Open)
    }

    pub fn open_ranks(&self) -> Vec<Rank> {
        self.table.ranks_where(|channel| channel.common.state == State::Open)
    }

    pub fn count_reconnection(&mut self, peer: Rank) {
        self.at(peer).common.stats.reconnections += 1;
    }

    // Sending.

    /// Queues a control frame. At most one heartbeat waits for a link that is full.
    pub fn tell(&mut self, peer: Rank, frame: Frame) {
        let is_heartbeat = |frame: &Frame| matches!(frame, Frame::Heartbeat { .. });
        let common = &mut self.at(peer).common;
        if !is_heartbeat(&frame) || !common.control.iter().any(|(queued, _)| is_heartbeat(queued)) {
            common.tell(frame);
            self.make_due(peer);
        }
    }

    /// No more messages follow those that are queued, but for the steps of collectives that have begun.
    pub fn announce_leaving(&mut self, peer: Rank) {
        self.at(peer).sender.announces_leaving = true;
        self.make_due(peer);
    }

    /// Nothing follows this frame.
    pub fn say_goodbye(&mut self, peer: Rank) {
        self.tell(peer, Frame::Goodbye);
        let Channel { common, sender, .. } = self.at(peer);
        (common.said_goodbye, sender.announces_leaving) = (true, false);
    }

    pub fn enqueue(&mut self, ops: &mut Ops, op: OpId, peer: Rank, envelope: Envelope, data: Span) {
        self.with(ops, peer, |sender, _, cx| {
            sender.enqueue(op, envelope, data);
            if cx.common.state == State::Unlinked {
                cx.ops.raise(Event::Connect(peer));
            }
        });
    }

    /// Says whether a message to this rank itself counts as eager, and if so, takes its credit.
    pub fn send_to_self(&mut self, envelope: &Envelope, len: usize) -> bool {
        let is_short = self.local.eager_limit.is_some_and(|limit| len <= limit);
        let credit = &mut self.at(self.local.rank).common.credit;
        (is_short && credit.covers(envelope, len)).then(|| credit.spend(len)).is_some()
    }

    /// A ticket for a message that the caller is to inject itself, if that can go at once. The caller has the link to
    /// itself until it calls [`Self::injected`], so nothing else takes that ticket or the credit meanwhile.
    #[inline(always)]
    pub fn may_inject(&mut self, peer: Rank, envelope: &Envelope, len: usize, is_on_heap: bool) -> Option<Ticket> {
        let clock = self.local.clock;
        let Channel { common, sender, .. } = self.at(peer);
        let stage =
            Stage::Unsent(Unsent { has_credit: common.credit.covers(envelope, len), is_on_heap, ..Unsent::default() });
        let is_next = common.state == State::Open && common.control.is_empty() && sender.is_clear_for(len, clock);
        (is_next && select_path(&common.limits, len, stage) == Path::Eager).then(|| sender.next_ticket())
    }

    /// The link has taken that message. If it has not finished with it, the send `op` completes when it has.
    #[inline(always)]
    pub fn injected(&mut self, peer: Rank, len: usize, op: Option<OpId>) {
        let Channel { common, sender, .. } = self.at(peer);
        op.map(|op| sender.message_in_flight(op, Content::Nothing));
        common.credit.spend(len);
        common.stats.sent += len as u64;
    }

    /// Whether only a lack of credit keeps a message of `len` bytes from going at once.
    pub fn lacks_credit(&mut self, peer: Rank, envelope: &Envelope, len: usize) -> bool {
        let Common { limits, credit, .. } = &self.at(peer).common;
        limits.is_eager(len) && !credit.covers(envelope, len)
    }

    /// How many bytes of messages like this one keep the link to `peer` busy, if that is a network. None do if they are
    /// eager, since the link then has its own queue.
    pub fn send_window(&mut self, peer: Rank, envelope: &Envelope, len: usize) -> Option<usize> {
        let Common { limits, credit, .. } = &self.at(peer).common;
        limits
            .is_network
            .then(|| if limits.is_eager(len) && credit.covers(envelope, len) { 0 } else { credit.window() })
    }

    /// Fails the queued sends that are `chosen`, by their destination and envelope.
    pub fn fail_queued(&mut self, ops: &mut Ops, error: &Error, chosen: impl Fn(Rank, &Envelope) -> bool) {
        for peer in self.table.ranks_where(|channel| channel.sender.count() > 0) {
            self.with(ops, peer, |sender, _, cx| sender.fail_queued(cx, error, |envelope| chosen(peer, envelope)));
        }
    }

    /// Fails the send with that serial if it is still queued, and says whether it was.
    pub fn withdraw(&mut self, ops: &mut Ops, peer: Rank, serial: u64, error: Error) -> bool {
        self.with(ops, peer, |sender, _, cx| sender.withdraw(cx, serial, error))
    }

    /// Has a send fail with `error`, unless its link has taken it whole, or a receive has matched it.
    pub fn cancel(&mut self, ops: &mut Ops, send: OpId, error: Error) {
        let ((peer, offer), serial) = (ops.destination(send), ops.serial(send));
        self.with(ops, peer, |sender, _, cx| {
            if !sender.withdraw(cx, serial, error) {
                sender.withdraw_offer(cx, offer);
            }
        });
    }

    /// How many messages of `call` wait for the link to `peer`.
    pub fn queued_steps(&mut self, peer: Rank, call: CallId) -> u64 {
        self.at(peer).sender.queued().filter(|envelope| envelope.call() == Some(call)).count() as u64
    }

    /// A message of `call` has been injected. A `Halt` that was queued meanwhile follows it, and so is to count it.
    #[inline]
    pub fn count_in_halt(&mut self, peer: Rank, call: CallId) {
        for (frame, _) in &mut self.at(peer).common.control {
            if let Frame::Halt { call: halted, sent, .. } = frame {
                *sent += u64::from(*halted == call);
            }
        }
    }

    // Windows.

    /// Lends `peer` a key to this rank's `part` of a window, if its link can use one.
    pub fn lend_key(&mut self, ops: &mut Ops, peer: Rank, window: GroupId, part: &WindowSegment) {
        self.with_remote(ops, peer, |remote, cx| remote.lend_key(cx, window, part));
    }

    /// Returns every key to that window, each once its last access has ended.
    pub fn return_keys(&mut self, ops: &mut Ops, window: GroupId) {
        for peer in self.table.ranks_where(|channel| channel.remote.has_key(window)) {
            self.with_remote(ops, peer, |remote, cx| remote.close_window(cx, window));
        }
    }

    /// Where those bytes of the part of `owner` lie, if this rank can reach them by remote memory access.
    pub fn locate(&self, owner: Rank, window: GroupId, bytes: Range<usize>) -> Option<RemoteAddress> {
        self.table.get(owner)?.remote.locate(window, bytes)
    }

    /// Begins a get or a put of bytes that have been [located](Self::locate).
    pub fn access(
        &mut self,
        ops: &mut Ops,
        owner: Rank,
        window: GroupId,
        at: RemoteAddress,
        local: LocalBytes,
    ) -> OpId {
        self.with_remote(ops, owner, |remote, cx| remote.begin(cx, window, at, local))
    }

    /// See [`Remote::cancel`].
    pub fn cancel_access(&mut self, ops: &mut Ops, access: OpId, error: Error) -> Option<Content> {
        let (owner, number) = ops.destination(access);
        self.with_remote(ops, owner, |remote, cx| remote.cancel(cx, number as usize, error))
    }

    // Frames out.

    pub fn due(&self) -> usize {
        self.due.len()
    }

    /// The caller [polls](Self::poll_transmit) its queues, and makes it due again unless they run dry.
    pub fn next_due(&mut self) -> Option<Rank> {
        self.due.pop_front().inspect(|&peer| self.at(peer).is_due = false)
    }

    pub fn make_due(&mut self, peer: Rank) {
        let channel = self.at(peer);
        if channel.common.state == State::Open && !mem::replace(&mut channel.is_due, true) {
            self.due.push_back(peer);
        }
    }

    pub fn poll_transmit(&mut self, ops: &mut Ops, peer: Rank, queue: Queue) -> Option<Transmit> {
        let Channel { common, sender, receiver, remote, had_access, .. } =
            Self::entry(&mut self.table, peer, self.initial_credit);
        let cx = &mut Context { ops, local: &self.local, copies: &mut self.copies, reused: &mut self.reused, common };
        match queue {
            _ if cx.common.state != State::Open => None,
            Queue::Buffers => {
                // By turns, so that a short access does not wait for the whole of a long message, nor the reverse.
                *had_access = !*had_access;
                let first = if *had_access { remote.next_piece(cx) } else { None };
                first.or_else(|| receiver.next_post(cx)).or_else(|| remote.next_piece(cx))
            }
            Queue::Ordered => remote.next_change().or_else(|| sender.next_ordered(cx)),
            Queue::Fragments => sender.next_fragment(cx),
        }
    }

    pub fn frame_sent(&mut self, ops: &mut Ops, peer: Rank, ticket: Ticket) {
        self.with_all(ops, peer, |sender, receiver, remote, cx| match cx.common.end_rma(ticket) {
            None => sender.frame_sent(cx, ticket),
            Some(RmaPiece::OfTransfer { id, len }) => receiver.remote_read_ended(cx, id, len),
            Some(RmaPiece::OfAccess { number, len }) => remote.piece_ended(cx, number, len),
        });
        self.check_parting(ops, peer);
    }

    pub fn frame_dropped(&mut self, ops: &mut Ops, peer: Rank, ticket: Ticket, error: Error) {
        self.with(ops, peer, |sender, _, cx| sender.frame_dropped(cx, ticket, error));
    }

    // Frames in.

    /// Counts an eager message against its sender's credit.
    pub fn charge(&mut self, peer: Rank, len: usize) -> Result<(), Violation> {
        let common = &mut self.at(peer).common;
        common.grant.charge(len)?;
        common.stats.received.eager += len as u64;
        if common.limits.is_network {
            self.measure(peer, len);
        }
        Ok(())
    }

    /// A payload has come over a network.
    fn measure(&mut self, peer: Rank, len: usize) {
        if self.at(peer).common.grant.count(len) {
            self.announce_window(peer);
        }
    }

    fn announce_window(&mut self, peer: Rank) {
        Self::entry(&mut self.table, peer, self.initial_credit).common.announce_window(&mut self.pool);
        self.make_due(peer);
    }

    pub fn window_acknowledged(&mut self, peer: Rank) -> Result<(), Violation> {
        let grant = &mut Self::entry(&mut self.table, peer, self.initial_credit).common.grant;
        grant.acknowledged(&mut self.pool)?.then(|| self.announce_window(peer));
        Ok(())
    }

    /// Takes credit back from links that have fallen idle.
    pub fn tick(&mut self) {
        for peer in self.table.ranks_where(|channel| channel.common.grant.borrowed() > 0) {
            let grant = &mut Self::entry(&mut self.table, peer, self.initial_credit).common.grant;
            grant.tick(&mut self.pool).then(|| self.announce_window(peer));
        }
    }

    /// An eager message has been received, or turned away.
    #[inline(always)]
    pub fn refund(&mut self, peer: Rank, len: usize) {
        if peer == self.local.rank {
            self.at(peer).common.credit.restore(cost(len)).expect("it was spent");
        } else if let Some(bytes) = self.at(peer).common.grant.refund(len) {
            self.tell(peer, Frame::Credit { bytes });
        }
    }

    /// Handles a frame that concerns this channel alone, and has no payload.
    pub fn handle_frame(&mut self, ops: &mut Ops, peer: Rank, frame: Frame) -> Result<(), Violation> {
        self.with_all(ops, peer, |sender, receiver, remote, cx| match frame {
            Frame::WindowKey { window, start, len } => remote.key_arrived(cx, window, start, len),
            Frame::KeyReturn { window } => remote.key_returned(window),
            Frame::Credit { bytes } => cx.common.credit.restore(bytes),
            Frame::Window { bytes } => cx.common.credit.resize(bytes).map(|()| cx.common.tell(Frame::WindowAck)),
            Frame::Offer { offer, .. } => receiver.check_offer(offer.id),
            Frame::Placed { id, extent, mapped } => receiver.placed(cx, id, extent, mapped),
            Frame::ZeroCopyAck { id } => receiver.acknowledged(cx, id),
            _ => sender.handle(cx, frame),
        })
    }

    /// The length of a transfer to `peer`, which has named it.
    pub fn offered_len(&mut self, peer: Rank, id: TransferId) -> Result<usize, Violation> {
        self.at(peer).sender.len_of(id)
    }

    /// The peer will never take that transfer, whose send ends with `outcome`.
    pub fn refused(&mut self, ops: &mut Ops, peer: Rank, id: TransferId, outcome: Result<()>) {
        self.with(ops, peer, |sender, _, cx| sender.refused(cx, id, outcome));
    }

    pub fn handle_goodbye(&mut self, ops: &mut Ops, peer: Rank) {
        self.at(peer).heard_goodbye = true;
        self.check_parting(ops, peer);
    }

    /// The peer's transfers and accesses have all ended then.
    pub fn has_heard_goodbye(&self, peer: Rank) -> bool {
        self.table.get(peer).is_some_and(|channel| channel.heard_goodbye)
    }

    /// A goodbye is answered only once the link has let go of the fragments that the peer has received. It may
    /// otherwise keep them for good, and an operation that has succeeded could not hand its buffer back.
    fn check_parting(&mut self, ops: &mut Ops, peer: Rank) {
        let channel = self.at(peer);
        if channel.heard_goodbye && !channel.sender.has_fragments_in_flight() {
            ops.raise(Event::Parted(peer));
        }
    }

    pub fn accept(&mut self, ops: &mut Ops, peer: Rank, receive: OpId, offer: Offer, target: Option<Region>) {
        self.with(ops, peer, |sender, receiver, cx| receiver.accept(cx, sender, receive, offer, target));
    }

    /// The place of a fragment, and the length of its whole transfer. [`Self::fragment_landed`] is to follow.
    pub fn place_of(&mut self, peer: Rank, id: TransferId, offset: usize, len: usize) -> Option<(Region, usize)> {
        self.at(peer).receiver.place_of(id, offset, len)
    }

    pub fn fragment_landed(&mut self, ops: &mut Ops, peer: Rank, id: TransferId, len: usize) {
        self.with(ops, peer, |_, receiver, cx| receiver.fragment_landed(cx, id, len));
        if self.at(peer).common.limits.is_network {
            self.measure(peer, len);
        }
    }

    /// Checks that `compressed` bytes may stand for `len`, and returns what decompresses them.
    pub fn admit_compressed(&mut self, peer: Rank, len: usize, compressed: usize) -> Result<Codec, Violation> {
        let Common { limits, stats, .. } = &mut self.at(peer).common;
        if !limits.takes_compressed {
            return Err("it sent compressed bytes that were not agreed on");
        }
        if len > LONGEST_COMPRESSED || len <= compressed {
            return Err("it declared a length that compressed bytes may not have");
        }
        stats.decompressed += len as u64;
        stats.compressed += compressed as u64;
        Ok(self.codecs.pop().unwrap_or_default())
    }

    pub fn give_back(&mut self, codec: Codec) {
        self.codecs.push(codec);
    }

    // Long work.

    pub fn has_copies(&self) -> bool {
        !self.copies.own.is_empty() || !self.copies.help.is_empty()
    }

    pub fn next_copy(&mut self, ops: &mut Ops) -> Option<Copy> {
        loop {
            let own = match self.copies.own.pop_front() {
                Some((peer, Pending::Direct(direct)))
                    if direct.direction == Direction::In && self.at(peer).receiver.delay_read(direct.id) =>
                {
                    self.copies.add(peer, direct);
                    None
                }
                own => own,
            };
            let (peer, pending) = own.or_else(|| self.copies.help.pop_front())?;
            let work = match pending {
                Pending::Compress(piece, place) => {
                    Some(Work::Compress(piece, place, self.codecs.pop().unwrap_or_default()))
                }
                Pending::Collapse(collapse, id) => Some(Work::Collapse(collapse, id)),
                Pending::Direct(direct) => self.with(ops, peer, |sender, receiver, cx| match direct.direction {
                    Direction::In => receiver.next_read(cx, direct),
                    Direction::Out => {
                        let is_push = sender.is_pushing(direct.id);
                        let work = sender.next_write(cx, direct);
                        receiver.expect_push(is_push && work.is_some());
                        work
                    }
                }),
            };
            if let Some(work) = work {
                return Some(Copy { peer, work });
            }
        }
    }

    pub fn finish_copy(&mut self, ops: &mut Ops, Copy { peer, work }: Copy) {
        // After a departure a chunk may hold the peer's memory last, and letting go of that is a system call.
        if let Work::Read(chunk, _) | Work::Write(chunk, _) = &work
            && !self.is_open(peer)
        {
            ops.discard(Content::Value(Box::new(chunk.memory.clone())));
        }
        match work {
            Work::Read(chunk, into) => self.with(ops, peer, |_, receiver, cx| receiver.finish_read(cx, chunk, into)),
            Work::Write(chunk, from) => {
                drop(from);
                self.with(ops, peer, |sender, _, cx| sender.finish_write(cx, chunk));
            }
            Work::Collapse(collapse, id) => {
                // So that a task which drives lets its runtime do something else now.
                ops.count_moved(HUGE_PAGE);
                self.with(ops, peer, |sender, _, cx| sender.go_on_collapsing(cx, collapse, id));
            }
            Work::Compress(piece, place, codec) => {
                self.codecs.push(codec);
                self.with(ops, peer, |sender, _, cx| sender.finish_compressing(cx, piece, place));
            }
        }
    }

    // Views.

    pub fn memory(&self, peer: Rank) -> Option<&Arc<dyn PeerMemory>> {
        self.table.get(peer)?.common.memory.as_ref()
    }

    /// For how many bytes from `peer` receives may be posted ahead, and how many the link has been seen to need. Both are
    /// zero unless that is a network.
    pub fn receive_window(&self, peer: Rank) -> (usize, usize) {
        let network = self.table.get(peer).map(|channel| &channel.common).filter(|common| common.limits.is_network);
        network.map_or((0, 0), |common| (common.grant.window(), common.grant.need()))
    }

    /// Whether no send or transfer is under way.
    pub fn are_idle(&self) -> bool {
        self.table.iter().all(|(_, channel)| channel.is_idle())
    }

    /// Whether anything waits on the link to `peer`, and the payload bytes that it has brought.
    pub fn activity(&self, peer: Rank) -> (bool, u64) {
        let channel = self.table.get(peer);
        channel.map_or((false, 0), |channel| {
            (!channel.is_idle() || channel.has_frames(), channel.common.stats.received.total())
        })
    }

    pub fn kernel_holds_pages(&self, peer: Rank) -> bool {
        self.table.get(peer).is_some_and(|channel| channel.sender.kernel_holds_pages())
    }

    /// The sends that wait for their link or their receive.
    pub fn sends(&self) -> impl Iterator<Item = (Rank, OpId, &Envelope)> {
        self.table
            .iter()
            .flat_map(|(peer, channel)| channel.sender.sends().map(move |(op, envelope)| (peer, op, envelope)))
    }

    /// The receives whose messages are on their way.
    pub fn arrivals(&self) -> impl Iterator<Item = OpId> {
        self.table.iter().flat_map(|(_, channel)| channel.receiver.receives())
    }

    /// The gets and puts that are under way by remote memory access, each with its owner and its window's scope.
    pub fn accesses(&self) -> impl Iterator<Item = (Rank, OpId, ScopeId)> {
        self.table
            .iter()
            .flat_map(|(peer, channel)| channel.remote.accesses().map(move |(op, scope)| (peer, op, scope)))
    }

    pub fn stats(&self) -> Vec<LinkStats> {
        let linked = self.table.iter().filter(|(_, channel)| !channel.common.stats.backend.is_empty());
        let of = |channel: &Channel| LinkStats { queued_sends: channel.sender.count(), ..channel.common.stats.clone() };
        let mut links = Vec::from_iter(linked.map(|(_, channel)| of(channel)));
        links.sort_by_key(|stats| stats.peer);
        links
    }

    /// The open links, for a report, and the credit that each began with.
    pub fn states(&self) -> (Vec<LinkState>, usize) {
        let open = self.table.iter().filter(|(_, channel)| channel.common.state == State::Open);
        let mut links = Vec::from_iter(open.map(|(peer, Channel { common, .. })| LinkState {
            peer,
            backend: common.stats.backend.into(),
            max_msg_size: common.limits.max_msg_size,
            eager_size: common.limits.eager_size,
            fragment_size: common.limits.posted_size.unwrap_or(common.limits.fragment_size),
            credit: common.credit.available(),
        }));
        links.sort_unstable_by_key(|link| link.peer);
        (links, self.initial_credit)
    }
}

#[cfg(all(test, feature = "zstd"))]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::{
        memory::Arena,
        wire::{Compression, CompressionPolicy},
    };

    #[test]
    fn a_message_whose_credit_is_cut_while_it_is_compressed_leaves_the_next_its_own_bytes() {
        let (arena, clock, eager_limit) = (Arc::new(Arena::new(0)), Instant::now, Some(usize::MAX));
        let local = Local { rank: 0, arena, clock, eager_limit, has_own_core: true, allows_huge_pages: false };
        let (mut channels, ops) = (Channels::new(local, 2), &mut Ops::default());
        let (compression, peer_policy) = (Compression::Level(1), CompressionPolicy::Always);
        let (capabilities, terms) =
            (Capabilities::new(1 << 20, 1 << 17, 1 << 17), Terms { max_msg_size: 1 << 20, compression, peer_policy });
        channels.open(1, LinkFacts { backend: "test", device: None, capabilities, terms, memory: None });
        let send = |channels: &mut Channels, ops: &mut Ops, byte| {
            let op = ops.begin_send(1, 20_000, None);
            channels.enqueue(ops, op, 1, Envelope::default(), Span::copy_of(&[byte; 20_000]));
        };
        // The first byte of each message that goes eagerly.
        let mut sent = Vec::new();
        let mut transmit = |channels: &mut Channels, ops: &mut Ops| {
            while let Some(Transmit::Ordered(frame, payload, _)) = channels.poll_transmit(ops, 1, Queue::Ordered) {
                if let Frame::CompressedEager { len, .. } = frame {
                    let mut plain = vec![0; len];
                    Codec::default().decompress(&payload, &mut plain).unwrap();
                    sent.push(plain[0]);
                }
            }
        };
        send(&mut channels, ops, 1);
        transmit(&mut channels, ops);
        for bytes in [0, 1 << 20] {
            channels.handle_frame(ops, 1, Frame::Window { bytes }).unwrap();
            transmit(&mut channels, ops);
        }
        send(&mut channels, ops, 2);
        while let Some(mut copy) = channels.next_copy(ops) {
            copy.run();
            channels.finish_copy(ops, copy);
            transmit(&mut channels, ops);
        }
        assert_eq!(sent, [1, 2]);
    }
}
