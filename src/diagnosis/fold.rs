//! Says once what many ranks have in common.

use std::{collections::BTreeMap, fmt, time::Duration};

use super::names::Names;
use crate::Rank;

/// Fewer ranks are clearer each with its own peer than all with a peer at some distance.
const FEWEST_ALIKE: usize = 5;

/// Words around the name of a rank.
#[derive(Clone, Debug)]
pub struct Phrase {
    pub before: String,
    /// With the words for it.
    pub peer: Option<(Rank, String)>,
    pub after: String,
    /// Stands in for `after` where that would make too many lines.
    pub summary: String,
}

impl fmt::Display for Phrase {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let peer = self.peer.as_ref().map_or("", |(_, name)| name);
        write!(f, "{}{peer}{}", self.before, self.after)
    }
}

pub struct Item {
    pub rank: Rank,
    pub phrase: Phrase,
    pub age: Duration,
}

pub struct Fold {
    /// In ascending order.
    pub ranks: Vec<Rank>,
    pub text: String,
    pub items: usize,
    pub oldest: Duration,
}

/// Folds items, which are in rank order, as finely as makes no more than `most` lines. It may make more.
pub fn fold(items: &[Item], names: Names, most: usize) -> Vec<Fold> {
    let (size, rank) = (names.size, names.noun());
    let at_distance = |item: &Item, peer: Rank| match (peer + size - item.rank) % size {
        0 => "itself".into(),
        1 => format!("the next {rank}"),
        ahead if ahead == size - 1 => format!("the previous {rank}"),
        ahead if ahead <= size / 2 => format!("the {rank} {ahead} ahead"),
        ahead => format!("the {rank} {} behind", size - ahead),
    };
    // Each gives an item's text with its peer by number, and by distance.
    let texts = |item: &Item, after: &str| {
        let Phrase { before, peer, .. } = &item.phrase;
        let names = peer.clone().map_or_else(Default::default, |(peer, name)| [name, at_distance(item, peer)]);
        names.map(|name| format!("{before}{name}{after}"))
    };
    let exact = |item: &Item| texts(item, &item.phrase.after);
    let rough = |item: &Item| texts(item, &item.phrase.summary);
    let roughest = |item: &Item| {
        let Phrase { before, peer, summary, .. } = &item.phrase;
        let peers = if peer.is_some() { format!("various {rank}s") } else { String::new() };
        [(); 2].map(|()| format!("{before}{peers}{summary}"))
    };
    let mut folds = Vec::new();
    for texts in [&exact as &dyn Fn(&Item) -> [String; 2], &rough, &roughest] {
        folds = fold_by(items, texts);
        if folds.len() <= most {
            break;
        }
    }
    folds
}

fn fold_by(items: &[Item], texts: &dyn Fn(&Item) -> [String; 2]) -> Vec<Fold> {
    let texts = Vec::from_iter(items.iter().map(texts));
    let mut counts = BTreeMap::<&str, usize>::new();
    texts.iter().flatten().for_each(|text| *counts.entry(text).or_default() += 1);
    let mut alike = BTreeMap::<&str, Vec<&Item>>::new();
    for (item, [by_number, by_distance]) in items.iter().zip(&texts) {
        let is_pattern = counts[&**by_distance] >= FEWEST_ALIKE.max(counts[&**by_number] + 1);
        alike.entry(if is_pattern { by_distance } else { by_number }).or_default().push(item);
    }
    let mut folds = Vec::from_iter(alike.into_iter().map(|(text, items)| {
        let mut ranks = Vec::from_iter(items.iter().map(|item| item.rank));
        ranks.dedup();
        let oldest = items.iter().map(|item| item.age).max().unwrap_or_default();
        // What is said of one item may as well be exact.
        let text = if let [only] = items[..] { only.phrase.to_string() } else { text.into() };
        Fold { ranks, text, items: items.len(), oldest }
    }));
    folds.sort_by_key(|fold| fold.ranks[0]);
    folds
}
