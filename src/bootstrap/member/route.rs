//! The address at which a member takes calls. Unless it is set, that is the one from which it reaches its seeds.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use futures::future::join_all;

use crate::{
    Error, ErrorKind, Result,
    bootstrap::{
        address::{Address, wildcard},
        clock::{Backoff, Deadline, before},
        settings::Settings,
    },
};

pub struct Route {
    /// Where it listens, and what the others are told to call.
    pub interface: IpAddr,
    pub advertised: IpAddr,
}

impl Route {
    pub async fn find(settings: &Settings, seeds: &[Address], deadline: Deadline<'_>) -> Result<Self> {
        if let Some(advertised) = settings.advertise.or(settings.interface.filter(|it| !it.is_unspecified())) {
            return Ok(Self { interface: settings.interface_or(advertised), advertised });
        }
        // The name of a headless service has no address until one of its pods has.
        let (mut faults, mut backoff) = (Vec::new(), Backoff::default());
        let found = before(deadline.passed(), async {
            loop {
                match towards(seeds).await {
                    Ok(found) => return found,
                    Err(latest) => faults = latest,
                }
                backoff.pause().await;
            }
        });
        let Some((seed, source)) = found.await else {
            let message =
                format!("no seed (ALLHANDS_SEEDS) has an address that this host has a route to: {}", faults.join("; "));
            return Err(Error::new(ErrorKind::Timeout, message));
        };
        match seed.interface_for(source) {
            any if any.is_unspecified() => {
                Ok(Self { interface: settings.interface_or(wildcard()), advertised: only_address(seed)? })
            }
            _ => Ok(Self { interface: settings.interface_or(source), advertised: source }),
        }
    }
}

/// A seed, and the address from which this host calls it: for choice one that other hosts can reach, and that is a seed.
async fn towards(seeds: &[Address]) -> Result<(&Address, IpAddr), Vec<String>> {
    let (mut routes, mut faults) = (Vec::new(), Vec::new());
    for (seed, resolved) in seeds.iter().zip(join_all(seeds.iter().map(Address::resolve)).await) {
        for source in resolved.map_or_else(|error| vec![Err(error)], |all| all.into_iter().map(source_for).collect()) {
            match source {
                Ok((source, is_own)) => routes.push((seed, source, is_own)),
                Err(error) => faults.push(format!("{seed}: {error}")),
            }
        }
    }
    let best = routes.into_iter().min_by_key(|&(_, source, is_own)| (source.is_loopback(), !is_own));
    best.map(|(seed, source, _)| (seed, source)).ok_or(faults)
}

/// With whether that is the destination's own address. Connecting a datagram socket sends nothing.
fn source_for(to: SocketAddr) -> std::io::Result<(IpAddr, bool)> {
    let any = if to.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(to)?;
    socket.local_addr().map(|source| (source.ip(), source.ip() == to.ip()))
}

/// On its own host a seed's name may stand for loopback, which says nothing about how other hosts get here.
fn only_address(seed: &Address) -> Result<IpAddr> {
    let all = if_addrs::get_if_addrs().map_err(|error| Error::io("list this host's interfaces", &error))?;
    match Vec::from_iter(all.iter().filter(|it| !it.is_loopback() && it.is_oper_up() && it.ip().is_ipv4()))[..] {
        [] => Ok(Ipv4Addr::LOCALHOST.into()),
        [only] => Ok(only.ip()),
        ref several => Err(Error::config(format!(
            "the seed {seed} stands for loopback here, and this host has several other addresses; \
             say in ALLHANDS_INTERFACE which the members are to call: {}",
            Vec::from_iter(several.iter().map(|it| format!("{} ({})", it.name, it.ip()))).join(", ")
        ))),
    }
}
