//! Looks into a running job from outside.

use std::{ffi::OsStr, io, iter, net::UdpSocket, os::unix::ffi::OsStrExt, pin::pin, thread, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use rustix::process::geteuid;
use tokio::{net::TcpStream, runtime, time::timeout};

use super::{
    Builder,
    address::Address,
    environment::Variables,
    links::query::{QUERY_RANK, Query},
    member::ANY_CLUSTER,
    private_file::PrivateFile,
    rendezvous::NO_JOB,
};
use crate::{
    Diagnosis, Error, ErrorKind, Result,
    sys::host,
    transport::{
        Connection, Encryption, LocalRank,
        handshake::{HandshakeError, Hello, Identity, Secret},
        tcp_connection,
    },
    wire::report::Survey,
};

/// Any rank can be asked, and some may be stopped.
const DIALS_AT_ONCE: usize = 64;
const LONGEST_SURVEY: usize = 2 << 30;
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// The time allowed for a survey: this much, and as much again for each hundred ranks, which may all be silent.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(15);
/// A member does not say how many others there are, so it is given the time for a job of this size.
const SIZE_OF_A_CLUSTER: usize = 400;
/// How many processes that are not in the latest epoch are passed over. Each takes over 100 ms to ask.
const MOST_OUTSIDERS: usize = 8;

/// Gets the [`Diagnosis`] of a job or a cluster that runs in other processes, as `allhands inspect` does.
///
/// By default it takes the one job of this user's that has a rank on this host, and reads the secret from that rank's
/// environment. Ranks on other hosts are asked through that one. A job from [`local`](crate::local) is not found.
///
/// ```no_run
/// println!("{}", allhands::Inspector::new().diagnose()?);
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "nothing is asked until `diagnose` is called"]
pub struct Inspector {
    secret: Option<Secret>,
    encryption: Encryption,
    address: Option<String>,
    pid: Option<u32>,
}

/// A connection to a rank that is ready for a query.
struct Session {
    connection: Box<dyn Connection>,
    /// Of its job.
    size: usize,
    /// Unless it was reached over TCP.
    socket: Option<LocalRank>,
}

impl Session {
    async fn survey(&mut self) -> Result<Survey> {
        let exchange = Query::Survey.ask(&mut self.connection, LONGEST_SURVEY);
        match timeout(SURVEY_TIMEOUT.mul_f64(1.0 + self.size as f64 / 100.0), exchange).await {
            Ok(outcome) => outcome.map_err(|error| Error::io("hear from the job, which may have just ended", &error)),
            Err(_) => Err(Error::new(ErrorKind::Timeout, "the rank that was asked has stopped answering; try again")),
        }
    }
}

impl Inspector {
    /// Reads nothing from this process's environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// The job's secret. With it, other users' jobs are tried too. An empty one counts as missing.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        let secret = secret.as_ref();
        Self { secret: (!secret.is_empty()).then(|| Secret::new(secret)), ..self }
    }

    /// Takes the secret, if there is one, and the encryption and certificates of a rank's builder. Those matter only
    /// for reaching a rank at its TCP address.
    ///
    /// # Errors
    /// [`Config`](ErrorKind::Config) if a file that it names is unfit.
    pub fn credentials(self, builder: &Builder) -> Result<Self> {
        Ok(Self { secret: builder.given_secret()?.or(self.secret), encryption: builder.encryption.load()?, ..self })
    }

    /// `host:port`. It chooses the job on this host whose rendezvous had that port. If there is none, it is taken for
    /// the address at which some rank listens for TCP links. For a cluster, it is the address of any member.
    pub fn address(self, address: impl Into<String>) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// Chooses the job that has this process as a rank, or as the launcher of one. Only so is another user's job found.
    pub fn pid(self, pid: u32) -> Self {
        Self { pid: Some(pid), ..self }
    }

    /// Blocks until the ranks have answered, or have been given a few seconds to.
    ///
    /// # Errors
    /// - [`Config`](ErrorKind::Config) if no job is found, or several are.
    /// - [`Refused`](ErrorKind::Refused) if the job has another secret, version or encryption.
    /// - [`Timeout`](ErrorKind::Timeout) if no rank answers.
    pub fn diagnose(&self) -> Result<Diagnosis> {
        let body = || {
            let runtime = runtime::Builder::new_current_thread().enable_all().build();
            runtime.map_err(|error| Error::io("start the inspector", &error))?.block_on(self.ask())
        };
        // On a thread of its own, since the caller's may belong to a runtime.
        thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, body);
            let outcome = thread.map_err(|error| Error::io("start the inspector", &error))?.join();
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    async fn ask(&self) -> Result<Diagnosis> {
        let mut session = self.find(&[]).await?;
        let mut outsiders = Vec::new();
        loop {
            let survey = session.survey().await?;
            // Another process of its cluster on this host may know more.
            let is_outside = survey.is_out_of_date();
            let Some(outsider) = session.socket.filter(|_| is_outside && outsiders.len() < MOST_OUTSIDERS) else {
                return Ok(Diagnosis::new(survey));
            };
            outsiders.push(outsider);
            match self.find(&outsiders).await {
                Ok(next) => session = next,
                Err(_) => return Ok(Diagnosis::new(survey)),
            }
        }
    }

    /// After some `outsiders` have been asked, it takes only another process of their cluster.
    async fn find(&self, outsiders: &[LocalRank]) -> Result<Session> {
        let address = self.address.as_ref().map(|text| Address::given_as("the address", text)).transpose()?;
        let mut ranks = LocalRank::all().map_err(|error| Error::io("list this host's sockets", &error))?;
        ranks.retain(|rank| outsiders.iter().all(|outsider| outsider.job == rank.job && outsider != rank));
        if let Some(address) = address {
            ranks.retain(|rank| address.port() == rank.port);
            // The members of a cluster often all have one port, each on its own host.
            if ranks.iter().any(LocalRank::is_member) && !is_on_this_host(&address).await {
                ranks.retain(|rank| !rank.is_member());
            }
            if ranks.is_empty() && outsiders.is_empty() {
                return self.dial_address(&address).await;
            }
        }

        let dial = async |ranks: &[LocalRank]| {
            self.dial_job(ranks).await.map(|(pid, outcome)| ((pid, ranks[0].is_member()), outcome))
        };
        let jobs = join_all(ranks.chunk_by(|one, next| one.job == next.job).map(dial)).await;
        let refused = |(_, outcome): &(_, Result<_>)| matches!(outcome, Err(why) if why.kind() == ErrorKind::Refused);
        let (refusals, mut jobs): (Vec<_>, Vec<_>) = jobs.into_iter().flatten().partition(refused);
        if jobs.len() > 1 {
            return Err(several(&Vec::from_iter(jobs.iter().map(|&(found, _)| found))));
        }
        let none = || {
            let whose = self.pid.map_or("of this user's".into(), |pid| format!("with process {pid}"));
            Err(Error::config(format!(
                "no job {whose} has a rank on this host; one is found only once all its ranks have joined. Nor has a \
                 cluster a member here; a process that is still joining one answers only at its `host:port`"
            )))
        };
        jobs.pop().or(refusals.into_iter().next()).map_or_else(none, |(_, outcome)| outcome)
    }

    /// The PID of a rank, and how connecting went. `None` if the job is not among those meant.
    async fn dial_job(&self, ranks: &[LocalRank]) -> Option<(u32, Result<Session>)> {
        let dial = async |rank: &LocalRank| {
            let stream = rank.connect().await.ok()?;
            let owner = stream.peer_cred().ok()?;
            let pid = owner.pid()? as u32;
            // Anyone can listen under such a name, so the caller's secret is proved to another user only on request.
            let is_ours = owner.uid() == geteuid().as_raw() || geteuid().is_root() && self.secret.is_none();
            let mut ancestors = iter::successors(Some(pid), |&pid| host::parent_of(pid));
            let is_meant = self.pid.map_or(is_ours, |chosen| ancestors.any(|pid| pid == chosen));
            let secret = self.secret.clone().unwrap_or_else(|| secret_of(pid, owner.uid()));
            Some((pid, authenticate(is_meant.then_some(Box::new(stream))?, secret, Some(rank)).await))
        };
        let mut dials =
            pin!(stream::iter(ranks).map(dial).buffer_unordered(DIALS_AT_ONCE).filter_map(async |found| found));
        let mut first_fault = None;
        while let Some((pid, outcome)) = dials.next().await {
            match outcome {
                Err(ref error) if error.kind() != ErrorKind::Refused => _ = first_fault.get_or_insert((pid, outcome)),
                _ => return Some((pid, outcome)),
            }
        }
        first_fault
    }

    async fn dial_address(&self, address: &Address) -> Result<Session> {
        let connect = async { TcpStream::connect(&*address.resolve().await?).await };
        let stream = timeout(DIAL_TIMEOUT, connect).await.map_err(io::Error::from).flatten().map_err(|error| {
            Error::config(format!(
                "no job on this host had its rendezvous at {address}, and no rank answers there ({error}); \
                 inspect a job on one of its hosts"
            ))
        })?;
        let secret = self.secret.clone().unwrap_or_else(|| Secret::new(&[]));
        authenticate(tcp_connection(stream, &self.encryption), secret, None).await
    }
}

/// Only an address of this host can be bound. That sends nothing.
async fn is_on_this_host(address: &Address) -> bool {
    let resolved = timeout(DIAL_TIMEOUT, address.resolve()).await;
    resolved.into_iter().flatten().flatten().any(|address| UdpSocket::bind((address.ip(), 0)).is_ok())
}

/// `found` has a process of each, with whether it is a cluster.
fn several(found: &[(u32, bool)]) -> Error {
    let clusters = found.iter().filter(|&&(_, is_cluster)| is_cluster).count();
    let counts = [(found.len() - clusters, "job"), (clusters, "cluster")].into_iter().filter(|&(count, _)| count > 0);
    let counts =
        Vec::from_iter(counts.map(|(count, what)| format!("{count} {what}{}", if count > 1 { "s" } else { "" })));
    let mark = |is_cluster| if is_cluster && counts.len() > 1 { " (cluster)" } else { "" };
    let pids = Vec::from_iter(found.iter().map(|&(pid, is_cluster)| format!("{pid}{}", mark(is_cluster))));
    Error::config(format!("{} run on this host; choose one with `--pid`: {}", counts.join(" and "), pids.join(", ")))
}

async fn authenticate(
    mut connection: Box<dyn Connection>,
    secret: Secret,
    socket: Option<&LocalRank>,
) -> Result<Session> {
    let (job, rank) = if socket.is_some_and(LocalRank::is_member) { ("cluster", "member") } else { ("job", "rank") };
    let identity = Identity::new(secret, Hello { rank: QUERY_RANK, ..Hello::default() });
    let (kind, message) = match timeout(DIAL_TIMEOUT, identity.dial(&mut *connection)).await {
        Ok(Ok(Hello { job: NO_JOB, size: 2.., .. })) => {
            (ErrorKind::Config, "the job still waits for ranks to join".into())
        }
        Ok(Ok(hello)) => {
            let size = if hello.job == ANY_CLUSTER { SIZE_OF_A_CLUSTER } else { hello.size };
            return Ok(Session { connection, size, socket: socket.cloned() });
        }
        Ok(Err(HandshakeError::Io(error))) => return Err(Error::io(format!("reach the {job}"), &error)),
        Ok(Err(HandshakeError::WrongSecret)) => (
            ErrorKind::Refused,
            format!("the {job} has another secret; set ALLHANDS_SECRET to the one that its {rank}s have"),
        ),
        Ok(Err(mismatch)) => (ErrorKind::Refused, mismatch.to_string()),
        Err(_) => (ErrorKind::Timeout, format!("no {rank} of the {job} answers on this host; they may all be stopped")),
    };
    Err(Error::new(kind, message))
}

/// What the process was started with. Only its own user can read that, and a job may have no secret.
fn secret_of(pid: u32, owner: u32) -> Secret {
    let environment = host::environment_of(pid);
    let lookup = |name: &str| {
        let mut entries = environment.split(|&byte| byte == 0);
        let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(OsStr::from_bytes(value).to_owned())
    };
    let variables = Variables(&lookup);
    let in_file = || {
        // Another user could name any file, and have root prove its contents to them.
        let path = variables.path("ALLHANDS_SECRET_FILE").filter(|_| owner == geteuid().as_raw())?;
        PrivateFile(host::path_seen_by(pid, &path)).read_secret().ok()
    };
    let given = variables.bytes("ALLHANDS_SECRET").map(|secret| Secret::new(&secret));
    given.or_else(in_file).unwrap_or_else(|| Secret::new(&[]))
}
