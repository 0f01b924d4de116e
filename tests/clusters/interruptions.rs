//! Processes that are suspended, and hosts that vanish, while their job forms.

use crate::script::{run, run_with_pods};

#[test]
fn time_in_which_all_ranks_are_suspended_does_not_count_against_the_join_timeout() {
    let log = run(r#"
        export ALLHANDS_SIZE=3 ALLHANDS_RENDEZVOUS_DIR=. ALLHANDS_INTERFACE=lo
        for rank in 0 1; do ALLHANDS_JOIN_TIMEOUT=1500ms ALLHANDS_RANK=$rank rank ALLHANDS_RANK & done
        early=$(jobs -p)
        logged 2 joining
        sleep 0.1
        kill -STOP $early
        ALLHANDS_JOIN_TIMEOUT=10s ALLHANDS_RANK=2 rank ALLHANDS_RANK &
        sleep 1.5
        kill -CONT $early
        wait_for_all"#);
    log.assert_jobs(1, 3, "allhands");
}

/// Once rank 1 waits at the rendezvous, the host of rank `lost` is unplugged, and that rank starts on another.
#[track_caller]
fn assert_forms_after_losing(lost: usize) {
    let log = run_with_pods(&format!(
        r#"export ALLHANDS_SIZE=3 ALLHANDS_RENDEZVOUS=first:7400 ALLHANDS_PEER_TIMEOUT=1s ALLHANDS_JOIN_TIMEOUT=20s
        start() {{ pod node$1 $1 ALLHANDS_RANK=$2 rank ALLHANDS_RANK; pids[$2]=$!; }}
        hosts=$(cat /etc/hosts)
        printf '%s\n10.0.0.1 first\n' "$hosts" >/etc/hosts
        start 0 0
        start 1 1
        # More than a handshake has arrived.
        until ip netns exec node0 ss -Hti | grep -qE 'bytes_received:([2-9][0-9]{{2}}|[0-9]{{4}})'; do sleep 0.02; done
        ip link set to{lost} down
        kill -KILL ${{pids[{lost}]}}
        [ {lost} != 0 ] || printf '%s\n10.0.0.4 first\n' "$hosts" >/etc/hosts
        start 3 {lost}
        start 2 2
        for pid in ${{pids[@]}}; do wait $pid; done"#
    ));
    assert_eq!(log.count(&["finished"]), 3, "{}", log.0);
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn a_rank_whose_host_vanishes_can_start_again_elsewhere() {
    assert_forms_after_losing(1);
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn rank_0_can_start_again_elsewhere_too() {
    assert_forms_after_losing(0);
}
