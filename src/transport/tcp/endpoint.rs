//! Listening and dialling over TCP.

use std::{io, net::SocketAddr};

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

#[cfg(any(test, fuzzing))]
pub use super::tls::Throwaway;
#[cfg(feature = "tls")]
pub use super::tls::{Certificates, Configs};
pub use super::tls::{Encryption, TlsConnection};
use crate::sys;

/// Below this the kernel's window can stick under one segment, and then data moves only every 200 ms.
const LEAST_RECEIVE_BUFFER: usize = 4096;
/// A sender that copies nothing outruns its receiver, and the kernel would let tens of MiB pile up there.
const MOST_UNREAD_WITHIN_HOST: usize = 512 << 10;
/// Of several processes that tie for a port, one has won long before this.
const MOST_TIES: usize = 64;

fn socket(address: SocketAddr, buffer: Option<usize>) -> io::Result<TcpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    set_up(&socket, buffer)?;
    Ok(TcpSocket::from_std_stream(socket.into()))
}

/// For every socket, also a listener that was bound elsewhere.
pub fn set_up(socket: &Socket, buffer: Option<usize>) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    // Within a host there is no network to share, and pacing only costs timers. `tune` restores it between hosts.
    let _ = sys::socket::send_unpaced(socket);
    let Some(bytes) = buffer.map(|bytes| bytes.min(i32::MAX as usize)) else { return Ok(()) };
    socket.set_send_buffer_size(bytes)?;
    socket.set_recv_buffer_size(bytes.max(LEAST_RECEIVE_BUFFER))
}

/// Listens with sockets that send at once, and have kernel buffers of `buffer` bytes if that is given.
pub fn listen(address: SocketAddr, buffer: Option<usize>) -> io::Result<TcpListener> {
    // Every rank may call at once. The kernel lowers this to its own limit.
    bind_until_settled(address, buffer, |socket| socket.listen(i32::MAX as u32))
}

/// Two that have bound one port, and listen at the same moment, may both lose. Binding again tells if one has won.
fn bind_until_settled(
    address: SocketAddr,
    buffer: Option<usize>,
    mut listen: impl FnMut(TcpSocket) -> io::Result<TcpListener>,
) -> io::Result<TcpListener> {
    for _ in 0..MOST_TIES {
        let socket = socket(address, buffer)?;
        // Lets a job restart on its port at once, and take a port that its launcher holds for it.
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        match listen(socket) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    Err(io::Error::from_raw_os_error(libc::EADDRINUSE))
}

pub async fn connect(address: SocketAddr, buffer: Option<usize>) -> io::Result<TcpStream> {
    socket(address, buffer)?.connect(address).await
}

/// Whether both ends of a connection are in one network namespace.
pub fn is_within_host(stream: &TcpStream) -> io::Result<bool> {
    let peer = stream.peer_addr()?.ip().to_canonical();
    Ok(peer.is_loopback() || peer == stream.local_addr()?.ip().to_canonical())
}

/// For a link whose buffers the user has left to the kernel.
pub fn limit_unread_within_host(stream: &TcpStream) {
    if is_within_host(stream).unwrap_or(false) {
        // A refusal costs only time.
        let _ = socket2::SockRef::from(stream).set_recv_buffer_size(MOST_UNREAD_WITHIN_HOST);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[cfg(all(target_os = "linux", not(allhands_portable)))]
    #[tokio::test]
    async fn a_connection_is_never_paced_until_it_proves_to_cross_hosts() {
        let algorithm = |socket: &Socket| socket.tcp_congestion().unwrap();
        let usual = algorithm(&Socket::new(Domain::IPV4, Type::STREAM, None).unwrap());
        let listener = listen((Ipv4Addr::LOCALHOST, 0).into(), None).unwrap();
        let near = connect(listener.local_addr().unwrap(), None).await.unwrap();
        for stream in [near, listener.accept().await.unwrap().0] {
            assert!(!algorithm(&socket2::SockRef::from(&stream)).starts_with(b"bbr"));
            super::super::tune(&stream, true, std::time::Duration::from_secs(1));
            assert_eq!(algorithm(&socket2::SockRef::from(&stream)), usual);
        }
    }

    #[tokio::test]
    async fn a_port_is_given_up_only_to_a_rival_that_keeps_it() {
        for rival_keeps_it in [false, true] {
            let (_reservation, address) = crate::launcher::reserve_port(Ipv4Addr::LOCALHOST.into()).unwrap();
            let (mut has_tied, mut winner) = (false, None);
            let outcome = bind_until_settled(address, None, |socket| {
                let rival = (!std::mem::replace(&mut has_tied, true)).then(|| listen(address, None).unwrap());
                let outcome = socket.listen(1);
                winner = rival.filter(|_| rival_keeps_it);
                outcome
            });
            assert_eq!(outcome.err().map(|error| error.kind()), rival_keeps_it.then_some(io::ErrorKind::AddrInUse));
        }
    }
}
