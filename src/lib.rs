//! MPI-style messages and collectives for async Rust.

mod bootstrap;
mod error;
mod launcher;
mod memory;
mod progress;
mod sync;
mod transport;
mod wire;

pub use self::{
    bootstrap::Builder,
    error::{Error, ErrorKind, Result},
    launcher::{Launcher, new_secret},
    memory::{Buffer, Data, Element, Payload, Target},
    transport::{Capabilities, backends},
};

/// A member's number in a communicator, from 0.
pub type Rank = usize;
/// A number of the sender's choice, by which a receive picks its message.
pub type Tag = u64;
