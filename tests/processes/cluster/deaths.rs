//! A process dies in the middle of the founding, of an `advance`, or of a `hand_over`.

use std::{thread, time::Duration};

use rustix::process::Signal;

use super::{
    SHM_AND_TCP,
    program::{BALLAST, FIRST_ORDER},
    site::over,
};
use crate::{BACKENDS, MIB_OF_WORDS};

const NAMES: [&str; 3] = ["a", "b", "c"];

#[test]
fn a_founding_outlasts_the_death_of_any_founder_as_the_last_arrives() {
    // The first gathers the others. That takes a few milliseconds from when the last listens.
    for victim in [0, 0, 0, 0, 1, 2] {
        over(SHM_AND_TCP, |site| {
            let mut all = [0, 1, 2].map(|place| (site.start(NAMES[place], place), site.await_port(place)).0);
            thread::sleep(Duration::from_micros(fastrand::u64(..6000)));
            site.kill(all[victim]);
            all[victim] = site.start(NAMES[victim], victim);
            site.settle(&all);
        });
    }
}

#[test]
fn a_founding_outlasts_a_founder_that_dies_with_only_some_of_its_pledges() {
    over(SHM_AND_TCP, |site| {
        site.set(("ALLHANDS_PEER_TIMEOUT", "1s"));
        // So that none waits for a seed that is stopped.
        site.set(("ALLHANDS_SEEDS", site.address(0)));
        let a = site.start("a", 0);
        site.await_port(0);
        let b = site.start("b", 1);
        site.await_line(b, "fewer than min_size = 3 have met");
        site.stop(b);
        let c = site.start("c", 2);
        site.await_port(2);
        // Nothing shows a pledge. The founder waits 300 ms for that of `b`.
        thread::sleep(Duration::from_millis(100));
        site.kill(a);
        site.signal(b, Signal::CONT);
        let a = site.start("a", 0);
        site.settle(&[a, b, c]);
    });
}

#[test]
fn the_survivors_agree_on_a_step_whose_member_dies_before_during_or_after_its_vote() {
    over(BACKENDS, |site| {
        let mut all = site.found(NAMES).to_vec();
        // One that comes back is last, so each place has its turn.
        for (place, moment) in
            [0, 1, 2].into_iter().flat_map(|place| ["before", "during", "after"].map(|it| (place, it)))
        {
            site.hold(&all);
            let victim = all.remove(place);
            site.expect_exit(victim);
            if moment == "after" {
                let before = site.count(all[0], "due") + site.count(all[1], "due");
                site.go(&[victim]);
                site.until("it has voted", |site| site.count(all[0], "due") + site.count(all[1], "due") > before);
            } else {
                site.go(&all);
            }
            if moment == "during" {
                site.tell(victim, "die_in_advance");
                site.go(&[victim]);
                site.await_death(victim);
            } else {
                site.kill(victim);
            }
            if moment == "after" {
                site.go(&all);
            }
            site.settle(&all);
            let name = site.name(victim);
            all.push(site.start(&name, NAMES.iter().position(|&it| it == name).unwrap()));
            site.settle(&all);
        }
    });
}

#[test]
fn a_hand_over_is_done_again_when_a_holder_or_a_newcomer_dies_in_it() {
    over(BACKENDS, |site| {
        site.set((BALLAST, MIB_OF_WORDS));
        let [a, b, c] = site.found(NAMES);
        let doomed = site.start_with("d", 3, &[(FIRST_ORDER, "die_in_hand_over")]);
        site.await_death(doomed);
        site.settle(&[a, b, c]);

        // The leader, which has a third of the state to send.
        site.expect_exit(a);
        site.tell(a, "die_in_hand_over");
        let d = site.start("d", 3);
        site.await_death(a);
        site.settle(&[b, c, d]);
        assert!(site.count(d, " newcomer") >= 2, "the first `hand_over` has counted");
    });
}
