//! What an operation says when its time has run out.

use std::time::Duration;

use crate::{
    Error, ErrorKind, Rank, Tag,
    protocol::Findings,
    wire::{CallId, Signature},
};

/// Long enough to open a link and hear back across a loaded cluster.
pub const INQUIRY_TIME: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub enum Purpose {
    Send {
        to: Rank,
        tag: Tag,
    },
    /// `None` is any.
    Receive {
        from: Option<Rank>,
        tag: Option<Tag>,
    },
    Exchange {
        to: Rank,
        from: Rank,
        tag: Tag,
    },
    Collective {
        call: CallId,
        signature: Signature,
    },
    Access {
        owner: Rank,
    },
    Request {
        to: Rank,
        tag: Tag,
    },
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
        let (absent, waits): (Vec<_>, Vec<_>) = match self.purpose {
            Purpose::Send { to, tag } => vec![send(to, tag)],
            Purpose::Receive { from, tag } => vec![receive(from, tag)],
            Purpose::Exchange { to, from, tag } => {
                // Both may have finished since the deadline passed.
                let halves =
                    [(unfinished[0] || !unfinished[1], receive(Some(from), Some(tag))), (unfinished[1], send(to, tag))];
                halves.into_iter().filter(|(unfinished, _)| *unfinished).map(|(_, half)| half).collect()
            }
            Purpose::Access { owner } => vec![(Some(owner), format!("an access to the window of rank {owner}"))],
            Purpose::Request { to, tag } => vec![(Some(to), format!("rank {to} to answer its request with tag {tag}"))],
            Purpose::Stream => vec![(None, "a stream".into())],
            Purpose::Collective { .. } | Purpose::Shutdown => {
                vec![(None, "other ranks to finish what it began; its shutdown goes on".into())]
            }
        }
        .into_iter()
        .unzip();
        self.error(rank, absent.into_iter().flatten().collect(), &waits.join(", and for "))
    }

    pub fn of_collective(&self, rank: Rank, findings: Findings) -> Error {
        let waiting = match self.purpose {
            Purpose::Collective { signature, .. } => format!("{signature}{findings}"),
            _ => findings.to_string(),
        };
        self.error(rank, [findings.absent, findings.silent].concat(), &waiting)
    }
}
