//! A broadcast stream across hosts. Its parts leave the root's host once, and pass along a chain of the other hosts'
//! leaders, each of which also serves its own host.
//!
//! Background tasks pass them on, so no reader waits for another's program. Credit still goes from each reader straight to
//! the root, and bounds what any rank holds. The root keeps each part until all have taken it. So a rank that loses its
//! parent gets the rest from the root, and goes on serving its own children.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use futures::future::{OptionFuture, join};

use super::{CUT, END, KINDS, LOST, MORE, Route};
use crate::{
    Communicator, Operation, Rank, Result, Tag,
    communicator::operation,
    memory::Span,
    progress::{BackgroundTask, Engine},
    protocol::{Content, LONGEST_WINDOW, Protocol},
    sync::lock,
};

/// A part waits for its whole at each host, so it is short. The window holds two for each of 64 hosts.
pub const LONGEST_PART: usize = 256 << 10;
pub const WINDOW: usize = LONGEST_WINDOW;
/// Enough that a short link stays busy.
const FEWEST_AHEAD: usize = 4;
/// A leader tells the root whenever this much more has come, so that a slow stream is not taken for a stalled one.
const REPORTED_AFTER: usize = 1 << 20;

// What a relay tells the root, before its last note, which is `END`.
const RESEND: Tag = MORE;
const PROGRESS: Tag = CUT;

/// The tag of the messages that open the hops. Those that open the pipes have 0.
fn opening_tag(root: Rank) -> Tag {
    1 + root as Tag
}

fn children(world: &Communicator, root: Rank) -> impl Iterator<Item = Rank> {
    (0..world.size()).filter(move |&rank| world.roster().relay_of(root, rank) == Some(world.rank()))
}

/// What the root has sent. The executor's lock is never taken under its own.
#[derive(Default)]
struct Log {
    /// How many parts came before those that it still has.
    released: u64,
    parts: VecDeque<Span>,
    ending: Option<Tag>,
    /// The ranks that get their parts from the root.
    attached: Vec<Route>,
    /// How many notes of progress have come.
    progress: usize,
}

impl Log {
    fn len(&self) -> u64 {
        self.released + self.parts.len() as u64
    }

    /// Sends a rank all that follows the `first` parts, now and from now on.
    fn attach(&mut self, protocol: &mut Protocol, route: Route, first: u64) {
        if !(self.released..=self.len()).contains(&first) {
            return route.send(protocol, LOST, first, Span::default());
        }
        for (part, number) in self.parts.iter().zip(self.released..).filter(|&(_, number)| number >= first) {
            route.send(protocol, MORE, number, part.clone());
        }
        match self.ending {
            Some(kind) => route.send(protocol, kind, self.len(), Span::default()),
            None => self.attached.push(route),
        }
    }
}

/// The root's end. Dropping it cuts the stream, unless that has ended.
pub struct Source {
    engine: Arc<Engine>,
    log: Arc<Mutex<Log>>,
}

impl Source {
    pub fn new(world: &Communicator) -> Self {
        Self { engine: world.engine().clone(), log: Arc::default() }
    }

    /// Adds a reader. The operation ends once the stream's last message has reached that rank.
    pub fn serve(&self, world: &Communicator, reader: Rank) -> Result<Operation<()>> {
        let (route, log) = (Route::open(world, reader, opening_tag(world.rank()))?.0.relayed(None), self.log.clone());
        if world.roster().relay_of(world.rank(), reader) == Some(world.rank()) {
            self.engine.begin(|protocol| lock(&log).attach(protocol, route.clone(), 0));
        }
        let op = self.engine.spawn(|task| async move {
            let error = loop {
                let note = task.receive(route.reverse().receive()).await;
                match (note.error, note.tag % KINDS) {
                    (None, RESEND) => {
                        task.engine.intervene(|it| lock(&log).attach(it, route.clone(), note.tag / KINDS))
                    }
                    (None, PROGRESS) => lock(&log).progress += 1,
                    (error, _) => break error,
                }
            };
            // No credit bounds what it would be sent from now on.
            lock(&log).attached.retain(|other| other.scope != route.scope);
            error.map_or(Ok(Content::Nothing), Err)
        })?;
        Ok(world.wait_without_timeout(op, operation::unit))
    }

    /// Sends a part, and lets go of the first so many, which every reader has `taken`.
    pub fn push(&self, part: Span, taken: u64) {
        self.engine.begin(|protocol| {
            let log = &mut *lock(&self.log);
            log.attached.iter().for_each(|route| route.send(protocol, MORE, log.len(), part.clone()));
            log.parts.push_back(part);
            let spent =
                Vec::from_iter(log.parts.drain(..(taken.clamp(log.released, log.len()) - log.released) as usize));
            log.released += spent.len() as u64;
            protocol.ops.discard(Content::Parts(spent));
        });
    }

    /// Changes as long as parts reach other hosts.
    pub fn progress(&self) -> usize {
        lock(&self.log).progress
    }

    pub fn close(&self) {
        self.end(END);
    }

    fn end(&self, kind: Tag) {
        self.engine.begin(|protocol| {
            let log = &mut *lock(&self.log);
            let (kind, len) = (*log.ending.get_or_insert(kind), log.len());
            log.attached.drain(..).for_each(|route| route.send(protocol, kind, len, Span::default()));
        });
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.end(CUT);
    }
}

/// Begins to pass the root's stream on, from `parent` to this rank's children and to this rank itself. Returns where it
/// arrives here, and an operation that fails with the cause if its last message is [`LOST`].
pub fn begin(world: &Communicator, root: Rank, parent: Rank) -> Result<(Route, Operation<()>)> {
    let (tag, own) = (opening_tag(root), Route::unopened(world, world.group().own()).0);
    let own = own.relayed(Some(world.in_job(root)?));
    let hops = children(world, root).map(|child| Ok(Route::open(world, child, tag)?.0));
    let readers = hops.chain([Ok(own.clone())]).collect::<Result<_>>()?;
    let (scope, root, parent) = (world.scope, world.in_job(root)?, world.in_job(parent)?);
    let op = world.engine().spawn(|task| async move {
        let from_parent = OptionFuture::from((parent != root).then(|| Route::accept(&task, scope, parent, tag)));
        let (from_root, from_parent) = join(Route::accept(&task, scope, root, tag), from_parent).await;
        let mut relay = Relay { task: &task, readers, parts: 0 };
        let ending = relay.run(&from_root, from_parent).await;
        relay.pass_on(*ending.as_ref().unwrap_or(&LOST), &Span::default());
        from_root.iter().for_each(|root| root.feed_back(END, relay.parts, 0));
        ending.map(|_| Content::Nothing)
    })?;
    Ok((own, world.wait_without_timeout(op, operation::unit)))
}

struct Relay<'a> {
    task: &'a BackgroundTask,
    readers: Vec<Route>,
    parts: u64,
}

impl Relay<'_> {
    /// Returns the kind of the stream's last message. Without a parent, the root is that.
    async fn run(&mut self, root: &Result<Route>, parent: Option<Result<Route>>) -> Result<Tag> {
        let has_parent = parent.is_some();
        let mut ending = Ok(LOST);
        if let Some(Ok(parent)) = parent {
            ending = self.follow(parent, root).await;
        }
        if matches!(ending, Ok(LOST) | Err(_)) {
            let route = root.clone()?;
            has_parent.then(|| route.feed_back(RESEND, self.parts, 0));
            ending = self.follow(route, root).await;
        }
        ending
    }

    /// Passes on the parts that come by `route`, up to its last message or the first that is missing.
    async fn follow(&mut self, route: Route, root: &Result<Route>) -> Result<Tag> {
        let (engine, route, mut ahead, mut unreported) = (&self.task.engine, route.relayed(None), VecDeque::new(), 0);
        let (ending, has_ended) = loop {
            while ahead.len() < FEWEST_AHEAD.max(route.need() / LONGEST_PART) {
                ahead.push_back(self.task.post(route.receive()));
            }
            let done = self.task.finish(ahead.pop_front().expect("some are posted")).await;
            match (done.error, done.tag % KINDS, done.content) {
                (Some(error), ..) => break (Err(error), false),
                (None, kind, _) if done.tag / KINDS != self.parts => break (Ok(LOST), kind != MORE),
                (None, MORE, Content::Data(part)) => {
                    self.pass_on(MORE, &part);
                    (self.parts, unreported) = (self.parts + 1, unreported + part.len());
                    if unreported >= REPORTED_AFTER && route.is_network() {
                        root.iter().for_each(|root| root.feed_back(PROGRESS, self.parts, 0));
                    }
                    unreported %= REPORTED_AFTER;
                }
                (None, kind, _) => break (Ok(kind), true),
            }
        };
        engine.begin(|protocol| ahead.into_iter().rev().for_each(|receive| protocol.give_up(receive)));
        if !has_ended {
            route.drain(drop);
        }
        ending
    }

    fn pass_on(&self, kind: Tag, data: &Span) {
        let send =
            |protocol: &mut _| self.readers.iter().for_each(|to| to.send(protocol, kind, self.parts, data.clone()));
        self.task.engine.intervene(send);
    }
}
