//! The processes that have asked this one to let them in, as a founder or as a leader.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc, time::Duration};

use super::Node;
use crate::{
    Rank,
    wire::cluster::{MemberRecord, ProcessId, Reply},
};

/// Each with when it last asked. One that is silent for the peer timeout has given up, or gone elsewhere.
#[derive(Default)]
pub struct Applicants(RefCell<BTreeMap<ProcessId, (Arc<MemberRecord>, Duration)>>);

impl Applicants {
    /// The earliest first.
    pub fn all(&self, node: &Node) -> Vec<Arc<MemberRecord>> {
        let (mut table, now) = (self.0.borrow_mut(), node.network.now());
        table.retain(|_, (_, asked)| now - *asked < node.config.timing.peer_timeout);
        table.values().map(|(record, _)| record.clone()).collect()
    }

    pub fn contains(&self, record: &MemberRecord) -> bool {
        self.0.borrow().get(&record.process).is_some_and(|(known, _)| known.rank == record.rank)
    }

    pub fn remove(&self, node: &Node, chosen: impl Fn(Rank) -> bool) {
        if self.0.borrow_mut().extract_if(.., |_, (record, _)| chosen(record.rank)).count() > 0 {
            node.wake();
        }
    }

    /// Adds `from`, unless it does not fit beside this process or another applicant. Then it returns the reply.
    pub async fn add(&self, node: &Node<'_>, from: &Arc<MemberRecord>) -> Result<(), Reply> {
        let (own, others) = (node.own(), self.all(node));
        let others = || others.iter().chain([&own]).filter(|other| other.process != from.process);
        others().try_for_each(|other| check_fit(from, other))?;
        if others().any(|other| other.rank == from.rank) {
            return Err(Reply::Renew);
        }
        if let Some(rival) = others().find(|other| other.name == from.name) {
            if rival.process == own.process || super::seeking::answers(node, rival).await.is_ok() {
                return Err(name_taken(rival));
            }
            self.remove(node, |rank| rank == rival.rank);
        }
        let mut table = self.0.borrow_mut();
        // A third of that name may have come while the second was asked.
        if table.values().any(|(other, _)| other.name == from.name && other.process != from.process) {
            return Err(Reply::Wait);
        }
        if table.insert(from.process, (from.clone(), node.network.now())).is_none_or(|(old, _)| old != *from) {
            node.wake();
        }
        Ok(())
    }
}

pub fn name_taken(holder: &MemberRecord) -> Reply {
    let MemberRecord { name, address, .. } = holder;
    Reply::Refused { why: format!("the process at {address} has the name `{name}`; give each its own ALLHANDS_NAME") }
}

/// Refuses `from` if it could not work with `other`.
pub fn check_fit(from: &MemberRecord, other: &MemberRecord) -> Result<(), Reply> {
    let (ours, theirs, name) = (&from.links, &other.links, &other.name);
    let why = if ours.peer_timeout != theirs.peer_timeout {
        let [ours, theirs] = [ours, theirs].map(|links| humantime::format_duration(links.peer_timeout));
        format!("it has a peer_timeout of {ours} and `{name}` of {theirs}; give all the same ALLHANDS_PEER_TIMEOUT")
    } else if !ours.endpoints.iter().any(|endpoint| theirs.address(&endpoint.backend).is_some()) {
        let [ours, theirs] =
            [ours, theirs].map(|it| Vec::from_iter(it.endpoints.iter().map(|it| &*it.backend)).join(","));
        format!(
            "it has the backends `{ours}` and `{name}` has `{theirs}`; give them one in common with ALLHANDS_TRANSPORTS"
        )
    } else if !ours.shares_host_with(theirs)
        && let Some(hidden) = [from, other].into_iter().find(|it| is_on_loopback(it))
    {
        let MemberRecord { name, address, .. } = hidden;
        format!(
            "`{name}` is at {address}, which other hosts cannot reach; give it ALLHANDS_INTERFACE or ALLHANDS_ADVERTISE"
        )
    } else {
        return Ok(());
    };
    Err(Reply::Refused { why })
}

fn is_on_loopback(record: &MemberRecord) -> bool {
    record.address.parse::<std::net::SocketAddr>().is_ok_and(|address| address.ip().to_canonical().is_loopback())
}
