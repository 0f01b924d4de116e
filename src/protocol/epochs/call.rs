//! The program's `advance`, from its call until its result has been taken.

use std::{any::Any, sync::Arc};

use crate::{
    Error, ErrorKind, Result,
    protocol::{
        membership::Group,
        ops::{Content, Kind, OpId, Ops},
    },
};

/// What an `advance` completes with.
pub struct Advanced {
    pub committed: bool,
    pub group: Arc<Group>,
    pub step: u64,
    /// What its caller gave it to keep.
    pub context: Box<dyn Any + Send + Sync>,
}

#[derive(Default)]
pub struct Call {
    /// Until it completes.
    pending: Option<OpId>,
    /// One that was given up, with its vote. A vote cannot be taken back, so it goes on, and the next call takes it up.
    set_aside: Option<(OpId, bool)>,
    latest: Option<(OpId, bool)>,
}

impl Call {
    /// Returns the operation, and whether it is a new one.
    pub fn begin(&mut self, ops: &mut Ops, ok: bool, context: Content) -> Result<(OpId, bool)> {
        let misuse = |message| Err(Error::new(ErrorKind::InvalidArgument, message));
        match (self.set_aside, self.pending) {
            (Some((_, true)), _) if !ok => misuse(
                "an `advance` was given up after voting `true`, and a vote cannot be taken back; \
                 await `advance(true)` for its outcome, and then vote in the next",
            ),
            (Some((op, _)), _) => {
                self.set_aside = None;
                Ok((op, false))
            }
            (None, Some(_)) => misuse("`advance` was called while another was under way; await each before the next"),
            (None, None) => {
                let op = ops.begin(Kind::Advance, None, 0, 0);
                *ops.content(op) = context;
                (self.pending, self.latest) = (Some(op), Some((op, ok)));
                Ok((op, true))
            }
        }
    }

    pub fn pending(&self) -> Option<OpId> {
        self.pending
    }

    /// Whether the program has yet to learn how a step has ended, or to have it end.
    pub fn is_open(&self) -> bool {
        self.pending.is_some() || self.set_aside.is_some()
    }

    /// The program has gone on past any but the latest.
    pub fn set_aside(&mut self, ops: &mut Ops, op: OpId) {
        match self.latest.filter(|&(latest, _)| latest == op) {
            None => ops.give_up(op),
            latest => self.set_aside = latest,
        }
    }

    pub fn complete(&mut self, ops: &mut Ops, committed: bool, group: &Arc<Group>, step: u64) {
        if let Some(op) = self.pending.take()
            && let Content::Value(context) = std::mem::take(ops.content(op))
        {
            ops.end(op, None, Content::Value(Box::new(Advanced { committed, group: group.clone(), step, context })));
        }
    }

    /// No call will follow.
    pub fn close(&mut self, ops: &mut Ops, error: &Error) {
        self.pending.take().into_iter().for_each(|op| ops.complete(op, Some(error.clone())));
        self.set_aside.take().into_iter().for_each(|(op, _)| ops.give_up(op));
    }
}
