//! What an operation does and says when its time has run out.

use std::{
    mem,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use crate::{
    Error, ErrorKind, Rank, Tag,
    progress::{Engine, Wait},
    protocol::{Completion, Content, Findings, Group, OpId},
    wire::{CallId, Signature},
};

/// Long enough to open a link and hear back across a loaded cluster.
const INQUIRY_TIME: Duration = Duration::from_millis(250);

/// What an operation waits for. `None` is any.
#[derive(Clone, Copy)]
pub enum Purpose {
    Send { to: Rank, tag: Tag },
    Receive { from: Option<Rank>, tag: Option<Tag> },
    Exchange { to: Rank, from: Rank, tag: Tag },
    Collective { call: CallId, signature: Signature },
    Access { owner: Rank },
    Request { to: Rank, tag: Tag },
    Stream,
    Shutdown,
}

pub struct Timeout {
    limit: Duration,
    purpose: Purpose,
    stage: Stage,
}

enum Stage {
    Running,
    /// It is being withdrawn.
    Expired,
    /// An exchange's send is being withdrawn first, since the error is to say whether that worked. This is the wait for
    /// its receive.
    Exchanging(Wait),
    /// A collective is being called off, while this inquiry asks who has not called it.
    CallingOff(OpId),
    /// The wait is for that inquiry now. The collective has left this memory.
    Inquiring(Content),
}

impl Timeout {
    pub fn new(limit: Duration, purpose: Purpose) -> Self {
        Self { limit, purpose, stage: Stage::Running }
    }

    /// Goes on from a poll of `wait`, which has `ended` or else met its deadline.
    pub fn poll(
        &mut self,
        engine: &Engine,
        group: &Arc<Group>,
        wait: &mut Wait,
        mut ended: Option<Completion>,
        cx: &mut Context,
    ) -> Poll<Completion> {
        loop {
            if let Some(outcome) = self.step(engine, group, wait, ended) {
                return Poll::Ready(outcome);
            }
            let mut done = Completion::default();
            ended = ready!(wait.poll(engine, &mut done, cx)).then_some(done);
        }
    }

    /// Returns the outcome, unless there is more to wait for.
    fn step(
        &mut self,
        engine: &Engine,
        group: &Group,
        wait: &mut Wait,
        ended: Option<Completion>,
    ) -> Option<Completion> {
        let is_cancelled = |done: &Completion| done.error.as_ref().is_some_and(|it| it.kind() == ErrorKind::Cancelled);
        match (&mut self.stage, ended) {
            (Stage::Running, None) => {
                (self.stage, wait.deadline) = match self.purpose {
                    Purpose::Collective { call, .. } => {
                        let inquiry = engine.begin(|protocol| protocol.inquire(call, group));
                        (Stage::CallingOff(inquiry), Some(Instant::now() + INQUIRY_TIME))
                    }
                    Purpose::Exchange { .. } if let Some(send) = wait.split_off() => {
                        (Stage::Exchanging(mem::replace(wait, send)), None)
                    }
                    _ => (Stage::Expired, None),
                };
                wait.cancel(engine);
            }
            (Stage::Exchanging(receive), Some(sent)) => {
                mem::swap(wait, receive);
                (self.stage, wait.deadline) = (Stage::Expired, None);
                if sent.error.is_none() {
                    wait.cancel(engine);
                    return None;
                }
                let ([is_unreceived, _], content) = (wait.unfinished(engine), wait.abandon(engine));
                let error = is_cancelled(&sent).then(|| self.of_messages(group.own(), [is_unreceived, true]));
                return Some(Completion { error: error.or(sent.error), ..Completion::of(content) });
            }
            (Stage::Expired, Some(done)) if is_cancelled(&done) => {
                return Some(Completion::failed(self.of_messages(group.own(), [true, false]), done.content));
            }
            (&mut Stage::CallingOff(inquiry), Some(done)) if is_cancelled(&done) => {
                if matches!(self.purpose, Purpose::Collective { call, .. } if !call.is_agreement()) {
                    engine.begin(|protocol| protocol.diagnostics.inquiries.hurry(&mut protocol.ops, inquiry));
                }
                (self.stage, *wait) = (Stage::Inquiring(done.content), Wait::new(inquiry, None, wait.deadline));
            }
            (Stage::CallingOff(_), None) if engine.lock().protocol.collectives().is_committed(wait.op) => {
                wait.deadline = None
            }
            // Some rank is silent. A drop is safe whatever it answers later.
            (&mut Stage::CallingOff(inquiry), None) => {
                (self.stage, *wait) = (Stage::Inquiring(wait.abandon(engine)), Wait::new(inquiry, None, wait.deadline));
            }
            (Stage::Inquiring(content), answers) => {
                let (content, answers) =
                    (mem::take(content), answers.map_or_else(|| wait.abandon(engine), |it| it.content));
                return Some(Completion::failed(
                    self.of_collective(group.own(), answers.into_value().unwrap_or_default()),
                    content,
                ));
            }
            (_, done) => {
                self.end(engine);
                return done;
            }
        }
        None
    }

    /// Lets go of what it has under way beside the operation's own wait.
    pub fn end(&mut self, engine: &Engine) {
        match mem::replace(&mut self.stage, Stage::Expired) {
            Stage::CallingOff(inquiry) => engine.begin(|protocol| protocol.give_up(inquiry)),
            Stage::Exchanging(mut receive) => drop(receive.abandon(engine)),
            _ => {}
        }
    }

    fn error(&self, rank: Rank, mut absent: Vec<Rank>, waiting: &str) -> Error {
        absent.retain(|&absent| absent != rank);
        absent.sort_unstable();
        absent.dedup();
        let limit = humantime::format_duration(self.limit);
        Error::blaming(ErrorKind::Timeout, absent, format!("rank {rank} waited {limit} for {waiting}"))
    }

    /// `unfinished` tells that of the operation, and of its companion.
    fn of_messages(&self, rank: Rank, unfinished: [bool; 2]) -> Error {
        let send = |to, tag| (Some(to), format!("rank {to} to receive its message with tag {tag}"));
        let receive = |from: Option<Rank>, tag: Option<Tag>| {
            let source = from.map_or("any rank".into(), |from| format!("rank {from}"));
            let tag = tag.map_or("any tag".into(), |tag| format!("tag {tag}"));
            (from, format!("a message from {source} with {tag}"))
        };
        let (absent, waiting) = match self.purpose {
            Purpose::Exchange { to, from, tag } if unfinished == [true; 2] => {
                let both = [receive(Some(from), Some(tag)).1, send(to, tag).1];
                return self.error(rank, vec![from, to], &both.join(", and for "));
            }
            Purpose::Exchange { to, tag, .. } if unfinished[1] => send(to, tag),
            Purpose::Exchange { from, tag, .. } => {
                (Some(from), receive(Some(from), Some(tag)).1 + "; its own has been sent, so try again with `recv_as`")
            }
            Purpose::Send { to, tag } => send(to, tag),
            Purpose::Receive { from, tag } => receive(from, tag),
            Purpose::Access { owner } => (Some(owner), format!("an access to the window of rank {owner}")),
            Purpose::Request { to, tag } => (Some(to), format!("rank {to} to answer its request with tag {tag}")),
            Purpose::Stream => (None, "a stream".into()),
            Purpose::Collective { .. } | Purpose::Shutdown => {
                (None, "other ranks to finish what it began; its shutdown goes on".into())
            }
        };
        self.error(rank, Vec::from_iter(absent), &waiting)
    }

    fn of_collective(&self, rank: Rank, findings: Findings) -> Error {
        let waiting = match self.purpose {
            Purpose::Collective { signature, .. } => format!("{signature}{findings}"),
            _ => findings.to_string(),
        };
        self.error(rank, [findings.absent, findings.silent].concat(), &waiting)
    }
}
