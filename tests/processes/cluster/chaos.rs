//! Random troubles overlap, and the cluster is whole again after each round. `SOAK=10m` makes each test last that long.

use std::{
    env, thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;

use super::{
    network::{network, on_hosts},
    site::{Id, Site, over},
};
use crate::BACKENDS;

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
/// Any more could rightly leave no member with the state: two can halve its holders twice, and two more kill them.
const TROUBLES_PER_ROUND: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(1);

fn in_rounds(site: &mut Site, seconds: u64, round: impl Fn(&mut Site, &mut [Id; 5])) {
    let length = env::var("SOAK").map_or(Duration::from_secs(seconds), |it| humantime::parse_duration(&it).unwrap());
    let (mut all, began, mut rounds) = (site.found(NAMES), Instant::now(), Vec::new());
    while rounds.is_empty() || began.elapsed() < length {
        let began = Instant::now();
        round(site, &mut all);
        site.settle(&all);
        rounds.push(began.elapsed());
    }
    rounds.sort_unstable();
    let (count, median, longest) = (rounds.len(), rounds[rounds.len() / 2], rounds[rounds.len() - 1]);
    eprintln!("over {}: {count} rounds, the median of {median:.1?} and the longest of {longest:.1?}", site.backend);
}

fn shuffled_places() -> [usize; 5] {
    let mut places = [0, 1, 2, 3, 4];
    fastrand::shuffle(&mut places);
    places
}

#[test]
fn members_that_die_and_leave_at_nearly_the_same_time_leave_one_history() {
    over(BACKENDS, |site| {
        in_rounds(site, 1, |site, all| {
            let mut leavers = Vec::new();
            for &place in &shuffled_places()[..TROUBLES_PER_ROUND] {
                thread::sleep(Duration::from_micros(fastrand::u64(..6000)));
                if fastrand::bool() {
                    site.begin_leaving(all[place]);
                    leavers.push(place);
                } else {
                    site.kill(all[place]);
                    all[place] = site.start(NAMES[place], place);
                }
            }
            for place in leavers {
                site.await_leaving(all[place]);
                all[place] = site.start(NAMES[place], place);
            }
        });
    });
}

fn heal(site: &mut Site, all: &[Id]) {
    site.network.iter().for_each(|network| network.heal());
    all.iter().for_each(|&id| site.signal(id, Signal::CONT));
}

fn outlast(site: &mut Site, troubles: &[&str]) {
    site.set(("ALLHANDS_PEER_TIMEOUT", humantime::format_duration(TIMEOUT)));
    in_rounds(site, 8, |site, all| {
        for _ in 0..TROUBLES_PER_ROUND {
            let (trouble, [place, other, ..]) = (*fastrand::choice(troubles).unwrap(), shuffled_places());
            println!("over {}: {trouble} {} {}", site.backend, NAMES[place], NAMES[other]);
            match trouble {
                "restart" => {
                    site.kill(all[place]);
                    all[place] = site.start(NAMES[place], place);
                }
                "stop" => site.stop(all[place]),
                "part one" => network(site).move_to(fastrand::usize(1..3), &[place]),
                "part two" => network(site).move_to(fastrand::usize(1..3), &[place, other]),
                "isolate" => network(site).isolate(&[place, other]),
                _ => heal(site, all),
            }
            // The next comes at once, or about when this one is noticed and dealt with.
            thread::sleep(TIMEOUT.mul_f64(if fastrand::bool() { 0.0 } else { 0.9 + fastrand::f64() / 2.0 }));
        }
        heal(site, all);
    });
}

#[test]
#[ignore = "waits out many timeouts"]
fn restarts_and_pauses_at_random_leave_one_history() {
    over(BACKENDS, |site| outlast(site, &["restart", "stop", "stop", "heal"]));
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn restarts_pauses_and_partitions_at_random_leave_one_history() {
    on_hosts(NAMES.len(), |site| outlast(site, &["restart", "stop", "part one", "part two", "isolate", "heal"]));
}
