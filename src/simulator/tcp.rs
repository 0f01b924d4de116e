//! Real TCP links in a simulated job. Their connections break at any byte, and dials cross, fail halfway or arrive late.

use std::{
    collections::BTreeMap,
    io,
    os::fd::BorrowedFd,
    sync::{Arc, Mutex},
};

use fastrand::Rng;

use super::faults::TIMEOUT;
use crate::{
    Rank,
    memory::Span,
    progress::{Engine, LinkEvents},
    protocol::Unreachable,
    sync::lock,
    transport::{
        Capabilities, Inbox, Link, Polling, Sleep, Submitted, Ticket, Transfer, Watcher,
        simulated::SystemCall,
        tcp::{
            ORDERED, Route, TcpLink,
            simulated::{Arrival, Break, Connections, Damage},
        },
    },
};

/// So that a job ends. Only one of a link's is a silence, since several in a row could outlast the timeout.
const MOST_BREAKS: usize = 12;

struct Pair {
    connections: Arc<Mutex<Connections>>,
    /// The ends of connections that their links have yet to get.
    arrivals: Vec<Arrival>,
    breaks_left: usize,
    may_fall_silent: bool,
}

pub struct TcpLinks {
    random: Rng,
    has_silences: bool,
    /// By lower and higher rank.
    pairs: BTreeMap<[Rank; 2], Pair>,
}

impl TcpLinks {
    pub fn new(random: Rng, has_silences: bool) -> Self {
        Self { random, has_silences, pairs: BTreeMap::new() }
    }

    pub fn lay(&mut self, ranks: [Rank; 2], is_remote: bool, mut calls: [Option<SystemCall>; 2]) -> [Box<dyn Link>; 2] {
        let random = &mut self.random;
        let mut connections = Connections::new(random.fork(), [random.usize(..4), random.usize(..4)]);
        connections.capacity = random.choice([300, 5000, 1 << 20]).unwrap();
        let route = Route {
            is_remote,
            is_lower_rank: true,
            keeps_idle_connection: is_remote,
            has_zero_copy: true,
            quiet_ticks: TIMEOUT as u32 / 4,
            longest_break_ticks: u32::MAX,
        };
        let links = [0, 1].map(|end| connections.link(end, Route { is_lower_rank: end == 0, ..route }));
        let capabilities = Capabilities {
            inline_size: random.choice([0, 50, 4096, links[0].capabilities().inline_size]).unwrap(),
            fragment_size: random.choice([3000, 1 << 14]).unwrap(),
            shortest_zero_copy: random.bool().then_some(5000),
            ..links[0].capabilities()
        };
        let connections = Arc::new(Mutex::new(connections));
        let (arrivals, breaks_left, may_fall_silent) =
            (Vec::new(), random.usize(..=MOST_BREAKS), self.has_silences && random.bool());
        let mut pair = Pair { connections: connections.clone(), arrivals, breaks_left, may_fall_silent };
        pair.dial(random.usize(..2), ORDERED, random);
        self.pairs.insert(ranks, pair);
        let mut ends = 0..2;
        links.map(|link| {
            let (end, connections) = (ends.next().unwrap(), connections.clone());
            Box::new(End { link, capabilities, connections, end, system_call: calls[end].take() }) as _
        })
    }

    pub fn is_ready(&self, rank: Rank, peer: Rank) -> bool {
        lock(&self.pairs[&[rank.min(peer), rank.max(peer)]].connections).is_ready(usize::from(rank > peer))
    }

    pub fn is_connecting(&self) -> bool {
        self.pairs.values().any(Pair::is_connecting)
    }

    pub fn has_silence(&self) -> bool {
        self.pairs.values().any(|pair| lock(&pair.connections).has_silence())
    }

    /// Takes one connection one step further.
    pub fn connect(&mut self, engines: &[Arc<Engine>]) {
        let mut busy = Vec::from_iter(self.pairs.iter_mut().filter(|(_, pair)| pair.is_connecting()));
        let (ranks, pair) = busy.swap_remove(self.random.usize(..busy.len()));
        // Dials that cross again and again would never end, where real ones back off.
        if !pair.arrivals.is_empty() && (pair.breaks_left == 0 || self.random.u8(..3) > 0) {
            let arrival = pair.arrivals.swap_remove(self.random.usize(..pair.arrivals.len()));
            let end = arrival.end;
            lock(&pair.connections).offer(arrival);
            return engines[ranks[end]].flush(ranks[1 - end]);
        }
        let Some((end, stream)) = lock(&pair.connections).next_wanted() else { return };
        if lock(&pair.connections).sessions[1 - end].is_closed() {
            return engines[ranks[end]].lost(ranks[1 - end], Unreachable::Left);
        }
        pair.dial(end, stream, &mut self.random);
        lock(&pair.connections).dialled(end, stream);
    }

    pub fn tick(&self, engines: &[Arc<Engine>]) {
        for (ranks, pair) in &self.pairs {
            lock(&pair.connections).sessions.iter().for_each(|session| session.tick());
            (0..2).for_each(|end| engines[ranks[end]].flush(ranks[1 - end]));
        }
    }
}

impl Pair {
    fn is_connecting(&self) -> bool {
        !self.arrivals.is_empty() || lock(&self.connections).is_wanted()
    }

    fn dial(&mut self, end: usize, stream: usize, random: &mut Rng) {
        let breaks = self.breaks_left > 0;
        self.breaks_left -= usize::from(breaks);
        let is_silent = breaks && random.u8(..4) == 0 && std::mem::take(&mut self.may_fall_silent);
        let most_bytes = random.choice([9, 100, 2000, 50_000]).unwrap();
        let damage = if is_silent { Damage::Silence } else { Damage::Reset };
        let fate = breaks.then(|| Break { end: random.usize(..2), after: random.usize(..most_bytes), damage });
        let arrivals = lock(&self.connections).dial(end, stream, fate);
        // The acceptor's reply may be lost.
        self.arrivals.extend(arrivals.into_iter().take(if breaks && random.u8(..6) == 0 { 1 } else { 2 }));
    }
}

/// Gives a link smaller limits, and stands in for its poller.
struct End {
    link: TcpLink,
    capabilities: Capabilities,
    connections: Arc<Mutex<Connections>>,
    end: usize,
    system_call: Option<SystemCall>,
}

impl End {
    fn enter(&mut self) -> &mut TcpLink {
        self.system_call.iter().for_each(|call| call(false));
        &mut self.link
    }

    fn is_ready(&self) -> bool {
        lock(&self.connections).is_ready(self.end)
    }
}

impl Link for End {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn attach(&mut self, watcher: Box<dyn Watcher>) {
        self.link.attach(watcher);
    }

    fn inject(&mut self, header: &[u8], payload: &[u8], ticket: Option<Ticket>) -> Submitted {
        self.enter().inject(header, payload, ticket)
    }

    fn follow_fragment(&mut self, header: &[u8]) -> Submitted {
        self.enter().follow_fragment(header)
    }

    fn submit(&mut self, header: &[u8], payload: Span, ticket: Ticket) -> Submitted {
        self.enter().submit(header, payload, ticket)
    }

    /// Messages here are short, so every other counts as long enough to be spread.
    fn submit_part(&mut self, header: &[u8], payload: Span, ticket: Ticket, transfer: Transfer) -> Submitted {
        let len = if transfer.len.is_multiple_of(2) { usize::MAX } else { transfer.len };
        self.enter().submit_part(header, payload, ticket, Transfer { len, ..transfer })
    }

    fn flush(&mut self, inbox: &mut dyn Inbox) -> usize {
        self.enter().flush(inbox)
    }

    fn is_in_burst(&self) -> bool {
        self.link.is_in_burst()
    }

    fn is_flushed(&self) -> bool {
        self.link.is_flushed()
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> io::Result<usize> {
        self.is_ready().then(|| self.link.signalled());
        self.enter().poll(inbox)
    }

    fn polling(&self) -> Polling {
        Polling::SharedQueue
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self) -> Sleep {
        self.link.arm()
    }
}
