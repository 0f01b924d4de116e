//! The errors that rank `own` gives for a rank that has gone.

use std::fmt;

use crate::{Error, ErrorKind, Rank, error::Ranks, wire::Departure};

#[cold]
pub fn closed(own: Rank) -> Error {
    Error::new(ErrorKind::Closed, format!("rank {own} has shut down"))
}

#[cold]
pub fn left(own: Rank, rank: Rank) -> Error {
    Error::blaming(ErrorKind::PeerLeft, [rank], format!("rank {own} needs rank {rank}, which has left the job"))
}

#[cold]
pub fn cancelled(by: Rank) -> Error {
    Error::blaming(ErrorKind::Cancelled, [by], format!("rank {by} gave the operation up"))
}

#[cold]
pub fn epoch_ended() -> Error {
    Error::new(ErrorKind::Revoked, "the epoch of this communicator has ended; go on in the one that `advance` gives")
}

pub fn failed(own: Rank, rank: Rank, reason: impl fmt::Display) -> Error {
    Error::blaming(ErrorKind::PeerFailed, [rank], format!("rank {own} needs rank {rank}, which has failed: {reason}"))
}

/// The word that this rank is put out may not have fitted into a full link, or may be on its way over another.
pub fn lost_while_suspended(own: Rank, rank: Rank, error: impl fmt::Display) -> Error {
    let what = format!("rank {own} was suspended, and has probably been put out of the job");
    Error::blaming(ErrorKind::PeerFailed, [rank], format!("{what}: its link to rank {rank} has ended ({error})"))
}

/// For a receive from any of `others`, which are all gone.
pub fn nobody_left(own: Rank, others: Vec<Rank>, mut failed: Vec<Rank>) -> Error {
    failed.sort_unstable();
    let message = format!("rank {own} waits for a message from any rank, but every other is gone");
    match Ranks(&failed).to_string() {
        _ if failed.is_empty() => Error::blaming(ErrorKind::PeerLeft, others, message),
        names => Error::blaming(ErrorKind::PeerFailed, failed, format!("{message}; {names} failed")),
    }
}

pub fn broke_protocol(own: Rank, rank: Rank, violation: impl fmt::Display) -> Error {
    Error::blaming(ErrorKind::Protocol, [rank], format!("rank {own} has cut rank {rank} off: {violation}"))
}

/// For a departure that another rank has told of.
pub fn reported(own: Rank, rank: Rank, how: Departure) -> Error {
    match how {
        Departure::Left => left(own, rank),
        Departure::Failed | Departure::Lost => failed(own, rank, "another rank lost its connection to it"),
        Departure::CutOff | Departure::ExitedLater => {
            failed(own, rank, "it fell silent, or could not be understood, and another rank cut it off")
        }
    }
}

/// Rank `own` has failed in the eyes of the others, so it names itself. `by` is the first that told it so.
pub fn put_out(own: Rank, by: Option<Rank>) -> Error {
    let how = by
        .map_or("it was silent for longer than the others wait".into(), |by| format!("rank {by} counts it as failed"));
    let advice = "if it was only stopped for a while, raise ALLHANDS_PEER_TIMEOUT";
    Error::blaming(
        ErrorKind::PeerFailed,
        [own],
        format!("rank {own} has been put out of the job, cut off for good, as {how}; {advice}"),
    )
}
