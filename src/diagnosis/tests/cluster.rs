use super::*;
use crate::wire::{
    GroupId,
    cluster::StepId,
    report::{LinkState, Members, Roll, Seat},
};

const GROUP: GroupId = 77;
const AT: StepId = StepId { epoch: 3, step: 5 };
const ADVANCE: Work = Work::Collective {
    order: CallId::ADVANCE | AT.step,
    signature: Signature { collective: Collective::Advance, element: ElementType(0) },
};

fn seated(seat: Seat, works: &[Work]) -> Answer {
    stuck_in(works, |report| {
        report.pending.iter_mut().for_each(|pending| pending.scope = ROOT.within(GROUP));
        report.seat = Some(seat);
    })
}

fn seat(at: StepId, has_voted: bool) -> Seat {
    Seat::Member { at, group: GROUP + at.epoch - AT.epoch, has_voted, lacks: None }
}

fn member(works: &[Work]) -> Answer {
    seated(seat(AT, works.contains(&ADVANCE)), works)
}

/// The first three are no newcomers.
fn cluster(names: &[&str], answers: Vec<Answer>) -> Diagnosis {
    let names = names.iter().map(|&name| name.into()).collect();
    Diagnosis::new(Survey { answers, roll: Some(Roll { epoch: Some(AT.epoch), group: GROUP, holders: 3, names }) })
}

#[test]
fn all_that_have_not_called_advance_are_named_but_not_one_that_leaves() {
    let leaver = seated(seat(AT, true), &[]);
    let diagnosis = cluster(&["a", "b", "c", "d"], vec![member(&[ADVANCE]), member(&[]), leaver, member(&[])]);
    assert_opens(
        &diagnosis,
        "Member `a` waits in advance, which members `b`, `d` have not called.\nMember `a` waits for members `b`, `d`.\n",
    );
    let text = diagnosis.to_string();
    assert!(text.contains("Members of epoch 3:\n  member `a`: rank 0, process 0 on node\n"), "{text}");
    assert!(text.ends_with("member `d`: rank 3, process 0 on node, a newcomer"), "{text}");
}

#[test]
fn a_cycle_goes_through_advance() {
    assert_opens(
        &cluster(&["a", "b"], vec![member(&[ADVANCE]), member(&[recv(0, 7)])]),
        "Member `a` waits in advance, which member `b` has not called.\n\
         There is a wait cycle: member `a` -> member `b` -> member `a`.\n  \
         Member `a` waits in advance (step 5), which member `b` has not called.\n  \
         Member `b` waits in recv from member `a` with tag 7.\n",
    );
}

#[test]
fn a_member_that_is_further_on_is_not_waited_for() {
    let (next_step, next_epoch) = (seat(StepId { step: 6, ..AT }, false), seat(StepId { epoch: 4, step: 0 }, false));
    let diagnosis =
        cluster(&["a", "b", "c"], vec![member(&[ADVANCE]), seated(next_step, &[]), seated(next_epoch, &[])]);
    assert_opens(&diagnosis, "Member `c` is in epoch 4, unlike the member that was asked.\n\n");
}

#[test]
fn a_side_without_a_majority_says_whom_it_lacks_once_it_has_voted() {
    let side = |works: &[Work]| {
        let seat = Seat::Member { at: AT, group: GROUP, has_voted: !works.is_empty(), lacks: Some(vec![2, 1, 99]) };
        let gone = Answer::Departed { how: Departure::CutOff };
        cluster(&["a", "b", "c"], vec![seated(seat, works), gone.clone(), gone])
    };
    assert_opens(
        &side(&[ADVANCE]),
        "Member `a` waits on a side that has no majority of the 3 members without members `b`, `c`,",
    );
    assert_opens(&side(&[]), "No operation is stuck.\nMembers `b`, `c` have failed, or been cut off.\n");
}

#[test]
fn a_process_in_no_epoch_says_why() {
    for (seat, why) in [(Seat::Joining, "still waiting"), (Seat::PutOut, "put out"), (Seat::Left, "gone by `leave`")] {
        let roll = Some(Roll { names: vec!["a".into()], ..Roll::default() });
        let diagnosis = Diagnosis::new(Survey { answers: vec![seated(seat, &[])], roll });
        assert_opens(&diagnosis, &format!("Member `a` is in no epoch at present: {why}"));
    }
}

#[test]
fn processes_outside_the_epoch_are_neither_members_nor_anyone() {
    let diagnosis = cluster(&["a", "b", "b"], vec![member(&[recv(2, 7), recv(3, 7)]), member(&[])]);
    assert_opens(&diagnosis, "No member waits for a particular other");
    for peer in ["`b` (not in this epoch)", "a process that is not in this epoch"] {
        assert!(diagnosis.to_string().contains(&format!("member `a`: recv from {peer} with tag 7")), "{diagnosis}");
    }
    assert!(!diagnosis.to_dot().contains("->"));
    #[cfg(feature = "cli")]
    {
        let receive = &diagnosis.to_json().parse::<serde_json::Value>().unwrap()["ranks"][0]["pending"][0];
        assert!(receive["peer"].is_null() && receive["peer_name"] == "b" && receive["group"] == 0, "{receive}");
    }
}

#[test]
fn a_large_cluster_fits_a_screen() {
    let names = Vec::from_iter((0..400).map(|rank| format!("web-{rank}")));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let ring = cluster(&names, (0..400).map(|rank| member(&[recv((rank + 1) % 400, 0)])).collect());
    assert!(ring.to_string().contains("all 400 members: recv from the next member with tag 0"), "{ring}");
    assert_opens(
        &cluster(&names, (0..400).map(|rank| member(if rank == 17 { &[] } else { &[ADVANCE] })).collect()),
        "Members `web-0`, `web-1`, `web-2`, `web-3`, `web-4`, `web-5` and 393 more wait in advance, which member `web-17` has not called.",
    );
}

#[test]
fn a_members_name_stays_text() {
    let name = "é\"]; \\N &lt; rank 1\u{1b}[2J";
    let diagnosis = cluster(&["a", name], vec![member(&[recv(1, 0)]), member(&[])]);
    assert_opens(&diagnosis, "Member `a` waits for member `é\"]; \\N &lt; rank 1\u{fffd}[2J`.");
    let node = "  1 [label=\"é\\\"]; \\\\N &amp;lt; rank 1\u{fffd}[2J\", color=red];";
    assert!(diagnosis.to_dot().lines().any(|line| line == node), "{}", diagnosis.to_dot());
    #[cfg(feature = "cli")]
    {
        let json = diagnosis.to_json().parse::<serde_json::Value>().unwrap();
        assert!(json["ranks"][1]["name"] == name && json["conclusions"][0]["names"][0] == name && json["epoch"] == 3);
    }
}

#[test]
fn every_rank_of_a_report_is_renumbered() {
    let with = |rank| {
        let works = [
            Work::Send { to: rank, tag: 0 },
            recv(rank, 0),
            Work::Probe { from: Some(rank), tag: None },
            Work::Arrival { from: rank, tag: 0 },
            Work::Access { owner: rank },
        ];
        let seat = Seat::Member { at: AT, group: GROUP, has_voted: true, lacks: Some(vec![rank]) };
        let Answer::Reported { mut report, .. } = seated(seat, &works) else { unreachable!() };
        report.unmatched.push(Unmatched { source: rank, tag: 0, scope: ROOT, len: 0 });
        report.groups.push(Members { group: 1, ranks: vec![rank] });
        let (backend, max_msg_size, eager_size, fragment_size, credit) = Default::default();
        report.links.push(LinkState { peer: rank, backend, max_msg_size, eager_size, fragment_size, credit });
        report
    };
    let mut report = with(3_000_000_001);
    report.renumber(|rank| rank % 10);
    assert_eq!(report, with(1));
}

#[test]
fn a_roll_that_lacks_names_can_be_printed() {
    let diagnosis = cluster(&[], vec![member(&[ADVANCE]), member(&[recv(0, 0)]), member(&[recv(Rank::MAX, 0)])]);
    assert!(diagnosis.to_string().contains("There is a wait cycle"), "{diagnosis}");
    assert!(diagnosis.to_dot().ends_with('}'));
}
