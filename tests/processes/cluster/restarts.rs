//! Names and addresses come back, together or apart.

use rustix::process::Signal;

use super::{
    SHM_AND_TCP, SHORT_TIMEOUT,
    site::{SEEDS, over},
};
use crate::BACKENDS;

#[test]
fn the_state_outlasts_every_founder_several_times_over() {
    over(BACKENDS, |site| {
        let mut all = site.found(["a", "b", "c"]);
        for place in (0..3).cycle().take(9) {
            site.kill(all[place]);
            all[place] = site.start(&site.name(all[place]), place);
            site.settle(&all);
        }
    });
}

#[test]
fn one_survivor_is_enough_when_the_others_are_known_to_have_exited() {
    over(BACKENDS, |site| {
        let [a, b, c] = site.found(["a", "b", "c"]);
        site.kill(a);
        site.kill(b);
        site.settle(&[c]);
        let all = [site.start("a", 0), site.start("b", 1), c];
        site.settle(&all);
    });
}

#[test]
fn a_name_returns_at_another_address_and_an_address_under_another_name() {
    over(BACKENDS, |site| {
        let [a, b, c] = site.found(["a", "b", "c"]);
        site.kill(a);
        let a = site.start("a", 3);
        site.settle(&[a, b, c]);
        site.kill(b);
        let d = site.start("d", 1);
        site.settle(&[a, c, d]);
        // Two swap their addresses.
        site.kill(a);
        site.kill(d);
        let all = [site.start("a", 1), site.start("d", 3), c];
        site.settle(&all);
    });
}

#[test]
fn a_process_restarts_before_the_others_have_noticed_its_death() {
    over(SHM_AND_TCP, |site| {
        let mut all = site.found(["a", "b", "c"]);
        for place in [0, 2] {
            let others = Vec::from_iter(all.into_iter().filter(|&id| id != all[place]));
            others.iter().for_each(|&id| site.stop(id));
            site.kill(all[place]);
            all[place] = site.start(&site.name(all[place]), place);
            site.await_port(place);
            others.iter().for_each(|&id| site.signal(id, Signal::CONT));
            site.settle(&all);
        }
    });
}

#[test]
fn seeds_that_have_all_restarted_are_found_by_the_members_that_are_none() {
    over(SHM_AND_TCP, |site| {
        site.set(SHORT_TIMEOUT);
        let [a, b, c] = [("a", 0), ("b", 1), ("c", SEEDS)].map(|(name, place)| site.start(name, place));
        site.settle(&[a, b, c]);
        site.kill(a);
        site.kill(b);
        let all = [site.start("a", 0), site.start("b", 1), c];
        site.settle(&all);
    });
}
