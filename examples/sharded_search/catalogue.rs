//! The products, which never change, and the search of one shard of them. Nothing here communicates.

use serde::{Deserialize, Serialize};

/// Several for each member, so that they can be shared out evenly.
pub const SHARDS: usize = 12;
const PRODUCTS: usize = 6_000;
const MOST_HITS: usize = 5;

/// From 0 to `SHARDS` - 1.
pub type ShardId = usize;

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

impl Found {
    pub fn add(&mut self, other: Self) {
        self.total += other.total;
        self.hits.extend(other.hits);
        self.hits.sort();
        self.hits.truncate(MOST_HITS);
    }
}

/// Stands for a slow read from a database.
pub fn load(shard: ShardId) -> Vec<Product> {
    const COLOURS: [&str; 5] = ["red", "green", "blue", "black", "white"];
    const WOODS: [&str; 4] = ["oak", "pine", "beech", "walnut"];
    const THINGS: [&str; 7] = ["chair", "table", "shelf", "bed", "desk", "stool", "chest"];
    let product = |id| Product { id, title: format!("{} {} {}", COLOURS[id % 5], WOODS[id % 4], THINGS[id % 7]) };
    (shard * PRODUCTS / SHARDS..(shard + 1) * PRODUCTS / SHARDS).map(product).collect()
}

/// The products whose titles have every word of `text`.
pub fn search(products: &[Product], text: &str) -> Found {
    let text = text.to_lowercase();
    let fits = |product: &&Product| text.split_whitespace().all(|word| product.title.split(' ').any(|has| has == word));
    let matches = Vec::from_iter(products.iter().filter(fits));
    Found { total: matches.len(), hits: matches.into_iter().take(MOST_HITS).cloned().collect() }
}
