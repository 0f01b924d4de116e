//! One stretch of a cluster's life, in which its members do not change.

use std::sync::Arc;

use super::{Communicator, Handle, Job, Operation, Usage, calls};
use crate::{
    Data, Payload, Rank,
    collective::{self, CutOvers, Roster},
    memory::Span,
    protocol::{Content, Group},
    sync::lock,
    wire::{Collective, ScopeId, cluster::Position},
};

/// The members of a [`Cluster`](super::Cluster) for some steps, and their communicator.
///
/// Whatever is made from `world` lasts as long as the epoch: scopes, subgroups, streams and windows. Afterwards their
/// operations fail with [`Revoked`](crate::ErrorKind::Revoked).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Epoch {
    /// From 1 at the founding.
    pub number: u64,
    /// Members keep their order from one epoch to the next, and those that arrive come last.
    pub world: Communicator,
    /// By rank in `world`.
    pub members: Arc<[Member]>,
    /// The ranks that have yet to commit a step. At the founding, all.
    pub newcomers: Vec<Rank>,
    /// Who has gone since the last step that committed.
    pub departed: Vec<Member>,
}

/// One stay of a name in a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Member {
    /// As [`Builder::name`](crate::Builder::name) gave it.
    pub name: Arc<str>,
    /// Differs each time that the name is admitted.
    pub incarnation: u64,
}

impl Member {
    fn new(name: &str, incarnation: u64) -> Self {
        Self { name: name.into(), incarnation }
    }
}

/// What all values of one epoch share, so that their communicators have one order of collectives.
#[derive(Clone)]
pub(super) struct Shared {
    number: u64,
    roster: Arc<Roster>,
    usage: Arc<Usage>,
    members: Arc<[Member]>,
}

impl Epoch {
    /// The epoch of `group`, after so many of its steps.
    pub(super) fn new(job: Arc<Job>, cut_overs: CutOvers, group: Arc<Group>, step: u64) -> Self {
        let at = Position { epoch: group.world.epoch.clone().expect("it is an epoch's"), step };
        let (world, members) = Self::world(job, cut_overs, group);
        let departed = at.departed().iter().map(|it| Member::new(&it.name, it.incarnation)).collect();
        Self { number: at.epoch.number, world, newcomers: (at.holders()..members.len()).collect(), members, departed }
    }

    /// The communicator and the members of the epoch of `group`.
    pub(super) fn world(job: Arc<Job>, cut_overs: CutOvers, group: Arc<Group>) -> (Communicator, Arc<[Member]>) {
        let epoch = group.world.epoch.clone().expect("it is an epoch's");
        let Shared { roster, usage, members, .. } = {
            let (mut latest, number) = (lock(&job.epoch), epoch.number);
            latest.clone().filter(|latest| latest.number == number).unwrap_or_else(|| {
                let members = epoch.members.iter().map(|it| Member::new(&it.name, it.incarnation)).collect();
                let roster = Arc::new(Roster::new(group, cut_overs));
                let shared = Shared { number, roster, usage: Arc::default(), members };
                // One that has ended needs no order.
                if latest.as_ref().is_none_or(|latest| latest.number < number) {
                    *latest = Some(shared.clone());
                }
                shared
            })
        };
        let (member, scope) = (Arc::new(Handle { job, roster, window: None }), ScopeId::default().within(epoch.group));
        (Communicator { member, scope, usage, timeout: None }, members)
    }

    /// A collective that gives the newcomers the state which the other members all hold, drawn from all of them at once.
    ///
    /// A holder gets its own back, uncopied, and what a newcomer gives is ignored. If all are newcomers, rank 0 is the
    /// holder. With no newcomer, nothing is sent.
    ///
    /// # Errors
    /// [`Mismatch`](crate::ErrorKind::Mismatch) if the holders' states differ in length. Their contents are not compared.
    pub fn hand_over<P: Payload>(&self, state: P) -> Operation<Data<P::Item>> {
        let world = &self.world;
        let holders = world.size().saturating_sub(self.newcomers.len()).max(1);
        let (signature, state) =
            match calls::signature::<P::Item>(Collective::HandOver).and_then(|it| Ok((it, world.keep(state)?))) {
                Ok((_, state)) if holders == world.size() && state.is_contiguous() => {
                    return world.ended(Ok(0), Content::Data(state), calls::data);
                }
                Ok((_, state)) if holders == world.size() => {
                    return world.ended(Ok(0), Content::Data(Span::copy_of(&state.view().packed())), calls::data);
                }
                Ok(checked) => checked,
                Err(error) => return world.refuse(error, None, calls::data),
            };
        world.call(Ok(signature), calls::data, move |call| async move {
            call.end(collective::hand_over(&call, holders, state, align_of::<P::Item>()).await.map(Content::Data)).await
        })
    }
}
