//! What this rank knows of each other one, and what that proves.

use std::time::Duration;

use crate::{Error, Rank, protocol::per_rank::PerRank, wire::Departure};

/// The kernel's word that comes later than this after a crash was noticed is about a rank that had not crashed.
const PROMPT_PROOF: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Absent,
    Dialling,
    Open,
    /// Its frames are ignored until the executor has closed it.
    Closing,
    Closed,
}

#[derive(Default)]
pub struct Member {
    pub link: Stage,
    /// How many connections from it are being turned into a link.
    pub admitted: usize,
    /// It has announced that it starts nothing more.
    pub is_leaving: bool,
    pub said_goodbye: bool,
    pub heard_goodbye: bool,
    pub departure: Option<(Departure, Error)>,
    /// What is said to have become of it. Until it has departed, a link of this rank's may hold its last messages.
    pub notice: Option<Departure>,
    /// Since when there is a notice.
    pub missed_since: Duration,
    /// It has probably put this rank out. So its exit proves nothing: the job may have gone on, and ended.
    pub may_have_gone_on: bool,
    /// In a cluster, it may have a link: it is a member, is about to be one, or has just left.
    pub is_invited: bool,
}

/// How much a departure says. One that says more replaces one that says less.
fn certainty(how: Departure) -> u8 {
    match how {
        Departure::CutOff | Departure::Lost => 0,
        Departure::ExitedLater => 1,
        Departure::Failed => 2,
        Departure::Left => 3,
    }
}

/// What `news` makes of a rank that has failed as `known`, if it adds anything. A goodbye does not undo the failure.
pub fn proven(known: Departure, news: Departure) -> Option<Departure> {
    let news = if news == Departure::Left { Departure::Failed } else { news };
    (certainty(news) > certainty(known)).then_some(news)
}

impl Member {
    pub fn how_departed(&self) -> Option<Departure> {
        self.departure.as_ref().map(|&(how, _)| how)
    }

    pub fn has_failed(&self) -> bool {
        self.how_departed().is_some_and(|how| how != Departure::Left)
    }

    /// Whether it can send no more messages.
    pub fn is_gone(&self) -> bool {
        self.is_leaving || self.departure.is_some()
    }

    /// Says whether the notice adds anything.
    pub fn take_notice(&mut self, how: Departure, now: Duration) -> bool {
        if self.notice.is_none() {
            self.missed_since = now;
        }
        let is_news = self.notice.is_none_or(|known| certainty(how) > certainty(known));
        if is_news {
            self.notice = Some(how);
        }
        is_news
    }

    /// Whether it was running until it was missed, and no longer, given that it has exited by `now`.
    pub fn has_crashed(&self, now: Duration) -> bool {
        self.how_departed().is_none_or(|how| how == Departure::Lost && now - self.missed_since <= PROMPT_PROOF)
    }
}

pub struct Members {
    table: PerRank<Member>,
    /// How many of them can send no more messages.
    gone: usize,
}

impl Members {
    pub(super) fn new(size: usize) -> Self {
        Self { table: PerRank::new(size), gone: 0 }
    }

    pub(super) fn get(&self, rank: Rank) -> Option<&Member> {
        self.table.get(rank)
    }

    #[inline]
    pub(super) fn at(&mut self, rank: Rank) -> &mut Member {
        self.table.at(rank)
    }

    /// For a member that is about to be marked as leaving, or as departed.
    pub(super) fn going(&mut self, rank: Rank) -> &mut Member {
        let member = self.table.at(rank);
        self.gone += usize::from(!member.is_gone());
        member
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Rank, &Member)> {
        self.table.iter()
    }

    pub(super) fn ranks_where(&self, chosen: impl Fn(&Member) -> bool) -> Vec<Rank> {
        self.table.ranks_where(chosen)
    }

    pub(super) fn any(&self, test: impl Fn(&Member) -> bool) -> bool {
        self.iter().any(|(_, member)| test(member))
    }

    pub(super) fn link(&self, rank: Rank) -> Stage {
        self.get(rank).map_or(Stage::Absent, |member| member.link)
    }

    pub(super) fn remove(&mut self, rank: Rank) {
        self.gone -= usize::from(self.table.remove(rank).is_some_and(|member| member.is_gone()));
    }

    pub fn ranks(&self) -> Vec<Rank> {
        self.ranks_where(|_| true)
    }

    pub fn gone(&self) -> usize {
        self.gone
    }

    pub fn is_gone(&self, rank: Rank) -> bool {
        self.get(rank).is_some_and(Member::is_gone)
    }

    pub fn has_failed(&self, rank: Rank) -> bool {
        self.get(rank).is_some_and(Member::has_failed)
    }

    pub fn how_departed(&self, rank: Rank) -> Option<Departure> {
        self.get(rank)?.how_departed()
    }

    /// Whether it has departed, or is said to have.
    pub fn is_departing(&self, rank: Rank) -> bool {
        self.get(rank).is_some_and(|member| member.notice.is_some())
    }

    pub fn is_linked(&self, rank: Rank) -> bool {
        self.link(rank) == Stage::Open
    }

    pub fn is_dialled(&self, rank: Rank) -> bool {
        self.link(rank) == Stage::Dialling
    }

    pub fn is_closed(&self, rank: Rank) -> bool {
        self.link(rank) == Stage::Closed
    }
}
