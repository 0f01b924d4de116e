//! Shares one endpoint among a rank's links: its queues, its buffers and its completions.

use std::{io, mem, os::fd::OwnedFd};

use rustc_hash::FxHashMap;

use super::{
    Limits,
    address_book::AddressBook,
    endpoint::{Address, Completion, Endpoint, Key, Packet, Work},
    provider::{Facts, Info},
    route::{Event, Route, STAMP, Token, read_stamp},
};
use crate::{
    Rank,
    memory::{Region, Span, View},
    transport::{BufferTag, Inbox, Ticket, corrupt, random, split_frame},
};

/// What a completion is for. The link may be gone by then.
enum Note {
    AnyPacket,
    Packet(Token),
    Fragment(Token, Ticket),
    Buffer { token: Token, header: Vec<u8> },
}

pub struct Router {
    /// First, so that it closes before any packet is freed.
    endpoint: Endpoint<Note>,
    limits: Limits,
    routes: FxHashMap<Token, Route>,
    addresses: AddressBook<Address>,
    /// A message from a peer that has died may stay half received. `shm` then goes on reading that peer's memory, which
    /// removing its address would unmap, and the manual leaves it undefined. `tcp` drops it with its connection.
    may_remove_addresses: bool,
    /// The routes whose links the executor is to poll.
    listed: Vec<Token>,
    /// Buffers for sending, and those for receiving that are neither posted nor in a route.
    spare: Vec<Packet>,
    unposted: Vec<Packet>,
    injected: Vec<u8>,
    completions: Vec<Completion<Note>>,
    /// Unfinished operations, those of closed links included.
    sends: usize,
    posted_buffers: usize,
    last_tag: u64,
    /// Since the executor last took note: whether anything has moved, and whether the provider has said `FI_EAGAIN`.
    pub was_active: bool,
    pub was_refused: bool,
}

impl Router {
    pub fn open(info: Info, facts: &Facts, limits: Limits) -> io::Result<(Self, Option<OwnedFd>)> {
        let (mut endpoint, descriptor) = Endpoint::open(info, facts, limits.depth())?;
        let unposted =
            (0..limits.posted).map(|_| endpoint.new_packet(limits.packet_size)).collect::<io::Result<_>>()?;
        let mut router = Self {
            endpoint,
            limits,
            routes: FxHashMap::default(),
            addresses: AddressBook::new(),
            may_remove_addresses: facts.name == "tcp",
            listed: Vec::new(),
            spare: Vec::new(),
            unposted,
            injected: vec![0; limits.inject_size],
            completions: Vec::new(),
            sends: 0,
            posted_buffers: 0,
            // A stranger must not guess where a fragment is awaited.
            last_tag: u64::from_le_bytes(random()?),
            was_active: false,
            was_refused: false,
        };
        router.post_receives()?;
        Ok((router, descriptor))
    }

    /// Begins to take packets from `peer`. Returns what it must know to send them.
    pub fn add_route(&mut self, peer: Rank) -> io::Result<(Token, Vec<u8>)> {
        let (token, name) = (Token::from_le_bytes(random()?), self.endpoint.name()?);
        self.routes.insert(token, Route::new(peer));
        Ok((token, name))
    }

    pub fn connect_route(&mut self, token: Token, name: &[u8], their_token: Token) -> io::Result<()> {
        let address = match self.addresses.reuse(name) {
            Some(address) => address,
            None => {
                if self.may_remove_addresses {
                    self.addresses.prune(|address| self.endpoint.remove(address));
                }
                self.endpoint.insert(name).inspect(|&address| self.addresses.add(name, address))?
            }
        };
        let route = self.route(token);
        (route.far_end, route.far_name) = (Some((address, their_token)), Some(name.into()));
        Ok(())
    }

    pub fn route(&mut self, token: Token) -> &mut Route {
        self.routes.get_mut(&token).expect("a route lasts as long as its link")
    }

    /// Asks for the route's posted buffers back. Those that have begun to fill may never come.
    pub fn cancel_buffers(&mut self, token: Token) {
        self.route(token).posted_buffers.clone().into_iter().for_each(|key| self.endpoint.cancel(key));
    }

    pub fn remove_route(&mut self, token: Token) {
        let had_buffers = !self.route(token).posted_buffers.is_empty();
        self.cancel_buffers(token);
        if had_buffers {
            self.drain();
        }
        let route = self.route(token);
        let unused = route.far_name.take().filter(|_| route.posted_buffers.is_empty());
        unused.into_iter().for_each(|name| self.addresses.release(name));
        for event in self.routes.remove(&token).into_iter().flat_map(|route| route.events) {
            if let Event::Packet { packet, .. } = event {
                self.unposted.push(packet);
            }
        }
    }

    /// Has the executor poll a link until it is [delivered](Self::deliver).
    pub fn list(&mut self, token: Token) {
        if !mem::replace(&mut self.route(token).is_listed, true) {
            self.listed.push(token);
        }
    }

    pub fn name_listed(&mut self, ranks: &mut Vec<Rank>) {
        self.listed.retain(|token| {
            let Some(route) = self.routes.get_mut(token) else { return false };
            route.is_listed = route.has_news();
            ranks.extend(route.is_listed.then_some(route.peer));
            route.is_listed
        });
    }

    /// Whether a link that the executor has is worth polling.
    pub fn has_news(&self) -> bool {
        self.listed.iter().filter_map(|token| self.routes.get(token)).any(|route| route.is_open && route.has_news())
    }

    fn fail(&mut self, token: Token, error: io::Error) {
        self.route(token).failure.get_or_insert(error);
        self.list(token);
    }

    /// Takes note of why the provider did not take an operation.
    fn refused(&mut self, token: Token, error: Option<io::Error>) {
        match error {
            Some(error) => self.fail(token, error),
            None => self.was_refused = true,
        }
    }

    /// Fails a link that would wait for ever, because a full queue holds nothing of any link that is still open.
    fn fail_if_stuck(&mut self, token: Token, holds_room: impl Fn(&Route) -> bool) {
        if !self.routes.values().any(holds_room) {
            let cause = "this rank's libfabric queue is full of operations with departed ranks, which never end";
            self.fail(token, io::Error::other(cause));
        }
    }

    fn post(&mut self, token: Token, work: Work, note: Note) -> Result<Key, Work> {
        let posted = self.endpoint.post(work, note);
        self.was_active |= posted.is_ok();
        posted.map_err(|(work, error)| {
            self.refused(token, error);
            work
        })
    }

    /// Says whether the frame was taken.
    pub fn send_frame(&mut self, token: Token, header: &[u8], payload: &View) -> bool {
        let len = STAMP + 1 + header.len() + payload.len();
        let route = self.routes.get_mut(&token).expect("a route lasts as long as its link");
        let (Some((to, their_token)), None) = (route.far_end, &route.failure) else { return false };
        let outcome = if let Some(bytes) = self.injected.get_mut(..len) {
            route.write_packet(their_token, header, payload, bytes);
            self.endpoint.inject(bytes, to)
        } else if route.packets_out >= self.limits.packets_per_link {
            return false;
        } else if self.sends >= self.limits.sends {
            self.fail_if_stuck(token, Route::is_sending);
            return false;
        } else {
            let packet = self.spare.pop().map_or_else(|| self.endpoint.new_packet(self.limits.packet_size), Ok);
            packet.and_then(|mut packet| {
                route.write_packet(their_token, header, payload, &mut packet.bytes[..len]);
                let Err((work, error)) = self.endpoint.post(Work::Send { packet, len, to }, Note::Packet(token)) else {
                    (route.packets_out, self.sends) = (route.packets_out + 1, self.sends + 1);
                    return Ok(true);
                };
                self.spare.extend(work.into_packet());
                error.map_or(Ok(false), Err)
            })
        };
        let Ok(true) = outcome else {
            self.refused(token, outcome.err());
            return false;
        };
        route.packets_sent = route.packets_sent.wrapping_add(1);
        self.was_active = true;
        true
    }

    /// Says whether the fragment was taken.
    pub fn send_fragment(&mut self, token: Token, tag: BufferTag, payload: Span, ticket: Ticket) -> bool {
        if self.sends >= self.limits.sends {
            self.fail_if_stuck(token, Route::is_sending);
            return false;
        }
        let per_link = self.limits.fragments_per_link;
        let route = self.route(token);
        let (Some((to, _)), None) = (route.far_end, &route.failure) else { return false };
        if route.fragments_out >= per_link {
            return false;
        }
        let work = Work::SendTagged { payload: payload.packed(), tag, to };
        let is_taken = self.post(token, work, Note::Fragment(token, ticket)).is_ok();
        self.route(token).fragments_out += usize::from(is_taken);
        self.sends += usize::from(is_taken);
        is_taken
    }

    pub fn post_buffer(&mut self, token: Token, header: &[u8], destination: Region) -> Result<BufferTag, Region> {
        if self.posted_buffers >= self.limits.posted_buffers {
            self.fail_if_stuck(token, |route| !route.posted_buffers.is_empty());
            return Err(destination);
        }
        let per_link = self.limits.fragments_per_link;
        let route = self.route(token);
        if route.posted_buffers.len() >= per_link || route.failure.is_some() {
            return Err(destination);
        }
        self.last_tag = self.last_tag.wrapping_add(1);
        let tag = self.last_tag & self.limits.tag_mask;
        match self.post(token, Work::ReceiveTagged { destination, tag }, Note::Buffer { token, header: header.into() })
        {
            Ok(key) => {
                self.route(token).posted_buffers.push(key);
                self.posted_buffers += 1;
                Ok(tag)
            }
            Err(Work::ReceiveTagged { destination, .. }) => Err(destination),
            Err(_) => unreachable!("work comes back as it was"),
        }
    }

    fn post_receives(&mut self) -> io::Result<()> {
        while let Some(packet) = self.unposted.pop() {
            if let Err((work, error)) = self.endpoint.post(Work::Receive(packet), Note::AnyPacket) {
                self.unposted.extend(work.into_packet());
                self.was_refused = true;
                return error.map_or(Ok(()), Err);
            }
        }
        Ok(())
    }

    /// Lets the provider work, and sorts what has completed into routes. Says whether there was any.
    pub fn advance(&mut self) -> bool {
        let mut completions = mem::take(&mut self.completions);
        let read = self.post_receives().and_then(|()| self.endpoint.read_completions(&mut completions));
        let has_advanced = !completions.is_empty() || matches!(read, Ok(true));
        completions.drain(..).for_each(|completion| self.sort(completion));
        self.completions = completions;
        if let Err(error) = read {
            for token in Vec::from_iter(self.routes.keys().copied()) {
                self.fail(token, io::Error::other(format!("this rank's libfabric endpoint is broken: {error}")));
            }
        }
        self.was_active |= has_advanced;
        has_advanced
    }

    /// Sorts all that has completed, as far as one pass over the queue goes.
    pub fn drain(&mut self) {
        (0..self.limits.depth()).all(|_| self.advance());
    }

    fn sort(&mut self, Completion { key, work, note, outcome }: Completion<Note>) {
        let token = match (&note, &work, &outcome) {
            (Note::Packet(token) | Note::Fragment(token, _) | Note::Buffer { token, .. }, ..) => Some(*token),
            (Note::AnyPacket, Work::Receive(packet), &Ok(len)) => {
                packet.bytes.get(..len).and_then(read_stamp).map(|(token, _)| token)
            }
            (Note::AnyPacket, ..) => None,
        };
        let mut route = token.and_then(|token| self.routes.get_mut(&token));
        let mut failure = outcome.as_ref().err().map(|error| io::Error::other(error.to_string()));
        match (work, note, route.as_deref_mut()) {
            (Work::Receive(packet), _, Some(route)) => {
                let number = read_stamp(&packet.bytes).map_or(0, |(_, number)| number);
                self.unposted.extend(route.take_in(number, packet, outcome.unwrap_or(0)));
            }
            // From a stranger, or for a link that has closed.
            (Work::Receive(packet), _, None) => self.unposted.push(packet),
            (Work::Send { packet, .. }, _, route) => {
                self.sends -= 1;
                self.spare.push(packet);
                route.into_iter().for_each(|route| route.packets_out -= 1);
            }
            (Work::SendTagged { .. }, note, route) => {
                self.sends -= 1;
                if let (Some(route), Note::Fragment(_, ticket)) = (route, note) {
                    route.fragments_out -= 1;
                    route.events.extend(outcome.is_ok().then_some(Event::Completed(ticket)));
                }
            }
            (Work::ReceiveTagged { destination, .. }, note, route) => {
                self.posted_buffers -= 1;
                if let (Some(route), Note::Buffer { header, .. }) = (route, note) {
                    route.posted_buffers.retain(|&open| open != key);
                    match outcome {
                        Ok(len) if len == destination.len() => {
                            route.events.push_back(Event::Landed { header, destination })
                        }
                        Ok(_) => failure = Some(corrupt("a fragment of its came short")),
                        Err(_) => {}
                    }
                }
            }
        }
        if let (Some(token), Some(route)) = (token, route) {
            route.failure = route.failure.take().or(failure);
            self.list(token);
        }
    }

    /// Passes on all that has come for one link. Returns the bytes that this stands for.
    pub fn deliver(&mut self, token: Token, inbox: &mut dyn Inbox) -> usize {
        let route = self.routes.get_mut(&token).expect("a route lasts as long as its link");
        let mut moved = 0;
        while let Some(event) = route.events.pop_front() {
            let mut unpack = |packet: &[u8]| {
                match split_frame(&packet[STAMP..]) {
                    Some((header, payload)) => drop(inbox.frame(header, payload)),
                    None => drop(route.failure.get_or_insert(corrupt("a packet of its came short"))),
                }
                packet.len()
            };
            moved += match event {
                Event::Packet { packet, len } => {
                    unpack(&packet.bytes[..len]);
                    // It is posted at the next advance, after the answer to this packet may have gone out.
                    self.unposted.push(packet);
                    len
                }
                Event::Copied(packet) => unpack(&packet),
                Event::Landed { header, destination } => {
                    let len = destination.len();
                    inbox.landed(&header, destination);
                    len
                }
                Event::Completed(ticket) => {
                    inbox.completed(ticket);
                    1
                }
            };
        }
        moved
    }

    /// Takes the first packet of a link, which has no frame. Says whether it has come.
    pub fn take_greeting(&mut self, token: Token) -> bool {
        let Some(Event::Packet { packet, .. }) = self.route(token).events.pop_front() else { return false };
        self.unposted.push(packet);
        true
    }

    /// Whether a fragment of an open link is on its way.
    pub fn is_moving_bulk(&self) -> bool {
        self.sends + self.posted_buffers > 0 && self.routes.values().any(Route::has_lent_memory)
    }

    pub fn log_fault(&mut self) {
        self.endpoint.log_fault();
    }

    pub fn try_wait(&mut self) -> io::Result<bool> {
        self.post_receives()?;
        self.endpoint.try_wait()
    }
}
