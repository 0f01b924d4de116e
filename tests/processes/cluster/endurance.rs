//! Members are killed and restarted under load, and the one that survives throughout holds no more for it.

use std::{env, time::Instant};

use super::{
    program::BALLAST,
    site::{Id, Site, over},
};
use crate::{BACKENDS, DEADLINE};

const NAMES: [&str; 4] = ["survivor", "victim-01", "victim-02", "victim-03"];

/// What a member reports, and by how much each may grow. Allocators keep some, and a log's thread starts late.
const HOLDINGS: [(&str, usize); 7] = [
    ("KiB of heap", 32),
    ("KiB of private memory", 8 << 10),
    ("KiB of arena", 0),
    ("KiB of address space", 256 << 10),
    ("mappings", 12),
    ("descriptors", 0),
    ("threads", 1),
];

fn holdings(site: &mut Site, id: Id) -> Vec<usize> {
    let before = site.count(id, "holdings ");
    site.tell(id, "measure");
    site.until("it has measured", |site| site.count(id, "holdings ") > before);
    site.lines(id, "holdings ")[before].split(' ').skip(1).map(|figure| figure.parse().unwrap()).collect()
}

/// Some are killed together, and some before they have joined or been given the state.
fn kill_and_restart(site: &mut Site, all: &mut [Id; 4], kills: usize) {
    for _ in 0..kills {
        let place = fastrand::usize(1..all.len());
        site.kill(all[place]);
        all[place] = site.start(NAMES[place], place);
        if fastrand::u8(..3) > 0 {
            site.settle(all);
        }
    }
    site.settle(all);
}

fn endure(site: &mut Site, kills: usize) {
    // Long enough to be lent from the arena.
    site.set((BALLAST, 40_000));
    let (mut all, began) = (site.found(NAMES), Instant::now());
    kill_and_restart(site, &mut all, kills / 5);
    site.hold(&all);
    let early = holdings(site, all[0]);
    let mut limits = Vec::from_iter(early.iter().zip(HOLDINGS).map(|(early, (_, growth))| early + growth));
    if site.backend == "ofi" {
        // It keeps as many packets as it has had under way at once, which a later step may raise to one a link.
        limits[0] += 3 * 65;
    }
    site.go(&all);
    kill_and_restart(site, &mut all, kills - kills / 5);
    let (took, steps) = (began.elapsed(), site.last_step(all[0]).unwrap().number);
    site.hold(&all);

    // Idle connections close within a second, and links give back their buffers.
    let is_flat = |late: &[usize]| late.iter().zip(&limits).all(|(late, limit)| late <= limit);
    let (mut late, held) = (holdings(site, all[0]), Instant::now());
    while !is_flat(&late) && held.elapsed() < DEADLINE / 8 {
        late = holdings(site, all[0]);
    }
    let figures =
        HOLDINGS.iter().zip(&early).zip(&late).map(|(((what, _), early), late)| format!("{early} to {late} {what}"));
    let figures = Vec::from_iter(figures).join(", ");
    eprintln!("over {}: {kills} kills and {steps} steps in {took:.1?}; after the first fifth, {figures}", site.backend);
    assert!(is_flat(&late), "{figures}");
    assert_eq!(site.returns(all[0]), 0);
}

#[test]
fn thirty_kills_and_restarts_bring_no_wrong_result_and_leave_nothing_behind() {
    over(BACKENDS, |site| endure(site, 30));
}

mod scale {
    use super::*;

    /// `ALLHANDS_TEST_KILLS` is the number for each backend.
    #[test]
    #[ignore = "takes all cores"]
    fn two_thousand_kills_and_restarts_bring_no_wrong_result_and_leave_nothing_behind() {
        let kills =
            env::var("ALLHANDS_TEST_KILLS").map_or(2000usize.div_ceil(BACKENDS.len()), |it| it.parse().unwrap());
        over(BACKENDS, |site| endure(site, kills));
    }
}
