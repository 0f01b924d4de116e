//! This rank's collective calls and background tasks, each from its beginning to its end.

use std::{collections::VecDeque, mem, sync::Arc};

use crate::{
    Error, Rank,
    protocol::{
        lists::{Lists, Place},
        membership::Group,
        ops::{Kind, OpId, Ops, PerOp},
    },
    wire::{CallId, GroupId, Signature},
};

/// A rank that has finished more calls than this since the one asked about is reported as not having made it.
const ENDED_CALLS_KEPT: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// It has taken no step yet.
    Queued,
    Running,
    /// It has its result, and waits to hear whether it is called off.
    Held,
    /// It is too late to call it off.
    Committed,
    /// It has been called off, and takes no new step.
    Stopped,
    Ended,
}

/// How many messages a call has sent to the next rank of its group, and asked for from the one before.
#[derive(Clone, Copy, Default)]
pub struct RingCount {
    pub sent: u64,
    pub asked: u64,
}

pub struct Call {
    pub id: CallId,
    pub signature: Signature,
    pub stage: Stage,
    pub count: RingCount,
    /// This rank wants it called off. If it was dropped too, nobody here will see a result.
    pub is_given_up: bool,
    pub is_dropped: bool,
    /// What this rank has brought to a `split`, to name its subgroup by.
    pub fresh_id: Option<GroupId>,
    /// `None` for the whole job, which spares a count of references.
    group: Option<Arc<Group>>,
    neighbours: [Rank; 2],
    place: Option<Place>,
    /// Why it was stopped.
    error: Option<Error>,
}

impl Call {
    /// Whether its group has no other member.
    pub fn is_alone(&self, own: Rank) -> bool {
        self.neighbours[1] == own
    }
}

/// Whose turn it is among the uses of one [`CallId`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Of(OpId),
    /// A use that was given up while it was queued. The other ranks have yet to hear of that.
    Forfeited,
}

pub struct Calls {
    whole_job: Arc<Group>,
    /// Only the first call of each queue runs. There are more when a scope's key is used again.
    queues: Lists<CallId, Turn>,
    entries: PerOp<Option<Call>>,
    ended: VecDeque<CallId>,
    /// How many background tasks, and how many stopped calls, have yet to end.
    tasks: usize,
    stopped: usize,
    forfeited: usize,
}

impl Calls {
    pub fn new(whole_job: Arc<Group>) -> Self {
        let (queues, entries, ended, tasks, stopped, forfeited) = Default::default();
        Self { whole_job, queues, entries, ended, tasks, stopped, forfeited }
    }

    /// Begins a collective. It is `Running` if it `may_run` and it is its turn.
    pub fn begin(
        &mut self,
        ops: &mut Ops,
        id: CallId,
        signature: Signature,
        group: Option<&Arc<Group>>,
        may_run: bool,
    ) -> (OpId, &mut Call) {
        let op = ops.begin(Kind::Collective(id.scope.group()), None, 0, usize::MAX);
        let stage = if may_run && !self.is_live(id) { Stage::Running } else { Stage::Queued };
        let call = Call {
            id,
            signature,
            stage,
            count: RingCount::default(),
            is_given_up: false,
            is_dropped: false,
            fresh_id: None,
            group: group.cloned(),
            neighbours: group.unwrap_or(&self.whole_job).neighbours(),
            place: Some(self.queues.insert(id, ops.serial(op), Turn::Of(op))),
            error: None,
        };
        (op, self.entries.slot(op).insert(call))
    }

    /// Begins a future that is no collective. This rank does not leave before that has [ended](Self::end_task).
    pub fn begin_task(&mut self, ops: &mut Ops) -> OpId {
        let op = ops.begin(Kind::Plain, None, 0, 0);
        (self.tasks, *self.entries.slot(op)) = (self.tasks + 1, None);
        op
    }

    pub fn end_task(&mut self, ops: &mut Ops, op: OpId, error: Option<Error>) {
        self.tasks -= 1;
        ops.complete(op, error);
    }

    /// Takes note of a call's end. Returns why it was stopped, if it was, and whether another use of its id waits.
    pub fn end(&mut self, op: OpId) -> (Option<Error>, bool) {
        let has_successor = self.dequeue(op);
        let call = self.at(op);
        (call.stage, call.group) = (Stage::Ended, None);
        let error = call.error.take();
        self.stopped -= usize::from(error.is_some());
        (error, has_successor)
    }

    fn dequeue(&mut self, op: OpId) -> bool {
        let Some(place) = self.at(op).place.take() else { return false };
        let (id, has_successor) = self.queues.remove(place);
        self.note_end(id);
        has_successor
    }

    /// From now on its steps fail with `error`, and that is no failure of its group. Returns the stage that it was in.
    pub fn stop(&mut self, ops: &mut Ops, op: OpId, error: Error) -> Stage {
        self.dequeue(op);
        self.stopped += 1;
        ops.set_kind(op, Kind::Stopped);
        let call = self.at(op);
        call.error = Some(error);
        mem::replace(&mut call.stage, Stage::Stopped)
    }

    /// Leaves a queued call's place in the order behind, so that it can be stopped before its turn.
    pub fn forfeit(&mut self, op: OpId) {
        if let Some(place) = self.at(op).place.take() {
            self.queues.set(place, Turn::Forfeited);
            self.forfeited += 1;
        }
    }

    /// Removes the forfeited turn at the front of a queue.
    pub fn skip_turn(&mut self, id: CallId) {
        self.queues.pop_front(&id);
        self.forfeited -= 1;
        self.note_end(id);
    }

    /// Counts a send that a call or a task has begun. Returns the call's id if it goes to the next rank.
    #[inline]
    pub fn count_send(&mut self, parent: OpId, to: Rank) -> Option<CallId> {
        let call = self.entries[parent].as_mut().filter(|call| call.neighbours[1] == to)?;
        call.count.sent += 1;
        Some(call.id)
    }

    #[inline]
    pub fn count_receive(&mut self, parent: OpId, from: Option<Rank>) {
        if let Some(call) = &mut self.entries[parent] {
            call.count.asked += u64::from(Some(call.neighbours[0]) == from);
        }
    }

    /// Why `parent` may take no more steps, if so.
    #[inline]
    pub fn obstacle(&self, parent: Option<OpId>) -> Option<Error> {
        self.entries[parent.filter(|_| self.stopped > 0)?].as_ref()?.error.clone()
    }

    #[inline]
    pub fn note_end(&mut self, call: CallId) {
        if self.ended.len() == ENDED_CALLS_KEPT {
            self.ended.pop_front();
        }
        self.ended.push_back(call);
    }

    /// `None` for a background task.
    pub fn get(&self, op: OpId) -> Option<&Call> {
        self.entries[op].as_ref()
    }

    pub fn at(&mut self, op: OpId) -> &mut Call {
        self.entries[op].as_mut().expect("it is a collective")
    }

    pub fn set_whole_job(&mut self, group: Arc<Group>) {
        self.whole_job = group;
    }

    pub fn whole_job(&self) -> &Arc<Group> {
        &self.whole_job
    }

    pub fn group_of(&self, op: OpId) -> &Arc<Group> {
        self.get(op).and_then(|call| call.group.as_ref()).unwrap_or(&self.whole_job)
    }

    pub fn turn(&self, id: CallId) -> Option<Turn> {
        self.queues.front(&id).map(|(_, turn)| turn)
    }

    pub fn is_live(&self, id: CallId) -> bool {
        self.turn(id).is_some()
    }

    /// The id of each use that is running or queued.
    pub fn live_ids(&self) -> impl Iterator<Item = CallId> {
        self.queues.iter().map(|(&id, _)| id)
    }

    pub fn live(&self) -> impl Iterator<Item = (OpId, &Call)> {
        self.queues
            .iter()
            .filter_map(|(_, turn)| if let Turn::Of(op) = turn { Some((op, self.get(op)?)) } else { None })
    }

    pub fn ended(&self) -> &VecDeque<CallId> {
        &self.ended
    }

    pub fn forfeited(&self) -> usize {
        self.forfeited
    }

    pub fn has_calls(&self) -> bool {
        !self.queues.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        !self.has_calls() && self.tasks + self.stopped == 0
    }
}
