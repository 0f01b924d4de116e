//! The rendezvous as rank 0 sees it.
//!
//! An open connection does not show that its client lives, since a host that vanishes closes none. So the server calls
//! the roll before it acts on a claim: before it refuses another for that rank, forms the job, or keeps a deadline.

use std::{collections::BTreeMap, ops::RangeBounds, sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{self, FuturesUnordered},
};
use tokio::{net::TcpListener, select};

use super::exchange::{Claim, Job, Joiner, MAX_CLAIM, NO_JOB, REPLY_GRACE, Reply, Route};
use crate::{
    Error, ErrorKind, Rank, Result,
    bootstrap::{
        clock::{Deadline, NEVER, Stopwatch, before},
        listener::{Arrivals, Contact, Incoming, Listener},
    },
    error::Ranks,
    transport::{
        Connection,
        handshake::Hello,
        random,
        record::{framed, receive, send, send_bytes},
        tcp_connection,
    },
    wire::AddressRecord,
    wire::CompressionPolicy,
};

/// A client that waits for the table.
struct Claimant {
    hello: Hello,
    record: AddressRecord,
    launch_id: String,
    /// On rank 0's stopwatch. It moves if the client has been suspended.
    deadline: Duration,
    connection: Box<dyn Connection>,
}

impl Claimant {
    /// Done for those to be refused too: closing with unread input would reset the connection and lose the reason.
    async fn read(Contact { hello, mut connection, .. }: Contact, stopwatch: &Stopwatch) -> Option<Self> {
        let Claim { record, time_left_ms, launch_id } = receive(&mut connection, MAX_CLAIM).await.ok()?;
        Some(Self { hello, record, launch_id, deadline: deadline_in(time_left_ms, stopwatch), connection })
    }

    /// `None` if it has hung up.
    async fn answer_roll_call(mut self, stopwatch: &Stopwatch) -> Option<Self> {
        send(&mut self.connection, &Reply::RollCall).await.ok()?;
        let time_left_ms = receive(&mut self.connection, size_of::<u64>()).await.ok()?;
        Some(Self { deadline: deadline_in(time_left_ms, stopwatch), ..self })
    }
}

fn deadline_in(millis: u64, stopwatch: &Stopwatch) -> Duration {
    stopwatch.elapsed() + Duration::from_millis(millis).min(NEVER)
}

struct Server<'a> {
    joiner: &'a Joiner<'a>,
    claimants: BTreeMap<Rank, Claimant>,
    /// The likely reason for a missing rank. It does not end the wait, or any stranger could end a job.
    last_refusal: Option<String>,
}

/// Waits for every other rank, and tells all that came how it ended.
pub async fn gather(joiner: &Joiner<'_>, listener: Arc<TcpListener>, route: Route) -> Result<Job> {
    let Joiner { settings, stopwatch, open } = *joiner;
    let (ours, backends) = open(route)?;
    let id = random().map_err(|error| Error::io("name the job", &error))?;
    let arrivals = stream::poll_fn(move |cx| {
        listener.poll_accept(cx).map_ok(|(stream, _)| ("tcp", tcp_connection(stream, &settings.encryption))).map(Some)
    });
    let mut server = Server { joiner, claimants: BTreeMap::new(), last_refusal: None };

    if let Err(error) = server.collect_claims(Listener::new(arrivals, &|| settings.identity(NO_JOB))).await {
        let reply = match error.kind() {
            ErrorKind::Timeout => Reply::TimedOut { missing: error.ranks().into(), message: error.to_string() },
            _ => Reply::Failed { reason: error.to_string() },
        };
        server.reply_to_all(&reply, stopwatch.after(REPLY_GRACE)).await;
        return Err(error);
    }
    let clients = server.claimants.values().map(|claimant| claimant.record.clone());
    let table: Vec<_> = [ours].into_iter().chain(clients).collect();
    server.reply_to_all(&Reply::Formed { id, table: table.clone() }, joiner.deadline_for_reply()).await;
    Ok(Job { id, table, backends })
}

impl<'a> Server<'a> {
    async fn collect_claims(&mut self, mut listener: Listener<'_, impl Arrivals>) -> Result<()> {
        let (size, stopwatch) = (self.joiner.settings.size, self.joiner.stopwatch);
        let (mut claims, mut refusals) = (FuturesUnordered::new(), FuturesUnordered::new());
        loop {
            select! {
                incoming = listener.next() => match incoming {
                    Incoming::Authenticated(caller) => claims.push(Claimant::read(caller, stopwatch)),
                    Incoming::Mismatched(mismatch) => self.note_refusal(mismatch.to_string()),
                    Incoming::Exhausted(error) => {
                        return Err(Error::io(format_args!("gather {size} ranks at the rendezvous"), &error));
                    }
                },
                Some(claim) = claims.next() => {
                    let Some(mut claimant) = claim else { continue };
                    if let Some(reason) = self.objection_to(&claimant).await {
                        self.note_refusal(reason.clone());
                        refusals.push(async move { send(&mut claimant.connection, &Reply::Refused { reason }).await });
                    } else {
                        self.claimants.insert(claimant.hello.rank, claimant);
                    }
                }
                Some(_) = refusals.next() => {}
                () = self.deadline().passed() => {
                    self.call_roll(..).await;
                    if self.deadline().has_passed() {
                        return Err(self.timed_out());
                    }
                }
            }
            if self.is_full() {
                self.call_roll(..).await;
            }
            if self.is_full() {
                before(stopwatch.after(REPLY_GRACE).passed(), refusals.count()).await;
                return Ok(());
            }
        }
    }

    fn is_full(&self) -> bool {
        self.claimants.len() + 1 == self.joiner.settings.size
    }

    /// The earliest of those that came, so that each of them is still there to hear who is missing.
    fn deadline(&self) -> Deadline<'a> {
        let theirs = self.claimants.values().map(|claimant| claimant.deadline);
        self.joiner.stopwatch.at(theirs.fold(self.joiner.settings.join_timeout, Duration::min))
    }

    /// Forgets those of these ranks that do not answer. They may be started again, and one that lives calls again.
    async fn call_roll(&mut self, ranks: impl RangeBounds<Rank>) {
        let (stopwatch, deadline) = (self.joiner.stopwatch, self.deadline());
        let asked = self.claimants.extract_if(ranks, |_, _| true);
        let mut answers: FuturesUnordered<_> = asked.map(|(_, it)| it.answer_roll_call(stopwatch)).collect();
        // Counted from the last answer, since a large job's take a while. Clients wait little past their deadline.
        let silence = || self.joiner.longest_silence().min(deadline.time_left().max(REPLY_GRACE / 2));
        while let Some(Some(answer)) = before(stopwatch.after(silence()).passed(), answers.next()).await {
            self.claimants.extend(answer.map(|claimant| (claimant.hello.rank, claimant)));
        }
    }

    async fn is_taken(&mut self, rank: Rank) -> bool {
        if !self.claimants.contains_key(&rank) {
            return rank == 0;
        }
        self.call_roll(rank..=rank).await;
        if !self.claimants.contains_key(&rank) {
            // Its host may have had other ranks, and one wait does for them all.
            self.call_roll(..).await;
        }
        self.claimants.contains_key(&rank)
    }

    async fn objection_to(&mut self, Claimant { hello, launch_id, .. }: &Claimant) -> Option<String> {
        let (Hello { job, rank, size, .. }, settings) = (*hello, self.joiner.settings);
        let ours = settings.size;
        if job != NO_JOB {
            Some(format!("rank {rank} belongs to an earlier job; stop what is left of that"))
        } else if *launch_id != settings.launch_id {
            let [theirs, ours] = [launch_id, &settings.launch_id].map(|id| if id.is_empty() { "no id" } else { id });
            Some(format!(
                "rank {rank} belongs to another job, since its launcher gave it {theirs} and rank 0's gave it {ours}; \
                 give each job a rendezvous of its own"
            ))
        } else if size != ours {
            Some(format!("rank {rank} has size {size} and rank 0 has size {ours}; give all the same ALLHANDS_SIZE"))
        } else if rank >= ours {
            Some(format!("a job of size {ours} has no rank {rank}"))
        } else if self.is_taken(rank).await {
            Some(format!(
                "two processes claim rank {rank}; give each its own ALLHANDS_RANK, or stop what an earlier run left"
            ))
        } else {
            None
        }
    }

    fn note_refusal(&mut self, reason: String) {
        // A caller that keeps trying fills no log.
        if self.last_refusal.as_ref() != Some(&reason) {
            tracing::warn!(reason, "refused a caller at the rendezvous");
        }
        self.last_refusal = Some(reason);
    }

    fn timed_out(&self) -> Error {
        let missing: Vec<_> =
            (1..self.joiner.settings.size).filter(|rank| !self.claimants.contains_key(rank)).collect();
        let advice = match &self.last_refusal {
            Some(reason) => format!("a caller was refused because {reason}"),
            None => "check that every rank starts and can reach rank 0, or raise ALLHANDS_JOIN_TIMEOUT".into(),
        };
        let waited = self.joiner.stopwatch.elapsed();
        let message = format!("{} did not join in the {waited:.1?} that rank 0 waited; {advice}", Ranks(&missing));
        Error::blaming(ErrorKind::Timeout, missing, message)
    }

    /// A client that cannot be told is missed when links are set up.
    async fn reply_to_all(self, reply: &Reply, deadline: Deadline<'_>) {
        let plain = framed(reply);
        let compresses = self.joiner.settings.compression.policy() != CompressionPolicy::Never;
        let compressed = compresses.then(|| reply.compressed()).flatten().map(|compressed| framed(&compressed));
        let tell = async |mut claimant: Claimant| {
            let decompresses = claimant.hello.compression != CompressionPolicy::Never;
            let bytes = compressed.as_ref().filter(|_| decompresses).unwrap_or(&plain);
            drop(send_bytes(&mut claimant.connection, bytes).await);
        };
        let telling: FuturesUnordered<_> = self.claimants.into_values().map(tell).collect();
        before(deadline.passed(), telling.count()).await;
    }
}
