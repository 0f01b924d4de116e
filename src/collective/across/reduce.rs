//! Reductions of a long operand. Each host owns a slice, and its leader reduces that for all.
//!
//! A leader sends each other leader its host's [`Partials`] for that one's slice, in stripes. It combines those of its own
//! slice in the order of the hosts, whenever they have come. So a host sends its operands, and gets the result, less its own
//! slice once each. The result then goes to the rank that keeps it, or [spreads](Spread) to all.

use std::ops::Range;

use futures::{
    SinkExt, StreamExt,
    channel::{mpsc, oneshot},
    future::try_join3,
};

use super::{
    Across, Preamble, Spread,
    partials::{Combiner, Partials},
};
use crate::{
    Rank, Result,
    collective::patterns::{Inflow, Outflow, Part, in_stripes, pieces, side_by_side, slice_of, whole_elements},
    memory::{Region, Span},
    op::Operator,
    protocol::LONGEST_WINDOW,
};

/// A piece of the operands, the host that reduces it, and the rank that keeps its result.
struct Piece {
    range: Range<usize>,
    host: usize,
    keeper: Rank,
}

struct Plan<'a> {
    across: Across<'a>,
    combiner: Combiner<'a>,
    /// In the order of their ranges.
    pieces: Vec<Piece>,
    longest: usize,
}

pub async fn allreduce(across: Across<'_>, buffer: &mut Region, operator: &Operator) -> Result<()> {
    let (team, hosts, len) = (across.team, across.hosts.size, buffer.len());
    let slice = |host| (slice_of(host, hosts, len, operator.element_size()), host, across.leader_of(host));
    let plan = Plan::new(across, operator, (0..hosts).map(slice).collect(), 1);
    let preamble = Preamble::begin(across, None, 0).await?;
    team.expect(plan.partials_due() + len - plan.kept_len() * usize::from(across.is_leader()), 0);
    let spread = || Spread::new(across, plan.pieces.iter().map(|piece| piece.keeper).collect(), true);
    if across.is_leader() {
        return team.call.divided(buffer, false, |region| plan.lead_in_place(preamble, spread(), region)).await;
    }
    let pass_on = |region: Region| {
        let operand = Span::from(region);
        plan.partials(|number| operand.slice(plan.pieces[number].range.clone())).pass_on()
    };
    team.call.divided(buffer, false, pass_on).await?;
    preamble.finish().await?;
    team.call.commit().await?;
    let fill = |region| async { spread().run(plan.cut(region, |_| true).map(Part::Into).collect()).await };
    team.call.divided(buffer, false, fill).await
}

/// Fills `output` with what this rank keeps: the whole at the `root`, and without one, its own slice.
pub async fn reduce(
    across: Across<'_>,
    root: Option<Rank>,
    input: Span,
    output: Region,
    operator: &Operator,
) -> Result<()> {
    let (team, hosts) = (across.team, across.hosts.size);
    let slice = |index, count| slice_of(index, count, input.len(), operator.element_size());
    let slices = match root.map(|root| (root, across.host_of(root))) {
        None => (0..team.size()).map(|rank| (slice(rank, team.size()), across.host_of(rank), rank)).collect(),
        Some((root, home)) if hosts == 2 => vec![(slice(0, 1), home, root)],
        // The root's link is full with the result, so its host owns no slice.
        Some((root, home)) => (1..hosts).map(|it| (slice(it - 1, hosts - 1), (home + it) % hosts, root)).collect(),
    };
    let plan = Plan::new(across, operator, slices, if root.is_some() && hosts > 2 { 2 } else { 1 });
    let preamble = Preamble::begin(across, None, 0).await?;

    // What this rank keeps is reduced by one leader or by several, and perhaps by itself.
    let (mut sources, mut own) = (Vec::<(Rank, Vec<_>)>::new(), Vec::new());
    let kept = plan.pieces.iter().filter(|piece| piece.keeper == team.rank());
    for (piece, place) in kept.zip(plan.cut(output, |piece| piece.keeper == team.rank())) {
        match (across.leader_of(piece.host), sources.last_mut()) {
            (from, _) if from == team.rank() => own.push(place),
            (from, Some((last, places))) if from == *last => places.push((0, Part::Into(place))),
            (from, _) => sources.push((from, vec![(0, Part::Into(place))])),
        }
    }
    team.expect(plan.partials_due() + plan.kept_len() * usize::from(own.is_empty()), 0);
    let mut results = Inflow::new(team, sources);
    let collect = async {
        while results.next().await?.is_some() {}
        Ok(())
    };
    let partials = plan.partials(|number| input.slice(plan.pieces[number].range.clone()));
    if !across.is_leader() {
        return side_by_side(team.call, try_join3(partials.pass_on(), preamble.finish(), collect)).await;
    }
    let (queue, mut totals) = plan.totals();
    let deliver = async {
        preamble.finish().await?;
        let (mut outflow, mut own) = (Outflow::new(team), own.into_iter());
        while let Some((number, total)) = totals.next().await? {
            match plan.pieces[number].keeper {
                keeper if keeper == team.rank() => own.next().expect("it has a place").unpack(0, &total),
                keeper => outflow.send(keeper, &total.into()).await?,
            }
        }
        Ok(())
    };
    side_by_side(team.call, try_join3(plan.send_partials(partials, queue), deliver, collect)).await
}

impl<'a> Plan<'a> {
    /// Each slice comes with its host and its keeper. A piece crosses so many `hops` of a pipeline.
    fn new(across: Across<'a>, operator: &'a Operator, slices: Vec<(Range<usize>, usize, Rank)>, hops: usize) -> Self {
        let (combiner, hosts) = (Combiner::new(across, operator), across.hosts.size);
        let len: usize = slices.iter().map(|(range, ..)| range.len()).sum();
        // A wide partial result must fit a piece too.
        let piece = across.cut_overs().piece_of_slice(len / hosts, hosts, hops) / combiner.partial_len(1);
        let longest = whole_elements(piece, operator.element_size());
        let cut = |(range, host, keeper)| pieces(range, longest).map(move |range| Piece { range, host, keeper });
        Self { across, combiner, pieces: slices.into_iter().flat_map(cut).collect(), longest }
    }

    fn numbers_of(&self, host: usize) -> impl Iterator<Item = usize> {
        (0..self.pieces.len()).filter(move |&number| self.pieces[number].host == host)
    }

    /// The order in which this host makes its partial results.
    fn order(&self) -> Vec<usize> {
        let hosts = self.across.hosts;
        let mut of_host = vec![Vec::new(); hosts.size];
        self.pieces.iter().enumerate().for_each(|(number, piece)| of_host[piece.host].push(number));
        of_host.rotate_left(hosts.ahead(1));
        in_stripes(of_host)
    }

    fn len_where(&self, chosen: impl Fn(&Piece) -> bool) -> usize {
        self.pieces.iter().filter(|piece| chosen(piece)).map(|piece| piece.range.len()).sum()
    }

    fn kept_len(&self) -> usize {
        self.len_where(|piece| piece.keeper == self.across.team.rank())
    }

    /// The bytes of partial results that this rank receives.
    fn partials_due(&self) -> usize {
        let across = self.across;
        let local = self.len_where(|_| across.locals()[0] != across.team.rank());
        let own = self.len_where(|piece| across.is_leader() && piece.host == across.hosts.rank);
        self.combiner.partial_len(local.saturating_add(own.saturating_mul(across.hosts.size - 1)))
    }

    /// Cuts a region that holds the `chosen` pieces.
    fn cut(&self, mut region: Region, chosen: impl Fn(&Piece) -> bool) -> impl Iterator<Item = Region> {
        self.pieces.iter().filter(move |piece| chosen(piece)).map(move |piece| region.split_to(piece.range.len()))
    }

    fn partials(&self, operand: impl FnMut(usize) -> Span) -> Partials<'a> {
        Partials::new(self.combiner, self.order().into_iter().map(operand).collect())
    }

    /// Gives each partial result to its owner: to another leader, or to the `queue` of this one.
    async fn send_partials(&self, mut partials: Partials<'a>, mut queue: mpsc::Sender<Span>) -> Result<()> {
        let (across, mut outflow) = (self.across, Outflow::new(self.across.team));
        for number in self.order() {
            let partial = partials.next().await?.expect("each piece has one");
            match self.pieces[number].host {
                host if host == across.hosts.rank => queue.feed(partial).await.expect("its reader takes all"),
                host => outflow.send(across.leader_of(host), &partial).await?,
            }
        }
        outflow.finish().await
    }

    fn totals(&self) -> (mpsc::Sender<Span>, Totals<'_>) {
        let (across, numbers) = (self.across, Vec::from_iter(self.numbers_of(self.across.hosts.rank)));
        let announced =
            |&number: &usize| (0, Part::Announced(self.combiner.partial_len(self.pieces[number].range.len())));
        let others = (0..across.hosts.size).filter(|&host| host != across.hosts.rank);
        let sources = others.map(|host| (across.leader_of(host), numbers.iter().map(announced).collect()));
        let inflow = Inflow::new(across.team, sources);
        // This host's partial results wait here for those of the others, which are as far behind as their links are long.
        let (queue, own) = mpsc::channel(LONGEST_WINDOW / self.combiner.partial_len(self.longest));
        (queue, Totals { plan: self, numbers: numbers.into_iter(), inflow, own })
    }

    async fn lead_in_place(&self, preamble: Preamble<'a>, spread: Spread<'a>, region: Region) -> Result<()> {
        let call = self.across.team.call;
        let mut operands = Vec::from_iter(self.cut(region, |_| true).map(Span::from));
        let partials = self.partials(|number| operands[number].clone());
        let ((queue, mut totals), (say_sent, all_sent)) = (self.totals(), oneshot::channel());
        let send = async {
            self.send_partials(partials, queue).await?;
            let _ = say_sent.send(());
            spread.to_hosts().await
        };
        let receive = async {
            preamble.finish().await?;
            call.commit().await?;
            let mut place = |number: usize| std::mem::take(&mut operands[number]).thaw().map_err(|_| call.still_lent());
            while let Some((number, total)) = totals.next().await? {
                let mut place = place(number)?;
                place.unpack(0, &total);
                spread.slots.put(number, place.into());
            }
            // The results of the other hosts go where the operands for them lay.
            let _ = all_sent.await;
            let mut parts = Vec::new();
            for (number, piece) in self.pieces.iter().enumerate() {
                parts.push(if piece.host == self.across.hosts.rank {
                    Part::default()
                } else {
                    Part::Into(place(number)?)
                });
            }
            spread.slots.fill(spread.inflow_from_hosts(&mut parts)?).await
        };
        side_by_side(call, try_join3(send, receive, spread.to_locals())).await
    }
}

/// The results of this host's slice.
struct Totals<'a> {
    plan: &'a Plan<'a>,
    numbers: std::vec::IntoIter<usize>,
    inflow: Inflow<'a>,
    own: mpsc::Receiver<Span>,
}

impl Totals<'_> {
    async fn next(&mut self) -> Result<Option<(usize, Region)>> {
        let Some(number) = self.numbers.next() else { return Ok(None) };
        let (hosts, mut partials) = (self.plan.across.hosts, Vec::new());
        for _ in 1..hosts.size {
            partials.push(self.inflow.expected().await?);
        }
        partials.insert(hosts.rank, self.own.next().await.expect("each piece has one"));
        self.plan.combiner.total(partials, self.plan.pieces[number].range.len()).map(|total| Some((number, total)))
    }
}
