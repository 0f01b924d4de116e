//! A small reduction of 16-bit floats: the usual rounds on a copy in `f32`, which is rounded once at the end.

use crate::{
    op::{Operator, Widening},
    protocol::{Fault, Round, Rounds},
};

/// Rounds that reduce their buffer.
pub trait Reduction: Rounds {
    /// Whether it has absorbed its last message.
    fn has_result(&self) -> bool;
}

pub struct Widened<R> {
    rounds: R,
    partial: Vec<u8>,
    widening: Widening,
}

impl<R> Widened<R> {
    /// `rounds` is given the copy, and the operator for it.
    pub(super) fn new(widening: Widening, buffer: &[u8], rounds: impl FnOnce(&[u8], Operator) -> R) -> Self {
        let partial = widening.widened(buffer);
        Self { rounds: rounds(&partial, widening.wide_operator()), partial, widening }
    }
}

impl<R: Reduction> Rounds for Widened<R> {
    fn next<'a>(&'a mut self, _: &'a mut [u8]) -> Option<Round<'a>> {
        self.rounds.next(&mut self.partial)
    }

    fn absorb(&mut self, buffer: &mut [u8], message: &[u8]) -> Result<(), Fault> {
        self.rounds.absorb(&mut self.partial, message)?;
        if self.rounds.has_result() {
            self.widening.round(&self.partial, buffer);
        }
        Ok(())
    }
}
