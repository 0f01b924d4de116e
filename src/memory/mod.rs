//! Who owns which bytes.
//!
//! Everything above this module handles memory through two owning types, and so needs no `unsafe`:
//!
//! - A [`Region`] is the only way to its bytes. It can be split, and no two regions overlap.
//! - A [`Span`] is a shared view of bytes that nobody writes.
//!
//! The bytes of either may be *scattered*: chosen by a [`Layout`], or a part of a [`WindowSegment`], which others touch
//! meanwhile. Such bytes are split and sliced by their place in the stream like any others, but they are packed and
//! unpacked, and dereferencing them panics.
//!
//! A peer on the same host reaches these bytes without a handle. It writes only to a hole of a [`ReassemblyBuffer`],
//! reads only a span that a transfer holds, and keeps reading after that only under a [`Lease`].

mod allocation;
mod arena;
mod budget;
mod buffer;
mod concurrent;
mod copy;
mod data;
mod element;
#[cfg(feature = "serde")]
mod encoding;
mod free_list;
mod gate;
mod huge_pages;
mod layout;
mod lease;
mod mapping;
mod ordering;
#[cfg(test)]
mod ordering_model;
mod payload;
mod place;
mod pool;
mod reassembly;
mod region;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod restartable;
mod reuse_delay;
mod segment;
mod send_cell;
mod span;
mod strided;
mod target;
mod view;

#[cfg(test)]
pub use self::allocation::heap_in_use;
#[cfg(feature = "ofi")]
pub use self::mapping::is_mapped_from_peer;
pub(crate) use self::payload::SealedPayload;
pub use self::{
    arena::{Arena, Close},
    buffer::Buffer,
    concurrent::{Combiner, Update},
    copy::{CACHE_LINE, OUTGROWS_CACHES},
    data::Data,
    element::{Element, ElementType},
    gate::Gate,
    huge_pages::{Collapse, ReusedBuffers},
    layout::Layout,
    lease::Lease,
    mapping::Mapping,
    payload::{Payload, SpanOf},
    reassembly::ReassemblyBuffer,
    region::{Region, Whole},
    segment::WindowSegment,
    send_cell::SendCell,
    span::{Access, Span, Surrendered},
    strided::Strided,
    target::Target,
    view::View,
};
