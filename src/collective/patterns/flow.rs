//! Pieces to and from several ranks, with as many under way as each link needs.

use std::{collections::VecDeque, iter::Peekable, vec};

use rustc_hash::FxHashMap;

use super::{Part, pieces, pipeline::DEPTH};
use crate::{
    Rank, Result,
    collective::{Step, Team},
    memory::{Span, Whole},
};

/// Sending this much takes some 100 µs with encryption. After it, or as much that has come, the executor gets a turn.
const BYTES_PER_POLL: usize = 512 << 10;

/// The first item of each list, then the second of each, and so on. One of each makes a *stripe*.
///
/// TCP flows that share a link finish at different times, and leave it idle for a tenth of the whole. Flows that go a
/// stripe at a time keep pace with each other.
pub fn in_stripes<T>(lists: impl IntoIterator<Item = Vec<T>>) -> Vec<T> {
    let (mut lists, mut items) = (Vec::from_iter(lists.into_iter().map(Vec::into_iter)), Vec::new());
    while !lists.is_empty() {
        lists.retain_mut(|list| list.next().map(|item| items.push(item)).is_some());
    }
    items
}

/// The pieces under way on one link.
#[derive(Default)]
struct Load {
    pieces: usize,
    bytes: usize,
}

impl Load {
    fn add(&mut self, len: usize) {
        (self.pieces, self.bytes) = (self.pieces + 1, self.bytes.saturating_add(len));
    }

    fn remove(&mut self, len: usize) {
        (self.pieces, self.bytes) = (self.pieces - 1, self.bytes.saturating_sub(len));
    }

    fn exceeds(&self, window: usize) -> bool {
        self.pieces > DEPTH && self.bytes > window
    }
}

/// The bytes that a lane has handled since it last stepped aside.
struct Effort(usize);

impl Effort {
    async fn add(&mut self, team: Team<'_>, bytes: usize) {
        if self.0 >= BYTES_PER_POLL {
            self.0 = 0;
            team.call.step_aside().await;
        }
        self.0 += bytes;
    }
}

pub struct Outflow<'a> {
    team: Team<'a>,
    links: FxHashMap<Rank, (Load, VecDeque<(Step<'a>, usize)>)>,
    effort: Effort,
}

impl<'a> Outflow<'a> {
    pub fn new(team: Team<'a>) -> Self {
        Self { team, links: FxHashMap::default(), effort: Effort(0) }
    }

    /// Returns when that link can take another piece.
    pub async fn send(&mut self, to: Rank, piece: &Span) -> Result<()> {
        let window = self.team.send_window(to, piece.len());
        let step = self.team.send(to, piece);
        if window == Some(0) {
            step.await?;
            self.effort.add(self.team, piece.len()).await;
        } else {
            let (load, steps) = self.links.entry(to).or_default();
            load.add(piece.len());
            steps.push_back((step, piece.len()));
            while load.exceeds(window.unwrap_or(0))
                && let Some((oldest, len)) = steps.pop_front()
            {
                load.remove(len);
                oldest.await?;
            }
        }
        Ok(())
    }

    /// Sends each rank its part, in stripes, for an [`Inflow::of_parts`] with the same number of `peers`.
    pub async fn send_parts(&mut self, parts: &[(Rank, Span)], peers: usize) -> Result<()> {
        let team = self.team;
        let cut = |(to, part): &(Rank, Span)| {
            let pieces = pieces(0..part.len(), team.piece_of_part(*to, part.len(), peers));
            Vec::from_iter(pieces.map(|piece| (*to, part.slice(piece))))
        };
        for (to, piece) in in_stripes(parts.iter().map(cut)) {
            self.send(to, &piece).await?;
        }
        Ok(())
    }

    /// Until no send holds any memory.
    pub async fn finish(self) -> Result<()> {
        for (_, steps) in self.links.into_values() {
            for (step, _) in steps {
                step.await?;
            }
        }
        Ok(())
    }
}

/// What a rank is to send, in its order. Each part has a number of the caller's choice.
pub type Source = (Rank, Vec<(usize, Part)>);

/// What the arrival of a piece brings about.
enum Arrival {
    Piece,
    Part(usize),
    /// It is the last piece of that part.
    Last(usize, Whole),
}

/// Receives in stripes. It always has a whole stripe posted, so senders that go in stripes never block each other.
pub struct Inflow<'a> {
    team: Team<'a>,
    unposted: Peekable<vec::IntoIter<(Rank, Part, Arrival)>>,
    posted: VecDeque<(Rank, usize, Step<'a>, Arrival)>,
    links: FxHashMap<Rank, Load>,
    effort: Effort,
}

impl<'a> Inflow<'a> {
    /// Each part comes as one message.
    pub fn new(team: Team<'a>, sources: impl IntoIterator<Item = Source>) -> Self {
        let whole = |(from, parts): Source| {
            Vec::from_iter(parts.into_iter().map(|(number, part)| (from, part, Arrival::Part(number))))
        };
        Self::post_first(team, in_stripes(sources.into_iter().map(whole)))
    }

    /// Each part comes as [`Outflow::send_parts`] cuts it.
    pub fn of_parts(team: Team<'a>, sources: impl IntoIterator<Item = Source>, peers: usize) -> Result<Self> {
        let mut lists = Vec::new();
        for (from, parts) in sources {
            let list = lists.push_mut(Vec::new());
            for (number, part) in parts {
                let piece = team.piece_of_part(from, part.len(), peers);
                let place = match part {
                    Part::Announced(len) if len > piece => team.call.allocate(len, 1)?,
                    Part::Into(place) if place.len() > piece => place,
                    part => {
                        list.push((from, part, Arrival::Part(number)));
                        continue;
                    }
                };
                let (whole, mut rest) = place.divide(false);
                while rest.len() > piece {
                    list.push((from, Part::Into(rest.split_to(piece)), Arrival::Piece));
                }
                list.push((from, Part::Into(rest), Arrival::Last(number, whole)));
            }
        }
        Ok(Self::post_first(team, in_stripes(lists)))
    }

    fn post_first(team: Team<'a>, pieces: Vec<(Rank, Part, Arrival)>) -> Self {
        let mut this = Self {
            team,
            unposted: pieces.into_iter().peekable(),
            posted: VecDeque::new(),
            links: <_>::default(),
            effort: Effort(0),
        };
        this.post();
        this
    }

    fn post(&mut self) {
        let Self { team, unposted, posted, links, .. } = self;
        while let Some((from, mut piece, arrival)) =
            unposted.next_if(|(from, ..)| !links.get(from).is_some_and(|load| load.exceeds(team.receive_window(*from))))
        {
            let len = piece.len();
            links.entry(from).or_default().add(len);
            posted.push_back((from, len, piece.fetch(*team, from).expect("it is yet to come"), arrival));
        }
    }

    /// The next part that is whole, with its number.
    pub async fn next(&mut self) -> Result<Option<(usize, Span)>> {
        while let Some((from, len, step, arrival)) = self.posted.pop_front() {
            let piece = step.data().await?;
            self.effort.add(self.team, piece.len()).await;
            self.links.entry(from).or_default().remove(len);
            self.post();
            match arrival {
                Arrival::Piece => {}
                Arrival::Part(number) => return Ok(Some((number, piece))),
                Arrival::Last(number, whole) => {
                    drop(piece);
                    return Ok(Some((number, whole.reclaim().ok_or_else(|| self.team.call.still_lent())?.into())));
                }
            }
        }
        Ok(None)
    }

    /// For a caller that knows what is next.
    pub async fn expected(&mut self) -> Result<Span> {
        Ok(self.next().await?.expect("it was asked for").1)
    }
}
