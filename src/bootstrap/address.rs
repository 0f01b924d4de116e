//! What a rendezvous address means: where to listen, where to call, and which interface links then use.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, lookup_host};

use super::text::bare;
use crate::{Error, Result, sys::host, transport::tcp_listen};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Literal(SocketAddr),
    /// Never looked up, so that it means loopback whatever the resolver says.
    Localhost(u16),
    Named(String, u16),
}

impl Address {
    pub const EXPECTED: &str = "a host and a port other than 0, such as `node0:7400` or `[::1]:7400`";

    pub fn parse(text: &str) -> Option<Self> {
        let text = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("tcp") => rest.trim_end_matches('/'),
            _ => text,
        };
        let (host, port) = text.rsplit_once(':')?;
        let port = port.parse().ok().filter(|&port| port != 0)?;
        if let Ok(address) = text.parse() {
            return Some(Self::Literal(address));
        }
        if host.eq_ignore_ascii_case("localhost") {
            return Some(Self::Localhost(port));
        }
        let is_name = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        is_name.then(|| Self::Named(host.to_owned(), port))
    }

    /// Parses the value of a setting, which an error calls `name`.
    pub fn given_as(name: &str, text: &str) -> Result<Self> {
        let malformed = || Error::config(format!("{name} is `{text}`, but must be {}", Self::EXPECTED));
        Self::parse(&String::from_utf8_lossy(bare(text.as_bytes()))).ok_or_else(malformed)
    }

    /// `host` is a name or an IP address, without a port.
    pub fn of_host(host: &str, port: u16) -> Option<Self> {
        let literal = parse_ip(host).map(|ip| Self::Literal((ip, port).into()));
        literal.or_else(|| Self::parse(&format!("{host}:{port}")))
    }

    pub fn port(&self) -> u16 {
        match *self {
            Self::Literal(address) => address.port(),
            Self::Localhost(port) | Self::Named(_, port) => port,
        }
    }

    pub fn listen(&self, buffer: Option<usize>) -> io::Result<TcpListener> {
        match *self {
            Self::Literal(address) => tcp_listen(address, buffer),
            Self::Localhost(port) => match tcp_listen((Ipv4Addr::LOCALHOST, port).into(), buffer) {
                Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
                    tcp_listen((Ipv6Addr::LOCALHOST, port).into(), buffer)
                }
                outcome => outcome,
            },
            // On its own host a name may resolve to 127.0.1.1, or not at all.
            Self::Named(_, port) => tcp_listen((wildcard(), port).into(), buffer),
        }
    }

    /// Everywhere that rank 0 may be listening now.
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        Ok(match self {
            Self::Literal(address) => vec![*address],
            Self::Localhost(port) => vec![(Ipv4Addr::LOCALHOST, *port).into(), (Ipv6Addr::LOCALHOST, *port).into()],
            Self::Named(host, port) => match lookup_host((host.as_str(), *port)).await {
                Ok(addresses) => addresses.collect(),
                Err(_) if host.eq_ignore_ascii_case(&host::name()) => vec![(Ipv4Addr::LOCALHOST, *port).into()],
                Err(error) => return Err(error),
            },
        })
    }

    /// The interface on which a rank takes links, if its call to the rendezvous came from `local`.
    pub fn interface_for(&self, local: IpAddr) -> IpAddr {
        let open_to_other_hosts = match self {
            Self::Literal(address) => address.ip().is_unspecified(),
            Self::Localhost(_) => false,
            Self::Named(..) => true,
        };
        // This rank shares rank 0's host, and those on other hosts must reach it the way they reach rank 0.
        if open_to_other_hosts && local.is_loopback() { wildcard() } else { local }
    }
}

/// With or without the brackets that IPv6 has before a port.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text).parse().ok()
}

/// The address that stands for every interface: of both IP versions, where one socket can serve both.
pub fn wildcard() -> IpAddr {
    match Socket::new(Domain::IPV6, Type::STREAM, None).and_then(|socket| socket.only_v6()) {
        Ok(false) => Ipv6Addr::UNSPECIFIED.into(),
        Ok(true) | Err(_) => Ipv4Addr::UNSPECIFIED.into(),
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Literal(address) => address.fmt(f),
            Self::Localhost(port) => write!(f, "localhost:{port}"),
            Self::Named(host, port) => write!(f, "{host}:{port}"),
        }
    }
}
