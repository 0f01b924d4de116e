//! Many ordered queues in one table.

use std::{hash::Hash, mem};

use rustc_hash::FxHashMap;
use slab::Slab;

/// Where an item stands, for taking it out of the middle of its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place(usize);

/// A queue for each key. An empty queue costs nothing, and steady use allocates nothing.
pub struct Lists<K, V> {
    /// The head of the queue that began last. Most programs have one queue at a time, and so hash nothing.
    newest: Option<usize>,
    /// The heads of the others.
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
        Self { newest: None, heads: FxHashMap::default(), nodes: Slab::new() }
    }
}

impl<K: Copy + Eq + Hash, V: Copy> Lists<K, V> {
    #[inline(always)]
    fn head(&self, key: &K) -> Option<usize> {
        match self.newest {
            Some(head) if self.nodes[head].key == *key => Some(head),
            _ if self.heads.is_empty() => None,
            _ => self.older_head(key),
        }
    }

    #[inline(never)]
    fn older_head(&self, key: &K) -> Option<usize> {
        self.heads.get(key).copied()
    }

    /// Inserts by `order`. It takes constant time at the back, and little near the front.
    #[inline(always)]
    pub fn insert(&mut self, key: K, order: u64, value: V) -> Place {
        let (head, new) = (self.head(&key), self.nodes.vacant_key());
        self.nodes.insert(Node { key, order, value, previous: new, next: new });
        if let Some(head) = head {
            self.link(new, head);
        } else if let Some(older) = self.newest.replace(new) {
            self.retire(older);
        }
        Place(new)
    }

    #[inline(never)]
    fn retire(&mut self, head: usize) {
        self.heads.insert(self.nodes[head].key, head);
    }

    fn link(&mut self, new: usize, head: usize) {
        let (order, mut next) = (self.nodes[new].order, head);
        if order < self.nodes[self.nodes[head].previous].order {
            while self.nodes[next].order <= order {
                next = self.nodes[next].next;
            }
            if next == head {
                self.replace_head(head, Some(new));
            }
        }
        let previous = mem::replace(&mut self.nodes[next].previous, new);
        self.nodes[previous].next = new;
        (self.nodes[new].previous, self.nodes[new].next) = (previous, next);
    }

    /// Does nothing unless `old` is a head.
    fn replace_head(&mut self, old: usize, new: Option<usize>) {
        if self.newest == Some(old) { self.newest = new } else { self.replace_older_head(old, new) }
    }

    #[inline(never)]
    fn replace_older_head(&mut self, old: usize, new: Option<usize>) {
        let key = &self.nodes[old].key;
        match new {
            Some(new) => self.heads.get_mut(key).filter(|head| **head == old).into_iter().for_each(|head| *head = new),
            None => _ = self.heads.remove(key),
        }
    }

    /// Returns the item's key, and whether others remain in its queue.
    #[inline(always)]
    pub fn remove(&mut self, Place(place): Place) -> (K, bool) {
        let Node { previous, next, .. } = self.nodes[place];
        self.replace_head(place, (next != place).then_some(next));
        if next != place {
            self.nodes[previous].next = next;
            self.nodes[next].previous = previous;
        }
        (self.nodes.remove(place).key, next != place)
    }

    pub fn pop_front(&mut self, key: &K) {
        self.head(key).map(|head| self.remove(Place(head)));
    }

    pub fn set(&mut self, Place(place): Place, value: V) {
        self.nodes[place].value = value;
    }

    /// The items of one queue, in order.
    pub fn queue(&self, key: &K) -> impl Iterator<Item = V> {
        let head = self.head(key);
        let next = move |&place: &usize| Some(self.nodes[place].next).filter(|&next| Some(next) != head);
        std::iter::successors(head, next).map(|place| self.nodes[place].value)
    }

    /// The first item of a queue, with its order.
    #[inline(always)]
    pub fn front(&self, key: &K) -> Option<(u64, V)> {
        let node = &self.nodes[self.head(key)?];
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
                Some(place) => assert_eq!(lists.remove(place).0, key),
                None => drop(model.insert((key, order), lists.insert(key, order, order))),
            }
            let lowest = model.keys().find(|(of, _)| *of == key).map(|&(_, order)| (order, order));
            assert_eq!(lists.front(&key), lowest);
        }
        for place in model.into_values() {
            lists.remove(place);
        }
        assert!(lists.is_empty() && lists.heads.is_empty() && lists.newest.is_none());
    }
}
