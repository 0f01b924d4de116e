//! The open links, and the cheapest way to find those that have something to say.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::event::{
    Timespec,
    epoll::{self, CreateFlags, EventData, EventFlags},
};

use crate::{
    Rank,
    protocol::{Links, Protocol},
    transport::{Link, Sleep},
};

/// Reading this many sockets blindly costs no more than asking which are ready and then reading one.
const SOCKETS_READ_BLINDLY: usize = 2;
/// The kernel takes ready links in turn, so the rest come next time.
const EVENTS_PER_TURN: usize = 16;

struct Port {
    link: Box<dyn Link>,
    interest: EventFlags,
}

pub struct Ports {
    by_rank: Vec<Option<Port>>,
    in_memory: Vec<Rank>,
    on_sockets: Vec<Rank>,
    epoll: OwnedFd,
}

impl Ports {
    pub fn new(size: usize) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        Ok(Self { by_rank: (0..size).map(|_| None).collect(), in_memory: Vec::new(), on_sockets: Vec::new(), epoll })
    }

    /// Ready when any link's descriptor is.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn add(&mut self, rank: Rank, link: Box<dyn Link>) -> io::Result<()> {
        if let Some(descriptor) = link.descriptor() {
            epoll::add(&self.epoll, descriptor, EventData::new_u64(rank as u64), EventFlags::IN)?;
        }
        if link.polls_memory() { &mut self.in_memory } else { &mut self.on_sockets }.push(rank);
        self.by_rank[rank] = Some(Port { link, interest: EventFlags::IN });
        Ok(())
    }

    pub fn close(&mut self, rank: Rank) {
        self.in_memory.retain(|&open| open != rank);
        self.on_sockets.retain(|&open| open != rank);
        if let Some(descriptor) = self.by_rank[rank].take().as_ref().and_then(|port| port.link.descriptor()) {
            // The descriptor can outlive its link, for the sake of leases.
            epoll::delete(&self.epoll, descriptor).expect("it was added with its link");
        }
    }

    /// Watches the links that are in memory until one delivers, for about `polls` polls or until `interrupted`.
    /// Does nothing if that would keep a socket waiting.
    #[inline(always)]
    pub fn watch(&mut self, protocol: &mut Protocol, polls: usize, interrupted: impl Fn() -> bool) -> usize {
        let mut polled = if self.on_sockets.is_empty() { 0 } else { polls };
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
        let mut blind = &self.on_sockets[..];
        if thorough || blind.len() > SOCKETS_READ_BLINDLY {
            moved += self.poll_ready(protocol);
            blind = &[];
        }
        for &rank in self.in_memory.iter().chain(blind) {
            if let Some(port) = &mut self.by_rank[rank] {
                moved += port.poll(rank, protocol);
            }
        }
        moved
    }

    fn poll_ready(&mut self, protocol: &mut Protocol) -> usize {
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_TURN];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) else { return 0 };
        let mut moved = 0;
        for rank in ready.iter().map(|event| event.data.u64() as Rank) {
            if let Some(port) = &mut self.by_rank[rank] {
                port.link.signalled();
                moved += port.poll(rank, protocol);
            }
        }
        moved
    }

    /// Prepares every link for sleep. Returns false if one has work already.
    pub fn arm(&mut self) -> bool {
        for &rank in self.in_memory.iter().chain(&self.on_sockets) {
            let Some(Port { link, interest }) = &mut self.by_rank[rank] else { continue };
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
}

impl Port {
    #[inline]
    fn poll(&mut self, rank: Rank, protocol: &mut Protocol) -> usize {
        self.link.poll(&mut protocol.intake(rank)).unwrap_or_else(|error| {
            protocol.link_failed(rank, &error);
            1
        })
    }
}
