//! The executor.

mod switchboard;

pub use self::switchboard::{Denial, NewLink, Seat, Switchboard, Unreachable};
