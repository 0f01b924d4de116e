//! The network parts, and heals. Each member has a host of its own.

use super::{
    network::{network, on_hosts},
    site::{Id, Site},
};
use crate::assert_contains;

const NO_MAJORITY: &str = "waits, as its side has no majority";

/// Waits until it says that it lacks a majority without these.
#[track_caller]
fn await_complaint(site: &mut Site, id: Id, missing: &str) {
    assert_contains(&site.await_line(id, NO_MAJORITY), missing);
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn a_side_without_a_majority_waits_says_why_and_comes_back_when_the_partition_heals() {
    on_hosts(5, |site| {
        let all @ [a, b, c, d, e] = site.found(["a", "b", "c", "d", "e"]);
        network(site).move_to(1, &[0, 1]);
        site.settle(&[c, d, e]);
        [a, b].into_iter().for_each(|id| await_complaint(site, id, "`c`, `d`, `e`"));
        network(site).heal();
        site.settle(&all);
        assert_eq!(all.map(|id| site.returns(id)), [1, 1, 0, 0, 0]);
    });
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn newcomers_make_no_majority_of_a_minority_and_join_once_the_partition_heals() {
    on_hosts(7, |site| {
        let [a, b, c] = site.found(["a", "b", "c"]);
        network(site).move_to(1, &[0, 4, 5, 6]);
        // Those beside `a` would be enough to found a cluster, and come before it has noticed anything.
        let [d, e, f, g] = [("d", 3), ("e", 4), ("f", 5), ("g", 6)].map(|(name, host)| site.start(name, host));
        site.settle(&[b, c, d]);
        await_complaint(site, a, "`b`, `c`");
        for id in [e, f, g] {
            site.await_line(id, "has no majority of the 3 members");
            assert_eq!(site.count(id, " newcomer"), 0);
        }
        network(site).heal();
        site.settle(&[a, b, c, d, e, f, g]);
    });
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn after_a_partition_in_which_no_side_had_a_majority_all_go_on_with_their_state() {
    on_hosts(5, |site| {
        let all = site.found(["a", "b", "c", "d", "e"]);
        site.hold(&all);
        network(site).move_to(1, &[0, 3]);
        network(site).move_to(2, &[1]);
        site.go(&all);
        all.into_iter().for_each(|id| _ = site.await_line(id, NO_MAJORITY));
        network(site).heal();
        site.settle(&all);
        // The first three to meet may go on without the others, who then come back.
        assert!(all.into_iter().filter(|&id| site.returns(id) == 0).count() >= 3);
    });
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn a_majority_that_is_restarted_under_its_names_gets_the_state_from_the_last_member() {
    on_hosts(5, |site| {
        let all @ [a, b, c] = site.found(["a", "b", "c"]);
        // Their hosts vanish, so nothing proves that they have exited.
        site.hold(&all);
        network(site).move_to(1, &[0, 1]);
        site.kill(a);
        site.kill(b);
        site.go(&[c]);
        await_complaint(site, c, "`a`, `b`");
        site.set(("ALLHANDS_MIN_SIZE", 2));
        let all = [site.start("a", 3), site.start("b", 4), c];
        site.settle(&all);
        assert_eq!(site.returns(c), 0);
    });
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn a_process_restarts_on_a_host_that_was_out_of_reach_when_it_died() {
    on_hosts(3, |site| {
        let mut all = site.found(["a", "b", "c"]);
        for host in 0..3 {
            network(site).move_to(1, &[host]);
            site.kill(all[host]);
            all[host] = site.start(&site.name(all[host]), host);
            network(site).heal();
            site.settle(&all);
        }
    });
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn the_work_goes_on_while_two_members_reach_the_others_but_not_each_other() {
    on_hosts(5, |site| {
        let all @ [a, b, c, ..] = site.found(["a", "b", "c", "d", "e"]);
        let whole = site.last_step(c).unwrap().epoch;
        network(site).isolate(&[0, 1]);
        // No step need fail: one that all had voted for before the cut still commits.
        site.until("one of the two is put out", |site| site.last_step(c).unwrap().epoch > whole);
        let before = site.last_step(c).unwrap().number;
        site.until("steps commit again", |site| site.last_step(c).unwrap().number > before + 10);
        network(site).heal();
        site.settle(&all);
        assert!(site.returns(a) + site.returns(b) > 0);
        assert!(all[2..].iter().all(|&id| site.returns(id) == 0));
    });
}
