//! What other launchers tell a process through its environment.

pub mod host_list;

use std::os::fd::RawFd;

use super::{
    address::Address,
    environment::{NUMBER, Syntax, Variables},
    rendezvous::{Candidates, Location},
};
use crate::{Error, Rank, Result};

/// The ports that follow from a launcher's numbers. They lie below torchrun's own (29400 and 29500), Kubernetes' node
/// ports and those that the kernel hands out.
const FIRST_PORT: u16 = 20_000;
const PORTS: usize = 9_000;
/// A prime, so that jobs which start together have their steps' ports far apart.
const PORTS_BETWEEN_JOBS: usize = 101;
/// Each pod has all ports to itself.
const PORT_IN_A_POD: u16 = 7400;

const DESCRIPTOR: Syntax<RawFd> =
    Syntax { parse: |text| text.parse().ok().filter(|&number| number >= 0), expected: "the number of a descriptor" };

const HOST: Syntax<String> = Syntax {
    parse: |text| Address::of_host(text, PORT_IN_A_POD).map(|_| text.to_owned()),
    expected: "a host, such as `node0`",
};

const HOSTS: Syntax<Vec<String>> = Syntax {
    parse: |text| host_list::unfold(text)?.iter().map(|host| (HOST.parse)(host)).collect(),
    expected: "a list of hosts, such as `n[001,007-015],gpu2`",
};

/// What one launcher says of this process. A fault in a field counts only if that field is needed.
#[derive(Clone, Debug)]
pub struct Launch {
    pub launcher: &'static str,
    pub rank: Result<Rank>,
    /// `None` if the launcher has no variable for it.
    pub size: Option<Result<usize>>,
    /// The same for all ranks that were started together, and as far as the launcher tells, for no others.
    pub id: String,
    pub is_on_one_host: bool,
    /// Where its ranks meet, unless the user says otherwise.
    pub location: Result<Location>,
}

struct Source {
    launcher: &'static str,
    /// The variables of the rank, of the size, and of the count of ranks on this host. One that it lacks is empty.
    variables: [&'static str; 3],
    /// The variables that tell one of its jobs from another. Any of them may be unset.
    id: &'static [&'static str],
    location: fn(&Reading) -> Result<Location>,
}

/// Inner launchers first, since they inherit the variables of outer ones.
const SOURCES: &[Source] = &[
    Source {
        launcher: "torchrun",
        variables: ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"],
        id: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
        location: torchrun,
    },
    Source {
        launcher: "Open MPI",
        variables: ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
        id: &["PMIX_NAMESPACE"],
        location: open_mpi,
    },
    Source { launcher: PMI, variables: ["PMI_RANK", "PMI_SIZE", HYDRA_RANKS_HERE], id: &["PMI_JOBID"], location: pmi },
    Source {
        launcher: SLURM,
        variables: ["SLURM_PROCID", SLURM_SIZE, ""],
        id: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        location: slurm,
    },
    Source {
        launcher: "Indexed Job",
        variables: ["JOB_COMPLETION_INDEX", "", ""],
        id: &[],
        location: |_| Err(no_service()),
    },
    Source {
        launcher: "LeaderWorkerSet",
        variables: ["LWS_WORKER_INDEX", "LWS_GROUP_SIZE", ""],
        id: &["LWS_LEADER_ADDRESS"],
        location: leader,
    },
];
const PMI: &str = "PMI";
const HYDRA_RANKS_HERE: &str = "MPI_LOCALNRANKS";
const SLURM: &str = "Slurm";
const SLURM_SIZE: &str = "SLURM_STEP_NUM_TASKS";

/// All that the environment says of other launchers.
#[derive(Clone, Debug, Default)]
pub struct Launchers {
    first: Option<Launch>,
    /// A pod's name ends in a number by chance too, so this counts only beside a size.
    ordinal: Option<Launch>,
    /// A lone `RANK`, a batch script or an interactive shell has such variables too, and is no job.
    pub have_started_a_job: bool,
}

impl Launchers {
    pub fn read(variables: &Variables) -> Self {
        let has_any = |source: &&Source| source.variables[..2].iter().any(|name| variables.has(name));
        let has_both = |source: &Source| source.variables[..2].iter().all(|name| variables.has(name));
        let is_shell = variables.has("SLURM_PTY_PORT") && matches!(variables.parse(SLURM_SIZE, NUMBER), Ok(Some(1)));
        let has_started_a_job = |source: &Source| has_both(source) && !(source.launcher == SLURM && is_shell);
        let skips_pmi = pmi_only_repeats_slurm(variables);
        let sources = || SOURCES.iter().filter(|source| !(source.launcher == PMI && skips_pmi));
        Self {
            first: sources().find(has_any).map(|source| source.read(variables)),
            ordinal: stateful_set(variables),
            have_started_a_job: sources().any(has_started_a_job),
        }
    }

    /// The launch that completes what the user has set. Rank and size come from one source, unless it has no size.
    pub fn beside(&self, rank: Option<Rank>, size: Option<usize>) -> Option<&Launch> {
        match (rank, size) {
            (None, None) => self.first.as_ref(),
            (None, Some(2..)) => self.first.as_ref().or(self.ordinal.as_ref()).filter(|launch| launch.size.is_none()),
            _ => None,
        }
    }
}

/// As under `srun --mpi=cray_shasta`, which sets `PMI_RANK` and has no key-value service.
fn pmi_only_repeats_slurm(variables: &Variables) -> bool {
    let repeats = |pmi, slurm| variables.bytes(pmi).is_none_or(|value| Some(value) == variables.bytes(slurm));
    !variables.has("PMI_FD") && repeats("PMI_RANK", "SLURM_PROCID") && repeats("PMI_SIZE", SLURM_SIZE)
}

impl Source {
    fn id(&self, variables: &Variables) -> String {
        // Hydra sets none. Each of its hosts may inherit that of another Slurm step.
        if self.launcher == PMI && variables.has(HYDRA_RANKS_HERE) {
            return String::new();
        }
        let entry = |name: &&str| Some(format!("{name}={}", variables.bytes(name)?.escape_ascii()));
        Vec::from_iter(self.id.iter().filter_map(entry)).join(" ")
    }

    fn read(&self, variables: &Variables) -> Launch {
        let [rank, size, ranks_here] = self.variables;
        let number = |name| variables.parse(name, NUMBER).ok().flatten();
        let lacks = |missing, present| {
            let advice = match missing {
                SLURM_SIZE => "a batch script is one process, so start the program with `srun`".into(),
                _ => format!("set it too, or unset {present}"),
            };
            Error::config(format!("{present} is set, as by {}, but {missing} is not; {advice}", self.launcher))
        };
        let half = |name, other| variables.parse(name, NUMBER)?.ok_or_else(|| lacks(name, other));
        let is_on_one_host = match number(ranks_here) {
            Some(here) => number(size) == Some(here),
            // Other launchers run inside a step, or are run by one, and may span other hosts than it does.
            None => self.launcher == SLURM && number("SLURM_STEP_NUM_NODES") == Some(1),
        };
        Launch {
            launcher: self.launcher,
            rank: half(rank, size),
            size: (!size.is_empty()).then(|| half(size, rank)),
            id: self.id(variables),
            is_on_one_host,
            location: (self.location)(&Reading { launcher: self.launcher, variables, is_on_one_host }),
        }
    }
}

struct Reading<'a> {
    launcher: &'static str,
    variables: &'a Variables<'a>,
    is_on_one_host: bool,
}

impl Reading<'_> {
    fn need<T>(&self, name: &str, syntax: Syntax<T>) -> Result<T> {
        self.variables.parse(name, syntax)?.ok_or_else(|| self.lacks(name))
    }

    fn lacks(&self, name: &str) -> Error {
        no_rendezvous(&format!("{} has not set {name}", self.launcher))
    }

    fn at(&self, host: &str, port: u16) -> Location {
        let elsewhere = Address::of_host(host, port).filter(|_| !self.is_on_one_host);
        Location::Address(elsewhere.unwrap_or(Address::Localhost(port)))
    }
}

fn port_for(number: usize) -> u16 {
    FIRST_PORT + (number % PORTS) as u16
}

/// Its own store holds `MASTER_PORT`, and the next port is often another torchrun's.
fn torchrun(reading: &Reading) -> Result<Location> {
    Ok(reading.at(&reading.need("MASTER_ADDR", HOST)?, port_for(reading.need("MASTER_PORT", NUMBER)?)))
}

/// `mpiexec` keeps a private directory on each host, which several jobs may share.
fn open_mpi(reading: &Reading) -> Result<Location> {
    if !reading.is_on_one_host {
        return Err(no_rendezvous("Open MPI names no host to ranks on several hosts"));
    }
    let need = |name| reading.variables.path(name).ok_or_else(|| reading.lacks(name));
    let job = blake3::hash(need("PMIX_NAMESPACE")?.as_os_str().as_encoded_bytes());
    Ok(Location::File(need("PMIX_SERVER_TMPDIR")?.join(format!("allhands-{}", &job.to_hex()[..16]))))
}

fn pmi(reading: &Reading) -> Result<Location> {
    Ok(Location::Pmi(reading.need("PMI_FD", DESCRIPTOR)?))
}

/// Task 0 is on the step's first host, unless the user has placed the tasks, as with `SLURM_HOSTFILE`. The list is
/// sorted even then, and no variable tells a task where another is.
fn slurm(reading: &Reading) -> Result<Location> {
    let hosts = reading.need("SLURM_STEP_NODELIST", HOSTS)?;
    let (job, step) = (reading.need("SLURM_JOB_ID", NUMBER)?, reading.need("SLURM_STEP_ID", NUMBER)?);
    let port = port_for(job % PORTS * PORTS_BETWEEN_JOBS + step % PORTS);
    let addresses = Vec::from_iter(hosts.iter().filter_map(|host| Address::of_host(host, port)));
    let is_first_likely = !reading.variables.bytes("SLURM_DISTRIBUTION").is_some_and(|it| it.starts_with(b"arbitrary"));
    Ok(match &addresses[..] {
        [first, others @ ..] if !others.is_empty() && !reading.is_on_one_host => {
            Location::AnyOf(Candidates { first: first.clone(), others: others.into(), is_first_likely })
        }
        _ => reading.at(&hosts[0], port),
    })
}

fn leader(reading: &Reading) -> Result<Location> {
    Ok(reading.at(&reading.need("LWS_LEADER_ADDRESS", HOST)?, PORT_IN_A_POD))
}

fn stateful_set(variables: &Variables) -> Option<Launch> {
    let pod = variables.path("HOSTNAME").filter(|_| variables.has("KUBERNETES_SERVICE_HOST"))?;
    let ordinal = pod.to_str()?.split('.').next()?.rsplit_once('-')?.1.parse().ok()?;
    let location = Err(no_service());
    Some(Launch {
        launcher: "StatefulSet",
        rank: Ok(ordinal),
        size: None,
        id: String::new(),
        is_on_one_host: false,
        location,
    })
}

fn no_service() -> Error {
    no_rendezvous("Kubernetes does not tell a pod the name of pod 0, such as `NAME-0.SERVICE` in a headless service")
}

fn no_rendezvous(why: &str) -> Error {
    Error::config(format!("{why}; set ALLHANDS_RENDEZVOUS or ALLHANDS_RENDEZVOUS_DIR"))
}
