//! Code of the user's that panics on a thread of the executor.

use std::{
    sync::{Arc, mpsc},
    task::{Context, Wake, Waker},
    thread::{self, ThreadId},
};

use allhands::{Result, op};
use bytes::Bytes;
use futures::FutureExt;

use crate::harness::{LARGE, Setup, check, pattern};

over_every_setup![a_waker_that_panics_stops_nothing, a_destructor_that_panics_stops_nothing];

/// Says that it has been dropped, and panics.
struct Trap(Vec<u8>, mpsc::Sender<()>);

fn trap() -> (Trap, mpsc::Receiver<()>) {
    let (spring, sprung) = mpsc::channel();
    (Trap(pattern(0, 0, LARGE), spring), sprung)
}

impl Drop for Trap {
    fn drop(&mut self) {
        self.1.send(()).unwrap();
        panic!("a trap has sprung");
    }
}

impl AsRef<[u8]> for Trap {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Panics when any other thread wakes it.
struct Homebound(ThreadId, mpsc::Sender<()>);

impl Wake for Homebound {
    fn wake(self: Arc<Self>) {
        if thread::current().id() != self.0 {
            self.1.send(()).unwrap();
            panic!("a waker has panicked");
        }
    }
}

async fn a_waker_that_panics_stops_nothing(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    // Only the receiver's background thread can take each message, so it has outlived the panic before.
    for message in 0..2 {
        let (wake, woken) = mpsc::channel();
        let (waker, mut receive) =
            (Waker::from(Arc::new(Homebound(thread::current().id(), wake))), receiver.recv(0, 0));
        assert!(receive.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
        sender.send(1, 0, pattern(0, message, LARGE)).await?;
        woken.recv().unwrap();
        check(&receive.await?.data, 0, message, LARGE);
    }
    Ok(())
}

async fn a_destructor_that_panics_stops_nothing(setup: Setup) -> Result<()> {
    let [first, second] = setup.job().await?;
    let (payload, sprung) = trap();
    drop(first.send(1, 0, Bytes::from_owner(payload)));
    check(&second.recv(0, 0).await?.data, 0, 0, LARGE);
    sprung.recv().unwrap();

    let (captured, sprung) = trap();
    let add = |captured: Option<Trap>| {
        op::from_fn(move |left: u64, right| {
            let _keep = &captured;
            left + right
        })
    };
    first.allreduce(vec![1u64; LARGE], add(Some(captured))).detach();
    assert!(second.allreduce(vec![2u64; LARGE], add(None)).await?.iter().all(|&sum| sum == 3));
    sprung.recv().unwrap();

    drop(first.send(1, 0, pattern(0, 1, LARGE)));
    check(&second.recv(0, 0).await?.data, 0, 1, LARGE);
    Ok(())
}
