//! The TCP backend: one connection a link.
//!
//! A frame travels as a five-byte prefix with its two lengths, then its header, then its payload.

mod plain;
mod reader;
#[cfg(test)]
mod tests;
#[cfg(feature = "tls")]
mod tls;
mod writer;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use async_trait::async_trait;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

#[cfg(feature = "tls")]
pub use self::tls::Tls;
use self::{plain::Plain, reader::Reader, writer::Writer};
use super::{
    Bottleneck, Capabilities, Connection, Inbox, Link, Options, Polling, Sleep, Submitted, Ticket, Transport, corrupt,
};
use crate::{Rank, memory::Span};

pub const NAME: &str = "tcp";

/// The payload's length in four bytes, and the header's in one.
const PREFIX: usize = 5;

/// Below this the kernel's window can stick under one segment, and then data moves only every 200 ms.
const LEAST_RECEIVE_BUFFER: usize = 4096;

/// The kernel takes no more while this much is unsent, since a small message waits behind it all.
const MOST_UNSENT: u32 = 256 << 10;
/// A sender that copies nothing outruns its receiver, and the kernel would let tens of MiB pile up there.
const MOST_UNREAD_WITHIN_HOST: usize = 512 << 10;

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

fn socket(address: SocketAddr, buffer: Option<usize>) -> io::Result<TcpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    if let Some(bytes) = buffer {
        let bytes = bytes.min(i32::MAX as usize);
        socket.set_send_buffer_size(bytes)?;
        socket.set_recv_buffer_size(bytes.max(LEAST_RECEIVE_BUFFER))?;
    }
    Ok(TcpSocket::from_std_stream(socket.into()))
}

/// Listens with sockets that send at once, and have kernel buffers of `buffer` bytes if that is given.
pub fn listen(address: SocketAddr, buffer: Option<usize>) -> io::Result<TcpListener> {
    let socket = socket(address, buffer)?;
    // Lets a job restart on its port at once, and take a port that its launcher holds for it.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    // Every rank may call at once. The kernel lowers this to its own limit.
    socket.listen(i32::MAX as u32)
}

pub async fn connect(address: SocketAddr, buffer: Option<usize>) -> io::Result<TcpStream> {
    socket(address, buffer)?.connect(address).await
}

/// A build without the feature has no such thing.
#[cfg(not(feature = "tls"))]
#[derive(Clone, Debug)]
pub enum Tls {}

#[cfg(not(feature = "tls"))]
impl Tls {
    fn guard(&self, _: TcpStream) -> Box<dyn Connection> {
        match *self {}
    }
}

pub fn connection(stream: TcpStream, tls: Option<&Tls>) -> Box<dyn Connection> {
    match tls {
        Some(tls) => tls.guard(stream),
        None => Box::new(stream),
    }
}

/// Whether both ends of a connection are in one network namespace.
pub fn is_within_host(stream: &TcpStream) -> io::Result<bool> {
    let peer = stream.peer_addr()?.ip().to_canonical();
    Ok(peer.is_loopback() || peer == stream.local_addr()?.ip().to_canonical())
}

pub struct Tcp {
    listener: TcpListener,
    address: SocketAddr,
    rendezvous: IpAddr,
    buffer: Option<usize>,
    tls: Option<Tls>,
}

impl Tcp {
    pub fn open(options: &Options) -> io::Result<Self> {
        let listener = listen((options.interface, 0).into(), options.socket_buffer)?;
        let local = listener.local_addr()?;
        let address = options.advertise.map_or(local, |ip| (ip, local.port()).into());
        let Options { rendezvous, socket_buffer: buffer, .. } = *options;
        Ok(Self { listener, address, rendezvous, buffer, tls: options.tls.clone() })
    }

    pub async fn dial_stream(&self, address: &[u8]) -> io::Result<TcpStream> {
        let mut address: SocketAddr = String::from_utf8_lossy(address).parse().map_err(|_| corrupt("bad address"))?;
        if address.ip().is_unspecified() {
            address.set_ip(self.rendezvous);
        }
        connect(address, self.buffer).await
    }

    pub async fn accept_stream(&self) -> io::Result<TcpStream> {
        Ok(self.listener.accept().await?.0)
    }

    fn connection(&self, stream: TcpStream) -> Box<dyn Connection> {
        if self.buffer.is_none() && self.tls.is_none() && is_within_host(&stream).unwrap_or(false) {
            // A refusal costs only time.
            let _ = socket2::SockRef::from(&stream).set_recv_buffer_size(MOST_UNREAD_WITHIN_HOST);
        }
        connection(stream, self.tls.as_ref())
    }
}

#[async_trait]
impl Transport for Tcp {
    fn name(&self) -> &'static str {
        NAME
    }

    fn address(&self) -> Vec<u8> {
        self.address.to_string().into()
    }

    async fn dial(&self, address: &[u8]) -> io::Result<Box<dyn Connection>> {
        Ok(self.connection(self.dial_stream(address).await?))
    }

    async fn accept(&self) -> io::Result<Box<dyn Connection>> {
        Ok(self.connection(self.accept_stream().await?))
    }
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
