//! The rendezvous as rank 0 sees it.

use std::{collections::BTreeMap, time::Duration};

use futures::{
    FutureExt, StreamExt,
    stream::{self, FuturesUnordered},
};
use tokio::{
    io::AsyncReadExt,
    net::TcpListener,
    select,
    task::coop::unconstrained,
    time::{Instant, sleep_until, timeout_at},
};

use super::exchange::{Claim, Job, Joiner, MAX_CLAIM, NO_JOB, REPLY_GRACE, Reply, Route};
use crate::{
    Error, ErrorKind, Rank, Result,
    bootstrap::{
        address_record::AddressRecord,
        clock::deadline_after,
        listener::{Arrivals, Contact, Incoming, Listener},
        settings::Settings,
    },
    error::Ranks,
    transport::{
        Connection,
        handshake::Hello,
        random,
        record::{framed, receive, send, send_bytes},
        tcp_connection,
    },
    wire::CompressionPolicy,
};

/// A client that waits for the table.
struct Claimant {
    hello: Hello,
    record: AddressRecord,
    deadline: Instant,
    connection: Box<dyn Connection>,
}

impl Claimant {
    /// A client sends nothing after its claim, so anything to read means the end.
    fn has_hung_up(&mut self) -> bool {
        unconstrained(self.connection.read_u8()).now_or_never().is_some()
    }
}

struct Server<'a> {
    settings: &'a Settings,
    opened: Instant,
    own_deadline: Instant,
    claimants: BTreeMap<Rank, Claimant>,
    /// The likely reason for a missing rank. It does not end the wait, or any stranger could end a job.
    last_refusal: Option<String>,
}

/// Waits for every other rank, and tells all that came how it ended.
pub async fn gather(joiner: &Joiner<'_>, listener: TcpListener, route: Route) -> Result<Job> {
    let Joiner { settings, deadline, open } = *joiner;
    let (ours, backends) = open(route)?;
    let id = random().map_err(|error| Error::io("name the job", &error))?;
    let tls = settings.tls.as_ref();
    let arrivals = stream::poll_fn(move |cx| {
        listener.poll_accept(cx).map_ok(|(stream, _)| ("tcp", tcp_connection(stream, tls))).map(Some)
    });
    let (opened, claimants) = (Instant::now(), BTreeMap::new());
    let mut server = Server { settings, opened, own_deadline: deadline, claimants, last_refusal: None };

    if let Err(error) = server.collect_claims(Listener::new(arrivals, settings.identity(NO_JOB))).await {
        let reply = match error.kind() {
            ErrorKind::Timeout => Reply::TimedOut { missing: error.ranks().into(), message: error.to_string() },
            _ => Reply::Failed { reason: error.to_string() },
        };
        server.reply_to_all(&reply, deadline_after(REPLY_GRACE)).await;
        return Err(error);
    }
    let clients = server.claimants.values().map(|claimant| claimant.record.clone());
    let table: Vec<_> = [ours].into_iter().chain(clients).collect();
    server.reply_to_all(&Reply::Formed { id, table: table.clone() }, deadline + REPLY_GRACE).await;
    Ok(Job { id, table, backends })
}

impl Server<'_> {
    async fn collect_claims(&mut self, mut listener: Listener<impl Arrivals>) -> Result<()> {
        let (size, mut claims, mut refusals) = (self.settings.size, FuturesUnordered::new(), FuturesUnordered::new());
        loop {
            select! {
                incoming = listener.next() => match incoming {
                    Incoming::Authenticated(caller) => claims.push(read_claim(caller)),
                    Incoming::Mismatched(mismatch) => self.note_refusal(mismatch.to_string()),
                    Incoming::Exhausted(error) => {
                        return Err(Error::io(format_args!("gather {size} ranks at the rendezvous"), &error));
                    }
                },
                Some(claim) = claims.next() => {
                    let Some(mut claimant) = claim else { continue };
                    if let Some(reason) = self.objection_to(&claimant.hello) {
                        self.note_refusal(reason.clone());
                        refusals.push(async move { send(&mut claimant.connection, &Reply::Refused { reason }).await });
                    } else {
                        self.claimants.insert(claimant.hello.rank, claimant);
                    }
                }
                Some(_) = refusals.next() => {}
                () = sleep_until(self.deadline()) => {
                    self.forget_those_gone();
                    if self.deadline() <= Instant::now() {
                        return Err(self.timed_out());
                    }
                }
            }
            if self.is_full() {
                self.forget_those_gone();
            }
            if self.is_full() {
                let _ = timeout_at(deadline_after(REPLY_GRACE), refusals.count()).await;
                return Ok(());
            }
        }
    }

    fn is_full(&self) -> bool {
        self.claimants.len() + 1 == self.settings.size
    }

    /// The earliest of those that came, so that each of them is still there to hear who is missing.
    fn deadline(&self) -> Instant {
        self.claimants.values().map(|claimant| claimant.deadline).fold(self.own_deadline, Instant::min)
    }

    /// A rank that crashed while it waited may be started again.
    fn forget_those_gone(&mut self) {
        self.claimants.retain(|_, claimant| !claimant.has_hung_up());
    }

    fn objection_to(&mut self, &Hello { job, rank, size, .. }: &Hello) -> Option<String> {
        let ours = self.settings.size;
        if job != NO_JOB {
            Some(format!("rank {rank} belongs to an earlier job; stop what is left of that"))
        } else if size != ours {
            Some(format!("rank {rank} has size {size} and rank 0 has size {ours}; give all the same ALLHANDS_SIZE"))
        } else if rank >= ours {
            Some(format!("a job of size {ours} has no rank {rank}"))
        } else if rank == 0 || self.claimants.get_mut(&rank).is_some_and(|claimant| !claimant.has_hung_up()) {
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
        let missing: Vec<_> = (1..self.settings.size).filter(|rank| !self.claimants.contains_key(rank)).collect();
        let advice = match &self.last_refusal {
            Some(reason) => format!("a caller was refused because {reason}"),
            None => "check that every rank starts and can reach rank 0, or raise ALLHANDS_JOIN_TIMEOUT".into(),
        };
        let waited = self.opened.elapsed();
        let message = format!("{} did not join in the {waited:.1?} that rank 0 waited; {advice}", Ranks(&missing));
        Error::blaming(ErrorKind::Timeout, missing, message)
    }

    /// A client that cannot be told is missed when links are set up.
    async fn reply_to_all(self, reply: &Reply, deadline: Instant) {
        let plain = framed(reply);
        let compresses = self.settings.compression.policy() != CompressionPolicy::Never;
        let compressed = compresses.then(|| reply.compressed()).flatten().map(|compressed| framed(&compressed));
        let tell = async |mut claimant: Claimant| {
            let decompresses = claimant.hello.compression != CompressionPolicy::Never;
            let bytes = compressed.as_ref().filter(|_| decompresses).unwrap_or(&plain);
            drop(send_bytes(&mut claimant.connection, bytes).await);
        };
        let telling: FuturesUnordered<_> = self.claimants.into_values().map(tell).collect();
        let _ = timeout_at(deadline, telling.count()).await;
    }
}

/// Done for those to be refused too: closing with unread input would reset the connection and lose the reason.
async fn read_claim(Contact { hello, mut connection, .. }: Contact) -> Option<Claimant> {
    let Claim { record, time_left_ms } = receive(&mut connection, MAX_CLAIM).await.ok()?;
    let deadline = deadline_after(Duration::from_millis(time_left_ms));
    Some(Claimant { hello, record, deadline, connection })
}
