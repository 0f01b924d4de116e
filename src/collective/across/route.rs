//! Small parts, and the lengths of large ones, from any ranks to any ranks. Each crosses the network once.
//!
//! The ranks of a host share the other hosts out, and each is the *relay* for some. A part goes to the relay for its
//! destination, from there to a relay on that host, and from there to its rank.

use super::Across;
use crate::{
    Rank, Result,
    collective::patterns::{Bundle, Part, Unbundler},
};

/// A part, with the ranks that it is from and for.
type Parcel = (Rank, Rank, Part);

#[derive(Clone, Copy)]
pub struct Relays<'a>(Across<'a>);

impl<'a> Relays<'a> {
    /// `None` if one would need too many links.
    pub fn new(across: Across<'a>) -> Option<Self> {
        let (this, most) = (Self(across), across.cut_overs().linked_whole);
        (0..across.hosts.size).all(|host| across.hosts.size <= most * this.of(host).len()).then_some(this)
    }

    fn of(self, host: usize) -> &'a [Rank] {
        let ranks = self.0.ranks_of(host);
        &ranks[..ranks.len().min(self.0.cut_overs().linked_whole)]
    }

    /// The rank of `host` that sends to the host at that distance ahead, and receives from the one as far behind.
    fn at(self, host: usize, distance: usize) -> Rank {
        self.of(host)[distance % self.of(host).len()]
    }

    fn distance_to(self, rank: Rank) -> usize {
        let hosts = self.0.hosts;
        (self.0.host_of(rank) + hosts.size - hosts.rank) % hosts.size
    }

    /// Sends each of `targets` a bundle of the parcels whose `next` rank it is. Returns what `sources` have sent.
    async fn hop(
        self,
        parcels: Vec<Parcel>,
        next: impl Fn(Rank) -> Rank,
        targets: &[Rank],
        sources: &[Rank],
    ) -> Result<Vec<Parcel>> {
        let (team, limit) = (self.0.team, self.0.cut_overs().small_part);
        let (mut bundles, mut kept) = (Vec::from_iter(targets.iter().map(|_| Bundle::new(limit))), Vec::new());
        for (from, to, part) in parcels {
            if next(to) == team.rank() {
                kept.push((from, to, part));
                continue;
            }
            let bundle =
                &mut bundles[targets.iter().position(|&it| it == next(to)).ok_or_else(|| team.garbled(from))?];
            bundle.push_number(from);
            bundle.push_number(to);
            bundle.push(&part);
        }
        for (&to, bundle) in targets.iter().zip(bundles).filter(|&(&to, _)| to != team.rank()) {
            team.send_copy(to, &bundle.bytes).leave();
        }
        let sources = sources.iter().filter(|&&source| source != team.rank());
        for (source, receive) in Vec::from_iter(sources.map(|&source| (source, team.receive(source)))) {
            let mut bundle = Unbundler::new(receive.data().await?, limit);
            while !bundle.is_finished() {
                let mut rank = || bundle.number().filter(|&rank| rank < team.size());
                let ((from, to), part) = rank().zip(rank()).zip(bundle.part()).ok_or_else(|| team.garbled(source))?;
                kept.push((from, to, part));
            }
        }
        Ok(kept)
    }
}

/// Returns the parts for this rank, each with the rank that it is from.
pub async fn route(relays: Relays<'_>, outgoing: Vec<(Rank, Part)>) -> Result<Vec<(Rank, Part)>> {
    let Relays(across @ Across { team, hosts, .. }) = relays;
    across.greet();
    let own = relays.of(hosts.rank);
    let served = if own.contains(&team.rank()) { across.locals() } else { &[] };
    let distances = (1..hosts.size).filter(|&distance| relays.at(hosts.rank, distance) == team.rank());
    let (targets, sources): (Vec<_>, Vec<_>) =
        distances.map(|it| (relays.at(hosts.ahead(it), it), relays.at(hosts.behind(it), it))).unzip();

    // A large part for this rank itself would come back from its relay as a mere length.
    let (kept, parcels): (Vec<_>, _) =
        outgoing.into_iter().map(|(to, part)| (team.rank(), to, part)).partition(|&(from, to, _)| from == to);
    let parcels = relays.hop(parcels, |to| relays.at(hosts.rank, relays.distance_to(to)), own, served).await?;
    let parcels =
        relays.hop(parcels, |to| relays.at(across.host_of(to), relays.distance_to(to)), &targets, &sources).await?;
    let parcels = relays.hop(parcels, |to| to, served, own).await?;
    Ok(parcels.into_iter().chain(kept).map(|(from, _, part)| (from, part)).collect())
}
