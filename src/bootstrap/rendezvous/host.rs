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

use super::{Claim, Equip, Job, LAST_WORD, MAX_CLAIM, NO_JOB, Reply, Route};
use crate::{
    Error, ErrorKind, Rank, Result,
    bootstrap::{
        card::Card,
        clock::deadline_after,
        door::{Caller, Door, Knock},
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

/// A guest that waits for the table.
struct Claimant {
    card: Card,
    deadline: Instant,
    decompresses: bool,
    connection: Box<dyn Connection>,
}

impl Claimant {
    /// A guest sends nothing after its claim, so anything to read means the end.
    fn has_hung_up(&mut self) -> bool {
        unconstrained(self.connection.read_u8()).now_or_never().is_some()
    }
}

struct Lobby {
    size: usize,
    compresses: bool,
    opened: Instant,
    own_deadline: Instant,
    claimants: BTreeMap<Rank, Claimant>,
    /// The likely reason for a missing rank. It does not end the wait, or any stranger could end a job.
    last_refusal: Option<String>,
}

/// Waits for every other rank, and tells all that came how it ended.
pub async fn convene(settings: &Settings, listener: TcpListener, deadline: Instant, equip: Equip<'_>) -> Result<Job> {
    let address = listener.local_addr().map_err(|error| Error::io("host the rendezvous", &error))?;
    let (backends, card) = equip(Route::of_host(address.ip()))?;
    let id = random().map_err(|error| Error::io("name the job", &error))?;
    let tls = settings.tls.clone();
    let arrivals = stream::poll_fn(move |cx| {
        listener.poll_accept(cx).map_ok(|(stream, _)| ("tcp", tcp_connection(stream, tls.as_ref()))).map(Some)
    });
    let mut lobby = Lobby {
        size: settings.size,
        compresses: settings.compression.policy() != CompressionPolicy::Never,
        opened: Instant::now(),
        own_deadline: deadline,
        claimants: BTreeMap::new(),
        last_refusal: None,
    };

    if let Err(error) = lobby.fill(Door::new(arrivals.boxed(), settings.identity(NO_JOB))).await {
        let reply = match error.kind() {
            ErrorKind::Timeout => Reply::TimedOut { missing: error.ranks().into(), message: error.to_string() },
            _ => Reply::Failed { reason: error.to_string() },
        };
        lobby.tell_all(&reply, deadline_after(LAST_WORD)).await;
        return Err(error);
    }
    let guests = lobby.claimants.values().map(|claimant| claimant.card.clone());
    let table: Vec<_> = [card].into_iter().chain(guests).collect();
    lobby.tell_all(&Reply::Formed { id, table: table.clone() }, deadline + LAST_WORD).await;
    Ok(Job { id, table, backends })
}

impl Lobby {
    async fn fill(&mut self, mut door: Door) -> Result<()> {
        let mut claims = FuturesUnordered::new();
        let mut refusals = FuturesUnordered::new();
        loop {
            select! {
                knock = door.next() => match knock {
                    Knock::Proved(caller) => claims.push(read_claim(caller)),
                    Knock::Mismatched(mismatch) => self.note_refusal(mismatch.to_string()),
                    Knock::Exhausted(error) => {
                        return Err(Error::io(format_args!("gather {} ranks at the rendezvous", self.size), &error));
                    }
                },
                Some(claim) = claims.next() => {
                    let Some((hello, claimant)) = claim else { continue };
                    match self.objection_to(&hello) {
                        Some(reason) => {
                            self.note_refusal(reason.clone());
                            refusals.push(refuse(claimant.connection, reason));
                        }
                        None => drop(self.claimants.insert(hello.rank, claimant)),
                    }
                }
                Some(()) = refusals.next() => {}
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
                let _ = timeout_at(deadline_after(LAST_WORD), refusals.count()).await;
                return Ok(());
            }
        }
    }

    fn is_full(&self) -> bool {
        self.claimants.len() + 1 == self.size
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
        let ours = self.size;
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
        let missing: Vec<_> = (1..self.size).filter(|rank| !self.claimants.contains_key(rank)).collect();
        let advice = match &self.last_refusal {
            Some(reason) => format!("a caller was refused because {reason}"),
            None => "check that every rank starts and can reach rank 0, or raise ALLHANDS_JOIN_TIMEOUT".into(),
        };
        let waited = self.opened.elapsed();
        let message = format!("{} did not join in the {waited:.1?} that rank 0 waited; {advice}", Ranks(&missing));
        Error::blaming(ErrorKind::Timeout, missing, message)
    }

    /// A guest that cannot be told is missed when links are set up.
    async fn tell_all(self, reply: &Reply, deadline: Instant) {
        let plain = framed(reply);
        let packed = self.compresses.then(|| reply.packed()).flatten().map(|packed| framed(&packed));
        let tell = async |mut claimant: Claimant| {
            let bytes = packed.as_ref().filter(|_| claimant.decompresses).unwrap_or(&plain);
            drop(send_bytes(&mut claimant.connection, bytes).await);
        };
        let telling: FuturesUnordered<_> = self.claimants.into_values().map(tell).collect();
        let _ = timeout_at(deadline, telling.count()).await;
    }
}

/// Done for those to be refused too: closing with unread input would reset the connection and lose the reason.
async fn read_claim(Caller { hello, mut connection, .. }: Caller) -> Option<(Hello, Claimant)> {
    let Claim { card, patience_ms } = receive(&mut connection, MAX_CLAIM).await.ok()?;
    let deadline = deadline_after(Duration::from_millis(patience_ms));
    Some((hello, Claimant { card, deadline, decompresses: hello.compression != CompressionPolicy::Never, connection }))
}

async fn refuse(mut connection: Box<dyn Connection>, reason: String) {
    let _ = send(&mut connection, &Reply::Refused { reason }).await;
}
