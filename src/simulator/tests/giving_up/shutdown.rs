//! Shutting down while the other ranks' programs do nothing.

use std::cell::Cell;

use futures::StreamExt;
use tokio::sync::watch;

use super::*;

const TIMEOUT: Option<Duration> = Some(Duration::from_secs(2));

#[test]
fn a_shutdown_ends_whatever_is_left_and_delivers_each_send_that_has_resolved() {
    for_random_sizes(0..200, 2..=4, |seed, size, random| {
        let (has_left, left_behind) = (&watch::Sender::new(false), random.u8(..));
        let has_resolved = Cell::new(false);
        Simulation { shutdown_timeout: TIMEOUT, ..Simulation::new(seed, size) }.run(&async |world| {
            let _window = world.window::<u8>(1).await.unwrap();
            if world.rank() > 0 {
                let _request = world.request::<u8>(0, 0, "");
                has_left.subscribe().wait_for(|&has_left| has_left).await.unwrap();
                return assert!(world.rank() > 1 || world.recv(0, 1).await.is_ok() == has_resolved.get());
            }
            let _held = world.requests::<u8>(0).next().await;
            let leaves = |thing: u8| left_behind >> thing & 1 == 1;
            leaves(0).then(|| drop(world.send(1, 0, vec![0u8; 5 << 20])));
            leaves(1).then(|| drop(world.barrier()));
            leaves(2).then(|| drop(world.scope("dropped").agree(true)));
            let held = [
                leaves(3).then(|| world.scope("held").barrier()),
                leaves(4).then(|| world.send(1, 0, vec![0u8; 5 << 20])),
            ];
            let agreement = leaves(5).then(|| world.agree(true));
            let small = world.send(1, 1, 1u8);
            world.shutdown().await.unwrap();
            for operation in held.into_iter().flatten() {
                assert_eq!(operation.await.unwrap_err().kind(), ErrorKind::Closed);
            }
            assert!(agreement.is_none() || agreement.unwrap().await.is_err());
            has_resolved.set(small.await.is_ok());
            has_left.send_replace(true);
        });
    });
}
