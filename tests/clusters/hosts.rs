//! Hosts that keep ranks apart, or keep them short.

use crate::script::{Log, run_isolated};

/// `start RANK WRAPPER...` starts one of two ranks. `nobody` is a wrapper, and keeps only the right to read this program.
const PRELUDE: &str = r#"
    export ALLHANDS_SIZE=2 ALLHANDS_RENDEZVOUS=127.0.0.1:7400
    start() { ALLHANDS_RANK=$1 "${@:2}" rank ALLHANDS_RANK & }
    nobody="setpriv --reuid 65534 --regid 65534 --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search"
    chmod a+w "$LOG"
    chmod a+rx . rank
"#;

#[track_caller]
fn assert_works(wrappers: [&str; 2], backend: &str) -> Log {
    let log = run_isolated(&format!("{PRELUDE}\nstart 0 {}\nstart 1 {}\nwait_for_all", wrappers[0], wrappers[1]));
    log.assert_jobs(1, 2, "allhands");
    log.assert_linked_by(backend);
    log
}

#[test]
#[ignore = "needs root, to make namespaces"]
fn ranks_in_namespaces_of_their_own_get_each_others_bytes_and_not_their_own() {
    // Both have one PID and the same addresses, so a copy from the wrong process would succeed.
    let twin = "unshare --pid --fork --mount-proc setarch --addr-no-randomize";
    let own_user = "unshare --user --map-root-user";
    for wrappers in [[twin, twin], ["", twin], [twin, ""], [own_user, own_user], ["", own_user]] {
        assert_works(wrappers, "shm");
    }
}

#[test]
#[ignore = "needs root, to become a second user"]
fn ranks_of_two_users_share_memory_without_attaching_to_each_other() {
    let other = "setpriv --reuid 65533 --regid 65533 --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search";
    for wrappers in [["", "$nobody"], ["$nobody", ""], ["$nobody", other], ["$nobody", "$nobody env NOT_DUMPABLE=1"]] {
        let log = assert_works(wrappers, "shm");
        assert!((1..=2).contains(&log.count(&["cross-memory attach does not work"])), "{wrappers:?}:\n{}", log.0);
    }
}

#[test]
#[ignore = "needs root, to make namespaces"]
fn a_limit_on_the_size_of_files_shrinks_the_arena_or_else_leaves_tcp() {
    for (limit, backend) in [(1_000_000, "shm"), (100_000, "tcp")] {
        let limited = format!("prlimit --fsize={limit}");
        assert_works([&limited, &limited], backend);
        assert_works([&limited, ""], backend);
        assert_works(["", &limited], backend);
    }
}

#[test]
#[ignore = "needs root, to make namespaces"]
fn a_tiny_dev_shm_is_enough_and_killed_ranks_leave_no_file() {
    let log = run_isolated(&format!(
        r#"{PRELUDE}
        mount -o remount,size=1M /dev/shm
        mkfifo never
        files() {{ find /dev/shm /run "$TMPDIR" | sort; }}
        before=$(files)
        start 0
        start 1
        wait_for_all
        for rank in 0 1; do ALLHANDS_RANK=$rank LINGER=1 rank ALLHANDS_RANK <>never & done
        logged 2 lingering
        kill -KILL $(jobs -p)
        wait
        diff <(echo "$before") <(files)"#
    ));
    assert_eq!(log.count(&["finished"]), 2, "{}", log.0);
    log.assert_linked_by("shm");
}

#[test]
#[ignore = "needs root, to make namespaces"]
fn each_limit_on_descriptors_is_enough_or_is_named() {
    for limit in (6..=26).step_by(2) {
        let limited = format!("env ALLHANDS_JOIN_TIMEOUT=3s prlimit --nofile={limit}");
        let log = run_isolated(&format!("{PRELUDE}\nstart 0 {limited}\nstart 1 {limited}\nwait"));
        let is_named = log.count(&["failed:", &format!("{limit}"), "ulimit -n"]) > 0;
        assert!(log.count(&["finished"]) == 2 || is_named, "{limit}:\n{}", log.0);
        assert!(is_named || limit > 6);
    }
}

/// The kernel need not have Yama: a file stands in for its setting.
#[test]
#[ignore = "needs root, to make namespaces"]
fn info_tells_when_yama_keeps_ranks_from_copying_between_their_heaps() {
    for (scope, wrapper, is_forbidden) in
        [(0, "$nobody", false), (1, "$nobody", true), (1, "", false), (2, "$nobody", true), (3, "", true)]
    {
        let log = run_isolated(&format!(
            "{PRELUDE}
            mount -t tmpfs none /proc/sys/kernel
            mkdir /proc/sys/kernel/yama
            echo {scope} >/proc/sys/kernel/yama/ptrace_scope
            {wrapper} allhands info >>$LOG"
        ));
        let found =
            (log.count(&[&format!("kernel.yama.ptrace_scope is {scope}")]), log.count(&["copies_memory", "yes"]));
        assert_eq!(found, if is_forbidden { (1, 0) } else { (0, 1) }, "{scope} {wrapper}:\n{}", log.0);
    }
}
