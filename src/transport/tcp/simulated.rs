//! The real TCP link over connections in memory, which break where a seed or a test says.

use std::{
    collections::VecDeque,
    io::{self, IoSlice, Read},
    os::fd::BorrowedFd,
    sync::{Arc, Mutex},
    time::Duration,
};

use fastrand::Rng;
use tokio::sync::Semaphore;

use super::{Attempt, NewConnection, Pipe, Route, Session, TcpLink, reader::Reader, writer::Sink};
use crate::{
    sync::lock,
    transport::{Inbox, Watcher},
};

/// What becomes of a connection at its break. The bytes on their way are lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    Reset,
    /// Only the end that was reading is told.
    HalfReset,
    /// Nothing more gets through in that direction, and nobody is told.
    Silence,
}

/// A connection breaks when `end` has read `after` bytes of it.
#[derive(Clone, Copy, Debug)]
pub struct Break {
    pub end: usize,
    pub after: usize,
    pub damage: Damage,
}

/// All arrays are by end.
pub struct Connection {
    random: Rng,
    pub stream: usize,
    /// The most that is on its way to one end.
    capacity: usize,
    incoming: [VecDeque<u8>; 2],
    pub read: [usize; 2],
    fate: Option<Break>,
    is_reset: [bool; 2],
    is_deaf: [bool; 2],
    pub is_closed: [bool; 2],
    /// The link polls it, and waits for room in it.
    is_watched: [bool; 2],
    awaits_room: [bool; 2],
}

impl Connection {
    fn is_ready(&self, end: usize) -> bool {
        let has_input = !self.is_deaf[end] && (!self.incoming[end].is_empty() || self.is_closed[1 - end]);
        let has_room = self.awaits_room[end] && self.incoming[1 - end].len() < self.capacity;
        self.is_watched[end] && !self.is_closed[end] && (self.is_reset[end] || has_input || has_room)
    }

    pub fn suffer(&mut self, end: usize, damage: Damage) {
        self.is_deaf[end] = true;
        self.is_deaf[1 - end] |= damage != Damage::Silence;
        self.is_reset[end] |= damage != Damage::Silence;
        self.is_reset[1 - end] |= damage == Damage::Reset;
    }

    /// The bytes that `end` may yet read.
    fn allowance(&mut self, end: usize) -> usize {
        if let Some(fate) = self.fate.take_if(|fate| fate.end == end && fate.after == self.read[end]) {
            self.suffer(end, fate.damage);
        }
        match self.fate.filter(|fate| fate.end == end) {
            _ if self.is_deaf[end] => 0,
            Some(fate) => fate.after - self.read[end],
            None => usize::MAX,
        }
    }
}

struct End {
    connection: Arc<Mutex<Connection>>,
    end: usize,
    gathers_bursts: bool,
}

impl Read for End {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let (connection, end) = (&mut *lock(&self.connection), self.end);
        let len = connection.allowance(end).min(into.len()).min(connection.incoming[end].len());
        match len {
            0 if connection.is_reset[end] => Err(io::ErrorKind::ConnectionReset.into()),
            0 if connection.is_deaf[end] || !connection.is_closed[1 - end] => Err(io::ErrorKind::WouldBlock.into()),
            _ => {
                connection.incoming[end].read_exact(&mut into[..len])?;
                connection.read[end] += len;
                connection.allowance(end);
                Ok(len)
            }
        }
    }
}

impl Sink for End {
    fn write(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        let Connection { random, capacity, incoming, is_reset, .. } = &mut *lock(&self.connection);
        let (queue, len) = (&mut incoming[1 - self.end], slices.iter().map(|slice| slice.len()).sum::<usize>());
        let taken = match len.min(*capacity - queue.len()) {
            _ if is_reset[self.end] => return Err(io::Error::from_raw_os_error(libc::EPIPE)),
            0 => return Err(io::Error::from_raw_os_error(libc::EAGAIN)),
            most if random.bool() => most,
            most => random.usize(1..=most),
        };
        let end = queue.len() + taken;
        slices.iter().for_each(|slice| queue.extend(&slice[..slice.len().min(end - queue.len())]));
        Ok(taken)
    }

    fn longest_burst(&self) -> Duration {
        if self.gathers_bursts { Duration::MAX } else { Duration::ZERO }
    }
}

impl Pipe for End {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn deliver(&mut self, reader: &mut Reader, inbox: &mut dyn Inbox) -> io::Result<()> {
        lock(&self.connection).is_watched[self.end] = true;
        reader.poll(self, inbox).map(drop)
    }

    fn await_room(&mut self, _: &dyn Watcher, awaits_room: bool) {
        lock(&self.connection).awaits_room[self.end] = awaits_room;
    }

    fn abort(&mut self) {
        let connection = &mut *lock(&self.connection);
        if !connection.is_deaf[1 - self.end] {
            connection.suffer(1 - self.end, Damage::HalfReset);
        }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        lock(&self.connection).is_closed[self.end] = true;
    }
}

pub struct NoWatcher;

impl Watcher for NoWatcher {
    fn add(&self, _: BorrowedFd) -> io::Result<()> {
        Ok(())
    }

    fn await_room(&self, _: BorrowedFd, _: bool) {}

    fn remove(&self, _: BorrowedFd) {}
}

/// A connection on its way to the link at one end.
pub struct Arrival {
    pub end: usize,
    stream: usize,
    attempt: Attempt,
    pipe: End,
}

/// The connections of one link, and what its two connectors would do. End 0 is the lower rank.
pub struct Connections {
    random: Rng,
    pub sessions: [Arc<Session>; 2],
    /// The ends and streams that are to dial.
    wanted: Arc<Mutex<Vec<(usize, usize)>>>,
    pub all: Vec<Arc<Mutex<Connection>>>,
    pub capacity: usize,
}

impl Connections {
    /// Each end may have bulk connections for so many links.
    pub fn new(random: Rng, bulk_links: [usize; 2]) -> Self {
        let wanted = Arc::<Mutex<Vec<_>>>::default();
        let sessions = [0, 1].map(|end| {
            let wanted = wanted.clone();
            Session::new(Arc::new(Semaphore::new(bulk_links[end])), move |stream| lock(&wanted).push((end, stream)))
        });
        Self { random, sessions, wanted, all: Vec::new(), capacity: 1 << 16 }
    }

    pub fn link(&self, end: usize, route: Route) -> TcpLink {
        TcpLink::new(self.sessions[end].clone(), route)
    }

    /// Whether any descriptor of `end` would be ready.
    pub fn is_ready(&self, end: usize) -> bool {
        self.all.iter().any(|connection| lock(connection).is_ready(end))
    }

    /// Whether some connection has gone quiet, which only time can show.
    pub fn has_silence(&self) -> bool {
        let is_silent = |it: &Connection, end: usize| it.is_deaf[end] && !it.is_reset[end] && !it.is_closed[end];
        self.all.iter().any(|connection| (0..2).any(|end| is_silent(&lock(connection), end)))
    }

    pub fn is_wanted(&self) -> bool {
        !lock(&self.wanted).is_empty()
    }

    /// An end and a stream that wants a connection. It is not given again before [`Self::dialled`].
    pub fn next_wanted(&mut self) -> Option<(usize, usize)> {
        let mut wanted = lock(&self.wanted);
        wanted.retain(|&(end, stream)| self.sessions[end].keep_dialling(stream));
        self.random.choice(0..wanted.len()).map(|index| wanted.swap_remove(index))
    }

    pub fn dialled(&self, end: usize, stream: usize) {
        lock(&self.wanted).push((end, stream));
    }

    /// Makes a connection. The acceptor's end comes first.
    pub fn dial(&mut self, dialler: usize, stream: usize, fate: Option<Break>) -> [Arrival; 2] {
        self.all.retain(|connection| lock(connection).is_closed != [true; 2]);
        let (incoming, read, is_reset, is_deaf, is_closed, is_watched, awaits_room) = Default::default();
        let (random, capacity) = (self.random.fork(), self.capacity);
        let connection = Arc::new(Mutex::new(Connection {
            random,
            stream,
            capacity,
            incoming,
            read,
            fate,
            is_reset,
            is_deaf,
            is_closed,
            is_watched,
            awaits_room,
        }));
        self.all.push(connection.clone());
        let attempt = Attempt { number: self.sessions[dialler].next_number(stream), is_by_lower_rank: dialler == 0 };
        [1 - dialler, dialler].map(|end| {
            let pipe = End { connection: connection.clone(), end, gathers_bursts: self.random.bool() };
            Arrival { end, stream, attempt, pipe }
        })
    }

    pub fn offer(&self, Arrival { end, stream, attempt, pipe }: Arrival) {
        self.sessions[end].offer(stream, attempt, NewConnection { pipe: Box::new(pipe), is_direct: true });
    }
}
