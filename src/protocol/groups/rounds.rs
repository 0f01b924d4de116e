//! Collectives of small messages, as state machines that the executor steps through.
//!
//! A collective that is an `async fn` leaves the executor's lock and takes it again at every step, which costs more
//! than a small message does. One that is a series of [`Rounds`] goes straight from each message to the next.

use crate::{Error, Rank, wire::Signature};

/// An algorithm that works within one buffer, and in each round sends a message and then receives one.
///
/// The executor itself runs only one whose methods are quick, and run none of the user's code.
pub trait Rounds: Send {
    /// Begins the next round, or returns `None` now and from then on.
    fn next<'a>(&'a mut self, buffer: &'a mut [u8]) -> Option<Round<'a>>;

    /// Takes in the round's message.
    fn absorb(&mut self, buffer: &mut [u8], message: &[u8]) -> Result<(), Fault>;
}

pub enum Fault {
    /// The algorithm cannot have sent this message.
    Garbled,
    Operator(Error),
}

impl Fault {
    pub fn unless_len(message: &[u8], len: usize) -> Result<(), Self> {
        if message.len() == len { Ok(()) } else { Err(Self::Garbled) }
    }

    #[cold]
    pub fn into_error(self, from: Rank, signature: Signature) -> Error {
        match self {
            Self::Garbled => Error::garbled(from, signature),
            Self::Operator(error) => error,
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Operator(error)
    }
}

pub struct Round<'a> {
    pub send: Option<(Rank, &'a [u8])>,
    pub from: Option<Rank>,
}
