//! The HTTP side.

use std::{sync::Arc, time::Duration};

use allhands::{Communicator, Rank};
use axum::{
    Json, Router,
    extract::{Query, State},
    http::StatusCode,
    routing::get,
};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use crate::{
    Result,
    shard::{Found, MOST_HITS, SEARCH},
};

/// A shard that takes longer is left out of that answer.
const PATIENCE: Duration = Duration::from_secs(5);

struct Service {
    world: Communicator,
    /// Each search under way holds a clone.
    searches: Arc<()>,
}

#[derive(Deserialize)]
struct Search {
    q: String,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub found: Found,
    pub missing_shards: Vec<Rank>,
}

/// Once `stop` resolves it takes no more connections, and returns when the searches under way have their answers.
pub async fn serve(world: &Communicator, listener: TcpListener, stop: impl Future + Send + 'static) -> Result<()> {
    let service = Service { world: world.with_timeout(PATIENCE), searches: Arc::default() };
    let routes = Router::new().route("/search", get(search)).route("/load", get(load)).with_state(Arc::new(service));
    Ok(axum::serve(listener, routes).with_graceful_shutdown(async { drop(stop.await) }).await?)
}

/// If the client hangs up, axum drops this future, and that cancels the requests.
async fn search(State(service): State<Arc<Service>>, Query(Search { q }): Query<Search>) -> (StatusCode, Json<Answer>) {
    let (shards, _under_way) = (1..service.world.size(), service.searches.clone());
    let replies = join_all(shards.clone().map(|shard| service.world.request::<u8>(shard, SEARCH, q.as_str()))).await;

    let mut answer = Answer::default();
    for (shard, reply) in shards.clone().zip(replies) {
        match reply.and_then(|data| data.decode()) {
            Ok(Found { total, hits }) => {
                answer.found.total += total;
                answer.found.hits.extend(hits);
            }
            Err(_) => answer.missing_shards.push(shard),
        }
    }
    answer.found.hits.sort();
    answer.found.hits.truncate(MOST_HITS);
    let has_any = answer.missing_shards.len() < shards.len();
    (if has_any { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(answer))
}

/// The number of searches under way.
async fn load(State(service): State<Arc<Service>>) -> Json<usize> {
    Json(Arc::strong_count(&service.searches) - 1)
}
