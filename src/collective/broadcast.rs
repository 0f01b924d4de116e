//! Broadcast of data whose length only the root knows.
//!
//! - The length, and a small message with it, goes down a binomial tree that is laid over the rounds of a barrier.
//! - A large message then goes down a [`Tree`]. On one host it is copied into an arena once, and read there by all.
//! - Across hosts: among one rank of each host, and then within each host.

use super::{
    Call, Ring, Team, Tiers,
    patterns::{Bundle, Part, Tree, Unbundler},
};
use crate::{Rank, Result, memory::Span};

/// `data` counts only at the root.
pub async fn broadcast(call: &Call, root: Rank, mut data: Span) -> Result<Span> {
    let Some(tiers) = &call.roster.by_host else { return among(call.everyone(), root, data).await };
    let gateways = Gateways::new(call, tiers, root);
    for (team, root) in gateways.teams(call).await? {
        data = among(team, root, data).await?;
    }
    Ok(data)
}

pub(super) async fn among(team: Team<'_>, root: Rank, data: Span) -> Result<Span> {
    let part = announce(team, root, &data).await?;
    let is_root = team.rank() == root;
    if !is_root {
        team.expect(part.len(), 0);
    }
    let Part::Announced(len) = part else { return Ok(if is_root { data } else { part.data() }) };
    let tree = Tree::new(team, root, len);
    let data = match tree.parent {
        None => data,
        Some(parent) if tree.piece >= len => team.receive_exactly(parent, len).data().await?,
        Some(parent) => {
            let mut target = team.call.allocate(len, 1)?;
            team.call.divided(&mut target, false, |target| tree.forward(parent, target)).await?;
            return Ok(target.into());
        }
    };
    tree.feed(team.staged(&data, tree.children.len()).await?).await?;
    Ok(data)
}

async fn announce(team: Team<'_>, root: Rank, data: &Span) -> Result<Part> {
    let (ring, limit) = (team.ring, team.cut_overs().small_message);
    let binomial = Binomial::new(ring, root);
    let (mut header, mut parent) = (Span::default(), root);
    if team.rank() == root {
        let mut bundle = Bundle::new(limit);
        bundle.push(&Part::Here(data.clone()));
        header = Span::copy_of(&bundle.bytes);
    }
    for distance in ring.doubling() {
        let message = if binomial.sends_at(distance) { header.clone() } else { Span::default() };
        team.send(ring.ahead(distance), &message).leave();
        let message = team.receive(ring.behind(distance)).data().await?;
        if binomial.receives_at(distance) {
            (header, parent) = (message, ring.behind(distance));
        }
    }
    Unbundler::new(header, limit).part().ok_or_else(|| team.garbled(parent))
}

/// Which messages of a barrier's rounds carry a broadcast.
#[derive(Clone, Copy)]
pub(super) struct Binomial {
    past_root: usize,
    size: usize,
}

impl Binomial {
    #[inline]
    pub fn new(ring: Ring, root: Rank) -> Self {
        Self { past_root: ring.past(root), size: ring.size }
    }

    pub fn sends_at(self, distance: usize) -> bool {
        self.past_root < distance && self.past_root + distance < self.size
    }

    pub fn receives_at(self, distance: usize) -> bool {
        (distance..2 * distance).contains(&self.past_root)
    }
}

/// The ranks that take a broadcast from host to host: the root, and the leader of each other host.
pub(super) struct Gateways<'a> {
    tiers: &'a Tiers,
    members: Vec<Rank>,
    root_host: usize,
}

impl<'a> Gateways<'a> {
    pub fn new(call: &Call, tiers: &'a Tiers, root: Rank) -> Self {
        let root_host = tiers.sets.iter().position(|set| set.contains(&root)).expect("every member has a host");
        let mut members = tiers.leaders.clone();
        members[root_host] = call.roster.group.members[root];
        Self { tiers, members, root_host }
    }

    /// The teams in which this rank takes part, in order, each with its root.
    pub async fn teams<'c>(&'c self, call: &'c Call) -> Result<Vec<(Team<'c>, Rank)>> {
        let locals = call.locals(self.tiers);
        call.everyone().greet().await?;
        // A gateway then knows that every rank of its host has made the same call.
        locals.synchronise().await?;
        let gateway = self.members[self.tiers.own_set];
        let local_root = self.tiers.locals.iter().position(|&rank| rank == gateway).expect("a gateway is on its host");
        let across = call.team(&self.members).map(|gateways| (gateways.counted(true), self.root_host));
        Ok(across.into_iter().chain([(locals.counted(true), local_root)]).collect())
    }
}
