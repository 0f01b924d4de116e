//! The ways to get a communicator.

use std::{env, process, sync::Arc};

use futures::channel::oneshot;

use super::{Cluster, Communicator};
use crate::{
    Builder, Error, Launcher, Result,
    collective::CutOvers,
    progress::{self, Engine},
};

/// Joins the job that this process was launched into, with the settings in its environment.
///
/// The launcher may be `allhands run`, torchrun, Open MPI's or MPICH's `mpiexec`, `srun` or Kubernetes. Under all but
/// the first, the job needs `ALLHANDS_SECRET` or `ALLHANDS_SECRET_FILE`.
///
/// # Errors
/// [`Config`](crate::ErrorKind::Config) if it was not launched into one, as the child of a rank was not.
/// See also [`Builder::join`].
pub async fn join() -> Result<Communicator> {
    Builder::from_env()?.join().await
}

/// As [`join`]; a process started by hand instead launches `ranks` copies of itself, and exits as they do.
///
/// Whatever the program does before this call, it does once more in that first process, which becomes a [`Launcher`].
/// A process counts as started by hand in a Slurm batch script or shell, and if it has only half of a rank and a size.
/// So does a descendant of a rank that has joined, though it has inherited that rank's variables.
pub async fn join_or_spawn(ranks: usize) -> Result<Communicator> {
    let builder = Builder::from_env()?;
    if builder.is_launched() && !builder.is_place_taken_by_an_ancestor() {
        return builder.join().await;
    }
    let program = env::current_exe().map_err(|error| Error::io("find this program's file", &error))?;
    let launcher = Launcher::new(program, env::args_os().skip(1)).ranks(ranks);
    let (failed, failure) = oneshot::channel();
    let launch = move || match launcher.run() {
        Ok(status) => process::exit(status.into()),
        Err(error) => _ = failed.send(error),
    };
    std::thread::Builder::new().spawn(launch).map_err(|error| Error::io("start the launcher", &error))?;
    Err(failure.await.expect("the launcher ends the process, or says why not"))
}

/// A whole job inside this process, over real links, for tests. It takes its other settings from the environment.
pub async fn local(ranks: usize) -> Result<Vec<Communicator>> {
    Builder::from_env()?.local(ranks).await
}

/// Joins a cluster, with the settings in this process's environment. See [`Builder::join_cluster`].
pub async fn join_cluster() -> Result<Cluster> {
    Builder::from_env()?.join_cluster().await
}

/// A whole cluster inside this process, for tests. See [`Builder::local_cluster`].
pub async fn local_cluster(members: usize) -> Result<Vec<Cluster>> {
    Builder::from_env()?.local_cluster(members).await
}

impl Builder {
    /// Resolves once this process is a member of a cluster: at its founding, or at the members' next
    /// [`advance`](Cluster::advance).
    ///
    /// It joins through any member that one of its [`seeds`](Self::seeds) leads to. It helps found a cluster only if no
    /// seed that answers is in one, and [`min_size`](Self::min_size) processes have met.
    ///
    /// # Errors
    /// - [`Config`](crate::ErrorKind::Config) for a setting that is missing or malformed.
    /// - [`Refused`](crate::ErrorKind::Refused) if a process that still answers has this name, or if the cluster has
    ///   another secret, version, encryption or peer timeout.
    /// - [`Timeout`](crate::ErrorKind::Timeout) after the [`join_timeout`](Self::join_timeout), saying what it waited for.
    pub async fn join_cluster(mut self) -> Result<Cluster> {
        let start = if self.is_local { progress::start_local } else { progress::start };
        let engine = self.form_member(start).await?;
        Ok(Cluster::new(engine, CutOvers::default(), self))
    }

    /// A cluster inside this process, over real links, with these settings and a secret of its own. Element `i` is named
    /// `member-i`, and is rank `i` of the first epoch. [`Cluster::invite`] adds more.
    pub async fn local_cluster(self, members: usize) -> Result<Vec<Cluster>> {
        futures::future::try_join_all(self.for_local_cluster(members)?.into_iter().map(Self::join_cluster)).await
    }

    /// Joins the job, and resolves once all of its ranks have. They may start in any order.
    ///
    /// # Errors
    /// - [`Config`](crate::ErrorKind::Config) for a setting that is missing or malformed.
    /// - [`Refused`](crate::ErrorKind::Refused) if the job has another secret, size, version or encryption, has
    ///   this rank, or is another of the launcher's jobs.
    /// - [`Timeout`](crate::ErrorKind::Timeout), naming the ranks that did not come.
    pub async fn join(self) -> Result<Communicator> {
        self.form(progress::start).await.map(whole_job)
    }

    /// A whole job inside this process, with these settings and a secret of its own. Element `i` is rank `i`.
    pub async fn local(self, ranks: usize) -> Result<Vec<Communicator>> {
        Ok(self.form_local(ranks, progress::start_local).await?.into_iter().map(whole_job).collect())
    }
}

fn whole_job(engine: Arc<Engine>) -> Communicator {
    Communicator::new(engine, CutOvers::default())
}
