//! Questions about a job that is stuck. They go over connections of their own and are answered by the connector's
//! thread, so they get through whatever the links hold and whatever the program does.
//!
//! After the handshake a visitor sends one [`Question`], and gets one record back.

use std::{io, process, time::Duration};

use futures::{FutureExt, StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::{Links, dial::Miss};
use crate::{
    Rank,
    bootstrap::{
        address::host_name,
        clock::{before, sleep_awake},
        door::Arrivals,
    },
    protocol::Unreachable,
    transport::{
        Connection, InspectSocket,
        handshake::{Hello, Identity},
        record::{receive, send},
    },
    wire::{
        report::{Answer, Report, Survey},
        wire_enum,
    },
};

/// The rank in the hello of a caller that wants no link.
pub const VISITOR: Rank = Rank::MAX;
/// A report lists every link, and the members of each group that it mentions.
const LONGEST_REPORT: usize = 256 << 20;
const VISITS_AT_ONCE: usize = 64;
/// Enough for a thread to get its turn on a host with hundreds of ranks.
const PATIENCE: Duration = Duration::from_secs(3);
/// An operation that does not move for this long, and the time of a round of visits, counts as stuck.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(100);
/// For a visitor to ask, and to take its answer.
const VISITOR_PATIENCE: Duration = Duration::from_secs(30);

wire_enum! {
    pub enum Question {
        /// Answered by this rank's `Report`.
        0 => Report,
        /// Answered by a `Survey` of the job.
        1 => Survey,
    }
}

impl Links<'_> {
    /// Where visitors from this host come in. A job runs as well without.
    pub(super) fn open_inspect_socket(&self) -> Option<Arrivals> {
        let inspect_socket = InspectSocket::open(self.job.id, self.inspected_as?, self.identity.hello.rank);
        let inspect_socket =
            inspect_socket.inspect_err(|error| tracing::warn!(%error, "`allhands inspect` will not find this rank"));
        Some(
            inspect_socket
                .ok()?
                .arrivals()
                .map(|arrival| arrival.map(|connection| ("inspect socket", connection)))
                .boxed(),
        )
    }

    pub(super) async fn receive_visitor(&self, mut visitor: Box<dyn Connection>) -> io::Result<()> {
        match timeout(VISITOR_PATIENCE, receive(&mut visitor, 1)).await?? {
            Question::Report => timeout(VISITOR_PATIENCE, send(&mut visitor, &self.own_report())).await?,
            Question::Survey => {
                let survey = self.survey().await;
                timeout(VISITOR_PATIENCE, send(&mut visitor, &survey)).await?
            }
        }
    }

    fn own_report(&self) -> Report {
        Report { pid: process::id(), host: host_name(), ..self.board.report() }
    }

    /// Asks every rank twice, to tell what is stuck from what was merely under way.
    pub(super) async fn survey(&self) -> Survey {
        let first = self.in_turn((0..self.peers.len()).map(|rank| self.ask(rank))).await;
        sleep(BETWEEN_ROUNDS).await;
        let ask_again = async |(rank, answer)| {
            let Answer::Reported { report: earlier, .. } = answer else { return answer };
            let mut answer = self.ask(rank).await;
            if let Answer::Reported { report, stuck } = &mut answer {
                let unmoved = report.pending.iter().filter(|now| {
                    earlier
                        .pending
                        .iter()
                        .any(|then| (then.serial, then.done, then.work) == (now.serial, now.done, now.work))
                });
                stuck.extend(unmoved.map(|pending| pending.serial));
            }
            answer
        };
        self.in_turn(first.into_iter().enumerate().map(ask_again)).await
    }

    /// Unordered, so that a rank which does not answer holds up no other.
    async fn in_turn(&self, visits: impl Iterator<Item = impl Future<Output = Answer>>) -> Survey {
        let numbered = visits.enumerate().map(|(rank, visit)| visit.map(move |answer| (rank, answer)));
        let mut answers: Vec<_> = stream::iter(numbered).buffer_unordered(VISITS_AT_ONCE).collect().await;
        answers.sort_unstable_by_key(|&(rank, _)| rank);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    async fn ask(&self, rank: Rank) -> Answer {
        let departed = || self.board.departure(rank).map(|how| Answer::Departed { how });
        if let Some(departed) = departed() {
            return departed;
        }
        let report = match rank == self.identity.hello.rank {
            true => Some(Ok(self.own_report())),
            false => before(sleep_awake(PATIENCE), self.visit(rank)).await,
        };
        match report.unwrap_or_else(|| Err(format!("nothing came in {PATIENCE:?}"))) {
            Ok(report) => Answer::Reported { report, stuck: Vec::new() },
            Err(why) => departed().unwrap_or(Answer::Silent { why }),
        }
    }

    pub(super) async fn probe(&self, rank: Rank) {
        if let Some(Err(Miss::NotThere(_))) = before(sleep_awake(PATIENCE), self.call_at(rank)).await {
            self.board.exited(rank);
        }
    }

    async fn visit(&self, rank: Rank) -> Result<Report, String> {
        let mut connection = self.call_at(rank).await.map_err(|miss| match miss {
            Miss::NotThere(why) | Miss::NoAnswer(why) => why,
            Miss::Final(Unreachable::Local(error)) => error.to_string(),
            Miss::Final(_) => unreachable!("only a link is given a verdict"),
        })?;
        let exchange = async {
            send(&mut connection, &Question::Report).await?;
            receive(&mut connection, LONGEST_REPORT).await
        };
        exchange.await.map_err(|error| error.to_string())
    }

    async fn call_at(&self, rank: Rank) -> Result<Box<dyn Connection>, Miss> {
        let visitor = Identity { hello: Hello { rank: VISITOR, ..self.identity.hello }, ..self.identity.clone() };
        self.by_any_backend(rank, async |backend, address| {
            Ok(self.shake_hands(&visitor, backend, address, rank).await?.1)
        })
        .await
    }
}
