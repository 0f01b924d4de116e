//! A stand-in for the executor that records what it is told, and checks the contract as it goes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::sync::mpsc::UnboundedSender;

use super::until;
use crate::{
    Rank, Result,
    memory::Region,
    progress::{ConnectorCommand, EngineConfig, LinkEvents, NewLink},
    protocol::{Denial, OpId, Unreachable},
    transport::{Flow, Inbox, Submitted, Ticket, tcp::simulated::NoWatcher},
    wire::{
        Departure,
        report::{Report, Survey},
    },
};

pub struct Recorder {
    pub rank: Rank,
    pub size: usize,
    pub eager_limit: Option<usize>,
    pub has_arena: bool,
    record: Mutex<Record>,
}

#[derive(Default)]
pub struct Record {
    pub dials: Option<UnboundedSender<ConnectorCommand>>,
    pub denial: Option<Denial>,
    pub links: BTreeMap<Rank, NewLink>,
    /// Those not yet opened or abandoned.
    pub admitted: BTreeSet<Rank>,
    pub abandoned: Vec<Rank>,
    pub unreachable: Vec<(Rank, Unreachable)>,
    pub closes: usize,
}

impl Recorder {
    pub fn start(EngineConfig { rank, size, arena, eager_limit, dials, .. }: EngineConfig) -> Result<Arc<Self>> {
        let record = Mutex::new(Record { dials: Some(dials), ..Record::default() });
        Ok(Arc::new(Self { rank, size, eager_limit, has_arena: arena.file().is_some(), record }))
    }

    /// A breach of the contract panics on the connector's thread, and poisons this lock for the test to see.
    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap()
    }

    pub fn linked(&self) -> Vec<Rank> {
        self.record().links.keys().copied().collect()
    }

    pub fn dial(&self, rank: Rank) {
        self.record().dials.as_ref().unwrap().send(ConnectorCommand::Dial(rank)).unwrap();
    }

    /// Waits for the link to `rank`, and names its backend.
    pub async fn link_to(&self, rank: Rank) -> &'static str {
        until(|| self.linked().contains(&rank)).await;
        self.record().links[&rank].backend
    }

    pub async fn failure_to_dial(&self, rank: Rank) -> Unreachable {
        self.dial(rank);
        until(|| !self.record().unreachable.is_empty()).await;
        let (unreached, why) = self.record().unreachable.remove(0);
        assert_eq!(unreached, rank);
        why
    }

    /// Drops the sender of dials, and waits for the connector to let go.
    pub async fn stop(self: &Arc<Self>) {
        self.record().dials = None;
        until(|| Arc::strong_count(self) == 1).await;
        assert!(self.record().admitted.is_empty());
    }

    /// Passes only if both ranks hold ends of the same link.
    pub async fn send_frame_to(&self, other: &Self) {
        let mut inbox = Frames::default();
        let submitted = self.record().links.get_mut(&other.rank).unwrap().link.inject(b"header", b"hello", None);
        assert_ne!(submitted, Submitted::Busy);
        super::within(async {
            while inbox.0.is_empty() {
                for (near, far) in [(self, other), (other, self)] {
                    let mut record = near.record();
                    let link = &mut record.links.get_mut(&far.rank).unwrap().link;
                    link.flush(&mut inbox);
                    link.poll(&mut inbox).unwrap();
                }
                tokio::task::yield_now().await;
            }
        })
        .await;
        assert_eq!(inbox.0, [b"hello"]);
    }
}

pub async fn stop_all(ranks: Vec<Arc<Recorder>>) {
    futures::future::join_all(ranks.iter().map(Recorder::stop)).await;
}

impl LinkEvents for Recorder {
    fn admit(&self, rank: Rank) -> Result<(), Denial> {
        let mut record = self.record();
        record.denial.map_or(Ok(()), Err)?;
        assert!(record.admitted.insert(rank), "rank {rank} is admitted twice at once");
        Ok(())
    }

    fn abandoned(&self, rank: Rank) {
        let mut record = self.record();
        assert!(record.admitted.remove(&rank), "rank {rank} is abandoned but was not admitted");
        record.abandoned.push(rank);
    }

    fn opened(&self, rank: Rank, mut link: NewLink) {
        link.link.attach(Box::new(NoWatcher));
        let mut record = self.record();
        record.admitted.remove(&rank);
        assert!(record.links.insert(rank, link).is_none(), "rank {rank} is opened twice");
    }

    fn unreachable(&self, rank: Rank, why: Unreachable) {
        let mut record = self.record();
        assert!(!record.links.contains_key(&rank), "rank {rank} is unreachable but was opened");
        record.unreachable.push((rank, why));
    }

    fn flush(&self, _: Rank) {}

    fn lost(&self, rank: Rank, why: Unreachable) {
        self.record().unreachable.push((rank, why));
    }

    fn is_reported(&self, _: Rank) -> bool {
        false
    }

    fn disturbed(&self, _: Rank) {}

    fn exited(&self, _: Rank) {
        unreachable!("it asks for no probe")
    }

    fn tick(&self) -> Vec<String> {
        Vec::new()
    }

    fn report(&self) -> Report {
        Report::default()
    }

    fn members(&self) -> Vec<Rank> {
        (0..self.size).collect()
    }

    fn departure(&self, _: Rank) -> Option<Departure> {
        None
    }

    fn surveyed(&self, _: OpId, _: Survey) {
        unreachable!("it asks for none")
    }

    fn close(&self) {
        let mut record = self.record();
        record.closes += 1;
        record.dials = None;
    }
}

#[derive(Default)]
struct Frames(Vec<Vec<u8>>);

impl Inbox for Frames {
    fn frame(&mut self, _: &[u8], payload: &[u8]) -> Flow {
        self.0.push(payload.into());
        Flow::Continue
    }

    fn destination(&mut self, _: &[u8], _: usize) -> Option<Region> {
        None
    }

    fn landed(&mut self, _: &[u8], _: Region) {}

    fn completed(&mut self, _: Ticket) {}
}
