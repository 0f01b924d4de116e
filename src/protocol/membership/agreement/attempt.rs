//! An attempt to agree among the ranks of one view: two rounds of dissemination, with no leader.
//!
//! After the first round a rank holds the votes of all, and accepts them. After the second it knows that all have, and
//! decides. So a later view that shares a rank with this one starts from the same ballot, and can decide no other.

use crate::{
    Rank,
    wire::{Ballot, View, Wire},
};

/// An `AgreeStep` frame that has come.
#[derive(Clone, Copy)]
pub struct AgreeStep {
    pub from: Rank,
    pub view: View,
    pub step: u8,
    pub ballot: Ballot,
}

pub struct Attempt {
    pub view: View,
    /// As ranks of the job.
    members: Vec<Rank>,
    place: usize,
    pub step: u8,
    pub ballot: Ballot,
    /// This step's ballot has gone.
    pub has_sent: bool,
}

impl Attempt {
    /// `members` are those that remain of `size`, and `rank` is one of them.
    pub fn new(rank: Rank, members: Vec<Rank>, size: usize, ballot: Ballot) -> Self {
        let hash = *blake3::hash(&members.to_bytes()).as_bytes().first_chunk().expect("a hash is longer");
        let view = View { departed: (size - members.len()) as u32, hash };
        let place = members.iter().position(|&member| member == rank).expect("a rank never departs from itself");
        let mut attempt = Self { view, members, place, step: 0, ballot, has_sent: false };
        attempt.accept_if_whole();
        attempt
    }

    fn steps_per_round(&self) -> u8 {
        self.members.len().next_power_of_two().ilog2() as u8
    }

    fn accept_if_whole(&mut self) {
        if self.step == self.steps_per_round() {
            self.ballot.accepted.get_or_insert(self.view.departed);
        }
    }

    pub fn has_accepted(&self) -> bool {
        self.step >= self.steps_per_round()
    }

    /// Whom this step sends to, and whom it hears from. `None` once the ballot is decided.
    pub fn partners(&self) -> Option<[Rank; 2]> {
        let (steps, size) = (self.steps_per_round(), self.members.len());
        let distance = (self.step < 2 * steps).then(|| 1 << (self.step % steps))?;
        Some([distance, size - distance].map(|ahead| self.members[(self.place + ahead) % size]))
    }

    pub fn awaits(&self, step: &AgreeStep) -> bool {
        (step.view, step.step) == (self.view, self.step) && self.partners().is_some_and(|[_, from]| from == step.from)
    }

    pub fn absorb(&mut self, ballot: Ballot) {
        (self.ballot, self.step, self.has_sent) = (self.ballot.merge(ballot), self.step + 1, false);
        self.accept_if_whole();
    }
}
