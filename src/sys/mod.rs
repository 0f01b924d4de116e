//! The system calls that differ between kernels: the poller, the clock, and facts about the host.

mod poller;

pub use self::poller::{Poller, Timer};
