//! Passes rank 0's address through the key-value service of MPICH's hydra, or of `srun --mpi=pmi2`.
//!
//! In version 1 of that protocol, a request and its reply are each one line of `key=value` words.

use std::{io, os::fd::RawFd};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::{exchange::Joiner, published::PublishedAddress};
use crate::{Error, ErrorKind, Result, bootstrap::clock::before, transport::inherited_socket};

const KEY: &str = "allhands-rendezvous";
/// A value has at most 1,024 bytes, and a name 256.
const LONGEST_LINE: u64 = 4096;

/// Every rank calls this, and rank 0 with its address. It ends the session, or the launcher would take the exit of
/// this process for a crash.
pub async fn share(joiner: &Joiner<'_>, fd: RawFd, ours: Option<&PublishedAddress>) -> Result<PublishedAddress> {
    let (rank, waited) = (joiner.settings.rank, humantime::format_duration(joiner.settings.join_timeout));
    let late = || {
        let message = format!(
            "rank {rank} waited {waited} for the others at the launcher's key-value service; \
             check that every rank joins, or raise ALLHANDS_JOIN_TIMEOUT"
        );
        Error::new(ErrorKind::Timeout, message)
    };
    before(joiner.deadline().passed(), run_session(fd, ours)).await.ok_or_else(late)?.map_err(|error| {
        Error::config(format!(
            "rank {rank} cannot use the key-value service on PMI_FD={fd}: {error}; it serves one join of the \
             process that the launcher started, so for any other set ALLHANDS_RENDEZVOUS or ALLHANDS_RENDEZVOUS_DIR"
        ))
    })
}

async fn run_session(fd: RawFd, ours: Option<&PublishedAddress>) -> io::Result<PublishedAddress> {
    let mut stream = BufReader::new(inherited_socket(fd)?);
    let mut ask = async |request: &str, due: &str| {
        stream.write_all(format!("cmd={request}\n").as_bytes()).await?;
        let mut reply = Reply(String::new());
        if (&mut stream).take(LONGEST_LINE).read_line(&mut reply.0).await? == 0 {
            return Err(io::Error::other("the launcher has hung up"));
        }
        let is_good =
            reply.0.ends_with('\n') && reply.get("cmd") == Some(due) && matches!(reply.get("rc"), None | Some("0"));
        if is_good { Ok(reply) } else { Err(reply.unexpected()) }
    };
    ask("init pmi_version=1 pmi_subversion=1", "response_to_init").await?;
    let space = ask("get_my_kvsname", "my_kvsname").await?.need("kvsname")?.to_owned();
    if let Some(address) = ours {
        ask(&format!("put kvsname={space} key={KEY} value={address}"), "put_result").await?;
    }
    ask("barrier_in", "barrier_out").await?;
    let found = ask(&format!("get kvsname={space} key={KEY}"), "get_result").await?;
    ask("finalize", "finalize_ack").await?;
    PublishedAddress::parse(found.need("value")?).ok_or_else(|| found.unexpected())
}

struct Reply(String);

impl Reply {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    fn need(&self, key: &str) -> io::Result<&str> {
        self.get(key).ok_or_else(|| self.unexpected())
    }

    fn unexpected(&self) -> io::Error {
        io::Error::other(format!("the launcher answered {:?}", self.0.trim()))
    }
}
