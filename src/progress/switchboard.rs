//! What the executor and whoever sets up its links know of each other.

use std::sync::Arc;

use tokio::sync::mpsc::UnboundedSender;

use super::Engine;
use crate::{
    Error, Rank,
    memory::Arena,
    protocol::Terms,
    transport::{Hub, Link},
    wire::Departure,
};

/// One rank's place in a job that has formed: all that its executor starts from.
pub struct Seat {
    pub rank: Rank,
    pub size: usize,
    pub arena: Arc<Arena>,
    /// The largest message to send before it is matched, if lower than a link's own. Zero sends none.
    pub eager_limit: Option<usize>,
    /// Whether this rank has to share its cores with other ranks, so that spinning would hold them up.
    pub crowded: bool,
    pub hosts: Hosts,
    /// Of the one backend that has such a thing.
    pub hub: Option<Arc<dyn Hub>>,
    /// Asks for a link to a rank. Dropping it ends the setting up of links.
    pub dials: UnboundedSender<Rank>,
}

/// Where the job's ranks run. The same on every rank.
#[derive(Clone, Debug)]
pub struct Hosts {
    /// A number for each rank's host.
    pub of_rank: Vec<usize>,
    /// Whether ranks on one host are linked by their memory.
    pub share_memory: bool,
}

/// A link whose far end has proved who it is.
pub struct NewLink {
    pub link: Box<dyn Link>,
    pub backend: &'static str,
    pub terms: Terms,
}

/// Why a rank could not be dialled.
pub enum Unreachable {
    /// It answered that it has shut down.
    Left,
    /// Nobody answers as that rank, for this reason.
    Gone(String),
    /// The fault is on this rank, which is out of descriptors for example.
    Local(Error),
}

/// Why a rank that dials is turned away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    /// This rank has shut down.
    Leaving,
    /// This rank knows the dialler to have departed, and it cannot come back.
    Departed(Departure),
}

/// The executor, as seen from where links are set up. No method blocks for long.
///
/// Each request on [`Seat::dials`] is answered by `opened` or `unreachable`, unless the rank has been `opened` already.
/// Each successful `admit` is followed by `opened` or `abandoned`. A rank is `opened` at most once.
pub trait Switchboard: Send + Sync + 'static {
    /// Whether `rank`, which has dialled and proved the secret, may have a link.
    fn admit(&self, rank: Rank) -> Result<(), Denial>;

    fn abandoned(&self, rank: Rank);

    fn opened(&self, rank: Rank, link: NewLink);

    fn unreachable(&self, rank: Rank, why: Unreachable);

    /// Joining failed or was given up, so nobody will use this executor. It should drop [`Seat::dials`] and end.
    fn close(&self);
}

impl Switchboard for Engine {
    fn admit(&self, rank: Rank) -> Result<(), Denial> {
        self.lock().protocol.admit(rank).map_err(|departure| departure.map_or(Denial::Leaving, Denial::Departed))
    }

    fn abandoned(&self, rank: Rank) {
        self.intervene(|core| core.protocol.link_abandoned(rank));
    }

    fn opened(&self, rank: Rank, NewLink { link, backend, terms }: NewLink) {
        self.intervene(|core| {
            if core.protocol.link_opened(rank, &*link, backend, terms) {
                tracing::debug!(rank = self.rank, peer = rank, backend, "link opened");
                if let Err(error) = core.ports.add(rank, link) {
                    core.protocol.link_failed(rank, &error);
                }
            }
        });
    }

    fn unreachable(&self, rank: Rank, why: Unreachable) {
        self.intervene(|core| match why {
            Unreachable::Left => core.protocol.dial_found_departure(rank, None),
            Unreachable::Gone(reason) => core.protocol.dial_found_departure(rank, Some(reason)),
            Unreachable::Local(error) => core.protocol.dial_failed(rank, &error),
        });
    }

    fn close(&self) {
        self.intervene(|core| {
            let shutdown = core.protocol.shutdown();
            core.protocol.abandon(shutdown);
        });
    }
}
