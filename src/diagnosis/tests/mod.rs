mod cluster;

use std::time::Duration;

use super::Diagnosis;
use crate::{
    Rank,
    memory::ElementType,
    wire::{
        CallId, Collective, Departure, ScopeId, Signature,
        report::{Answer, Pending, Report, ScopeName, Survey, Unmatched, Work},
    },
};

const ROOT: ScopeId = ScopeId { low: 0, high: 0 };
const NAMED: ScopeId = ScopeId { low: 1, high: 0 };
const BARRIER: Work =
    Work::Collective { order: 4, signature: Signature { collective: Collective::Barrier, element: ElementType(0) } };

fn recv(from: Rank, tag: u64) -> Work {
    Work::Receive { from: Some(from), tag: Some(tag) }
}

fn stuck_in(works: &[Work], change: impl FnOnce(&mut Report)) -> Answer {
    let age = Duration::from_secs(31);
    let pending =
        works.iter().zip(0..).map(|(&work, serial)| Pending { work, scope: ROOT, serial, done: 0, total: None, age });
    let mut report = Report { pending: pending.collect(), host: "node".into(), ..Report::default() };
    change(&mut report);
    Answer::Reported { report, stuck: (0..works.len() as u64).collect() }
}

fn waits(work: Work) -> Answer {
    stuck_in(&[work], |_| {})
}

fn of_job(answers: Vec<Answer>) -> Diagnosis {
    Diagnosis::new(Survey { answers, roll: None })
}

fn job(size: usize, answer: impl Fn(Rank) -> Answer) -> Diagnosis {
    of_job((0..size).map(answer).collect())
}

#[track_caller]
fn assert_opens(diagnosis: &Diagnosis, opening: &str) {
    let text = diagnosis.to_string();
    assert!(text.starts_with(opening), "{text}");
    assert!(text.lines().count() <= 40 && text.lines().all(|line| line.len() <= 160), "{text}");
}

#[test]
fn a_ring_of_waits_is_a_cycle_and_folds_into_one_line() {
    let diagnosis = job(400, |rank| waits(recv((rank + 399) % 400, rank as u64)));
    assert_opens(&diagnosis, "There is a wait cycle: rank 0 -> rank 399 -> rank 398 -> ");
    assert!(diagnosis.to_string().contains("ranks 0-399: recv from the previous rank, for 31.0 s"), "{diagnosis}");
}

#[test]
fn the_shortest_cycle_goes_through_a_collective() {
    assert_opens(
        &job(400, |rank| waits(if rank == 201 { recv(200, 7) } else { BARRIER })),
        "There is a wait cycle: rank 200 -> rank 201 -> rank 200.\n  \
         Rank 200 waits in barrier (call 4), which rank 201 has not called.\n  \
         Rank 201 waits in recv from rank 200 with tag 7.\n  \
         Ranks 0-199, 202-399 wait for these.\n",
    );
}

#[test]
fn the_rank_that_all_wait_for_is_named_with_what_it_does_instead() {
    let from_anyone = Work::Receive { from: None, tag: Some(9) };
    assert_opens(
        &job(400, |rank| waits(if rank == 17 { from_anyone } else { BARRIER })),
        "Ranks 0-16, 18-399 wait for rank 17.\n  Rank 17 has not called barrier (call 4).\n  \
         Rank 17 is in recv from any rank with tag 9 instead.\n",
    );
    assert_opens(
        &job(400, |rank| if rank == 0 { stuck_in(&[], |_| {}) } else { waits(recv(rank - 1, 0)) }),
        "Ranks 1-399 wait for rank 0.\n  Rank 1 is in recv from rank 0 with tag 0.\n  Rank 0 has no operation pending",
    );
}

#[test]
fn a_call_that_has_ended_counts_as_made_unless_its_key_is_in_use_again() {
    let has_ended = |report: &mut Report| report.ended.push(CallId { scope: ROOT, order: 4 });
    assert_opens(&of_job(vec![waits(BARRIER), stuck_in(&[], has_ended)]), "No rank waits for a particular");
    assert_opens(&of_job(vec![stuck_in(&[BARRIER], has_ended), stuck_in(&[], has_ended)]), "Rank 0 waits for rank 1.");
}

#[test]
fn a_message_that_differs_in_one_way_nearly_matches() {
    let holding = |source, tag, scope| {
        let receiver =
            stuck_in(&[recv(1, 7)], |report| report.unmatched.push(Unmatched { source, tag, scope, len: 8 }));
        let sender = stuck_in(&[], |report| report.scopes.push(ScopeName { scope: NAMED, name: "\"loads\"".into() }));
        of_job(vec![receiver, sender.clone(), sender])
    };
    let opening = "Rank 0 waits in recv from rank 1 with tag 7. A message that nearly matches has come, but it";
    assert_opens(&holding(1, 8, ROOT), &format!("{opening} has tag 8.\n"));
    assert_opens(&holding(1, 7, NAMED), &format!("{opening} is in scope \"loads\".\n"));
    assert!(holding(2, 7, ROOT).to_string().contains(&format!("\n{opening} is from rank 2.\n")));
    assert!(!holding(2, 8, ROOT).to_string().contains("nearly"));
}

#[test]
fn ranks_that_do_not_answer_come_first_and_those_that_failed_last() {
    let answer = |rank| match rank {
        2 | 3 => Answer::Silent { why: "nothing came".into() },
        5 => Answer::Departed { how: Departure::Failed },
        _ => waits(BARRIER),
    };
    let opening = "Ranks 2-3 do not answer (nothing came): stopped, or out of reach. Ranks 0-1, 4 wait for them.\nRank 5 has failed.\n";
    assert_opens(&job(6, answer), opening);
}

#[test]
fn operations_that_move_make_no_cycle() {
    let moving = |rank| match waits(recv(1 - rank, 0)) {
        Answer::Reported { report, .. } => Answer::Reported { report, stuck: Vec::new() },
        other => other,
    };
    assert_opens(&job(2, moving), "No operation is stuck.\n");
}

#[test]
fn any_tangle_fits_a_screen_even_with_ranks_that_do_not_exist() {
    for seed in 0..20 {
        let answer = |rank| {
            let mut random = fastrand::Rng::with_seed(seed << 16 | rank as u64);
            let works = Vec::from_iter((0..random.usize(..4)).map(|_| recv(random.usize(..410), random.u64(..))));
            let message = Unmatched { source: random.usize(..410), tag: random.u64(..), scope: ROOT, len: rank };
            stuck_in(&works, |report| report.unmatched.push(message))
        };
        let diagnosis = job(400, answer);
        assert!(diagnosis.to_string().lines().count() <= 50, "{diagnosis}");
        assert!(diagnosis.to_dot().ends_with('}'));
    }
}

#[test]
fn a_scopes_name_stays_text_in_dot_and_json() {
    let name = r#""a\"]; b\N &lt;""#;
    let named = |report: &mut Report| {
        report.pending[0].scope = NAMED;
        report.scopes.push(ScopeName { scope: NAMED, name: name.into() });
    };
    let diagnosis = of_job(vec![stuck_in(&[recv(1, 0)], named), stuck_in(&[], |_| {})]);
    let edge = r#"  0 -> 1 [label="recv from rank 1 with tag 0 in scope \"a\\\"]; b\\N &amp;lt;\""];"#;
    assert!(diagnosis.to_dot().lines().any(|line| line == edge), "{}", diagnosis.to_dot());
    #[cfg(feature = "cli")]
    assert_eq!(diagnosis.to_json().parse::<serde_json::Value>().unwrap()["ranks"][0]["pending"][0]["scope"], name);
}

#[test]
fn the_largest_counts_that_ranks_can_claim_add_up() {
    let diagnosis = job(2, |_| stuck_in(&[], |report| report.unmatched_count = usize::MAX));
    assert!(diagnosis.to_string().contains("36893488147419103230 newer ones"), "{diagnosis}");
}
