//! Which entries of the address vector are still needed. A cluster meets new peers for ever.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

/// So many outlast their links, since nothing tells when an injected message has left.
const KEPT_UNUSED: usize = 32;

/// By the peer's name on the fabric.
pub struct AddressBook<A> {
    /// With how many links use each.
    entries: FxHashMap<Vec<u8>, (A, usize)>,
    /// The longest unused first.
    unused: VecDeque<Vec<u8>>,
}

impl<A: Copy> AddressBook<A> {
    pub fn new() -> Self {
        Self { entries: FxHashMap::default(), unused: VecDeque::new() }
    }

    /// Counts one more link to `name`, if that is known.
    pub fn reuse(&mut self, name: &[u8]) -> Option<A> {
        let (address, links) = self.entries.get_mut(name)?;
        *links += 1;
        self.unused.retain(|unused| unused != name);
        Some(*address)
    }

    pub fn add(&mut self, name: &[u8], address: A) {
        self.entries.insert(name.into(), (address, 1));
    }

    pub fn release(&mut self, name: Vec<u8>) {
        if let Some((_, links)) = self.entries.get_mut(&name) {
            *links -= 1;
            self.unused.extend((*links == 0).then_some(name));
        }
    }

    /// Forgets the old ones that `remove` says it has removed.
    pub fn prune(&mut self, mut remove: impl FnMut(A) -> bool) {
        let mut old = self.unused.len().saturating_sub(KEPT_UNUSED);
        self.unused.retain(|name| {
            let is_removed = old > 0 && remove(self.entries[name].0);
            old = old.saturating_sub(1);
            is_removed.then(|| self.entries.remove(name)).is_none()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_goes_only_when_it_is_long_unused_and_can_be_removed() {
        let (mut book, mut removed) = (AddressBook::new(), Vec::new());
        for peer in 0..KEPT_UNUSED as u8 + 5 {
            book.add(&[peer], peer);
            (peer == 0).then(|| book.reuse(&[peer]));
            book.release(vec![peer]);
        }
        assert_eq!(book.reuse(&[1]), Some(1));
        book.prune(|peer| (peer != 3).then(|| removed.push(peer)).is_some());
        assert_eq!(removed, [2, 4]);
        assert_eq!([0, 2, 3, 5].map(|peer| book.reuse(&[peer])), [Some(0), None, Some(3), Some(5)]);
    }
}
