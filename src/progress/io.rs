//! Moving frames between the protocol and the links.
//!
//! A thread checks a link out, releases the lock and makes the link's system calls, so two threads can serve two links.
//! The link's callbacks take the lock again, one frame at a time. Only short frames in shared memory move under the
//! lock, since releasing it would cost more than they do.
//!
//! Each public function here is entered and left with the lock held. Releasing or acquiring it twice does no harm.

use std::mem;

use super::{Locked, faults, port::Port};
use crate::{
    Rank,
    memory::Region,
    protocol::{Action, OpId, Protocol, SHORT_COPY, Sent},
    sys::Poller,
    transport::{Flow, Inbox, Link, Submitted, Ticket},
    wire::Envelope,
};

/// Reading this many sockets blindly costs no more than asking which are ready and then reading one.
const SOCKETS_READ_BLINDLY: usize = 2;

/// The inbox of a link that is checked out. It leaves the lock as it found it.
struct Visit<'a, 'b> {
    core: &'a mut Locked<'b>,
    rank: Rank,
}

impl Visit<'_, '_> {
    fn locked<T>(&mut self, work: impl FnOnce(&mut Locked, Rank) -> T) -> T {
        let was_released = self.core.acquire();
        let result = work(self.core, self.rank);
        if was_released {
            self.core.release();
        }
        result
    }
}

impl Inbox for Visit<'_, '_> {
    fn frame(&mut self, header: &[u8], payload: &[u8]) -> Flow {
        self.locked(|core, rank| {
            let (had_receives, mut was_slow) = (core.protocol.matching.mailbox.has_receives(), false);
            if let Some(mut delivery) = core.protocol.intake(rank).frame(header, payload) {
                core.release();
                was_slow = delivery.run(payload);
                core.acquire();
                core.protocol.intake(rank).finish(*delivery);
            }
            // The program is about to post its next receive, which saves the next message a copy into the mailbox.
            let was_last = had_receives && !core.protocol.matching.mailbox.has_receives();
            if was_last || was_slow { Flow::Pause } else { Flow::Continue }
        })
    }

    fn destination(&mut self, header: &[u8], len: usize) -> Option<Region> {
        self.locked(|core, rank| core.protocol.intake(rank).destination(header, len))
    }

    fn landed(&mut self, header: &[u8], payload: Region) {
        self.locked(|core, rank| core.protocol.intake(rank).landed(header, payload));
    }

    fn completed(&mut self, ticket: Ticket) {
        self.locked(|core, rank| core.protocol.frame_sent(rank, ticket));
    }

    fn reconnected(&mut self) {
        self.locked(|core, rank| core.protocol.reconnected(rank));
    }
}

#[inline(always)]
fn check_in(core: &mut Locked, rank: Rank, port: Box<Port>, is_heard: bool) {
    if is_heard && !port.link.is_flushed() {
        core.protocol.channels.make_due(rank);
    }
    let alarm = &core.engine.alarm;
    if core.ports.check_in(alarm, rank, port, is_heard) {
        // A link may say only once that it has room again.
        core.protocol.channels.make_due(rank);
        core.wake_background();
    }
}

/// Delivers what has arrived. Only a `thorough` poll is sure to notice a death. Says whether anything happened.
pub fn poll(core: &mut Locked, thorough: bool) -> bool {
    let mut happened = false;
    if thorough || core.ports.on_sockets.len() > SOCKETS_READ_BLINDLY {
        core.release();
        let ready = core.engine.alarm.ready_links();
        core.acquire();
        ready.for_each(|rank| happened |= poll_link(core, rank, true));
    } else {
        // By index, since the list can change while the lock is released.
        for index in 0..core.ports.on_sockets.len() {
            happened |= core.ports.on_sockets.get(index).copied().is_some_and(|rank| poll_link(core, rank, false));
        }
    }
    if let Some(queue) = core.ports.shared_queue() {
        let mut named = mem::take(&mut core.ports.named);
        core.release();
        happened |= queue.advance(&mut named);
        drop(queue);
        core.acquire();
        // That may have made room on a link that another thread has, or brought it news.
        core.ports.visits += u64::from(happened || !named.is_empty());
        named.drain(..).for_each(|rank| happened |= poll_link(core, rank, false));
        core.ports.named = named;
    }
    poll_memory(core) || happened
}

/// As a thorough poll, giving every link that is ready a turn.
pub fn poll_all(core: &mut Locked) {
    let batches = (core.ports.in_memory.len() + core.ports.on_sockets.len()) / Poller::BATCH;
    (0..=batches).all(|_| poll(core, true));
}

#[inline]
pub fn poll_memory(core: &mut Locked) -> bool {
    let mut happened = false;
    for index in 0..core.ports.in_memory.len() {
        happened |= core.ports.in_memory.get(index).copied().is_some_and(|rank| poll_link(core, rank, false));
    }
    happened
}

/// A link that another thread has is left to a later turn: its descriptor stays ready, or its shared queue names it.
#[inline(always)]
fn poll_link(core: &mut Locked, rank: Rank, is_signalled: bool) -> bool {
    let Some(mut port) = core.ports.check_out(rank) else { return false };
    if is_signalled || !port.is_in_memory {
        core.release();
    }
    if is_signalled {
        port.link.signalled();
    }
    let outcome = port.link.poll(&mut Visit { core, rank });
    core.acquire();
    let happened = !matches!(outcome, Ok(0));
    check_in(core, rank, port, happened);
    if let Err(error) = outcome {
        core.protocol.link_failed(rank, &error);
    }
    happened
}

/// Watches the link from `rank` for an eager message with that header, and shows it to `take` where it lies.
/// Returns its length, unless another frame is next or none comes within `polls`.
#[inline]
pub fn take_next(
    core: &mut Locked,
    rank: Rank,
    header: &[u8],
    polls: usize,
    is_long: bool,
    mut take: impl FnMut(&[u8]),
) -> Option<usize> {
    let mut port = core.protocol.channels.is_open(rank).then(|| core.ports.check_out(rank))??;
    if is_long {
        core.release();
    }
    let mut len = None;
    port.link.take_next(header, polls, &mut |message| {
        len = Some(message.len());
        take(message);
    });
    core.acquire();
    check_in(core, rank, port, len.is_some());
    len.inspect(|&len| core.protocol.intake(rank).taken(len))
}

/// Sends an eager message without keeping its bytes, if it can go at once. The caller has checked that it may be sent.
/// Unless it `may_release` the lock, the link must be in memory. It `is_on_heap` if it would else be sent from there.
#[inline(always)]
pub fn send_now(
    core: &mut Locked,
    to: Rank,
    (envelope, header): (&Envelope, &[u8]),
    (bytes, is_on_heap): (&[u8], bool),
    parent: Option<OpId>,
    may_release: bool,
) -> Option<Sent> {
    let ticket = core.protocol.channels.may_inject(to, envelope, bytes.len(), is_on_heap)?;
    let mut port = core.ports.check_out(to)?;
    if may_release && (!port.is_in_memory || bytes.len() > SHORT_COPY) {
        core.release();
    }
    let submitted = if port.is_clear() { port.link.inject(header, bytes, Some(ticket)) } else { Submitted::Busy };
    let rings_doorbell = submitted == Submitted::Done && port.is_in_memory && !port.link.is_flushed();
    core.acquire();
    // Before any flush, which may report the ticket.
    let sent = core.protocol.injected(to, bytes.len(), submitted, parent);
    if rings_doorbell && may_release {
        flush(core, to, &mut *port.link);
    } else if rings_doorbell || submitted == Submitted::Later {
        core.protocol.channels.make_due(to);
    }
    check_in(core, to, port, false);
    sent
}

#[inline(never)]
fn flush(core: &mut Locked, rank: Rank, link: &mut dyn Link) -> bool {
    core.release();
    let moved = link.flush(&mut Visit { core, rank });
    core.acquire();
    moved > 0
}

/// When a link on a socket is to write the frames that it has gathered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flush {
    Now,
    /// In the next turn, if it is in a burst.
    AfterBurst,
}

/// Gives each link that has frames a bounded share of them. Says whether any took some.
pub fn transmit(core: &mut Locked, when: Flush) -> bool {
    core.retry_blocked();
    let mut happened = false;
    for _ in 0..core.protocol.channels.due() {
        let Some(rank) = core.protocol.channels.next_due() else { break };
        match core.protocol.channels.is_open(rank).then(|| core.ports.check_out(rank)) {
            Some(Some(port)) => happened |= transmit_to(core, rank, port, when),
            Some(None) if core.faults.is_paused() => {}
            // Another thread has it for a moment. While it is due, the executor is not armed.
            Some(None) => core.protocol.channels.make_due(rank),
            None => {}
        }
    }
    happened
}

fn transmit_to(core: &mut Locked, rank: Rank, mut port: Box<Port>, when: Flush) -> bool {
    let (visits, Protocol { ops, channels, .. }) = (core.ports.visits, &mut core.protocol);
    let has_more = port.refill(|queue| channels.poll_transmit(ops, rank, queue));
    // That may have found a violation, and no event may wait while the lock is released.
    core.protocol.route();
    if !port.sends_quickly() {
        core.release();
    }
    let mut happened = port.send();
    let is_put_off = when == Flush::AfterBurst && port.link.is_in_burst();
    #[cfg(test)]
    (is_put_off && !port.link.is_flushed()).then(|| cov_mark::hit!(gathered_burst));
    if !is_put_off && !port.link.is_flushed() {
        happened |= flush(core, rank, &mut *port.link);
    }
    core.acquire();
    port.finished.drain(..).for_each(|ticket| core.protocol.frame_sent(rank, ticket));
    match (has_more || !port.is_drained(), happened || is_put_off || visits != core.ports.visits) {
        (true, true) => core.protocol.channels.make_due(rank),
        (true, false) => core.ports.blocked.push(rank),
        (false, _) => {}
    }
    check_in(core, rank, port, false);
    happened
}

/// Closes the link to a rank that has departed. Returns false if another thread has it, and leaves it for later.
pub fn close(core: &mut Locked, rank: Rank) -> bool {
    faults::let_go(core, rank);
    let alarm = &core.engine.alarm;
    let Some(port) = core.ports.remove(alarm, rank) else {
        core.protocol.membership.actions.push_back(Action::Close(rank));
        return false;
    };
    let (unsent, has_let_go) = (port.unsent(), drop_link(core, rank, *port));
    let Protocol { ops, channels, membership, .. } = &mut core.protocol;
    let error = membership.departure_error(rank).expect("only a departure closes a link");
    unsent.into_iter().for_each(|ticket| channels.frame_dropped(ops, rank, ticket, error.clone()));
    membership.link_closed(ops, rank, has_let_go);
    true
}

/// Drops a link, after its last frame if it has one and room for that. Says whether the peer is past touching this
/// rank's memory.
pub fn drop_link(core: &mut Locked, rank: Rank, mut port: Port) -> bool {
    let (last_frame, kernel_holds_pages) =
        (core.protocol.membership.dismissal(rank), core.protocol.channels.kernel_holds_pages(rank));
    let has_left = core.protocol.channels.has_heard_goodbye(rank);
    core.release();
    if has_left {
        port.link.conceal_all();
    }
    if let Some(frame) = last_frame {
        port.link.inject(&frame.header(), &[], None);
        port.link.flush(&mut Visit { core, rank });
        port.link.dismiss();
    }
    if kernel_holds_pages {
        port.link.retract();
    }
    let memory = port.link.peer_memory();
    drop(port);
    let has_let_go = memory.is_none_or(|memory| memory.has_let_go());
    core.acquire();
    has_let_go
}
