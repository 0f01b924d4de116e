//! The future that every verb returns.

use std::{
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
    member: Arc<Member>,
    state: State,
    timeout: Option<Box<Timeout>>,
    /// Turns the completion into what the verb returns.
    output: Output<T>,
}

pub(super) type Output<T> = fn(Completion) -> Result<T>;

enum State {
    /// It ended within its call, having moved this many bytes.
    Ended(Result<usize>, Content),
    Waiting(Wait),
    /// A collective has timed out, and the other ranks are being asked about it.
    Inquiring(Wait),
    /// With the total, if it succeeded.
    Resolved(Option<usize>),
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
        Operation {
            member: self.member.clone(),
            state: State::Waiting(Wait::new(op, companion, deadline)),
            timeout,
            output,
        }
    }

    pub(super) fn wait_without_timeout<T>(&self, op: OpId, output: Output<T>) -> Operation<T> {
        Operation {
            member: self.member.clone(),
            state: State::Waiting(Wait::new(op, None, None)),
            timeout: None,
            output,
        }
    }

    #[inline(always)]
    pub(super) fn ended<T>(&self, sent: Result<usize>, content: Content, output: Output<T>) -> Operation<T> {
        Operation { member: self.member.clone(), state: State::Ended(sent, content), timeout: None, output }
    }
}

impl<T> Operation<T> {
    /// A live count of this operation's bytes. It outlasts the operation, and does not borrow it.
    pub fn progress(&self) -> Progress {
        match &self.state {
            State::Waiting(wait) => self.member.engine().lock().protocol.operations[wait.op].tally.watch(),
            &State::Ended(Ok(total), _) | &State::Resolved(Some(total)) => Progress::new(total, Some(total)),
            State::Ended(Err(_), _) | State::Inquiring(_) | State::Resolved(None) => Progress::new(0, None),
        }
    }

    #[cold]
    fn time_out(&mut self, cx: &mut Context) -> Poll<Completion> {
        let engine = self.member.engine();
        let timeout = self.timeout.as_ref().expect("only a timeout sets a deadline");
        match (mem::replace(&mut self.state, State::Resolved(None)), timeout.purpose) {
            (State::Waiting(mut wait), Purpose::Collective { call, .. }) => {
                engine.abandon(&mut wait);
                let inquiry = engine.begin(|protocol| protocol.inquire(call, &self.member.roster.group));
                self.state = State::Inquiring(Wait::new(inquiry, None, Some(Instant::now() + INQUIRY_TIME)));
                self.poll_completion(cx)
            }
            (State::Waiting(mut wait), _) => {
                let error = timeout.of_messages(engine.rank, engine.unfinished(&wait));
                Poll::Ready(Completion::failed(error, engine.abandon(&mut wait)))
            }
            _ => unreachable!("only a wait has a deadline"),
        }
    }

    #[inline(always)]
    fn poll_completion(&mut self, cx: &mut Context) -> Poll<Completion> {
        let engine = self.member.engine();
        match &mut self.state {
            State::Waiting(wait) => ready!(engine.poll(wait, cx)).map_or_else(|| self.time_out(cx), Poll::Ready),
            State::Ended(Ok(moved), content) => {
                ready!(engine.cooperate(*moved, cx));
                Poll::Ready(Completion { len: *moved, ..Completion::of(mem::take(content)) })
            }
            State::Ended(Err(error), content) => Poll::Ready(Completion::failed(error.clone(), mem::take(content))),
            State::Inquiring(wait) => {
                let content = ready!(engine.poll(wait, cx)).map_or_else(|| engine.abandon(wait), |done| done.content);
                let findings = content.into_value::<Findings>().unwrap_or_default();
                let timeout = self.timeout.as_ref().expect("only a timeout leads to an inquiry");
                Poll::Ready(Completion::failed(timeout.of_collective(engine.rank, findings), Content::Nothing))
            }
            State::Resolved(_) => Poll::Pending,
        }
    }
}

impl<T> Future for Operation<T> {
    type Output = Result<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<T>> {
        let mut completion = ready!(self.poll_completion(cx));
        let group = &self.member.roster.group;
        if !group.is_whole_job() {
            completion.source = group.place_of(completion.source).unwrap_or_default();
            completion.error = completion.error.map(|error| group.renumber(&error));
        }
        self.state = State::Resolved(completion.error.is_none().then_some(completion.len));
        Poll::Ready((self.output)(completion))
    }
}

impl<T> FusedFuture for Operation<T> {
    fn is_terminated(&self) -> bool {
        matches!(self.state, State::Resolved(_))
    }
}

impl<T> Drop for Operation<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let State::Waiting(wait) | State::Inquiring(wait) = &mut self.state {
            self.member.engine().abandon(wait);
        }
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
