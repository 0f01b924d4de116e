//! Many ordered queues in one table.

use std::{collections::hash_map::Entry, hash::Hash};

use rustc_hash::FxHashMap;
use slab::Slab;

/// Where an item stands, for taking it out of the middle of its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place(usize);

/// A queue for each key. An empty queue costs nothing, and steady use allocates nothing.
pub struct Lists<K, V> {
    heads: FxHashMap<K, usize>,
    nodes: Slab<Node<K, V>>,
}

/// Each queue is a circle, so the node before its head is its tail.
struct Node<K, V> {
    key: K,
    order: u64,
    value: V,
    previous: usize,
    next: usize,
}

impl<K, V> Default for Lists<K, V> {
    fn default() -> Self {
        Self { heads: FxHashMap::default(), nodes: Slab::new() }
    }
}

impl<K: Copy + Eq + Hash, V: Copy> Lists<K, V> {
    /// Inserts by `order`. It takes constant time at the back, and little near the front.
    #[inline]
    pub fn insert(&mut self, key: K, order: u64, value: V) -> Place {
        let new = self.nodes.vacant_key();
        self.nodes.insert(Node { key, order, value, previous: new, next: new });
        let head = match self.heads.entry(key) {
            Entry::Occupied(head) => head.into_mut(),
            Entry::Vacant(empty) => return Place(*empty.insert(new)),
        };
        let mut next = *head;
        if order < self.nodes[self.nodes[next].previous].order {
            while self.nodes[next].order <= order {
                next = self.nodes[next].next;
            }
            if next == *head {
                *head = new;
            }
        }
        let previous = std::mem::replace(&mut self.nodes[next].previous, new);
        self.nodes[previous].next = new;
        (self.nodes[new].previous, self.nodes[new].next) = (previous, next);
        Place(new)
    }

    #[inline]
    pub fn remove(&mut self, Place(place): Place) -> K {
        let Node { key, previous, next, .. } = self.nodes.remove(place);
        if next == place {
            self.heads.remove(&key);
        } else {
            self.nodes[previous].next = next;
            self.nodes[next].previous = previous;
            if let Some(head) = self.heads.get_mut(&key).filter(|head| **head == place) {
                *head = next;
            }
        }
        key
    }

    /// The first item of a queue, with its order.
    #[inline]
    pub fn front(&self, key: &K) -> Option<(u64, V)> {
        let node = &self.nodes[*self.heads.get(key)?];
        Some((node.order, node.value))
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, V)> {
        self.nodes.iter().map(|(_, node)| (&node.key, node.value))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn the_front_of_each_queue_is_its_lowest_order_whatever_came_and_went() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut lists = Lists::default();
        let mut model = BTreeMap::new();
        for _ in 0..20_000 {
            let (key, order) = (random.u8(..3), random.u64(..12));
            match model.remove(&(key, order)) {
                Some(place) => assert_eq!(lists.remove(place), key),
                None => drop(model.insert((key, order), lists.insert(key, order, order))),
            }
            let lowest = model.keys().find(|(of, _)| *of == key).map(|&(_, order)| (order, order));
            assert_eq!(lists.front(&key), lowest);
        }
        for place in model.into_values() {
            lists.remove(place);
        }
        assert!(lists.is_empty() && lists.heads.is_empty());
    }
}
