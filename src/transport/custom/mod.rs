//! Backends of your own.
//!
//! A [`Backend`] gives two ranks a [`Channel`]: a sink of frames, a source of them, and the largest frame that they
//! carry. Messages of any size, collectives, credits, compression and news of a peer's death come with it.
//!
//! ```
//! use std::io;
//!
//! use allhands::backend::{Backend, Channel, Meeting};
//! use futures::{SinkExt, StreamExt, channel::mpsc};
//! # use {bytes::Bytes, std::{collections::HashMap, sync::Mutex}};
//!
//! /// Links the ranks of one process by queues.
//! #[derive(Default)]
//! struct Queues(Mutex<HashMap<(usize, usize), mpsc::Receiver<Bytes>>>);
//!
//! impl Backend for Queues {
//!     fn name(&self) -> &'static str {
//!         "queues"
//!     }
//!
//!     async fn connect(&self, meeting: &mut Meeting) -> io::Result<Channel> {
//!         let (sink, for_peer) = mpsc::channel(64);
//!         self.0.lock().unwrap().insert((meeting.rank(), meeting.peer()), for_peer);
//!         // Once this returns, the other rank has done the same.
//!         meeting.exchange(&[]).await?;
//!         let source = self.0.lock().unwrap().remove(&(meeting.peer(), meeting.rank())).unwrap();
//!         Ok(Channel::new(sink.sink_map_err(io::Error::other), source.map(Ok), 1200))
//!     }
//! }
//!
//! # futures::executor::block_on(async {
//! let job = allhands::Builder::new().backend(Queues::default()).local(2).await?;
//! let (_, message) = futures::try_join!(job[0].send(1, 0, vec![7u8; 100_000]), job[1].recv(0, 0))?;
//! assert_eq!((message.data.len(), job[1].links()[0].backend), (100_000, "queues"));
//! # Ok::<(), allhands::Error>(()) }).unwrap();
//! ```

mod link;

use std::{fmt, io, panic::AssertUnwindSafe, pin::Pin};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{FutureExt, Sink, Stream, stream::BoxStream};

use self::link::{ChannelLink, panicked};
pub use super::Meeting;
use super::{Link, control::Linker};

/// A way to move frames between two ranks. Add it with [`Builder::backend`](crate::Builder::backend).
pub trait Backend: Send + Sync + 'static {
    /// What `transports` and [`LinkStats`](crate::LinkStats) call it: lower-case letters, digits, `-` and `_`.
    fn name(&self) -> &'static str;

    /// Makes this rank's end of a channel, while the other rank makes its own.
    ///
    /// It runs on a tokio runtime of allhands, which lasts as long as the channel and also serves the sockets, timers
    /// and tasks made here. It must not block. Ranks are linked when they first need each other, several at a time.
    ///
    /// Whatever comes from the channel is believed. Keep strangers off it, for example by a random token that the
    /// ranks [exchange](Meeting::exchange). allhands does not encrypt the channel.
    ///
    /// # Errors
    /// After an error or a panic on either rank, the two try their next backend.
    fn connect(&self, meeting: &mut Meeting) -> impl Future<Output = io::Result<Channel>> + Send;
}

/// One end of a custom link.
pub struct Channel {
    sink: Pin<Box<dyn Sink<Bytes, Error = io::Error> + Send>>,
    source: BoxStream<'static, io::Result<Bytes>>,
    max_msg_size: usize,
}

impl Channel {
    /// Each frame that `sink` takes must come out of the other rank's `source` once, whole and in order.
    /// No frame is empty, or longer than the lower `max_msg_size` of the two ends, which must be at least 128.
    ///
    /// Both are polled by whichever thread drives the rank, so they must not block or use its communicator.
    /// An error or a panic in either, or the end of `source`, fails the peer for good.
    pub fn new(
        sink: impl Sink<Bytes, Error = io::Error> + Send + 'static,
        source: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
        max_msg_size: usize,
    ) -> Self {
        Self { sink: Box::pin(sink), source: Box::pin(source), max_msg_size }
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Channel").field("max_msg_size", &self.max_msg_size).finish_non_exhaustive()
    }
}

#[async_trait]
impl<B: Backend> Linker for B {
    fn name(&self) -> &'static str {
        Backend::name(self)
    }

    async fn link(&self, meeting: &mut Meeting) -> io::Result<Box<dyn Link>> {
        let connecting = AssertUnwindSafe(async { self.connect(meeting).await });
        let channel = connecting.catch_unwind().await.map_err(|_| panicked())??;
        Ok(Box::new(ChannelLink::open(channel, meeting).await?))
    }
}
