//! MPI-style messages and collectives for async Rust, over shared memory, TCP and libfabric.
//!
//! The processes of a *job* are its *ranks*. Each gets a [`Communicator`] from [`join`], and every verb of that returns
//! an [`Operation`]: a future that has begun already, and works on any executor. For processes that come and go, there is
//! a [`Cluster`].
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> allhands::Result<()> {
//! async fn rank_main(world: allhands::Communicator) -> allhands::Result<()> {
//!     let part = vec![world.rank() as u32; 1 + world.rank()];
//!     let parts = world.allgather(part).await?;
//!     assert_eq!(parts[2], [2, 2, 2]);
//!     world.shutdown().await
//! }
//!
//! // Three ranks inside this process. With `allhands::join_or_spawn(3)` each would be a process.
//! futures::future::try_join_all(allhands::local(3).await?.into_iter().map(rank_main)).await?;
//! # Ok(())
//! # }
//! ```

#![deny(unsafe_code)]
// Much of `memory` and `transport` serves only shared memory.
#![cfg_attr(any(not(target_os = "linux"), allhands_portable), allow(dead_code, unused_imports))]

// The simulator shares its serial reference with the integration tests.
#[cfg(test)]
extern crate self as allhands;

mod bootstrap;
mod cluster;
mod collective;
mod communicator;
mod diagnosis;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod launcher;
#[allow(unsafe_code)]
mod memory;
pub mod op;
mod progress;
mod protocol;
#[cfg(test)]
mod simulator;
mod sync;
mod sys;
#[allow(unsafe_code)]
mod transport;
mod trial;
mod wire;

pub use self::{
    bootstrap::{Builder, Inspector},
    communicator::{
        Any, Cluster, Communicator, Epoch, Failures, Key, Member, Message, Operation, ReadWindow, Reader, Requests,
        Responder, Select, ShuffleReceiver, ShuffleSender, Status, Window, Writer, fault, join, join_cluster,
        join_or_spawn, local, local_cluster,
    },
    diagnosis::Diagnosis,
    error::{Error, ErrorKind, Result},
    launcher::{Launcher, Restart, new_secret},
    memory::{Buffer, Data, Element, Layout, Payload, Strided, Target},
    protocol::{LinkStats, Paths, Progress, Stats},
    transport::{Capabilities, backends, custom as backend},
    wire::Compression,
};

/// A member's number in a communicator, from 0.
pub type Rank = usize;
/// A number of the sender's choice, by which a receive picks its message.
pub type Tag = u64;

/// The code in the manual compiles.
#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/guide.md"), include_str!("../docs/failures.md"))]
#[doc = concat!(include_str!("../docs/giving-up.md"), include_str!("../docs/monitoring.md"))]
#[doc = include_str!("../docs/clusters.md")]
#[cfg_attr(feature = "arrow", doc = include_str!("../docs/arrow.md"))]
struct Manual;
