//! What can be timed.

use std::{fmt, str::FromStr};

use bytesize::ByteSize;
use clap::ValueEnum;

/// How many messages of a stream are under way at once.
pub const WINDOW: usize = 32;

/// The bytes of each block of a strided message, and of each gap.
pub const BLOCK: usize = 64;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Op {
    /// A message from rank 0 to rank 1 and back; the time of one way
    Pingpong,
    /// As pingpong, writing each message before it leaves and reading it when it arrives
    Handoff,
    /// 32 messages at once from rank 0 to rank 1; the time of one
    Stream,
    /// As pingpong, of every other 64 bytes of a buffer at both ends
    Strided,
    /// Each rank sends to the next and receives from the one before
    Sendrecv,
    /// Every rank waits for every other
    Barrier,
    /// BYTES from each rank in turn to all others; the time of one
    Broadcast,
    /// BYTES from each rank to every other
    Allgather,
    /// As allgather, writing the rank's own part before and reading every part after
    Allhandoff,
    /// A sum of BYTES of f32, in place
    Allreduce,
    /// A sum of f32, of which each rank gets BYTES
    #[value(name = "reduce_scatter", alias = "reduce-scatter")]
    ReduceScatter,
    /// Other BYTES from each rank to every other
    Alltoall,
    /// Rank 0 reads the window of rank 1
    Get,
    /// Rank 0 writes the window of rank 1
    Put,
    /// BYTES through a `writer` from rank 0 to rank 1. Only at a size that you give, like the next two
    Writer,
    /// BYTES through a `broadcast_writer` from rank 0 to all others
    #[value(name = "broadcast_writer", alias = "broadcast-writer")]
    BroadcastWriter,
    /// BYTES from each rank to every other, through a `shuffle`
    Shuffle,
}

impl Op {
    fn usual_sizes(self) -> &'static [usize] {
        match self {
            Self::Pingpong | Self::Allgather | Self::Allreduce => &[8, KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB],
            Self::Handoff | Self::Allhandoff => &[64 * KIB, MIB, 16 * MIB, 128 * MIB],
            Self::Stream => &[8, KIB, 64 * KIB, MIB],
            Self::Sendrecv | Self::Get | Self::Put => &[8, 64 * KIB, 16 * MIB],
            Self::Broadcast | Self::Alltoall => &[8, 64 * KIB, MIB, 16 * MIB],
            Self::ReduceScatter | Self::Strided => &[64 * KIB, 16 * MIB],
            Self::Barrier => &[0],
            Self::Writer | Self::BroadcastWriter | Self::Shuffle => &[],
        }
    }

    pub fn cases(self, bytes: Option<usize>) -> Vec<Case> {
        let sizes = if bytes.is_some() { bytes.as_slice() } else { self.usual_sizes() };
        sizes.iter().map(|&bytes| Case { op: self, bytes }).collect()
    }

    /// How many transfers one call counts as.
    pub fn transfers(self, ranks: usize) -> usize {
        match self {
            Self::Pingpong | Self::Handoff | Self::Strided => 2,
            Self::Stream => WINDOW,
            Self::Broadcast => ranks,
            _ => 1,
        }
    }

    /// Whether a call writes what it sends and reads what it receives.
    pub fn touches_data(self) -> bool {
        matches!(self, Self::Handoff | Self::Allhandoff)
    }

    /// Whether a rank receives a part from every other.
    pub fn gathers(self) -> bool {
        matches!(self, Self::Allgather | Self::Allhandoff | Self::ReduceScatter | Self::Alltoall | Self::Shuffle)
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::Allreduce | Self::ReduceScatter)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

pub fn help() -> String {
    let describe = |op: &Op| Some(format!("\n{op:<18}{}", op.to_possible_value()?.get_help()?));
    let ops: String = Op::value_variants().iter().filter_map(describe).collect();
    format!(
        "What to time, such as `allgather` or `pingpong:64KiB`. By default, every operation at its usual sizes\n{ops}"
    )
}

#[derive(Clone, Copy)]
pub struct Case {
    pub op: Op,
    pub bytes: usize,
}

/// An operation, at one size or at its usual ones.
#[derive(Clone)]
pub struct Selection(pub Vec<Case>);

impl FromStr for Selection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, bytes) = text.split_once(':').map_or((text, None), |(name, bytes)| (name, Some(bytes.trim())));
        let op = Op::from_str(name.trim(), true).map_err(|_| {
            let names: Vec<_> = Op::value_variants().iter().map(Op::to_string).collect();
            format!("no such operation; choose from {}", names.join(", "))
        })?;
        let bytes = bytes.map(ByteSize::from_str).transpose().map_err(|_| "give a size such as `4096` or `64KiB`")?;
        match bytes.map(|bytes| bytes.as_u64() as usize) {
            Some(1..) if op == Op::Barrier => Err("a barrier carries no bytes; leave the size out".into()),
            Some(bytes) if op.reduces() && !bytes.is_multiple_of(size_of::<f32>()) => {
                Err("the elements are f32; give a multiple of 4".into())
            }
            Some(bytes) if op == Op::Strided && !bytes.is_multiple_of(BLOCK) => {
                Err(format!("the blocks have {BLOCK} bytes; give a multiple of that"))
            }
            None if op.usual_sizes().is_empty() => Err(format!("give a size, as in `{op}:256MiB`")),
            bytes => Ok(Self(op.cases(bytes))),
        }
    }
}
