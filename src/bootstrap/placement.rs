//! Which rank of which job a process is: from the user's settings first, and then from its launcher's.

use super::{
    Builder, address::address_of_interface, launch::Launch, private_file::PrivateFile, rendezvous::Rendezvous,
    settings::Settings,
};
use crate::{Error, Rank, Result, transport::handshake::Secret};

impl Builder {
    /// Whether anything says that this process is one rank of a job.
    pub(crate) fn is_launched(&self) -> bool {
        self.rank.is_some() || self.size.is_some() || self.rendezvous.is_some() || self.launchers.have_started_a_job
    }

    /// What gives this process its rank.
    pub(super) fn source(&self) -> &'static str {
        self.launch().map_or("allhands", |launch| launch.launcher)
    }

    fn launch(&self) -> Option<&Launch> {
        self.launchers.beside(self.rank, self.size)
    }

    pub(super) fn given_secret(&self) -> Result<Option<Secret>> {
        match &self.secret {
            Some(secret) => Ok(Some(secret.clone())),
            None => self.secret_file.as_ref().map(PrivateFile::read_secret).transpose(),
        }
    }

    /// The settings of the rank that this builder names, and where it meets the others.
    pub(super) fn for_launched_rank(&self) -> Result<(Settings, Rendezvous)> {
        let (rank, size) = match self.launch() {
            Some(launch) => (Some(launch.rank.clone()?), launch.size.clone().transpose()?.or(self.size)),
            None if self.is_launched() => (self.rank, self.size),
            None => {
                return Err(Error::config(
                    "this process was not launched into a job; start it with `allhands run -n N -- PROGRAM`, \
                     or call `join_or_spawn`",
                ));
            }
        };
        let secret = self.given_secret()?.or(self.no_secret.then(|| Secret::new(&[])));
        if let Some(size @ 0..=1) = size {
            // Without a secret, anyone on the host could look in.
            let inspected_as =
                secret.is_some().then(|| self.rendezvous_of(0).ok().flatten().unwrap_or_default().port());
            let settings = self.for_rank(rank.unwrap_or(0), size, secret.unwrap_or_else(|| Secret::new(&[])))?;
            return Ok((Settings { inspected_as, ..settings }, Rendezvous::default()));
        }
        // A pod's missing size is named together with its missing rendezvous.
        let rendezvous =
            self.rendezvous_of(rank.unwrap_or(0)).or_else(|error| size.map_or(Ok(None), |_| Err(error)))?;
        let lacks = [rank.is_none(), size.is_none(), rendezvous.is_none(), secret.is_none()];
        let (Some(rank), Some(size), Some(rendezvous), Some(secret)) = (rank, size, rendezvous, secret) else {
            return Err(incomplete(lacks));
        };
        let settings = Settings {
            inspected_as: Some(rendezvous.port()),
            interface: self.interface.as_deref().map(address_of_interface).transpose()?,
            advertise: self.advertise,
            ..self.for_rank(rank, size, secret)?
        };
        if let Some(address) = self.advertise.filter(|address| address.is_unspecified() || address.is_multicast()) {
            return Err(Error::config(format!("advertise (ALLHANDS_ADVERTISE) is {address}, which no rank can call")));
        }
        Ok((settings, rendezvous))
    }

    fn rendezvous_of(&self, rank: Rank) -> Result<Option<Rendezvous>> {
        if self.listener.is_some() && rank != 0 {
            return Err(Error::config(format!(
                "rank {rank} was given a `listener`, but only rank 0 hosts the rendezvous"
            )));
        }
        let listener = self.listener.as_ref().map(|listener| listener.try_clone()).transpose();
        let listener = listener.map_err(|error| Error::io("take over the listener", &error))?;
        let location = match &self.rendezvous {
            Some(given) => Some(given.clone()?),
            None if listener.is_some() => self.launch().and_then(|launch| launch.location.clone().ok()),
            None => self.launch().map(|launch| launch.location.clone()).transpose()?,
        };
        let is_on_one_host = self.launch().is_some_and(|launch| launch.is_on_one_host);
        Ok((location.is_some() || listener.is_some()).then_some(Rendezvous { location, listener, is_on_one_host }))
    }
}

fn incomplete(lacks @ [.., needs_secret]: [bool; 4]) -> Error {
    let names = ["ALLHANDS_RANK", "ALLHANDS_SIZE", "ALLHANDS_RENDEZVOUS", "ALLHANDS_SECRET"];
    let missing = Vec::from_iter(names.into_iter().zip(lacks).filter_map(|(name, lacked)| lacked.then_some(name)));
    let mut message = format!("cannot join without {}; set each, or call its `Builder` setter", missing.join(", "));
    if needs_secret {
        message += ". `allhands secret` prints a new secret, and ALLHANDS_NO_SECRET=on opens the job to anyone";
    }
    Error::config(message)
}
