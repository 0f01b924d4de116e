//! Networks with misleading names and addresses, callers that do not belong, and ranks that are set up wrongly.

use crate::script::{run_isolated, run_with_pods};

/// Three hosts, each of which runs `setup` before its rank.
#[track_caller]
fn assert_forms(rendezvous: &str, setup: &str) {
    let log = run_with_pods(&format!(
        r#"export ALLHANDS_SIZE=3 ALLHANDS_RENDEZVOUS='{rendezvous}'
        for index in 2 1 0; do
            pod node$index $index ALLHANDS_RANK=$index bash -euc '{setup}; exec rank INDEX'
        done
        wait_for_all"#
    ));
    log.assert_jobs(1, 3, "allhands");
    log.assert_linked_by("tcp");
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn hosts_with_one_name_are_still_three_hosts() {
    assert_forms("10.0.0.1:7400", "hostname twin");
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn a_bridge_with_the_same_address_on_every_host_is_not_used() {
    let bridge = "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0";
    assert_forms("10.0.0.1:7400", bridge);
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn a_host_whose_own_name_means_loopback_to_it_can_hold_the_rendezvous() {
    // As Debian writes the file.
    let hosts = "echo 127.0.1.1 $HOSTNAME >hosts$INDEX; [ $INDEX = 0 ] || echo 10.0.0.1 node0 >>hosts$INDEX";
    assert_forms("node0:7400", &format!("{hosts}; mount --bind hosts$INDEX /etc/hosts"));
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn hosts_with_only_ipv6_form_a_job() {
    let setup = "ip -4 address flush eth0; ip -4 address flush lo; ip address add fd00::1$INDEX/64 dev eth0 nodad";
    assert_forms("[fd00::10]:7400", setup);
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn strangers_at_every_port_take_no_memory_and_hold_up_nothing() {
    let log = run_isolated(
        r#"export ALLHANDS_SIZE=2 ALLHANDS_RENDEZVOUS=127.0.0.1:7400 ALLHANDS_TRANSPORTS=tcp LINGER=1
        ports() { ss -Hltn | sed -E 's/.*127.0.0.1:([0-9]+) .*/\1/'; }
        memory() { sed -nE 's/RssAnon:\s*([0-9]+) kB/\1/p' /proc/$first/status; }
        # bash writes a line at a time, and a rank may reset the connection after the first. `cat` writes once.
        printf 'GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n' >http
        pester() {
            for port in $(ports); do
                cat http >/dev/tcp/127.0.0.1/$port
                printf '\xff%.0s' {1..64} >/dev/tcp/127.0.0.1/$port
                for _ in {1..100}; do exec {silent}<>/dev/tcp/127.0.0.1/$port; done
            done
        }
        mkfifo go0 go1
        ALLHANDS_RANK=0 rank ALLHANDS_RANK < <(cat go0) &
        first=$!
        until ports | grep -qx 7400; do sleep 0.02; done
        before=$(memory)
        pester
        ALLHANDS_RANK=1 rank ALLHANDS_RANK < <(cat go1) &
        second=$!
        logged 2 lingering
        [ $(ports | wc -l) -ge 2 ]
        pester
        [ $(($(memory) - before)) -lt 4096 ]
        : >go0 >go1
        wait $first
        wait $second"#,
    );
    log.assert_jobs(1, 2, "allhands");
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn ranks_that_do_not_fit_are_told_why_and_those_that_came_learn_who_did_not() {
    let log = run_isolated(
        "export ALLHANDS_SIZE=4 ALLHANDS_RENDEZVOUS=127.0.0.1:7400 ALLHANDS_JOIN_TIMEOUT=10s
        for rank in 0 1 1 3; do ALLHANDS_RANK=$rank rank ALLHANDS_RANK & done
        ALLHANDS_RANK=2 ALLHANDS_SIZE=17 rank ALLHANDS_RANK &
        wait",
    );
    assert_eq!(log.count(&["failed:", "rank 2 did not join"]), 3, "{}", log.0);
    for reason in ["two processes claim rank 1", "rank 2 has size 17 and rank 0 has size 4"] {
        // A timeout tells of the last refusal too.
        assert_eq!(log.count(&["failed:", reason]) - log.count(&["did not join", reason]), 1, "{}", log.0);
    }
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn slurms_task_0_need_not_be_on_the_first_host() {
    let log = run_with_pods(
        "export SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NODELIST='n[08-10]' SLURM_JOB_ID=7 SLURM_STEP_ID=0
        export ALLHANDS_JOIN_TIMEOUT=10s
        printf '10.0.0.%s\\n' '1 n08' '2 n09' '3 n10' >>/etc/hosts
        pod n08 0 SLURM_PROCID=1 rank SLURM_PROCID
        pod n09 1 SLURM_PROCID=2 rank SLURM_PROCID
        pod n10 2 SLURM_PROCID=0 rank SLURM_PROCID
        wait_for_all",
    );
    log.assert_jobs(1, 3, "Slurm");
}
