//! Bytes with many readers, some of them in other processes.
//!
//! A span points into its owner, which is only ever borrowed immutably while any span of it lives. The exception is a
//! [`Surrendered`] one, whose bytes a neighbour may write while nothing here reads them.

use std::{
    mem,
    ops::{Deref, Range},
    ptr::NonNull,
    sync::{Arc, Mutex},
};

use super::{
    Layout, Region, View,
    concurrent::Touch,
    lease::{Lease, Leases, all_released, all_released_after_refresh},
    place::{Place, owner_of_place},
    pool::keep_for_borrowers,
};
use crate::{
    Result,
    sync::{Contained, lock},
};

/// A view of immutable bytes, cheap to clone and slice.
#[derive(Clone)]
pub struct Span {
    place: Place,
    owner: Option<Arc<Owner>>,
}

enum Owner {
    Frozen(Frozen),
    Foreign(Box<dyn AsRef<[u8]> + Send + Sync>),
    /// The place lies in what the pieces point to.
    Joined {
        place: Place,
        _pieces: Box<dyn Send + Sync>,
    },
}

impl Owner {
    fn place(&self) -> Place {
        match self {
            Self::Frozen(frozen) => frozen.region.place().clone(),
            Self::Foreign(foreign) => Place::new(NonNull::from((**foreign).as_ref())),
            Self::Joined { place, .. } => place.clone(),
        }
    }
}

struct Frozen {
    region: Region,
    leases: Mutex<Leases>,
    is_surrendered: bool,
}

impl Drop for Frozen {
    fn drop(&mut self) {
        if let Ok(leases) = self.leases.get_mut()
            && !all_released(leases)
            && let Some(holder) = mem::take(&mut self.region).into_holder()
        {
            keep_for_borrowers(holder, mem::take(leases));
        }
    }
}

owner_of_place!(Span);

impl Span {
    fn new(owner: Owner) -> Self {
        let owner = Arc::new(owner);
        Self { place: owner.place(), owner: Some(owner) }
    }

    /// The span that this one was sliced from.
    pub(super) fn whole(&self) -> Self {
        Self { place: self.owner.as_deref().map_or(Place::EMPTY, Owner::place), owner: self.owner.clone() }
    }

    pub fn from_owner(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self::new(Owner::Foreign(Box::new(owner)))
    }

    /// The bytes of `pieces`, end to end and uncopied.
    #[cfg_attr(not(any(test, feature = "arrow")), expect(dead_code))]
    pub fn joined(pieces: Vec<impl Deref<Target = [u8]> + Send + Sync + 'static>) -> Self {
        // Each by itself, since a second panic while the rest are dropped would abort.
        let pieces = Vec::from_iter(pieces.into_iter().map(Contained::new));
        let place = Place::joined(pieces.iter().map(|piece| NonNull::from(&***piece)));
        Self::new(Owner::Joined { place, _pieces: Box::new(pieces) })
    }

    /// A copy on the heap, aligned for every primitive.
    pub fn copy_of(bytes: &[u8]) -> Self {
        if bytes.is_empty() { Self::default() } else { Region::copy_of(bytes, align_of::<u128>()).into() }
    }

    /// Panics as slicing does.
    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { place: self.place.slice(range), owner: self.owner.clone() }
    }

    /// The elements of `size` bytes that `layout` chooses.
    pub(super) fn select(self, layout: &Layout, size: usize) -> Result<Self> {
        Ok(Self { place: self.place.select(layout, size)?, ..self })
    }

    /// The same contiguous bytes, for when others write them meanwhile.
    pub(super) fn concurrent(self, touch: Touch) -> Self {
        Self { place: self.place.concurrent(touch), ..self }
    }

    /// # Safety
    /// The bytes are contiguous, may be written, and are touched only as concurrent ones.
    pub(super) unsafe fn into_concurrent_region(self, touch: Touch) -> Region {
        // SAFETY: as the caller says, and the owner keeps the bytes.
        unsafe { Region::of_window(self.place.concurrent(touch), self.owner.map(|owner| owner as _)) }
    }

    /// The same bytes in one piece, copied if they are scattered.
    #[must_use]
    pub fn packed(self) -> Self {
        if self.is_contiguous() { self } else { Region::packed(&self.view(), align_of::<u128>()).into() }
    }

    #[cfg(feature = "ofi")]
    pub(super) fn is_foreign(&self) -> bool {
        matches!(self.owner.as_deref(), Some(Owner::Foreign(_) | Owner::Joined { .. }))
    }

    fn lendable(&self) -> Option<&Frozen> {
        match self.owner.as_deref()? {
            Owner::Frozen(frozen) if frozen.region.block().is_some() && self.is_contiguous() => Some(frozen),
            _ => None,
        }
    }

    /// Whether these bytes lie in an arena, and their owner can wait for a borrower.
    pub fn is_lendable(&self) -> bool {
        self.lendable().is_some()
    }

    /// What a neighbour, which is about to be offered the span, may do with it where it lies.
    pub fn offer_in_place(&self) -> Access {
        match self.lendable() {
            None => Access::Copy,
            // Lines that the borrower writes come back to this core when they are read, so they need no reuse delay.
            Some(frozen) if frozen.is_surrendered => Access::Write,
            Some(frozen) => {
                frozen.region.block().inspect(|block| block.note_offer());
                Access::Read
            }
        }
    }

    /// Keeps a [lendable](Self::is_lendable) span's memory from being reused until `lease` is released.
    pub fn lend(&self, lease: Box<dyn Lease>) {
        let mut leases = lock(&self.lendable().expect("only arena memory is lent").leases);
        // Pruning only when full keeps the cost constant for data that is lent over and over.
        if leases.len() == leases.capacity() {
            all_released(&mut leases);
        }
        leases.push(lease);
    }

    /// Makes the bytes writable, or hands the span back if another span or a peer can see them. It refreshes leases.
    pub fn thaw(mut self) -> Result<Region, Self> {
        let (address, len) = (self.is_contiguous().then(|| self.address()), self.len());
        let Some(Owner::Frozen(frozen)) = self.owner.as_mut().and_then(Arc::get_mut) else { return Err(self) };
        // Scattered bytes thaw only as the very region that they were.
        let is_plain = frozen.region.is_contiguous();
        let suits = if address.is_some() { is_plain } else { !is_plain && frozen.region.len() == len };
        if !suits || !all_released_after_refresh(&mut lock(&frozen.leases)) {
            return Err(self);
        }
        let mut region = mem::take(&mut frozen.region);
        let Some(address) = address else { return Ok(region) };
        if len > 0 && address != region.address() {
            region = region.split_off(address - region.address());
        }
        region.truncate(len);
        Ok(region)
    }
}

impl From<Region> for Span {
    fn from(region: Region) -> Self {
        Self::new(Owner::Frozen(Frozen { region, leases: Mutex::default(), is_surrendered: false }))
    }
}

/// What the receiver of a message may do with the sender's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Copy,
    /// Read it in place, under a lease.
    Read,
    /// Read and write it in place, under a lease.
    Write,
}

/// Bytes that go to one receiver, which may change them in place if it can borrow them.
pub struct Surrendered(Span);

impl Surrendered {
    /// The span is for one send, and for nothing else. That reads it only if its receiver does not borrow it.
    pub fn new(region: Region) -> (Self, Span) {
        let span = Span::new(Owner::Frozen(Frozen { region, leases: Mutex::default(), is_surrendered: true }));
        (Self(span.clone()), span)
    }

    /// `None` unless the send has let go of the bytes, and so has its receiver.
    pub fn reclaim(self) -> Option<Region> {
        self.0.thaw().ok()
    }
}

impl Default for Span {
    fn default() -> Self {
        Self { place: Place::EMPTY, owner: None }
    }
}

impl AsRef<[u8]> for Span {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_whose_destructors_panic_are_all_dropped_and_stop_nothing() {
        struct Panics(Arc<[u8]>);
        impl Deref for Panics {
            type Target = [u8];

            fn deref(&self) -> &[u8] {
                &self.0
            }
        }
        impl Drop for Panics {
            fn drop(&mut self) {
                panic!("as a destructor of the user's may");
            }
        }
        let bytes: Arc<[u8]> = [1].into();
        drop(Span::joined(vec![Panics(bytes.clone()), Panics(bytes.clone())]));
        assert_eq!(Arc::strong_count(&bytes), 1);
    }

    #[test]
    fn every_slice_of_joined_pieces_has_their_bytes_where_they_lay() {
        let pieces = vec![vec![], vec![1, 2, 3], vec![4], vec![], vec![5, 6, 7, 8], vec![]];
        let (addresses, bytes): (Vec<*const u8>, Vec<u8>) =
            pieces.iter().flatten().map(|it| (&raw const *it, *it)).unzip();
        let joined = Span::joined(pieces);
        for range in (0..=8).flat_map(|end| (0..=end).map(move |start| start..end)) {
            let slice = joined.slice(range.start..8).slice(0..range.len());
            assert_eq!(slice.view().to_vec(), bytes[range.clone()]);
            assert_eq!(slice.is_contiguous(), slice.view().runs(0, usize::MAX).len() <= 1);
            for from in 0..=range.len() {
                let runs = slice.view().runs(from, usize::MAX);
                let each = |run: &NonNull<[u8]>| {
                    let start = run.cast::<u8>().as_ptr().cast_const();
                    (0..run.len()).map(move |offset| start.wrapping_add(offset))
                };
                assert_eq!(Vec::from_iter(runs.iter().flat_map(each)), addresses[range.start + from..range.end]);
            }
        }
        assert_eq!((joined.run_len(), joined.view().runs(0, 2).len()), (2, 2));
        assert!(joined.thaw().is_err() && Span::joined(vec![Vec::new()]).is_empty());
    }
}
