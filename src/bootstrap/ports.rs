//! The ports that a firewall leaves open, and which of them a rank takes.

use std::{io, net::IpAddr, ops::RangeInclusive};

use tokio::net::TcpListener;

use crate::{
    Error, Rank, Result,
    transport::{tcp_listen, tcp_set_up},
};

/// `7400`, or `7400-7415`. iptables writes a range with a colon, and a word processor with a dash.
pub fn parse(text: &str) -> Option<RangeInclusive<u16>> {
    // Kubernetes sets the variable so in every pod beside a service named `allhands`, which is no choice of the user's.
    if text.starts_with("tcp://") {
        return Some(0..=0);
    }
    let (first, last) = text.split_once(['-', ':', '–']).unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
}

/// `None` for port 0, which leaves the choice to the kernel.
pub fn checked(ports: RangeInclusive<u16>) -> Result<Option<RangeInclusive<u16>>> {
    match ports.into_inner() {
        (0, 0) => Ok(None),
        (first @ 1.., last) if first <= last => Ok(Some(first..=last)),
        (first, last) => Err(Error::config(format!(
            "ports (ALLHANDS_PORT) is {first}-{last}, but must go from a lower port to a higher, and not hold 0"
        ))),
    }
}

/// Takes the first of `ports` that is free.
pub fn listen(
    rank: Rank,
    interface: IpAddr,
    ports: &RangeInclusive<u16>,
    buffer: Option<usize>,
) -> Result<TcpListener> {
    let cannot = |fault: String| Error::config(format!("rank {rank} cannot listen on {interface}: {fault}"));
    for port in ports.clone() {
        match tcp_listen((interface, port).into(), buffer) {
            Ok(listener) => return Ok(listener),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Err(cannot(format!("it may not take port {port}; choose one above 1023 in ALLHANDS_PORT")));
            }
            Err(error) => return Err(Error::io(format_args!("listen on port {port} of {interface}"), &error)),
        }
    }
    let taken = match (ports.start(), ports.end()) {
        (first, last) if first == last => format!("port {first} is"),
        (first, last) => format!("ports {first}-{last} are all"),
    };
    Err(cannot(format!(
        "{taken} in use; stop what listens there, or give ALLHANDS_PORT a range with a port for each rank of a host, \
         such as `7400-7415`"
    )))
}

/// Whether the listener of the rendezvous is just where rank 0 is to take links, so that one open port does for both.
pub fn serves_links(hosted: &TcpListener, interface: IpAddr, ports: &RangeInclusive<u16>) -> bool {
    // The IPv6 wildcard is used only where it serves both versions.
    let covers =
        |wide: IpAddr, other: IpAddr| wide == other || wide.is_unspecified() && (wide.is_ipv6() || other.is_ipv4());
    hosted
        .local_addr()
        .is_ok_and(|at| ports.contains(&at.port()) && (covers(at.ip(), interface) || covers(interface, at.ip())))
}

/// Gives a listener that was bound elsewhere what `tcp_listen` gives its own.
pub fn adopt(listener: std::net::TcpListener, buffer: Option<usize>) -> io::Result<TcpListener> {
    let socket = socket2::SockRef::from(&listener);
    // Every rank may call at once. The kernel lowers this to its own limit.
    socket.listen(i32::MAX)?;
    tcp_set_up(&socket, buffer)?;
    TcpListener::from_std(listener)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[tokio::test]
    async fn an_adopted_listener_gets_the_buffers_of_any_other() {
        let (address, buffer) = ((Ipv4Addr::LOCALHOST, 0), Some(20_000));
        let adopted = adopt(std::net::TcpListener::bind(address).unwrap(), buffer).unwrap();
        let [adopted, own] = [adopted, tcp_listen(address.into(), buffer).unwrap()].map(|listener| {
            let socket = socket2::SockRef::from(&listener);
            [socket.send_buffer_size().unwrap(), socket.recv_buffer_size().unwrap()]
        });
        assert_eq!(adopted, own);
    }
}
