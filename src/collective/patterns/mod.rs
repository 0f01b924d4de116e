//! Ways of moving data among a team that several collectives share.

mod chain;
mod exchange;
mod flow;
mod lanes;
mod part;
mod pipeline;
mod route;
mod slices;
mod spread;
mod tree;

pub use self::{
    chain::chain,
    exchange::{PEERS_AT_ONCE, exchange},
    flow::{Inflow, Outflow, Source, in_stripes},
    lanes::{Slots, side_by_side},
    part::{Bundle, Part, Unbundler},
    pipeline::{pieces, whole_elements},
    route::by_bruck,
    slices::{Keepers, Operands, reduce_slices, slice_of},
    spread::spread,
    tree::Tree,
};
