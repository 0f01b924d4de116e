//! The members that have departed, in the order in which this rank learnt of it.

use crate::{Error, Rank};

#[derive(Clone, Debug, Default)]
pub struct Departures {
    /// Each with whether it has failed.
    order: Vec<(Rank, bool)>,
    /// Set once another rank has said that this one is cut off: this rank, how many had departed by then, and the error.
    put_out: Option<(Rank, usize, Error)>,
}

impl Departures {
    pub(super) fn push(&mut self, rank: Rank, has_failed: bool) {
        self.order.push((rank, has_failed));
    }

    pub(super) fn put_out(&mut self, own: Rank, error: Error) {
        self.put_out.get_or_insert((own, self.order.len(), error));
    }

    /// Begins anew for another epoch. A rank that has been put out stays so.
    pub(super) fn clear(&mut self) {
        self.order.clear();
        self.put_out.iter_mut().for_each(|(_, before, _)| *before = 0);
    }

    pub fn ranks(&self) -> impl ExactSizeIterator<Item = Rank> {
        self.order.iter().map(|&(rank, _)| rank)
    }

    /// The error of all that this rank does, if it has been put out.
    pub fn put_out_error(&self) -> Option<&Error> {
        self.put_out.as_ref().map(|(.., error)| error)
    }

    /// The first rank that has failed among the departures from number `*seen` on, which it advances. If this rank is put
    /// out, the last is itself.
    pub fn next_failure(&self, seen: &mut usize) -> Option<Rank> {
        let end = self.put_out.as_ref().map_or(self.order.len(), |&(_, before, _)| before);
        let own = self.put_out.as_ref().map(|&(own, ..)| (own, true));
        let unseen = self.order[..end].iter().copied().chain(own).skip(*seen);
        unseen.inspect(|_| *seen += 1).find_map(|(rank, has_failed)| has_failed.then_some(rank))
    }
}
