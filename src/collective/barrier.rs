//! Dissemination: in round k each rank signals the rank 2^k ahead, and waits for the one 2^k behind.

use super::Ring;
use crate::protocol::{Fault, Round, Rounds};

pub struct Barrier {
    ring: Ring,
    distance: usize,
}

impl Barrier {
    pub fn new(ring: Ring) -> Self {
        Self { ring, distance: 1 }
    }
}

impl Rounds for Barrier {
    fn next(&mut self, _: &mut [u8]) -> Option<Round<'_>> {
        self.ring.round(self.distance, &[])
    }

    fn absorb(&mut self, _: &mut [u8], message: &[u8]) -> Result<(), Fault> {
        self.distance *= 2;
        Fault::unless_len(message, 0)
    }
}
