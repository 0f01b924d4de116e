//! The errors that rank `own` gives for a rank that has gone.

use std::fmt;

use crate::{Error, ErrorKind, Rank, wire::Departure};

#[cold]
pub fn closed(own: Rank) -> Error {
    Error::new(ErrorKind::Closed, format!("rank {own} has shut down"))
}

#[cold]
pub fn left(own: Rank, rank: Rank) -> Error {
    Error::blaming(ErrorKind::PeerLeft, [rank], format!("rank {own} needs rank {rank}, which has left the job"))
}

pub fn failed(own: Rank, rank: Rank, reason: impl fmt::Display) -> Error {
    Error::blaming(ErrorKind::PeerFailed, [rank], format!("rank {own} needs rank {rank}, which has failed: {reason}"))
}

pub fn broke_protocol(own: Rank, rank: Rank, violation: impl fmt::Display) -> Error {
    Error::blaming(ErrorKind::Protocol, [rank], format!("rank {own} has cut rank {rank} off: {violation}"))
}

/// For a departure that another rank has told of.
pub fn reported(own: Rank, rank: Rank, how: Departure) -> Error {
    match how {
        Departure::Left => left(own, rank),
        Departure::Failed => failed(own, rank, "another rank lost its connection to it"),
        Departure::CutOff => {
            failed(own, rank, "it fell silent, or could not be understood, and another rank cut it off")
        }
    }
}

pub fn expulsion(own: Rank, by: Rank) -> String {
    format!(
        "rank {own} has been cut off from the job for good, as rank {by} counts it as failed; \
         if it was only stopped for a while, raise ALLHANDS_PEER_TIMEOUT"
    )
}
