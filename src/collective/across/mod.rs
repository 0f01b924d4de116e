//! Collectives among ranks on several hosts, where a host's one link to the network is what is scarce.
//!
//! The last rank of each host is its *leader*, and the others are its *followers*. What all ranks of a host need enters it
//! once, through the leader, and their operands leave it as one. Long data goes in pieces that are short enough to be
//! eager, so that none waits for a round trip, and the work within a host goes on meanwhile.

mod allgather;
mod broadcast;
mod exchange;
mod partials;
mod preamble;
mod reduce;
mod route;
mod short;
mod spread;
mod tiers;

pub use self::{
    allgather::{allgather, allgather_in_place},
    broadcast::{broadcast, broadcast_in_place},
    exchange::exchange,
    preamble::barrier,
    reduce::{allreduce, reduce},
    route::{Relays, route},
    short::{allreduce_whole, scan_whole},
    tiers::{Across, Tiers},
};
use self::{preamble::Preamble, spread::Spread};
