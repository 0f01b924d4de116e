//! The open links, and the cheapest way to find those that have something to say.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use rustix::event::{
    Timespec,
    epoll::{self, CreateFlags, EventData, EventFlags},
};

use super::spokes::Spokes;
use crate::{
    Rank,
    protocol::{Links, Protocol},
    transport::{Inbox, Link, Polling, SharedQueue, Sleep},
};

/// Reading this many sockets blindly costs no more than asking which are ready and then reading one.
const SOCKETS_READ_BLINDLY: usize = 2;
/// The kernel takes ready links in turn, so the rest come next time.
const EVENTS_PER_TURN: usize = 16;

struct Port {
    link: Box<dyn Link>,
    interest: EventFlags,
    /// It has brought something since the last tick.
    is_heard: bool,
}

pub struct Ports {
    by_rank: Vec<Option<Port>>,
    in_memory: Vec<Rank>,
    on_sockets: Vec<Rank>,
    spokes: Option<Spokes>,
    epoll: OwnedFd,
}

impl Ports {
    pub fn new(size: usize, shared_queue: Option<Arc<dyn SharedQueue>>) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let spokes = shared_queue.map(Spokes::new);
        let by_rank = (0..size).map(|_| None).collect();
        Ok(Self { by_rank, in_memory: Vec::new(), on_sockets: Vec::new(), spokes, epoll })
    }

    /// Ready when any link's descriptor is.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn add(&mut self, rank: Rank, link: Box<dyn Link>) -> io::Result<()> {
        if let Some(descriptor) = link.descriptor() {
            epoll::add(&self.epoll, descriptor, EventData::new_u64(rank as u64), EventFlags::IN)?;
        }
        match link.polling() {
            Polling::Memory => self.in_memory.push(rank),
            Polling::Descriptor => self.on_sockets.push(rank),
            Polling::SharedQueue => {
                self.spokes.as_mut().expect("its backend has given its shared queue").ranks.push(rank)
            }
        }
        self.by_rank[rank] = Some(Port { link, interest: EventFlags::IN, is_heard: false });
        Ok(())
    }

    pub fn close(&mut self, rank: Rank) {
        self.in_memory.retain(|&open| open != rank);
        self.on_sockets.retain(|&open| open != rank);
        if let Some(spokes) = &mut self.spokes {
            spokes.ranks.retain(|&open| open != rank);
        }
        if let Some(descriptor) = self.by_rank[rank].take().as_ref().and_then(|port| port.link.descriptor()) {
            // The descriptor can outlive its link, for the sake of leases.
            epoll::delete(&self.epoll, descriptor).expect("it was added with its link");
        }
    }

    pub fn close_hub(&mut self) {
        if let Some(mut spokes) = self.spokes.take() {
            spokes.watch(&self.epoll, false);
            spokes.shared_queue.close();
        }
    }

    /// How soon the links must be polled again, once they are armed.
    pub fn nap(&self) -> Option<Duration> {
        self.spokes.as_ref()?.nap
    }

    #[inline]
    fn are_all_in_memory(&self) -> bool {
        self.on_sockets.is_empty() && self.spokes.as_ref().is_none_or(|spokes| spokes.ranks.is_empty())
    }

    /// Watches the links that are in memory until one delivers, for about `polls` polls or until `interrupted`.
    /// Does nothing if that would keep a socket waiting.
    #[inline(always)]
    pub fn watch(&mut self, protocol: &mut Protocol, polls: usize, interrupted: impl Fn() -> bool) -> usize {
        let mut polled = if self.are_all_in_memory() { 0 } else { polls };
        while polled < polls && !interrupted() {
            for &rank in &self.in_memory {
                if let Some(moved @ 1..) = self.by_rank[rank].as_mut().map(|port| port.poll(rank, protocol)) {
                    return moved;
                }
            }
            polled += self.in_memory.len().max(1);
        }
        0
    }

    /// Delivers what has arrived. Only a `thorough` poll is sure to notice a death. Returns zero if nothing happened.
    pub fn poll(&mut self, protocol: &mut Protocol, thorough: bool) -> usize {
        let mut moved = 0;
        if protocol.is_congested() {
            return moved;
        }
        let asks = thorough || self.on_sockets.len() > SOCKETS_READ_BLINDLY;
        if asks {
            moved += self.poll_ready(protocol);
        }
        let blind = if asks { &[] } else { &self.on_sockets[..] };
        let mut named = &[][..];
        if let Some(Spokes { shared_queue, ready, .. }) = self.spokes.as_mut().filter(|spokes| !spokes.ranks.is_empty())
        {
            ready.clear();
            moved += usize::from(shared_queue.advance(ready));
            named = ready;
        }
        for &rank in self.in_memory.iter().chain(blind).chain(named) {
            if let Some(port) = &mut self.by_rank[rank] {
                moved += port.poll(rank, protocol);
            }
        }
        moved
    }

    /// As a thorough poll, giving every link that is ready a turn.
    pub fn poll_all(&mut self, protocol: &mut Protocol) {
        for _ in 0..=(self.in_memory.len() + self.on_sockets.len()) / EVENTS_PER_TURN {
            if self.poll(protocol, true) == 0 {
                break;
            }
        }
    }

    fn poll_ready(&mut self, protocol: &mut Protocol) -> usize {
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_TURN];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) else { return 0 };
        let mut moved = 0;
        for rank in ready.iter().map(|event| event.data.u64() as Rank) {
            // An event of the shared queue has no rank.
            if let Some(Some(port)) = self.by_rank.get_mut(rank) {
                port.link.signalled();
                moved += port.poll(rank, protocol);
            }
        }
        moved
    }

    /// The ranks whose links have brought anything since this was last asked.
    pub fn take_heard(&mut self) -> impl Iterator<Item = Rank> {
        let on_hub = self.spokes.iter().flat_map(|spokes| &spokes.ranks);
        let open = self.in_memory.iter().chain(&self.on_sockets).chain(on_hub).copied();
        open.filter(|&rank| self.by_rank[rank].as_mut().is_some_and(|port| std::mem::take(&mut port.is_heard)))
    }

    /// Prepares every link for sleep. Returns false if one has work already.
    pub fn arm(&mut self) -> bool {
        let mut on_hub = &[][..];
        if let Some(spokes) = &mut self.spokes {
            spokes.nap = None;
            if spokes.ranks.is_empty() {
                spokes.watch(&self.epoll, false);
            } else if !spokes.arm(&self.epoll) {
                return false;
            }
            on_hub = &spokes.ranks;
        }
        for &rank in self.in_memory.iter().chain(&self.on_sockets).chain(on_hub) {
            let Some(Port { link, interest, .. }) = &mut self.by_rank[rank] else { continue };
            let wanted = match link.arm() {
                Sleep::Never => return false,
                Sleep::UntilReadable => EventFlags::IN,
                Sleep::UntilReadableOrWritable => EventFlags::IN | EventFlags::OUT,
            };
            if let Some(descriptor) = link.descriptor().filter(|_| wanted != *interest) {
                epoll::modify(&self.epoll, descriptor, EventData::new_u64(rank as u64), wanted)
                    .expect("it was added with its link");
                *interest = wanted;
            }
        }
        true
    }

    pub fn disarm(&mut self) {
        if let Some(spokes) = &mut self.spokes {
            spokes.watch(&self.epoll, false);
        }
        for &rank in self.in_memory.iter().chain(&self.on_sockets) {
            if let Some(port) = &mut self.by_rank[rank] {
                port.link.disarm();
            }
        }
    }
}

impl Links for Ports {
    #[inline]
    fn link(&mut self, rank: Rank) -> Option<&mut dyn Link> {
        Some(&mut *self.by_rank[rank].as_mut()?.link)
    }

    #[inline]
    fn watch_one(&mut self, rank: Rank, inbox: &mut dyn Inbox, polls: usize) -> io::Result<()> {
        let may_watch = self.are_all_in_memory();
        let Some(port) = self.by_rank[rank].as_mut().filter(|_| may_watch) else {
            return Ok(());
        };
        for _ in 0..polls {
            if port.link.poll(inbox)? > 0 {
                port.is_heard = true;
                break;
            }
        }
        Ok(())
    }
}

impl Port {
    #[inline]
    fn poll(&mut self, rank: Rank, protocol: &mut Protocol) -> usize {
        let moved = self.link.poll(&mut protocol.intake(rank)).unwrap_or_else(|error| {
            protocol.link_failed(rank, &error);
            1
        });
        self.is_heard |= moved > 0;
        moved
    }
}

/// Readies a link for closing. It gets its last frame, if there is one and it has room.
pub fn dismiss(protocol: &mut Protocol, rank: Rank, link: &mut dyn Link) {
    if let Some(frame) = protocol.dismissal(rank) {
        link.inject(&frame.header(), &[], None);
        link.flush(&mut protocol.intake(rank));
    }
    if protocol.sends_by_reference(rank) {
        link.retract();
    }
}
