//! One share of a catalogue, and the server that searches it.

use allhands::{Any, Communicator, Data, Rank, Tag};
use futures::StreamExt;
use serde::{Deserialize, Serialize};

use crate::FRONTEND;

/// A request is the text to look for, and its reply an encoded [`Found`].
pub const SEARCH: Tag = 0;
pub const MOST_HITS: usize = 5;
const PRODUCTS: usize = 30_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Product {
    id: usize,
    title: String,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Found {
    pub total: usize,
    /// The first few, by id.
    pub hits: Vec<Product>,
}

/// Stands for loading the share of `shard`, which is one of the ranks from 1 to `shards`.
pub fn load(shard: Rank, shards: usize) -> Vec<Product> {
    const COLOURS: [&str; 5] = ["red", "green", "blue", "black", "white"];
    const WOODS: [&str; 4] = ["oak", "pine", "beech", "walnut"];
    const THINGS: [&str; 7] = ["chair", "table", "shelf", "bed", "desk", "stool", "chest"];
    let product = |id| Product { id, title: format!("{} {} {}", COLOURS[id % 5], WOODS[id % 4], THINGS[id % 7]) };
    (shard - 1..PRODUCTS).step_by(shards).map(product).collect()
}

/// The products whose titles have every word of `text`.
pub fn search(products: &[Product], text: &str) -> Found {
    let text = text.to_lowercase();
    let fits = |product: &&Product| text.split_whitespace().all(|word| product.title.split(' ').any(|has| has == word));
    let matches = Vec::from_iter(products.iter().filter(fits));
    Found { total: matches.len(), hits: matches.into_iter().take(MOST_HITS).cloned().collect() }
}

/// Until the frontend has gone.
pub async fn serve(world: &Communicator) {
    let products = load(world.rank(), world.size() - 1);
    // The frontend sends no plain message, so this ends when it leaves or fails.
    let mut requests = world.requests::<u8>(SEARCH).take_until(world.recv(FRONTEND, Any));
    while let Some((request, responder)) = requests.next().await {
        match Data::encode(&search(&products, &String::from_utf8_lossy(&request.data))) {
            Ok(found) => responder.reply(found),
            // Dropping the responder tells the caller.
            Err(error) => eprintln!("{error}"),
        }
    }
}
