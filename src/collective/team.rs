//! What an algorithm works with: some of a call's ranks, numbered from 0, and steps among them.

use super::{Across, Barrier, Call, CutOvers, Ring, Step};
use crate::{
    Error, Rank, Result,
    memory::{Region, Span, Surrendered},
    op::Operator,
    protocol::{Round, Rounds, Sink},
};

/// All members of a communicator, those of one host, or one of each host.
#[derive(Clone, Copy)]
pub struct Team<'a> {
    pub call: &'a Call,
    pub ring: Ring,
    /// They are all linked by their memory.
    pub in_memory: bool,
    /// Their ranks in the job.
    members: &'a [Rank],
    /// What it receives is all that the call's progress counts.
    is_counted: bool,
}

impl Call {
    pub(super) fn everyone(&self) -> Team<'_> {
        let roster = &*self.roster;
        let members = &roster.group.members;
        Team { call: self, ring: roster.ring(), in_memory: roster.in_memory, members, is_counted: true }
    }

    /// `None` if all are on one host.
    pub(super) fn across(&self) -> Option<Across<'_>> {
        self.roster.by_host.as_ref().map(|tiers| Across::new(self.everyone(), tiers))
    }

    /// Likewise, where each run of consecutive ranks counts as a host.
    pub(super) fn across_runs(&self) -> Option<Across<'_>> {
        self.roster.by_run.as_ref().map(|tiers| Across::new(self.everyone(), tiers)).or_else(|| self.across())
    }

    /// The one of those two that keeps the operands in an order that `operator` allows.
    pub(super) fn across_for(&self, operator: &Operator) -> Option<Across<'_>> {
        if operator.is_builtin() { self.across() } else { self.across_runs() }
    }

    /// The pieces in which `len` bytes pass along all ranks.
    pub(super) fn chain_piece(&self, len: usize) -> usize {
        match self.across_runs() {
            Some(runs) => self.roster.cut_overs.piece_across(len, runs.hosts.size - 1),
            None => self.roster.cut_overs.chain_piece(len, self.roster.group.members.len()),
        }
    }

    /// `members` are ranks of the job, this one among them.
    pub(super) fn on_this_host<'a>(&'a self, members: &'a [Rank]) -> Team<'a> {
        let team = self.team(members).expect("a rank is on its own host");
        Team { in_memory: self.roster.group.world.hosts.share_memory, ..team }
    }

    /// `None` unless this rank is among `members`, which are ranks of the job.
    pub(super) fn team<'a>(&'a self, members: &'a [Rank]) -> Option<Team<'a>> {
        let rank = members.iter().position(|&member| member == self.roster.group.own())?;
        let ring = Ring { rank, size: members.len() };
        Some(Team { call: self, ring, in_memory: false, members, is_counted: false })
    }
}

impl<'a> Team<'a> {
    pub fn rank(self) -> Rank {
        self.ring.rank
    }

    pub fn size(self) -> usize {
        self.ring.size
    }

    pub fn last(self) -> Rank {
        self.size() - 1
    }

    pub fn cut_overs(self) -> &'a CutOvers {
        &self.call.roster.cut_overs
    }

    pub fn counted(self, is_counted: bool) -> Self {
        Self { is_counted, ..self }
    }

    /// States how much this rank will receive: `bytes`, and whatever its next `messages` turn out to hold.
    /// Does nothing if this team's work is only one phase of the call.
    pub fn expect(self, bytes: usize, messages: usize) {
        if self.is_counted {
            self.call.engine.lock().protocol.ops.tally(self.call.op).expect(bytes, messages);
        }
    }

    pub fn send(self, to: Rank, data: &Span) -> Step<'a> {
        self.call.send_span(self.members[to], data)
    }

    /// Sends bytes that their receiver may change in place.
    pub fn surrender(self, to: Rank, region: Region) -> (Step<'a>, Surrendered) {
        let (surrendered, span) = Surrendered::new(region);
        (self.call.send_whole(self.members[to], span), surrendered)
    }

    /// Sends bytes that the algorithm goes on to change.
    pub fn send_copy(self, to: Rank, bytes: &[u8]) -> Step<'a> {
        self.call.send(self.members[to], bytes, || {
            // Rounds are short, and so are not refused even where memory is.
            self.call.engine.arena.copy_of(&bytes.into()).unwrap_or_else(|| Span::copy_of(bytes))
        })
    }

    pub fn receive(self, from: Rank) -> Step<'a> {
        self.call.receive(self.members[from], Sink::Data, None)
    }

    pub fn receive_exactly(self, from: Rank, len: usize) -> Step<'a> {
        self.call.receive(self.members[from], Sink::Data, Some(len))
    }

    /// Receives exactly as many bytes as `target` holds.
    pub fn receive_into(self, from: Rank, target: Region) -> Step<'a> {
        self.call.receive(self.members[from], Sink::Target(target), None)
    }

    /// The error for a message that the algorithm cannot have sent.
    pub fn garbled(self, from: Rank) -> Error {
        Error::garbled(self.members[from], self.call.signature)
    }

    /// How many bytes of such messages keep the link to that rank busy, if that is a network: none if they are eager.
    pub fn send_window(self, to: Rank, len: usize) -> Option<usize> {
        self.call.send_window(self.members[to], len)
    }

    /// For how many bytes from that rank receives may be posted ahead, beyond the few pieces that any link needs.
    pub fn receive_window(self, from: Rank) -> usize {
        self.call.engine.lock().protocol.channels.receive_window(self.members[from]).0
    }

    /// The pieces in which a part of `len` bytes goes straight to or from that rank, which is one of so many `peers`.
    pub fn piece_of_part(self, peer: Rank, len: usize, peers: usize) -> usize {
        let group = &self.call.roster.group;
        let is_here = group.world.host_of(self.members[peer]) == group.world.host_of(group.own());
        if is_here { len } else { self.cut_overs().piece_of_part(len, peers) }
    }

    /// Copies a part from each rank to its place in a short `buffer`, which they must fill.
    pub fn place_parts(self, parts: &[Span], buffer: &mut Region) -> Result<()> {
        let len = buffer.len() / self.size();
        for (rank, part) in parts.iter().enumerate() {
            (part.len() == len).then(|| buffer.copy_at(rank * len, &part.view())).ok_or_else(|| self.garbled(rank))?;
        }
        Ok(())
    }

    /// A barrier, whose first round has the neighbours compare their calls.
    pub async fn synchronise(self) -> Result<()> {
        self.run(Barrier::new(self.ring), &mut []).await
    }

    /// Runs rounds outside the executor's lock, and among any team.
    pub async fn run(self, mut rounds: impl Rounds, buffer: &mut [u8]) -> Result<()> {
        while let Some(Round { send, from }) = rounds.next(buffer) {
            if let Some((to, bytes)) = send {
                self.send_copy(to, bytes).leave();
            }
            if let Some(from) = from {
                let message = self.receive(from).data().await?;
                let absorbed = rounds.absorb(buffer, &message);
                absorbed.map_err(|fault| fault.into_error(self.members[from], self.call.signature))?;
            }
        }
        Ok(())
    }

    /// The piece, or a copy in the arena if that spares several `readers` the kernel's copy, which is a third as fast.
    pub fn mapped(self, piece: Span, readers: usize) -> Span {
        let (arena, cut_overs) = (&self.call.engine.arena, self.cut_overs());
        let is_mapped = piece.is_contiguous() && arena.offset_of(piece.address()).is_some();
        let pays = self.in_memory
            && readers > 1
            && !is_mapped
            && (cut_overs.small_message + 1..=cut_overs.longest_staged()).contains(&piece.len());
        let Some(mut stage) = pays.then(|| arena.allocate_shared(piece.len())).flatten() else { return piece };
        stage.copy_from(&piece.view());
        stage.into()
    }

    /// The data, or a copy in the arena if several `readers` can then read it in place. A single one gains nothing.
    pub async fn staged(self, data: &Span, readers: usize) -> Result<Span> {
        let pays = self.in_memory && readers > 1 && data.len() > self.cut_overs().small_message && !data.is_lendable();
        match pays.then(|| self.call.engine.arena.allocate_shared(data.len())).flatten() {
            Some(stage) => self.call.copy(data, stage).data().await,
            None => Ok(data.clone()),
        }
    }
}
