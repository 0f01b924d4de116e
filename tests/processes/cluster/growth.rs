//! Many members come at once, and leave at once.

use std::time::Instant;

use super::{
    program::PLAIN,
    site::{Site, over},
};
use crate::BACKENDS;

fn grow_and_shrink(site: &mut Site, size: usize) {
    site.set((PLAIN, ""));
    let (founders, began) = (site.found(["m0", "m1", "m2"]), Instant::now());
    let newcomers = Vec::from_iter((3..size).map(|place| site.start(&format!("m{place}"), place)));
    site.settle(&[&founders, &newcomers[..]].concat());
    let (growing, epochs, began) = (began.elapsed(), site.count(founders[0], "epoch "), Instant::now());
    site.leave(&newcomers);
    site.settle(&founders);
    let shrinking = began.elapsed();
    eprintln!(
        "over {}: to {size} members in {growing:.1?} and {epochs} epochs, and back in {shrinking:.1?}",
        site.backend
    );
    site.assert_undisturbed();
}

#[test]
fn a_dozen_arrive_at_once_and_leave_at_once() {
    over(BACKENDS, |site| grow_and_shrink(site, 15));
}

mod scale {
    use super::*;

    #[test]
    #[ignore = "takes all cores"]
    fn a_cluster_grows_from_three_members_to_two_hundred_and_back() {
        ["shm", "tcp"].into_iter().for_each(|backend| over(&[backend], |site| grow_and_shrink(site, 200)));
    }
}
