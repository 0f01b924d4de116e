//! Messages that are on this rank already, on their way into a receive's target, a piece at a time.

use std::collections::VecDeque;

use crate::{
    memory::{Region, Span},
    protocol::ops::{Content, OpId, Ops},
};

/// One piece takes some tens of µs, which bounds a poll.
const PIECE: usize = 512 << 10;

pub struct LocalCopy {
    receive: OpId,
    data: Span,
    target: Region,
    /// The receive has no target of its own, and takes this one as data.
    is_data: bool,
    copied: usize,
}

impl LocalCopy {
    fn piece_len(&self) -> usize {
        PIECE.min(self.data.len() - self.copied)
    }

    /// Copies the next piece.
    pub fn run(&mut self) {
        let piece = self.data.view().slice(self.copied..self.copied + self.piece_len());
        self.target.copy_piece(self.copied, &piece, self.data.len());
    }
}

/// Copies take turns. One whose piece is being copied is counted, but not queued.
#[derive(Default)]
pub struct LocalCopies {
    queue: VecDeque<LocalCopy>,
    unfinished: usize,
}

impl LocalCopies {
    pub fn has_next(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn are_finished(&self) -> bool {
        self.unfinished == 0
    }

    pub(super) fn add(&mut self, receive: OpId, data: Span, target: Region, is_data: bool) {
        self.unfinished += 1;
        self.queue.push_back(LocalCopy { receive, data, target, is_data, copied: 0 });
    }

    pub fn next_copy(&mut self) -> Option<LocalCopy> {
        self.queue.pop_front()
    }

    /// Counts the piece that `copy` has run. After the last, returns its receive with what that has brought.
    pub(super) fn finish(&mut self, ops: &mut Ops, mut copy: LocalCopy) -> Option<(OpId, Content)> {
        ops.advance(copy.receive, copy.piece_len());
        copy.copied += copy.piece_len();
        if copy.copied < copy.data.len() {
            self.queue.push_back(copy);
            return None;
        }
        self.unfinished -= 1;
        let LocalCopy { receive, data, target, is_data, .. } = copy;
        ops.discard(Content::Data(data));
        Some((receive, if is_data { Content::Data(target.into()) } else { Content::Target(target) }))
    }
}
