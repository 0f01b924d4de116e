//! Listening and dialling over TCP.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use async_trait::async_trait;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::NAME;
#[cfg(feature = "tls")]
pub use super::tls::Tls;
use crate::transport::{Connection, Options, Transport, corrupt};

/// Below this the kernel's window can stick under one segment, and then data moves only every 200 ms.
const LEAST_RECEIVE_BUFFER: usize = 4096;
/// A sender that copies nothing outruns its receiver, and the kernel would let tens of MiB pile up there.
const MOST_UNREAD_WITHIN_HOST: usize = 512 << 10;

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
