//! Futures that the executor runs for a handle that may never be polled, or is gone.

use std::{future::poll_fn, sync::Arc};

use super::{Engine, Task};
use crate::{
    Result,
    protocol::{Completion, Content, Expects, OpId, Pattern, Receive, Sink},
};

/// What such a future receives with. Unlike an [`Operation`](crate::Operation), it does not keep its rank in the job.
pub struct BackgroundTask {
    pub engine: Arc<Engine>,
    op: OpId,
}

impl BackgroundTask {
    /// To be awaited to its end. It fails when this rank begins to leave.
    pub async fn receive(&self, pattern: Pattern) -> Completion {
        let step =
            self.engine.receive(Receive { pattern, expects: Expects::Anything, sink: Sink::Data }, Some(self.op));
        poll_fn(|_| self.engine.poll_step(step)).await
    }
}

impl Engine {
    /// Runs `work` up to its first wait, and the rest whenever the executor is driven.
    pub fn spawn<F: Future<Output = Result<Content>> + Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(BackgroundTask) -> F,
    ) -> Result<OpId> {
        let mut core = self.lock();
        let op = core.protocol.begin_aide()?;
        core.tasks.insert(op, Task::default());
        drop(core);
        let work = work(BackgroundTask { engine: self.clone(), op });
        let future =
            async { work.await.map_or_else(|error| Completion::failed(error, Content::Nothing), Completion::of) };
        self.disarm(&mut self.run_task(op, Box::pin(future)));
        Ok(op)
    }
}
