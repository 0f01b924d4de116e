//! How far this rank has got in leaving, and who waits for that.

use crate::protocol::ops::{Kind, OpId, Ops};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    #[default]
    Running,
    /// Starts nothing more, and finishes what it began.
    Leaving,
    /// Has said goodbye, and waits for each peer to close its link. Closing first could reset unread data.
    Parting,
    /// Has no link left, and waits for the executor to close the backends.
    Stopping,
    Closed,
}

#[derive(Default)]
pub struct Exit {
    waiters: Vec<OpId>,
    has_happened: bool,
}

impl Exit {
    /// An operation that completes once this rank has [exited](Self::happen).
    pub fn watch(&mut self, ops: &mut Ops) -> OpId {
        let op = ops.begin(Kind::Plain, None, 0, 0);
        self.waiters.push(op);
        if self.has_happened {
            self.happen(ops);
        }
        op
    }

    /// The executor has let go of its threads and descriptors.
    pub fn happen(&mut self, ops: &mut Ops) {
        self.has_happened = true;
        self.waiters.drain(..).for_each(|op| ops.complete(op, None));
    }

    pub fn first_waiter(&self) -> Option<OpId> {
        self.waiters.first().copied()
    }
}
