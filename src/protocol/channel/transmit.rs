//! What the protocol gives the executor to put on a link.

use std::ops::Range;

use crate::{
    memory::{Region, Span},
    transport::{BufferTag, Ticket},
    wire::{Frame, TransferId},
};

/// The link's queues. Each keeps its order, and one that is held up does not hold up the others.
#[derive(Clone, Copy)]
pub enum Queue {
    /// Buffers to post for the peer's fragments.
    Buffers,
    /// Control frames, and after them messages in call order.
    Ordered,
    /// One fragment of each transfer in turn.
    Fragments,
}

/// It counts as sent from now on, so the executor keeps it until the link takes it or closes. A ticket is reported when
/// the link has let go of the payload, and the executor has too.
pub enum Transmit {
    /// To be copied by the link, and to arrive in order.
    Frame {
        frame: Frame,
        payload: Span,
        ticket: Option<Ticket>,
    },
    Fragment {
        frame: Frame,
        payload: Span,
        ticket: Ticket,
        zero_copy: bool,
    },
    /// A fragment for a buffer that the peer has posted.
    ToBuffer {
        buffer: BufferTag,
        payload: Span,
        ticket: Ticket,
    },
    /// Once the link has posted `destination`, a `Ready` frame is to name it.
    Post {
        id: TransferId,
        range: Range<usize>,
        destination: Region,
    },
}

impl Transmit {
    pub fn control(frame: Frame) -> Self {
        Self::Frame { frame, payload: Span::default(), ticket: None }
    }

    pub fn payload_len(&self) -> usize {
        match self {
            Self::Frame { payload, .. } | Self::Fragment { payload, .. } | Self::ToBuffer { payload, .. } => {
                payload.len()
            }
            Self::Post { .. } => 0,
        }
    }
}
