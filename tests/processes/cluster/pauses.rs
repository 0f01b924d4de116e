//! Members stop for longer than the timeout.

use rustix::process::Signal;

use super::{SHM_AND_TCP, SHORT_TIMEOUT, site::over};
use crate::{BACKENDS, assert_contains};

#[test]
fn a_member_that_was_paused_comes_back_as_a_newcomer_and_nothing_that_it_sends_or_writes_counts() {
    over(BACKENDS, |site| {
        site.set(SHORT_TIMEOUT);
        let all @ [a, b, c] = site.found(["a", "b", "c"]);
        site.tell(a, "pause");
        site.await_stop(a);
        site.settle(&[b, c]);
        site.signal(a, Signal::CONT);
        site.settle(&all);
        assert_eq!(all.map(|id| site.returns(id)), [1, 0, 0]);
        assert_contains(site.lines(a, "epoch ").last().unwrap(), "b,c,a newcomer");
    });
}

#[test]
fn a_paused_member_whose_name_has_been_taken_is_refused_when_it_wakes() {
    over(SHM_AND_TCP, |site| {
        site.set(SHORT_TIMEOUT);
        let [a, b, old] = site.found(["a", "b", "c"]);
        site.stop(old);
        let new = site.start("c", 3);
        site.settle(&[a, b, new]);
        site.signal(old, Signal::CONT);
        let error = site.await_error(old);
        assert_contains(&error, "Refused");
        assert_contains(&error, &format!("the process at {} has the name `c`", site.address(3)));
        site.settle(&[a, b, new]);
    });
}

#[test]
fn a_member_without_a_majority_goes_on_once_the_others_are_declared_to_have_exited() {
    over(BACKENDS, |site| {
        site.set(SHORT_TIMEOUT);
        let all @ [a, b, c] = site.found(["a", "b", "c"]);
        site.hold(&all);
        site.stop(a);
        site.stop(b);
        site.go(&[c]);
        assert_contains(&site.await_line(c, "has no majority of the 3 members"), "`declare_exited`");
        site.tell(c, "declare_exited nobody");
        site.await_line(c, "the cluster has no member `nobody`");
        site.tell(c, "declare_exited a");
        site.tell(c, "declare_exited b");
        site.settle(&[c]);
        assert_eq!(site.returns(c), 0);
    });
}
