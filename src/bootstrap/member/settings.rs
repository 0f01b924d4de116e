//! The settings that only a member of a cluster has.

use std::net::{Ipv6Addr, TcpListener};

use crate::{
    Error, Result,
    bootstrap::{address::Address, text::bare},
    protocol::Floor,
    sys::host,
};

/// That of a DNS name.
const LONGEST_NAME: usize = 253;

/// As the user gives them.
#[derive(Clone, Debug, Default)]
pub struct ClusterSettings {
    pub name: Option<String>,
    /// A malformed one is reported on joining.
    pub seeds: Option<Result<Vec<Address>>>,
    pub min_size: Option<usize>,
    /// For a member that is given no `ports`. `allhands run` sets it, since those would bind a job's ranks too.
    pub port: Option<u16>,
}

/// Checked, and with their defaults.
pub struct MemberSettings {
    pub name: String,
    pub seeds: Vec<Address>,
    pub min_size: usize,
    pub listener: Option<TcpListener>,
}

/// `list` has addresses between commas, semicolons or spaces. It may be written as in YAML or JSON.
pub fn parse_seeds(list: &str) -> Result<Vec<Address>> {
    let list = String::from_utf8_lossy(bare(list.as_bytes()));
    // An IPv6 address also begins with a bracket, and ends with one if its port has been forgotten.
    let inner = list.strip_prefix('[').and_then(|list| list.strip_suffix(']'));
    let list = inner.filter(|inner| inner.parse::<Ipv6Addr>().is_err()).unwrap_or(&list);
    let seeds = list.split(|letter: char| letter.is_whitespace() || ",;\"'".contains(letter));
    // A YAML list may have a dash before each.
    let seeds = seeds.filter(|seed| !matches!(*seed, "" | "-"));
    seeds.map(|seed| Address::given_as("a seed (ALLHANDS_SEEDS)", seed)).collect()
}

impl ClusterSettings {
    /// Also names the secret if that is missing, so that one error says all that is to be set.
    pub fn checked(&self, has_secret: bool, listener: Option<TcpListener>) -> Result<MemberSettings> {
        let seeds = self.seeds.clone().transpose()?.filter(|seeds| !seeds.is_empty());
        let missing = [
            (seeds.is_none(), "ALLHANDS_SEEDS, the `host:port` of some members"),
            (self.min_size.is_none(), "ALLHANDS_MIN_SIZE, how many found it, such as over half of the replicas"),
            (!has_secret, "ALLHANDS_SECRET, such as `allhands secret` prints"),
        ];
        let (Some(seeds), Some(min_size), true) = (seeds, self.min_size, has_secret) else {
            let missing =
                Vec::from_iter(missing.into_iter().filter_map(|(is_missing, what)| is_missing.then_some(what)));
            return Err(Error::config(format!(
                "cannot join a cluster without {}. Set each, or call its `Builder` setter; \
                 `allhands run -n 3 --restart -- PROGRAM` sets them all",
                missing.join("; ")
            )));
        };
        if !(1..=Floor::MOST_MEMBERS).contains(&min_size) {
            let most = Floor::MOST_MEMBERS;
            return Err(Error::config(format!(
                "min_size (ALLHANDS_MIN_SIZE) is {min_size}, but must be from 1 to {most}"
            )));
        }
        let name = self.name.clone().unwrap_or_else(host::name);
        let name = String::from_utf8_lossy(bare(name.as_bytes())).into_owned();
        if !(1..=LONGEST_NAME).contains(&name.len()) || name.contains(char::is_control) {
            return Err(Error::config(format!(
                "the name (ALLHANDS_NAME) is {name:?}, but must have 1 to {LONGEST_NAME} bytes and no control character"
            )));
        }
        Ok(MemberSettings { name, seeds, min_size, listener })
    }
}
