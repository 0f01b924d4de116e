//! Ways of moving data among a team that several collectives share.

mod chain;
mod exchange;
mod part;
mod pipeline;
mod route;
mod slices;
mod spread;
mod tree;

pub use self::{
    chain::chain,
    exchange::exchange,
    part::{Bundle, Part, Unbundler},
    pipeline::{pieces, whole_elements},
    route::route,
    slices::{Keepers, Operands, reduce_slices, slice_of},
    spread::{spread, spread_across_hosts},
    tree::Tree,
};
