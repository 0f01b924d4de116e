//! A rendezvous whose address nobody knows beforehand: rank 0 takes any port, and posts it for the others.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    os::fd::RawFd,
    path::{Path, PathBuf},
};

use humantime::format_duration;
use tokio::{
    net::TcpListener,
    time::{Instant, timeout_at},
};

use super::{guest::Lead, notice::Notice, pmi, whereabouts::Whereabouts};
use crate::{
    Error, ErrorKind, Result,
    bootstrap::{
        address::wildcard,
        settings::{Settings, config},
    },
    transport::tcp_listen,
};

#[derive(Clone, Debug)]
pub enum Board {
    File(PathBuf),
    /// The launcher's key-value service, on an inherited descriptor.
    Pmi(RawFd),
}

impl Board {
    pub fn in_directory(directory: &Path) -> Self {
        Self::File(directory.join("allhands-rendezvous"))
    }

    /// For rank 0. The address stays posted for as long as what is returned lives.
    pub(super) async fn post(
        self,
        settings: &Settings,
        listening: SocketAddr,
        deadline: Instant,
    ) -> Result<Option<Notice>> {
        let address =
            Whereabouts::of_listener((settings.advertise.unwrap_or(listening.ip()), listening.port()).into())?;
        match self {
            Self::Pmi(descriptor) => share(settings, descriptor, Some(&address), deadline).await.map(|_| None),
            Self::File(path) => {
                let posted = timeout_at(deadline, Notice::post(path.clone(), address)).await;
                posted.map_err(io::Error::from).flatten().map(Some).map_err(|error| {
                    config(format!(
                        "rank 0 cannot write {}: {error}; name a directory that all ranks share in \
                         ALLHANDS_RENDEZVOUS_DIR",
                        path.display()
                    ))
                })
            }
        }
    }

    /// For every other rank.
    pub(super) async fn consult(self, settings: &Settings, deadline: Instant) -> Result<Lead> {
        match self {
            Self::Pmi(descriptor) => share(settings, descriptor, None, deadline).await.map(Lead::Posted),
            Self::File(path) => Ok(Lead::File(path)),
        }
    }
}

pub fn listen_on_any_port(settings: &Settings, is_on_one_host: bool) -> io::Result<TcpListener> {
    let by_default = if is_on_one_host { Ipv4Addr::LOCALHOST.into() } else { wildcard() };
    tcp_listen((settings.interface_or(by_default), 0).into(), settings.socket_buffer)
}

async fn share(
    settings: &Settings,
    descriptor: RawFd,
    ours: Option<&Whereabouts>,
    deadline: Instant,
) -> Result<Whereabouts> {
    let (rank, waited) = (settings.rank, format_duration(settings.join_timeout));
    let late = |_| {
        let message = format!(
            "rank {rank} waited {waited} for the others at the launcher's key-value service; \
             check that every rank joins, or raise ALLHANDS_JOIN_TIMEOUT"
        );
        Error::new(ErrorKind::Timeout, message)
    };
    timeout_at(deadline, pmi::share(descriptor, ours)).await.map_err(late)?.map_err(|error| {
        config(format!(
            "rank {rank} cannot use the key-value service on PMI_FD={descriptor}: {error}; it serves one join of the \
             process that the launcher started, so for any other set ALLHANDS_RENDEZVOUS or ALLHANDS_RENDEZVOUS_DIR"
        ))
    })
}
