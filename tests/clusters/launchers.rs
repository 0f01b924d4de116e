//! `allhands::join()` under the real programs. `.ci/launchers DIRECTORY` installs them, and `LAUNCHERS` names it.

use crate::script::{Log, run_isolated};

const PROGRAMS: &str = r#"
    : "${LAUNCHERS:?must name the directory that .ci/launchers has filled}"
    open_mpi="$LAUNCHERS/openmpi/bin/mpiexec --allow-run-as-root --oversubscribe"
    hydra="$LAUNCHERS/mpich/bin/mpiexec -launcher fork"
    torchrun="$LAUNCHERS/pytorch-cpu/bin/torchrun --no-python"
"#;

fn launch(script: &str) -> Log {
    run_isolated(&format!("{PROGRAMS}{script}"))
}

fn launch_on_slurm(script: &str) -> Log {
    launch(&format!("{}{script}", include_str!("slurm.sh")))
}

#[test]
#[ignore = "needs root, and the programs that .ci/launchers installs"]
fn open_mpi_needs_no_rendezvous_for_jobs_side_by_side_on_one_host() {
    let script = r#"
        for job in 1 2; do
            $open_mpi -n 1 rank OMPI_COMM_WORLD_RANK : \
                -n 2 sh -c 'until [ -e go ]; do sleep 0.02; done; rank OMPI_COMM_WORLD_RANK' &
        done
        logged 2 joining
        touch go
        wait_for_all
    "#;
    launch(script).assert_jobs(2, 3, "Open MPI");
}

/// Hydra fails a job whose ranks exit in the midst of a session.
#[test]
#[ignore = "needs root, and the programs that .ci/launchers installs"]
fn hydra_passes_on_the_address_and_sees_every_rank_end_well() {
    let log = launch(
        "$hydra -n 4 rank PMI_RANK
        $hydra -n 4 -hosts 127.0.0.1:2,127.0.0.2:2 rank PMI_RANK
        ALLHANDS_RENDEZVOUS=localhost:7400 $hydra -n 4 rank PMI_RANK
        $hydra -n 1 rank PMI_RANK",
    );
    log.assert_jobs(3, 4, "PMI");
    log.assert_jobs(1, 1, "PMI");
    assert_eq!(log.count(&["rendezvous=PMI_FD"]), 8);
}

#[test]
#[ignore = "needs root, and the programs that .ci/launchers installs"]
fn under_hydra_a_rank_that_never_joins_is_a_timeout() {
    let log = launch(
        "ALLHANDS_JOIN_TIMEOUT=1s $hydra -n 1 rank PMI_RANK : -n 1 sleep 100 &
        logged 1 failed",
    );
    assert_eq!(log.count(&["rank 0 waited 1s", "key-value service", "ALLHANDS_JOIN_TIMEOUT"]), 1, "{}", log.0);
}

#[test]
#[ignore = "needs root, and the programs that .ci/launchers installs"]
fn torchrun_keeps_its_port_on_one_node_and_on_two() {
    let log = launch(
        "$torchrun --standalone --nproc-per-node 3 rank RANK
        for node in 1 0; do
            $torchrun --nnodes 2 --node-rank $node --master-addr node0 --nproc-per-node 2 rank RANK &
        done
        wait_for_all",
    );
    log.assert_jobs(1, 3, "torchrun");
    log.assert_jobs(1, 4, "torchrun");
    assert_eq!(log.count(&["size=4 rendezvous=node0:22500"]), 4);
}

#[test]
#[ignore = "needs root, and the programs that .ci/launchers installs"]
fn srun_starts_a_job_with_and_without_pmi() {
    let log = launch_on_slurm(
        "srun -n 3 rank SLURM_PROCID
        srun -n 4 --mpi=pmi2 rank SLURM_PROCID",
    );
    log.assert_jobs(1, 3, "Slurm");
    log.assert_jobs(1, 4, "PMI");
}

#[test]
#[ignore = "needs root, and the programs that .ci/launchers installs"]
fn a_batch_script_is_no_job_and_its_steps_run_side_by_side() {
    let script = r#"
        sbatch -n 4 --output /dev/null <<'END'
#!/bin/bash
            rank SLURM_PROCID
            for step in 1 2; do
                srun --overlap -n 2 sh -c \
                    'until [ $SLURM_PROCID = 0 -o -e go ]; do sleep 0.02; done; rank SLURM_PROCID' &
            done
            wait
END
        logged 2 joining
        touch go
        logged 5 'finished\|failed'
    "#;
    let log = launch_on_slurm(script);
    assert_eq!(log.count(&["failed", "SLURM_STEP_NUM_TASKS", "`srun`"]), 1, "{}", log.0);
    log.assert_jobs(2, 2, "Slurm");
}

#[test]
#[ignore = "needs root, and the programs that .ci/launchers installs"]
fn a_launcher_inside_a_slurm_step_has_the_last_word() {
    let log = launch_on_slurm(
        "srun -n 1 -c 4 allhands run -n 2 -- rank ALLHANDS_RANK
        srun -n 1 -c 4 $torchrun --standalone --nproc-per-node 2 rank RANK
        srun -n 1 -c 4 $open_mpi -n 2 rank OMPI_COMM_WORLD_RANK
        srun -n 1 -c 4 $hydra -n 2 rank PMI_RANK",
    );
    for source in ["allhands", "torchrun", "Open MPI", "PMI"] {
        assert_eq!(log.count(&[&format!("joining source={source:?}"), "size=2"]), 2, "{source}:\n{}", log.0);
    }
    assert_eq!(log.count(&["finished"]), 8);
}
