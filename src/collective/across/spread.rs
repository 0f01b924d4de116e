//! Parts from their owners to all ranks. Each enters each host once.
//!
//! A leader sends those of its host straight to every other leader, in stripes, or round a ring if those are very many.
//! It passes what it gets on to its followers. Within a host a part goes straight from its owner, unless the ranks there
//! are many.

use futures::future::try_join4;

use super::Across;
use crate::{
    Rank, Result,
    collective::patterns::{Inflow, Outflow, Part, Slots, Source, in_stripes, side_by_side},
    memory::Span,
};

pub struct Spread<'a> {
    across: Across<'a>,
    owners: Vec<Rank>,
    /// The numbers of each host's parts, in the order in which they leave it: its leader's first.
    of_host: Vec<Vec<usize>>,
    /// They are short enough to travel whole.
    are_pieces: bool,
    pub slots: Slots,
}

impl<'a> Spread<'a> {
    pub fn new(across: Across<'a>, owners: Vec<Rank>, are_pieces: bool) -> Self {
        let mut of_host = vec![Vec::new(); across.hosts.size];
        owners.iter().enumerate().for_each(|(number, &owner)| of_host[across.host_of(owner)].push(number));
        of_host.iter_mut().for_each(|numbers| numbers.sort_by_key(|&number| !owners[number]));
        Self { across, slots: Slots::new(owners.len()), owners, of_host, are_pieces }
    }

    /// This rank's own parts are here, and the others are yet to come.
    pub async fn run(&self, mut parts: Vec<Part>) -> Result<()> {
        for (number, part) in parts.iter_mut().enumerate().filter(|(_, part)| matches!(part, Part::Here(_))) {
            self.slots.put(number, std::mem::take(part).data());
        }
        let (remote, local) = (self.inflow_from_hosts(&mut parts)?, self.inflow_from_locals(&mut parts));
        side_by_side(
            self.across.team.call,
            try_join4(self.to_hosts(), self.slots.fill(remote), self.to_locals(), self.slots.fill(local)),
        )
        .await
    }

    fn is_ring(&self) -> bool {
        !self.across.are_all_linked()
    }

    /// The parts of the hosts that are so many places behind this one.
    fn behind(&self, distances: std::ops::Range<usize>) -> Vec<usize> {
        distances.flat_map(|distance| &self.of_host[self.across.hosts.behind(distance)]).copied().collect()
    }

    pub async fn to_hosts(&self) -> Result<()> {
        let (across, hosts) = (self.across, self.across.hosts);
        if !across.is_leader() {
            return Ok(());
        }
        let origins = if self.is_ring() { hosts.size - 1 } else { 1 };
        let readers = Vec::from_iter(hosts.onwards().take(across.readers()).map(|host| across.leader_of(host)));
        let mut outflow = Outflow::new(across.team);
        for number in self.behind(0..origins) {
            let part = self.slots.get(number).await;
            if self.are_pieces {
                for &to in &readers {
                    outflow.send(to, part).await?;
                }
            } else {
                outflow
                    .send_parts(&Vec::from_iter(readers.iter().map(|&to| (to, part.clone()))), readers.len())
                    .await?;
            }
        }
        Ok(())
    }

    /// Takes from `parts` those that come over the network.
    pub fn inflow_from_hosts(&self, parts: &mut [Part]) -> Result<Inflow<'a>> {
        let (across, hosts) = (self.across, self.across.hosts);
        let mut source =
            |distance, origins| take(across.leader_of(hosts.behind(distance)), self.behind(origins), parts);
        let sources = match across.is_leader() {
            false => Vec::new(),
            true if self.is_ring() => vec![source(1, 1..hosts.size)],
            true => (1..hosts.size).map(|distance| source(distance, distance..distance + 1)).collect(),
        };
        if self.are_pieces {
            Ok(Inflow::new(across.team, sources))
        } else {
            Inflow::of_parts(across.team, sources, across.readers())
        }
    }

    /// The rank of this host that gives `reader` that part.
    fn server(&self, number: usize, reader: Rank) -> Option<Rank> {
        let (across, owner) = (self.across, self.owners[number]);
        let is_linked = reader == across.leader() || across.locals().len() <= across.cut_overs().linked_whole;
        let is_local = across.host_of(owner) == across.hosts.rank;
        Some(if is_local && is_linked { owner } else { across.leader() }).filter(|&it| it != reader && owner != reader)
    }

    /// All parts, in about the order in which this host gets them.
    fn local_order(&self) -> Vec<usize> {
        let others = 1..self.across.hosts.size;
        let remote = match self.is_ring() {
            true => self.behind(others),
            false => in_stripes(others.map(|distance| self.behind(distance..distance + 1))),
        };
        [self.behind(0..1), remote].concat()
    }

    pub async fn to_locals(&self) -> Result<()> {
        let (across, others) = (self.across, self.across.other_locals());
        let mut outflow = Outflow::new(across.team);
        for number in self.local_order() {
            let is_served = |&reader: &Rank| self.server(number, reader) == Some(across.team.rank());
            let readers = Vec::from_iter(others.iter().copied().filter(is_served));
            if !readers.is_empty() {
                let part = self.for_locals(self.slots.get(number).await, readers.len()).await?;
                for to in readers {
                    outflow.send(to, &part).await?;
                }
            }
        }
        Ok(())
    }

    async fn for_locals(&self, part: &Span, readers: usize) -> Result<Span> {
        let locals = self.across.local_team();
        if self.are_pieces { Ok(locals.mapped(part.clone(), readers)) } else { locals.staged(part, readers).await }
    }

    fn inflow_from_locals(&self, parts: &mut [Part]) -> Inflow<'a> {
        let (team, order) = (self.across.team, self.local_order());
        let served_by =
            |from| order.iter().copied().filter(move |&it| self.server(it, team.rank()) == Some(from)).collect();
        Inflow::new(team, self.across.other_locals().into_iter().map(|from| take(from, served_by(from), parts)))
    }
}

fn take(from: Rank, numbers: Vec<usize>, parts: &mut [Part]) -> Source {
    (from, numbers.into_iter().map(|number| (number, std::mem::take(&mut parts[number]))).collect())
}
