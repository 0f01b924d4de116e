//! From the user's settings to a running executor with links.
//!
//! Each rank has one connector thread. It meets the others at the [`rendezvous`], starts the executor, and from then on
//! sets up the [`links`] that the executor asks for.

mod address;
mod address_record;
mod ancestry;
mod builder;
#[cfg(feature = "tls")]
mod certificate_files;
mod clock;
mod connector;
mod encryption;
mod environment;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod inspector;
mod interface;
mod launch;
mod links;
mod listener;
mod log;
mod member;
mod on_drop;
mod ports;
mod private_file;
mod rendezvous;
mod settings;
#[cfg(test)]
mod tests;
mod text;
mod validation;
mod variables;

use std::{
    env, io,
    net::{IpAddr, Ipv4Addr},
    ops::RangeInclusive,
    sync::Arc,
    time::Instant,
};

use futures::{TryFutureExt, TryStreamExt, stream::FuturesUnordered};

use self::{
    address::Address,
    connector::Start,
    rendezvous::{Location, Rendezvous},
};
pub use self::{builder::Builder, inspector::Inspector};
use crate::{
    Error, Result,
    progress::{Engine, LinkEvents},
    sys::host,
    transport::{self, Encryption, handshake::Secret},
};

/// What a connector's runtime and one listener take, before any link.
const LEAST_DESCRIPTORS_PER_RANK: usize = 4;

impl Builder {
    /// Joins the job, and returns the executor that `start` made once its overlay links are open.
    ///
    /// Works on any executor. Dropping the future stops the connector and closes what `start` made.
    pub(crate) async fn form<S: LinkEvents>(self, start: Start<S>) -> Result<Arc<S>> {
        let (settings, rendezvous) = self.for_launched_rank()?;
        let (source, rank, size, began) = (self.source(), settings.rank, settings.size, Instant::now());
        if size > 1 && self.is_place_taken_by_an_ancestor() {
            return Err(Error::config(format!(
                "this process was started by rank {rank} of a job, and has only inherited that rank's variables; \
                 call `join_or_spawn` for a job of its own, or give it another ALLHANDS_RENDEZVOUS"
            )));
        }
        self.take_place();
        // It may hold a listener, which is to close with the rendezvous.
        drop(self);
        let (encryption, tls) =
            (!matches!(settings.encryption, Encryption::Off), settings.encryption.has_certificates());
        tracing::info!(source, rank, size, rendezvous = %rendezvous, encryption, tls, "joining");
        let executor =
            connector::spawn(settings, async move |it, report| it.run(rendezvous, start, report).await)?.await?.claim();
        tracing::info!(rank, size, took = ?began.elapsed(), "joined");
        Ok(executor)
    }

    /// Likewise for a member of a cluster. The builder is left without its listener.
    pub(crate) async fn form_member(&mut self, start: Start<Engine>) -> Result<Arc<Engine>> {
        let (settings, member) = self.for_member()?;
        self.listener = None;
        let (name, began) = (member.name.clone(), Instant::now());
        tracing::info!(name, min_size = member.min_size, "joining a cluster");
        let engine =
            connector::spawn(settings, async move |it, report| member::run(it, member, start, report).await)?.await?;
        tracing::info!(name, took = ?began.elapsed(), "joined");
        Ok(engine.claim())
    }

    /// The interface and the ports that this process's variables give a member. That reports what is malformed.
    pub(crate) fn where_members_listen() -> (Option<IpAddr>, Option<RangeInclusive<u16>>) {
        let Self { interface, ports, .. } = Self::from_variables(|name| env::var_os(name)).unwrap_or_default();
        let interface = interface.and_then(|list| interface::first_that_fits(&list).ok());
        (interface.filter(|address| !address.is_unspecified()), ports.and_then(|ports| ports::checked(ports).ok()?))
    }

    /// The settings of each member of a new cluster inside this process.
    pub(crate) fn for_local_cluster(self, members: usize) -> Result<Vec<Self>> {
        let secret: [u8; 32] = transport::random().map_err(|error| Error::io("make a secret", &error))?;
        let cannot = |error| Error::io(format_args!("run {members} members in this process"), &error);
        let listener = local_listener(members).map_err(cannot)?;
        let seed = listener.local_addr().map_err(cannot)?.to_string();
        let common = Self { listener: None, interface: None, advertise: None, is_local: true, ..self }.port(0);
        let common = common.secret(secret).seeds([seed]).min_size(members);
        common.cluster.checked(true, None)?;
        let mut all = Vec::from_iter((0..members).map(|index| common.clone().name(format!("member-{index}"))));
        all[0].listener = Some(Arc::new(listener));
        Ok(all)
    }

    /// As `form`, for every rank of a new job inside this process.
    pub(crate) async fn form_local<S: LinkEvents>(self, ranks: usize, start: Start<S>) -> Result<Vec<Arc<S>>> {
        let secret: [u8; 32] = transport::random().map_err(|error| Error::io("make a secret", &error))?;
        let settings = self.for_rank(0, ranks, Secret::new(&secret))?;
        let per_rank = local_rendezvous(ranks)
            .map_err(|error| Error::io(format_args!("run {ranks} ranks in this process"), &error))?;

        let joining = FuturesUnordered::new();
        for (rank, rendezvous) in per_rank.into_iter().enumerate() {
            let settings = settings::Settings { rank, ..settings.clone() };
            let executor = connector::spawn(settings, async move |it, report| it.run(rendezvous, start, report).await)?;
            joining.push(executor.map_ok(move |executor| (rank, executor)));
        }
        // Unordered, so that the first rank to fail is heard before those that fail because of it.
        let mut joined: Vec<_> = joining.try_collect().await?;
        joined.sort_by_key(|&(rank, _)| rank);
        Ok(joined.into_iter().map(|(_, executor)| executor.claim()).collect())
    }
}

/// Where so many ranks or members inside this process meet.
fn local_listener(ranks: usize) -> io::Result<std::net::TcpListener> {
    // Better to say so now than after starting thousands of threads.
    if host::descriptor_limit().is_some_and(|limit| ranks.saturating_mul(LEAST_DESCRIPTORS_PER_RANK) as u64 > limit) {
        return Err(io::Error::from_raw_os_error(libc::EMFILE));
    }
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    // The other ranks may call before rank 0 has taken it over.
    socket2::SockRef::from(&listener).listen(i32::MAX)?;
    Ok(listener)
}

/// Where each rank of a job inside this process meets the others.
fn local_rendezvous(ranks: usize) -> io::Result<Vec<Rendezvous>> {
    if ranks == 1 {
        return Ok(vec![Rendezvous::default()]);
    }
    let listener = local_listener(ranks)?;
    let location = Some(Location::Address(Address::Literal(listener.local_addr()?)));
    let mut listener = Some(listener);
    Ok((0..ranks)
        .map(|_| Rendezvous { location: location.clone(), listener: listener.take(), is_on_one_host: true })
        .collect())
}
