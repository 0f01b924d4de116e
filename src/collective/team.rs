//! What an algorithm works with: some of a call's ranks, numbered from 0, and steps among them.

use super::{Barrier, Call, CutOvers, Ring, Step, Tiers};
use crate::{
    Error, Rank, Result,
    memory::{Region, Span, Surrendered},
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

    /// The ranks of this one's set. Its leader is the last.
    pub(super) fn locals<'a>(&'a self, tiers: &'a Tiers) -> Team<'a> {
        let team = self.team(&tiers.locals).expect("a rank is in its own set");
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

    /// Compares calls with both neighbours, for an algorithm whose own first steps would not.
    pub async fn greet(self) -> Result<()> {
        self.send_copy(self.ring.ahead(1), &[]).leave();
        self.receive_exactly(self.ring.behind(1), 0).await.map(drop)
    }

    /// A barrier, which begins with a greeting.
    pub async fn synchronise(self) -> Result<()> {
        self.run(Barrier::new(self.ring), &mut []).await
    }

    /// To be awaited before an operand is first overwritten, once all of the team have come. A team that is only one
    /// phase leaves that to its call.
    pub async fn commit(self) -> Result<()> {
        if self.size() == self.call.everyone().size() { self.call.commit().await } else { Ok(()) }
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
