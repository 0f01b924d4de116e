//! What one member holds, and the requests by which members search each other's shards.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use allhands::{Cluster, Data, Tag};
use futures::StreamExt;
use tokio::time::{sleep, timeout};

use crate::{
    Result,
    catalogue::{self, Found, Product, ShardId},
};

/// A request is an encoded shard and text, and its reply an encoded [`Found`].
const SEARCH: Tag = 0;
/// How long one owner has to answer, before the next is asked.
const OWNERS_TIME: Duration = Duration::from_secs(1);
/// About what it takes members to agree on new owners.
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// For each shard, the names of the members that hold it.
pub type Placement = Vec<Vec<Arc<str>>>;

pub struct Member {
    pub cluster: Cluster,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub shards: BTreeMap<ShardId, Arc<Vec<Product>>>,
    /// The last that has committed. There is none until this member has its shards.
    pub placement: Option<Placement>,
    /// How many shards it has had to load, since no member held them.
    pub loaded: usize,
}

impl Member {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, state: Mutex::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Asks the shard's owners in turn until one answers, since any may have died or passed it on.
    pub async fn search(&self, shard: ShardId, text: &str) -> Result<Found> {
        let request = Data::encode(&(shard, text))?;
        loop {
            let owners = self.state().placement.as_ref().map(|placement| placement[shard].clone());
            for owner in owners.unwrap_or_default() {
                if let Ok(Ok(reply)) = timeout(OWNERS_TIME, self.cluster.request::<u8>(&owner, SEARCH, &request)).await
                {
                    return Ok(reply.decode()?);
                }
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Until this member has left.
    pub async fn answer_requests(self: Arc<Self>) {
        let mut requests = self.cluster.requests::<u8>(SEARCH);
        while let Some((request, responder)) = requests.next().await {
            // Otherwise the responder is dropped, which refuses the request.
            if let Some(reply) = self.answer(&request.data) {
                responder.reply(reply);
            }
        }
    }

    fn answer(&self, request: &Data) -> Option<Data> {
        let (shard, text): (ShardId, &str) = request.decode().ok()?;
        let products = self.state().shards.get(&shard)?.clone();
        Data::encode(&catalogue::search(&products, text)).ok()
    }
}
