//! Who owns which bytes.
//!
//! Everything above this module handles memory through two owning types, and so needs no `unsafe`:
//!
//! - A [`Region`] is the only way to its bytes. It can be split, and no two regions overlap.
//! - A [`Span`] is a shared view of bytes that nobody writes.
//!
//! A peer on the same host reaches these bytes without a handle. It writes only to a hole of a [`Landing`], reads only
//! a span that a transfer holds, and keeps reading after that only under a [`Lease`].

mod allocation;
mod arena;
mod buffer;
mod cooling;
mod data;
mod element;
mod free_list;
mod landing;
mod mapping;
mod payload;
mod region;
mod span;
mod target;

pub use self::{
    arena::{Arena, host_memory},
    buffer::Buffer,
    data::Data,
    element::{Element, ElementType},
    landing::Landing,
    mapping::{Mapping, sealed_memfd},
    payload::Payload,
    region::{Region, Whole},
    span::{Access, Lease, Span, Surrendered},
    target::Target,
};
