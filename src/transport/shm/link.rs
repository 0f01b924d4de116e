//! A shared-memory link: a ring each way, and a Unix socket for a doorbell and for news of death.

use std::{
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    sync::Arc,
    time::Instant,
};

use rustix::{
    io::Errno,
    net::{RecvFlags, SendFlags},
};

use super::{
    SHORTEST_FRAGMENT, capabilities,
    cma::Guard,
    neighbour::Neighbour,
    ring::{Consumer, Memory, Producer},
    segment::Segment,
};
use crate::{
    memory::{OUTGROWS_CACHES, Span, View},
    transport::{
        Capabilities, Direction, Dismissed, Inbox, Link, PeerMemory, Polling, Sleep, Submitted, Ticket, Transfer,
        hung_up,
    },
    trial::Trial,
};

/// Some tens of µs of copying.
const BYTES_PER_POLL: usize = 256 << 10;

const DOORBELL: u8 = 0;
/// The link is closed, though the stream may go on for as long as its sender holds borrowed data.
const CLOSED: u8 = 1;
/// It comes before that, if the sender counts the receiver as failed.
const DISMISSED: u8 = 2;

pub struct ShmLink {
    producer: Producer<Segment>,
    consumer: Consumer<Segment>,
    socket: Arc<UnixStream>,
    neighbour: Arc<Neighbour>,
    _guard: Option<Guard>,
    closed_by_peer: bool,
    is_dismissed: bool,
    /// The peer sleeps, and has a frame or room to wake up for.
    must_ring: bool,
    /// Whether the longest transfers are written to the ring past the caches. Between cores that share none, that is
    /// quicker for both.
    bypass: Trial,
}

impl ShmLink {
    pub fn new(socket: Arc<UnixStream>, neighbour: Neighbour, guard: Option<Guard>) -> Self {
        Self {
            producer: Producer::new(neighbour.bond.ours.clone()),
            consumer: Consumer::new(neighbour.bond.theirs.clone()),
            socket,
            neighbour: Arc::new(neighbour),
            _guard: guard,
            closed_by_peer: false,
            is_dismissed: false,
            must_ring: false,
            bypass: Trial::after(0, false),
        }
    }

    #[inline(always)]
    fn push(&mut self, header: &[u8], len: usize, fill: impl FnOnce(&mut [u8])) -> Submitted {
        if !self.producer.push(header, len, fill) {
            return Submitted::Busy;
        }
        self.must_ring |= self.producer.must_wake();
        // In an exchange, the peer has just done the same.
        self.consumer.expect_more();
        self.producer.expect_more(header.len(), len);
        Submitted::Done
    }

    fn signal(&self, byte: u8) {
        // It fails only if the peer is dead, which the socket reports by itself, or has signals waiting already.
        let _ = rustix::net::send(&self.socket, &[byte], SendFlags::NOSIGNAL);
    }
}

impl Link for ShmLink {
    fn capabilities(&self) -> Capabilities {
        let bond = &self.neighbour.bond;
        let window = bond.ours.window().min(bond.theirs.window());
        capabilities(window, self.neighbour.arena.is_some(), self.neighbour.cma(Direction::In).is_some())
    }

    fn peer_memory(&self) -> Option<Arc<dyn PeerMemory>> {
        Some(self.neighbour.clone())
    }

    fn inject(&mut self, header: &[u8], payload: &[u8], _: Option<Ticket>) -> Submitted {
        self.push(header, payload.len(), |place| View::from(payload).pack_into(place))
    }

    fn submit(&mut self, header: &[u8], payload: Span, _: Ticket) -> Submitted {
        self.push(header, payload.len(), |place| payload.view().pack_into(place))
    }

    fn submit_part(&mut self, header: &[u8], payload: Span, ticket: Ticket, transfer: Transfer) -> Submitted {
        if transfer.len < OUTGROWS_CACHES || payload.len() < SHORTEST_FRAGMENT || !payload.is_contiguous() {
            return self.submit(header, payload, ticket);
        }
        let (bypasses_caches, mut took) = (self.bypass.way(), None);
        let submitted = self.push(header, payload.len(), |place| {
            let began = Instant::now();
            if bypasses_caches {
                payload.view().stream_into(place)
            } else {
                payload.view().pack_into(place)
            }
            took = Some(began.elapsed());
        });
        if let Some(took) = took {
            #[cfg(test)]
            bypasses_caches.then(|| cov_mark::hit!(ring_bypass));
            self.bypass.record(took.as_secs_f32() / payload.len() as f32, false);
        }
        submitted
    }

    fn dismiss(&mut self) {
        self.signal(DISMISSED);
    }

    fn flush(&mut self, _: &mut dyn Inbox) -> usize {
        if std::mem::take(&mut self.must_ring) {
            self.signal(DOORBELL);
        }
        0
    }

    fn is_flushed(&self) -> bool {
        !self.must_ring
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> io::Result<usize> {
        let moved = self.consumer.drain(BYTES_PER_POLL, |header, payload| inbox.frame(header, payload))?;
        self.must_ring |= moved > 0 && self.consumer.must_wake();
        match moved {
            0 if self.closed_by_peer => Err(if self.is_dismissed { io::Error::other(Dismissed) } else { hung_up() }),
            _ => Ok(moved),
        }
    }

    fn take_next(&mut self, header: &[u8], polls: usize, take: &mut dyn FnMut(&[u8])) {
        let is_taken = (0..polls).any(|_| !self.consumer.is_empty()) && self.consumer.take_if(header, take);
        self.must_ring |= is_taken && self.consumer.must_wake();
    }

    fn polling(&self) -> Polling {
        Polling::Memory
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn signalled(&mut self) {
        let mut signals = [DOORBELL; 64];
        match rustix::net::recv(&self.socket, &mut signals, RecvFlags::empty()) {
            Ok((0, _)) | Err(Errno::CONNRESET) => {
                self.neighbour.bond.stream_ended();
                self.closed_by_peer = true;
            }
            Ok(_) => {
                self.closed_by_peer |= signals.contains(&CLOSED);
                self.is_dismissed |= signals.contains(&DISMISSED);
            }
            Err(_) => {}
        }
    }

    fn arm(&mut self) -> Sleep {
        let idle = !self.closed_by_peer && !self.must_ring && self.consumer.try_sleep() && self.producer.try_sleep();
        if idle { Sleep::UntilReadable } else { Sleep::Never }
    }

    fn disarm(&mut self) {
        self.consumer.stay_awake();
        self.producer.stay_awake();
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        self.neighbour.bond.link_closed();
        self.signal(CLOSED);
    }
}
