//! Random troubles overlap, and the cluster is whole again after each round. `SOAK=10m` makes it last that long.

use std::{
    env, thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;

use super::{
    network::{network, on_hosts},
    site::{Id, Site},
};

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
/// Any more could rightly leave no member with the state: two can halve its holders twice, and two more kill them.
const TROUBLES_PER_ROUND: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(1);

fn disturb(site: &mut Site, all: &mut [Id; 5]) {
    let [host, other] = fastrand::choose_multiple(0..all.len(), 2)[..] else { unreachable!() };
    let [host, other] = if fastrand::bool() { [host, other] } else { [other, host] };
    let trouble = fastrand::choice(["restart", "stop", "part one", "part two", "isolate", "heal"]).unwrap();
    println!("{trouble}: {}, {}", NAMES[host], NAMES[other]);
    match trouble {
        "restart" => {
            site.kill(all[host]);
            all[host] = site.start(NAMES[host], host);
        }
        "stop" => site.stop(all[host]),
        "part one" => network(site).move_to(fastrand::usize(1..3), &[host]),
        "part two" => network(site).move_to(fastrand::usize(1..3), &[host, other]),
        "isolate" => network(site).isolate(&[host, other]),
        _ => heal(site, all),
    }
}

fn heal(site: &mut Site, all: &[Id]) {
    network(site).heal();
    all.iter().for_each(|&id| site.signal(id, Signal::CONT));
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn restarts_pauses_and_partitions_at_random_leave_one_history() {
    let length = env::var("SOAK").map_or(Duration::from_secs(10), |text| humantime::parse_duration(&text).unwrap());
    on_hosts(NAMES.len(), |site| {
        site.set(("ALLHANDS_PEER_TIMEOUT", humantime::format_duration(TIMEOUT)));
        let (mut all, began) = (site.found(NAMES), Instant::now());
        while began.elapsed() < length {
            for _ in 0..TROUBLES_PER_ROUND {
                disturb(site, &mut all);
                // The next comes at once, or about when this one is noticed and dealt with.
                thread::sleep(TIMEOUT.mul_f64(if fastrand::bool() { 0.0 } else { 0.9 + fastrand::f64() / 2.0 }));
            }
            heal(site, &all);
            let healed = Instant::now();
            site.settle(&all);
            println!("whole again after {:.1?}", healed.elapsed());
        }
    });
}
