//! The first messages of a call, by which a rank hears from every other while data is already on its way. Each may
//! add a part, which comes whole if it is small, and else as its length.
//!
//! Followers report to their leader, the leaders tell each other, and each tells its followers. The leaders use Bruck's
//! algorithm with a high radix: in each round one tells several others all that it knows. So a few need only one round.

use std::{iter, mem, ops::Range};

use super::Across;
use crate::{
    Rank, Result,
    collective::{
        Step,
        patterns::{Bundle, Part, Unbundler},
    },
    memory::Span,
};

/// Its messages are the first between any two ranks. So a leader sends its followers nothing else until it has finished.
pub struct Preamble<'a> {
    across: Across<'a>,
    limit: usize,
    /// A bundle for each host.
    reports: Vec<Part>,
    /// Each with its sender, and how far behind this host those of its reports lie.
    awaited: Vec<(Rank, Range<usize>, Step<'a>)>,
}

impl<'a> Preamble<'a> {
    /// A part is small up to `limit`.
    pub async fn begin(across: Across<'a>, own: Option<&Span>, limit: usize) -> Result<Self> {
        let (team, hosts) = (across.team, across.hosts);
        across.greet();
        let mut report = Bundle::new(limit);
        if let Some(own) = own {
            report.push_number(team.rank());
            report.push(&Part::Here(own.clone()));
        }
        let mut this =
            Self { across, limit, reports: (0..hosts.size).map(|_| Part::default()).collect(), awaited: Vec::new() };
        if !across.is_leader() {
            let report = Span::copy_of(&report.bytes);
            team.send(across.leader(), &report).leave();
            this.reports[hosts.rank] = Part::Here(report);
            this.awaited.push((across.leader(), 0..hosts.size, team.receive(across.leader())));
            return Ok(this);
        }
        for (from, receive) in Vec::from_iter(across.other_locals().into_iter().map(|from| (from, team.receive(from))))
        {
            for (rank, part) in this.parts_in(receive.data().await?, from)? {
                report.push_number(rank);
                report.push(&part);
            }
        }
        this.reports[hosts.rank] = Part::Here(Span::copy_of(&report.bytes));
        let radix = across.cut_overs().few_hosts;
        for known in iter::successors(Some(1), |known| Some(known * radix)).take_while(|&known| known < hosts.size) {
            this.hear().await?;
            for distance in (known..hosts.size).step_by(known).take(radix - 1) {
                let count = known.min(hosts.size - distance);
                let from = across.leader_of(hosts.behind(distance));
                team.send(across.leader_of(hosts.ahead(distance)), &this.bundle(count)).leave();
                this.awaited.push((from, distance..distance + count, team.receive(from)));
            }
        }
        Ok(this)
    }

    /// The reports of this host and of those behind it, so many in all.
    fn bundle(&self, count: usize) -> Span {
        let mut bundle = Bundle::new(usize::MAX);
        (0..count).for_each(|distance| bundle.push(&self.reports[self.across.hosts.behind(distance)]));
        Span::copy_of(&bundle.bytes)
    }

    async fn hear(&mut self) -> Result<()> {
        for (from, distances, receive) in mem::take(&mut self.awaited) {
            let mut bundle = Unbundler::new(receive.data().await?, usize::MAX);
            for host in distances.map(|distance| self.across.hosts.behind(distance)) {
                self.reports[host] = bundle.part().ok_or_else(|| self.across.team.garbled(from))?;
            }
        }
        Ok(())
    }

    /// Those known before it has finished: this rank's own, and on a leader those of its followers.
    pub fn local_parts(&self) -> Result<Vec<(Rank, Part)>> {
        self.parts_in(self.reports[self.across.hosts.rank].data(), self.across.team.rank())
    }

    /// The parts that were added, each with its rank.
    pub async fn finish(mut self) -> Result<Vec<(Rank, Part)>> {
        let (across, team) = (self.across, self.across.team);
        self.hear().await?;
        if across.is_leader() && across.locals().len() > 1 {
            let all = self.bundle(across.hosts.size);
            across.other_locals().into_iter().for_each(|to| team.send(to, &all).leave());
        }
        let mut parts = Vec::new();
        for (host, report) in self.reports.iter().enumerate() {
            parts.extend(self.parts_in(report.data(), across.leader_of(host))?);
        }
        Ok(parts)
    }

    fn parts_in(&self, report: Span, from: Rank) -> Result<Vec<(Rank, Part)>> {
        let (team, mut parts) = (self.across.team, Vec::new());
        let mut report = Unbundler::new(report, self.limit);
        while !report.is_finished() {
            let rank = report.number().filter(|&rank| rank < team.size());
            parts.push(rank.zip(report.part()).ok_or_else(|| team.garbled(from))?);
        }
        Ok(parts)
    }
}

pub async fn barrier(across: Across<'_>) -> Result<()> {
    Preamble::begin(across, None, 0).await?.finish().await.map(drop)
}
