//! Logs on another thread. A subscriber may block, as on a full pipe, which would stop the rank's heartbeats.

use std::{
    cell::LazyCell,
    sync::mpsc::{SyncSender, sync_channel},
    thread,
};

/// Behind a blocked subscriber, any more are dropped.
const MOST_EVENTS: usize = 1024;

type Event = Box<dyn FnOnce() + Send>;

/// Its thread starts with the first event, and ends after the last.
pub struct Log(LazyCell<SyncSender<Event>>);

impl Log {
    pub fn new() -> Self {
        Self(LazyCell::new(|| {
            let (sender, events) = sync_channel::<Event>(MOST_EVENTS);
            let _ =
                thread::Builder::new().name("allhands-log".into()).spawn(|| events.into_iter().for_each(|log| log()));
            sender
        }))
    }

    pub fn add(&self, event: impl FnOnce() + Send + 'static) {
        let _ = self.0.try_send(Box::new(event));
    }
}
