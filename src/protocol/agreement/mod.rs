//! Deciding one thing among the survivors of a group, whoever fails meanwhile: `agree`, `shrink`, and a window's end.
//!
//! The ranks hold a [sitting] among those that they count as still there, and start another whenever one departs.
//! Notices bring all to the same view in the end. A rank that has finished answers those that still wait for it.

mod sitting;
mod verdict;

use std::{any::Any, collections::BTreeMap, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;

use self::sitting::Sitting;
pub use self::{sitting::AgreeStep, verdict::Survivors};
use super::{
    Content, Group, OpId, Protocol, Waiter, WindowId, leaving::Phase, liveness::SETTLING_TIME, operations::State,
};
use crate::{
    Error, ErrorKind, Rank, Result,
    memory::ElementType,
    wire::{Ballot, CallId, Collective, Frame, Outcome, ScopeId, Signature},
};

/// A rank that leaves is seldom there for longer. If it is, it may be waiting for those that wait for it.
const LEAVER_PATIENCE: Duration = Duration::from_secs(1);

/// This rank's call.
struct Motion {
    op: OpId,
    group: Arc<Group>,
    /// Its own vote, or else what it has accepted. Each sitting starts from this.
    standing: Ballot,
    sitting: Option<Sitting>,
    /// How many of the job's departures the sitting reflects.
    departures_seen: usize,
    has_sat: bool,
}

#[derive(Default)]
struct Agreement {
    /// Others may call first.
    motion: Option<Motion>,
    heard: Vec<AgreeStep>,
    /// Those that have waited for this rank.
    askers: Vec<Rank>,
    /// Since when this rank has been unable to take part.
    hindered_since: Option<Duration>,
    outcome: Option<Outcome>,
}

/// The agreements of one scope, which run one at a time.
#[derive(Default)]
struct Minutes {
    called: u64,
    ended: u64,
    /// No rank can get further than the next one without the ranks that have yet to hear this.
    last: Option<Outcome>,
}

#[derive(Default)]
pub struct Agreements {
    open: BTreeMap<CallId, Agreement>,
    minutes: FxHashMap<ScopeId, Minutes>,
    /// Those that may be able to go on.
    due: Vec<CallId>,
    is_stirred: bool,
}

impl Agreements {
    #[inline]
    pub fn has_news(&self) -> bool {
        self.is_stirred || !self.due.is_empty()
    }

    /// The members have changed.
    pub fn stir(&mut self) {
        self.is_stirred = !self.open.is_empty();
    }

    /// Time has passed.
    pub fn stir_the_waiting(&mut self) {
        let waiting = self.open.iter().filter(|(_, open)| open.hindered_since.is_some() || open.motion.is_none());
        self.due.extend(waiting.map(|(&call, _)| call));
    }

    /// This rank's calls that have not ended.
    pub fn live(&self) -> impl Iterator<Item = (CallId, OpId, &Arc<Group>)> {
        self.open.iter().filter_map(|(&call, open)| open.motion.as_ref().map(|motion| (call, motion.op, &motion.group)))
    }

    pub fn is_idle(&self) -> bool {
        self.live().next().is_none()
    }

    pub fn was_called(&self, call: CallId) -> bool {
        self.minutes.get(&call.scope).is_some_and(|minutes| call.number() < minutes.called)
    }

    pub fn partners(&self) -> impl Iterator<Item = Rank> {
        self.open.values().filter_map(Agreement::partners).flatten()
    }
}

impl Agreement {
    fn partners(&self) -> Option<[Rank; 2]> {
        self.motion.as_ref()?.sitting.as_ref()?.partners()
    }
}

impl Protocol {
    /// The operation completes with the AND of the votes, as a word.
    pub fn agree(&mut self, scope: ScopeId, group: &Arc<Group>, vote: bool) -> Result<(OpId, CallId)> {
        self.call_agreement(scope, group, Collective::Agree, Ballot { vote, agrees: true, ..Ballot::default() })
    }

    /// The operation completes with the [`Survivors`].
    pub fn shrink(
        &mut self,
        scope: ScopeId,
        group: &Arc<Group>,
        keepsake: Box<dyn Any + Send + Sync>,
    ) -> Result<(OpId, CallId)> {
        let exhausted = || Error::new(ErrorKind::TooLarge, "this rank has made as many communicators as a job can");
        let ballot =
            Ballot { shrinks: true, fresh_id: self.fresh_group_id().ok_or_else(exhausted)?, ..Ballot::default() };
        let (op, call) = self.call_agreement(scope, group, Collective::Shrink, ballot)?;
        self.operations[op].content = Content::Value(keepsake);
        self.revoke_for_good(group);
        Ok((op, call))
    }

    fn call_agreement(
        &mut self,
        scope: ScopeId,
        group: &Arc<Group>,
        collective: Collective,
        ballot: Ballot,
    ) -> Result<(OpId, CallId)> {
        if self.phase != Phase::Running {
            return Err(self.closed());
        }
        let minutes = self.agreements.minutes.entry(scope).or_default();
        let call = CallId { scope, order: CallId::AGREEMENT | minutes.called };
        minutes.called += 1;
        let op = self.make_motion(call, group.clone(), ballot);
        self.name_call(op, Signature { collective, element: ElementType::default() });
        Ok((op, call))
    }

    /// The window closes once every rank that is still there has called this. That needs no majority.
    pub(super) fn agree_to_release(&mut self, window: WindowId, holders: Arc<Group>) {
        let call = CallId { scope: ScopeId::default().within(window), order: CallId::RELEASE };
        let op = self.make_motion(call, holders, Ballot::default());
        self.operations[op].waiter = Waiter::Nobody;
    }

    fn make_motion(&mut self, call: CallId, group: Arc<Group>, standing: Ballot) -> OpId {
        let op = self.operations.begin(State::Running, None, 0, 0);
        let agreement = self.agreements.open.entry(call).or_default();
        agreement.motion = Some(Motion { op, group, standing, sitting: None, departures_seen: 0, has_sat: false });
        agreement.hindered_since = None;
        self.agreements.due.push(call);
        op
    }

    /// The agreement that a frame is about. If it has ended here, how it did, as far as anyone can still need that.
    fn agreement(&mut self, call: CallId) -> Result<&mut Agreement, Option<Outcome>> {
        if call.order == CallId::RELEASE {
            if !self.windows.contains_key(&call.scope.group()) {
                return Err(Some(Outcome::Decided { ballot: Ballot::default() }));
            }
        } else if let Some(minutes) = self.agreements.minutes.get(&call.scope)
            && call.number() < minutes.ended
        {
            let is_last = call.number() + 1 == minutes.ended;
            return Err(minutes.last.filter(|last| is_last || !matches!(last, Outcome::Decided { .. })));
        }
        self.agreements.due.push(call);
        Ok(self.agreements.open.entry(call).or_default())
    }

    pub(super) fn on_accord(&mut self, call: CallId, accord: AgreeStep) {
        if let Ok(agreement) = self.agreement(call) {
            agreement.heard.push(accord);
        }
    }

    pub(super) fn on_await(&mut self, rank: Rank, call: CallId) {
        match self.agreement(call) {
            Ok(agreement) if agreement.askers.contains(&rank) => {}
            Ok(agreement) => agreement.askers.push(rank),
            Err(Some(outcome)) => self.peers.tell(rank, Frame::AgreeDone { call, outcome }),
            Err(None) => {}
        }
    }

    pub(super) fn on_adjourned(&mut self, call: CallId, outcome: Outcome) {
        // Only a rank that has sat can have asked.
        let has_sat = |open: &&mut Agreement| open.motion.as_ref().is_some_and(|motion| motion.has_sat);
        if let Some(agreement) = self.agreements.open.get_mut(&call).filter(has_sat) {
            agreement.outcome.get_or_insert(outcome);
            self.agreements.due.push(call);
        }
    }

    /// This rank cannot open a link to `rank`. A window's end waits instead, since others may still use it.
    pub(super) fn give_up_agreements_with(&mut self, rank: Rank) {
        for (&call, agreement) in &mut self.agreements.open {
            if call.order != CallId::RELEASE && agreement.partners().is_some_and(|partners| partners.contains(&rank)) {
                agreement.outcome.get_or_insert(Outcome::Local { rank: self.rank });
                self.agreements.due.push(call);
            }
        }
    }

    pub(super) fn advance_agreements(&mut self) {
        if std::mem::take(&mut self.agreements.is_stirred) {
            self.agreements.due.extend(self.agreements.open.keys());
        }
        while let Some(call) = self.agreements.due.pop() {
            let Some(mut agreement) = self.agreements.open.remove(&call) else { continue };
            match agreement.outcome.or_else(|| self.deliberate(call, &mut agreement)) {
                Some(outcome) => self.adjourn(call, agreement, outcome),
                None => drop(self.agreements.open.insert(call, agreement)),
            }
        }
    }

    /// Takes an agreement as far as it can go.
    fn deliberate(&mut self, call: CallId, agreement: &mut Agreement) -> Option<Outcome> {
        let (rank, now, is_release) = (self.rank, self.now(), call.order == CallId::RELEASE);
        if !is_release && call.number() != self.agreements.minutes.get(&call.scope).map_or(0, |minutes| minutes.ended) {
            return None;
        }
        let mut hindered_for = || now - *agreement.hindered_since.get_or_insert(now);
        let Some(motion) = &mut agreement.motion else {
            let will_never_call = !is_release && self.phase != Phase::Running;
            return (will_never_call && hindered_for() >= LEAVER_PATIENCE).then_some(Outcome::Leaving { rank });
        };
        if !is_release && self.expelled_by.is_some() {
            return Some(Outcome::NoMajority { rank });
        }
        if motion.sitting.is_none() || motion.departures_seen != self.departures.len() {
            if !is_release && !self.has_majority(&motion.group) {
                // News that some of the others have exited may be on its way.
                motion.sitting = None;
                return (hindered_for() >= SETTLING_TIME).then_some(Outcome::NoMajority { rank });
            }
            let remaining = self.remaining(&motion.group, usize::MAX);
            let sitting = Sitting::new(rank, remaining, motion.group.members.len(), motion.standing);
            agreement.heard.retain(|accord| accord.view.departed >= sitting.view.departed);
            // The rank that has gone may not be a member.
            motion.sitting = motion.sitting.take().filter(|old| old.view == sitting.view).or(Some(sitting));
            (motion.departures_seen, motion.has_sat, agreement.hindered_since) = (self.departures.len(), true, None);
        }
        let sitting = motion.sitting.as_mut()?;
        while let Some([to, from]) = sitting.partners() {
            let Sitting { view, step, ballot, .. } = *sitting;
            if sitting.has_accepted() {
                motion.standing = ballot;
            }
            if !std::mem::replace(&mut sitting.has_sent, true) {
                for (partner, frame) in
                    [(to, Frame::AgreeStep { call, view, step, ballot }), (from, Frame::Await { call })]
                {
                    self.peers.connect(partner);
                    self.peers.tell(partner, frame);
                }
            }
            let awaited = agreement.heard.iter().position(|accord| sitting.awaits(accord))?;
            sitting.absorb(agreement.heard.swap_remove(awaited).ballot);
        }
        Some(Outcome::Decided { ballot: sitting.ballot })
    }

    fn adjourn(&mut self, call: CallId, agreement: Agreement, outcome: Outcome) {
        agreement.askers.into_iter().for_each(|rank| self.peers.tell(rank, Frame::AgreeDone { call, outcome }));
        if call.order == CallId::RELEASE {
            self.close_window(call.scope.group());
        } else {
            let minutes = self.agreements.minutes.entry(call.scope).or_default();
            (minutes.ended, minutes.last) = (minutes.ended + 1, Some(outcome));
            self.agreements.due.push(CallId { order: call.order + 1, ..call });
        }
        if let Some(Motion { op, group, .. }) = agreement.motion {
            let keepsake = std::mem::take(&mut self.operations[op].content);
            match self.verdict(&group, outcome, keepsake) {
                Ok(content) => self.succeed(op, content),
                Err(error) => self.fail(op, error, Content::Nothing),
            }
        }
    }
}
