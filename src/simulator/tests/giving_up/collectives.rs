//! Collectives and agreements that are given up.

use std::collections::BTreeMap;

use futures::future::join_all;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Right,
    CalledOff,
    /// A timeout is a drop too if the ranks are slow to answer, as when this thread is kept from its core.
    TimedOut,
    Revoked,
    Dropped,
    Detached,
    Failed,
}

const CALLS: usize = 5;

/// Each call has data of its own, so a result that mixes two is not the reference's.
#[test]
fn each_collective_has_one_outcome_on_all_ranks_however_it_is_given_up() {
    for_schedules(1500, |schedule| {
        let mut plan = schedule.random([0; 3]);
        let (tasks, at_once) = (plan.usize(1..=2), [1, 1, 2, CALLS][plan.usize(..4)]);
        let (reuses_key, is_in_subgroup, kinds) = (plan.bool(), plan.u8(..4) == 0, [GENTLE, ALL][plan.usize(..2)]);
        let outcomes = RefCell::new(BTreeMap::<_, Vec<_>>::new());
        let call = async |world: &Communicator, scope: &Communicator, task: usize, number: usize| {
            let mut own = schedule.random([1 + world.rank(), task, number]);
            let gives_up = number < CALLS - 1 && own.usize(..world.size()) == 0;
            let patience = if gives_up { Patience::random(&mut own, kinds) } else { Patience::Endless };
            let scope = with_patience(&if reuses_key { world.scope(task) } else { scope.clone() }, patience);
            let mut case = random_case(&mut schedule.random([0, task, number]), world.size());
            case.len = case.len.min(257);
            let outcome = match case.attempt(&scope, number, patience).await {
                Ok(true) => Outcome::Right,
                Ok(false) if matches!(patience, Patience::Detaches(_)) => Outcome::Detached,
                Ok(false) => Outcome::Dropped,
                Err(error) if error.kind() == ErrorKind::Cancelled => Outcome::CalledOff,
                Err(error) if error.kind() == ErrorKind::Timeout => Outcome::TimedOut,
                Err(error) if error.kind() == ErrorKind::Revoked && schedule.victim.is_none() => Outcome::Revoked,
                Err(error) => (schedule.excuse(&error), Outcome::Failed).1,
            };
            outcomes.borrow_mut().entry((task, number)).or_default().push(outcome);
        };
        schedule.simulation.run(&async |whole| {
            let world =
                if is_in_subgroup { whole.split(0, whole.size() - whole.rank()).await } else { Ok(whole.clone()) };
            let Ok(world) = world.inspect_err(|error| schedule.excuse(error)) else { return };
            let task = async |task| {
                let (scope, mut own) = (world.scope(task), schedule.random([1 + world.rank(), task, CALLS]));
                for numbers in Vec::from_iter(0..CALLS).chunks(at_once) {
                    pause(&mut own).await;
                    join_all(numbers.iter().map(|&number| call(&world, &scope, task, number))).await;
                }
            };
            join_all((0..tasks).map(task)).await;
            // Whatever became of those scopes, this one goes on. Nobody leaves while another's calls are undecided.
            let _ = world.barrier().await.inspect_err(|error| schedule.excuse(error));
        });
        for task in 0..tasks {
            let outcomes = outcomes.borrow();
            check(&Vec::from_iter(outcomes.range((task, 0)..(task, CALLS)).map(|(_, it)| &it[..])), at_once);
        }
    });
}

/// `calls` has the outcomes on all ranks of each call of one scope. So many were under way `at_once`.
fn check(calls: &[&[Outcome]], at_once: usize) {
    use Outcome::*;
    let has = |number: usize, wanted: &[Outcome]| calls[number].iter().any(|outcome| wanted.contains(outcome));
    let may_be_too_late =
        (0..calls.len()).any(|number| has(number, &[Dropped, TimedOut]) && !has(number, &[CalledOff]));
    for number in 0..calls.len() {
        assert!(!has(number, &[Right]) || !has(number, &[CalledOff, Revoked]), "ranks differ on {number}: {calls:?}");
        assert!(!has(number, &[Revoked]) || may_be_too_late, "call {number} is revoked for no cause: {calls:?}");
        let mut later = (number / at_once + 1) * at_once..calls.len();
        let is_too_late = has(number, &[Right]) && has(number, &[Dropped, TimedOut]);
        assert!(!is_too_late || !later.any(|later| has(later, &[Right])), "a rank is out of step: {calls:?}");
    }
    assert!(calls.len() < CALLS || !has(CALLS - 1, &[CalledOff]), "nobody gave the last call up: {calls:?}");
}

#[test]
fn a_loop_that_tries_again_succeeds_when_the_late_rank_comes() {
    for_schedules(300, |schedule| {
        let (mut plan, attempts) = (schedule.random([0; 3]), &tokio::sync::watch::Sender::new(0));
        let (late, reuses_key, drops) = (plan.usize(..schedule.size), plan.bool(), plan.bool());
        // A crash of the one who counts would leave the late rank waiting.
        Simulation::new(schedule.seed, schedule.size).run(&async |world| {
            let (scope, mut own) = (world.scope("step"), schedule.random([1 + world.rank(), 0, 0]));
            if world.rank() == late {
                attempts.subscribe().wait_for(|&attempts| attempts == schedule.size - 1).await.unwrap();
            }
            for step in 0..2u64 {
                for attempt in 0.. {
                    let is_hasty = world.rank() != late && step == 0 && attempt < 4;
                    let call = if reuses_key { world.scope("step") } else { scope.clone() }.allgather(step);
                    let outcome = match (is_hasty, drops) {
                        (true, true) => give_up_after(own.usize(..20), call).await,
                        (true, false) => Some((pause(&mut own).await, call.cancel().await).1),
                        (false, _) => Some(call.await),
                    };
                    // A dropped call runs until it is called off, and the late rank could yet finish it.
                    while is_hasty && attempt == 3 && world.stats().operations > 0 {
                        tokio::task::yield_now().await;
                    }
                    attempts.send_modify(|attempts| *attempts += usize::from(is_hasty && attempt == 3));
                    match outcome {
                        Some(Ok(steps)) => {
                            assert!(steps.iter().all(|other| *other == [step]));
                            break;
                        }
                        Some(Err(error)) => assert!(error.kind() == ErrorKind::Cancelled && attempt < 4, "{error}"),
                        None => {}
                    }
                }
            }
        });
    });
}

#[test]
fn agreements_that_are_given_up_and_called_again_never_split_the_job() {
    for_schedules(2000, |schedule| {
        let decisions = RefCell::new(BTreeMap::new());
        schedule.simulation.run(&async |mut world| {
            let (rank, mut own) = (world.rank(), schedule.random([1 + world.rank(), 0, 0]));
            for step in 0..3 {
                pause(&mut own).await;
                let vote = schedule.random([1 + rank, step, 1]).u8(..8) > 0;
                let decision = loop {
                    let patience =
                        Some(Patience::random(&mut own, ALL)).filter(|it| !matches!(it, Patience::Detaches(_)));
                    let (patience, caller) = (patience.unwrap_or(Patience::Endless), world.clone());
                    let outcome = match step {
                        1 => patience
                            .wait(caller.shrink())
                            .await
                            .map(|it| it.map(|it| (world = it, world.members().to_vec()).1)),
                        _ => patience
                            .wait(with_patience(&caller, patience).agree(vote))
                            .await
                            .map(|it| it.map(|it| vec![it.into()])),
                    };
                    match outcome {
                        Some(Ok(decision)) => break decision,
                        Some(Err(error)) => assert!(is_withdrawn(&error), "{error}"),
                        None => {}
                    }
                };
                let all_agree = (0..schedule.size).all(|rank| schedule.random([1 + rank, step, 1]).u8(..8) > 0);
                assert!(step == 1 || schedule.victim.is_some() || decision == [usize::from(all_agree)]);
                if Some(rank) != schedule.victim {
                    assert_eq!(*decisions.borrow_mut().entry(step).or_insert(decision.clone()), decision);
                }
            }
        });
    });
}
