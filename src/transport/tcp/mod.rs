//! The TCP backend: one connection a link.
//!
//! A frame travels as a five-byte prefix with its two lengths, then its header, then its payload.

mod endpoint;
mod plain;
mod reader;
#[cfg(test)]
mod tests;
mod tls;
mod writer;

use std::{
    io,
    net::Ipv4Addr,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use async_trait::async_trait;
use socket2::Socket;
use tokio::net::TcpStream;

pub use self::endpoint::*;
use self::{plain::Plain, reader::Reader, writer::Writer};
use super::{Bottleneck, Capabilities, Connection, Inbox, Link, Polling, Sleep, Submitted, Ticket};
use crate::{Rank, memory::Span};

pub const NAME: &str = "tcp";

/// The payload's length in four bytes, and the header's in one.
const PREFIX: usize = 5;

/// The kernel takes no more while this much is unsent, since a small message waits behind it all.
const MOST_UNSENT: u32 = 256 << 10;

/// Below this, the round trip of an offer costs more than the receiver's extra copy.
const INLINE_SIZE: usize = 128 << 10;
/// One write of this takes about 100 µs, which is how long a small message may have to wait.
const FRAGMENT_SIZE: usize = 512 << 10;
/// A zero-copy send saves a copy, and costs a round trip: within a host, and across a network.
const SHORTEST_ZERO_COPY: [usize; 2] = [1 << 20, 4 << 20];
const CAPABILITIES: Capabilities = Capabilities::new(u32::MAX as usize, INLINE_SIZE, FRAGMENT_SIZE);

pub fn probe() -> io::Result<Capabilities> {
    std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map(|_| CAPABILITIES)
}

#[async_trait]
impl Connection for TcpStream {
    async fn into_link(self: Box<Self>, _: Rank) -> io::Result<Box<dyn Link>> {
        link_over(*self, Plain::new)
    }
}

fn link_over<P: Pipe>(stream: TcpStream, pipe: impl FnOnce(Socket) -> P) -> io::Result<Box<dyn Link>> {
    let bottleneck = if is_within_host(&stream)? { Bottleneck::Processor } else { Bottleneck::Unknown };
    let socket = Socket::from(stream.into_std()?);
    // A host may refuse either, which costs only time.
    let _ = socket.set_tcp_notsent_lowat(MOST_UNSENT);
    if bottleneck == Bottleneck::Processor {
        // Within a host there is no network to share, and BBR's pacing costs a sixth of the speed.
        let _ = socket.set_tcp_congestion(b"reno");
    }
    Ok(Box::new(TcpLink { pipe: pipe(socket), bottleneck, reader: Reader::default(), writer: Writer::default() }))
}

/// The way of a link's bytes to and from its socket.
trait Pipe: writer::Sink + Send + 'static {
    const HAS_ZERO_COPY: bool = false;

    fn socket(&self) -> &Socket;

    /// Passes what has arrived through `reader`. Returns the bytes that moved.
    fn deliver(&mut self, reader: &mut Reader, inbox: &mut dyn Inbox) -> io::Result<usize>;

    /// The link is going to sleep.
    fn rest(&mut self) {}
}

/// Writes without raising SIGPIPE, which a program may not be ignoring.
fn send_quietly(socket: &Socket, slices: &[io::IoSlice]) -> io::Result<usize> {
    match slices {
        [only] => socket.send_with_flags(only, libc::MSG_NOSIGNAL),
        _ => socket.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL),
    }
}

struct TcpLink<P> {
    pipe: P,
    bottleneck: Bottleneck,
    reader: Reader,
    writer: Writer,
}

impl<P: Pipe> Link for TcpLink<P> {
    fn capabilities(&self) -> Capabilities {
        let shortest = SHORTEST_ZERO_COPY[usize::from(self.bottleneck != Bottleneck::Processor)];
        let shortest_zero_copy = P::HAS_ZERO_COPY.then_some(shortest);
        Capabilities { bottleneck: self.bottleneck, shortest_zero_copy, ..CAPABILITIES }
    }

    fn inject(&mut self, header: &[u8], payload: &[u8], ticket: Option<Ticket>) -> Submitted {
        self.writer.inject(&mut self.pipe, header, payload, ticket)
    }

    fn submit(&mut self, header: &[u8], payload: Span, ticket: Ticket) -> Submitted {
        self.writer.submit(header, payload, ticket, false)
    }

    fn submit_zero_copy(&mut self, header: &[u8], payload: Span, ticket: Ticket) -> Submitted {
        self.writer.submit(header, payload, ticket, true)
    }

    fn retract(&mut self) {
        // Closing then resets the connection, and drops what is unsent. It fails only if that has happened already.
        let _ = self.pipe.socket().set_linger(Some(Duration::ZERO));
    }

    fn flush(&mut self, inbox: &mut dyn Inbox) -> usize {
        self.writer.flush(&mut self.pipe, inbox)
    }

    fn is_flushed(&self) -> bool {
        self.writer.is_flushed()
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> io::Result<usize> {
        self.writer.end_burst();
        self.reader.is_paused = false;
        self.pipe.deliver(&mut self.reader, inbox)
    }

    fn polling(&self) -> Polling {
        Polling::Descriptor
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.pipe.socket().as_fd())
    }

    fn arm(&mut self) -> Sleep {
        self.pipe.rest();
        if self.writer.is_flushed() { Sleep::UntilReadable } else { Sleep::UntilReadableOrWritable }
    }
}
