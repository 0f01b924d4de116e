//! What travels between ranks, byte for byte. `docs/wire-format.md` lists the frames.
//!
//! Everything is little-endian and has a fixed width, the same in every build.

mod address_record;
mod agreement;
pub mod cluster;
mod codec;
mod compression;
mod envelope;
mod frame;
mod operator;
pub mod report;
mod request;
mod signature;
#[cfg(test)]
mod tests;

pub(crate) use self::codec::{wire_enum, wire_struct};
pub use self::{
    address_record::{AddressRecord, Endpoint},
    agreement::{Ballot, Outcome, View},
    codec::{Malformed, Output, Wire},
    compression::{Codec, Compression, CompressionPolicy},
    envelope::{Answer, CallId, Envelope, GroupId, Role, ScopeId},
    frame::{
        Cause, Departure, Extent, Frame, Header, Location, MAX_HEADER, Offer, Party, Refusal, RemoteAddress, ScopeEnd,
        Source, TransferId,
    },
    operator::OperatorName,
    request::{Rejection, Verb},
    signature::{Collective, Signature},
};

/// The newest that this build speaks. Raise it with any change to a frame, a record or the handshake.
pub const VERSION: u16 = 13;
/// Ranks work together only if they have a version in common.
pub const OLDEST_VERSION: u16 = 13;
/// A bit for each addition that two ends use only if both have it. There is none so far.
pub const FEATURES: u64 = 0;
