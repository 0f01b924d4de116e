//! Tells the child of a rank from the child of a wrapper, such as a shell script. Both inherit a rank's variables.
//!
//! A process that joins marks itself with the place in a job that its variables give. A descendant which finds the
//! mark of its own place on an ancestor was not launched into that job. One that was given other variables was.

use std::{iter, process};

use super::{Builder, rendezvous::Location};
use crate::sys::{host, process_mark};

impl Builder {
    /// A hash of the rank, the size and the job that these settings name.
    pub(super) fn place(&self) -> u64 {
        let launch = self.launch();
        let rank = self.rank.or(launch.and_then(|launch| launch.rank.clone().ok()));
        let size = self.size.or(launch.and_then(|launch| launch.size.clone()?.ok()));
        let location = self.rendezvous.as_ref().or(launch.map(|launch| &launch.location));
        let location = location.and_then(|location| location.as_ref().ok()).map(Location::to_string);
        let hash = blake3::hash(format!("{:?}", (rank, size, location, launch.map(|launch| &launch.id))).as_bytes());
        u64::from_le_bytes(hash.as_bytes().as_chunks().0[0])
    }

    /// The mark outlasts the job, since a rank may as well start a child after it has shut down.
    pub(super) fn take_place(&self) {
        self.inherited_place.into_iter().for_each(process_mark::set);
    }

    pub(crate) fn is_place_taken_by_an_ancestor(&self) -> bool {
        let mut ancestors = iter::successors(Some(process::id()), |&pid| host::parent_of(pid)).skip(1);
        let place = self.inherited_place.filter(|&place| place == self.place());
        place.is_some_and(|place| ancestors.any(|pid| process_mark::is_on(pid, place)))
    }
}
