//! Queries about a job that is stuck. They go over connections of their own and are answered by the connector's
//! thread, so they get through whatever the links hold and whatever the program does.
//!
//! After the handshake the caller sends one [`Query`], and gets one record back.

use std::{io, process, time::Duration};

use futures::{FutureExt, StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::{Links, dial::DialError};
use crate::{
    Rank,
    bootstrap::clock::{Backoff, before, sleep_awake},
    protocol::Unreachable,
    sys::host,
    transport::{
        Connection, InspectSocket,
        handshake::{Hello, Identity},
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
const LONGEST_REPORT: usize = 256 << 20;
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
    }
}

impl Query {
    pub async fn ask<T: Wire>(self, connection: &mut Box<dyn Connection>, longest_answer: usize) -> io::Result<T> {
        send(connection, &self).await?;
        receive(connection, longest_answer).await
    }
}

impl Links<'_> {
    /// Where queries from this host come in. A job runs as well without.
    pub(super) fn open_inspect_socket(&self) -> Option<InspectSocket> {
        let socket = InspectSocket::open(self.job.id, self.settings.inspected_as?, self.settings.rank);
        socket.inspect_err(|error| tracing::warn!(%error, "`allhands inspect` will not find this rank")).ok()
    }

    pub(super) async fn answer_query(&self, mut connection: Box<dyn Connection>) -> io::Result<()> {
        match timeout(CALLER_TIMEOUT, receive(&mut connection, 1)).await?? {
            Query::Report => timeout(CALLER_TIMEOUT, send(&mut connection, &self.own_report())).await?,
            Query::Survey => {
                let survey = self.survey().await;
                timeout(CALLER_TIMEOUT, send(&mut connection, &survey)).await?
            }
        }
    }

    fn own_report(&self) -> Report {
        Report { pid: process::id(), host: host::name(), ..self.events.report() }
    }

    /// Asks every rank twice, to tell what is stuck from what was merely under way.
    pub(super) async fn survey(&self) -> Survey {
        let first = self.ask_all((0..self.peers.len()).map(|rank| self.ask(rank))).await;
        sleep(BETWEEN_ROUNDS).await;
        let ask_again = async |(rank, answer)| {
            let Answer::Reported { report: earlier, .. } = answer else { return answer };
            let mut answer = self.ask(rank).await;
            if let Answer::Reported { report, stuck } = &mut answer {
                let state = |pending: &Pending| (pending.serial, pending.done, pending.work);
                let unmoved =
                    report.pending.iter().filter(|now| earlier.pending.iter().any(|then| state(then) == state(now)));
                stuck.extend(unmoved.map(|pending| pending.serial));
            }
            answer
        };
        self.ask_all(first.into_iter().enumerate().map(ask_again)).await
    }

    /// Unordered, so that a rank which does not answer holds up no other.
    async fn ask_all(&self, queries: impl Iterator<Item = impl Future<Output = Answer>>) -> Survey {
        let numbered = queries.enumerate().map(|(rank, query)| query.map(move |answer| (rank, answer)));
        let mut answers: Vec<_> = stream::iter(numbered).buffer_unordered(QUERIES_AT_ONCE).collect().await;
        answers.sort_unstable_by_key(|&(rank, _)| rank);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    async fn ask(&self, rank: Rank) -> Answer {
        let departed = || self.events.departure(rank).map(|how| Answer::Departed { how });
        if let Some(departed) = departed() {
            return departed;
        }
        let report = match rank == self.settings.rank {
            true => Some(Ok(self.own_report())),
            false => before(sleep_awake(QUERY_TIMEOUT), self.fetch_report(rank)).await,
        };
        match report.unwrap_or_else(|| Err(format!("nothing came in {QUERY_TIMEOUT:?}"))) {
            Ok(report) => Answer::Reported { report, stuck: Vec::new() },
            Err(why) => departed().unwrap_or(Answer::Silent { why }),
        }
    }

    async fn fetch_report(&self, rank: Rank) -> Result<Report, String> {
        let mut connection = self.connect_for_query(rank).await.map_err(|error| match error {
            DialError::NotThere(why) | DialError::NoAnswer(why) | DialError::Interrupted(why) => why,
            DialError::Final(Unreachable::Local(error)) => error.to_string(),
            DialError::Final(_) => unreachable!("only a link is given a verdict"),
        })?;
        Query::Report.ask(&mut connection, LONGEST_REPORT).await.map_err(|error| error.to_string())
    }

    async fn connect_for_query(&self, rank: Rank) -> Result<Box<dyn Connection>, DialError> {
        let identity = Identity { hello: Hello { rank: QUERY_RANK, ..self.identity.hello }, ..self.identity.clone() };
        let mut backoff = Backoff::default();
        loop {
            match self.by_any_backend(&identity, rank, async |contact| Ok(contact.connection)).await {
                Err(DialError::Interrupted(_)) => backoff.pause().await,
                outcome => return outcome,
            }
        }
    }
}
