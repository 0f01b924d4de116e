//! A collective call, as ranks compare it.

use std::fmt;

use super::{OperatorName, wire_enum, wire_struct};
use crate::memory::ElementType;

wire_enum! {
    /// Which collective was called, with the arguments that all ranks must agree on. They are narrow, so that a
    /// small message fits a cache line with them.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Collective {
        0 => Barrier,
        1 => Allgather,
        2 => AllgatherInPlace { bytes: usize },
        3 => Broadcast { root: u32 },
        4 => BroadcastInPlace { root: u32, bytes: usize },
        5 => Gather { root: u32 },
        6 => Scatter { root: u32 },
        7 => Alltoall,
        8 => AlltoallInto { bytes: usize },
        9 => Allreduce { bytes: usize, operator: OperatorName },
        10 => Reduce { root: u32, bytes: usize, operator: OperatorName },
        11 => ReduceScatter { bytes: usize, operator: OperatorName },
        12 => Scan { bytes: usize, operator: OperatorName },
        13 => ExclusiveScan { bytes: usize, operator: OperatorName },
        14 => Split,
        15 => SplitByHost,
        16 => Window,
        17 => Expose,
        /// These two have an order of their own, and no message bears them.
        18 => Agree,
        19 => Shrink,
        20 => Shuffle,
        21 => BroadcastStream { root: u32 },
        22 => HandOver,
        /// No message bears this either.
        23 => Advance,
    }
}

impl Collective {
    pub fn makes_group(self) -> bool {
        matches!(self, Self::Split | Self::SplitByHost | Self::Shrink)
    }

    /// Whether it replaces its operand, in the caller's buffer, with its result.
    #[inline]
    pub fn overwrites_operand(self) -> bool {
        matches!(self, Self::Allreduce { .. } | Self::Scan { .. } | Self::ExclusiveScan { .. })
    }
}

wire_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Signature {
        pub collective: Collective,
        pub element: ElementType,
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        use Collective::*;
        let (name, bytes, operator, root) = match self.collective {
            Barrier => return f.write_str("barrier"),
            Agree => return f.write_str("agree"),
            Shrink => return f.write_str("shrink"),
            Advance => return f.write_str("advance"),
            HandOver => ("hand_over", None, None, None),
            Split => return f.write_str("split"),
            SplitByHost => return f.write_str("split_by_host"),
            Shuffle => ("shuffle", None, None, None),
            BroadcastStream { root } => ("a broadcast stream", None, None, Some(root)),
            Window => ("window", None, None, None),
            Expose => ("expose", None, None, None),
            Allgather => ("allgather", None, None, None),
            AllgatherInPlace { bytes } => ("allgather_in_place", Some(bytes), None, None),
            Broadcast { root } => ("broadcast", None, None, Some(root)),
            BroadcastInPlace { root, bytes } => ("broadcast_in_place", Some(bytes), None, Some(root)),
            Gather { root } => ("gather", None, None, Some(root)),
            Scatter { root } => ("scatter", None, None, Some(root)),
            Alltoall => ("alltoall", None, None, None),
            AlltoallInto { bytes } => ("alltoall_into", Some(bytes), None, None),
            Allreduce { bytes, operator } => ("allreduce", Some(bytes), Some(operator), None),
            Reduce { root, bytes, operator } => ("reduce", Some(bytes), Some(operator), Some(root)),
            ReduceScatter { bytes, operator } => ("reduce_scatter", Some(bytes), Some(operator), None),
            Scan { bytes, operator } => ("scan", Some(bytes), Some(operator), None),
            ExclusiveScan { bytes, operator } => ("exclusive_scan", Some(bytes), Some(operator), None),
        };
        match bytes {
            Some(bytes) => write!(f, "{name} on {bytes} bytes of {}", self.element)?,
            None => write!(f, "{name} of {}", self.element)?,
        }
        operator.map_or(Ok(()), |operator| write!(f, " by {operator}"))?;
        root.map_or(Ok(()), |root| write!(f, " with root {root}"))
    }
}
