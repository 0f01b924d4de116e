//! The words for ranks: numbers in a job, and names in a cluster.

use super::fold::Phrase;
use crate::{Rank, error::Ranks, wire::report::Roll};

/// No more of either fit a line.
const MOST_RANGES: usize = 8;
const MOST_NAMES: usize = 6;

#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub size: usize,
    /// Only of a cluster.
    pub roll: Option<&'a Roll>,
}

impl<'a> Names<'a> {
    pub fn noun(self) -> &'static str {
        if self.roll.is_some() { "member" } else { "rank" }
    }

    /// As the user gave it.
    pub fn bare(self, rank: Rank) -> Option<&'a str> {
        self.roll?.names.get(rank).map(String::as_str)
    }

    /// `rank 3`, or ``member `a` ``.
    pub fn one(self, rank: Rank) -> String {
        match (self.roll, self.bare(rank)) {
            (None, _) => format!("rank {rank}"),
            (_, Some(name)) if rank < self.size => format!("member `{name}`"),
            // It may have the name of a member whose place it is to take.
            (_, Some(name)) => format!("`{name}` (not in this epoch)"),
            (_, None) => "a process that is not in this epoch".into(),
        }
    }

    /// Ascending ranks, with no more than fit a line.
    pub fn some(self, ranks: &[Rank]) -> String {
        let (shown, list) = match (self.roll, ranks) {
            (None, _) => {
                let shown = ranks.chunk_by(|rank, next| rank + 1 == *next).take(MOST_RANGES).map(<[_]>::len).sum();
                (shown, Ranks(&ranks[..shown]).to_string())
            }
            (_, &[only]) => (1, self.one(only)),
            _ if ranks.len() == self.size && self.size > MOST_NAMES => {
                (self.size, format!("all {} members", self.size))
            }
            _ => {
                let quoted = |&rank: &Rank| format!("`{}`", self.bare(rank).unwrap_or_default());
                let names = Vec::from_iter(ranks.iter().take(MOST_NAMES).map(quoted));
                (names.len(), format!("members {}", names.join(", ")))
            }
        };
        if shown < ranks.len() { format!("{list} and {} more", ranks.len() - shown) } else { list }
    }

    /// `Rank 3 waits`, or `Ranks 3-5 wait`.
    pub fn subject(self, ranks: &[Rank], one: &str, many: &str) -> String {
        capital(format!("{} {}", self.some(ranks), if ranks.len() == 1 { one } else { many }))
    }

    /// Words around `peer`. A job's rank that does not exist is left out.
    pub fn around(self, before: &str, peer: Option<Rank>, after: String) -> Phrase {
        let (before, peer) = match peer {
            Some(peer) if peer < self.size => (before.into(), Some((peer, self.one(peer)))),
            Some(other) if self.roll.is_some() => (format!("{before}{}", self.one(other)), None),
            _ => (before.into(), None),
        };
        Phrase { before, peer, after, summary: String::new() }
    }
}

pub fn capital(mut text: String) -> String {
    text.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
    text
}
