//! A backend of the user's, for ranks in one process.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures::{SinkExt, StreamExt, channel::mpsc};

use crate::backend::{Backend, Channel, Meeting};

/// What its ranks exchange when they meet begins with this.
pub const NOTE: &str = "the queue's token is ";

/// The ranks of a job have clones of one.
#[derive(Clone)]
pub struct Queues {
    name: &'static str,
    sources: Arc<Mutex<BTreeMap<Vec<u8>, mpsc::Receiver<Bytes>>>>,
}

impl Queues {
    pub fn named(name: &'static str) -> Self {
        Self { name, sources: Arc::default() }
    }
}

impl Backend for Queues {
    fn name(&self) -> &'static str {
        self.name
    }

    async fn connect(&self, meeting: &mut Meeting) -> io::Result<Channel> {
        let (sink, source) = mpsc::channel(64);
        let ours = format!("{NOTE}{}-{}", meeting.rank(), meeting.peer()).into_bytes();
        self.sources.lock().unwrap().insert(ours.clone(), source);
        let theirs = meeting.exchange(&ours).await?;
        let source = self.sources.lock().unwrap().remove(&theirs).expect("both ends are of one backend");
        Ok(Channel::new(sink.sink_map_err(io::Error::other), source.map(Ok), 1200))
    }
}
