//! Communicators of some of the members.

use std::sync::Arc;

use super::{Communicator, Key, Operation, key, operation};
use crate::{
    collective,
    memory::ElementType,
    protocol::Content,
    wire::{Collective, ScopeId, Signature},
};

/// A subgroup has its own ranks, messages and order of collectives. A failed collective in one group leaves all others
/// working. Errors number ranks as the subgroup does in [`Error::ranks`](crate::Error::ranks), and both ways in their
/// text.
impl Communicator {
    /// A collective: ranks of one colour form a communicator, ordered by `order` and then by rank.
    pub fn split(&self, color: impl Key, order: usize) -> Operation<Communicator> {
        self.split_as(Collective::Split, color, order)
    }

    /// A collective: the ranks of each host form a communicator, in rank order.
    ///
    /// A host is one kernel and one network namespace, so each container with a network of its own is a host.
    pub fn split_by_host(&self) -> Operation<Communicator> {
        self.split_as(Collective::SplitByHost, self.group().world.host_of(self.group().own()), 0)
    }

    fn split_as(&self, collective: Collective, colour: impl Key, order: usize) -> Operation<Communicator> {
        let signature = Signature { collective, element: ElementType::default() };
        let colour = key::derive(ScopeId::default(), &colour);
        // A split that was dropped must not keep this rank in the job.
        let (job, timeout) = (Arc::downgrade(&self.member.job), self.timeout);
        self.call(Ok(signature), operation::value, |call| async move {
            let roster = collective::split(&call, colour, order).await;
            let subgroup = |roster| Some(Content::Value(Box::new(Self::of_group(job.upgrade()?, roster, timeout))));
            call.end(roster.map(|roster| subgroup(roster).unwrap_or_default())).await
        })
    }
}
