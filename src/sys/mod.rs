//! The system calls that differ between kernels: the poller, the clock, and facts about the host.

pub mod cgroup;
pub mod clock;
pub mod host;
mod poller;
pub mod presence;
#[allow(unsafe_code)]
pub mod process_mark;

pub use self::poller::{Poller, Timer};
