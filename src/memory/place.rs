//! Where a stream of bytes lies: in one piece, in several, in the blocks of a layout, or in a window.
//!
//! A place owns nothing. Regions, spans and views each hold one, and answer for who may touch its bytes. Only a
//! contiguous place is ever seen as a slice. All others are packed and unpacked, any part at a time.

use std::{
    ops::{ControlFlow, Range},
    ptr::{self, NonNull},
    sync::Arc,
};

use super::{
    Layout,
    concurrent::{self, Combiner, Touch},
    copy::{by_lines, copy},
    layout::{Runs, Visit},
};
use crate::Result;

/// Copies between two places that are both scattered pass through this much stack. Any element divides it.
const BOUNCE: usize = 16 << 10;

#[derive(Clone)]
pub struct Place {
    /// Under a layout this points to nothing: its distance from the start of `under` is the offset in the stream. In
    /// joined pieces, its distance from [`Self::EMPTY`] is.
    start: NonNull<u8>,
    len: usize,
    scattering: Option<Arc<Scattering>>,
}

// SAFETY: it touches no memory but in its unsafe methods, whose callers answer for that.
unsafe impl Send for Place {}
// SAFETY: as above.
unsafe impl Sync for Place {}

enum Scattering {
    /// The layout fits `under`, which is neither concurrent nor joined, and has more than one block.
    Strided { layout: Layout, size: usize, under: Place },
    /// In one piece, which others read and write meanwhile.
    Concurrent(Touch),
    /// Contiguous pieces that are only read, each with the offset at which it ends. None is empty.
    Joined(Vec<(usize, Place)>),
}

/// What regions and spans have in common. Only `deref` makes a reference to the bytes, which a peer may be writing.
macro_rules! owner_of_place {
    ($owner:ident) => {
        impl $owner {
            #[inline]
            pub(in crate::memory) fn place(&self) -> &Place {
                &self.place
            }

            #[inline]
            pub fn len(&self) -> usize {
                self.place.len()
            }

            #[inline]
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            #[inline]
            pub fn address(&self) -> usize {
                self.place.bytes().as_ptr().expose_provenance()
            }

            #[inline]
            pub fn is_contiguous(&self) -> bool {
                self.place.is_contiguous()
            }

            /// The mean length of the runs that it lies in, or zero if it is a window's.
            pub fn run_len(&self) -> usize {
                self.place.run_len()
            }

            #[inline]
            pub fn view(&self) -> View<'_> {
                // SAFETY: `self` keeps the bytes. While it is borrowed nobody writes them, unless they are concurrent.
                unsafe { View::new(self.place.clone()) }
            }
        }

        impl std::ops::Deref for $owner {
            type Target = [u8];

            #[inline]
            fn deref(&self) -> &[u8] {
                // SAFETY: as for `view`. The bytes are initialised, and `bytes` refuses concurrent ones.
                unsafe { self.place.bytes().as_ref() }
            }
        }

        impl std::fmt::Debug for $owner {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                write!(f, "{}({} bytes)", stringify!($owner), self.len())
            }
        }
    };
}
pub(super) use owner_of_place;

impl Place {
    pub const EMPTY: Self = Self { start: NonNull::dangling(), len: 0, scattering: None };

    #[inline]
    pub fn new(bytes: NonNull<[u8]>) -> Self {
        Self::at(bytes.cast(), bytes.len())
    }

    #[inline]
    pub fn at(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, scattering: None }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.scattering.is_none()
    }

    /// Panics unless it is contiguous.
    #[inline]
    pub fn bytes(&self) -> NonNull<[u8]> {
        assert!(self.is_contiguous(), "scattered bytes must be packed");
        NonNull::slice_from_raw_parts(self.start, self.len)
    }

    /// The same contiguous bytes, for when others touch them meanwhile.
    pub fn concurrent(&self, touch: Touch) -> Self {
        Self { scattering: Some(Arc::new(Scattering::Concurrent(touch))), ..Self::new(self.bytes()) }
    }

    /// The bytes of all `pieces`, end to end. They must not be written through it.
    pub fn joined(pieces: impl IntoIterator<Item = NonNull<[u8]>>) -> Self {
        let mut len = 0usize;
        let with_end = |piece: NonNull<[u8]>| {
            len = len.checked_add(piece.len()).filter(|&len| len <= isize::MAX as usize).expect("it is too long");
            (len, Self::new(piece))
        };
        let pieces = pieces.into_iter().filter(|piece| !piece.is_empty()).map(with_end).collect();
        Self { len, scattering: Some(Arc::new(Scattering::Joined(pieces))), ..Self::EMPTY }.simplified()
    }

    /// Its runs from byte `from` on, if it is joined.
    fn pieces(&self, from: usize) -> Option<impl Iterator<Item = NonNull<[u8]>>> {
        let Scattering::Joined(pieces) = self.scattering.as_deref()? else { return None };
        let offset = self.start.addr().get() - Self::EMPTY.start.addr().get();
        let (from, to) = (offset + from, offset + self.len);
        Some(pieces[pieces.partition_point(|(end, _)| *end <= from)..].iter().map_while(move |(end, piece)| {
            let start = end - piece.len;
            (from.max(start) < to).then(|| piece.slice(from.saturating_sub(start)..to.min(*end) - start).bytes())
        }))
    }

    /// The elements of `size` bytes that `layout` chooses.
    pub fn select(&self, layout: &Layout, size: usize) -> Result<Self> {
        assert!(self.pieces(0).is_none(), "a layout has one base");
        let (len, shape) = (layout.check(size, self.len)?, layout.shape());
        if len == 0 || shape.is_block() {
            return Ok(self.slice(shape.extent.start * size..shape.extent.start * size + len));
        }
        let strided = Scattering::Strided { layout: layout.clone(), size, under: self.clone() };
        Ok(Self { start: self.start, len, scattering: Some(Arc::new(strided)) })
    }

    /// Panics as slicing does. Bytes that lie in one block come out contiguous.
    #[inline(always)]
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} is outside {} bytes", self.len);
        let start = self.start.map_addr(|address| address.saturating_add(range.start));
        match &self.scattering {
            None => Self::at(start, range.len()),
            Some(scattering) => Self { start, len: range.len(), scattering: Some(scattering.clone()) }.simplified(),
        }
    }

    fn simplified(self) -> Self {
        match (self.scattering.as_deref(), self.first_run()) {
            (_, None) => Self::EMPTY,
            (Some(Scattering::Strided { .. } | Scattering::Joined(_)), Some(run)) if run.len() == self.len => {
                Self::new(run)
            }
            _ => self,
        }
    }

    /// The mean length of the runs that it lies in. Zero if they must not be given to anyone who expects a slice.
    pub fn run_len(&self) -> usize {
        match self.scattering.as_deref() {
            None => usize::MAX,
            Some(Scattering::Strided { layout, size, under }) => {
                (layout.len() / layout.shape().blocks * size).min(under.run_len())
            }
            Some(Scattering::Concurrent(_)) => 0,
            Some(Scattering::Joined(_)) => self.len / self.pieces(0).map_or(1, Iterator::count),
        }
    }

    /// What writes to it go through.
    pub fn combiner(&self) -> Option<Combiner> {
        if let Some(Scattering::Concurrent(touch)) = self.scattering.as_deref() { touch.combiner } else { None }
    }

    /// The rank whose window this is, if its gate has refused a write.
    pub fn refused_by(&self) -> Option<usize> {
        let Scattering::Concurrent(touch) = self.scattering.as_deref()? else { return None };
        touch.refused_by()
    }

    /// Where the offsets that `walk` gives count from.
    fn base(&self) -> NonNull<u8> {
        if let Some(Scattering::Strided { under, .. }) = self.scattering.as_deref() { under.base() } else { self.start }
    }

    fn walk(&self, bytes: Range<usize>, visit: Visit) -> ControlFlow<()> {
        let Some(Scattering::Strided { layout, size, under }) = self.scattering.as_deref() else {
            let run = Runs::one(bytes.start, bytes.len());
            return if run.len == 0 { ControlFlow::Continue(()) } else { visit(run) };
        };
        let offset = self.start.addr().get() - under.start.addr().get();
        let bytes = offset + bytes.start..offset + bytes.end;
        if under.is_contiguous() {
            return layout.shape().walk(bytes, *size, 0, visit);
        }
        let mut visit_under = |runs: Runs| runs.offsets().try_for_each(|at| under.walk(at..at + runs.len, visit));
        layout.shape().walk(bytes, *size, 0, &mut visit_under)
    }

    fn run_at(&self, offset: usize, len: usize) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.base().map_addr(|address| address.saturating_add(offset)), len)
    }

    pub fn first_run(&self) -> Option<NonNull<[u8]>> {
        if let Some(mut pieces) = self.pieces(0) {
            return pieces.next();
        }
        let mut first = None;
        let _ = self.walk(0..self.len, &mut |runs| {
            first = Some(self.run_at(runs.offset, runs.len));
            ControlFlow::Break(())
        });
        first
    }

    /// Up to `most` runs, from byte `from` of the stream on.
    pub fn runs(&self, from: usize, most: usize) -> Vec<NonNull<[u8]>> {
        if let Some(pieces) = self.pieces(from) {
            return pieces.take(most).collect();
        }
        let mut found = Vec::new();
        let _ = self.walk(from..self.len, &mut |runs| {
            found.extend(runs.offsets().take(most - found.len()).map(|offset| self.run_at(offset, runs.len)));
            if found.len() < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        found
    }

    /// Panics unless `packed` is as long.
    ///
    /// # Safety
    /// The bytes are allocated. Unless the place is concurrent, nobody writes them.
    #[inline]
    pub unsafe fn pack_into(&self, packed: &mut [u8]) {
        assert_eq!(packed.len(), self.len);
        // SAFETY: as the caller says. `packed` is exclusive, so it lies elsewhere.
        unsafe {
            match self.scattering.as_deref() {
                None => copy(self.start.as_ptr(), packed.as_mut_ptr(), self.len),
                Some(Scattering::Concurrent(touch)) => concurrent::read(self.start, packed, touch.element),
                Some(Scattering::Strided { .. }) => self.move_runs::<true>(packed.as_mut_ptr()),
                Some(Scattering::Joined(_)) => self.pack_pieces(packed),
            }
        }
    }

    /// Panics unless `packed` is as long.
    ///
    /// # Safety
    /// The bytes are allocated. Unless the place is concurrent, nobody else touches them.
    #[inline]
    pub unsafe fn unpack(&self, packed: &[u8]) {
        assert_eq!(packed.len(), self.len);
        // SAFETY: as the caller says. Nobody writes `packed`, so it lies elsewhere.
        unsafe {
            match self.scattering.as_deref() {
                None => copy(packed.as_ptr(), self.start.as_ptr(), self.len),
                Some(Scattering::Concurrent(touch)) => _ = concurrent::write(self.start, packed, touch, touch.combiner),
                Some(Scattering::Strided { .. }) => self.move_runs::<false>(packed.as_ptr().cast_mut()),
                Some(Scattering::Joined(_)) => unreachable!("joined pieces are only read"),
            }
        }
    }

    /// # Safety
    /// As for [`Self::unpack`], and `source` is as for [`Self::pack_into`].
    #[inline]
    pub unsafe fn copy_from(&self, source: &Self) {
        // SAFETY: as the caller says.
        unsafe {
            match (source.is_contiguous(), self.is_contiguous()) {
                (true, _) => self.unpack(source.bytes().as_ref()),
                (false, true) => source.pack_into(self.bytes().as_mut()),
                (false, false) => self.copy_by_bounces(source),
            }
        }
    }

    /// As `copy_from`, but past the caches if both lie in one piece.
    ///
    /// # Safety
    /// As for [`Self::copy_from`].
    pub unsafe fn stream_from(&self, source: &Self) {
        assert_eq!(source.len(), self.len);
        // SAFETY: as the caller says. Only two parts of a window could overlap, and one of these is contiguous.
        unsafe {
            match (source.scattering.as_deref(), self.scattering.as_deref()) {
                (None, None) => by_lines::<true>(source.start.as_ptr(), self.start.as_ptr(), self.len),
                (Some(Scattering::Concurrent(_)), None) => {
                    concurrent::read_streaming(source.start, self.bytes().as_mut())
                }
                (None, Some(Scattering::Concurrent(touch @ Touch { combiner: None, .. }))) => {
                    concurrent::write_streaming(self.start, source.bytes().as_ref(), touch);
                }
                _ => self.copy_from(source),
            }
        }
    }

    #[inline(never)]
    unsafe fn pack_pieces(&self, mut packed: &mut [u8]) {
        for piece in self.pieces(0).into_iter().flatten() {
            // SAFETY: as for `pack_into`.
            unsafe { Self::new(piece).pack_into(packed.split_off_mut(..piece.len()).expect("it is as long")) };
        }
    }

    #[inline(never)]
    unsafe fn copy_by_bounces(&self, source: &Self) {
        assert_eq!(source.len(), self.len);
        let mut bounce = [0; BOUNCE];
        for range in (0..self.len).step_by(BOUNCE).map(|at| at..self.len.min(at + BOUNCE)) {
            // SAFETY: as for `copy_from`.
            unsafe {
                source.slice(range.clone()).pack_into(&mut bounce[..range.len()]);
                self.slice(range.clone()).unpack(&bounce[..range.len()]);
            }
        }
    }

    /// # Safety
    /// As for packing or unpacking, with `packed` pointing to as many bytes as the place has.
    unsafe fn move_runs<const PACKS: bool>(&self, mut packed: *mut u8) {
        /// With a constant `len`, each copy is a few moves and no call.
        #[inline]
        unsafe fn each<const PACKS: bool>(first: *mut u8, packed: *mut u8, runs: Runs, len: usize) {
            for index in 0..runs.count {
                // SAFETY: a walk stays within the buffer, and visits as many bytes as it is asked for.
                unsafe {
                    let (run, packed) = (first.add(index * runs.stride), packed.add(index * len));
                    let (from, to) = if PACKS { (run, packed) } else { (packed, run) };
                    ptr::copy_nonoverlapping(from, to, len);
                }
            }
        }
        let base = self.base().as_ptr();
        let _ = self.walk(0..self.len, &mut |runs| {
            // SAFETY: as above.
            unsafe {
                let first = base.add(runs.offset);
                macro_rules! by_len {
                    ($($len:literal)*) => {
                        match runs.len {
                            $($len => each::<PACKS>(first, packed, runs, $len),)*
                            len => each::<PACKS>(first, packed, runs, len),
                        }
                    };
                }
                by_len!(1 2 4 8 12 16 24 32 64 128);
                packed = packed.add(runs.count * runs.len);
            }
            ControlFlow::Continue(())
        });
    }
}
