//! Dropping or forgetting a future at any point loses, doubles and overwrites nothing.

use std::{mem, thread, time::Duration};

use allhands::{Any, Buffer, Communicator, Operation, Result};
use futures::{FutureExt, future::try_join_all};

use crate::harness::{KIB, SMALL, Setup, allocated, check, deliver, pattern};

over_every_setup![
    an_abandoned_send_arrives_exactly_once,
    a_dropped_receive_consumes_nothing,
    a_forgotten_receive_takes_one_message_and_no_more,
    an_abandoned_probe_consumes_nothing,
    a_dropped_sendrecv_still_sends_and_consumes_nothing,
    a_detached_or_forgotten_collective_finishes_for_the_other_ranks,
    a_select_loop_that_drops_its_receive_keeps_the_order,
];

/// Long enough to be copied by both sides, and to be caught between fragments.
const BULK: usize = 70 * KIB + 3;

/// When and how an operation is given up.
#[derive(Clone, Copy)]
struct Plan {
    polls: usize,
    forget: bool,
    len: usize,
    /// Which message of the test this is.
    message: usize,
}

impl Plan {
    /// Returns the output of an operation that resolved before it could be given up.
    fn abandon<T>(self, operation: Operation<T>) -> Result<Option<T>> {
        self.let_go(operation, drop)
    }

    fn let_go<T>(self, mut operation: Operation<T>, unless_forgotten: fn(Operation<T>)) -> Result<Option<T>> {
        for poll in 0..self.polls {
            if let Some(outcome) = (&mut operation).now_or_never() {
                return outcome.map(Some);
            }
            // The other ranks move on their background threads, which need time and a core.
            thread::sleep(Duration::from_micros(20 * poll as u64));
        }
        if self.forget {
            mem::forget(operation);
        } else {
            unless_forgotten(operation);
        }
        Ok(None)
    }
}

/// Runs `attempt` with more polls each time, until it says that its operation resolved within them.
///
/// Each number up to 8 is tried. After that it doubles, since a slow link can take any number.
async fn after_each_number_of_polls(forget: &[bool], attempt: impl AsyncFn(Plan) -> Result<bool>) -> Result<()> {
    let mut message = 0;
    for (&forget, len) in forget.iter().flat_map(|forget| [(forget, SMALL), (forget, BULK)]) {
        for polls in (0..8).chain((3..).map(|power| 1 << power)) {
            message += 2;
            if attempt(Plan { polls, forget, len, message }).await? {
                break;
            }
        }
    }
    Ok(())
}

/// Fresh memory of the size just given up, which the allocators would hand out again if it had been freed.
struct Canaries(Vec<u8>, Buffer);

impl Canaries {
    const MESSAGE: usize = 1 << 30;

    fn new(world: &Communicator, len: usize) -> Self {
        Self(pattern(world.rank(), Self::MESSAGE, len), allocated(world, Self::MESSAGE, len))
    }

    #[track_caller]
    fn check(self, world: &Communicator) {
        check(&self.0, world.rank(), Self::MESSAGE, self.0.len());
        check(&self.1, world.rank(), Self::MESSAGE, self.0.len());
    }
}

/// Shows that no message is left over, and shuts down: a forgotten operation would keep the job alive.
async fn finish(job: &[Communicator]) -> Result<()> {
    for (sender, receiver) in [(&job[0], &job[1]), (&job[1], &job[0])] {
        let last = deliver(sender.send(receiver.rank(), 99, 0u8), receiver.recv(Any, Any)).await?;
        assert_eq!(last.tag, 99, "a message was doubled");
    }
    try_join_all(job.iter().map(Communicator::shutdown)).await.map(drop)
}

async fn an_abandoned_send_arrives_exactly_once(setup: Setup) -> Result<()> {
    let job @ [sender, receiver] = &setup.job().await?;
    for source in ["owned", "allocated", "borrowed"] {
        let attempt = async |plan @ Plan { len, message, .. }| {
            let mut borrowed = pattern(0, message, len);
            let send = match source {
                "owned" => sender.send(1, 0, borrowed.clone()),
                "allocated" => sender.send(1, 0, allocated(sender, message, len)),
                _ => sender.send(1, 0, &borrowed),
            };
            borrowed.fill(0);
            let receive = receiver.recv(0, 0);
            let resolved = plan.abandon(send)?.is_some();
            let canaries = Canaries::new(sender, len);
            check(&receive.await?.data, 0, message, len);
            canaries.check(sender);
            Ok(resolved)
        };
        after_each_number_of_polls(&[false, true], attempt).await?;
    }
    finish(job).await
}

/// Gives up a receive into the named kind of memory. Returns the message if the receive resolved first.
fn abandon_receive(plan: Plan, receiver: &Communicator, target: &str) -> Result<Option<Vec<u8>>> {
    Ok(match target {
        "data" => plan.abandon(receiver.recv(0, 0))?.map(|message| message.data.into()),
        "vec" => plan.abandon(receiver.recv_into(0, 0, vec![0u8; plan.len]))?.map(|(vec, _)| vec),
        _ => plan.abandon(receiver.recv_into(0, 0, receiver.alloc(plan.len)?))?.map(|(buffer, _)| buffer.to_vec()),
    })
}

async fn a_dropped_receive_consumes_nothing(setup: Setup) -> Result<()> {
    let job @ [sender, receiver] = &setup.job().await?;
    for target in ["data", "vec", "buffer"] {
        let attempt = async |plan @ Plan { len, message, .. }| {
            let send = sender.send(1, 0, allocated(sender, message, len));
            let behind = sender.send(1, 0, pattern(0, message + 1, SMALL));
            // Every other attempt finds the message announced already, so that even no poll at all drops a match.
            if plan.polls % 2 == 0 {
                receiver.probe(0, 0).await?;
            }
            let early = abandon_receive(plan, receiver, target)?;
            let (resolved, canaries) = (early.is_some(), Canaries::new(receiver, len));
            let bytes = match early {
                Some(bytes) => bytes,
                None => receiver.recv_into(0, 0, vec![0; len]).await?.0,
            };
            check(&bytes, 0, message, len);
            check(&deliver(behind, receiver.recv(0, 0)).await?.data, 0, message + 1, SMALL);
            send.await?;
            canaries.check(receiver);
            Ok(resolved)
        };
        after_each_number_of_polls(&[false], attempt).await?;
    }
    finish(job).await
}

async fn a_forgotten_receive_takes_one_message_and_no_more(setup: Setup) -> Result<()> {
    let job @ [sender, receiver] = &setup.job().await?;
    for target in ["data", "vec", "buffer"] {
        let attempt = async |plan @ Plan { len, message, .. }| {
            let send = sender.send(1, 0, pattern(0, message, len));
            let behind = sender.send(1, 0, pattern(0, message + 1, SMALL));
            let early = abandon_receive(plan, receiver, target)?.inspect(|bytes| check(bytes, 0, message, len));
            let canaries = Canaries::new(receiver, len);
            check(&deliver(behind, receiver.recv(0, 0)).await?.data, 0, message + 1, SMALL);
            send.await?;
            canaries.check(receiver);
            Ok(early.is_some())
        };
        after_each_number_of_polls(&[true], attempt).await?;
    }
    finish(job).await
}

async fn an_abandoned_probe_consumes_nothing(setup: Setup) -> Result<()> {
    let job @ [sender, receiver] = &setup.job().await?;
    let attempt = async |plan @ Plan { len, message, .. }| {
        let probe = receiver.probe(0, 0);
        let send = sender.send(1, 0, pattern(0, message, len));
        let resolved = plan.abandon(probe)?.is_some();
        check(&deliver(send, receiver.recv(0, 0)).await?.data, 0, message, len);
        Ok(resolved)
    };
    after_each_number_of_polls(&[false, true], attempt).await?;
    finish(job).await
}

async fn a_dropped_sendrecv_still_sends_and_consumes_nothing(setup: Setup) -> Result<()> {
    let job @ [fickle, steady] = &setup.job().await?;
    let attempt = async |plan @ Plan { len, message, .. }| {
        let other_end = steady.sendrecv(0, 0, 0, pattern(1, message, len));
        let early = plan.abandon(fickle.sendrecv(1, 1, 0, pattern(0, message, len)))?;
        let (resolved, canaries) = (early.is_some(), Canaries::new(fickle, len));
        let data = match early {
            Some(data) => data,
            None => fickle.recv(1, 0).await?.data,
        };
        check(&data, 1, message, len);
        check(&other_end.await?, 0, message, len);
        canaries.check(fickle);
        Ok(resolved)
    };
    after_each_number_of_polls(&[false], attempt).await?;
    finish(job).await
}

async fn a_detached_or_forgotten_collective_finishes_for_the_other_ranks(setup: Setup) -> Result<()> {
    let job @ [fickle, steady @ ..]: &[_; 3] = &setup.job().await?;
    let barrier = async |plan: Plan| {
        let others = try_join_all(steady.iter().map(Communicator::barrier));
        let resolved = plan.let_go(fickle.barrier(), Operation::detach)?.is_some();
        others.await.map(|_| resolved)
    };
    let allgather = async |plan @ Plan { len, message, .. }| {
        let start = |world: &Communicator| world.allgather(pattern(world.rank(), message, len));
        let others = try_join_all(steady.iter().map(start));
        let early = plan.let_go(start(fickle), Operation::detach)?;
        let canaries = Canaries::new(fickle, len);
        for parts in others.await?.iter().chain(&early) {
            (0..3).for_each(|rank| check(&parts[rank], rank, message, len));
        }
        canaries.check(fickle);
        Ok(early.is_some())
    };
    let in_place = async |plan @ Plan { len, message, .. }| {
        let start = |world: &Communicator| world.allgather_in_place(pattern(world.rank(), message, len).repeat(3));
        let others = try_join_all(steady.iter().map(start));
        let early = plan.let_go(start(fickle), Operation::detach)?;
        let canaries = Canaries::new(fickle, 3 * len);
        for whole in others.await?.iter().chain(&early) {
            (0..3).for_each(|rank| check(&whole[rank * len..][..len], rank, message, len));
        }
        canaries.check(fickle);
        Ok(early.is_some())
    };
    after_each_number_of_polls(&[false, true], barrier).await?;
    after_each_number_of_polls(&[false, true], allgather).await?;
    after_each_number_of_polls(&[false, true], in_place).await?;
    finish(job).await
}

async fn a_select_loop_that_drops_its_receive_keeps_the_order(setup: Setup) -> Result<()> {
    let job @ [sender, receiver] = &setup.job().await?;
    let len = |message: usize| [SMALL, BULK, 0, 9 * KIB][message % 4];
    let sends: Vec<_> = (0..24).map(|message| sender.send(1, 0, pattern(0, message, len(message)))).collect();
    for message in 0..sends.len() {
        // The other branch wins at first, and then takes longer each time.
        let mut patience = 0;
        let received = loop {
            tokio::select! {
                biased;
                () = yield_times(patience) => patience = 2 * patience + 1,
                received = receiver.recv(0, Any) => break received?,
            }
        };
        check(&received.data, 0, message, len(message));
    }
    try_join_all(sends).await?;
    finish(job).await
}

async fn yield_times(times: usize) {
    for _ in 0..times {
        thread::yield_now();
        tokio::task::yield_now().await;
    }
}
