//! Processes that do not fit are told why, and the members never notice them.

use rustix::process::Signal;

use super::{
    SHM_AND_TCP, SHORT_TIMEOUT,
    site::{Site, over},
};
use crate::assert_contains;

#[track_caller]
fn assert_refused(site: &mut Site, name: &str, variables: &[(&str, &str)], words: &[&str]) {
    let stranger = site.start_with(name, 3, variables);
    let error = site.await_error(stranger);
    ["ended Refused"].iter().chain(words).for_each(|words| assert_contains(&error, words));
}

#[test]
fn a_second_process_under_the_name_of_a_live_member_is_refused() {
    over(SHM_AND_TCP, |site| {
        let all = site.found(["a", "b", "c"]);
        for (name, place) in [("a", 0), ("c", 2)] {
            let holder = format!("the process at {} has the name `{name}`", site.address(place));
            assert_refused(site, name, &[], &[&holder, "ALLHANDS_NAME"]);
        }
        site.settle(&all);
        site.assert_undisturbed();
    });
}

#[test]
fn a_process_with_another_timeout_or_no_backend_in_common_is_refused() {
    over(SHM_AND_TCP, |site| {
        let all = site.found(["a", "b", "c"]);
        assert_refused(site, "d", &[("ALLHANDS_PEER_TIMEOUT", "7s")], &["7s", "10s", "ALLHANDS_PEER_TIMEOUT"]);
        let other = if site.backend == "tcp" { "shm" } else { "tcp" };
        assert_refused(site, "d", &[("ALLHANDS_TRANSPORTS", other)], &["shm", "tcp", "ALLHANDS_TRANSPORTS"]);
        site.settle(&all);
        site.assert_undisturbed();
    });
}

#[test]
fn a_process_with_a_wrong_secret_is_refused_and_founds_no_cluster_of_its_own() {
    over(SHM_AND_TCP, |site| {
        let all = site.found(["a", "b", "c"]);
        assert_refused(site, "d", &[("ALLHANDS_SECRET", "another"), ("ALLHANDS_MIN_SIZE", "1")], &["secret"]);
        site.settle(&all);
        assert_eq!(all.map(|id| site.count(id, "failed ")), [0; 3]);
    });
}

#[test]
fn two_clusters_that_share_seeds_name_each_other_and_never_merge() {
    over(SHM_AND_TCP, |site| {
        site.set(SHORT_TIMEOUT);
        site.clusters = 2;
        let first = site.found(["a", "b"]);
        // These know only each other, but the first two have them among their seeds.
        site.set(("ALLHANDS_SEEDS", format!("{},{}", site.address(2), site.address(3))));
        // If those called, these would join them.
        first.iter().for_each(|&id| site.stop(id));
        let second = [site.start("c", 2), site.start("d", 3)];
        site.settle(&second);
        first.iter().for_each(|&id| site.signal(id, Signal::CONT));

        let [ours, theirs] = [first[0], second[0]].map(|id| {
            let line = site.await_line(id, "two clusters never merge");
            assert_contains(&line, "ERROR");
            Vec::from_iter(line.split(" is in ").skip(1).map(|rest| rest.split([',', ';']).next().unwrap().to_owned()))
        });
        assert!(ours[0] != ours[1] && [&ours[0], &ours[1]] == [&theirs[1], &theirs[0]], "{ours:?} and {theirs:?}");
        site.settle(&first);
        site.settle(&second);
    });
}
