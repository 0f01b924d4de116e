//! A newcomer, or the member that admits it, fails halfway.

use rustix::process::Signal;

use super::{
    SHORT_TIMEOUT,
    site::{Id, Site, over},
};
use crate::BACKENDS;

/// Returns a process that has its links, and that the members will admit when they are told to `go`.
fn propose(site: &mut Site, members: &[Id], name: &str) -> Id {
    site.hold(members);
    let (before, newcomer) = (site.count(members[0], "due"), site.start(name, 3));
    site.until("the newcomer is ready", |site| site.count(members[0], "due") > before);
    newcomer
}

#[test]
fn a_newcomer_that_dies_while_it_is_admitted_leaves_its_name_free() {
    over(BACKENDS, |site| {
        let members @ [a, b, c] = site.found(["a", "b", "c"]);
        for is_noticed_first in [true, false] {
            let doomed = propose(site, &members, "d");
            if !is_noticed_first {
                site.stop(doomed);
                site.go(&members);
                site.await_line(a, "a,b,c,d");
            }
            site.kill(doomed);
            if is_noticed_first {
                site.go(&members);
            }
            site.settle(&members);
        }
        let d = site.start("d", 3);
        site.settle(&[a, b, c, d]);
    });
}

#[test]
fn a_newcomer_that_hangs_while_it_is_admitted_is_put_out_and_joins_when_it_wakes() {
    over(BACKENDS, |site| {
        site.set(SHORT_TIMEOUT);
        let members @ [a, b, c] = site.found(["a", "b", "c"]);
        let d = propose(site, &members, "d");
        site.stop(d);
        site.go(&members);
        // The step that was held, and one that has had to wait for the newcomer to be put out.
        site.settle(&members);
        site.settle(&members);
        site.signal(d, Signal::CONT);
        site.settle(&[a, b, c, d]);
    });
}

#[test]
fn a_newcomer_joins_though_the_member_that_proposed_it_dies() {
    over(BACKENDS, |site| {
        let members @ [a, b, c] = site.found(["a", "b", "c"]);
        let d = propose(site, &members, "d");
        site.go(&[b, c]);
        site.kill(a);
        site.settle(&[b, c, d]);
    });
}
