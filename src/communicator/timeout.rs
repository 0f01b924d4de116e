//! What an operation says when its time has run out.

use std::time::Duration;

use crate::{
    Error, ErrorKind, Rank, Tag,
    protocol::Findings,
    wire::{CallId, Signature},
};

/// Long enough to open a link and hear back across a loaded cluster.
pub const INQUIRY_TIME: Duration = Duration::from_millis(250);

/// What an operation waits for. `None` is any.
#[derive(Clone, Copy)]
pub enum Purpose {
    Send { to: Rank, tag: Tag },
    Receive { from: Option<Rank>, tag: Option<Tag> },
    Exchange { to: Rank, from: Rank, tag: Tag },
    Collective { call: CallId, signature: Signature },
    Access { owner: Rank },
    Request { to: Rank, tag: Tag },
    Stream,
    Shutdown,
}

pub struct Timeout {
    pub limit: Duration,
    pub purpose: Purpose,
}

impl Timeout {
    fn error(&self, rank: Rank, mut absent: Vec<Rank>, waiting: &str) -> Error {
        absent.retain(|&absent| absent != rank);
        absent.sort_unstable();
        absent.dedup();
        let limit = humantime::format_duration(self.limit);
        Error::blaming(ErrorKind::Timeout, absent, format!("rank {rank} waited {limit} for {waiting}"))
    }

    /// `unfinished` tells that of the operation, and of its companion.
    pub fn of_messages(&self, rank: Rank, unfinished: [bool; 2]) -> Error {
        let send =
            |to, tag| (Some(to), format!("rank {to} to receive its message with tag {tag}, which stays on offer"));
        let receive = |from: Option<Rank>, tag: Option<Tag>| {
            let source = from.map_or("any rank".into(), |from| format!("rank {from}"));
            let tag = tag.map_or("any tag".into(), |tag| format!("tag {tag}"));
            (from, format!("a message from {source} with {tag}"))
        };
        let (absent, waiting) = match self.purpose {
            Purpose::Exchange { to, from, tag } if unfinished == [true; 2] => {
                let both = [receive(Some(from), Some(tag)).1, send(to, tag).1];
                return self.error(rank, vec![from, to], &both.join(", and for "));
            }
            Purpose::Exchange { to, tag, .. } if unfinished[1] => send(to, tag),
            // Both may have finished since the deadline passed.
            Purpose::Exchange { from, tag, .. } => receive(Some(from), Some(tag)),
            Purpose::Send { to, tag } => send(to, tag),
            Purpose::Receive { from, tag } => receive(from, tag),
            Purpose::Access { owner } => (Some(owner), format!("an access to the window of rank {owner}")),
            Purpose::Request { to, tag } => (Some(to), format!("rank {to} to answer its request with tag {tag}")),
            Purpose::Stream => (None, "a stream".into()),
            Purpose::Collective { .. } | Purpose::Shutdown => {
                (None, "other ranks to finish what it began; its shutdown goes on".into())
            }
        };
        self.error(rank, Vec::from_iter(absent), &waiting)
    }

    pub fn of_collective(&self, rank: Rank, findings: Findings) -> Error {
        let waiting = match self.purpose {
            Purpose::Collective { signature, .. } => format!("{signature}{findings}"),
            _ => findings.to_string(),
        };
        self.error(rank, [findings.absent, findings.silent].concat(), &waiting)
    }
}
