//! What is registered and what is posted, by address, and the rules for both.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Mutex, MutexGuard},
};

/// Of an endpoint's sends, and of its receives.
pub const DEPTH: usize = 24;

pub struct Region {
    bytes: Range<usize>,
    access: u64,
    pub endpoint: usize,
    pub is_enabled: bool,
}

pub struct Operation {
    pub endpoint: usize,
    pub access: u64,
    pub bytes: Range<usize>,
    pub region: usize,
}

pub struct Ledger {
    pub regions: BTreeMap<usize, Region>,
    /// By context.
    operations: BTreeMap<usize, Operation>,
    /// Every one that was ever posted.
    pub tagged_receives: Vec<Range<usize>>,
    /// Memory that cannot be registered.
    pub read_only: Range<usize>,
    /// Sends are taken, and never leave or complete.
    pub swallows_sends: bool,
}

pub fn ledger() -> MutexGuard<'static, Ledger> {
    static LEDGER: Mutex<Ledger> = Mutex::new(Ledger {
        regions: BTreeMap::new(),
        operations: BTreeMap::new(),
        tagged_receives: Vec::new(),
        read_only: 0..0,
        swallows_sends: false,
    });
    LEDGER.lock().unwrap()
}

impl Ledger {
    pub fn register(&mut self, region: usize, bytes: Range<usize>, access: u64) {
        self.regions.insert(region, Region { bytes, access, endpoint: 0, is_enabled: false });
    }

    pub fn region(&mut self, region: usize) -> &mut Region {
        self.regions.get_mut(&region).expect("the memory is not registered")
    }

    pub fn deregister(&mut self, region: usize) {
        assert!(self.operations.values().all(|operation| operation.region != region), "memory in use is deregistered");
        self.regions.remove(&region).expect("memory is deregistered twice");
    }

    pub fn begin(&mut self, context: usize, operation: Operation) {
        let Operation { endpoint, access, ref bytes, region } = operation;
        let region = self.region(region);
        assert!(region.is_enabled && region.endpoint == endpoint, "the registration is not enabled for this endpoint");
        assert!(region.access & access != 0, "the registration does not allow this");
        assert!(region.bytes.start <= bytes.start && bytes.end <= region.bytes.end, "the registration is too short");
        let queued = self.operations.values().filter(|other| (other.endpoint, other.access) == (endpoint, access));
        assert!(queued.count() < DEPTH, "a queue is overrun");
        assert!(context != 0 && self.operations.insert(context, operation).is_none(), "a context is in use");
    }

    pub fn end(&mut self, context: usize) {
        self.operations.remove(&context).expect("an operation completes twice");
    }

    pub fn forget_operations(&mut self, endpoint: usize) {
        self.operations.retain(|_, operation| operation.endpoint != endpoint);
    }
}
