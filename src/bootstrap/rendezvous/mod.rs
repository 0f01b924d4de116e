//! Where ranks first meet: each client sends its address record to the server, rank 0, and all get the same table.

mod candidates;
mod client;
pub mod exchange;
mod pmi;
pub mod published;
mod server;

use std::{fmt, io, net::Ipv4Addr, os::fd::RawFd, path::PathBuf, sync::Arc};

pub use self::{
    candidates::Candidates,
    exchange::{Job, Joiner, NO_JOB, Route},
};
use self::{client::ServerAddress, published::PublishedAddress};
use super::{
    address::{Address, wildcard},
    address_record::{check_common_backends, check_common_timeout},
    ports,
};
use crate::{Error, Result, transport::tcp_listen, wire::AddressRecord};

/// Where the other ranks look for rank 0.
#[derive(Clone, Debug)]
pub enum Location {
    Address(Address),
    /// Rank 0 listens on every interface of its host, which is one of these.
    AnyOf(Candidates),
    /// Rank 0 takes any port, and publishes its address in this file.
    File(PathBuf),
    /// Likewise in the launcher's key-value service, on an inherited descriptor.
    Pmi(RawFd),
}

impl Location {
    pub fn in_directory(directory: PathBuf) -> Self {
        Self::File(directory.join("allhands-rendezvous"))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::AnyOf(candidates) => candidates.fmt(f),
            Self::File(path) => path.display().fmt(f),
            Self::Pmi(_) => f.write_str("PMI_FD"),
        }
    }
}

/// How one rank meets the others. In a job of one it is empty.
#[derive(Debug, Default)]
pub struct Rendezvous {
    pub location: Option<Location>,
    /// Only for rank 0, which then opens none.
    pub listener: Option<std::net::TcpListener>,
    pub is_on_one_host: bool,
}

impl Rendezvous {
    /// Zero unless it is known beforehand.
    pub fn port(&self) -> u16 {
        match (&self.location, &self.listener) {
            (Some(Location::File(_) | Location::Pmi(_)), _) | (None, None) => 0,
            (_, Some(listener)) => listener.local_addr().map_or(0, |address| address.port()),
            (Some(Location::Address(address)), None) => address.port(),
            (Some(Location::AnyOf(candidates)), None) => candidates.first.port(),
        }
    }

    pub async fn meet(self, joiner: &Joiner<'_>) -> Result<Job> {
        let job = match self.location {
            None if self.listener.is_none() => {
                Job { id: NO_JOB, table: vec![AddressRecord::default()], backends: Vec::new() }
            }
            Some(location) if joiner.settings.rank != 0 => {
                let (server, candidates) = match location {
                    Location::Address(address) => (ServerAddress::Given(address), None),
                    Location::AnyOf(candidates) => (ServerAddress::Given(candidates.first.clone()), Some(candidates)),
                    Location::File(path) => (ServerAddress::File(path), None),
                    Location::Pmi(fd) => (ServerAddress::Published(pmi::share(joiner, fd, None).await?), None),
                };
                client::join(joiner, server, candidates).await?
            }
            _ => self.serve(joiner).await?,
        };
        check_common_backends(&job.table)?;
        check_common_timeout(&job.table)?;
        Ok(job)
    }

    async fn serve(self, joiner: &Joiner<'_>) -> Result<Job> {
        let settings = joiner.settings;
        let listen = |at: &Address| at.listen(settings.socket_buffer).map_err(|error| cannot_listen(at, &error));
        let cannot_host = |error| Error::io("host the rendezvous", &error);
        let listener = match (self.listener, &self.location) {
            (Some(listener), _) => ports::adopt(listener, settings.socket_buffer).map_err(cannot_host)?,
            (None, Some(Location::Address(address))) => listen(address)?,
            (None, Some(Location::AnyOf(hosts))) => listen(&Address::Literal((wildcard(), hosts.first.port()).into()))?,
            (None, _) => {
                let by_default = if self.is_on_one_host { Ipv4Addr::LOCALHOST.into() } else { wildcard() };
                let interface = settings.interface_or(by_default);
                match &settings.ports {
                    Some(ports) => ports::listen(0, interface, ports, settings.socket_buffer)?,
                    None => tcp_listen((interface, 0).into(), settings.socket_buffer).map_err(cannot_host)?,
                }
            }
        };
        let local = listener.local_addr().map_err(cannot_host)?;
        let ours = || PublishedAddress::of_listener((settings.advertise.unwrap_or(local.ip()), local.port()).into());
        // Kept until the job has formed, since dropping it removes the file.
        let _file = match self.location {
            Some(Location::File(path)) => Some(published::write_file(path, ours()?, joiner.deadline()).await?),
            Some(Location::Pmi(descriptor)) => pmi::share(joiner, descriptor, Some(&ours()?)).await.map(|_| None)?,
            Some(Location::Address(_) | Location::AnyOf(_)) | None => None,
        };
        let rendezvous = if local.ip().is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { local.ip() };
        let listener = Arc::new(listener);
        let route = Route { interface: local.ip(), rendezvous, hosted: Some(listener.clone()) };
        server::gather(joiner, listener, route).await
    }
}

impl fmt::Display for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.location, &self.listener) {
            (Some(Location::Address(_) | Location::AnyOf(_)) | None, Some(_)) => {
                write!(f, "the listener on port {}", self.port())
            }
            (Some(location), _) => location.fmt(f),
            (None, None) => f.write_str("none"),
        }
    }
}

fn cannot_listen(address: &Address, error: &io::Error) -> Error {
    let advice = match error.kind() {
        io::ErrorKind::AddrInUse => "stop the other program or rank 0 that has the port, or choose another",
        io::ErrorKind::AddrNotAvailable => "name an address of rank 0's host",
        io::ErrorKind::PermissionDenied => "choose a port above 1023",
        _ => return Error::io(format_args!("listen at the rendezvous {address}"), error),
    };
    let message = format!("rank 0 cannot listen at {address}: {error}; {advice} in ALLHANDS_RENDEZVOUS");
    Error::config(message)
}
