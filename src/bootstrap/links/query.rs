//! Queries about a job that is stuck. They go over connections of their own and are answered by the connector's
//! thread, so they get through whatever the links hold and whatever the program does.
//!
//! After the handshake the caller sends one [`Query`], and gets one record back.

use std::{io, process, time::Duration};

use futures::{FutureExt, StreamExt, stream};
use rustc_hash::FxHashMap;
use tokio::time::{sleep, timeout};

use super::{
    Links, Peer,
    call::{DialError, by_any_backend},
};
use crate::{
    Rank,
    bootstrap::clock::{Backoff, before, sleep_awake},
    error::with_names,
    protocol::{Census, Unreachable},
    sys::host,
    transport::{
        Connection, InspectSocket,
        handshake::JobId,
        record::{receive, send},
    },
    wire::{
        Wire,
        report::{Answer, Pending, Report, Survey},
        wire_enum,
    },
};

/// The rank in the hello of a caller that wants no link.
pub const QUERY_RANK: Rank = Rank::MAX;
/// A report lists every link, and the members of each group that it mentions.
pub const LONGEST_REPORT: usize = 256 << 20;
const QUERIES_AT_ONCE: usize = 64;
/// Enough for a thread to get its turn on a host with hundreds of ranks.
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
/// An operation that does not move for this long, and the time of a round of queries, counts as stuck.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(100);
/// For a caller to ask, and to take its answer.
const CALLER_TIMEOUT: Duration = Duration::from_secs(30);

wire_enum! {
    pub enum Query {
        /// Answered by this rank's `Report`.
        0 => Report,
        /// Answered by a `Survey` of the job.
        1 => Survey,
        /// Any number of requests to a cluster's agent follow, each after the reply to the one before.
        2 => Agent,
    }
}

impl Query {
    pub async fn ask<T: Wire>(self, connection: &mut Box<dyn Connection>, longest_answer: usize) -> io::Result<T> {
        send(connection, &self).await?;
        receive(connection, longest_answer).await
    }
}

/// Where queries from this host come in. A job runs as well without.
pub fn open_inspect_socket(links: &Links, job: JobId, port: u16) -> Option<InspectSocket> {
    let socket = InspectSocket::open(job, port, links.agent.is_none().then(|| links.rank()));
    socket.inspect_err(|error| tracing::warn!(%error, "`allhands inspect` will not find this rank")).ok()
}

pub async fn answer(links: &Links<'_>, mut connection: Box<dyn Connection>) -> io::Result<()> {
    match timeout(CALLER_TIMEOUT, receive(&mut connection, 1)).await?? {
        Query::Report => timeout(CALLER_TIMEOUT, send(&mut connection, &own_report(links))).await?,
        Query::Survey => {
            let survey = survey(links).await;
            timeout(CALLER_TIMEOUT, send(&mut connection, &survey)).await?
        }
        Query::Agent => loop {
            let agent = links.agent.ok_or_else(|| io::Error::other("it takes this job for a cluster"))?;
            // Its caller hangs up when it has had no more to ask for a while.
            let Ok(request) = timeout(CALLER_TIMEOUT, receive(&mut connection, LONGEST_REPORT)).await? else {
                return Ok(());
            };
            timeout(CALLER_TIMEOUT, send(&mut connection, &agent.answer(request).await)).await??;
        },
    }
}

fn own_report(links: &Links<'_>) -> Report {
    Report { pid: process::id(), host: host::name(), ..links.events.report() }
}

pub async fn survey(links: &Links<'_>) -> Survey {
    let Some(census) = links.events.census() else {
        return Survey { answers: ask_twice(links, &links.events.members()).await, roll: None };
    };
    let (epoch, survey) = (census.roll.epoch, survey_cluster(links, census).await);
    // Reports from both sides of a change of epoch say little. Only once more, since epochs may change all the time.
    match links.events.census().filter(|now| now.roll.epoch != epoch) {
        Some(now) => survey_cluster(links, now).await,
        None => survey,
    }
}

/// Here the ranks that links know become places in the roll. One that it does not have gets the place after its end.
async fn survey_cluster(links: &Links<'_>, Census { roll, ranks, size }: Census) -> Survey {
    let mut answers = ask_twice(links, &ranks[..size]).await;
    let places = FxHashMap::from_iter(ranks.iter().copied().zip(0..));
    for answer in &mut answers {
        match answer {
            Answer::Reported { report, .. } => {
                report.renumber(|rank| places.get(&rank).copied().unwrap_or(ranks.len()))
            }
            Answer::Silent { why } => *why = with_names(why, |rank| Some(&*roll.names[*places.get(&rank)?])),
            Answer::Departed { .. } => {}
        }
    }
    Survey { answers, roll: Some(roll) }
}

/// Twice, to tell what is stuck from what was merely under way.
async fn ask_twice(links: &Links<'_>, members: &[Rank]) -> Vec<Answer> {
    let first = ask_all(members.iter().map(|&rank| ask(links, rank))).await;
    sleep(BETWEEN_ROUNDS).await;
    let ask_again = async |(rank, answer)| {
        let Answer::Reported { report: earlier, .. } = answer else { return answer };
        let mut answer = ask(links, rank).await;
        if let Answer::Reported { report, stuck } = &mut answer {
            let state = |pending: &Pending| (pending.serial, pending.done, pending.work);
            let unmoved =
                report.pending.iter().filter(|now| earlier.pending.iter().any(|then| state(then) == state(now)));
            stuck.extend(unmoved.map(|pending| pending.serial));
        }
        answer
    };
    ask_all(members.iter().copied().zip(first).map(ask_again)).await
}

/// Unordered, so that a rank which does not answer holds up no other.
async fn ask_all(queries: impl Iterator<Item = impl Future<Output = Answer>>) -> Vec<Answer> {
    let numbered = queries.enumerate().map(|(rank, query)| query.map(move |answer| (rank, answer)));
    let mut answers: Vec<_> = stream::iter(numbered).buffer_unordered(QUERIES_AT_ONCE).collect().await;
    answers.sort_unstable_by_key(|&(rank, _)| rank);
    answers.into_iter().map(|(_, answer)| answer).collect()
}

async fn ask(links: &Links<'_>, rank: Rank) -> Answer {
    let departed = || links.events.departure(rank).map(|how| Answer::Departed { how });
    if let Some(departed) = departed() {
        return departed;
    }
    let report = match rank == links.rank() {
        true => Some(Ok(own_report(links))),
        false => before(sleep_awake(QUERY_TIMEOUT), fetch_report(links, rank)).await,
    };
    match report.unwrap_or_else(|| Err(format!("nothing came in {QUERY_TIMEOUT:?}"))) {
        Ok(report) => Answer::Reported { report, stuck: Vec::new() },
        Err(why) => departed().unwrap_or(Answer::Silent { why }),
    }
}

async fn fetch_report(links: &Links<'_>, rank: Rank) -> Result<Report, String> {
    let peer = links.peers.get(rank).ok_or("it is no member any more")?;
    let mut connection = connect_for_query(links, &peer).await.map_err(|error| match error {
        DialError::NotThere(why) | DialError::NoAnswer(why) | DialError::Interrupted(why) => why,
        DialError::Final(Unreachable::Local(error)) => error.to_string(),
        DialError::Final(_) => unreachable!("only a link is given a verdict"),
    })?;
    Query::Report.ask(&mut connection, LONGEST_REPORT).await.map_err(|error| error.to_string())
}

async fn connect_for_query(links: &Links<'_>, peer: &Peer<'_>) -> Result<Box<dyn Connection>, DialError> {
    let mut identity = links.identity();
    identity.hello.rank = QUERY_RANK;
    let mut backoff = Backoff::default();
    loop {
        match by_any_backend(links, &identity, peer, async |contact| Ok(contact.connection)).await {
            Err(DialError::Interrupted(_)) => backoff.pause().await,
            outcome => return outcome,
        }
    }
}
