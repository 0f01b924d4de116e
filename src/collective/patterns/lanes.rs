//! Parts of one algorithm that run side by side, such as sending and receiving. Each is a *lane*.
//!
//! Messages between two ranks match in the order of their steps. So two lanes never send to the same rank, or receive
//! from the same, unless one waits for the other to be done with that.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures::task::AtomicWaker;

use super::Inflow;
use crate::{Result, collective::Call, memory::Span};

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        // Relaxed: only a lane wakes another, within one poll.
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Runs a join of lanes. A collective is polled only when a step ends, so this polls again when one lane wakes another.
pub async fn side_by_side<T>(call: &Call, lanes: impl Future<Output = Result<T>>) -> Result<()> {
    let (mut lanes, woken) = (pin!(lanes), Arc::new(Woken::default()));
    let waker = Waker::from(woken.clone());
    poll_fn(|_| {
        call.is_stepping_aside.store(false, Ordering::Relaxed);
        loop {
            let poll = lanes.as_mut().poll(&mut Context::from_waker(&waker));
            if poll.is_ready()
                || !woken.0.swap(false, Ordering::Relaxed)
                || call.is_stepping_aside.load(Ordering::Relaxed)
            {
                return poll.map_ok(drop);
            }
        }
    })
    .await
}

/// Pieces that one lane brings, and others pass on. All lanes have the same waker.
pub struct Slots {
    pieces: Vec<OnceLock<Span>>,
    waker: AtomicWaker,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        Self { pieces: (0..count).map(|_| OnceLock::new()).collect(), waker: AtomicWaker::new() }
    }

    pub fn put(&self, number: usize, piece: Span) {
        assert!(self.pieces[number].set(piece).is_ok(), "a piece comes once");
        self.waker.wake();
    }

    pub async fn fill(&self, mut inflow: Inflow<'_>) -> Result<()> {
        while let Some((number, piece)) = inflow.next().await? {
            self.put(number, piece);
        }
        Ok(())
    }

    pub async fn get(&self, number: usize) -> &Span {
        poll_fn(|cx| {
            self.pieces[number].get().map(Poll::Ready).unwrap_or_else(|| {
                self.waker.register(cx.waker());
                Poll::Pending
            })
        })
        .await
    }

    pub fn into_pieces(self) -> impl Iterator<Item = Span> {
        self.pieces.into_iter().map(|piece| piece.into_inner().unwrap_or_default())
    }
}
