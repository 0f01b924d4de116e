//! Sends and receives that are given up.

use futures::future::join;

use super::*;
use crate::Any;

const MESSAGES: usize = 6;

#[test]
fn a_message_arrives_once_and_in_order_unless_its_sender_is_told_that_it_was_withdrawn() {
    for_schedules(800, |schedule| {
        // By sender and number: whether it was delivered, if its sender learnt that; and what did arrive.
        let verdicts = RefCell::new(vec![[None; MESSAGES]; schedule.size]);
        let arrived = RefCell::new(vec![Vec::new(); schedule.size]);
        let message = |rank, number| pattern(rank, number, length(schedule.seed, rank, number).min(20_000));
        let distance = schedule.random([0; 3]).usize(..2);
        let send = async |world: &Communicator| -> Result<()> {
            let (rank, mut own) = (world.rank(), schedule.random([1 + world.rank(), 0, 0]));
            let to = (rank + distance) % world.size();
            for number in 0..MESSAGES {
                let patience = Patience::random(&mut own, ALL);
                let send = with_patience(world, patience).send(to, number as u64, message(rank, number));
                verdicts.borrow_mut()[rank][number] = match patience.wait(send).await {
                    Some(Err(error)) if is_withdrawn(&error) => Some(false),
                    Some(outcome) => Some(outcome.map(|()| true)?),
                    None => (!matches!(patience, Patience::CancelsOnDrop(_))).then_some(true),
                };
            }
            world.send(to, MESSAGES as u64, "").await
        };
        let receive = async |world: &Communicator| -> Result<()> {
            let (from, mut own) =
                ((world.rank() + world.size() - distance) % world.size(), schedule.random([1 + world.rank(), 1, 0]));
            loop {
                pause(&mut own).await;
                let patience = Patience::random(&mut own, ALL);
                let patience = if let Patience::Detaches(_) = patience { Patience::Endless } else { patience };
                let receive = with_patience(world, patience).recv_into(from, Any, vec![0u8; 20_000]);
                match patience.wait(receive).await {
                    Some(Err(error)) if is_withdrawn(&error) => assert!(error.take_buffer::<Vec<u8>>().is_some()),
                    Some(Ok((_, status))) if status.tag == MESSAGES as u64 => return Ok(()),
                    Some(outcome) => {
                        let (bytes, status) = outcome?;
                        assert!(bytes[..status.bytes] == message(from, status.tag as usize));
                        arrived.borrow_mut()[from].push(status.tag as usize);
                    }
                    None => {}
                }
            }
        };
        schedule.simulation.run(&async |world| {
            let (sent, received) = join(send(&world), receive(&world)).await;
            [sent, received].iter().filter_map(|it| it.as_ref().err()).for_each(|error| schedule.excuse(error));
        });
        for (verdicts, arrived) in verdicts.borrow().iter().zip(arrived.borrow().iter()) {
            assert!(arrived.is_sorted_by(|earlier, later| earlier < later), "{arrived:?}");
            for (number, verdict) in verdicts.iter().enumerate() {
                let may_be_lost = *verdict == Some(true) && schedule.victim.is_some();
                assert!(
                    may_be_lost || verdict.is_none_or(|it| it == arrived.contains(&number)),
                    "{verdicts:?} {arrived:?}"
                );
            }
        }
    });
}

#[test]
fn a_receive_from_anyone_shows_nothing_of_a_message_whose_sender_died() {
    for_seeds(0..150, |seed| {
        Simulation { crash: Some((1, 1 + seed as usize)), ..Simulation::new(seed, 3) }.run(&async |world| match world
            .rank()
        {
            0 => {
                let receive = world.recv_into(Any, 0, vec![0u8; 70_000]);
                let _ = world.recv(1, 1).await;
                let _ = world.send(2, 0, "").await;
                match receive.await {
                    Ok((bytes, status)) => assert!(bytes[status.bytes..].iter().all(|&byte| byte == 0)),
                    Err(error) => assert_names(&error, ErrorKind::PeerFailed, 1),
                }
            }
            1 => drop(world.send(0, 0, vec![1u8; 70_000]).await),
            _ => drop((world.recv(0, 0).await, world.send(0, 0, [2u8; 4]).await)),
        });
    });
}
