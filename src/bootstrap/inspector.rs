//! Looks into a running job from outside.

use std::{ffi::OsStr, io, iter, os::unix::ffi::OsStrExt, pin::pin, thread, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use rustix::process::geteuid;
use tokio::{net::TcpStream, runtime, time::timeout};

use super::{
    Builder,
    address::Address,
    environment::Variables,
    links::query::{QUERY_RANK, Query},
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
};

/// Any rank can be asked, and some may be stopped.
const DIALS_AT_ONCE: usize = 64;
const LONGEST_SURVEY: usize = 2 << 30;
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// The time allowed for a survey: this much, and as much again for each hundred ranks, which may all be silent.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(15);

/// Gets the [`Diagnosis`] of a job that runs in other processes, as `allhands inspect` does.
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

/// A connection to a rank that is ready for a query, and the size of its job.
type Session = (Box<dyn Connection>, usize);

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
    /// the address at which some rank listens for TCP links.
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
        let (mut connection, size) = self.find().await?;
        let exchange = Query::Survey.ask(&mut connection, LONGEST_SURVEY);
        match timeout(SURVEY_TIMEOUT.mul_f64(1.0 + size as f64 / 100.0), exchange).await {
            Ok(Ok(survey)) => Ok(Diagnosis::new(survey)),
            Ok(Err(error)) => Err(Error::io("hear from the job, which may have just ended", &error)),
            Err(_) => Err(Error::new(ErrorKind::Timeout, "the rank that was asked has stopped answering; try again")),
        }
    }

    async fn find(&self) -> Result<Session> {
        let address = self.address.as_ref().map(|text| Address::given_as("the address", text)).transpose()?;
        let mut ranks = LocalRank::all().map_err(|error| Error::io("list this host's sockets", &error))?;
        ranks.retain(|rank| address.as_ref().is_none_or(|address| address.port() == rank.port));
        if let Some(address) = address.filter(|_| ranks.is_empty()) {
            return self.dial_address(&address).await;
        }

        let jobs = join_all(ranks.chunk_by(|one, next| one.job == next.job).map(|ranks| self.dial_job(ranks))).await;
        let refused = |(_, outcome): &(_, Result<_>)| matches!(outcome, Err(why) if why.kind() == ErrorKind::Refused);
        let (refusals, mut jobs): (Vec<_>, Vec<_>) = jobs.into_iter().flatten().partition(refused);
        if jobs.len() > 1 {
            let pids = Vec::from_iter(jobs.iter().map(|(pid, _)| pid.to_string())).join(", ");
            let count = jobs.len();
            return Err(Error::config(format!("{count} jobs run on this host; choose one with `--pid`: {pids}")));
        }
        let none = || {
            let whose = self.pid.map_or("of this user's".into(), |pid| format!("with process {pid}"));
            Err(Error::config(format!(
                "no job {whose} has a rank on this host; one is found only once all its ranks have joined"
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
            Some((pid, authenticate(is_meant.then_some(Box::new(stream))?, secret).await))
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
        authenticate(tcp_connection(stream, &self.encryption), secret).await
    }
}

async fn authenticate(mut connection: Box<dyn Connection>, secret: Secret) -> Result<Session> {
    let identity = Identity::new(secret, Hello { rank: QUERY_RANK, ..Hello::default() });
    let (kind, message) = match timeout(DIAL_TIMEOUT, identity.dial(&mut *connection)).await {
        Ok(Ok(Hello { job: NO_JOB, size: 2.., .. })) => {
            (ErrorKind::Config, "the job still waits for ranks to join".into())
        }
        Ok(Ok(hello)) => return Ok((connection, hello.size)),
        Ok(Err(HandshakeError::Io(error))) => return Err(Error::io("reach the job", &error)),
        Ok(Err(HandshakeError::WrongSecret)) => (
            ErrorKind::Refused,
            "the job has another secret; set ALLHANDS_SECRET to the one that its ranks have".into(),
        ),
        Ok(Err(mismatch)) => (ErrorKind::Refused, mismatch.to_string()),
        Err(_) => (ErrorKind::Timeout, "no rank of the job answers on this host; they may all be stopped".into()),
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
