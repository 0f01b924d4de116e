//! Streams and shuffles, made of *pipes*: parts in order from one rank's [`Outlet`](outlet::Outlet) to another's
//! [`Inlet`](inlet::Inlet).
//!
//! A pipe begins with a message that names it, and that pairs its ends in call order as any message does. All else goes
//! in a scope made from that name: parts one way, and credit for them in its reverse. Each direction ends with
//! exactly one last message. An end that stops early leaves a background task to discard what comes before that, so
//! nothing of a pipe remains.
//!
//! The parts of a broadcast stream across hosts go by a [`relay`] instead, and only their credit by its pipes.

mod inlet;
mod monitor;
mod outlet;
mod reader;
mod refunds;
mod relay;
mod route;
mod shuffle;
mod writer;

use std::task::{Context, Poll};

use futures::{FutureExt, future::Shared};

use self::route::Route;
pub use self::{
    reader::Reader,
    shuffle::{ShuffleReceiver, ShuffleSender},
    writer::Writer,
};
use super::{Communicator, Operation, calls, operation};
use crate::{
    Element, Error, Rank, Result, Tag,
    wire::{Collective, Wire},
};

// The kinds of message within a pipe. They are part of the wire format.
/// A part, or in reverse some credit. Any other kind is the last of its direction.
const MORE: Tag = 0;
/// The stream is whole, or in reverse, its reader takes no more.
const END: Tag = 1;
const CUT: Tag = 2;
/// A relay can get no more parts.
const LOST: Tag = 3;
/// A tag is a kind, plus this times the number of parts before it, so a lost part shows. In reverse it counts those taken.
const KINDS: Tag = 4;

/// However long its parts are, this many may be under way without credit.
const FEWEST_PARTS: usize = 8;

/// One of the ways to poll an outlet.
type Step = fn(&mut outlet::Outlet, &mut Context) -> Poll<Result<()>>;

/// The number that a message of a pipe holds.
fn number_in(bytes: &[u8], from: Rank) -> Result<u64> {
    u64::from_bytes(bytes).map_err(|_| Error::garbled(from, "a stream"))
}

/// The collective in which the ranks compare their calls, before any part goes. Both halves of a shuffle await it.
type StartBarrier = Shared<Operation<()>>;

impl Communicator {
    fn start_barrier<T: Element>(&self, collective: Result<Collective>) -> StartBarrier {
        match collective.and_then(calls::signature::<T>) {
            Ok(signature) => self.barrier_as(signature),
            Err(error) => self.refuse(error, None, operation::unit),
        }
        // Its pipes tell the other ranks of an end that is dropped, and stay in step by themselves.
        .finish_on_drop()
        .shared()
    }
}
