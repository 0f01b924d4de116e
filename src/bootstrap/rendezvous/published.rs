//! Where rank 0 says that it listens, written as `node0:41234,10.0.0.1,fd00::1`.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use crate::{Error, Result, bootstrap::address::Address, sys::host};

/// Each may cost a client a timeout. With the longest name they fit in the 1,024 bytes of a PMI value.
const MOST_FALLBACKS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublishedAddress {
    pub address: Address,
    /// The addresses of a host whose name others may be unable to look up, as a container's often is.
    fallbacks: Vec<IpAddr>,
}

impl PublishedAddress {
    pub fn of_listener(listening: SocketAddr) -> Result<Self> {
        if !listening.ip().is_unspecified() {
            return Ok(Address::Literal(listening).into());
        }
        let name = host::name();
        let address = Address::of_host(&name, listening.port()).ok_or_else(|| {
            Error::config(format!("rank 0's host is named `{name}`, which no rank can look up; set ALLHANDS_INTERFACE"))
        })?;
        let mut fallbacks = own_addresses();
        fallbacks.sort_by_key(IpAddr::is_ipv6);
        fallbacks.truncate(MOST_FALLBACKS);
        Ok(Self { address, fallbacks })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split(',');
        let address = Address::parse(parts.next()?)?;
        Some(Self { address, fallbacks: parts.map(|ip| ip.parse().ok()).collect::<Option<_>>()? })
    }

    /// Everywhere that rank 0 may be listening now, the likeliest first.
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let named = self.address.resolve().await;
        if self.fallbacks.is_empty() {
            return named;
        }
        // An address that this host has too may be a bridge that every host has, so no address record may name it.
        let own = own_addresses();
        let fallbacks = self.fallbacks.iter().map(|ip| if own.contains(ip) { Ipv4Addr::LOCALHOST.into() } else { *ip });
        Ok(named.into_iter().flatten().chain(fallbacks.map(|ip| (ip, self.address.port()).into())).collect())
    }
}

fn own_addresses() -> Vec<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().into_iter().flatten();
    interfaces.filter(|found| !found.is_loopback() && !found.is_link_local()).map(|found| found.ip()).collect()
}

impl From<Address> for PublishedAddress {
    fn from(address: Address) -> Self {
        Self { address, fallbacks: Vec::new() }
    }
}

impl fmt::Display for PublishedAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.address.fmt(f)?;
        self.fallbacks.iter().try_for_each(|ip| write!(f, ",{ip}"))
    }
}
