//! Jobs over TCP links whose connections keep breaking. One job in seven of the other tests is such a job too.

use std::cell::Cell;

use futures::future::try_join_all;

use super::*;

#[test]
fn messages_collectives_and_atomics_take_effect_once_through_breaks_at_any_byte() {
    let reconnections = Cell::new(0);
    for_seeds(0..150, |number| {
        let simulation = Simulation { has_silences: true, ..Simulation::new(7 * number + 6, 2 + number as usize % 4) };
        assert!(simulation.is_over_tcp());
        simulation.run(&async |world| {
            let (rank, size, seed) = (world.rank(), world.size(), simulation.seed);
            let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
            let (window, mut random) = (world.window::<u64>(1).await.unwrap(), Rng::with_seed(seed));
            for step in 0..4 {
                let message = |from, number| pattern(from, number, length(seed, from, number));
                let numbers = 3 * step..3 * step + 3;
                let sends = Vec::from_iter(numbers.clone().map(|number| world.send(next, 0, message(rank, number))));
                assert_eq!(window.fetch_add(next, 0, 1).await.unwrap(), step as u64);
                for number in numbers {
                    assert!(world.recv(previous, 0).await.unwrap().data == message(previous, number));
                }
                try_join_all(sends).await.unwrap();
                random_case(&mut random, size).check(&world).await.unwrap();
            }
            reconnections.update(|count| count + world.links().iter().map(|link| link.reconnections).sum::<u64>());
        });
    });
    assert!(reconnections.get() > 1000 || std::env::var_os("ALLHANDS_TEST_SEED").is_some(), "{reconnections:?}");
}
