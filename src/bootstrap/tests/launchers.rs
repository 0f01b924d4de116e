//! What the variables of other launchers are taken to mean. `tests/clusters` runs the launchers themselves.

use std::net::TcpListener;

use super::{recorder::stop_all, *};

const OURS: &str = "ALLHANDS_RANK=1 ALLHANDS_SIZE=11 ALLHANDS_RENDEZVOUS=ours:1";
const TORCHRUN: &str = "RANK=2 WORLD_SIZE=12 LOCAL_WORLD_SIZE=4 MASTER_ADDR=master MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=13 OMPI_COMM_WORLD_LOCAL_SIZE=13 \
                        PMIX_NAMESPACE=job@1 PMIX_SERVER_TMPDIR=/session";
const HYDRA: &str = "PMI_RANK=4 PMI_SIZE=14 PMI_FD=9";
const SLURM: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=15 SLURM_STEP_NODELIST=n[001,007-015],gpu2 \
                     SLURM_JOB_ID=7 SLURM_STEP_ID=0";
const LEADER_WORKER_SET: &str = "LWS_WORKER_INDEX=6 LWS_GROUP_SIZE=16 LWS_LEADER_ADDRESS=set-0.set.default";
const POD: &str = "KUBERNETES_SERVICE_HOST=kubernetes HOSTNAME=web-shard-7";

/// From words such as `RANK=2`, of which the last of a name counts.
fn under(environments: &[&str]) -> Builder {
    let words = || environments.iter().flat_map(|words| words.split_whitespace());
    let lookup = |name: &str| words().rev().find_map(|word| word.strip_prefix(name)?.strip_prefix('=')).map(Into::into);
    Builder::from_variables(lookup).unwrap().secret(SECRET)
}

fn placed(environments: &[&str]) -> String {
    let builder = under(environments);
    let (settings, rendezvous) = builder.for_launched_rank().unwrap();
    format!("{}: {} of {} at {rendezvous}", builder.source(), settings.rank, settings.size)
}

fn rendezvous(environments: &[&str]) -> String {
    under(environments).for_launched_rank().unwrap().1.to_string()
}

#[test]
fn an_inner_launcher_comes_before_all_that_it_inherits_from() {
    let nested = [
        (OURS, "allhands: 1 of 11 at ours:1"),
        (TORCHRUN, "torchrun: 2 of 12 at master:22500"),
        (OPEN_MPI, "Open MPI: 3 of 13 at /session/allhands-"),
        (HYDRA, "PMI: 4 of 14 at PMI_FD"),
        (SLURM, "Slurm: 5 of 15 at n001:20707"),
        (LEADER_WORKER_SET, "LeaderWorkerSet: 6 of 16 at set-0.set.default:7400"),
    ];
    for (depth, (_, due)) in nested.iter().enumerate() {
        let found = placed(&Vec::from_iter(nested[depth..].iter().map(|&(variables, _)| variables).chain([POD])));
        assert!(found.starts_with(due), "{found}");
    }
}

#[test]
fn our_rendezvous_overrides_every_launchers() {
    for launcher in [TORCHRUN, OPEN_MPI, HYDRA, SLURM, LEADER_WORKER_SET, "RANK=0 WORLD_SIZE=2 MASTER_PORT=none"] {
        assert_eq!(rendezvous(&[launcher, "ALLHANDS_RENDEZVOUS=ours:1 ALLHANDS_RENDEZVOUS_DIR=/shared"]), "ours:1");
        assert_eq!(rendezvous(&[launcher, "ALLHANDS_RENDEZVOUS_DIR=/shared"]), "/shared/allhands-rendezvous");
    }
}

#[test]
fn a_pod_has_its_index_or_its_ordinal_as_its_rank() {
    let given = "ALLHANDS_SIZE=9 ALLHANDS_RENDEZVOUS=pod-0.pods:7400";
    assert_eq!(placed(&[POD, given, "JOB_COMPLETION_INDEX=2"]), "Indexed Job: 2 of 9 at pod-0.pods:7400");
    assert_eq!(placed(&[POD, given]), "StatefulSet: 7 of 9 at pod-0.pods:7400");
    assert_eq!(placed(&[POD, given, "HOSTNAME=db-3.db-1.default"]), "StatefulSet: 3 of 9 at pod-0.pods:7400");
}

#[test]
fn a_job_on_one_host_meets_on_loopback() {
    assert_eq!(rendezvous(&[TORCHRUN, "LOCAL_WORLD_SIZE=12"]), "localhost:22500");
    assert_eq!(rendezvous(&[SLURM, "SLURM_STEP_NUM_NODES=1"]), "localhost:20707");
    // A step of one node may run a torchrun that spans several.
    assert_eq!(rendezvous(&[SLURM, "SLURM_STEP_NUM_NODES=1", TORCHRUN]), "master:22500");
    assert_eq!(rendezvous(&[TORCHRUN, "MASTER_ADDR=fd00::1"]), "[fd00::1]:22500");
}

#[test]
fn jobs_and_steps_that_run_side_by_side_meet_apart() {
    let mut locations = Vec::from_iter((0..40).flat_map(|job| {
        (0..100)
            .map(move |step| rendezvous(&[SLURM, &format!("SLURM_JOB_ID={} SLURM_STEP_ID={step}", 67_043_300 + job)]))
    }));
    locations.extend([rendezvous(&[OPEN_MPI]), rendezvous(&[OPEN_MPI, "PMIX_NAMESPACE=job@2"])]);
    assert_eq!(std::collections::BTreeSet::from_iter(&locations).len(), locations.len());
}

#[test]
fn the_port_of_torchruns_store_is_never_taken() {
    for port in [1, 20_000, 22_500, 28_999, 29_400, 29_500, 65_535] {
        assert_ne!(rendezvous(&[TORCHRUN, &format!("MASTER_PORT={port}")]), format!("master:{port}"));
    }
}

#[test]
fn a_partial_or_malformed_set_is_named_and_never_made_up_from_an_outer_launcher() {
    for (environments, words) in [
        (&["ALLHANDS_SIZE=2", TORCHRUN][..], &["without ALLHANDS_RANK"][..]),
        (&["RANK=1", SLURM], &["RANK is set", "WORLD_SIZE is not"]),
        (&["PMI_SIZE=2", SLURM], &["PMI_SIZE is set", "PMI_RANK is not"]),
        (&["SLURM_PROCID=0 SLURM_NTASKS=8"], &["SLURM_STEP_NUM_TASKS", "`srun`"]),
        (&["LWS_WORKER_INDEX=1", POD], &["LWS_GROUP_SIZE is not"]),
        (&[TORCHRUN, "MASTER_ADDR="], &["MASTER_ADDR", "ALLHANDS_RENDEZVOUS"]),
        (&[TORCHRUN, "RANK=first"], &["RANK is `first`"]),
        (&[TORCHRUN, "RANK=12"], &["rank is 12", "size 12"]),
        (&[OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=4"], &["several hosts", "ALLHANDS_RENDEZVOUS_DIR"]),
        (&[HYDRA, "PMI_FD=-1"], &["PMI_FD is `-1`"]),
        (&[SLURM, "SLURM_STEP_NODELIST=n[1-"], &["SLURM_STEP_NODELIST is `n[1-`"]),
        (&["JOB_COMPLETION_INDEX=1"], &["ALLHANDS_SIZE", "ALLHANDS_RENDEZVOUS"]),
        (&[POD, "ALLHANDS_SIZE=9"], &["headless service", "ALLHANDS_RENDEZVOUS"]),
        (&["HOSTNAME=laptop-1 ALLHANDS_SIZE=9"], &["without ALLHANDS_RANK"]),
    ] {
        assert_error(&under(environments).for_launched_rank().unwrap_err(), ErrorKind::Config, words);
    }
    assert_error(&under(&[SLURM]).secret("").for_launched_rank().unwrap_err(), ErrorKind::Config, &["ALLHANDS_SECRET"]);
}

#[test]
fn a_batch_script_a_shell_or_a_stray_variable_is_no_job() {
    let shell = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=4000";
    for environment in ["SLURM_PROCID=0 SLURM_NTASKS=8", shell, "RANK=gold", "JOB_COMPLETION_INDEX=3", POD] {
        assert!(!under(&[environment]).is_launched(), "{environment}");
    }
    assert!(under(&[shell, HYDRA]).is_launched());
}

#[test]
fn slurms_own_variables_serve_where_its_mpi_plugin_has_no_key_value_service() {
    for cray_shasta in ["PMI_RANK=5", "PMI_RANK=5 PMI_SIZE=15 PMI_JOBID=7"] {
        let found = placed(&[SLURM, cray_shasta]);
        assert!(found.starts_with("Slurm: 5 of 15 at n001:20707"), "{found}");
    }
    // Another launcher, inside the step.
    assert_eq!(placed(&[SLURM, "PMI_RANK=5 PMI_SIZE=8 ALLHANDS_RENDEZVOUS=ours:1"]), "PMI: 5 of 8 at ours:1");
}

#[tokio::test]
async fn a_rank_of_another_launch_is_refused_and_the_job_still_forms() {
    for (variables, names) in [
        ("SLURM_PROCID=# SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=@ SLURM_STEP_ID=0", "SLURM_JOB_ID"),
        ("SLURM_PROCID=# SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=1 SLURM_STEP_ID=@", "SLURM_STEP_ID"),
        ("PMI_RANK=# PMI_SIZE=2 PMI_FD=9 PMI_JOBID=@", "PMI_JOBID"),
        ("RANK=# WORLD_SIZE=2 TORCHELASTIC_RUN_ID=@", "TORCHELASTIC_RUN_ID"),
        ("RANK=# WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none MASTER_PORT=@", "MASTER_PORT"),
        ("OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=@", "PMIX_NAMESPACE"),
        ("LWS_WORKER_INDEX=# LWS_GROUP_SIZE=2 LWS_LEADER_ADDRESS=@", "LWS_LEADER_ADDRESS"),
    ] {
        let site = Site::new(2);
        let start = |job, rank| {
            launch(under(&[&variables.replace('@', job).replace('#', rank)]).rendezvous(site.address.to_string()))
        };
        let server = start("41", "0");
        let error = failure(start("42", "1")).await;
        assert_error(&error, ErrorKind::Refused, &[&format!("{names}=41"), &format!("{names}=42")]);
        stop_all(joined([server, start("41", "1")]).await).await;
    }
}

#[tokio::test]
async fn ranks_that_are_numbered_by_hand_or_by_an_inner_launcher_may_span_slurm_jobs() {
    for inner in ["ALLHANDS_RANK=# ALLHANDS_SIZE=2", "RANK=# WORLD_SIZE=2", "PMI_RANK=# PMI_SIZE=2 MPI_LOCALNRANKS=1"] {
        let site = Site::new(2);
        let start = |rank| {
            let variables = format!("{inner} SLURM_JOB_ID=# PMI_JOBID=#").replace('#', rank);
            launch(under(&[SLURM, &variables]).rendezvous(site.address.to_string()))
        };
        stop_all(joined(["0", "1"].map(start)).await).await;
    }
}

#[tokio::test]
async fn task_0_is_found_on_any_host_of_its_step_past_another_job_that_has_the_port() {
    for distribution in ["arbitrary", ""] {
        let bind = |host, port| TcpListener::bind((Ipv4Addr::new(127, 0, 0, host), port)).ok();
        let (step, ours, theirs) =
            (0..9000).find_map(|step| Some((step, bind(25, 20_000 + step)?, bind(23, 20_000 + step)?))).unwrap();
        let task = |job, rank| {
            let variables = format!(
                "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.[21-25] \
                 SLURM_JOB_ID={job} SLURM_STEP_ID={step} SLURM_DISTRIBUTION={distribution}"
            );
            under(&[&variables]).join_timeout(BRIEF * 5)
        };
        let other_job = launch(task(9000, 0).listener(theirs));
        stop_all(joined([launch(task(0, 1)), launch(task(0, 0).listener(ours))]).await).await;
        assert!(!other_job.is_finished());
        other_job.abort();
    }
}
