//! Hosts that let in few ports, and hosts whose networks have different names.

use crate::script::{Log, run_with_pods};

/// `guarded PORTS VERDICT COMMAND...` lets other hosts call only those ports of its host.
const GUARDED: &str = r#"
    cat >guarded <<'END'
#!/bin/bash -eu
nft "add table inet wall; add chain inet wall in { type filter hook input priority 0; }"
nft "add rule inet wall in iifname eth0 tcp flags & (syn | ack) == syn tcp dport != $1 $2"
exec "${@:3}"
END
    chmod +x guarded
"#;

fn run_guarded(script: &str) -> Log {
    run_with_pods(&format!("{GUARDED}{script}"))
}

#[test]
#[ignore = "needs root, iproute2 and nftables, to make network namespaces"]
fn one_open_port_does_for_the_rendezvous_links_and_inspect() {
    let log = run_guarded(
        r#"export ALLHANDS_SIZE=3 ALLHANDS_RENDEZVOUS=first:7400 ALLHANDS_PORT=7400 LINGER=1
        echo 10.0.0.1 first >>/etc/hosts
        mkfifo go0 go1 go2
        for index in 2 1 0; do
            pod node$index $index ALLHANDS_RANK=$index ./guarded 7400 drop bash -c 'exec rank INDEX < <(cat go$INDEX)'
        done
        logged 3 lingering
        pod outsider 3 allhands inspect --json 10.0.0.1:7400 >seen
        wait $!
        for index in 0 1 2; do
            grep -q node$index seen
            [ $(ip netns exec node$index ss -Hltn | wc -l) = 1 ]
        done
        : >go0 >go1 >go2
        wait_for_all"#,
    );
    log.assert_jobs(1, 3, "allhands");
    log.assert_linked_by("tcp");
}

#[test]
#[ignore = "needs root, iproute2 and nftables, to make network namespaces"]
fn a_range_does_for_several_ranks_on_each_host() {
    let log = run_guarded(
        r#"export ALLHANDS_SIZE=6 ALLHANDS_RENDEZVOUS=10.0.0.1:7400 ALLHANDS_PORT=' "7400 - 7402" '
        three='for n in 0 1 2; do ALLHANDS_RANK=$((2 * n + INDEX)) rank ALLHANDS_RANK & done; wait'
        for index in 1 0; do pod node$index $index ./guarded 7400-7402 drop bash -c "$three"; done
        wait_for_all"#,
    );
    log.assert_jobs(1, 6, "allhands");
}

#[test]
#[ignore = "needs root, iproute2 and nftables, to make network namespaces"]
fn a_port_that_the_firewall_refuses_is_named() {
    let log = run_guarded(
        "export ALLHANDS_SIZE=2 ALLHANDS_RENDEZVOUS=10.0.0.1:7400 ALLHANDS_PORT=7500
        for index in 1 0; do pod node$index $index ALLHANDS_RANK=$index ./guarded 7400 reject rank INDEX; done
        wait",
    );
    for (rank, address) in [("rank 0", "10.0.0.1:7500"), ("rank 1", "10.0.0.2:7500")] {
        assert_eq!(log.count(&[&format!("cannot link to {rank}"), address, "firewall"]), 1, "{}", log.0);
    }
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn one_list_of_interfaces_fits_hosts_that_name_theirs_differently() {
    // Each host has a second network, 10.1.0.0/24. `ib0` has no carrier, and `eth0` comes later in the list.
    let log = run_with_pods(
        r#"export ALLHANDS_SIZE=3 ALLHANDS_RENDEZVOUS=10.0.0.1:7400 ALLHANDS_PORT=7500 LINGER=1
        export ALLHANDS_INTERFACE='"ib0", "ens5" 10.1.0.2,10.1.0.0/24 , eth0'
        names=(ens5 eno1 enp3s0)
        mkfifo go0 go1 go2
        for index in 0 1 2; do
            pod node$index $index ALLHANDS_RANK=$index NAME=${names[index]} bash -euc '
                ip link add ib0 up type veth peer name unplugged
                ip address add 10.9.0.1/24 dev ib0
                ip link add $NAME link eth0 up type macvlan
                ip address add 10.1.0.$((INDEX + 1))/24 dev $NAME
                until ip link show $NAME | grep -q "state UP" && ip link show ib0 | grep -q NO-CARRIER; do sleep 0.02; done
                exec rank INDEX < <(cat go$INDEX)'
        done
        logged 3 lingering
        for index in 0 1 2; do ip netns exec node$index ss -Hltn | grep -F 10.1.0.$((index + 1)):7500; done
        : >go0 >go1 >go2
        wait_for_all"#,
    );
    log.assert_jobs(1, 3, "allhands");
}
