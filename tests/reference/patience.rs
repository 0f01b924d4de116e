//! The ways to give an operation up.

use std::{future::poll_fn, task::Poll};

use allhands::{Operation, Result};
use futures::FutureExt;

/// Each number counts yields, in which the other ranks move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    Endless,
    /// It looks only after that many, so that a timeout of zero expires then.
    LooksLate(usize),
    Cancels(Pause),
    Drops(Pause),
    CancelsOnDrop(Pause),
    Detaches(Pause),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pause {
    pub yields: usize,
    /// Otherwise the operation may have ended unseen.
    pub polls: bool,
}

impl Patience {
    /// `None` if the operation was let go of with its outcome unseen.
    pub async fn wait<T>(self, mut operation: Operation<T>) -> Option<Result<T>> {
        let Pause { yields, polls } = match self {
            Self::Endless => Pause { yields: 0, polls: false },
            Self::LooksLate(yields) => Pause { yields, polls: false },
            Self::Cancels(pause) | Self::Drops(pause) | Self::CancelsOnDrop(pause) | Self::Detaches(pause) => pause,
        };
        for _ in 0..yields {
            if polls && let Poll::Ready(outcome) = poll_fn(|cx| Poll::Ready(operation.poll_unpin(cx))).await {
                return Some(outcome);
            }
            tokio::task::yield_now().await;
        }
        match self {
            Self::Endless | Self::LooksLate(_) => return Some(operation.await),
            Self::Cancels(_) => return Some(operation.cancel().await),
            Self::Drops(_) => drop(operation),
            Self::CancelsOnDrop(_) => drop(operation.cancel_on_drop()),
            Self::Detaches(_) => operation.detach(),
        }
        None
    }

    /// Any of the first `kinds` of them.
    pub fn random(random: &mut fastrand::Rng, kinds: usize) -> Self {
        let longest = [1, 4, 16, 64][random.usize(..4)];
        let pause = Pause { yields: random.usize(..longest), polls: random.bool() };
        let gentle = [Self::Endless, Self::Cancels(pause), Self::Detaches(pause), Self::LooksLate(pause.yields)];
        let all = gentle.into_iter().chain([Self::Drops(pause), Self::CancelsOnDrop(pause)]);
        all.take(kinds).cycle().nth(random.usize(..kinds)).unwrap()
    }
}
