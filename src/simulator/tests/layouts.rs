//! Layouts through every path and every algorithm.

use super::{
    reference::strided::{assert_holds, check_strided, scattered, values},
    *,
};

#[test]
fn the_two_ends_of_a_message_may_have_any_layouts_however_receives_are_dropped() {
    for_jobs(0..150, 2..=2, async |world, seed| {
        let (rank, mut random) = (world.rank(), Rng::with_seed(seed + world.rank() as u64));
        for number in 0..6 {
            let (other, len) = ((rank + number) % 2, length(seed, 0, number) / 2);
            let send = world.send(other, 0, scattered(random.usize(..5), &values(rank + number, len)));
            let due = values(other + number, len);
            loop {
                let (style, polls) = (random.usize(..6), [0, 2, 30, 3000][random.usize(..4)]);
                if style == 5 {
                    break assert!(world.recv_as::<u32>(other, 0).await.unwrap().data == due);
                }
                let receive = world.recv_into(other, 0, scattered(style, &vec![0; len]));
                if let Some(received) = give_up_after(polls, receive).await {
                    break assert_holds(received.unwrap().0, style, &due);
                }
            }
            send.await.unwrap();
        }
    });
}

#[test]
fn every_collective_over_layouts_equals_the_same_over_plain_buffers() {
    for_jobs(0..200, 1..=7, async |world, seed| {
        let size = world.size();
        let mut random = Rng::with_seed(seed);
        for _ in 0..4 {
            let Case { verb, len, .. } = random_case(&mut random, size);
            check_strided(&world, verb, len, random.usize(..35)).await.unwrap();
        }
    });
}
