//! Picks the address at which a rank takes links, from a list that serves hosts of every kind.

use std::net::{IpAddr, UdpSocket};

use if_addrs::Interface;
use ipnet::IpNet;

use super::address::parse_ip;
use crate::{Error, Result};

const SETTING: &str = "interface (ALLHANDS_INTERFACE)";

enum Entry<'a> {
    Address(IpAddr),
    Subnet(IpNet),
    Name(&'a str),
}

impl<'a> Entry<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        // No interface has a slash in its name.
        if !text.contains('/') {
            return Ok(parse_ip(text).map_or(Self::Name(text), Self::Address));
        }
        let malformed = |_| Error::config(format!("{SETTING} has `{text}`, but a subnet is written as `10.1.0.0/16`"));
        text.parse().map(Self::Subnet).map_err(malformed)
    }

    fn address_among(&self, interfaces: &[Interface]) -> Option<IpAddr> {
        let interfaces = interfaces.iter();
        let found = match *self {
            // Not all that a host answers to is listed, such as 127.0.0.2.
            Self::Address(address) => return UdpSocket::bind((address, 0)).is_ok().then_some(address),
            Self::Subnet(subnet) => interfaces.filter(|it| subnet.contains(&it.ip())).min_by_key(|it| it.is_loopback()),
            Self::Name(name) => interfaces
                .filter(|it| it.name.eq_ignore_ascii_case(name))
                .min_by_key(|it| (it.name != name, it.ip().is_ipv6())),
        };
        found.map(Interface::ip)
    }
}

/// `list` has names such as `eth1`, addresses and subnets. Of an interface's addresses, IPv4 comes first.
pub fn first_that_fits(list: &str) -> Result<IpAddr> {
    let words = list.split(|letter: char| letter.is_whitespace() || ",;\"'".contains(letter));
    let entries = words.filter(|word| !word.is_empty()).map(Entry::parse).collect::<Result<Vec<_>>>()?;
    let all = match if_addrs::get_if_addrs() {
        Ok(all) => all,
        // A sandbox may forbid the listing, which an address does not need.
        Err(_) if entries.iter().all(|entry| matches!(entry, Entry::Address(_))) => Vec::new(),
        Err(error) => return Err(Error::io("list this host's interfaces", &error)),
    };
    let first_among = |interfaces: &[Interface]| entries.iter().find_map(|entry| entry.address_among(interfaces));
    let running = Vec::from_iter(all.iter().filter(|found| found.is_oper_up()).cloned());
    // One without a carrier is the last resort: a new host's may get it in a moment.
    first_among(&running).or_else(|| first_among(&all)).ok_or_else(|| {
        let known = Vec::from_iter(all.iter().map(|found| format!("{} ({})", found.name, found.ip()))).join(", ");
        Error::config(format!("{SETTING} is `{}`, but this host has only {known}", list.trim()))
    })
}
