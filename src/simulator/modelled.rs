//! Links that take time: each host has one cable to a switch, and each rank a path to its host's memory.
//!
//! Such a *port* carries one segment of a frame at a time each way, and the links that share it take turns. Nothing is
//! lost, and the ranks themselves take no time.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    os::fd::BorrowedFd,
    sync::{Arc, Mutex},
    time::Duration,
};

use rustc_hash::FxHashMap;

use crate::{
    Rank,
    memory::Span,
    sync::lock,
    transport::{Bottleneck, Capabilities, Inbox, Link, Polling, Rest, SharedQueue, Sleep, Submitted, Ticket},
};

/// As with TCP, a link is done with a frame once only this much is unsent.
const MOST_UNSENT: usize = 256 << 10;

/// Short enough that a control frame waits little for its turn, and long enough that events stay few.
const SEGMENT: usize = 16 << 10;

#[derive(Clone, Copy)]
pub struct Medium {
    pub bytes_per_second: f64,
    /// From one port to another.
    pub delay: Duration,
    /// What a frame takes beyond its bytes.
    pub per_frame: Duration,
}

impl Medium {
    const MEMORY: Self =
        Self { bytes_per_second: 10e9, delay: Duration::from_nanos(500), per_frame: Duration::from_nanos(500) };

    pub fn time_for(self, bytes: usize) -> Duration {
        Duration::from_secs_f64(bytes as f64 / self.bytes_per_second)
    }
}

struct Frame {
    header: Vec<u8>,
    payload: Span,
    /// To be completed when it has arrived.
    ticket: Option<Ticket>,
}

/// One direction of a link, by its sender and its receiver.
type Way = (Rank, Rank);

#[derive(Default)]
struct Queues {
    unsent: VecDeque<Frame>,
    /// Of the first of those.
    begun: usize,
    /// The bytes ever taken and ever sent, and the tickets that wait for a number of the second.
    taken: usize,
    sent: usize,
    waiting: VecDeque<(usize, Ticket)>,
    completed: Vec<Ticket>,
    arrived: Vec<Frame>,
}

#[derive(Default)]
struct Port {
    /// The links that have frames for it.
    turns: VecDeque<Way>,
    is_sending: bool,
    receives_until: Duration,
}

enum Event {
    PortIsFree(Way),
    Arrival(Way, Frame),
}

pub struct Fabric {
    pub now: Duration,
    network: Medium,
    hosts: Vec<usize>,
    /// The cables, and then each rank's path to memory.
    ports: Vec<Port>,
    ways: FxHashMap<Way, Queues>,
    events: BTreeMap<(Duration, u64), Event>,
    serial: u64,
    /// For each rank, the peers whose links have news.
    news: Vec<Vec<Rank>>,
    /// The ranks that have got some.
    pub signalled: Vec<Rank>,
}

impl Fabric {
    pub fn new(network: Medium, hosts: Vec<usize>) -> Arc<Mutex<Self>> {
        let (ports, news) = ((0..2 * hosts.len()).map(|_| Port::default()).collect(), vec![Vec::new(); hosts.len()]);
        let (now, ways, events, serial, signalled) = Default::default();
        Arc::new(Mutex::new(Self { now, network, hosts, ports, ways, events, serial, news, signalled }))
    }

    /// Says whether the two had no link.
    pub fn lay(&mut self, one: Rank, other: Rank) -> bool {
        let is_new = !self.ways.contains_key(&(one, other));
        if is_new {
            self.ways.extend([(one, other), (other, one)].map(|way| (way, Queues::default())));
        }
        is_new
    }

    /// Moves on to the next event, if there is one.
    pub fn advance(&mut self) -> bool {
        let Some(((now, _), event)) = self.events.pop_first() else { return false };
        self.now = now;
        match event {
            Event::PortIsFree(way) => self.send_next(self.ends(way).1),
            Event::Arrival(way, frame) => {
                if let Some(ticket) = frame.ticket {
                    self.queues(way).completed.push(ticket);
                    self.signal(way);
                }
                // A copy, since the sender's memory is free again.
                let payload =
                    if frame.ticket.is_some() { Span::copy_of(&frame.payload.packed()) } else { frame.payload };
                self.queues(way).arrived.push(Frame { payload, ..frame });
                self.signal((way.1, way.0));
            }
        }
        true
    }

    fn queues(&mut self, way: Way) -> &mut Queues {
        self.ways.get_mut(&way).expect("it was laid")
    }

    /// The medium of a link, and the ports that it leaves and enters by.
    fn ends(&self, (from, to): Way) -> (Medium, usize, usize) {
        match (self.hosts[from], self.hosts[to]) {
            (one, other) if one == other => (Medium::MEMORY, self.hosts.len() + from, self.hosts.len() + to),
            (one, other) => (self.network, one, other),
        }
    }

    fn signal(&mut self, (rank, peer): Way) {
        self.news[rank].push(peer);
        self.signalled.push(rank);
    }

    fn schedule(&mut self, at: Duration, event: Event) {
        self.serial += 1;
        self.events.insert((at, self.serial), event);
    }

    fn take(&mut self, way: Way, frame: Frame) {
        let (out, queues) = (self.ends(way).1, self.queues(way));
        queues.taken += frame.payload.len();
        queues.unsent.push_back(frame);
        if queues.unsent.len() == 1 {
            self.ports[out].turns.push_back(way);
        }
        if !self.ports[out].is_sending {
            self.send_next(out);
        }
    }

    fn send_next(&mut self, out: usize) {
        let next = self.ports[out].turns.pop_front();
        self.ports[out].is_sending = next.is_some();
        let Some(way) = next else { return };
        let ((medium, _, into), queues) = (self.ends(way), self.queues(way));
        let len = SEGMENT.min(queues.unsent[0].payload.len() - queues.begun);
        (queues.sent, queues.begun) = (queues.sent + len, queues.begun + len);
        let frame = queues.unsent.pop_front_if(|frame| frame.payload.len() == queues.begun);
        queues.begun *= usize::from(frame.is_none());
        while let Some((_, ticket)) = queues.waiting.pop_front_if(|(due, _)| *due <= queues.sent) {
            queues.completed.push(ticket);
        }
        if !queues.unsent.is_empty() {
            self.ports[out].turns.push_back(way);
        }
        // The link has room again.
        self.signal(way);
        let overhead = frame.as_ref().map(|frame| medium.per_frame + medium.time_for(frame.header.len()));
        let time = medium.time_for(len) + overhead.unwrap_or_default();
        let arrival = self.ports[into].receives_until.max(self.now + medium.delay) + time;
        self.ports[into].receives_until = arrival;
        self.schedule(self.now + time, Event::PortIsFree(way));
        frame.into_iter().for_each(|frame| self.schedule(arrival, Event::Arrival(way, frame)));
    }
}

/// Names the links of one rank that have news.
pub struct News(pub Arc<Mutex<Fabric>>, pub Rank);

impl SharedQueue for News {
    fn advance(&self, ready: &mut Vec<Rank>) -> bool {
        ready.append(&mut lock(&self.0).news[self.1]);
        false
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn arm(&self) -> Rest {
        Rest::UntilReadable
    }

    fn close(&self) {}
}

pub struct End(pub Arc<Mutex<Fabric>>, pub Way);

impl Link for End {
    /// Those of TCP.
    fn capabilities(&self) -> Capabilities {
        let hosts = &lock(&self.0).hosts;
        let bottleneck = if hosts[self.1.0] == hosts[self.1.1] { Bottleneck::Memory } else { Bottleneck::Unknown };
        Capabilities { bottleneck, ..Capabilities::new(u32::MAX as usize, 128 << 10, 512 << 10) }
    }

    fn inject(&mut self, header: &[u8], payload: &[u8], ticket: Option<Ticket>) -> Submitted {
        let fabric = &mut *lock(&self.0);
        fabric.take(self.1, Frame { header: header.into(), payload: Span::copy_of(payload), ticket: None });
        let queues = fabric.queues(self.1);
        if queues.taken - queues.sent <= MOST_UNSENT {
            return Submitted::Done;
        }
        queues.waiting.extend(ticket.map(|ticket| (queues.taken - MOST_UNSENT, ticket)));
        Submitted::Later
    }

    fn submit(&mut self, header: &[u8], payload: Span, ticket: Ticket) -> Submitted {
        let fabric = &mut *lock(&self.0);
        let queues = fabric.queues(self.1);
        if queues.taken - queues.sent > MOST_UNSENT {
            return Submitted::Busy;
        }
        fabric.take(self.1, Frame { header: header.into(), payload, ticket: Some(ticket) });
        Submitted::Later
    }

    fn flush(&mut self, _: &mut dyn Inbox) -> usize {
        0
    }

    fn is_flushed(&self) -> bool {
        true
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> io::Result<usize> {
        let mut fabric = lock(&self.0);
        let completed = std::mem::take(&mut fabric.queues(self.1).completed);
        let arrived = std::mem::take(&mut fabric.queues((self.1.1, self.1.0)).arrived);
        drop(fabric);
        completed.iter().for_each(|&ticket| inbox.completed(ticket));
        for Frame { header, payload, .. } in &arrived {
            inbox.frame(header, payload);
        }
        Ok(completed.len() + arrived.len())
    }

    fn polling(&self) -> Polling {
        Polling::SharedQueue
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self) -> Sleep {
        Sleep::UntilReadable
    }
}
