//! Broadcast: a short message comes with the [`Preamble`]. A long one goes in pieces from leader to leader. The root
//! serves its own host, and each other leader its own.
//!
//! The leaders form a chain, or two binary trees that take every other piece. The second tree is the first in reverse,
//! so a leader passes pieces on in only one of them. Either way none sends more than the message once.

use futures::future::{try_join, try_join3, try_join4};

use super::{Across, Preamble};
use crate::{
    Rank, Result,
    collective::patterns::{Inflow, Outflow, Part, Slots, pieces, side_by_side},
    memory::{Region, Span},
};

/// `data` counts only at the root.
pub async fn broadcast(across: Across<'_>, root: Rank, data: Span) -> Result<Span> {
    let (team, limit) = (across.team, across.cut_overs().longest_carried(across.hosts.size));
    let (is_root, server) = (team.rank() == root, server(across, root));
    let preamble = Preamble::begin(across, is_root.then_some(&data), limit).await?;
    // The root, and the leader of its host, know the length already.
    let data = match preamble.local_parts()?.pop() {
        Some((_, Part::Announced(_))) if is_root => data,
        Some((_, Part::Announced(len))) => {
            team.expect(len, 0);
            team.receive_exactly(root, len).data().await?
        }
        _ => {
            let (_, part) = preamble.finish().await?.pop().ok_or_else(|| team.garbled(root))?;
            team.expect(if is_root { 0 } else { part.len() }, 0);
            return match part {
                Part::Announced(len) if across.is_leader() => receive_and_lend(Leaders::new(across, root, len)).await,
                Part::Announced(len) => team.receive_exactly(server, len).data().await,
                part => Ok(if is_root { data } else { part.data() }),
            };
        }
    };
    if !across.is_leader() {
        lend(across, &data).await?;
        return preamble.finish().await.map(|_| data);
    }
    let leaders = Leaders::new(across, root, data.len());
    let locals = async {
        preamble.finish().await?;
        if is_root { lend(across, &data).await } else { Ok(()) }
    };
    side_by_side(team.call, try_join(leaders.pass_on(&leaders.filled(&data), None), locals)).await?;
    Ok(data)
}

/// The rank that gives the message to the others of this host.
fn server(across: Across<'_>, root: Rank) -> Rank {
    if across.host_of(root) == across.hosts.rank { root } else { across.leader() }
}

async fn receive_and_lend(leaders: Leaders<'_>) -> Result<Span> {
    let call = leaders.across.team.call;
    let mut target = call.allocate(leaders.len, 1)?;
    let fill = |target| async { side_by_side(call, leaders.pass_on(&Slots::new(leaders.count()), Some(target))).await };
    call.divided(&mut target, false, fill).await?;
    let data = target.into();
    lend(leaders.across, &data).await.map(|()| data)
}

/// The other ranks of this host read the whole message in place.
async fn lend(across: Across<'_>, data: &Span) -> Result<()> {
    let readers = across.other_locals();
    let data = across.local_team().staged(data, readers.len()).await?;
    readers.into_iter().for_each(|to| across.team.send(to, &data).leave());
    Ok(())
}

pub async fn broadcast_in_place(across: Across<'_>, root: Rank, buffer: &mut Region) -> Result<()> {
    let (team, is_root, len) = (across.team, across.team.rank() == root, buffer.len());
    if len <= across.cut_overs().longest_carried(across.hosts.size) {
        let own = if is_root { Region::packed(&buffer.view(), 1).into() } else { Span::default() };
        let data = broadcast(across, root, own).await?;
        return (data.len() == len).then(|| buffer.unpack(0, &data)).ok_or_else(|| team.garbled(root));
    }
    let (preamble, leaders) = (Preamble::begin(across, None, 0).await?, Leaders::new(across, root, len));
    team.expect(if is_root { 0 } else { len }, 0);
    let server = server(across, root);
    let fill = |region: Region| async {
        let (slots, mut target) =
            if is_root { (leaders.filled(&region.into()), None) } else { (Slots::new(leaders.count()), Some(region)) };
        let from_server = target.take_if(|_| server != team.rank()).map(|it| (server, leaders.cut(it).collect()));
        let receive = slots.fill(Inflow::new(team, from_server));
        if !across.is_leader() {
            let serve = async { if is_root { leaders.serve_locals(&slots).await } else { Ok(()) } };
            return side_by_side(team.call, try_join3(receive, serve, preamble.finish())).await;
        }
        let serve = async {
            preamble.finish().await?;
            if server == team.rank() { leaders.serve_locals(&slots).await } else { Ok(()) }
        };
        side_by_side(team.call, try_join3(receive, leaders.pass_on(&slots, target), serve)).await
    };
    team.call.divided(buffer, false, fill).await
}

#[derive(Clone, Copy)]
struct Leaders<'a> {
    across: Across<'a>,
    /// The root's host.
    home: usize,
    len: usize,
    piece: usize,
    /// One is a chain.
    trees: usize,
}

impl<'a> Leaders<'a> {
    fn new(across: Across<'a>, root: Rank, len: usize) -> Self {
        let (hosts, cut_overs) = (across.hosts.size, across.cut_overs());
        let (trees, hops) =
            if cut_overs.broadcasts_by_chain(len, hosts) { (1, hosts - 1) } else { (2, 2 * hosts.ilog2() as usize) };
        Self { across, home: across.host_of(root), len, piece: cut_overs.piece_across(len, hops), trees }
    }

    fn count(self) -> usize {
        self.len.div_ceil(self.piece)
    }

    /// This leader's parent in a tree, and its children. Node 0 is on the root's host, and its only child is node 1.
    fn neighbours(self, tree: usize) -> (Rank, Vec<Rank>) {
        let hosts = self.across.hosts.size;
        let renumber = |it| if tree == 0 { it } else { (hosts - it) % hosts };
        let (parent, children) = match renumber(self.across.hosts.past(self.home)) {
            0 => (0, 1..2),
            node if self.trees == 1 => (node - 1, node + 1..node + 2),
            node => (node / 2, 2 * node..2 * node + 2),
        };
        let leader = |node| self.across.leader_of((self.home + renumber(node)) % hosts);
        (leader(parent), children.filter(|&node| node < hosts).map(leader).collect())
    }

    fn filled(self, message: &Span) -> Slots {
        let slots = Slots::new(self.count());
        pieces(0..self.len, self.piece).enumerate().for_each(|(number, piece)| slots.put(number, message.slice(piece)));
        slots
    }

    fn cut(self, mut target: Region) -> impl Iterator<Item = (usize, Part)> {
        pieces(0..self.len, self.piece).map(move |piece| Part::Into(target.split_to(piece.len()))).enumerate()
    }

    /// Fills `target`, unless this is the root's host, and sends each piece on. The trees have lanes of their own, since a
    /// leader that is near the root in one is a leaf in the other.
    async fn pass_on(self, slots: &Slots, target: Option<Region>) -> Result<()> {
        let mut places = [Vec::new(), Vec::new()];
        for (number, place) in target.into_iter().flat_map(|target| self.cut(target)) {
            places[number % self.trees].push((number, place));
        }
        let [first, second] = [0, 1].map(|tree| {
            slots.fill(Inflow::new(self.across.team, [(self.neighbours(tree).0, std::mem::take(&mut places[tree]))]))
        });
        try_join4(first, second, self.feed(0, slots), self.feed(1, slots)).await.map(drop)
    }

    async fn feed(self, tree: usize, slots: &Slots) -> Result<()> {
        let (children, mut outflow) = (self.neighbours(tree).1, Outflow::new(self.across.team));
        for number in (0..self.count()).skip(tree).step_by(self.trees).filter(|_| tree < self.trees) {
            for &child in &children {
                outflow.send(child, slots.get(number).await).await?;
            }
        }
        Ok(())
    }

    async fn serve_locals(self, slots: &Slots) -> Result<()> {
        let (readers, locals) = (self.across.other_locals(), self.across.local_team());
        let mut outflow = Outflow::new(self.across.team);
        for number in 0..self.count() {
            let piece = locals.mapped(slots.get(number).await.clone(), readers.len());
            for &to in &readers {
                outflow.send(to, &piece).await?;
            }
        }
        Ok(())
    }
}
