//! The tree behind a layout, and walking any part of its stream. All figures of a shape are in elements.

use std::{
    ops::{ControlFlow, Range},
    sync::Arc,
};

/// A sequence takes in the parts of another up to this many, so that one built a part at a time stays shallow.
const MOST_FLATTENED: usize = 1 << 16;

/// No part of a shape is empty, and no figure of one has overflowed.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// How many elements it chooses, counting repeats.
    pub len: usize,
    /// All of them lie within this.
    pub extent: Range<usize>,
    /// How many blocks they come in, at most.
    pub blocks: usize,
    pub depth: u32,
    pub form: Form,
}

#[derive(Clone, Debug, Default)]
pub enum Form {
    /// All of the extent.
    #[default]
    Block,
    Repeat(Arc<Repeat>),
    /// Each part, with the place in the stream where it ends.
    Sequence(Arc<[(Shape, usize)]>),
}

#[derive(Debug)]
pub struct Repeat {
    pub part: Shape,
    pub times: usize,
    pub stride: usize,
}

/// Equally long runs of bytes, equally far apart.
#[derive(Clone, Copy)]
pub struct Runs {
    pub offset: usize,
    pub len: usize,
    pub count: usize,
    pub stride: usize,
}

impl Runs {
    pub fn one(offset: usize, len: usize) -> Self {
        Self { offset, len, count: 1, stride: 0 }
    }

    pub fn offsets(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |index| self.offset + index * self.stride)
    }
}

pub type Visit<'a> = &'a mut dyn FnMut(Runs) -> ControlFlow<()>;

/// Each constructor gives `None` on overflow.
impl Shape {
    pub fn block(offset: usize, len: usize) -> Option<Self> {
        let extent = offset..offset.checked_add(len)?;
        Some(if len == 0 { Self::default() } else { Self { len, extent, blocks: 1, ..Self::default() } })
    }

    pub fn repeat(&self, times: usize, stride: usize) -> Option<Self> {
        let len = self.len.checked_mul(times)?;
        if len == 0 || times == 1 {
            return Some(if len == 0 { Self::default() } else { self.clone() });
        }
        let extent = self.extent.start..stride.checked_mul(times - 1)?.checked_add(self.extent.end)?;
        match &self.form {
            Form::Block if stride == self.len => Self::block(extent.start, len),
            Form::Repeat(inner) if inner.stride.checked_mul(inner.times) == Some(stride) => {
                inner.part.repeat(inner.times * times, inner.stride)
            }
            _ => {
                let form = Form::Repeat(Arc::new(Repeat { part: self.clone(), times, stride }));
                Some(Self { len, extent, blocks: self.blocks * times, depth: self.depth + 1, form })
            }
        }
    }

    pub fn sequence(shapes: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let mut parts: Vec<(Self, usize)> = Vec::new();
        for shape in shapes {
            let shape = shape?;
            match &shape.form {
                Form::Sequence(inner) if parts.len() + inner.len() <= MOST_FLATTENED => {
                    inner.iter().try_for_each(|(part, _)| Self::append(&mut parts, part.clone()))?;
                }
                _ => Self::append(&mut parts, shape)?,
            }
        }
        let [(first, _), .., (_, len)] = &parts[..] else { return Some(parts.pop().unwrap_or_default().0) };
        let mut whole = Self { len: *len, extent: first.extent.clone(), ..Self::default() };
        for (part, _) in &parts {
            whole.extent = whole.extent.start.min(part.extent.start)..whole.extent.end.max(part.extent.end);
            (whole.blocks, whole.depth) = (whole.blocks + part.blocks, whole.depth.max(part.depth + 1));
        }
        Some(Self { form: Form::Sequence(parts.into()), ..whole })
    }

    fn append(parts: &mut Vec<(Self, usize)>, part: Self) -> Option<()> {
        let end = parts.last().map_or(0, |&(_, end)| end).checked_add(part.len)?;
        match parts.last_mut() {
            _ if part.len == 0 => {}
            Some(last) if last.0.is_block() && part.is_block() && last.0.extent.end == part.extent.start => {
                *last = (Self::block(last.0.extent.start, last.0.len + part.len)?, end);
            }
            _ => parts.push((part, end)),
        }
        Some(())
    }

    pub fn is_block(&self) -> bool {
        matches!(self.form, Form::Block)
    }

    /// Visits `bytes` of the stream, in order, where an element has `size` bytes and the shape is moved by `shift`.
    ///
    /// The bytes lie within the stream. Neither its length nor the extent overflows when counted in bytes.
    pub fn walk(&self, bytes: Range<usize>, size: usize, shift: usize, visit: Visit) -> ControlFlow<()> {
        match &self.form {
            _ if bytes.is_empty() => {}
            Form::Block => visit(Runs::one(shift + self.extent.start * size + bytes.start, bytes.len()))?,
            Form::Repeat(repeat) => {
                let (part, stride, mut at) = (repeat.part.len * size, repeat.stride * size, bytes.start);
                while at < bytes.end {
                    let (index, within, left) = (at / part, at % part, bytes.end - at);
                    let shift = shift + index * stride;
                    if repeat.part.is_block() && within == 0 && left >= part {
                        let offset = shift + repeat.part.extent.start * size;
                        visit(Runs { offset, len: part, count: left / part, stride })?;
                        at += left / part * part;
                    } else {
                        let len = left.min(part - within);
                        repeat.part.walk(within..within + len, size, shift, visit)?;
                        at += len;
                    }
                }
            }
            Form::Sequence(parts) => {
                for (part, end) in &parts[parts.partition_point(|(_, end)| end * size <= bytes.start)..] {
                    let (start, end) = ((end - part.len) * size, end * size);
                    part.walk(bytes.start.max(start) - start..bytes.end.min(end) - start, size, shift, visit)?;
                    if end >= bytes.end {
                        break;
                    }
                }
            }
        }
        ControlFlow::Continue(())
    }
}
