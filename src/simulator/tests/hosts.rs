//! What crosses between hosts.

use std::cell::Cell;

use super::*;

/// Uneven, and interleaved.
const HOSTS: [usize; 7] = [0, 1, 0, 2, 0, 1, 0];

fn simulation(seed: u64) -> Simulation {
    let hosts = Some(Hosts { of_rank: HOSTS.into(), share_memory: true, are_oversubscribed: false });
    Simulation { hosts, ..Simulation::new(seed, HOSTS.len()) }
}

#[test]
fn split_by_host_groups_the_ranks_of_each() {
    for_seeds(0..10, |seed| {
        simulation(seed).run(&async |world| {
            let expected: Vec<_> = (0..HOSTS.len()).filter(|&rank| HOSTS[rank] == HOSTS[world.rank()]).collect();
            assert_eq!(world.split_by_host().await.unwrap().members(), expected);
        });
    });
}

#[test]
fn data_crosses_the_network_once_a_host() {
    const BYTES: usize = 24_000;
    // To each of two other hosts: the message, each of seven parts, and operands and then results.
    let copies =
        [(Verb::Broadcast, 2), (Verb::BroadcastInPlace, 2), (Verb::AllgatherInPlace, 14), (Verb::Allreduce, 4)];
    for_seeds(0..28, |seed| {
        let (verb, copies) = copies[seed as usize % 4];
        let crossed = Cell::new(0);
        simulation(seed).run(&async |world| {
            let root = seed as usize % HOSTS.len();
            Case { verb, root, len: BYTES / 4, ordered: false, shared: false }.check(&world).await.unwrap();
            let links = world.links().into_iter().filter(|link| HOSTS[link.peer] != HOSTS[world.rank()]);
            crossed.set(crossed.get() + links.map(|link| link.received.total() as usize).sum::<usize>());
        });
        // A broadcast of data announces its length.
        assert!((copies * BYTES..=copies * BYTES + 16).contains(&crossed.get()), "{verb:?}: {}", crossed.get());
    });
}

#[test]
fn a_sum_of_floats_has_the_same_bits_whether_or_not_the_ranks_share_cores() {
    for size in 3..=16 {
        let [apart, oversubscribed] = [false, true].map(|are_oversubscribed| {
            let hosts = Some(Hosts { of_rank: vec![0; size], share_memory: true, are_oversubscribed });
            let result = Cell::new([0; 32]);
            Simulation { hosts, cut_overs: Some(CutOvers::default()), ..Simulation::new(1, size) }.run(
                &async |world| {
                    let mut random = fastrand::Rng::with_seed(world.rank() as u64);
                    let operand = [(); 32].map(|()| (random.f32() - 0.5) * 10f32.powi(random.i32(0..4)));
                    result.set(world.allreduce(operand, crate::op::Sum).await.unwrap().map(f32::to_bits));
                },
            );
            result.get()
        });
        assert_eq!(apart, oversubscribed, "{size} ranks");
    }
}
