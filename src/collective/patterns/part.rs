//! Parts, and bundles that carry small ones whole and announce large ones.

use std::mem;

use crate::{
    Rank,
    collective::{Step, Team},
    memory::{Region, Span},
    wire::Wire,
};

/// Small parts lie at multiples of this in a bundle, so that they are aligned for any primitive.
const ALIGN: usize = 16;

/// What one rank gives another, as far as it has come.
pub enum Part {
    Here(Span),
    /// To come in a message of this length.
    Announced(usize),
    /// To come in a message of any length.
    Awaited,
    /// To come into this memory.
    Into(Region),
}

impl Default for Part {
    fn default() -> Self {
        Self::Here(Span::default())
    }
}

impl Part {
    pub fn len(&self) -> usize {
        match self {
            Self::Here(data) => data.len(),
            Self::Announced(len) => *len,
            Self::Awaited => 0,
            Self::Into(place) => place.len(),
        }
    }

    /// Empty unless it is here.
    pub fn data(&self) -> Span {
        if let Self::Here(data) = self { data.clone() } else { Span::default() }
    }

    /// The bytes of all `parts` but the one at `own`.
    pub fn len_of_others(parts: &[Self], own: usize) -> usize {
        let others = parts.iter().enumerate().filter(|&(index, _)| index != own);
        others.fold(0, |sum, (_, part)| part.len().saturating_add(sum))
    }

    /// Begins to receive it, unless it is here.
    pub fn fetch<'a>(&mut self, team: Team<'a>, from: Rank) -> Option<Step<'a>> {
        match self {
            Self::Here(_) => None,
            Self::Announced(len) => Some(team.receive_exactly(from, *len)),
            Self::Awaited => Some(team.receive(from)),
            Self::Into(place) => Some(team.receive_into(from, mem::take(place))),
        }
    }
}

/// A message of numbers and parts. A part stands as its length, and its bytes follow if they are at most `limit`.
pub struct Bundle {
    pub bytes: Vec<u8>,
    limit: usize,
}

impl Bundle {
    pub fn new(limit: usize) -> Self {
        Self { bytes: Vec::new(), limit }
    }

    pub fn push_number(&mut self, number: usize) {
        number.write(&mut self.bytes);
    }

    pub fn push(&mut self, part: &Part) {
        self.push_number(part.len());
        if part.len() <= self.limit {
            self.bytes.resize(self.bytes.len().next_multiple_of(ALIGN), 0);
            self.bytes.extend_from_slice(&part.data().packed());
        }
    }
}

/// Reads a [`Bundle`] in the order of its writing. Anything else gives `None`.
pub struct Unbundler {
    bundle: Span,
    limit: usize,
    at: usize,
}

impl Unbundler {
    pub fn new(bundle: Span, limit: usize) -> Self {
        Self { bundle, limit, at: 0 }
    }

    pub fn is_finished(&self) -> bool {
        self.at == self.bundle.len()
    }

    pub fn number(&mut self) -> Option<usize> {
        let number = usize::read(&mut self.bundle.get(self.at..)?).ok()?;
        self.at += size_of::<u64>();
        Some(number)
    }

    pub fn part(&mut self) -> Option<Part> {
        let len = self.number()?;
        if len > self.limit {
            return Some(Part::Announced(len));
        }
        let start = self.at.next_multiple_of(ALIGN);
        self.at = start.checked_add(len)?;
        (self.at <= self.bundle.len()).then(|| Part::Here(self.bundle.slice(start..self.at)))
    }
}
