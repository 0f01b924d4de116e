//! Who is there: the life of each link, departures and the notices of them, and this rank's own leaving.
//!
//! A rank that anyone counts as failed has failed for all, since survivors must come to one view. The exception is the
//! word of a rank that was itself nearly silent: after a partition, each side would otherwise bring down the other.

mod agreement;
mod detector;
pub mod errors;
mod group;

use std::{
    collections::VecDeque,
    io, mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

pub use self::{
    agreement::{AgreeStep, Agreements, Survivors},
    detector::{Timing, are_neighbours},
    group::{Group, WHOLE_JOB},
};
use self::{
    detector::Detector,
    errors::{broke_protocol, closed, failed, left, put_out, reported},
};
use super::{
    ops::{Event, Kind, OpId, Ops, Violation},
    per_rank::PerRank,
};
use crate::{
    Error, Rank, Result,
    wire::{Departure, Frame},
};

/// How long news is given to cross the job, and a link to deliver what a dead rank wrote to it.
const SETTLING_TIME: Duration = Duration::from_millis(500);
/// How many ranks are dialled, at once and at most, in search of where a partition ends.
const SEARCH_STEP: usize = 64;
const MOST_DIALS: usize = 256;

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

/// What the executor is to do.
#[derive(Clone, Copy)]
pub enum Action {
    Dial(Rank),
    /// See whether that rank still listens, and if not, [say so](Membership::handle_notice).
    Probe(Rank),
    /// Close that link, and then call [`Membership::link_closed`].
    Close(Rank),
    /// Close the backends, and then call [`Membership::stopped`].
    Stop,
}

/// Why a rank that dials is turned away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    /// This rank has shut down.
    Leaving,
    /// This rank knows the dialler to have departed, and it cannot come back.
    Departed,
    /// This rank has been cut off itself.
    Expelled,
}

/// Why a rank could not be dialled.
pub enum Unreachable {
    /// It answered that it has shut down.
    Left,
    /// The kernel of this host, which is its host too, says in this way that it has exited. That is proof.
    Gone(String),
    /// It seems to have crashed, for this reason. A firewall or a proxy could have caused that.
    Lost(String),
    /// It may still run, but gave no link, for this reason.
    Silent(String),
    /// It answered that it counts this rank as failed.
    Dismissed,
    /// Neither rank has failed, but one is short of something, such as descriptors.
    Local(Error),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Absent,
    Dialling,
    Open,
    /// Its frames are ignored until the executor has closed it.
    Closing,
    Closed,
}

#[derive(Default)]
struct Member {
    link: Stage,
    /// How many connections from it are being turned into a link.
    admitted: usize,
    /// It has announced that it starts nothing more.
    is_leaving: bool,
    said_goodbye: bool,
    heard_goodbye: bool,
    departure: Option<(Departure, Error)>,
    /// What others say became of it, and since when. A link of this rank's own may still hold its last messages.
    notice: Option<(Departure, Duration)>,
}

impl Member {
    fn has_failed(&self) -> bool {
        self.departure.as_ref().is_some_and(|(how, _)| *how != Departure::Left)
    }

    /// Whether it can send no more messages.
    fn is_gone(&self) -> bool {
        self.is_leaving || self.departure.is_some()
    }
}

/// A suspect's notice that `rank` is cut off. It counts from `due` on, unless its sender has gone by then.
struct DeferredNotice {
    from: Rank,
    rank: Rank,
    due: Duration,
}

#[derive(Default)]
pub struct Membership {
    rank: Rank,
    size: usize,
    phase: Phase,
    members: PerRank<Member>,
    pub detector: Detector,
    pub actions: VecDeque<Action>,
    /// How many other ranks can send no more messages, and the next round the ring that can.
    gone: usize,
    successor: Rank,
    /// The ranks that have departed, in the order in which this one learnt of it.
    departures: Vec<Rank>,
    /// The operations that wait for the next departure, and for this rank's own.
    failure_waiters: Vec<OpId>,
    shutdowns: Vec<OpId>,
    deferred_notices: Vec<DeferredNotice>,
    has_exited: bool,
    /// Set once another rank has said that this one is cut off, with how many had departed by then.
    put_out: Option<(usize, Error)>,
    /// Set, for good, once this rank has begun to leave or another has departed. Relaxed: whoever must see that has
    /// heard of the cause through the executor's lock.
    is_troubled: Arc<AtomicBool>,
}

impl Membership {
    pub fn new(rank: Rank, size: usize, timing: Timing, is_troubled: Arc<AtomicBool>) -> Self {
        let (members, detector, successor) = (PerRank::new(size), Detector::new(size, timing), (rank + 1) % size);
        Self { rank, size, members, detector, successor, is_troubled, ..Self::default() }
    }

    // Opening links.

    /// Asks for a link, unless there is or was one.
    #[inline]
    pub fn connect(&mut self, rank: Rank) {
        let member = self.members.at(rank);
        if member.link == Stage::Absent {
            member.link = Stage::Dialling;
            self.actions.push_back(Action::Dial(rank));
        }
    }

    /// Keeps a link to the next rank that can still send, so that notices go round however many ranks depart.
    pub fn connect_to_successor(&mut self) {
        if self.phase == Phase::Running && !self.is_put_out() && self.gone < self.size - 1 {
            while self.successor == self.rank || self.members.at(self.successor).is_gone() {
                self.successor = (self.successor + 1) % self.size;
            }
            self.connect(self.successor);
        }
    }

    /// Lets `rank` set up a link.
    pub fn admit(&mut self, rank: Rank) -> Result<(), Denial> {
        match self.members.at(rank) {
            _ if self.put_out.is_some() => return Err(Denial::Expelled),
            member if member.has_failed() => return Err(Denial::Departed),
            member if self.phase >= Phase::Parting || member.departure.is_some() => return Err(Denial::Leaving),
            member => member.admitted += 1,
        }
        Ok(())
    }

    pub fn link_abandoned(&mut self, ops: &mut Ops, rank: Rank) {
        let member = self.members.at(rank);
        member.admitted = member.admitted.saturating_sub(1);
        if let Some((how, _)) = member.notice {
            self.handle_notice(ops, rank, how);
        }
    }

    /// Returns false if the link is not wanted, as one of its ends has departed.
    pub fn link_opened(&mut self, rank: Rank, now: Duration) -> bool {
        let member = self.members.at(rank);
        member.admitted = 0;
        let is_wanted = self.phase < Phase::Parting && matches!(member.link, Stage::Absent | Stage::Dialling);
        if is_wanted {
            member.link = Stage::Open;
            self.detector.link_opened(rank, are_neighbours(self.rank, rank, self.size), now);
        }
        is_wanted
    }

    pub fn dial_failed(&mut self, ops: &mut Ops, rank: Rank, why: Unreachable) {
        // While a large job ends, a notice can lag far behind its rank.
        let is_ending = self.members.iter().any(|(_, member)| member.is_gone() && !member.has_failed());
        let (own, member) = (self.rank, self.members.at(rank));
        match (why, member.notice.map(|(how, _)| how)) {
            _ if member.link != Stage::Dialling => {}
            (Unreachable::Local(error), _) => {
                // What waited for the link fails, and the next operation tries again.
                member.link = Stage::Absent;
                ops.raise(Event::DialFailed(rank, error));
            }
            (Unreachable::Dismissed, _) => self.dismissed_by(ops, rank),
            (Unreachable::Left, _) | (_, Some(Departure::Left)) => {
                self.mark_departed(ops, rank, Departure::Left, left(own, rank))
            }
            (Unreachable::Gone(_), None) if is_ending => {
                self.mark_departed(ops, rank, Departure::Left, left(own, rank))
            }
            (Unreachable::Gone(reason), _) | (Unreachable::Silent(reason), Some(Departure::Failed)) => {
                self.mark_departed(ops, rank, Departure::Failed, failed(own, rank, reason));
            }
            (Unreachable::Silent(reason) | Unreachable::Lost(reason), _) => {
                self.mark_departed(ops, rank, Departure::CutOff, failed(own, rank, reason));
                self.search_beyond(rank);
            }
        }
    }

    /// Nobody within reach was watching `rank`, so more may be lost with it. Finding one each timeout would take hours.
    fn search_beyond(&mut self, rank: Rank) {
        let under_way = self.members.ranks_where(|member| member.link == Stage::Dialling).len();
        let is_unknown = |&other: &Rank| {
            other != self.rank && self.members.get(other).is_none_or(|member| member.link == Stage::Absent)
        };
        let room = if self.phase == Phase::Running { MOST_DIALS.saturating_sub(under_way) } else { 0 };
        for other in Vec::from_iter((rank..self.size).chain(0..rank).filter(is_unknown).take(room.min(SEARCH_STEP))) {
            self.connect(other);
        }
    }

    // Departures.

    /// Decides whether the end of a link proves that its peer has exited. It does not if the peer, or a third rank
    /// whose word the peer takes, may have cut this one off instead.
    pub fn link_failed(&mut self, ops: &mut Ops, rank: Rank, error: &io::Error) {
        use io::ErrorKind::{HostUnreachable, InvalidData, NetworkUnreachable, TimedOut};
        let (own, member) = (self.rank, self.members.at(rank));
        let may_run = matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable);
        let has_resumed = self.detector.has_just_resumed(ops.now);
        let lost = |reason| {
            if has_resumed { errors::lost_while_suspended(own, rank, error) } else { failed(own, rank, reason) }
        };
        let (how, error) = match error.kind() {
            _ if member.link != Stage::Open => return,
            _ if member.heard_goodbye => (Departure::Left, left(own, rank)),
            InvalidData => (Departure::CutOff, broke_protocol(own, rank, error)),
            _ if may_run || self.detector.is_unheard_by(rank) => {
                self.detector.was_suspended |= has_resumed;
                (
                    Departure::CutOff,
                    lost(format!("{error}, after a time in which one of the two may have seemed silent")),
                )
            }
            _ if self.detector.doubts_network(ops.now) => {
                self.actions.push_back(Action::Probe(rank));
                (Departure::CutOff, lost(error.to_string()))
            }
            _ => (Departure::Failed, lost(error.to_string())),
        };
        self.mark_departed(ops, rank, how, error);
    }

    /// An open link could not be resumed, and has delivered all that it had brought.
    pub fn link_lost(&mut self, ops: &mut Ops, rank: Rank, why: Unreachable) {
        let own = self.rank;
        match why {
            _ if self.members.at(rank).link != Stage::Open => {}
            Unreachable::Left => self.mark_departed(ops, rank, Departure::Left, left(own, rank)),
            Unreachable::Gone(why) => self.mark_departed(ops, rank, Departure::Failed, failed(own, rank, why)),
            Unreachable::Lost(why) | Unreachable::Silent(why) => {
                self.mark_departed(ops, rank, Departure::CutOff, failed(own, rank, why))
            }
            Unreachable::Dismissed => self.dismissed_by(ops, rank),
            Unreachable::Local(error) => self.mark_departed(ops, rank, Departure::CutOff, failed(own, rank, error)),
        }
    }

    pub fn reject(&mut self, ops: &mut Ops, rank: Rank, violation: Violation) {
        self.mark_departed(ops, rank, Departure::CutOff, broke_protocol(self.rank, rank, violation));
    }

    /// Has `rank` depart, once any link to it is closed. The first reason given stands, and a goodbye before all.
    pub fn mark_departed(&mut self, ops: &mut Ops, rank: Rank, how: Departure, error: Error) {
        let member = self.members.at(rank);
        if member.departure.is_some() {
            return;
        }
        self.gone += usize::from(!member.is_gone());
        self.is_troubled.store(true, Ordering::Relaxed);
        member.departure =
            Some(if member.heard_goodbye { (Departure::Left, left(self.rank, rank)) } else { (how, error) });
        if mem::replace(&mut member.link, Stage::Closing) != Stage::Open {
            return self.link_closed(ops, rank, true);
        }
        self.detector.link_closing(rank);
        self.actions.push_back(Action::Close(rank));
        ops.raise(Event::PeerClosing(rank));
    }

    /// The link is gone, and holds no memory any more. The peer `has_let_go` if it cannot touch this rank's either.
    pub fn link_closed(&mut self, ops: &mut Ops, rank: Rank, has_let_go: bool) {
        let member = self.members.at(rank);
        let (how, error) = member.departure.clone().expect("only a departure closes a link");
        (member.link, member.admitted) = (Stage::Closed, 0);
        ops.raise(Event::PeerDown(rank, error, has_let_go || how == Departure::Left));
        if how == Departure::CutOff {
            self.detector.doubt_network(ops.now);
        }
        // Once this rank has said goodbye, its peers answer by closing their links.
        if self.phase < Phase::Parting {
            self.departures.push(rank);
        }
        ops.end_watches(mem::take(&mut self.failure_waiters));
        // Every rank tells its neighbours once, so the news reaches those that had no link.
        if !self.is_put_out() {
            ops.raise(Event::Broadcast(Frame::Departed { rank, how }));
        }
    }

    /// Handles a frame about who is there.
    pub fn handle_frame(&mut self, ops: &mut Ops, from: Rank, frame: Frame) {
        match frame {
            Frame::Heartbeat { asks, stamp, echo } => self.detector.handle_heartbeat(ops, from, asks, stamp, echo),
            Frame::Goodbye => self.members.at(from).heard_goodbye = true,
            Frame::Leaving => {
                self.gone += usize::from(!self.members.at(from).is_gone());
                self.members.at(from).is_leaving = true;
                ops.raise(Event::PeerLeaving(from));
            }
            Frame::Departed { rank, how: Departure::Left } if rank == self.rank => {}
            Frame::Departed { rank, .. } if rank == self.rank => self.dismissed_by(ops, from),
            Frame::Departed { rank, how: Departure::CutOff } if self.detector.suspects(from, ops.now) => {
                let due = ops.now.saturating_add(self.detector.timing.doubt());
                self.deferred_notices.push(DeferredNotice { from, rank, due });
            }
            Frame::Departed { rank, how } => self.handle_notice(ops, rank, how),
            _ => unreachable!("it is for another part"),
        }
    }

    /// Another rank, or a probe, says that `rank` has departed.
    pub fn handle_notice(&mut self, ops: &mut Ops, rank: Rank, how: Departure) {
        let member = self.members.at(rank);
        match &mut member.departure {
            Some((known @ Departure::CutOff, _)) if how != Departure::CutOff => {
                *known = Departure::Failed;
                ops.raise(Event::Broadcast(Frame::Departed { rank, how: Departure::Failed }));
                ops.raise(Event::PeerExited);
            }
            Some(_) => {}
            None => {
                let (first, _) = *member.notice.get_or_insert((how, ops.now));
                // A rank that has exited may have sent messages first. So a link that is open, or being opened, is left
                // to end by itself, within `SETTLING_TIME`. That it has exited outranks that it is cut off.
                if how == Departure::CutOff || member.link == Stage::Absent && member.admitted == 0 {
                    let how = if (how, first) == (Departure::CutOff, Departure::Failed) { first } else { how };
                    self.mark_departed(ops, rank, how, reported(self.rank, rank, how));
                }
            }
        }
    }

    /// `by` counts this rank as failed. So does everyone who hears from it, and nothing more is said to any of them.
    fn dismissed_by(&mut self, ops: &mut Ops, by: Rank) {
        let own = self.rank;
        if self.members.at(by).departure.is_some() {
            return;
        }
        if self.detector.suspects(by, ops.now) {
            let error = failed(own, by, "the two ranks could not hear each other, and it has cut this one off");
            return self.mark_departed(ops, by, Departure::CutOff, error);
        }
        let error = put_out(own, Some(by));
        self.put_out = Some((self.departures.len(), error.clone()));
        ops.raise(Event::Warning(error.to_string()));
        for rank in (0..self.size).filter(|&rank| rank != own) {
            self.mark_departed(ops, rank, Departure::CutOff, error.clone());
        }
    }

    // Time.

    /// `activity` says whether another part waits on a link, and how many payload bytes that has brought.
    pub fn send_heartbeats(&mut self, ops: &mut Ops, activity: impl Fn(Rank) -> (bool, u64)) {
        self.detector.send_heartbeats(ops, |rank| {
            let (is_needed, received) = activity(rank);
            let is_reported = self.members.get(rank).is_some_and(|member| member.notice.is_some());
            (is_needed || is_reported || rank == self.successor || self.phase == Phase::Parting, received)
        });
    }

    /// Cuts off the silent, and applies the notices that have waited long enough.
    pub fn enforce_timeouts(&mut self, ops: &mut Ops) {
        let (own, now) = (self.rank, ops.now);
        for rank in self.detector.find_silent(now) {
            let timeout = humantime::format_duration(self.detector.timing.peer_timeout);
            let reason = format!("it was silent for {timeout}, so it is stopped or cannot be reached");
            ops.raise(Event::Warning(format!("rank {own} cuts rank {rank} off: {reason}")));
            self.mark_departed(ops, rank, Departure::CutOff, failed(own, rank, reason));
        }
        for notice in Vec::from_iter(self.deferred_notices.extract_if(.., |notice| notice.due <= now)) {
            if self.members.at(notice.from).departure.is_none() {
                self.handle_notice(ops, notice.rank, Departure::CutOff);
            }
        }
        let is_drained = |(how, since)| how == Departure::Failed && now - since >= SETTLING_TIME;
        for rank in
            self.members.ranks_where(|member| member.departure.is_none() && member.notice.is_some_and(is_drained))
        {
            self.mark_departed(ops, rank, Departure::Failed, reported(own, rank, Departure::Failed));
        }
    }

    // This rank's own leaving.

    /// An operation that completes once this rank has [exited](Self::exited).
    pub fn await_exit(&mut self, ops: &mut Ops) -> OpId {
        let op = ops.begin(Kind::Plain, None, 0, 0);
        self.shutdowns.push(op);
        if self.has_exited {
            self.exited(ops);
        }
        op
    }

    pub fn begin_leaving(&mut self, ops: &mut Ops) {
        self.phase = Phase::Leaving;
        self.is_troubled.store(true, Ordering::Relaxed);
        ops.end_watches(mem::take(&mut self.failure_waiters));
        ops.raise(Event::Leaving);
    }

    /// Goes on leaving. Once the other parts `have_finished`, returns the ranks that are to be told goodbye.
    pub fn advance_shutdown(&mut self, have_finished: impl FnOnce() -> bool) -> Vec<Rank> {
        let any = |members: &PerRank<Member>, test: fn(&Member) -> bool| members.iter().any(|(_, member)| test(member));
        let mut linked = Vec::new();
        if self.phase == Phase::Leaving
            && !any(&self.members, |member| member.admitted > 0 || member.link == Stage::Dialling)
            && have_finished()
        {
            self.phase = Phase::Parting;
            linked = self.members.ranks_where(|member| member.link == Stage::Open);
            linked.iter().for_each(|&rank| self.members.at(rank).said_goodbye = true);
        }
        if self.phase == Phase::Parting
            && !any(&self.members, |member| matches!(member.link, Stage::Open | Stage::Closing))
        {
            self.phase = Phase::Stopping;
            self.actions.push_back(Action::Stop);
        }
        linked
    }

    pub fn stopped(&mut self) {
        self.phase = Phase::Closed;
    }

    /// The executor has let go of its threads and descriptors.
    pub fn exited(&mut self, ops: &mut Ops) {
        self.has_exited = true;
        self.shutdowns.drain(..).for_each(|op| ops.complete(op, None));
    }

    /// The first rank that has failed among the departures from number `*seen` on, which it advances. If this rank is put
    /// out, the last is itself.
    pub fn next_failure(&self, seen: &mut usize) -> Option<Rank> {
        let end = self.put_out.as_ref().map_or(self.departures.len(), |&(before, _)| before);
        let unseen = self.departures[..end].iter().copied().chain(self.is_put_out().then_some(self.rank)).skip(*seen);
        unseen.inspect(|_| *seen += 1).find(|&rank| rank == self.rank || self.has_failed(rank))
    }

    /// An operation that completes when any rank departs or this one begins to leave, unless it has.
    pub fn next_departure(&mut self, ops: &mut Ops) -> Option<OpId> {
        (self.phase == Phase::Running).then(|| ops.watch(&mut self.failure_waiters))
    }

    // Views.

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn is_running(&self) -> bool {
        self.phase == Phase::Running
    }

    /// Whether no rank has begun to leave, or failed.
    pub fn is_whole(&self) -> bool {
        self.phase == Phase::Running && self.gone == 0
    }

    pub fn check_running(&self) -> Result<()> {
        if self.phase == Phase::Running { Ok(()) } else { Err(closed(self.rank)) }
    }

    /// Why this rank can begin no collective, if so.
    pub fn check_member(&self) -> Result<()> {
        self.check_running().and_then(|()| self.put_out.as_ref().map_or(Ok(()), |(_, error)| Err(error.clone())))
    }

    /// The error for needing `rank`, if that has departed.
    pub fn departure_error(&self, rank: Rank) -> Option<Error> {
        let (_, error) = self.members.get(rank)?.departure.as_ref()?;
        Some(self.put_out.as_ref().map_or(error, |(_, error)| error).clone())
    }

    /// Why this rank cannot reach the windows of `rank`, if so. One that is leaving still serves them.
    pub fn check_present(&self, rank: Rank) -> Result<()> {
        self.check_running().and_then(|()| self.departure_error(rank).map_or(Ok(()), Err))
    }

    pub fn is_put_out(&self) -> bool {
        self.put_out.is_some()
    }

    /// A member of `group` that has departed, and how. If this rank is put out, that is itself.
    pub fn first_departed(&self, group: &Group) -> Option<(Rank, Departure)> {
        let &rank = self.departures.iter().find(|&&rank| group.place_of(rank).is_some())?;
        Some(self.departure(rank).map_or((self.rank, Departure::CutOff), |how| (rank, how)))
    }

    pub fn is_gone(&self, rank: Rank) -> bool {
        self.members.get(rank).is_some_and(Member::is_gone)
    }

    fn has_failed(&self, rank: Rank) -> bool {
        self.members.get(rank).is_some_and(Member::has_failed)
    }

    /// Whether it has departed, or is said to have.
    pub fn is_departing(&self, rank: Rank) -> bool {
        self.members.get(rank).is_some_and(|member| member.notice.is_some() || member.departure.is_some())
    }

    /// The error if every other member of `group`, or with `None` of the job, is gone.
    pub fn everyone_gone(&self, group: Option<&Group>) -> Option<Error> {
        let others: Vec<_> = match group {
            Some(group) => group.others().all(|rank| self.is_gone(rank)).then(|| group.others().collect())?,
            None => (self.gone == self.size - 1).then(|| (0..self.size).filter(|&rank| rank != self.rank).collect())?,
        };
        // A rank with no others can only be waiting for itself.
        others.first()?;
        let failed = Vec::from_iter(others.iter().copied().filter(|&rank| self.has_failed(rank)));
        Some(self.put_out.as_ref().map_or_else(|| errors::nobody_left(self.rank, others, failed), |(_, it)| it.clone()))
    }

    /// A rank that is cut off itself knows nothing of the others, nor one of a peer that has answered its goodbye.
    pub fn departure(&self, rank: Rank) -> Option<Departure> {
        let member = self.members.get(rank).filter(|member| !self.is_put_out() && !member.said_goodbye)?;
        Some(member.departure.as_ref()?.0)
    }

    /// The frame that tells `rank`, just before its link closes, that this is no exit. It may not get through.
    pub fn dismissal(&self, rank: Rank) -> Option<Frame> {
        self.departure(rank).filter(|&how| how != Departure::Left).map(|how| Frame::Departed { rank, how })
    }

    /// What a new link is to be told.
    pub fn notices(&self) -> impl Iterator<Item = Frame> {
        let notice =
            |(rank, member): (Rank, &Member)| Some(Frame::Departed { rank, how: member.departure.as_ref()?.0 });
        self.members.iter().filter_map(notice)
    }

    pub fn successor(&self) -> Rank {
        self.successor
    }

    pub fn shutdown_under_way(&self) -> Option<OpId> {
        self.shutdowns.first().copied()
    }
}
