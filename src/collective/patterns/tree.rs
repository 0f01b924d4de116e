//! One large message from a root to all other ranks, down a tree.

use super::pipeline::{Backlog, DEPTH, pieces, running_ahead};
use crate::{
    Rank, Result,
    collective::Team,
    memory::{Region, Span},
};

/// This rank's place in the tree.
pub struct Tree<'a> {
    team: Team<'a>,
    pub parent: Option<Rank>,
    pub children: Vec<Rank>,
    pub piece: usize,
}

impl<'a> Tree<'a> {
    /// The quickest shape for `len` bytes.
    pub fn new(team: Team<'a>, root: Rank, len: usize) -> Self {
        let (size, cut_overs) = (team.size(), team.cut_overs());
        let (fan_out, piece) = if team.in_memory || size <= 2 {
            // Readers do the copying, all at once, so only the parent's descriptors limit their number.
            (4 * cut_overs.linked_whole, len.max(1))
        } else if len / cut_overs.piece >= size {
            // A chain: each rank sends the message once, and filling the chain takes less time than that.
            (1, cut_overs.piece)
        } else {
            (2, cut_overs.piece.div_ceil(4))
        };
        let place = team.ring.past(root);
        let rank_at = |place| (root + place) % size;
        let parent = place.checked_sub(1).map(|before| rank_at(before / fan_out));
        let children = (place * fan_out + 1..size).take(fan_out).map(rank_at).collect();
        Self { team, parent, children, piece }
    }

    /// For ranks that copy the message into their own buffers, and so can take it in pieces that are
    /// [mapped](Team::mapped).
    #[must_use]
    pub fn in_place(self) -> Self {
        let is_staged = self.team.in_memory && self.team.size() > 2;
        Self { piece: if is_staged { self.team.cut_overs().longest_staged() } else { self.piece }, ..self }
    }

    /// Sends the whole message to this rank's children.
    pub async fn feed(&self, message: Span) -> Result<()> {
        let mut sends = Backlog::new(DEPTH * self.children.len());
        for piece in pieces(0..message.len(), self.piece) {
            self.pass_on(&self.team.mapped(message.slice(piece), self.children.len()), &mut sends).await?;
        }
        Ok(())
    }

    /// Fills `target` from `parent`, and passes each piece on as it comes.
    pub async fn forward(&self, parent: Rank, mut target: Region) -> Result<()> {
        let mut sends = Backlog::new(DEPTH * self.children.len());
        let receives = pieces(0..target.len(), self.piece)
            .map(|piece| self.team.receive_into(parent, target.split_to(piece.len())));
        for receive in running_ahead(receives, DEPTH) {
            self.pass_on(&receive.data().await?, &mut sends).await?;
        }
        Ok(())
    }

    async fn pass_on(&self, piece: &Span, sends: &mut Backlog<'a>) -> Result<()> {
        for &child in &self.children {
            sends.push(self.team.send(child, piece));
        }
        sends.catch_up().await
    }
}
