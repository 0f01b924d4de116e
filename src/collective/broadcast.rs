//! Broadcast of data whose length only the root knows.
//!
//! - The length, and a small message with it, goes down a binomial tree that is laid over the rounds of a barrier.
//! - A large message then goes down a [`Tree`]. On one host it is copied into an arena once, and read there by all.
//! - [Across hosts](across::broadcast).

use super::{
    Across, Call, Ring, Team, across,
    patterns::{Bundle, Part, Tree, Unbundler},
};
use crate::{Rank, Result, memory::Span};

/// `data` counts only at the root.
pub async fn broadcast(call: &Call, root: Rank, data: Span) -> Result<Span> {
    among(call.everyone(), call.across(), root, data).await
}

pub(super) async fn among(team: Team<'_>, hosts: Option<Across<'_>>, root: Rank, data: Span) -> Result<Span> {
    if let Some(hosts) = hosts {
        return Box::pin(across::broadcast(hosts, root, data)).await;
    }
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
