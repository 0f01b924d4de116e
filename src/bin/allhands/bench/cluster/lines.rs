//! The lines that the benchmark and its members exchange, over standard input and output.

use std::fmt;

use rustix::time::{ClockId, clock_gettime};

/// In seconds, by a clock that all processes of a host share.
pub fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// Defines lines that consist of a variant's name and then its fields, between spaces.
macro_rules! lines {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident { $($field:ident: $type:ty),* },)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub enum $name {
            $($(#[$about])* $variant { $($field: $type),* },)*
        }

        impl $name {
            pub fn parse(line: &str) -> Option<Self> {
                let mut words = line.split(' ');
                match words.next()? {
                    $(stringify!($variant) => Some(Self::$variant { $($field: words.next()?.parse().ok()?),* }),)*
                    _ => None,
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                match self {
                    $(Self::$variant { $($field),* } => {
                        f.write_str(stringify!($variant))?;
                        $(write!(f, " {}", $field)?;)*
                    })*
                }
                Ok(())
            }
        }
    };
}

lines! {
    /// To a member.
    Order {
        Join {},
        Leave {},
        /// Report the gaps between the steps that committed since `from`, on either side of `middle`.
        Gaps { from: f64, middle: f64, to: f64 },
    }
}

lines! {
    /// From a member. Times are in seconds.
    Report {
        /// It waits for the order to join.
        Started {},
        /// The first step whose work ran in this epoch has committed.
        Committed { epoch: u64, size: usize, rank: usize, at: f64 },
        /// What one call of each takes.
        Calls { agree: f64, advance: f64 },
        /// The median gap, and the longest on either side.
        Gaps { usual: f64, before: f64, after: f64 },
        /// `share` is the most that a holder sent, over an equal part of the state.
        Received { seconds: f64, share: f64 },
    }
}
