//! The members of a communicator, and which of them share a host.

use std::sync::Arc;

use super::{CutOvers, Ring, Tiers};
use crate::{Rank, protocol::Group};

/// All that the choice of an algorithm depends on, beside the call itself. Every member comes to the same choice.
pub struct Roster {
    pub group: Arc<Group>,
    pub cut_overs: CutOvers,
    /// `None` if all members are on one host.
    pub(super) by_host: Option<Tiers>,
    /// Runs of consecutive ranks on one host, for operators whose operands must stay in order. `None` if they are
    /// the same as the hosts.
    pub(super) by_run: Option<Tiers>,
    /// All members are linked by their memory.
    pub(super) in_memory: bool,
    /// They are a few on one host, and take turns on its cores.
    pub(super) is_oversubscribed: bool,
}

impl Roster {
    pub fn new(group: Arc<Group>, cut_overs: CutOvers) -> Self {
        let (hosts, by_host) = (&group.world.hosts, Tiers::by_host(&group, &group.members));
        let cut_overs = CutOvers { backend_piece: cut_overs.backend_piece.max(hosts.piece_size), ..cut_overs };
        Self {
            in_memory: hosts.share_memory && by_host.is_none(),
            is_oversubscribed: hosts.are_oversubscribed
                && by_host.is_none()
                && (3..=cut_overs.linked_whole).contains(&group.members.len()),
            by_run: Tiers::by_run(&group).filter(|runs| by_host.as_ref().is_some_and(|it| it.hosts() < runs.hosts())),
            by_host,
            group,
            cut_overs,
        }
    }

    #[inline]
    pub fn ring(&self) -> Ring {
        Ring { rank: self.group.rank, size: self.group.members.len() }
    }

    /// The rank from which `reader` gets the parts of a stream from `root`: the leader of its host, or if it is that, of the
    /// host before. `None` where nothing needs passing on: on the root's host, and for a single reader elsewhere.
    pub fn relay_of(&self, root: Rank, reader: Rank) -> Option<Rank> {
        self.by_host.as_ref()?.relay_of(root, reader)
    }

    /// Whether `member` is one, and can read this rank's arena where it lies.
    #[cfg(feature = "arrow")]
    pub fn can_borrow(&self, member: Rank) -> bool {
        let Group { members, rank, world, .. } = &*self.group;
        let is_on_host = members.get(member).is_some_and(|&it| world.host_of(it) == world.host_of(members[*rank]));
        member == *rank || is_on_host && world.hosts.share_memory
    }

    /// Whether the members span hosts, and some share one. Rounds among all would then cross a link once for each.
    #[inline]
    pub(super) fn has_followers(&self) -> bool {
        self.by_host.as_ref().is_some_and(Tiers::have_followers)
    }
}
