//! The future that every verb returns.

use std::{
    any::Any,
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use futures::future::FusedFuture;

use super::{
    Communicator, Member,
    timeout::{INQUIRY_TIME, Purpose, Timeout},
};
use crate::{
    Error, Progress, Result,
    memory::SendCell,
    progress::Wait,
    protocol::{Completion, Content, Findings, OpId},
};

/// An operation under way. It began at its call, and goes on whether or not it is polled, on any executor.
///
/// Dropping or forgetting it is always safe:
///
/// - A dropped send or collective finishes in the background, so the other ranks never notice.
/// - A dropped receive consumes nothing. Its message returns to its place, and is matched again.
#[must_use = "an operation goes on without being awaited, but its result and any error are lost"]
pub struct Operation<T> {
    state: State<T>,
}

/// Turns the completion into what the verb returns.
pub(super) type Output<T> = fn(Completion) -> Result<T>;

enum State<T> {
    /// It ended within its call.
    Ended {
        /// Taken by the poll that resolves it.
        result: Option<SendCell<Result<T>>>,
        /// The bytes that it moved, if it succeeded.
        total: Option<usize>,
        /// Its first poll is to yield, unless another has by then.
        yields: Option<Arc<Member>>,
    },
    UnderWay(UnderWay, Output<T>),
}

struct UnderWay {
    member: Arc<Member>,
    wait: Wait,
    stage: Stage,
    timeout: Option<Box<Timeout>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    /// A collective has timed out, and the other ranks are being asked about it.
    Inquiring,
    Over,
}

impl Communicator {
    #[inline(always)]
    pub(super) fn wait_for<T>(
        &self,
        op: OpId,
        companion: Option<OpId>,
        purpose: Purpose,
        output: Output<T>,
    ) -> Operation<T> {
        // A deadline beyond the end of the clock is none.
        let deadline = self.timeout.and_then(|limit| Instant::now().checked_add(limit));
        let timeout = self.timeout.map(|limit| Box::new(Timeout { limit, purpose }));
        self.under_way(Wait::new(op, companion, deadline), timeout, output)
    }

    pub(super) fn wait_without_timeout<T>(&self, op: OpId, output: Output<T>) -> Operation<T> {
        self.under_way(Wait::new(op, None, None), None, output)
    }

    #[inline(always)]
    fn under_way<T>(&self, wait: Wait, timeout: Option<Box<Timeout>>, output: Output<T>) -> Operation<T> {
        let under_way = UnderWay { member: self.member.clone(), wait, stage: Stage::Waiting, timeout };
        Operation { state: State::UnderWay(under_way, output) }
    }

    /// An operation that has succeeded within its call.
    #[inline(always)]
    pub(super) fn ready<T: Send>(&self, value: T, moved: usize) -> Operation<T> {
        let yields = self.engine().effort.add(moved).then(|| self.member.clone());
        Operation { state: State::Ended { result: Some(SendCell::new(Ok(value))), total: Some(moved), yields } }
    }

    #[inline(always)]
    pub(super) fn ended<T: Send>(&self, moved: Result<usize>, content: Content, output: Output<T>) -> Operation<T> {
        let len = *moved.as_ref().unwrap_or(&0);
        let error =
            moved.err().map(|error| if self.group().is_whole_job() { error } else { self.group().renumber(&error) });
        match output(Completion { error, len, ..Completion::of(content) }) {
            Ok(value) => self.ready(value, len),
            failure => {
                Operation { state: State::Ended { result: Some(SendCell::new(failure)), total: None, yields: None } }
            }
        }
    }
}

impl<T> Operation<T> {
    /// A live count of this operation's bytes. It outlasts the operation, and does not borrow it.
    pub fn progress(&self) -> Progress {
        match &self.state {
            State::UnderWay(UnderWay { member, wait, stage: Stage::Waiting, .. }, _) => {
                member.engine().lock().protocol.ops.tally(wait.op).watch()
            }
            State::UnderWay(..) => Progress::new(0, None),
            &State::Ended { total, .. } => Progress::new(total.unwrap_or(0), total),
        }
    }

    /// Whether a poll would have nothing to wait for. Unlike a poll, it does not drive the executor.
    pub(super) fn is_finished(&self) -> bool {
        match &self.state {
            State::UnderWay(UnderWay { member, wait, .. }, _) => wait.unfinished(member.engine()) == [false; 2],
            State::Ended { .. } => true,
        }
    }
}

impl UnderWay {
    #[inline(always)]
    fn poll(&mut self, done: &mut Completion, cx: &mut Context) -> Poll<()> {
        let is_done = ready!(self.wait.poll(self.member.engine(), done, cx));
        if !is_done || self.stage == Stage::Inquiring {
            *done = ready!(self.time_out(is_done.then(|| mem::take(done)), cx));
        }
        self.stage = Stage::Over;
        let group = &self.member.roster.group;
        if !group.is_whole_job() {
            done.source = group.place_of(done.source).unwrap_or_default();
            done.error = done.error.take().map(|error| group.renumber(&error));
        }
        Poll::Ready(())
    }

    /// The deadline has passed, or the inquiry after it has ended with `answers`.
    #[cold]
    fn time_out(&mut self, mut answers: Option<Completion>, cx: &mut Context) -> Poll<Completion> {
        let Self { member, wait, stage, timeout } = self;
        let (engine, timeout) = (member.engine(), timeout.as_ref().expect("only a timeout sets a deadline"));
        let Purpose::Collective { call, .. } = timeout.purpose else {
            let error = timeout.of_messages(engine.rank, wait.unfinished(engine));
            return Poll::Ready(Completion::failed(error, wait.abandon(engine)));
        };
        if mem::replace(stage, Stage::Inquiring) == Stage::Waiting {
            wait.abandon(engine);
            let inquiry = engine.begin(|protocol| protocol.inquire(call, &member.roster.group));
            *wait = Wait::new(inquiry, None, Some(Instant::now() + INQUIRY_TIME));
            let mut done = Completion::default();
            answers = ready!(wait.poll(engine, &mut done, cx)).then_some(done);
        }
        let content = answers.map_or_else(|| wait.abandon(engine), |done| done.content);
        let findings = content.into_value::<Findings>().unwrap_or_default();
        Poll::Ready(Completion::failed(timeout.of_collective(engine.rank, findings), Content::Nothing))
    }
}

impl Drop for UnderWay {
    #[inline(always)]
    fn drop(&mut self) {
        if self.stage != Stage::Over {
            self.wait.abandon(self.member.engine());
        }
    }
}

impl<T> Future for Operation<T> {
    type Output = Result<T>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<T>> {
        let state = &mut self.get_mut().state;
        match state {
            State::UnderWay(under_way, output) => {
                let mut done = Completion::default();
                ready!(under_way.poll(&mut done, cx));
                let total = done.error.is_none().then_some(done.len);
                // Before the state is replaced, which may drop the last handle to the job.
                let result = output(done);
                *state = State::Ended { result: None, total, yields: None };
                Poll::Ready(result)
            }
            State::Ended { result, yields, .. } => {
                if let Some(member) = yields.take().filter(|member| member.engine().effort.add(0)) {
                    return member.engine().effort.step_aside(cx);
                }
                result.take().map_or(Poll::Pending, |result| Poll::Ready(result.open()))
            }
        }
    }
}

impl<T> FusedFuture for Operation<T> {
    fn is_terminated(&self) -> bool {
        matches!(self.state, State::Ended { result: None, .. })
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Operation").field("resolved", &self.is_terminated()).finish_non_exhaustive()
    }
}

#[inline]
pub(super) fn unit(completion: Completion) -> Result<()> {
    completion.error.map_or(Ok(()), Err)
}

/// What an operation that makes a `V` has made.
pub(super) fn value<V: Any>(done: Completion) -> Result<V> {
    done.error.map_or(Ok(()), Err)?;
    Ok(done.content.into_value().expect("an operation that succeeds, and keeps its job, has its value"))
}

/// The caller's buffer, or the error with that buffer in it where it is free.
#[inline(always)]
pub(super) fn target<B: crate::Target>(error: Option<Error>, content: Content) -> Result<B> {
    match (error, content) {
        (None, Content::Target(region)) => Ok(B::from_region(region)),
        (Some(error), Content::Target(region)) => Err(error.returning(B::from_region(region))),
        (Some(error), _) => Err(error),
        (None, _) => unreachable!("an operation that succeeds has let go of its target"),
    }
}
