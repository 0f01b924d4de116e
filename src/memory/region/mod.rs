//! Bytes with one writer.
//!
//! A region's bytes are initialised, stay where they are while its keeper lives, and lie in no other region. Regions
//! that share a keeper came from one by splitting. The exception is a region of a window: others overlap it, so it
//! counts as scattered, and is never seen as a slice.

mod scattered;

use std::{
    mem,
    ops::DerefMut,
    ptr::NonNull,
    sync::{Arc, Weak},
};

use bytes::BytesMut;

use super::{
    Element, Layout, View,
    allocation::Allocation,
    place::{Place, owner_of_place},
    pool::{Block, Holder},
};

/// Exclusive access to some bytes, and a hold on whatever owns them.
pub struct Region {
    place: Place,
    keeper: Keeper,
}

enum Keeper {
    /// Spares a `Vec` the allocation of an `Arc` until it is split.
    Sole(Allocation),
    Shared(Arc<Backing>),
}

/// Never read or written through: only kept, and given back whole.
enum Backing {
    Heap(Allocation),
    Arena(Block),
    Bytes(BytesMut),
    /// A neighbour's memory, which this rank has to itself until it drops this.
    Borrowed(Box<dyn AsMut<[u8]> + Send + Sync>),
    Divided {
        whole: Region,
        lendable: bool,
    },
    Selected {
        whole: Region,
        layout: Layout,
    },
    /// A packed copy, which stands in for scattered bytes until they are unselected.
    Staged {
        copy: Region,
        home: Region,
    },
    WindowSegment(Option<Arc<dyn Send + Sync>>),
}

owner_of_place!(Region);

impl Region {
    /// The first `len` bytes of `allocation` must be initialised.
    #[inline]
    fn sole(allocation: Allocation, len: usize) -> Self {
        Self { place: Place::at(allocation.start(), len), keeper: Keeper::Sole(allocation) }
    }

    fn shared(place: Place, backing: Backing) -> Self {
        Self { place, keeper: Keeper::Shared(Arc::new(backing)) }
    }

    /// Heap memory, or `None` if the allocator refuses.
    pub fn zeroed(len: usize, align: usize) -> Option<Self> {
        // Aligned by hand: asked for more than its natural alignment, the allocator writes every page at once.
        let padded = len.checked_add(align)?;
        let mut block = Self::sole(Allocation::zeroed(padded)?, padded);
        let mut region = block.split_off(block.address().wrapping_neg() % align);
        region.truncate(len);
        Some(region)
    }

    pub fn copy_of(bytes: &[u8], align: usize) -> Self {
        Self::sole(Allocation::copy_of(bytes, align), bytes.len())
    }

    /// `None` if the allocator refuses.
    pub(super) fn try_copy_of(bytes: &[u8], align: usize) -> Option<Self> {
        Some(Self::sole(Allocation::try_copy_of(bytes, align).ok()?, bytes.len()))
    }

    #[inline]
    pub fn from_vec<T: Element>(vec: Vec<T>) -> Self {
        let len = size_of_val(vec.as_slice());
        Self::sole(Allocation::from_vec(vec), len)
    }

    pub fn from_bytes(mut bytes: BytesMut) -> Self {
        Self::shared(Place::new(NonNull::from(&mut *bytes)), Backing::Bytes(bytes))
    }

    pub fn from_loan(loan: impl AsMut<[u8]> + Send + Sync + 'static) -> Self {
        let mut backing = Arc::new(Backing::Borrowed(Box::new(loan)));
        let Some(Backing::Borrowed(loan)) = Arc::get_mut(&mut backing) else { unreachable!("it was just made") };
        let bytes = NonNull::from((**loan).as_mut());
        Self { place: Place::new(bytes), keeper: Keeper::Shared(backing) }
    }

    /// Whether the neighbour that lent these bytes sees what is written to them.
    pub fn is_borrowed(&self) -> bool {
        matches!(&self.keeper, Keeper::Shared(backing) if matches!(**backing, Backing::Borrowed(_)))
    }

    pub fn is_lendable(&self) -> bool {
        self.block().is_some()
    }

    pub(super) fn from_block(block: Block, len: usize) -> Self {
        assert!(len <= block.len());
        Self::shared(Place::at(block.start(), len), Backing::Arena(block))
    }

    /// Copies only if the bytes are not the front of a block that suits a `Vec<T>`.
    #[inline]
    pub fn into_vec<T: Element>(self) -> Vec<T> {
        let len = self.place.len();
        // The two ways join before the `Vec` is made, so that the usual one stays in registers.
        let allocation = match self.keeper {
            Keeper::Sole(allocation) if allocation.suits::<T>() => allocation,
            keeper => Allocation::from_vec(Self { place: self.place, keeper }.copy_to_vec::<T>()),
        };
        // SAFETY: a sole region starts where its allocation does, and is initialised. So is a copy, of as many
        // elements.
        unsafe { allocation.into_vec(len) }
    }

    #[cold]
    fn copy_to_vec<T: Element>(self) -> Vec<T> {
        if self.is_empty() { Vec::new() } else { bytemuck::pod_collect_to_vec(&self) }
    }

    /// Copies only if this is not the whole of a `BytesMut`.
    pub fn into_bytes(mut self) -> BytesMut {
        if let Keeper::Shared(backing) = &mut self.keeper
            && let Some(Backing::Bytes(bytes)) = Arc::get_mut(backing)
            && bytes.len() == self.place.len()
        {
            return mem::take(bytes);
        }
        BytesMut::from(&*self)
    }

    pub fn truncate(&mut self, len: usize) {
        self.place = self.place.slice(0..self.len().min(len));
    }

    /// Keeps the bytes before `at`, and returns the rest.
    pub fn split_off(&mut self, at: usize) -> Self {
        let (head, tail) = (self.place.slice(0..at), self.place.slice(at..self.len()));
        let backing = match mem::replace(&mut self.keeper, Keeper::Sole(Allocation::EMPTY)) {
            Keeper::Sole(allocation) => Arc::new(Backing::Heap(allocation)),
            Keeper::Shared(backing) => backing,
        };
        self.keeper = Keeper::Shared(backing.clone());
        self.place = head;
        Self { place: tail, keeper: Keeper::Shared(backing) }
    }

    /// Returns the bytes before `at`, and keeps the rest.
    pub fn split_to(&mut self, at: usize) -> Self {
        let tail = self.split_off(at);
        mem::replace(self, tail)
    }

    /// Undoes a split, or hands `tail` back if it does not continue this region.
    pub fn unsplit(&mut self, tail: Self) -> Result<(), Self> {
        match (&self.keeper, &tail.keeper) {
            (Keeper::Shared(ours), Keeper::Shared(theirs))
                if Arc::ptr_eq(ours, theirs) && self.address() + self.len() == tail.address() =>
            {
                self.place = Place::at(self.place.bytes().cast(), self.len() + tail.len());
                Ok(())
            }
            _ => Err(tail),
        }
    }

    /// Returns the same bytes to be split and handed out, and the means to get this region back afterwards.
    /// A piece that is `lendable` may be out for as long as a peer likes.
    pub fn divide(self, lendable: bool) -> (Whole, Self) {
        let place = self.place.clone();
        let backing = Arc::new(Backing::Divided { whole: self, lendable });
        (Whole(backing.clone()), Self { place, keeper: Keeper::Shared(backing) })
    }

    /// The same bytes, which a receiver will have to copy.
    pub fn unlendable(self) -> Self {
        self.divide(false).1
    }

    /// The arena block of these bytes. Only then can they be lent.
    pub(super) fn block(&self) -> Option<&Block> {
        if let Keeper::Shared(backing) = &self.keeper { backing.block() } else { None }
    }

    /// Lives for as long as any of the bytes do. `None` unless the region has been split, as a zeroed one has.
    pub(super) fn watch(&self) -> Option<Weak<dyn Holder>> {
        if let Keeper::Shared(backing) = &self.keeper { Some(Arc::<Backing>::downgrade(backing)) } else { None }
    }

    /// What keeps the bytes allocated, if they may lie in an arena.
    pub(super) fn into_holder(self) -> Option<Arc<dyn Holder>> {
        if let Keeper::Shared(backing) = self.keeper { Some(backing) } else { None }
    }
}

impl Holder for Backing {
    fn block(&self) -> Option<&Block> {
        match self {
            Self::Arena(block) => Some(block),
            Self::Divided { whole, lendable: true } => whole.block(),
            Self::Heap(_kept) => None,
            Self::WindowSegment(_kept) => None,
            _ => None,
        }
    }
}

impl Default for Region {
    fn default() -> Self {
        Self::sole(Allocation::EMPTY, 0)
    }
}

impl DerefMut for Region {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised, kept alive and in no other region, and `self` is borrowed exclusively.
        unsafe { self.place.bytes().as_mut() }
    }
}

/// A region whose bytes are out in pieces. See [`Region::divide`].
pub struct Whole(Arc<Backing>);

impl Whole {
    /// Whether any piece of it lives.
    pub fn is_divided(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// The region as it was divided, or `None` while any piece of it lives.
    pub fn reclaim(self) -> Option<Region> {
        match Arc::into_inner(self.0)? {
            // A closed arena keeps no piece for its borrower.
            Backing::Divided { whole, .. } => {
                Some(whole).filter(|whole| !whole.block().is_some_and(Block::is_abandoned))
            }
            _ => unreachable!("only `divide` makes a `Whole`"),
        }
    }
}
