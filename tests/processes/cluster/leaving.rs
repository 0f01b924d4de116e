//! Members leave and others come, and no step or request fails.

use super::site::over;
use crate::BACKENDS;

#[test]
fn a_rolling_restart_by_leave_fails_no_step_or_request() {
    over(BACKENDS, |site| {
        let mut all = site.found(["a", "b", "c"]);
        for place in [0, 1, 2, 2, 1, 0] {
            site.leave(&[all[place]]);
            all[place] = site.start(&site.name(all[place]), place);
            site.settle(&all);
        }
        site.assert_undisturbed();
    });
}

#[test]
fn a_majority_leaves_at_once_while_another_arrives_and_then_all_do() {
    over(BACKENDS, |site| {
        let [a, b, c, d] = site.found(["a", "b", "c", "d"]);
        let e = site.start("e", 4);
        site.leave(&[a, b, d]);
        site.settle(&[c, e]);
        site.leave(&[c, e]);
        site.assert_undisturbed();
    });
}
