//! The share of [`crate::fuzzing`] that concerns joining.

use super::{
    address::Address,
    address_record::{check_common_backends, check_common_timeout},
    launch::host_list,
    ports,
    rendezvous::{
        exchange::{Claim, Reply},
        published::PublishedAddress,
    },
};
use crate::fuzzing::decoded;

/// Any record is refused, or can be used.
pub fn rendezvous(bytes: &[u8]) {
    decoded::<Claim>(bytes);
    let reply = decoded::<Reply>(bytes).and_then(|reply| reply.decompressed(1 << 16).ok());
    // A client takes only a table of its job's size.
    if let Some(Reply::Formed { table, .. }) = reply
        && !table.is_empty()
    {
        let _ = (check_common_backends(&table), check_common_timeout(&table));
        assert!(
            crate::protocol::Hosts::of(table.iter()).of_rank.iter().enumerate().all(|(rank, &first)| first <= rank)
        );
    }
}

/// A host is no longer than its list, and an address or a range of ports reads back as it prints.
pub fn host_list(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    for host in host_list::unfold(&text).into_iter().flatten() {
        assert!(host.len() <= text.len() && !host.contains(['[', ',']));
        if let Some(address) = Address::of_host(&host, 7400) {
            assert_eq!(Address::parse(&address.to_string()), Some(address));
        }
    }
    if let Some(range) = ports::parse(&text) {
        assert_eq!(ports::parse(&format!("{}-{}", range.start(), range.end())), Some(range));
    }
    if let Some(published) = PublishedAddress::parse(&text) {
        assert_eq!(PublishedAddress::parse(&published.to_string()), Some(published));
    }
}
